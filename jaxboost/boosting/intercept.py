"""The constant that minimises a loss, and whether the loss can be trained at all."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.boosting import rules
from jaxboost.boosting.guard import guard
from jaxboost.boosting.leaves import Leaves, newton
from jaxboost.boosting.line_search import line_search
from jaxboost.boosting.problem import Examples
from jaxboost.kernels.dispatch import Kernels
from jaxboost.model.status import Status


def scores(examples: Examples, intercept: jax.Array) -> jax.Array:
    raw = jnp.broadcast_to(intercept[:, None], (len(intercept), len(examples.objective.y)))
    return raw if examples.offset is None else raw + examples.offset


def one_leaf(kernels: Kernels, examples: Examples) -> Leaves:
    return Leaves(kernels, examples.objective, jnp.zeros((1, len(examples.objective.y)), np.int32), 1)


def target_scale(kernels: Kernels, examples: Examples) -> tuple[jax.Array, jax.Array]:
    """The mean of the targets' first column, and its mean distance from that: never 0."""
    weight = examples.objective.weight
    y = jnp.where(weight > 0, examples.objective.y.reshape(len(weight), -1)[:, 0], 0)
    total, count = kernels.total(weight * y, weight)
    spread = kernels.total(weight * abs(y - total / count))[0] / count
    return total / count, jnp.where(spread > 0, spread, jnp.where(total != 0, abs(total / count), 1))


def find(kernels: Kernels, examples: Examples) -> tuple[jax.Array, jax.Array]:
    """The (outputs,) intercept, and a `Status`: OK, NO_GRADIENT or UNBOUNDED."""
    objective, (mean, spread) = examples.objective, target_scale(kernels, examples)
    ones, epsilon = jnp.ones(objective.outputs, mean.dtype), np.finfo(mean.dtype).eps

    def loss(intercept: jax.Array) -> jax.Array:
        return kernels.total(objective.values(scores(examples, intercept)))[0]

    def look(start: jax.Array) -> tuple[jax.Array, ...]:
        raw = scores(examples, start * ones)
        values, slopes = objective.values(raw), abs(objective.gradient(raw)).sum(0)
        value, no_value = kernels.total(rules.finite(values), 1.0 - jnp.isfinite(values))
        return value, no_value, *kernels.total(slopes)

    # The best of a few starts, so that a loss with several minima, or defined on part of the line, starts well.
    starts = jnp.concatenate(
        [jnp.array([0, 1, -1, 0.5], mean.dtype), mean + spread * np.array([0, -1, 1, -0.5, 0.5, -1e3, 1e3], np.float32)]
    )
    starts = jnp.append(starts, _some_targets(kernels, examples))
    values, undefined, steepness = lax.map(look, starts)
    undefined = 2 * undefined + ~jnp.isfinite(steepness)
    values = jnp.where(undefined == undefined.min(), rules.finite(values, np.inf), np.inf)
    start = starts[(values <= values.min() + 16 * epsilon * abs(values.min())).argmax()] * ones

    # Without curvature there may be many equal minima. A slight tilt picks the lowest, whatever the start.
    tilt = 2 * epsilon * (kernels.total(rules.exact(objective, scores(examples, start))[1]).sum() == 0)

    def descend(intercept: jax.Array, output: Any) -> tuple[jax.Array, None]:
        def slope(step: jax.Array) -> jax.Array:
            g = objective.defined_gradient(scores(examples, intercept + step * unit))[output]
            total, size = kernels.total(g, abs(g))
            if objective.outputs == 1 and not objective.couples_rows:
                return total + tilt * size
            return jnp.where(abs(total) <= 32 * epsilon * size, 0, total)  # a flat direction stays where it is

        unit = (jnp.arange(len(ones)) == output).astype(mean.dtype)
        guess = jnp.where(
            intercept[output] == start[output], jnp.minimum(spread, 1 + abs(start[0])), abs(intercept[output]) / 64
        )
        last_bit = epsilon * abs(intercept[output])
        finest = last_bit / 2 + epsilon * guess / 100
        step, _ = line_search(slope, guess + 0 * spread, jnp.asarray(epsilon), finest, 1e30)
        return intercept + unit * jnp.where(abs(step) > last_bit, step, 0), None  # a start on a kink stays there

    def sweep(state: tuple) -> tuple:
        intercept, _, last, count = state
        if objective.outputs > 1:
            intercept = _newton_steps(kernels, examples, intercept)
        intercept = lax.scan(descend, intercept, jnp.arange(len(ones)))[0]
        return intercept, last, loss(intercept), count + 1

    def improves(state: tuple) -> jax.Array:
        _, before, after, count = state
        return (count < 2) | ((before - after > 4 * epsilon * abs(after)) & (count < 30))

    intercept, _, lowest, _ = lax.while_loop(improves, sweep, (start, values.min(), values.min(), 0))
    # Is it still falling far beyond where the search ended? And is it flat along all ones, as softmax is?
    further, centred, shifted = lax.map(
        loss, jnp.stack([start + 64 * (intercept - start), intercept - intercept.mean(), intercept + 1])
    )
    unbounded = (lowest == -np.inf) | (further < lowest - 0.01 * (abs(lowest) + abs(values.min())))
    is_flat = jnp.maximum(abs(centred - lowest), abs(shifted - lowest)) <= 64 * epsilon * abs(lowest)
    if objective.outputs > 1:
        intercept = jnp.where(is_flat & (abs(intercept).max() < 1e3), intercept - intercept.mean(), intercept)
    is_level = (steepness == 0).all() & (not objective.couples_rows)
    return intercept, jnp.where(is_level, Status.NO_GRADIENT, jnp.where(unbounded, Status.UNBOUNDED, Status.OK)).astype(
        np.int32
    )


def _some_targets(kernels: Kernels, examples: Examples) -> jax.Array:
    """The first few targets: outliers can put the mean where a bounded loss has no slope at all."""
    weight = examples.objective.weight[:3]
    is_first = (weight > 0) & (kernels.row_index(len(examples.objective.y))[0] == 0)
    return kernels.psum(jnp.where(is_first, examples.objective.y[:3].reshape(3, -1)[:, 0], 0).astype(weight.dtype))


def _newton_steps(kernels: Kernels, examples: Examples, intercept: jax.Array) -> jax.Array:
    """Move all outputs together, which one at a time is slow at when they are many or coupled."""
    leaves = one_leaf(kernels, examples)

    def step(state: tuple) -> tuple:
        intercept, _, count = state
        raw = scores(examples, intercept)
        g, h = rules.exact(examples.objective, raw)
        G, H, size = kernels.total(g, h, abs(g))[..., None]
        is_level = (abs(G) <= 16 * np.finfo(G.dtype).eps * size).all()
        move = jnp.where(is_level, 0, newton(leaves, raw, G, H, 0 * H, jnp.zeros((), G.dtype)))
        move = guard(leaves, raw, examples.objective.values(raw), move, together=True, descend=True).steps
        return intercept + move[:, 0], (move != 0).any(), count + 1

    return lax.while_loop(lambda state: state[1] & (state[2] < 12), step, (intercept, True, 0))[0]


def diagnose(kernels: Kernels, examples: Examples, raw: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The `Status` of these rows at these scores, and the first row at fault or -1."""
    objective, rows = examples.objective, raw.shape[1]
    weight, is_live = objective.weight, objective.weight != 0
    is_sound = jnp.isfinite(objective.y).reshape(rows, -1).all(1) & (weight >= 0) & (weight < np.inf)
    if examples.offset is not None:
        is_sound &= jnp.isfinite(examples.offset).all(0)
    values = objective.values(raw)
    faults = [
        is_live & ~is_sound,
        ~objective.in_domain(),
        is_live & ~jnp.isfinite(values.sum() if objective.couples_rows else values),
        ~jnp.isfinite(objective.gradient(raw)).all(0),
    ]
    row = kernels.row_index(rows)
    first = -kernels.highest(jnp.stack([jnp.where(fault, -row, -(2**31 - 1)).max() for fault in faults]))
    statuses = np.array([Status.BAD_DATA, Status.BAD_TARGET, Status.NAN_VALUE, Status.NAN_GRADIENT], np.int32)
    found = first < 2**31 - 1
    status = jnp.where(found.any(), jnp.asarray(statuses)[found.argmax()], Status.OK)
    status = jnp.where(kernels.highest(weight.max()) > 0, status, Status.BAD_DATA)
    return status.astype(np.int32), jnp.where(found.any(), first[found.argmax()], -1)
