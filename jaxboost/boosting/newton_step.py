"""The Newton step of a tree's leaves, `−(Hessian + λ)⁻¹ G`.

Coupled outputs or leaves are solved by Steihaug's preconditioned conjugate gradients, which need only products with
the Hessian: memory does not grow as outputs², a singular direction is never entered, and negative curvature ends the
solve. Many outputs that meet only in sums, as in softmax, take the diagonal step, which needs fewer, cheaper rounds.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxboost.boosting.arithmetic import epsilon, scaled
from jaxboost.boosting.leaves import Leaves, of_rows
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.stage import loss_stage, packing_stage, stage, whole
from jaxboost.losses.objective import Objective
from jaxboost.trees.gain import leaf_value

_EXACT_OUTPUTS = 8  # conjugate gradients solve K equations in K iterations
_ITERATIONS = 3  # for more unknowns than that
_SINGULAR = 1e-3  # a direction with less than this share of its diagonal's curvature is not entered
_CONVERGED = 10  # epsilons of the first residual


class NewtonSystem(NamedTuple):
    """G and the Hessian's diagonal H are (outputs, leaves), l2 is (outputs,), and l1 is one number."""

    G: jax.Array
    H: jax.Array
    l2: jax.Array
    l1: jax.Array


class _Solver(NamedTuple):
    """`size` is the squared norm of the preconditioned residual, for each system that is solved."""

    steps: jax.Array
    residual: jax.Array
    direction: jax.Array
    size: jax.Array
    first_size: jax.Array
    goes_on: jax.Array


def is_diagonal(leaves: Leaves) -> bool:
    """Whether `newton_step` is just `diagonal_step`."""
    outputs = leaves.objective.outputs
    if outputs == 1:
        return not leaves.interact
    return outputs > _EXACT_OUTPUTS and not leaves.objective.is_entangled


@stage
def diagonal_step(system: NewtonSystem) -> jax.Array:
    """`−G / (H + λ)`, and 0 for a leaf without curvature."""
    l2 = system.l2[:, None]
    is_curved = system.H + l2 > 0
    return jnp.where(is_curved, leaf_value(system.G, jnp.where(is_curved, system.H, 1), l2, system.l1), 0)


def newton_step(leaves: Leaves, system: NewtonSystem) -> jax.Array:
    if is_diagonal(leaves):
        return diagonal_step(system)

    def iterate(index: flow.Scalar, solver: _Solver) -> _Solver:
        by_row = _hessian_times(leaves.objective, leaves.raw, solver.direction, leaves.of_row, leaves.sample)
        return _iterate(system, solver, leaves.sums(by_row)[0], index, together=leaves.interact)

    outputs = leaves.objective.outputs
    iterations = outputs if outputs <= _EXACT_OUTPUTS and not leaves.interact else _ITERATIONS
    return flow.for_loop(iterations, iterate, _begin(system, together=leaves.interact)).steps


@loss_stage
def _hessian_times(
    objective: Objective, raw: jax.Array, steps: jax.Array, leaf: jax.Array, sample: jax.Array | None
) -> jax.Array:
    return objective.hessian_times(raw, scaled(of_rows(steps, leaf), sample))


@packing_stage
def _begin(system: NewtonSystem, *, together: bool) -> _Solver:
    residual = system.G - jnp.clip(system.G, -system.l1, system.l1)
    direction = diagonal_step(system)
    size = -_dot(residual, direction, together)
    return _Solver(jnp.zeros_like(residual), residual, whole(direction), size, size, size > 0)


@packing_stage
def _iterate(system: NewtonSystem, old: _Solver, product: jax.Array, index: flow.Scalar, *, together: bool) -> _Solver:
    """`product` is the Hessian times the direction. If the very first direction has no curvature, it is the step."""
    l2 = system.l2[:, None]
    product = product + l2 * old.direction
    curvature = _dot(old.direction, product, together)
    is_curved = curvature > _SINGULAR * _dot(old.direction, (system.H + l2) * old.direction, together)
    goes_on = old.goes_on & is_curved & (old.size > (_CONVERGED * epsilon(product)) ** 2 * old.first_size)
    length = jnp.where(goes_on, old.size / jnp.where(goes_on, curvature, 1), index == 0)
    residual = jnp.where(goes_on, old.residual + length * product, 0)
    preconditioned = diagonal_step(system._replace(G=residual, l1=jnp.zeros_like(system.l1)))
    size = -_dot(residual, preconditioned, together)
    direction = preconditioned + size / jnp.where(goes_on, old.size, 1) * old.direction
    return _Solver(old.steps + length * old.direction, residual, whole(direction), size, old.first_size, goes_on)


def _dot(left: jax.Array, right: jax.Array, together: bool) -> jax.Array:
    """For one system of all leaves, or for a system for each leaf."""
    return (left * right).sum(None if together else 0, keepdims=True)
