"""`method="auto"`: a few rules in a row, each of which hands over to the next if it finds that it does not suit."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.boosting.defaults import Noise
from jaxboost.boosting.leaves import Leaves
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.stage import zeros
from jaxboost.boosting.settings import GivenPenalties
from jaxboost.boosting.staged_rule import Gradients, LeafValues, Outcome, Round, StagedRule, TreeSums
from jaxboost.boosting.survey import Survey
from jaxboost.kernels.dispatch import GradientSums
from jaxboost.trees.penalties import Penalties

Result = TypeVar("Result")


class AutoState(NamedTuple):
    """The position of the rule that is in use, and the state of each."""

    position: jax.Array
    states: tuple


@dataclasses.dataclass(frozen=True)
class Auto:
    """A rule that passes each call on to the one in use. With one rule, it is that rule.

    Attributes:
        rules: In the order in which they hand over.
        is_named: Whether it is the one textbook rule that the Config named. Otherwise a model whose last rounds raised
            the training loss is cut back to its best round.
        active: The position of the rule in use, if the host knows it. Otherwise a program holds them all.
    """

    rules: tuple[StagedRule, ...]
    is_named: bool = False
    active: int | None = None
    name = "auto"

    @property
    def needs_curvature(self) -> bool:
        return self.is_named and self.rules[0].name == "newton"

    @property
    def in_use(self) -> StagedRule:
        """Once it is `narrowed`."""
        return self.rules[self.active or 0]

    def narrowed(self, state: AutoState) -> "Auto":
        """For one round of a plain fit, which so compiles only the rules that it uses."""
        return dataclasses.replace(self, active=flow.read(state.position))

    def init(self, like: jax.Array) -> AutoState:
        return AutoState(zeros((), np.int32), tuple(rule.init(like) for rule in self.rules))

    def gradients(self, round_: Round, state: AutoState) -> tuple[Gradients, AutoState]:
        def of_rule(position: int) -> tuple[Gradients, AutoState]:
            gradients, new = self.rules[position].gradients(round_, state.states[position])
            return gradients, _with_state(state, position, new)

        return self._in_use(of_rule, state)

    def penalties(
        self, given: GivenPenalties, sums: GradientSums, survey: Survey, noise: Noise, state: AutoState
    ) -> Penalties:
        return self._in_use(lambda at: self.rules[at].penalties(given, sums, survey, noise, state.states[at]), state)

    def leaf_values(self, round_: Round, leaves: Leaves, tree: TreeSums, state: AutoState) -> LeafValues:
        return self._in_use(lambda at: self.rules[at].leaf_values(round_, leaves, tree, state.states[at]), state)

    def differentiable_values(self, round_: Round, leaves: Leaves, found: LeafValues, state: AutoState) -> jax.Array:
        return self._in_use(
            lambda at: self.rules[at].differentiable_values(round_, leaves, found, state.states[at]), state
        )

    def review(self, outcome: Outcome, state: AutoState) -> tuple[AutoState, Noise, jax.Array]:
        def of_rule(position: int) -> tuple[AutoState, Noise, jax.Array]:
            new, noise, gives_up = self.rules[position].review(outcome, state.states[position])
            is_last = position == len(self.rules) - 1
            following = jnp.where(gives_up & (not is_last), position + 1, position).astype(np.int32)
            return _with_state(state, position, new)._replace(position=following), noise, gives_up & is_last

        return self._in_use(of_rule, state)

    def _in_use(self, of_rule: Callable[[int], Result], state: AutoState) -> Result:
        if self.active is not None or len(self.rules) == 1:
            return of_rule(self.active or 0)
        return lax.switch(state.position, [lambda at=at: of_rule(at) for at in range(len(self.rules))])


def _with_state(state: AutoState, position: int, new: object) -> AutoState:
    return state._replace(states=(*state.states[:position], new, *state.states[position + 1 :]))
