"""Rows in the leaves of a tree, and the loss after each leaf has taken a step.

*Steps* are (outputs, capacity): what the scores of each leaf's rows move by. Nearly all that a fit learns of its loss
comes from the two stages here, so a new loss compiles little else.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting.arithmetic import finite, scaled
from jaxboost.boosting.run.stage import loss_stage, scratch, stage
from jaxboost.kernels.dispatch import Kernels
from jaxboost.losses.objective import Objective


class Point(NamedTuple):
    """The weighted loss at some scores.

    Attributes:
        raw: (outputs, rows) the scores, offsets included.
        terms: (1, terms) the loss of each row, or of each group.
        g: (outputs, rows) the gradient, with 0 where it is not finite.
        h: Likewise the Hessian's diagonal, with 0 where it is negative too.
    """

    raw: jax.Array
    terms: jax.Array
    g: jax.Array
    h: jax.Array


@loss_stage
def evaluate(objective: Objective, raw: jax.Array, steps: jax.Array, leaf: jax.Array) -> Point:
    raw = raw + of_rows(steps, leaf)
    g, h = objective.derivatives(raw)
    return Point(raw, objective.values(raw)[None], finite(g), jnp.where((h >= 0) & (h < np.inf), h, 0))


@loss_stage
def gradient_after(objective: Objective, raw: jax.Array, steps: jax.Array, leaf: jax.Array) -> jax.Array:
    """(outputs, rows), with NaN for a row outside the loss's domain."""
    return objective.defined_gradient(raw + of_rows(steps, leaf))


@stage
def sum_by_leaf(
    by_row: tuple[jax.Array, ...], leaf: jax.Array, sample: jax.Array | None, *, kernels: Kernels, capacity: int
) -> list[jax.Array]:
    """Each (outputs, rows) -> (outputs, capacity), over the sampled rows, in one pass."""
    if sample is not None:
        by_row = tuple(scratch(scaled(part, sample)) for part in by_row)
    if len(leaf) == 1:
        return kernels.leaf_sums(by_row, leaf[0], capacity)
    flat = [jnp.broadcast_to(part, leaf.shape).reshape(1, -1) for part in by_row]
    sums = kernels.leaf_sums(flat, _flat_index(leaf, len(leaf), capacity).ravel(), len(leaf) * capacity)
    return [part.reshape(-1, capacity) for part in sums]


def of_rows(by_leaf: jax.Array, leaf: jax.Array) -> jax.Array:
    """(outputs, capacity) -> (outputs, rows): each row's leaf's value."""
    index = _flat_index(leaf, *by_leaf.shape)
    return by_leaf.ravel().at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _flat_index(leaf: jax.Array, outputs: int, capacity: int) -> jax.Array:
    return leaf + capacity * jnp.arange(outputs, dtype=np.int32)[:, None]


@dataclasses.dataclass(frozen=True)
class Leaves:
    """Rows at some scores, in the leaves of a round's trees.

    Attributes:
        raw: (outputs, rows) the scores that steps start from.
        of_row: (1, rows) each row's leaf, or (outputs, rows) with a tree for each output.
        sample: (rows,) 1 for the rows that take part in the round and 0 for the others, or None if all do.
    """

    kernels: Kernels
    objective: Objective
    raw: jax.Array
    of_row: jax.Array
    capacity: int
    sample: jax.Array | None = None

    @property
    def interact(self) -> bool:
        """Whether one leaf's value changes the loss of another's rows."""
        return self.objective.couples_rows or len(self.of_row) > 1

    def sums(self, *by_row: jax.Array) -> list[jax.Array]:
        return sum_by_leaf(by_row, self.of_row, self.sample, kernels=self.kernels, capacity=self.capacity)

    def point_after(self, steps: jax.Array) -> Point:
        return evaluate(self.objective, self.raw, steps, self.of_row)

    def gradient_after(self, steps: jax.Array) -> jax.Array:
        return gradient_after(self.objective, self.raw, steps, self.of_row)

    def slopes_after(self, steps: jax.Array) -> jax.Array:
        """(outputs, capacity) the derivative of the loss in each leaf's step."""
        return self.sums(self.gradient_after(steps))[0]
