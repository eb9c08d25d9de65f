"""Newton boosting, as in XGBoost: trees on the loss's own g and h, with leaves of `−G / (H + λ)`."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting import defaults
from jaxboost.boosting.defaults import Noise
from jaxboost.boosting.leaves import Leaves
from jaxboost.boosting.newton_step import NewtonSystem, diagonal_step, is_diagonal, newton_step
from jaxboost.boosting.run.stage import stage
from jaxboost.boosting.sampling import in_sample
from jaxboost.boosting.settings import GivenPenalties
from jaxboost.boosting.staged_rule import Gradients, LeafSums, LeafValues, Outcome, Round, TreeSums
from jaxboost.boosting.survey import Survey, gradient_sums, uncurved_share
from jaxboost.kernels.dispatch import GradientSums
from jaxboost.trees.penalties import Penalties

_LENIENCE = 4  # times the uncurved share that would have ruled Newton steps out at the start


class NoState(NamedTuple):
    """The state of a rule that carries nothing from round to round."""


@dataclasses.dataclass(frozen=True)
class Newton:
    """The textbook rule, unless it is `safeguarded`: then long steps are tempered, and none may raise the loss."""

    safeguarded: bool = False
    couples_rows: bool = False
    name = "newton"

    def init(self, like: jax.Array) -> NoState:
        return NoState()

    def gradients(self, round_: Round, state: NoState) -> tuple[Gradients, NoState]:
        return exact_gradients(round_), state

    def penalties(
        self, given: GivenPenalties, sums: GradientSums, survey: Survey, noise: Noise, state: NoState
    ) -> Penalties:
        return defaults.penalties(given, sums, noise.share, defaults.least_curvature(survey, sums), row_cost=1.0)

    def leaf_values(self, round_: Round, leaves: Leaves, tree: TreeSums, state: NoState) -> LeafValues:
        system = NewtonSystem(tree.by_leaf.G, tree.by_leaf.H, tree.penalties.l2, round_.settings.penalties.reg_alpha)
        if not self.safeguarded:
            values = newton_step(leaves, system)
        elif is_diagonal(leaves):
            values = _tempered_diagonal_step(system, round_.survey)
        else:
            values = _tempered(newton_step(leaves, system), round_.survey)
        return LeafValues(values, values, np.zeros(values.shape, bool), np.bool_(self.safeguarded))

    def differentiable_values(self, round_: Round, leaves: Leaves, found: LeafValues, state: NoState) -> jax.Array:
        g, h = exact_gradients(round_)
        sums = gradient_sums(g, h, round_.clipping, kernels=round_.kernels)
        penalties = self.penalties(round_.settings.penalties, sums, round_.survey, round_.noise, state)
        G, H = dataclasses.replace(leaves, sample=None).sums(g, h)
        return self.leaf_values(round_, leaves, TreeSums(sums, penalties, LeafSums(G, H, H)), state).values

    def review(self, outcome: Outcome, state: NoState) -> tuple[NoState, Noise, jax.Array]:
        """It gives up if it stalls, rows have lost their curvature, or the leaves that overshot promised the most."""
        sums = outcome.sums
        is_uncurved = (sums.unmet > _LENIENCE * uncurved_share(self.couples_rows) * sums.size).any()
        overshot = outcome.overshot_share > 0.5
        are_leaves_apart = outcome.change.by_leaf.size > 1
        gives_up = is_uncurved | (overshot & are_leaves_apart & (outcome.learning_rate <= 1))
        return state, noise_after(outcome), gives_up | (outcome.is_troubled & outcome.has_stalled)


def exact_gradients(round_: Round) -> Gradients:
    exact = Gradients(round_.point.g, round_.point.h)
    return exact if round_.sample is None else Gradients(*in_sample(exact, round_.sample))


def noise_after(outcome: Outcome) -> Noise:
    """For a rule whose h is a curvature, so that its gains are in the units of the loss."""
    return defaults.estimate_noise(
        outcome.noise, outcome.sums, outcome.G, outcome.H, outcome.fall, outcome.learning_rate
    )


@stage
def _tempered(values: jax.Array, survey: Survey) -> jax.Array:
    """Steps over which the curvature changes grow only logarithmically, which is exact for an exponential loss."""
    length = jnp.maximum(abs(values * survey.curvature_rate[:, None]).max(0, keepdims=True), 1)
    return values * ((1 + jnp.log(length)) / length)


@stage
def _tempered_diagonal_step(system: NewtonSystem, survey: Survey) -> jax.Array:
    """The usual case, in one stage."""
    return _tempered(diagonal_step(system), survey)
