"""Derivatives of leaf values that a line search found, by the implicit function theorem."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxboost.boosting.leaves import Leaves, of_rows

_KINK = 1e-3  # a leaf with less than this share of its averaged curvature sits on a kink
_MOST_SOLVED_OUTPUTS = 64  # beyond this, the Hessian's diagonal stands for its blocks
_SINGULAR = 1e-5


def implicit(leaves: Leaves, values: jax.Array, l2: jax.Array, l1: jax.Array, window: jax.Array) -> jax.Array:
    """`values`, which minimise the loss plus penalties, with the derivatives that follow from staying its minimum.

    A minimum at a kink has no curvature to divide by. There the loss is first averaged over (outputs,) windows.
    """
    values = lax.stop_gradient(values)
    raw = leaves.raw + of_rows(values, leaves.of_row)
    moving = dataclasses.replace(leaves, raw=raw)
    fixed = dataclasses.replace(leaves, raw=lax.stop_gradient(raw), objective=lax.stop_gradient(leaves.objective))
    fixed_l2 = lax.stop_gradient(l2)

    def change_of(G: jax.Array) -> jax.Array:
        """0, with the derivatives of the penalised slope."""
        slope = G + l2 * values + l1 * jnp.sign(values)
        return slope - lax.stop_gradient(slope)

    (G,) = moving.sums(moving.objective.gradient(raw))
    (H,) = fixed.sums(fixed.objective.diagonal(fixed.raw))
    result = values
    if not leaves.objective.couples_rows:
        averaged_G, averaged_H = _averaged(moving, fixed, window)
        is_on_kink = (averaged_H > 0) & (abs(H) < _KINK * averaged_H)
        result -= jnp.where(is_on_kink, change_of(averaged_G) / jnp.where(is_on_kink, averaged_H + fixed_l2, 1), 0)
        H = jnp.where(is_on_kink, 0, H)
    is_smooth = (H > 0) & ((values != 0) | (l1 == 0))
    slope = jnp.where(is_smooth, change_of(G), 0)
    if len(raw) == 1 or len(raw) > _MOST_SOLVED_OUTPUTS:
        return result - slope / jnp.where(is_smooth, H + fixed_l2, 1)
    return result - _solve_blocks(fixed, slope, jnp.where(is_smooth, H, 0), fixed_l2)


def _averaged(moving: Leaves, fixed: Leaves, window: jax.Array) -> list[jax.Array]:
    """G and H of the loss averaged over the windows, by central differences."""

    def of_output(output: int | jax.Array) -> tuple[jax.Array, jax.Array]:
        shift = fixed.objective.along(output, window[output])
        g = moving.objective.values(moving.raw + shift) - moving.objective.values(moving.raw - shift)
        h = fixed.objective.gradient(fixed.raw + shift) - fixed.objective.gradient(fixed.raw - shift)
        return g / (2 * window[output]), h[output] / (2 * window[output])

    return moving.sums(*moving.objective.for_outputs(of_output))


def _solve_blocks(leaves: Leaves, slope: jax.Array, H: jax.Array, l2: jax.Array) -> jax.Array:
    """Each leaf's `(Hessian + λ)⁻¹ slope`, linear in `slope`. Outputs with H = 0 stay where they are."""
    objective = leaves.objective
    scale = jnp.where(H > 0, lax.rsqrt(H + l2), 0)

    def column(output: int | jax.Array) -> jax.Array:
        return leaves.sums(objective.hessian_times(leaves.raw, objective.along(output, 1.0)))[0]

    blocks = (objective.for_outputs(column) * scale[None] * scale[:, None]).T
    off_diagonal = blocks if len(leaves.of_row) == 1 else jnp.zeros_like(blocks)
    inverse = jnp.linalg.pinv(jnp.where(jnp.eye(len(H), dtype=bool)[None], 1, off_diagonal), rtol=_SINGULAR)
    return scale * jnp.einsum("lij,jl->il", inverse, scale * slope, precision="highest")
