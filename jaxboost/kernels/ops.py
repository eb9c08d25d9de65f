"""The operations that grow a tree. Every backend gives the same integers; `xla/growth.py` is the specification.

Rows are known by the leaf that they are in. All start in leaf 0; a split keeps its leaf's number for the left side
and gives the right side a new one. How a backend remembers this is its own affair.

Sums are int32, with a pair (h, g) for each *channel*: an output, or a mixture of outputs. They lie in one array of
shape (slots, channels, 2, cells), with cells as `layout.py` describes them. A backend touches only the slots it is
told to, so time follows the live nodes, whatever the array's size.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxboost.kernels.layout import Binned, Layout

COARSE = 256  # values of fewer units than this are rounded at random, so that many small ones still add up
GOLDEN = np.uint32(0x9E3779B9)  # 2^32 over the golden ratio, whose multiples lie most evenly


class GradientPairs(NamedTuple):
    """What rows add to sums, and how it becomes fixed point. There may be no channels.

    Attributes:
        h: (channels, rows) floats ≥ 0.
        g: Likewise, of any sign.
        scale: (2, channels) the powers of two that h and g are multiplied by.
        seed: () int32. Row r is rounded by the top bits of `(seed + r) · GOLDEN`.
    """

    h: jax.Array
    g: jax.Array
    scale: jax.Array
    seed: jax.Array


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


class Scoring(NamedTuple):
    """How to judge candidates. A feature's *score* is its weight times its best gain less any cardinality penalty.

    The formulas see one node and the (channels, 2) sums of one cell, or of all along a last axis. They may index
    their arguments, and use `+ - * / < > >= & abs`, `astype(float32)` and their array namespace's `where`.

    Attributes:
        gain: `(shared, own, sign, left sums) -> gain ≥ 0`.
        order: `(shared, own, one category's sums) -> (contrast ≥ 0, finite key)` for each channel. The contrast says
            how far the category stands out. A categorical feature goes by the channel of its highest contrast, and its
            candidates send left all cells up to some key.
        shared: A pytree of float32 or int32 arrays.
        own: Likewise, with a first axis for the nodes.
        signs: (features,) float32, a number that the gain is given for each feature; None if all would be 0.
        weights: (nodes or 1, features) float32. A feature of weight 0 is not read.
        cardinality_penalty: float32, for each count of a categorical feature's keys that are not 0.
    """

    gain: Callable[..., Any]
    order: Callable[..., Sequence[tuple[Any, Any]]]
    shared: Any
    own: Any
    signs: jax.Array | None
    weights: jax.Array
    cardinality_penalty: jax.Array

    @property
    def nodes(self) -> int:
        return len(jax.tree.leaves(self.own)[0])


class BestSplits(NamedTuple):
    """The best split of each node, in the terms of `Splits`. Its gain is 0 if there is none.

    Attributes:
        left: (nodes, channels, 2) the sums of the left side.
        known: Those of the rows that have a value of the feature; 0 if it is categorical.
    """

    gain: jax.Array
    left: jax.Array
    known: jax.Array
    feature: jax.Array
    last_left: jax.Array
    missing_left: jax.Array
    categories: jax.Array


class Backend(Protocol):
    """The kernels of one kind of device. Instances are hashable.

    Attributes:
        loops_are_cheap: Whether a loop with a traced bound runs without waiting for the host. If so, the grower
            loops over levels of one width. If not, it unrolls them, each at its own.
    """

    def __hash__(self) -> int: ...

    @property
    def loops_are_cheap(self) -> bool: ...

    def start(self, binned: Binned, stats: GradientPairs, leaves: int) -> tuple[Any, jax.Array]:
        """All rows in leaf 0, with room for `leaves`; and their (channels, 2) sums."""

    def split(self, binned: Binned, rows: Any, splits: Splits) -> Any:
        """Move rows to the right sides' leaves."""

    def leaf_of_row(self, rows: Any, leaves: jax.Array) -> jax.Array:
        """(rows,) int32, once `leaves` numbers are in use."""

    def empty(self, like: jax.ShapeDtypeStruct, after: jax.Array) -> jax.Array:
        """An array with any contents. It depends on `after`, so that XLA cannot hoist it and copy it back."""

    def build_histograms(self, binned: Binned, rows: Any, sums: jax.Array, siblings: Siblings) -> jax.Array:
        """Write the siblings' sums to their slots. Cells that belong to no feature may hold anything."""

    def best_splits(
        self, layout: Layout, sums: jax.Array, first_slot: jax.Array, count: jax.Array, scoring: Scoring
    ) -> BestSplits:
        """The candidate of the highest positive score in each of `count` nodes, whose slots follow each other.

        Of equal features the first is taken. Where a feature's first best cell opens a run of equal gains, as empty
        bins give, the middle of the run is taken. The choices of further nodes may be anything, but the first node's
        is always well formed.
        """

    def leaf_sums(self, values: Sequence[jax.Array], leaf: jax.Array, leaves: int) -> jax.Array:
        """Sum (columns, rows) arrays by leaf, to (2, all columns, leaves): rounded sums, and what rounding left out.

        They are accurate enough that the first does not depend on the order of rows, but for a rare last bit.
        A value that is not finite spoils its own leaf only.
        """

    def targets_in(self, program: str) -> object:
        """What `register` needs in another process to run a program, given as StableHLO. It can be pickled."""

    def register(self, targets: object) -> None:
        """Make the kernels that `targets_in` found known to XLA, without tracing anything."""

    def partial_sums(self, values: jax.Array) -> jax.Array:
        """(columns, rows) -> (columns, terms) with the same totals, in as few terms as make `leaf_sums` quick."""

    def gradient_sums(self, h: jax.Array, g: jax.Array) -> jax.Array:
        """(5, channels, blocks) sums over each `BLOCK` rows: of h, |g|, g², |g| where h is 0, and 1 where it is not."""
