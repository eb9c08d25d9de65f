"""The growing operations in plain JAX. `kernels/ops.py` states what each does."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxboost.kernels.layout import BLOCK, Binned, Layout
from jaxboost.kernels.ops import COARSE, GOLDEN, BestSplits, GradientPairs, Scoring, Siblings, Splits
from jaxboost.kernels.xla.search import best_splits, owners


class Rows(NamedTuple):
    """Rows never move: each has a leaf. `stats` is (rows, channels, 2); `unused` is (leaves,), all -1."""

    leaf: jax.Array
    stats: jax.Array
    unused: jax.Array


def in_set(categories: jax.Array, index: Any, category: jax.Array) -> jax.Array:
    """Whether each category is in the set of that index, among (sets, words) uint32."""
    return categories[index, category >> 5] >> (category & 31).astype(jnp.uint32) & 1 == 1


def goes_left(code: jax.Array, split: jax.Array, last_left: Any, categories: Any, missing_left: Any) -> jax.Array:
    """The side of each code at the split of that index. The other arguments are those fields of `Splits`."""
    left = code <= last_left[split]
    if categories.shape[1]:
        left = jnp.where(last_left[split] < 0, in_set(categories, split, code - 1), left)
    return jnp.where(code == 0, missing_left[split], left)


def entry_of_leaf(rows: Rows, leaves: jax.Array, count: jax.Array) -> jax.Array:
    """For each leaf, its position among the first `count` of `leaves`, or -1."""
    entries = jnp.arange(len(leaves), dtype=jnp.int32)
    return rows.unused.at[jnp.where(entries < count, leaves, len(rows.unused))].set(entries, mode="drop")


def cumulate(by_code: jax.Array, layout: Layout) -> jax.Array:
    """(..., cells + features) sums of single codes -> (..., cells) sums as the layout defines them.

    Code c of feature f is at `code_start(layout)[f] + c`. Wrapping of the running total cancels in the differences.
    """
    feature, place = owners(layout.total_cells, layout.start, layout.cells)
    feature = jnp.minimum(feature, len(layout.start) - 1)
    zero, size = code_start(layout)[feature], layout.size[feature]
    is_category = jnp.arange(layout.total_cells) >= layout.numeric_cells
    low = zero + jnp.where(is_category, place, place < size)
    high = zero + jnp.where(is_category, place, place % size + 1)
    running = jnp.cumsum(by_code, -1, dtype=jnp.int32)
    return running[..., high] - running[..., low] + by_code[..., low]


def code_start(layout: Layout) -> jax.Array:
    return jnp.cumsum(layout.size + 1, dtype=jnp.int32) - layout.size - 1


@dataclasses.dataclass(frozen=True)
class Xla:
    """Runs on any device. Its scatters are in `code_sums`, `first_best` and `by_leaf`, for a subclass to replace."""

    loops_are_cheap: bool = True

    def start(self, binned: Binned, stats: GradientPairs, leaves: int) -> tuple[Rows, jax.Array]:
        row = jnp.arange(stats.h.shape[1], dtype=jnp.int32)
        bits = (stats.seed + row).astype(jnp.uint32) * GOLDEN
        noise = (bits >> 8).astype(jnp.int32).astype(stats.h.dtype) * 2.0**-24 - 0.5
        units = jnp.stack([stats.h.T, stats.g.T], -1) * stats.scale.T[None]
        whole = jnp.round(units + jnp.where(abs(units) < COARSE, noise[:, None, None], 0)).astype(jnp.int32)
        return Rows(0 * row, whole, jnp.full(leaves, -1, jnp.int32)), whole.sum(0, jnp.int32)

    def split(self, binned: Binned, rows: Rows, splits: Splits) -> Rows:
        entry = entry_of_leaf(rows, splits.leaves[:, 0], splits.count)[rows.leaf]
        code = jnp.take_along_axis(binned.by_column, splits.feature[entry][None], 0)[0].astype(jnp.int32)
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
            codes, zero = feature
            return sums.at[slot, zero + codes.astype(jnp.int32)].add(stats, mode="drop"), None

        sums = jnp.zeros((slots, binned.layout.total_cells + len(binned.by_column), *stats.shape[1:]), jnp.int32)
        return jnp.moveaxis(lax.scan(add_feature, sums, (binned.by_column, code_start(binned.layout)))[0], 1, -1)

    def build_histograms(self, binned: Binned, rows: Rows, sums: jax.Array, siblings: Siblings) -> jax.Array:
        slot = entry_of_leaf(rows, siblings.leaves[:, 0], siblings.count)[rows.leaf]
        built = cumulate(self.code_sums(binned, rows.stats, slot, len(siblings.leaves)), binned.layout)
        pairs = jnp.stack([built, sums[siblings.parent_slot] - built], 1)
        return lax.dynamic_update_slice_in_dim(sums, pairs.reshape(-1, *sums.shape[1:]), siblings.first_slot, 0)

    def best_splits(self, layout: Layout, sums: jax.Array, first_slot: Any, count: Any, scoring: Scoring) -> BestSplits:
        choice = best_splits(self, layout, lax.dynamic_slice_in_dim(sums, first_slot, scoring.nodes), scoring)
        return lax.optimization_barrier(choice)  # or XLA reads `sums` late, and must copy them for the next level

    def targets_in(self, program: str) -> None:
        """A program holds all its own code."""

    def register(self, targets: object) -> None:
        """There is nothing to register."""

    def partial_sums(self, values: jax.Array) -> jax.Array:
        """Floats are added within blocks, which shards never cut."""
        return values if values.shape[1] % BLOCK else values.reshape(len(values), -1, BLOCK).sum(-1)

    def gradient_sums(self, h: jax.Array, g: jax.Array) -> jax.Array:
        terms = h, abs(g), g * g, jnp.where(h > 0, 0, abs(g)), (h > 0).astype(h.dtype)
        return jnp.stack([self.partial_sums(term) for term in terms])

    def ordered_sums(self, sums: jax.Array, key: jax.Array, start: jax.Array, cells: jax.Array) -> tuple[Any, Any]:
        """For each cell, the sum of its feature's cells whose key is at most its own.

        `sums` is (nodes, channels, 2, cells), `key` is (nodes, cells) finite float32, and the features' ranges ascend.
        Also returns the (nodes, features) number of keys that are not 0.
        """
        feature, _ = owners(key.shape[1], start, cells)
        cell = jnp.arange(len(feature), dtype=jnp.int32)

        def one_node(sums: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            owner, sorted_key, order = lax.sort((feature, key, cell), num_keys=2)
            tied = (owner == jnp.roll(owner, -1)) & (sorted_key == jnp.roll(sorted_key, -1)) & (cell < len(cell) - 1)
            last = lax.cummin(jnp.where(tied, len(cell), cell), reverse=True)
            first = lax.cummax(jnp.where(owner == jnp.roll(owner, 1), 0, cell))
            running = jnp.cumsum(sums[..., order], -1, dtype=jnp.int32)
            ordered = running[..., last] - running[..., first] + sums[..., order[first]]
            keys = jnp.pad(jnp.cumsum(key != 0, dtype=jnp.int32), (1, 0))
            return sums.at[..., order].set(ordered, unique_indices=True), keys[start + cells] - keys[start]

        return jax.vmap(one_node)(sums, key)

    def first_best(self, gain: jax.Array, start: jax.Array, cells: jax.Array) -> tuple[jax.Array, jax.Array]:
        """As `best_cells`, but the cell is the first of its run."""
        feature, _ = owners(gain.shape[1], start, cells)
        cell, features = jnp.arange(len(feature), dtype=jnp.int32), len(start)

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
        return (jax.ops.segment_max if highest else jax.ops.segment_sum)(values, leaf, leaves)

    def leaf_sums(self, values: Sequence[jax.Array], leaf: jax.Array, leaves: int) -> jax.Array:
        return jnp.concatenate([self.sum_by_leaf(part, leaf, leaves) for part in values], 1)

    def sum_by_leaf(self, values: jax.Array, leaf: jax.Array, leaves: int) -> jax.Array:
        """Values are cut into int32 digits, whose sums are exact, under the largest value of their leaf."""
        values = values.T
        bits = min(24, 30 - (len(leaf) - 1).bit_length())
        largest = self.by_leaf(jnp.where(jnp.isnan(values), jnp.inf, abs(values)), leaf, leaves, highest=True)
        exponent = jnp.frexp(jnp.clip(largest, 2.0**-100, jnp.finfo(values.dtype).max))[1]
        rest, digits = values * power_of_two(2 - exponent, values.dtype)[leaf] / 4, []
        for _ in range(math.ceil((jnp.finfo(values.dtype).nmant + 24) / max(bits, 1))):
            digits.append(jnp.round(rest * 2.0**bits))
            rest = rest * 2.0**bits - digits[-1]
        sums = self.by_leaf(jnp.stack(digits, -1).astype(jnp.int32), leaf, leaves)
        # A digit's sum has up to 31 bits; each half of it fits a float32.
        halves = [(sums[..., d] & mask, d) for d in range(len(digits)) for mask in (-(1 << 15), (1 << 15) - 1)]
        total = add_exactly(jnp.stack([half.astype(values.dtype) * 2.0 ** (-bits * (d + 1)) for half, d in halves]))
        total = 2 * total * power_of_two(exponent[None] - 1, values.dtype)
        return jnp.where(largest[None] == jnp.inf, jnp.nan, total).transpose(0, 2, 1)


def power_of_two(exponent: jax.Array, dtype: Any) -> jax.Array:
    """For the exponents of normal floats. `jnp.ldexp` may go through `pow`, which an accelerator approximates."""
    info = jnp.finfo(dtype)
    return lax.bitcast_convert_type((exponent + info.maxexp - 1).astype(f"int{info.bits}") << info.nmant, dtype)


def add_exactly(terms: jax.Array, *, unroll: bool = False) -> jax.Array:
    """Sum along axis 0 in twice the precision (Knuth's two-sum): the rounded sum, stacked on what it leaves out."""

    def add(total: jax.Array, term: jax.Array) -> tuple[jax.Array, None]:
        high = total[0] + term
        taken = high - total[0]
        low = total[1] + ((total[0] - (high - taken)) + (term - taken))
        return jnp.stack([high + low, low - ((high + low) - high)]), None

    return lax.scan(add, jnp.zeros((2, *terms.shape[1:]), terms.dtype), terms, unroll=unroll)[0]
