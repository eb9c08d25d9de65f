"""`Rule`: what a user writes to change what trees are grown on, and what their leaves are worth.

`rules/custom.py` runs one in a fit. The built-in rules search between stages, so they follow `staged_rule.py` instead.
"""

import dataclasses
from collections.abc import Callable

import jax

from jaxboost.trees.gain import leaf_value

State = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Rows:
    """The training rows at the start of a round, in the data set's order. Scores are (rows,) or (rows, outputs).

    Attributes:
        raw: The scores, offsets included.
        y: The targets.
        weight: (rows,), with 0 for a row outside the round's sample. All that follows is weighted by it.
        g: The gradient of the loss in the scores.
        h: The diagonal of its Hessian, with 0 where that is negative.
        gradient: From any scores to g there. JAX can differentiate it.
        loss: From any scores to the summed loss.
        round: The round's number, from 0.
        key: A PRNG key for this round.
        state: What `Rule.update` last returned.
    """

    raw: jax.Array
    y: jax.Array
    weight: jax.Array
    g: jax.Array
    h: jax.Array
    gradient: Callable[[jax.Array], jax.Array]
    loss: Callable[[jax.Array], jax.Array]
    round: jax.Array
    key: jax.Array
    state: State


@dataclasses.dataclass(frozen=True)
class TreeLeaves:
    """The leaves of the round's tree. Arrays are (leaves,) or (leaves, outputs), and some leaves have no rows.

    Attributes:
        G, H: Each leaf's sums of what `Rule.gradients` returned.
        reg_lambda, reg_alpha: The penalties, as given or as chosen for this round. They broadcast against G.
        sum: From values by row to their sums by leaf.
        spread: From values by leaf to each row's value, so that `rows.raw + leaves.spread(values)` takes a step.
    """

    G: jax.Array
    H: jax.Array
    reg_lambda: jax.Array
    reg_alpha: jax.Array
    sum: Callable[[jax.Array], jax.Array]
    spread: Callable[[jax.Array], jax.Array]


class Rule:
    """Newton boosting, of which a subclass may replace any part. Pass an instance as `Config(method=...)`.

    Methods are written in plain JAX, and are traced afresh at every fit. The learning rate, sampling, constraints and
    early stopping apply to every rule.

    Attributes:
        must_descend: Whether a leaf's step is shortened until it does not raise the loss.
    """

    must_descend: bool = False

    def init(self, rows: Rows) -> State:
        """The float arrays, by name, that the rule carries from round to round. They are saved with the model."""
        return {}

    def update(self, rows: Rows) -> State:
        """The state for this round. It runs before the two methods below."""
        return rows.state

    def gradients(self, rows: Rows) -> tuple[jax.Array, jax.Array]:
        """The g and h ≥ 0 that the tree is grown on, shaped like the scores."""
        return rows.g, rows.h

    def leaf_values(self, rows: Rows, leaves: TreeLeaves) -> jax.Array:
        """Before the learning rate, and shaped like `leaves.G`. Leaves without rows may have any value."""
        return leaf_value(leaves.G, leaves.H, leaves.reg_lambda, leaves.reg_alpha)
