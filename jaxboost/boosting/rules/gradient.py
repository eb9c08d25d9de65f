"""Friedman's gradient boosting (2001): a least-squares tree on g, whose leaves minimise the loss itself."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.boosting import defaults, leaf_search, window
from jaxboost.boosting.arithmetic import ratio, scaled
from jaxboost.boosting.defaults import Noise
from jaxboost.boosting.leaf_search import Solution
from jaxboost.boosting.leaves import Leaves
from jaxboost.boosting.probes import Probe
from jaxboost.boosting.rules.newton import NoState
from jaxboost.boosting.run.stage import stage
from jaxboost.boosting.settings import GivenPenalties
from jaxboost.boosting.staged_rule import Gradients, LeafSums, LeafValues, Outcome, Round, TreeSums
from jaxboost.boosting.survey import Survey
from jaxboost.kernels.dispatch import GradientSums
from jaxboost.trees.penalties import Penalties


@dataclasses.dataclass(frozen=True)
class Gradient:
    """A leaf without a minimum, such as a pure one under log loss, takes one Newton step."""

    name = "gradient"

    def init(self, like: jax.Array) -> NoState:
        return NoState()

    def gradients(self, round_: Round, state: NoState) -> tuple[Gradients, NoState]:
        return least_squares(round_.point.g, round_.objective.weight, round_.sample), state

    def penalties(
        self, given: GivenPenalties, sums: GradientSums, survey: Survey, noise: Noise, state: NoState
    ) -> Penalties:
        return defaults.penalties(given, sums, noise.share, least=0.0, row_cost=1.0)

    def leaf_values(self, round_: Round, leaves: Leaves, tree: TreeSums, state: NoState) -> LeafValues:
        newton = _newton_values(round_, leaves)
        guess = _guess(newton, tree.by_leaf, tree.penalties.l2)
        solution = leaf_search.search_leaves(round_, leaves, guess, roughly=False)
        values = _or_newton(solution, newton, guess)
        return LeafValues(
            leaf_search.shrunk(round_, leaves, values, tree.by_leaf.cover), values, solution.is_minimum, np.False_
        )

    def differentiable_values(self, round_: Round, leaves: Leaves, found: LeafValues, state: NoState) -> jax.Array:
        objective, point, clipping = lax.stop_gradient((round_.objective, round_.point, round_.clipping))
        probe = Probe.at(round_.kernels, objective, point.raw, round_.trees, round_.capacity)
        width = window.measure(probe, point.g, clipping, round_.survey.spread)
        values = leaf_search.differentiable_minima(round_, leaves, found, width)
        newton = _newton_values(round_, leaves)
        return leaf_search.shrunk(
            round_, leaves, values + jnp.where(found.is_minimum, 0, newton - lax.stop_gradient(newton))
        )

    def review(self, outcome: Outcome, state: NoState) -> tuple[NoState, Noise, jax.Array]:
        """Its h is no curvature, so its gains say nothing of the noise."""
        return state, outcome.noise, jnp.array(False)


@stage
def least_squares(g: jax.Array, weight: jax.Array, sample: jax.Array | None) -> Gradients:
    """With the rows' weights for h, the gain of a split is its fall in the squared error of g."""
    return Gradients(scaled(g, sample), scaled(jnp.broadcast_to(weight, g.shape), sample))


def _newton_values(round_: Round, leaves: Leaves) -> jax.Array:
    G, H = leaves.sums(round_.point.g, round_.point.h)
    return _where_curved(G, H, round_.settings.penalties.reg_lambda)


@stage
def _where_curved(G: jax.Array, H: jax.Array, reg_lambda: jax.Array) -> jax.Array:
    return jnp.where(H > 0, ratio(-G, H + jnp.maximum(reg_lambda, 0)), 0)


@stage
def _guess(newton: jax.Array, sums: LeafSums, l2: jax.Array) -> jax.Array:
    return jnp.where(newton != 0, newton, ratio(-sums.G, sums.H + l2[:, None]))


@stage
def _or_newton(solution: Solution, newton: jax.Array, guess: jax.Array) -> jax.Array:
    return jnp.where(~solution.is_minimum & (newton != 0), newton, leaf_search.bounded(solution, guess))
