"""The growing operations in plain JAX. `kernels/ops.py` states what each does."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxboost.kernels.layout import BLOCK, WORD_BITS, Array, Binned, Layout
from jaxboost.kernels.ops import COARSE, GOLDEN, BestSplits, GradientPairs, Scoring, Siblings, Splits
from jaxboost.kernels.xla.binning import codes_at
from jaxboost.kernels.xla.cells import code_start, cumulate, owners
from jaxboost.kernels.xla.powers import exponent_of, power_of_two
from jaxboost.kernels.xla.search import best_splits

_FLOAT32_BITS = 24  # of precision
_SUM_BITS = 30  # that a sum of digits may fill, which leaves an int32 its sign and a bit to spare
_LOW_HALF = (1 << 15) - 1  # of a sum of digits. Either half fits a float32
_LEAST_SCALE = 2.0**-100  # of a leaf's digits, so that the power of two that divides by it is a normal float32
_WORD_SHIFT = WORD_BITS.bit_length() - 1


class Rows(NamedTuple):
    """Rows never move: each has a leaf.

    Attributes:
        leaf: (rows,) int32. `cuda` takes uint8 if that holds all leaves.
        stats: (rows, channels, 2) int32, the gradient pairs (h, g) in fixed point.
        sizes: (leaves,) the rows in each leaf that there is room for. Only `cuda` keeps them up to date.
    """

    leaf: jax.Array
    stats: jax.Array
    sizes: jax.Array


def in_set(categories: Array, index: jax.Array, category: jax.Array) -> jax.Array:
    """Whether each category is in the set of that index, among (sets, words) uint32."""
    word = categories[index, category >> _WORD_SHIFT]
    bit = (category & (WORD_BITS - 1)).astype(jnp.uint32)
    return (word >> bit) & jnp.uint32(1) == 1


def goes_left(code: jax.Array, split: jax.Array, last_left: Array, categories: Array, missing_left: Array) -> jax.Array:
    """The side of each code at the split of that index. The other arguments are those fields of `Splits`."""
    left = code <= last_left[split]
    if categories.shape[1]:
        left = jnp.where(last_left[split] < 0, in_set(categories, split, code - 1), left)
    return jnp.where(code == 0, missing_left[split], left)


def entry_of_leaf(n_leaves: int, leaves: jax.Array, count: jax.Array) -> jax.Array:
    """For each leaf, its position among the first `count` of `leaves`, or -1."""
    entries = jnp.arange(len(leaves), dtype=jnp.int32)
    real_leaves = jnp.where(entries < count, leaves, n_leaves)
    return jnp.full(n_leaves, -1, jnp.int32).at[real_leaves].set(entries, mode="drop")


@dataclasses.dataclass(frozen=True)
class Xla:
    """Runs on any device. Its scatters are in `code_sums`, `first_best` and `by_leaf`, for a subclass to replace."""

    loops_are_cheap: bool = True

    def start(self, binned: Binned, stats: GradientPairs, leaves: int) -> tuple[Rows, jax.Array]:
        row = jnp.arange(stats.h.shape[1], dtype=jnp.int32)
        # Stochastic rounding, with noise from -0.5 to 0.5 by Fibonacci hashing.
        hashed = (stats.seed + row).astype(jnp.uint32) * GOLDEN
        top_bits = (hashed >> (32 - _FLOAT32_BITS)).astype(jnp.int32)
        noise = top_bits.astype(stats.h.dtype) * 2.0**-_FLOAT32_BITS - 0.5
        # A selection, because XLA on a GPU would write out a stack before it summed it.
        is_h = jnp.arange(2)[None, None] == 0
        units = jnp.where(is_h, stats.h.T[..., None], stats.g.T[..., None]) * stats.scale.T[None]
        rounded = jnp.round(units + jnp.where(abs(units) < COARSE, noise[:, None, None], 0)).astype(jnp.int32)
        sizes = jnp.where(jnp.arange(leaves) == 0, jnp.int32(len(row)), 0)
        return Rows(jnp.zeros_like(row), rounded, sizes), rounded.sum(0, jnp.int32)

    def split(self, binned: Binned, rows: Rows, splits: Splits) -> Rows:
        entry = entry_of_leaf(len(rows.sizes), splits.leaves[:, 0], splits.count)[rows.leaf]
        code = codes_at(binned, splits.feature[entry])
        left = goes_left(code, entry, splits.last_left, splits.categories, splits.missing_left)
        return rows._replace(leaf=jnp.where((entry < 0) | left, rows.leaf, splits.leaves[entry, 1]))

    def leaf_of_row(self, rows: Rows, leaves: jax.Array) -> jax.Array:
        return rows.leaf

    def empty(self, like: jax.ShapeDtypeStruct, after: jax.Array) -> jax.Array:
        return jnp.zeros(like.shape, like.dtype)

    def code_sums(self, binned: Binned, stats: jax.Array, slot: jax.Array, slots: int) -> jax.Array:
        """(slots, channels, 2, cells + features) sums of single codes, as `cumulate` takes them. Slot -1 is skipped."""
        slot = jnp.where(slot < 0, slots, slot)

        def add_feature(sums: jax.Array, feature: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            codes, code_zero = feature
            return sums.at[slot, code_zero + codes.astype(jnp.int32)].add(stats, mode="drop"), None

        n_codes = binned.layout.total_cells + len(binned.by_column)
        zeros = jnp.zeros((slots, n_codes, *stats.shape[1:]), jnp.int32)
        sums, _ = lax.scan(add_feature, zeros, (binned.by_column, code_start(binned.layout)))
        return jnp.moveaxis(sums, 1, -1)

    def build_histograms(self, binned: Binned, rows: Rows, sums: jax.Array, siblings: Siblings) -> jax.Array:
        """Each pair's first leaf is summed, and the second follows by histogram subtraction."""
        slot = entry_of_leaf(len(rows.sizes), siblings.leaves[:, 0], siblings.count)[rows.leaf]
        first = cumulate(self.code_sums(binned, rows.stats, slot, len(siblings.leaves)), binned.layout)
        second = sums[siblings.parent_slot] - first
        histograms = jnp.stack([first, second], 1).reshape(-1, *sums.shape[1:])
        return lax.dynamic_update_slice_in_dim(sums, histograms, siblings.first_slot, 0)

    def best_splits(
        self, layout: Layout, sums: jax.Array, first_slot: ArrayLike, count: ArrayLike, scoring: Scoring
    ) -> BestSplits:
        histograms = lax.dynamic_slice_in_dim(sums, first_slot, scoring.nodes)
        best = best_splits(self, layout, histograms, scoring)
        return lax.optimization_barrier(best)  # or XLA reads `sums` late, and must copy them for the next level

    def targets_in(self, program: str) -> None:
        """A program holds all its own code."""

    def register(self, targets: object) -> None:
        """There is nothing to register."""

    def partial_sums(self, values: jax.Array) -> jax.Array:
        """Floats are added within blocks, which shards never cut."""
        if values.shape[1] % BLOCK:
            return values
        return values.reshape(len(values), -1, BLOCK).sum(-1)

    def gradient_sums(self, h: jax.Array, g: jax.Array) -> jax.Array:
        terms = h, abs(g), g * g, jnp.where(h > 0, 0, abs(g)), (h > 0).astype(h.dtype)
        return jnp.stack([self.partial_sums(term) for term in terms])

    def ordered_sums(
        self, sums: jax.Array, key: jax.Array, start: jax.Array, cells: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """For each cell, the sum of its feature's cells whose key is at most its own.

        `sums` is (nodes, channels, 2, cells), `key` is (nodes, cells) finite float32, and the features' ranges ascend.
        Also returns the (nodes, features) number of keys that are not 0.
        """
        feature = owners(key.shape[1], start, cells).feature
        n_cells = len(feature)
        cell = jnp.arange(n_cells, dtype=jnp.int32)

        def one_node(sums: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            sorted_feature, sorted_key, order = lax.sort((feature, key, cell), num_keys=2)
            next_is_same_feature = (sorted_feature == jnp.roll(sorted_feature, -1)) & (cell < n_cells - 1)
            ties_with_next = next_is_same_feature & (sorted_key == jnp.roll(sorted_key, -1))
            last_tied = lax.cummin(jnp.where(ties_with_next, n_cells, cell), reverse=True)
            feature_first = lax.cummax(jnp.where(sorted_feature == jnp.roll(sorted_feature, 1), 0, cell))
            running = jnp.cumsum(sums[..., order], -1, dtype=jnp.int32)
            up_to_key = running[..., last_tied] - running[..., feature_first] + sums[..., order[feature_first]]
            nonzero_before = jnp.pad(jnp.cumsum(key != 0, dtype=jnp.int32), (1, 0))
            nonzero_keys = nonzero_before[start + cells] - nonzero_before[start]
            return sums.at[..., order].set(up_to_key, unique_indices=True), nonzero_keys

        return jax.vmap(one_node)(sums, key)

    def first_best(self, gain: jax.Array, start: jax.Array, cells: jax.Array) -> tuple[jax.Array, jax.Array]:
        """As `best_cells`, but the cell is the first of its run."""
        feature = owners(gain.shape[1], start, cells).feature
        cell = jnp.arange(len(feature), dtype=jnp.int32)
        features = len(start)

        def one_node(gain: jax.Array) -> tuple[jax.Array, jax.Array]:
            best = jax.ops.segment_max(gain, feature, features)
            is_best = gain == best[jnp.minimum(feature, features - 1)]
            return best, jax.ops.segment_min(jnp.where(is_best, cell, len(cell)), feature, features)

        return jax.vmap(one_node)(gain)

    def best_cells(self, gain: jax.Array, start: jax.Array, cells: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The (nodes, features) highest of (nodes, cells) float32 gains ≥ 0 in each feature's range, and its cell.

        Where the first best cell opens a run of equal gains, the middle of the run is returned.
        If the highest gain is 0, the cell is the feature's first.
        """
        best, first = self.first_best(gain, start, cells)
        cell = lax.broadcasted_iota(jnp.int32, gain.shape, 1)
        run_end = lax.cummin(jnp.where(gain == jnp.roll(gain, -1, 1), gain.shape[1], cell), 1, reverse=True)
        last = jnp.minimum(jnp.take_along_axis(run_end, first, 1), (start + cells - 1)[None])
        return best, jnp.where(best > 0, (first + last) // 2, first)

    def by_leaf(self, values: jax.Array, leaf: jax.Array, leaves: int, *, highest: bool = False) -> jax.Array:
        """(rows, ...) -> (leaves, ...): the sums of integers, or the highest of floats ≥ 0."""
        if highest:
            return jax.ops.segment_max(values, leaf, leaves)
        return jax.ops.segment_sum(values, leaf, leaves)

    def leaf_sums(self, values: Sequence[jax.Array], leaf: jax.Array, leaves: int) -> jax.Array:
        return jnp.concatenate([self.sum_by_leaf(part, leaf, leaves) for part in values], 1)

    def sum_by_leaf(self, values: jax.Array, leaf: jax.Array, leaves: int) -> jax.Array:
        """Values are cut into int32 digits, whose sums are exact, under the largest value of their leaf."""
        values = values.T
        dtype = values.dtype
        magnitude = jnp.where(jnp.isnan(values), jnp.inf, abs(values))
        largest = self.by_leaf(magnitude, leaf, leaves, highest=True)
        exponent = exponent_of(jnp.maximum(largest, _LEAST_SCALE))
        # 2^±exponent need not be a normal float, so a small factor is applied apart, here and below.
        fractions = values * power_of_two(2 - exponent, dtype)[leaf] / 4
        digit_bits = min(_FLOAT32_BITS, _SUM_BITS - (len(leaf) - 1).bit_length())
        digit_sums = self.by_leaf(_to_digits(fractions, digit_bits), leaf, leaves)
        total = 2 * _from_digits(digit_sums, digit_bits, dtype) * power_of_two(exponent[None] - 1, dtype)
        return jnp.where(largest[None] == jnp.inf, jnp.nan, total).transpose(0, 2, 1)


def _to_digits(fractions: jax.Array, digit_bits: int) -> jax.Array:
    """(...) floats below 1 in size -> (..., digits) signed int32, highest first, to 24 bits beyond their precision."""
    wanted_bits = jnp.finfo(fractions.dtype).nmant + _FLOAT32_BITS
    rest = fractions
    digits = []
    for _ in range(math.ceil(wanted_bits / max(digit_bits, 1))):
        shifted = rest * 2.0**digit_bits
        digits.append(jnp.round(shifted))
        rest = shifted - digits[-1]
    return jnp.stack(digits, -1).astype(jnp.int32)


def _from_digits(digit_sums: jax.Array, digit_bits: int, dtype: DTypeLike) -> jax.Array:
    """(..., digits) sums of digits -> (2, ...) the numbers that they stand for, as `add_exactly` gives them."""
    terms = []
    for digit in range(digit_sums.shape[-1]):
        unit = 2.0 ** (-digit_bits * (digit + 1))
        for half in (~_LOW_HALF, _LOW_HALF):
            terms.append((digit_sums[..., digit] & half).astype(dtype) * unit)
    return add_exactly(jnp.stack(terms))


def add_exactly(terms: jax.Array) -> jax.Array:
    """Sum along axis 0 in twice the precision (Knuth's two-sum): the rounded sum, stacked on what it leaves out."""

    def add(total: jax.Array, term: jax.Array) -> tuple[jax.Array, None]:
        high = total[0] + term
        taken = high - total[0]
        low = total[1] + ((total[0] - (high - taken)) + (term - taken))
        rounded = high + low
        return jnp.stack([rounded, low - (rounded - high)]), None

    total, _ = lax.scan(add, jnp.zeros((2, *terms.shape[1:]), terms.dtype), terms)
    return total
