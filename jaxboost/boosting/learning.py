"""Fitting the parameters of `Loss.learn` with the scores held fixed, by Levenberg and Marquardt's damped Newton steps.

Rounds alternate: a step in the parameters, and then a tree. The damping is raised until the step is downhill, stays in
the loss's domain and lowers it about as promised, so parameters may have any scale, and need no constraints.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.scipy.linalg import cho_solve

from jaxboost.boosting.arithmetic import epsilon, finite, ratio
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.stage import loss_stage
from jaxboost.kernels.dispatch import Kernels
from jaxboost.losses.objective import Objective

Params = dict[str, jax.Array]

MOST_STEPS = 200  # from a far-off start; each takes an exponential's argument at least a half nearer
_LEAST_DAMPING = 1e-4
_DAMPING_FACTOR = 4
_MOST_TRIES = 20
_ENOUGH = 0.25  # of the fall that the slope promises; an exact Newton step gives a half
_TOO_GOOD = 2  # times that: more is the formula's rounding, as of a gamma function's at a huge argument
_NEGLIGIBLE = 8  # epsilons of the loss: a step that promises less is not taken
_EXPLOSION = 1e12  # times the first size of the loss
_VANISHED = 1e-4  # of that, and of 1 for each row
_FEW_STEPS = 8  # in which Newton's method reaches a minimum that is 0


class _Quadratic(NamedTuple):
    """The loss near some parameters, in units in which each of their numbers has a curvature of about 1.

    Attributes:
        unit: (numbers,) the change of each for a step of 1.
    """

    gradient: jax.Array
    hessian: jax.Array
    unit: jax.Array

    def inverse(self, damping: jax.Array | float) -> jax.Array:
        """Of the damped Hessian. It is NaN unless that is positive definite."""
        identity = jnp.eye(len(self.unit), dtype=self.unit.dtype)
        return cho_solve((jnp.linalg.cholesky(self.hessian + damping * identity), True), identity)


class _Try(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    numbers: jax.Array
    is_taken: jax.Array
    goes_on: jax.Array


class _Descent(NamedTuple):
    steps: jax.Array
    numbers: jax.Array
    size: jax.Array
    has_moved: jax.Array


@loss_stage
def learn(
    objective: Objective, raw: jax.Array, most_steps: flow.Scalar, *, kernels: Kernels
) -> tuple[Params, jax.Array]:
    """The parameters after at most so many steps, and whether they show no sign of reaching a minimum."""
    first, unravel = ravel_pytree(objective.learned)

    def descend(old: _Descent) -> _Descent:
        numbers, size, has_moved = _step(objective.with_params(unravel(old.numbers)), raw, kernels)
        return _Descent(old.steps + 1, numbers, size, has_moved)

    start = _Descent(jnp.int32(0), first, jnp.zeros((), first.dtype), jnp.array(True))
    last = lax.while_loop(lambda last: last.has_moved & (last.steps < most_steps), descend, start)
    first_size = _size(objective.values(raw), kernels)
    usual_size = kernels.psum(objective.weight.sum())
    has_faded = (last.size < _VANISHED * jnp.minimum(first_size, usual_size)) & (last.steps > _FEW_STEPS)
    return unravel(last.numbers), last.has_moved | has_faded | (last.size > _EXPLOSION * first_size)


def differentiable(objective: Objective, raw: jax.Array, *, kernels: Kernels) -> Params:
    """A function with the derivatives that the parameters have if they stay a minimum of the loss."""
    fixed, fixed_raw = lax.stop_gradient((objective, raw))
    quadratic = _quadratic(fixed, fixed_raw, _size(fixed.values(fixed_raw), kernels), kernels)
    gradient = quadratic.unit * kernels.psum(objective.learned_gradient(raw).sum(1))
    step = jnp.matmul(finite(quadratic.inverse(_LEAST_DAMPING)), gradient, precision="highest")
    return ravel_pytree(objective.learned)[1](-quadratic.unit * step)


def _size(terms: jax.Array, kernels: Kernels) -> jax.Array:
    return kernels.psum(abs(finite(terms)).sum())


def _quadratic(objective: Objective, raw: jax.Array, size: jax.Array, kernels: Kernels) -> _Quadratic:
    numbers, unravel = ravel_pytree(objective.learned)
    by_term, change = jax.linearize(lambda at: objective.with_params(unravel(at)).learned_gradient(raw), numbers)
    columns = lax.map(lambda along: finite(change(along)).sum(1), jnp.eye(len(numbers), dtype=numbers.dtype))
    hessian = kernels.psum(columns)
    by_term = finite(by_term)
    # Where there is little curvature, the squared slopes stand in for it, as they do for a likelihood's.
    mean_term = size / kernels.psum((by_term != 0).any(0).sum(dtype=size.dtype))
    slopes = kernels.psum((by_term * ratio(by_term, mean_term)).sum(1))
    curvature = jnp.maximum(abs(jnp.diagonal(hessian)), slopes)
    unit = ratio(jnp.ones_like(curvature), jnp.sqrt(curvature))
    return _Quadratic(unit * kernels.psum(by_term.sum(1)), unit[:, None] * hessian * unit[None], unit)


def _step(objective: Objective, raw: jax.Array, kernels: Kernels) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The next numbers, the summed size of the loss's terms before the step, and whether one was taken."""
    numbers, unravel = ravel_pytree(objective.learned)
    before = objective.values(raw)
    size = _size(before, kernels)
    quadratic = _quadratic(objective, raw, size, kernels)

    def attempt(last: _Try) -> _Try:
        damping = _LEAST_DAMPING * _DAMPING_FACTOR ** last.count.astype(numbers.dtype)
        step = -(quadratic.inverse(damping) * quadratic.gradient[None]).sum(1)
        promised = -(quadratic.gradient * step).sum()
        trial = numbers + quadratic.unit * step
        fall = kernels.psum((before - objective.with_params(unravel(trial)).values(raw)).sum())
        is_negligible = promised <= _NEGLIGIBLE * epsilon(size) * size
        is_taken = (fall > _ENOUGH * promised) & (fall < _TOO_GOOD * promised) & ~is_negligible
        return _Try(last.count + 1, trial, is_taken, ~is_taken & ~is_negligible & (last.count + 1 < _MOST_TRIES))

    last = lax.while_loop(
        lambda last: last.goes_on, attempt, _Try(jnp.int32(0), numbers, jnp.array(False), jnp.array(True))
    )
    return jnp.where(last.is_taken, last.numbers, numbers), size, last.is_taken
