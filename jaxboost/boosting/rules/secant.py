"""The secant rule, for kinks and negative curvature: it needs no second derivative.

g is averaged over a window, h is taken from secants of g, and leaves minimise the loss itself. Lengths come from the
loss, so scaling a loss or its scores scales every result.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting import defaults, leaf_search, window
from jaxboost.boosting.arithmetic import finite, ratio, scaled
from jaxboost.boosting.defaults import Noise
from jaxboost.boosting.leaves import Leaves
from jaxboost.boosting.rules.newton import noise_after
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.stage import loss_stage, packing_stage, stage, whole, zeros
from jaxboost.boosting.settings import AUTOMATIC, GivenPenalties
from jaxboost.boosting.staged_rule import Gradients, LeafValues, Outcome, Round, TreeSums
from jaxboost.boosting.survey import Survey, gradient_sums
from jaxboost.boosting.window import Window
from jaxboost.kernels.dispatch import GradientSums, Kernels
from jaxboost.losses.objective import Objective
from jaxboost.trees.penalties import Penalties

_AVERAGED_AT = -1.5, -0.5, 0.5, 1.5  # windows
_LONGER_SECANTS = 3, 9, 27  # windows downhill, which give a row far from its kink about |g| / |residual|
_LONGER_SHARE = 0.75
_FLOOR = 0.2  # of the mean curvature: a row far from its kink still counts towards a leaf's size
_LEAST_CURVATURE = 0.01  # of |g| / window, for a loss that is straight all along
_REFINEMENTS_PER_STEP = 3  # of the window, while the learning rates add up to one full step
_LOPSIDED_POWER = 1.5
_L2_SHARE = 1 / 20
_MOST_STALLS = 3


class SecantState(NamedTuple):
    """A `Window`, and the rounds in a row that have stalled."""

    window: jax.Array
    lopsidedness: jax.Array
    stalls: jax.Array


@dataclasses.dataclass(frozen=True)
class Secant:
    name = "secant"

    def init(self, like: jax.Array) -> SecantState:
        unknown = zeros(like.shape, like.dtype)
        return SecantState(unknown, unknown, zeros((), like.dtype))

    def gradients(self, round_: Round, state: SecantState) -> tuple[Gradients, SecantState]:
        state = SecantState(*_adapted(round_, Window(state.window, state.lopsidedness)), state.stalls)
        objective = round_.objective
        g, h = _secants(objective, round_.point.raw, round_.point.g, state.window)
        floored = _with_floor(
            g, h, objective.weight, round_.sample, round_.clipping, state.window, kernels=round_.kernels
        )
        return Gradients(g if floored.g is None else floored.g, floored.h), state

    def penalties(
        self, given: GivenPenalties, sums: GradientSums, survey: Survey, noise: Noise, state: SecantState
    ) -> Penalties:
        least = defaults.least_curvature(survey, sums)
        penalties = defaults.penalties(given, sums, noise.share, least, state.lopsidedness**_LOPSIDED_POWER)
        # Leaves take the default λ by rows. By curvature it would hide rows that are far from their kinks.
        return penalties._replace(l2=penalties.l2 * jnp.where(given.reg_lambda == AUTOMATIC, _L2_SHARE, 1))

    def leaf_values(self, round_: Round, leaves: Leaves, tree: TreeSums, state: SecantState) -> LeafValues:
        guess = _guess(tree.by_leaf.G, tree.by_leaf.H, tree.penalties.l2)
        solution = leaf_search.search_leaves(round_, leaves, guess, roughly=True)
        values = leaf_search.bounded(solution, guess)
        return LeafValues(
            leaf_search.shrunk(round_, leaves, values, tree.by_leaf.cover), values, solution.is_minimum, np.True_
        )

    def differentiable_values(self, round_: Round, leaves: Leaves, found: LeafValues, state: SecantState) -> jax.Array:
        values = leaf_search.differentiable_minima(round_, leaves, found, state.window)
        return leaf_search.shrunk(round_, leaves, values)

    def review(self, outcome: Outcome, state: SecantState) -> tuple[SecantState, Noise, jax.Array]:
        """It gives up on a loss that is not plainly convex, once it has stalled in a few rounds in a row."""
        stalls = jnp.where(outcome.has_stalled & outcome.is_troubled, state.stalls + 1, 0)
        return state._replace(stalls=stalls), noise_after(outcome), stalls >= _MOST_STALLS


def _adapted(round_: Round, old: Window) -> Window:
    """Measured in the rule's first round, and then refined a step whenever that is due."""
    old, is_unmeasured, refinements, is_due = _schedule(old, round_.number, round_.settings.learning_rate)

    def adapt() -> Window:
        probe = round_.probe()
        spread = round_.survey.spread

        def measured() -> Window:
            return old._replace(lopsidedness=window.measure_lopsidedness(probe, round_.clipping, spread))

        new = flow.cond(is_unmeasured, measured, lambda: old)
        counted = round_.sample, round_.clipping
        return new._replace(window=window.refine(probe, round_.point.g, counted, new, spread, refinements))

    return flow.cond(is_due, adapt, lambda: old)


@packing_stage
def _schedule(old: Window, number: jax.Array, rate: jax.Array) -> tuple[Window, jax.Array, jax.Array, jax.Array]:
    """`old` unpacked, whether it is unmeasured, the most refinements to make, and whether any are due."""
    is_unmeasured = (old.lopsidedness == 0).any()
    is_first = (old.window == 0).any()
    per_round = _REFINEMENTS_PER_STEP * rate
    is_due = (number * per_round) % 1 < per_round
    refinements = jnp.where(is_first, window.MOST_REFINEMENTS, 1).astype(np.int32)
    return jax.tree.map(whole, old), is_unmeasured, refinements, is_due | is_first | is_unmeasured


@loss_stage
def _secants(objective: Objective, raw: jax.Array, exact_g: jax.Array, width: jax.Array) -> Gradients:
    """Outside the loss's domain, g is taken as unchanged."""
    signs = objective.signs()
    gradient = jax.jit(objective.defined_gradient)  # traced once for all the secants

    def of_output(output: int | jax.Array) -> Gradients:
        def gradient_at(windows: jax.Array) -> jax.Array:
            return finite(gradient(raw + objective.along(output, windows * width[output]))[output], exact_g[output])

        samples = [gradient_at(windows * signs) for windows in _AVERAGED_AT]
        g = sum(samples[1:], samples[0]) / len(samples)
        h = abs(samples[-1] - samples[0]) / (_AVERAGED_AT[-1] - _AVERAGED_AT[0])
        for windows in _LONGER_SECANTS:
            h = jnp.maximum(h, _LONGER_SHARE / windows * abs(gradient_at(-windows * jnp.sign(g)) - g))
        return Gradients(g, h / width[output])

    return objective.for_outputs(of_output)


@stage
def _with_floor(
    g: jax.Array,
    h: jax.Array,
    weight: jax.Array,
    sample: jax.Array | None,
    clipping: jax.Array | None,
    width: jax.Array,
    *,
    kernels: Kernels,
) -> Gradients:
    """In the sample. Without one, g is None, since it is unchanged."""
    g = scaled(g, sample)
    h = scaled(h, sample)
    weight = scaled(weight[None], sample)
    sums = gradient_sums(g, h, clipping, kernels=kernels)
    curvature = jnp.maximum(sums.h, _LEAST_CURVATURE * sums.size / width)
    floor = _FLOOR * ratio(curvature, kernels.total(scaled(weight, clipping))[0])
    return Gradients(None if sample is None else g, h + weight * floor[:, None])  # type: ignore[arg-type]


@stage
def _guess(G: jax.Array, H: jax.Array, l2: jax.Array) -> jax.Array:
    return ratio(-G, H + l2[:, None])
