"""The operations that grow a tree. Every backend gives the same integers; `xla/growth.py` is the specification.

Rows are known by the leaf that they are in. All start in leaf 0; a split keeps its leaf's number for the left side
and gives the right side a new one. How a backend remembers this is its own affair.

Sums are int32, with a pair (h, g) for each *channel*: an output, or a mixture of outputs. They lie in one array of
shape (slots, channels, 2, cells), with cells as `layout.py` describes them. A backend touches only the slots it is
told to, so time follows the live nodes, whatever the array's size.
"""

from typing import Any, NamedTuple, Protocol

import jax

from jaxboost.kernels.layout import Binned


class Splits(NamedTuple):
    """The splits of one level. The first `count` entries are real, and their leaves are distinct.

    Attributes:
        count: ()
        leaves: (splits, 2), the leaf that is split, which the left side stays in, and the right side's new leaf.
        feature: (splits,)
        last_left: (splits,), the highest code that goes left; -1 if the feature is categorical.
        missing_left: (splits,) bool, the side of code 0.
        categories: (splits, words) uint32, with bit c set if code c + 1 goes left.
    """

    count: jax.Array  # type: ignore[assignment]
    leaves: jax.Array
    feature: jax.Array
    last_left: jax.Array
    missing_left: jax.Array
    categories: jax.Array


class Siblings(NamedTuple):
    """Pairs of leaves whose sums are wanted. The first `count` entries are real.

    Attributes:
        count: ()
        leaves: (pairs, 2). Pair j goes to slots `first_slot + 2j` and `first_slot + 2j + 1`.
        parent_slot: (pairs,), where the sum of the two already is, so that one follows from the other.
            -1 for the root, which is the pair's first leaf; the slot after it is left undefined.
        first_slot: ()
        features: (features,) bool, those that are wanted. The cells of others may be left with any contents.
    """

    count: jax.Array  # type: ignore[assignment]
    leaves: jax.Array
    parent_slot: jax.Array
    first_slot: jax.Array
    features: jax.Array


class Backend(Protocol):
    """The kernels of one kind of device. Instances are hashable.

    Attributes:
        loops_are_cheap: Whether a loop with a traced bound runs without waiting for the host. If so, the grower
            visits only live nodes. If not, it unrolls the levels at their full width.
    """

    @property
    def loops_are_cheap(self) -> bool: ...

    def start(self, binned: Binned, h: jax.Array, g: jax.Array, leaves: int) -> Any:
        """All rows in leaf 0, with room for `leaves`. h ≥ 0 and g are (channels, rows) int32; channels may be 0."""

    def split(self, binned: Binned, rows: Any, splits: Splits) -> Any:
        """Move rows to the right sides' leaves."""

    def leaf_of_row(self, rows: Any, leaves: jax.Array) -> jax.Array:
        """(rows,) int32, once `leaves` numbers are in use."""

    def empty_sums(self, shape: tuple[int, ...], after: jax.Array) -> jax.Array:
        """Room for sums, with any contents. It depends on `after`, so that XLA cannot hoist it and copy it back."""

    def left_sums(self, binned: Binned, rows: Any, sums: jax.Array, siblings: Siblings) -> jax.Array:
        """Write the siblings' sums to their slots. Cells that belong to no feature may hold anything."""

    def take(self, array: jax.Array, first: jax.Array, size: int) -> jax.Array:
        """`array[first : first + size]`, of 32-bit elements. A fused slice would make XLA's CPU loops scalar."""

    def ordered_sums(self, sums: jax.Array, key: jax.Array, start: jax.Array, cells: jax.Array) -> tuple[Any, Any]:
        """For each cell, the sum of its feature's cells whose key is at most its own.

        `sums` is (nodes, channels, 2, cells), `key` is (nodes, cells) finite float32, and the features' ranges ascend.
        Also returns the (nodes, features) number of keys that are not 0.
        """

    def best_cells(self, gain: jax.Array, start: jax.Array, cells: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The (nodes, features) highest of (nodes, cells) float32 gains ≥ 0 in each feature's range, and its cell.

        Where the first best cell opens a run of equal gains, as empty bins give, the middle of the run is returned.
        If the highest gain is 0, the cell is the feature's first.
        """

    def leaf_sums(self, values: jax.Array, leaf: jax.Array, leaves: int) -> jax.Array:
        """Sum (columns, rows) floats by leaf, to (2, columns, leaves): the rounded sums, and what rounding left out.

        They are accurate enough that the first does not depend on the order of rows, but for a rare last bit.
        A value that is not finite spoils its own leaf only.
        """

    def partial_sums(self, values: jax.Array) -> jax.Array:
        """(columns, rows) -> (columns, terms) with the same totals, in as few terms as make `leaf_sums` quick."""

    def moments(self, h: jax.Array, g: jax.Array) -> jax.Array:
        """(5, channels, blocks) sums over each `BLOCK` rows: of h, |g|, g², |g| where h is 0, and 1 where it is not."""
