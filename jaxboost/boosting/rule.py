"""What a rule is: the part of a round that decides what a tree is grown on, and what its leaves are worth."""

from typing import NamedTuple, Protocol, TypeVar

import jax

from jaxboost.boosting.backtracking import Change
from jaxboost.boosting.defaults import Noise
from jaxboost.boosting.leaves import Leaves, Point
from jaxboost.boosting.probes import Probe
from jaxboost.boosting.run import flow
from jaxboost.boosting.settings import GivenPenalties, Settings
from jaxboost.boosting.survey import Survey
from jaxboost.kernels.dispatch import GradientSums, Kernels
from jaxboost.losses.objective import Objective
from jaxboost.trees.penalties import Penalties

RuleState = TypeVar("RuleState")


class Round(NamedTuple):
    """What a rule may read in a round.

    Attributes:
        point: The loss at the scores that the round starts from.
        sample: (rows,) 1 for the rows that take part and 0 for the others, or None if all do.
        clipping: (rows,) what splits and penalties multiply each row's weight by, or None.
        number: The rounds before this one.
        trees: How many the round grows.
        capacity: The length of arrays by leaf.
    """

    kernels: Kernels
    objective: Objective
    point: Point
    sample: jax.Array | None
    clipping: jax.Array | None
    settings: Settings
    survey: Survey
    noise: Noise
    number: jax.Array
    trees: int
    capacity: int

    def leaves(self, of_row: jax.Array) -> Leaves:
        return Leaves(self.kernels, self.objective, self.point.raw, of_row, self.capacity, self.sample)

    def probe(self) -> Probe:
        return Probe.at(self.kernels, self.objective, self.point.raw, self.trees, self.capacity)


class Gradients(NamedTuple):
    """(outputs, rows) weighted g, and h ≥ 0. Both are 0 outside the sample."""

    g: jax.Array
    h: jax.Array


class LeafSums(NamedTuple):
    """(outputs, leaves) sums of `Gradients`, and the (trees, leaves) summed weight of all rows."""

    G: jax.Array
    H: jax.Array
    cover: jax.Array


class LeafValues(NamedTuple):
    """What a rule gives the leaves of a tree, before the learning rate.

    Attributes:
        values: (outputs, leaves)
        solution: Likewise: what the rule solved for, before it shrank that. Derivatives start from it.
        is_minimum: Likewise: where the solution is a minimum of the loss itself.
        must_descend: Whether backtracking shortens a step that raises the loss.
    """

    values: jax.Array
    solution: jax.Array
    is_minimum: flow.Scalar
    must_descend: flow.Scalar


class Outcome(NamedTuple):
    """What came of a round.

    Attributes:
        sums: Of the gradients that the tree was grown on.
        G, H: Their (outputs, leaves) sums.
        steps: The full steps, with the learning rate.
        overshot: (leaves,) those that backtracking found too long.
        change: What the steps that were taken did to the loss.
        fall: How far earlier rounds had lowered the loss of a sample.
    """

    sums: GradientSums
    G: jax.Array
    H: jax.Array
    steps: jax.Array
    overshot: jax.Array
    change: Change
    fall: jax.Array
    learning_rate: jax.Array
    noise: Noise


class Rule(Protocol[RuleState]):
    """A hashable object without arrays. What changes from round to round is in its state, a NamedTuple of floats.

    `penalties` and `review` see only small arrays, and are compiled into the round's stages. The other methods run
    between stages, and call stages of their own.
    """

    @property
    def name(self) -> str: ...

    def init(self, like: jax.Array) -> RuleState:
        """The state before the first round. `like` is an (outputs,) array of the fit's precision."""

    def gradients(self, round_: Round, state: RuleState) -> tuple[Gradients, RuleState]:
        """What the tree is grown on."""

    def penalties(
        self, given: GivenPenalties, sums: GradientSums, survey: Survey, noise: Noise, state: RuleState
    ) -> Penalties:
        """In the units of those gradients."""

    def leaf_values(
        self, round_: Round, leaves: Leaves, sums: LeafSums, penalties: Penalties, state: RuleState
    ) -> LeafValues: ...

    def differentiable_values(self, round_: Round, leaves: Leaves, found: LeafValues, state: RuleState) -> jax.Array:
        """`found.values` as a smooth function of the round's arrays. It runs only under `jax.grad` and `jax.jvp`."""

    def review(self, outcome: Outcome, state: RuleState) -> tuple[RuleState, Noise, jax.Array]:
        """The next state, the estimate of the noise, and whether the round has shown that the rule does not suit."""
