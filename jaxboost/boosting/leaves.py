"""The values of a tree's leaves, once its splits are fixed. Values are (outputs, leaves)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.boosting.line_search import line_search
from jaxboost.kernels.dispatch import Kernels
from jaxboost.losses.objective import Objective
from jaxboost.trees.split import leaf_value

_EXACT_OUTPUTS = 8  # conjugate gradients solve K equations in K steps
_STEPS = 3  # for more unknowns than that
_LEAF_REACH = 1e7


@dataclasses.dataclass(frozen=True)
class Leaves:
    """Rows in leaves: `of_row` is (1, rows), or (outputs, rows) with a tree for each output."""

    kernels: Kernels
    objective: Objective
    of_row: jax.Array
    count: int

    @property
    def interact(self) -> bool:
        """Whether one leaf's value changes the loss of another's rows."""
        return self.objective.couples_rows or len(self.of_row) > 1

    def sums(self, by_row: jax.Array) -> jax.Array:
        """(outputs, rows) -> (outputs, leaves)."""
        return self.all_sums(by_row)[0]

    def all_sums(self, *by_row: jax.Array) -> list[jax.Array]:
        """`sums` of several arrays, in one pass."""
        if len(self.of_row) == 1:
            return self.kernels.leaf_sums(by_row, self.of_row[0], self.count)
        flat = [jnp.broadcast_to(part, self.of_row.shape).reshape(1, -1) for part in by_row]
        sums = self.kernels.leaf_sums(flat, self._places(len(self.of_row)).ravel(), len(self.of_row) * self.count)
        return [part.reshape(-1, self.count) for part in sums]

    def spread(self, values: jax.Array) -> jax.Array:
        """(outputs, leaves) -> (outputs, rows)."""
        return values.ravel().at[self._places(len(values))].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def _places(self, outputs: int) -> jax.Array:
        """(outputs, rows) indices into flat (outputs, leaves)."""
        return self.of_row + self.count * jnp.arange(outputs, dtype=np.int32)[:, None]

    def only(self, output: Any) -> "Leaves":
        return self if len(self.of_row) == 1 else dataclasses.replace(self, of_row=self.of_row[output][None])


def newton(leaves: Leaves, raw: jax.Array, G: jax.Array, H: jax.Array, l2: jax.Array, l1: jax.Array) -> jax.Array:
    """`−(Hessian + λ)⁻¹ G`, where H is the Hessian's diagonal and l2 is (outputs, 1).

    Coupled outputs or leaves are solved by conjugate gradients, which need only products with the Hessian: memory
    does not grow as outputs², a singular direction is never entered, and negative curvature ends the solve.
    Many outputs that meet only in sums, as in softmax, take the diagonal step: it converges in fewer, cheaper rounds.
    """

    def diagonal_step(slope: jax.Array, l1: Any = 0.0) -> jax.Array:
        return jnp.where(H + l2 > 0, leaf_value(slope, jnp.where(H + l2 > 0, H, 1), l2, l1), 0)

    direction, outputs = diagonal_step(G, l1), len(G)
    if (outputs == 1 and not leaves.interact) or (outputs > _EXACT_OUTPUTS and not leaves.objective.is_entangled):
        return direction

    def dot(a: jax.Array, b: jax.Array) -> jax.Array:
        return (a * b).sum(None if leaves.interact else 0, keepdims=True)

    def improve(state: tuple, index: jax.Array) -> tuple[tuple, None]:
        values, slope, direction, size, going = state
        bent = leaves.sums(leaves.objective.hessian_times(raw, leaves.spread(direction))) + l2 * direction
        curvature = dot(direction, bent)
        going &= (curvature > 1e-3 * dot(direction, (H + l2) * direction)) & (
            size > 100 * np.finfo(G.dtype).eps ** 2 * first
        )
        length = jnp.where(going, size / jnp.where(going, curvature, 1), index == 0)
        slope = jnp.where(going, slope + length * bent, 0)
        next_size = -dot(slope, diagonal_step(slope))
        turned = diagonal_step(slope) + next_size / jnp.where(going, size, 1) * direction
        return (values + length * direction, slope, turned, next_size, going), None

    slope = G - jnp.clip(G, -l1, l1)
    first = -dot(slope, direction)
    steps = outputs if outputs <= _EXACT_OUTPUTS and not leaves.interact else _STEPS
    return lax.scan(improve, (jnp.zeros_like(G), slope, direction, first, first > 0), jnp.arange(steps))[0][0]


def temper(values: jax.Array, bend: jax.Array) -> jax.Array:
    """Shorten Newton steps longer than 1/bend, over which curvature changes, as an exponential loss would want."""
    length = jnp.maximum(abs(values * bend[:, None]).max(0, keepdims=True), 1)
    return values * ((1 + jnp.log(length)) / length)


def search(
    leaves: Leaves, raw: jax.Array, guess: jax.Array, l2: jax.Array, l1: jax.Array, tolerance: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Minimise the true loss plus penalties, one output after another. Also says where a minimum exists."""
    objective = leaves.objective

    def minima(slope: Any, guess: jax.Array) -> tuple[jax.Array, jax.Array]:
        finest = tolerance * jnp.clip(tolerance, 0.01, 1 / 16) * guess  # a minimum nearer than this counts as 0
        return line_search(slope, guess, tolerance, finest, _LEAF_REACH)

    def penalised(slope: jax.Array, values: jax.Array, l2: jax.Array) -> jax.Array:
        return slope + l2 * values + jnp.where(values == 0, -jnp.clip(slope, -l1, l1), l1 * jnp.sign(values))

    if objective.couples_rows:  # all leaves move together, along the guess

        def along(length: jax.Array) -> jax.Array:
            slope = leaves.sums(objective.defined_gradient(raw + leaves.spread(length * guess)))
            return (penalised(slope, length * guess, l2) * guess).sum()

        length, rose = minima(along, jnp.ones((), raw.dtype))
        return length * guess, jnp.broadcast_to(rose, guess.shape)

    def one_output(raw: jax.Array, output: Any) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        own, size = leaves.only(output), abs(guess[output])

        def moved(values: jax.Array) -> jax.Array:
            return raw + objective.along(output, own.spread(values[None])[0])

        def slope(values: jax.Array) -> jax.Array:
            return penalised(
                own.sums(objective.defined_gradient(moved(values))[output][None])[0], values, l2[output, 0]
            )

        values, rose = minima(slope, jnp.where(size > 0, size, size.max()))
        return moved(jnp.where(rose, values, 0)), (values, rose)

    if len(raw) == 1:
        return jax.tree.map(lambda x: x[None], one_output(raw, 0)[1])
    return lax.scan(one_output, raw, jnp.arange(len(raw)))[1]


def implicit(
    leaves: Leaves, raw: jax.Array, values: jax.Array, l2: jax.Array, l1: jax.Array, window: jax.Array
) -> jax.Array:
    """`values`, which minimise the loss, with the derivatives that the implicit function theorem gives them.

    A minimum at a kink has no curvature to divide by. There the loss is first averaged over (outputs,) windows.
    """
    objective, values = leaves.objective, lax.stop_gradient(values)
    at = raw + leaves.spread(values)
    fixed = dataclasses.replace(leaves, objective=lax.stop_gradient(objective))
    fixed_at, fixed_l2 = lax.stop_gradient((at, l2))
    penalty = l2 * values + l1 * jnp.sign(values)

    def change(slope: jax.Array) -> jax.Array:
        return slope + penalty - lax.stop_gradient(slope + penalty)

    H = fixed.sums(fixed.objective.diagonal(fixed_at))
    slope, rough = change(leaves.sums(objective.gradient(at))), jnp.zeros_like(values)
    if not objective.couples_rows:

        def averaged(output: Any) -> tuple[jax.Array, jax.Array]:
            shift = objective.along(output, jnp.full_like(raw[0], window[output]))
            g = objective.values(at + shift) - objective.values(at - shift)
            h = (fixed.objective.gradient(fixed_at + shift) - fixed.objective.gradient(fixed_at - shift))[output]
            return (g if objective.sample is None else g * objective.sample) / (2 * window[output]), h / (
                2 * window[output]
            )

        wide_G, wide_H = leaves.all_sums(*objective.for_outputs(averaged))
        at_kink = (wide_H > 0) & (abs(H) < 1e-3 * wide_H)
        rough = jnp.where(at_kink, -change(wide_G) / jnp.where(at_kink, wide_H + fixed_l2, 1), 0)
        H = jnp.where(at_kink, 0, H)
    usable = (H > 0) & ((values != 0) | (l1 == 0))
    slope, H = jnp.where(usable, slope, 0), jnp.where(usable, H, 0)
    if len(raw) == 1 or len(raw) > 64:
        return values + rough - slope / jnp.where(usable, H + fixed_l2, 1)
    return values + rough - _solve_blocks(fixed, fixed_at, slope, H, fixed_l2)


def _solve_blocks(leaves: Leaves, raw: jax.Array, slope: jax.Array, H: jax.Array, l2: jax.Array) -> jax.Array:
    """Each leaf's `(Hessian + λ)⁻¹ slope`, linear in `slope`. Outputs with H = 0 stay where they are."""
    objective, scale = leaves.objective, jnp.where(H > 0, lax.rsqrt(H + l2), 0)
    blocks = objective.for_outputs(
        lambda k: leaves.sums(objective.hessian_times(raw, objective.along(k, jnp.ones_like(raw[0]))))
    )
    blocks = (blocks * scale[None] * scale[:, None]).T
    blocks = jnp.where(jnp.eye(len(H), dtype=bool)[None], 1, 0 if len(leaves.of_row) > 1 else blocks)
    return scale * jnp.einsum("lij,jl->il", jnp.linalg.pinv(blocks, rtol=1e-5), scale * slope)
