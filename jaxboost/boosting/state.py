"""A fit between two rounds."""

from typing import NamedTuple

import jax

from jaxboost.boosting.defaults import Noise
from jaxboost.boosting.leaves import Point
from jaxboost.boosting.rules.auto import AutoState
from jaxboost.boosting.run.flow import Scalar
from jaxboost.boosting.survey import Survey


class Watched(NamedTuple):
    """The validation rows' (outputs, rows) scores, and the (1, terms) terms of their loss: now, and at its best.

    Attributes:
        best_raw: The best round's scores, if the loss names the round, so that each later round can judge them again.
    """

    raw: jax.Array
    terms: jax.Array
    best_terms: jax.Array
    best_raw: jax.Array | None = None


class Scores(NamedTuple):
    """All that a fit keeps for each row. Rows are the second axis.

    Attributes:
        offsets: None, or for `step` the training and validation offsets that the scores include.
    """

    train: Point
    valid: Watched | None
    offsets: tuple[jax.Array | None, jax.Array | None] | None = None


class Progress(NamedTuple):
    """How far a fit has come.

    Attributes:
        round: The rounds done.
        best_round: The round that the model ends at.
        excess: How far the training loss lies above that round's, under a rule that may raise it.
        fall: How far the training loss has fallen since the intercept.
        has_learned: Whether any round has lowered the loss of its rows.
        is_misled: Whether, before that, the last rule's tree pointed downhill by the gradient alone.
        is_running: False once the fit has failed or stopped early. Further rounds then change nothing.
    """

    round: jax.Array
    best_round: jax.Array
    excess: jax.Array
    fall: jax.Array
    has_learned: jax.Array
    is_misled: jax.Array
    is_running: jax.Array


class Chosen(NamedTuple):
    """What `method="auto"` has chosen. `jaxboost.choice` has the names.

    Attributes:
        reason: A `Reason`.
        start: Its position in `STARTS`.
        first_rule: Its position in the plan's rules.
        step: (outputs,) for the trust-region rule.
        steepest: The level of all outputs at which the gradient is steepest, for trials to start from.
    """

    reason: jax.Array
    start: Scalar
    first_rule: jax.Array
    step: jax.Array
    steepest: jax.Array


class Fault(NamedTuple):
    """A `Status`, the padded row at fault or -1, and whether that is a validation row."""

    status: jax.Array
    row: jax.Array
    in_valid: jax.Array


class Learned(NamedTuple):
    """The parameters of `Loss.learn`: those of the latest round, and those of the best round before it."""

    latest: dict[str, jax.Array]
    best: dict[str, jax.Array]


class State(NamedTuple):
    """What `init` returns and `step` carries on.

    Attributes:
        intercept: (outputs,)
        losses: "train" and perhaps "valid", as `Model.history` has them.
        usage: (trees, levels, features), as `trees.feature_reuse` has it for each of a round's trees.
        first_losses: The `losses` before the first round, in a state from `init`.
    """

    scores: Scores
    intercept: jax.Array
    losses: dict[str, jax.Array]
    progress: Progress
    survey: Survey
    noise: Noise
    usage: jax.Array
    rule: AutoState
    choice: Chosen
    fault: Fault
    learned: Learned
    first_losses: dict[str, jax.Array] | None = None

    @property
    def raw(self) -> jax.Array:
        """(outputs, padded rows) the training scores, offsets included."""
        return self.scores.train.raw
