"""The constant that minimises a loss.

Constants are kept as the steps of a tree with one leaf, from the offsets.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting.arithmetic import epsilon, finite, totals
from jaxboost.boosting.backtracking import backtrack, full_steps
from jaxboost.boosting.leaves import Leaves, Point
from jaxboost.boosting.line_search import Lines, Minima, line_search
from jaxboost.boosting.newton_step import NewtonSystem, newton_step
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.stage import stage, zeros
from jaxboost.boosting.targets import Targets
from jaxboost.kernels.dispatch import Kernels

FEW_LEVELS = 2  # a convex loss needs only a start inside its domain
_UNIT_LEVELS = np.array([1, -1, 0.5, 2, -2, 4, -4], np.float32)
_FAR_OFF = 1e3  # spreads
_ABOUT_AS_STEEP = 0.9
_MOST_SWEEPS = 30
_MOST_RETREATS = 3
_CAUTION = 32.0  # by which each retreat shortens the first trial
_MOST_NEWTON_STEPS = 12
_FARTHER = 64  # times as far as the search went, where an unbounded loss is still falling
_CLEARLY = 0.01  # of the losses' size
_REACH = 1e30
# In epsilons of the sum of what is added up.
_SAME_LOSS = 16
_NO_SLOPE = 32
_TILT = 2


class Height(NamedTuple):
    """The loss at a constant.

    Attributes:
        loss: The sum of its finite terms.
        size: That of their sizes, which its rounding goes by.
        undefined: How many terms are not finite.
        bottomless: How many of those are -inf.
        G, abs_G, H: (outputs,) the sums of g, |g| and h.
    """

    loss: jax.Array
    size: jax.Array
    undefined: jax.Array
    bottomless: jax.Array
    G: jax.Array
    abs_G: jax.Array
    H: jax.Array


class Profile(NamedTuple):
    """The loss where all outputs are at one of a few (levels,). Those not looked at have infinite losses."""

    levels: jax.Array
    loss: jax.Array
    size: jax.Array
    undefined: jax.Array
    steepness: jax.Array


@stage
def as_steps(constant: jax.Array, *, outputs: int, capacity: int) -> jax.Array:
    """From one number, or (outputs,)."""
    return jnp.broadcast_to(jnp.reshape(constant, (-1, 1)), (outputs, capacity))


@stage
def of_steps(steps: jax.Array) -> jax.Array:
    return steps[:, 0]


def height_at(root: Leaves, steps: jax.Array) -> Height:
    return height_of(root.point_after(steps), kernels=root.kernels)


@stage
def height_of(point: Point, *, kernels: Kernels) -> Height:
    terms = finite(point.terms)
    sums = totals(kernels, terms, abs(terms), ~jnp.isfinite(point.terms), point.terms == -np.inf)
    return Height(*sums[:, 0], *kernels.total(point.g, abs(point.g), point.h))


@stage
def empty_profile(targets: Targets) -> Profile:
    """Levels that suit a score on the scale of the targets, or on that of log-odds. 0 comes first, and wins ties."""
    far_off = targets.median + targets.spread * np.array([-_FAR_OFF, _FAR_OFF], np.float32)
    levels = jnp.concatenate([jnp.zeros(1), targets.median[None], _UNIT_LEVELS, targets.quantiles, far_off])
    unknown = jnp.full_like(levels, np.inf)
    return Profile(levels, unknown, unknown, unknown, jnp.zeros_like(levels))


def fill(root: Leaves, profile: Profile, count: flow.Scalar) -> Profile:
    """With the loss at its first `count` levels."""

    def look(index: flow.Scalar, profile: Profile) -> Profile:
        steps = _level(profile.levels, index, outputs=root.objective.outputs, capacity=root.capacity)
        return _record(profile, index, height_at(root, steps))

    return flow.for_loop(count, look, profile)


@stage
def _level(levels: jax.Array, index: flow.Scalar, *, outputs: int, capacity: int) -> jax.Array:
    return jnp.full((outputs, capacity), levels[index])


@stage
def _record(profile: Profile, index: flow.Scalar, height: Height) -> Profile:
    entry = Profile(profile.levels[index], height.loss, height.size, height.undefined, height.abs_G.sum())
    return jax.tree.map(lambda values, value: values.at[index].set(value), profile, entry)


@stage
def lowest_level(profile: Profile) -> jax.Array:
    """The first of those that are as low as any, among those where the loss is defined for the most rows."""
    loss = jnp.where(profile.undefined == profile.undefined.min(), profile.loss, np.inf)
    lowest = loss.argmin()
    is_as_low = loss <= loss[lowest] + _SAME_LOSS * epsilon(loss) * profile.size[lowest]
    return profile.levels[is_as_low.argmax()]


@stage
def steepest_level(profile: Profile) -> jax.Array:
    """The first of those that are about as steep as any, among those where the loss is defined for the most rows."""
    steepness = jnp.where(profile.undefined == profile.undefined.min(), profile.steepness, -1)
    return profile.levels[(steepness >= _ABOUT_AS_STEEP * steepness.max()).argmax()]


class Minimum(NamedTuple):
    """The (outputs, capacity) steps to a local minimum.

    Attributes:
        is_unbounded: Whether the loss is still clearly falling far beyond it.
        is_enclosed: Whether the loss rises again there, as it does not on a plateau or on the way to infinity.
    """

    steps: jax.Array
    is_unbounded: jax.Array
    is_enclosed: jax.Array


class _Descent(NamedTuple):
    """`retreats` counts the sweeps that jumped over a minimum to a higher loss, and were taken back."""

    steps: jax.Array
    height: Height
    sweeps: jax.Array
    retreats: jax.Array


def minimise(root: Leaves, level: jax.Array, spread: jax.Array) -> Minimum:
    """Downhill from `level`, by a line search in one output after another."""
    outputs = root.objective.outputs
    start = as_steps(level, outputs=outputs, capacity=root.capacity)
    first = height_at(root, start)
    tilts = outputs == 1 and not root.objective.couples_rows

    def slopes_after(steps: jax.Array) -> jax.Array:
        G, abs_G = _sum_gradient(root.gradient_after(steps), kernels=root.kernels)
        return _slopes(G, abs_G, first.H, capacity=root.capacity, tilts=tilts)

    def sweep(old: _Descent) -> tuple[_Descent, None, jax.Array]:
        def along(output: flow.Scalar, steps: jax.Array) -> jax.Array:
            lines = _line(steps, start, output, old, spread)
            return _moved(steps, output, line_search(slopes_after, lines))

        steps = _newton_steps(root, old.steps) if outputs > 1 else old.steps
        steps = flow.for_loop(outputs, along, steps)
        new, again = _after_sweep(old, steps, height_at(root, steps), spread)
        return new, None, again

    lowest, _ = flow.repeat(sweep, _Descent(start, first, zeros((), np.int32), zeros((), np.int32)))
    farther = height_at(root, _farther(start, lowest.steps))
    is_unbounded, is_enclosed = _beyond(first, lowest.height, farther)
    steps = _centred(root, lowest) if outputs > 1 else lowest.steps
    return Minimum(steps, is_unbounded, is_enclosed)


@stage
def _sum_gradient(g: jax.Array, *, kernels: Kernels) -> tuple[jax.Array, jax.Array]:
    G, abs_G = kernels.total(g, abs(g))
    return G, abs_G


@stage
def _slopes(G: jax.Array, abs_G: jax.Array, first_H: jax.Array, *, capacity: int, tilts: bool) -> jax.Array:
    if tilts:  # without curvature there may be many equal minima, and a slight tilt picks the lowest from any start
        rounding = epsilon(G) * abs_G
        slope = jnp.where(first_H == 0, G + _TILT * rounding, jnp.where(abs(G) <= rounding, 0, G))
    else:  # a flat direction stays where it is
        slope = jnp.where(abs(G) <= _NO_SLOPE * epsilon(G) * abs_G, 0, G)
    return jnp.where(jnp.arange(capacity)[None] == 0, slope[:, None], 0)


@stage
def _line(steps: jax.Array, start: jax.Array, output: flow.Scalar, last: _Descent, spread: jax.Array) -> Lines:
    height = last.height
    score = steps[output, 0]
    precision = epsilon(steps)
    longest = jnp.where(score == start[0, 0], jnp.minimum(spread, 1 + abs(score)), abs(score) / _FARTHER)
    longest /= _CAUTION ** last.retreats.astype(steps.dtype)
    newton = abs(height.G[output]) / height.H[output]
    guess = jnp.where(newton > precision * longest, jnp.minimum(newton, longest), longest)
    zero = jnp.zeros_like(score)
    return Lines(
        origin=steps,
        direction=as_steps(jnp.arange(len(steps)) == output, outputs=len(steps), capacity=steps.shape[1]) + zero,
        l2=zero,
        l1=zero,
        guess=guess.reshape(1, 1),
        tolerance=zero + precision,
        finest=precision * (abs(score) / 2 + longest / 100),
        reach=zero + _REACH,
        is_smooth=height.H[output] > 0,
    )


@stage
def _moved(steps: jax.Array, output: flow.Scalar, minima: Minima) -> jax.Array:
    length = minima.length[0, 0]
    is_rounding = abs(length) <= epsilon(steps) * abs(steps[output, 0])  # a start on a kink stays there
    return steps.at[output].add(jnp.where(is_rounding, 0, length))


@stage
def _after_sweep(old: _Descent, steps: jax.Array, height: Height, spread: jax.Array) -> tuple[_Descent, jax.Array]:
    """The descent, and whether to sweep again. One output needs that only for precision, if it has come from afar."""
    sweeps = old.sweeps + 1
    fall = old.height.loss - height.loss
    if len(steps) == 1:
        again = (sweeps == 1) & (abs(old.steps[0, 0]) > 2 * abs(steps[0, 0]) + spread)
    else:
        again = (sweeps == 1) | ((fall > 4 * epsilon(steps) * abs(height.loss)) & (sweeps < _MOST_SWEEPS))
    rounding = finite(_FARTHER * epsilon(steps) * (old.height.size + height.size))
    has_risen = (~(fall >= -rounding) | (height.undefined > old.height.undefined)) & (height.bottomless == 0)
    forward = _Descent(steps, height, sweeps, old.retreats), again
    back = old._replace(retreats=old.retreats + 1), old.retreats < _MOST_RETREATS
    return jax.tree.map(functools.partial(jnp.where, has_risen), back, forward)


@stage
def _farther(start: jax.Array, steps: jax.Array) -> jax.Array:
    return start + _FARTHER * (steps - start)


@stage
def _beyond(first: Height, lowest: Height, farther: Height) -> tuple[jax.Array, jax.Array]:
    """`Minimum.is_unbounded` and `is_enclosed`."""
    margin = _CLEARLY * (abs(first.loss) + abs(lowest.loss))
    is_defined = farther.undefined <= lowest.undefined
    has_overflowed = (lowest.bottomless > first.bottomless) | (lowest.loss == -np.inf)
    is_unbounded = has_overflowed | (is_defined & (farther.loss < lowest.loss - margin))
    fall = first.loss - lowest.loss
    return is_unbounded, ~is_defined | (farther.loss - lowest.loss >= _CLEARLY * fall)


def _newton_steps(root: Leaves, steps: jax.Array) -> jax.Array:
    """Move all outputs together, which one at a time is slow at when they are many or coupled."""

    def step(carry: tuple[jax.Array, jax.Array]) -> tuple[tuple[jax.Array, jax.Array], None, jax.Array]:
        steps, count = carry
        point = root.point_after(steps)
        here = Leaves(root.kernels, root.objective, point.raw, root.of_row, root.capacity)
        system = _system(height_of(point, kernels=root.kernels), capacity=root.capacity)
        taken = backtrack(here, point.terms, full_steps(newton_step(here, system)), np.True_, together=True)
        steps, count, again = _added(steps, taken.trial.steps, count)
        return (steps, count), None, again

    return flow.repeat(step, (steps, zeros((), np.int32)))[0][0]


@stage
def _system(height: Height, *, capacity: int) -> NewtonSystem:
    has_slope = (abs(height.G) > _SAME_LOSS * epsilon(height.G) * height.abs_G).any()
    is_root = jnp.arange(capacity)[None] == 0
    G = jnp.where(is_root & has_slope, height.G[:, None], 0)
    H = jnp.where(is_root, height.H[:, None], 0)
    return NewtonSystem(G, H, jnp.zeros_like(height.H), jnp.zeros((), H.dtype))


@stage
def _added(steps: jax.Array, more: jax.Array, count: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    return steps + more[:, :1], count + 1, (more[:, 0] != 0).any() & (count + 1 < _MOST_NEWTON_STEPS)


def _centred(root: Leaves, lowest: _Descent) -> jax.Array:
    """At 0 in the directions where the loss is flat: outputs that it ignores, and the level of all, as in softmax."""

    def flatten(kind: flow.Scalar, steps: jax.Array) -> jax.Array:
        nearer, beyond = _nearer_zero(steps, lowest.height, kind)
        return _if_level(nearer, steps, lowest.height, height_at(root, nearer), height_at(root, beyond))

    return flow.for_loop(2, flatten, lowest.steps)


@stage
def _nearer_zero(steps: jax.Array, height: Height, kind: flow.Scalar) -> tuple[jax.Array, jax.Array]:
    """The steps at 0 in a direction, and a unit further on. A flat direction has the same loss at both."""
    is_ignored = (height.abs_G == 0)[:, None]
    direction = jnp.where(kind == 0, is_ignored, ~is_ignored).astype(steps.dtype)
    mean = (direction * steps).sum(0, keepdims=True) / jnp.maximum(direction.sum(), 1)
    nearer = steps - direction * jnp.where(kind == 0, steps, mean)
    return nearer, nearer + direction


@stage
def _if_level(nearer: jax.Array, steps: jax.Array, lowest: Height, at_nearer: Height, beyond: Height) -> jax.Array:
    # Far from 0, the loss that was found is itself rounded coarsely.
    rounding = _FARTHER * epsilon(steps) * (lowest.size + abs(steps).max() * lowest.abs_G.sum())
    is_level = (abs(at_nearer.loss - lowest.loss) <= rounding) & (abs(beyond.loss - at_nearer.loss) <= rounding)
    return jnp.where(is_level & (at_nearer.undefined <= lowest.undefined), nearer, steps)
