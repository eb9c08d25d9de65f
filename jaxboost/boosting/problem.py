"""A loss, data and a Config, in the form that stages take. `prepare.py` makes and checks it."""

import dataclasses
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from jaxboost.boosting.rules.auto import Auto
from jaxboost.boosting.settings import Settings
from jaxboost.boosting.staged_rule import Methods
from jaxboost.kernels.dispatch import Kernels
from jaxboost.kernels.layout import Binned
from jaxboost.losses.formula import Function
from jaxboost.losses.objective import Objective
from jaxboost.trees.constraints import Constraints
from jaxboost.trees.limits import Limits


class Examples(NamedTuple):
    """A data set's padded rows.

    Attributes:
        offset: None, (1, rows) or (outputs, rows).
        clipping: (rows,) what splits and penalties multiply each row's weight by, or None.
    """

    objective: Objective
    offset: jax.Array | None
    binned: Binned
    clipping: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Plan:
    """The choices that decide which stages run.

    Attributes:
        trees: How many a round grows: one, or one for each output.
        samples_rows, samples_features: Whether the shares may be below 1.
        keeps_sample: Whether every round takes the same sample of rows, as in a trial.
        start: A name in `choice.STARTS`, or None if trials may choose it, and the rule and the step.
        reports_sum: Whether the loss is reported as its function returns it, and not as a mean over rows.
        mesh: The devices that rows are spread over, or None.
    """

    kernels: Kernels
    limits: Limits
    rule: Auto
    trees: int
    samples_rows: bool
    samples_features: bool
    start: str | None
    reports_sum: bool
    mesh: Mesh | None
    keeps_sample: bool = False


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """The last fields hold the user's functions in the Config, or None: the learning rate, the gain and the rule."""

    train: Examples
    valid: Examples | None
    settings: Settings
    constraints: Constraints
    plan: Plan = dataclasses.field(metadata={"static": True})
    schedule: Function | None = None
    gain: Function | None = None
    methods: Methods | None = None

    def with_params(self, params: dict[str, jax.Array]) -> "Problem":
        """With these values for some of the loss's parameters."""
        train = self.train._replace(objective=self.train.objective.with_params(params))
        valid = self.valid and self.valid._replace(objective=self.valid.objective.with_params(params))
        return dataclasses.replace(self, train=train, valid=valid)

    def at_round(self, number: jax.Array) -> "Problem":
        """With that round's loss. Validation rows keep their keys, so that chance does not pick the best round."""
        train = self.train._replace(objective=self.train.objective.at_round(number, redraws=True))
        valid = self.valid and self.valid._replace(objective=self.valid.objective.at_round(number, redraws=False))
        return dataclasses.replace(self, train=train, valid=valid)

    def with_rule(self, rule: Auto) -> "Problem":
        return dataclasses.replace(self, plan=dataclasses.replace(self.plan, rule=rule))
