"""A rule as a round calls it: the part that decides what a tree is grown on, and what its leaves are worth."""

from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting.arithmetic import epsilon, ratio
from jaxboost.boosting.backtracking import Change
from jaxboost.boosting.defaults import Noise
from jaxboost.boosting.leaves import Leaves, Point
from jaxboost.boosting.probes import Probe
from jaxboost.boosting.run import flow
from jaxboost.boosting.settings import GivenPenalties, Settings
from jaxboost.boosting.survey import Survey
from jaxboost.kernels.dispatch import GradientSums, Kernels
from jaxboost.kernels.layout import Array
from jaxboost.losses.formula import Function
from jaxboost.losses.objective import Objective
from jaxboost.trees.penalties import Penalties

RuleState = TypeVar("RuleState")

_NEXT_TO_NONE = 1e-3
_ROUNDING = 128  # epsilons of the loss


class Methods(NamedTuple):
    """Those of a user's `Rule`, traced."""

    init: Function
    update: Function
    gradients: Function
    leaf_values: Function


class Round(NamedTuple):
    """What a rule may read in a round.

    Attributes:
        point: The loss at the scores that the round starts from.
        sample: (rows,) 1 for the rows that take part and 0 for the others, or None if all do.
        clipping: (rows,) what splits and penalties multiply each row's weight by, or None.
        step: (outputs,) the length of step that was chosen for the trust-region rule.
        number: The rounds before this one.
        has_learned: Whether any of them lowered the loss.
        trees: How many the round grows.
        capacity: The length of arrays by leaf.
        methods: Those of the user's rule, or None.
    """

    kernels: Kernels
    objective: Objective
    point: Point
    sample: jax.Array | None
    clipping: jax.Array | None
    settings: Settings
    survey: Survey
    noise: Noise
    step: jax.Array
    number: jax.Array
    has_learned: jax.Array
    trees: int
    capacity: int
    methods: Methods | None = None

    def leaves(self, of_row: jax.Array) -> Leaves:
        return Leaves(self.kernels, self.objective, self.point.raw, of_row, self.capacity, self.sample)

    def probe(self) -> Probe:
        return Probe.at(self.kernels, self.objective, self.point.raw, self.trees, self.capacity)


class Gradients(NamedTuple):
    """(outputs, rows) weighted g, and h ≥ 0. Both are 0 outside the sample."""

    g: jax.Array
    h: jax.Array


class LeafSums(NamedTuple):
    """Sums over the rows of each leaf.

    Attributes:
        G, H: (outputs, leaves) of `Gradients`.
        cover: (trees, leaves) of the weights of all rows.
    """

    G: jax.Array
    H: jax.Array
    cover: jax.Array


class TreeSums(NamedTuple):
    """What a tree was grown on, and what it gave.

    Attributes:
        sums: Of `Gradients` over all rows, with clipped weights.
    """

    sums: GradientSums
    penalties: Penalties
    by_leaf: LeafSums


class LeafValues(NamedTuple):
    """What a rule gives the leaves of a tree, before the learning rate.

    Attributes:
        values: (outputs, leaves)
        solution: Likewise: what the rule solved for, before it shrank that. Derivatives start from it.
        is_minimum: Likewise: where the solution is a minimum of the loss itself.
        must_descend: Whether backtracking shortens a step that raises the loss.
        is_downhill: True if the rule has made sure that the gradient still points along the values, a little way on.
        is_sound: Whether a user's rule gave numbers that can be used; None for a built-in one.
    """

    values: jax.Array
    solution: jax.Array
    is_minimum: Array
    must_descend: flow.Scalar
    is_downhill: flow.Scalar = np.False_
    is_sound: jax.Array | None = None


class Outcome(NamedTuple):
    """What came of a round.

    Attributes:
        sums: Of the gradients that the tree was grown on.
        G, H: Their (outputs, leaves) sums.
        steps: The full steps, with the learning rate.
        overshot: (leaves,) those that backtracking found too long.
        is_lowest: Whether the training loss is now lower than ever. Scores that swing back to their best are not.
        is_troubled: Whether the loss is one for which trials are run, or nothing has lowered it yet.
        change: What the steps that were taken did to the loss.
        fall: How far earlier rounds had lowered the loss of a sample.
    """

    sums: GradientSums
    G: jax.Array
    H: jax.Array
    steps: jax.Array
    overshot: jax.Array
    is_lowest: jax.Array
    is_troubled: jax.Array
    change: Change
    fall: jax.Array
    learning_rate: jax.Array
    noise: Noise

    @property
    def promised(self) -> jax.Array:
        """(leaves,) how far the full steps would lower the loss, by the gradients that the tree was grown on."""
        return -(self.G * self.steps).sum(0)

    @property
    def has_stalled(self) -> jax.Array:
        """Whether the tree has splits that promised a gain, and next to none of it came."""
        possible = self.learning_rate * (self.G * ratio(self.G, self.H)).sum()
        has_splits = (self.H > 0).any(0).sum() > 1
        return has_splits & (-self.change.by_leaf.sum() < _NEXT_TO_NONE * possible)

    @property
    def overshot_share(self) -> jax.Array:
        """The share of that which lay in leaves that overshot, beyond rounding."""
        rounding = _ROUNDING * epsilon(self.steps) * (abs(self.change.loss) + abs(self.fall))
        return ratio(jnp.where(self.overshot, self.promised, 0).sum() - rounding, self.promised.sum())


class StagedRule(Protocol[RuleState]):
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

    def leaf_values(self, round_: Round, leaves: Leaves, tree: TreeSums, state: RuleState) -> LeafValues: ...

    def differentiable_values(self, round_: Round, leaves: Leaves, found: LeafValues, state: RuleState) -> jax.Array:
        """`found.values` as a smooth function of the round's arrays. It runs only under `jax.grad` and `jax.jvp`."""

    def review(self, outcome: Outcome, state: RuleState) -> tuple[RuleState, Noise, jax.Array]:
        """The next state, the estimate of the noise, and whether the round has shown that the rule does not suit."""
