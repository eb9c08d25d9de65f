"""The trust-region rule, which assumes nothing about the loss but that it has a gradient somewhere.

A least-squares tree is grown on the exact gradient, and its leaves are normalised: one of average gradient moves its
scores by the radius. So neither the size of the gradient nor the curvature decides how far a round goes, and bounded,
saturating and scale-free losses all make steady progress. The radius shrinks when steps overshoot.

At a kink that couples rows, no step along the gradient may descend. Steps are then taken although the loss rises, as
in the subgradient method, and the model ends at its best round.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting import defaults
from jaxboost.boosting.arithmetic import finite, ratio
from jaxboost.boosting.defaults import Noise
from jaxboost.boosting.leaves import Leaves, Point
from jaxboost.boosting.rules.gradient import least_squares
from jaxboost.boosting.rules.newton import noise_after
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.stage import stage, zeros
from jaxboost.boosting.settings import GivenPenalties
from jaxboost.boosting.staged_rule import Gradients, LeafValues, Outcome, Round, TreeSums
from jaxboost.boosting.survey import Survey, gradient_sums
from jaxboost.kernels.dispatch import GradientSums, Kernels
from jaxboost.trees.gain import leaf_value
from jaxboost.trees.penalties import Penalties

_LONGEST = 4  # radii, that a leaf may move however steep its gradient
_PATIENCE = 5  # rounds without a new lowest loss, after which the radius is halved
_REGROWTH = 1.1  # of the radius after a round that went well, up to the chosen step
_TINY_STEP = 1e-3  # of a full step, where the slope tells a minimum at a kink from a gradient that misleads
_STILL_STEEP = 0.1  # of the slope before the step


class Region(NamedTuple):
    """The state of the rule.

    Attributes:
        shrinkage: The share of the chosen step that the radius has lost.
        misses: Rounds since the loss was last at its lowest, or the radius was halved.
    """

    shrinkage: jax.Array
    misses: jax.Array


@dataclasses.dataclass(frozen=True)
class TrustRegion:
    couples_rows: bool
    name = "trust_region"

    def init(self, like: jax.Array) -> Region:
        zero = zeros((), like.dtype)
        return Region(zero, zero)

    def gradients(self, round_: Round, state: Region) -> tuple[Gradients, Region]:
        g = flow.cond(
            _is_singular(round_.point, kernels=round_.kernels),
            lambda: _finite(round_.probe().jittered(round_.survey.spread).gradient_here()),
            lambda: round_.point.g,
        )
        return least_squares(g, round_.objective.weight, round_.sample), state

    def penalties(
        self, given: GivenPenalties, sums: GradientSums, survey: Survey, noise: Noise, state: Region
    ) -> Penalties:
        return defaults.penalties(given, sums, noise.share, least=0.0, row_cost=1.0)

    def leaf_values(self, round_: Round, leaves: Leaves, tree: TreeSums, state: Region) -> LeafValues:
        G, H, _ = tree.by_leaf
        values = _normalised(G, H, tree.sums, tree.penalties.l2, tree.penalties.l1, round_.step, state.shrinkage)

        def check() -> flow.Scalar:
            return _is_downhill(values, G, leaves.slopes_after(_tiny(values)))

        is_downhill: flow.Scalar = flow.cond(round_.has_learned, lambda: np.False_, check)
        return LeafValues(values, values, np.zeros(values.shape, bool), np.bool_(not self.couples_rows), is_downhill)

    def differentiable_values(self, round_: Round, leaves: Leaves, found: LeafValues, state: Region) -> jax.Array:
        g, h = least_squares(round_.point.g, round_.objective.weight, round_.sample)
        whole = gradient_sums(g, h, round_.clipping, kernels=round_.kernels)
        penalties = self.penalties(round_.settings.penalties, whole, round_.survey, round_.noise, state)
        G, H = dataclasses.replace(leaves, sample=None).sums(g, h)
        values = _normalised(G, H, whole, penalties.l2, penalties.l1, round_.step, state.shrinkage)
        return jnp.where(_is_singular(round_.point, kernels=round_.kernels), found.values, values)

    def review(self, outcome: Outcome, state: Region) -> tuple[Region, Noise, jax.Array]:
        """It never gives up, being the last resort."""
        if self.couples_rows:
            misses = jnp.where(outcome.is_lowest, 0, state.misses + 1)
            shrinks = misses >= _PATIENCE
            grows = outcome.is_lowest
        else:
            misses = state.misses
            shrinks = outcome.overshot_share > 0.5
            grows = ~shrinks
        share = (1 - state.shrinkage) * jnp.where(shrinks, 0.5, jnp.where(grows, _REGROWTH, 1))
        state = state._replace(shrinkage=1 - jnp.clip(share, 1e-6, 1), misses=jnp.where(shrinks, 0, misses))
        # Its gains are not in the units of the loss, so the noise is a share of what the gradient holds now.
        return state, noise_after(outcome._replace(fall=jnp.zeros_like(outcome.fall))), jnp.array(False)


@stage
def _is_singular(point: Point, *, kernels: Kernels) -> jax.Array:
    """Whether the scores say nothing of the way down, as equal ones do to a correlation."""
    return ~jnp.isfinite(kernels.total(point.terms).sum()) | (kernels.gradient_sums(point.h, point.g).size == 0).all()


@stage
def _tiny(values: jax.Array) -> jax.Array:
    return _TINY_STEP * values


@stage
def _is_downhill(values: jax.Array, G: jax.Array, slopes: jax.Array) -> jax.Array:
    has_splits = (values != 0).any(0).sum() > 1
    return has_splits & ((slopes * values).sum() < _STILL_STEEP * (G * values).sum())


@stage
def _finite(g: jax.Array) -> jax.Array:
    return finite(g)


@stage
def _normalised(
    G: jax.Array, H: jax.Array, whole: GradientSums, l2: jax.Array, l1: jax.Array, step: jax.Array, shrinkage: jax.Array
) -> jax.Array:
    is_filled = H + l2[:, None] > 0
    mean_g = jnp.where(is_filled, leaf_value(G, jnp.where(is_filled, H, 1), l2[:, None], l1[:, None]), 0)
    in_radii = ratio(mean_g, ratio(whole.size, whole.h)[:, None])
    return jnp.clip(in_radii, -_LONGEST, _LONGEST) * ((1 - shrinkage) * step)[:, None]
