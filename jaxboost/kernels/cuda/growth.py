"""The `cuda` backend: kernels for all that visits rows or scatters. `kernels/ops.py` states each operation."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.kernels.cuda.geometry import ACCUMULATE_THREADS, PLANE, RANGE_THREADS, SCAN_WORDS, THREADS
from jaxboost.kernels.cuda.launch import HELD, MAX_GRID, UNUSED, launch, tiles
from jaxboost.kernels.cuda.leaf_sums import leaf_sums
from jaxboost.kernels.layout import Binned
from jaxboost.kernels.ops import GradientPairs, Siblings, Splits
from jaxboost.kernels.xla.binning import by_row
from jaxboost.kernels.xla.cells import code_start
from jaxboost.kernels.xla.growth import Rows, Xla, entry_of_leaf

_BLOCKS = 264  # of `accumulate` that an H100 runs at once: a wave
_FEW_PLANES = 8  # fewer divide one wave evenly enough among them
_WAVES = 4  # for more planes, so that an uneven last wave matters less
_LEAST_BLOCK_ROWS = 1024  # for a block of `accumulate`, which clears and writes out its planes whatever its rows
_BEST_CELLS_WORDS = 3  # of shared memory: the best gain, its first cell, and the end of its run
_BYTE_LEAVES = 256  # the most whose numbers fit a byte


@dataclasses.dataclass(frozen=True)
class Cuda(Xla):
    loops_are_cheap: bool = False

    def start(self, binned: Binned, stats: GradientPairs, leaves: int) -> tuple[Rows, jax.Array]:
        rows, sums = super().start(binned, stats, leaves)
        return rows._replace(leaf=rows.leaf.astype(np.uint8 if leaves <= _BYTE_LEAVES else np.int32)), sums

    def split(self, binned: Binned, rows: Rows, splits: Splits) -> Rows:
        leaves = len(rows.sizes)
        held = min(leaves, HELD)
        table = _table_of_splits(splits)
        split_of_leaf = UNUSED if leaves == held else entry_of_leaf(leaves, splits.leaves[:, 0], splits.count)
        n_rows = len(rows.leaf)
        dims = (n_rows, rows.leaf.dtype.itemsize, binned.by_column.dtype.itemsize, leaves, held, *table.shape)
        operands = (binned.by_column, table, split_of_leaf)
        grid = (tiles(n_rows), 1, 1)
        leaf, sizes = launch("route", grid, THREADS, 2 * held, dims, *operands, updates=[rows.leaf, rows.sizes])
        return Rows(leaf, rows.stats, sizes)

    def leaf_of_row(self, rows: Rows, leaves: jax.Array) -> jax.Array:
        return rows.leaf.astype(np.int32)

    def build_histograms(self, binned: Binned, rows: Rows, sums: jax.Array, siblings: Siblings) -> jax.Array:
        """Only the rows of the smaller sibling are read. The larger follows by histogram subtraction."""
        n_pairs = len(siblings.leaves)
        operands = (rows.sizes, _table_of_siblings(siblings))
        results = [_ints(len(rows.sizes)), _ints(n_pairs + 1), _ints(n_pairs), _ints(n_pairs, 3)]
        slot_of_leaf, offsets, cursor, pairs = launch(
            "smaller_siblings", (1, 1, 1), THREADS, THREADS, (len(rows.sizes), n_pairs), *operands, results=results
        )
        by_code = _code_sums(binned, rows, slot_of_leaf, offsets, cursor)

        layout = binned.layout
        ranges = jnp.stack([code_start(layout), layout.start, layout.size, layout.cells], 1).astype(np.int32)
        grid = (len(ranges), 2 * sums.shape[1], min(n_pairs, MAX_GRID))
        dims = (by_code.shape[-1], layout.total_cells, layout.numeric_cells, n_pairs)
        (sums,) = launch("cumulate", grid, THREADS, SCAN_WORDS, dims, by_code, ranges, pairs, updates=[sums])
        return sums

    def best_cells(self, gain: jax.Array, start: jax.Array, cells: jax.Array) -> tuple[jax.Array, jax.Array]:
        shape = (len(gain), len(start))
        results = [jax.ShapeDtypeStruct(shape, np.float32), _ints(*shape)]
        operands = (gain.astype(np.float32), start.astype(np.int32), cells.astype(np.int32))
        grid = (len(start), min(len(gain), MAX_GRID), 1)
        best, cell = launch(
            "best_cells", grid, RANGE_THREADS, _BEST_CELLS_WORDS, gain.shape, *operands, results=results
        )
        return best, cell

    def leaf_sums(self, values: Sequence[jax.Array], leaf: jax.Array, leaves: int) -> jax.Array:
        return leaf_sums(values, leaf, leaves)


def _ints(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.int32)


def _table_of_splits(splits: Splits) -> jax.Array:
    """(splits, 5 + words) int32, as `route` takes it."""
    is_real = jnp.arange(len(splits.leaves)) < splits.count
    left = jnp.where(is_real, splits.leaves[:, 0], -1)
    fields = left, splits.leaves[:, 1], splits.feature, splits.last_left, splits.missing_left
    categories = lax.bitcast_convert_type(splits.categories, np.int32)
    return jnp.concatenate([*(field[:, None].astype(np.int32) for field in fields), categories], 1)


def _table_of_siblings(siblings: Siblings) -> jax.Array:
    """(pairs, 4) int32, as `smaller_siblings` takes it. XLA would launch a kernel for each operand of its own."""
    pair = jnp.arange(len(siblings.leaves))[:, None]
    leaves = jnp.where(pair < siblings.count, siblings.leaves, -1)
    return jnp.concatenate([leaves, siblings.parent_slot[:, None], siblings.first_slot + 2 * pair], 1, np.int32)


def _blocks_per_plane(n_rows: int, planes: int) -> int:
    """How many blocks of `accumulate` share the rows of one group of features in one channel."""
    blocks = _BLOCKS // planes if planes < _FEW_PLANES else math.ceil(_WAVES * _BLOCKS / planes)
    return max(1, min(blocks, n_rows // _LEAST_BLOCK_ROWS))


def _code_sums(binned: Binned, rows: Rows, slot_of_leaf: jax.Array, offsets: jax.Array, cursor: jax.Array) -> jax.Array:
    """As `Xla.code_sums`, from the results of `smaller_siblings`. Rows are first listed by a counting sort."""
    groups, n_rows, width = binned.by_row.shape
    features = binned.n_features
    channels = rows.stats.shape[1]
    slots = len(cursor)
    n_codes = binned.layout.total_cells + features
    by_code = _ints(slots, channels, 2, n_codes)

    held = min(slots, HELD)
    grid = (max(tiles(n_rows), min(tiles(by_code.size), _BLOCKS)), 1, 1)  # enough blocks to fill `by_code` too
    dims = (n_rows, rows.leaf.dtype.itemsize, held, by_code.size)
    operands = (rows.leaf, slot_of_leaf, offsets)
    results = [_ints(n_rows), by_code]
    _, order, zeros = launch("bucket", grid, THREADS, held, dims, *operands, updates=[cursor], results=results)

    name = "accumulate" if binned.by_row.dtype == np.uint8 else "accumulate_wide"
    codes = binned.by_row if binned.bundled is None else by_row(binned.by_column)  # rows that were binned for a CPU
    grid = (_blocks_per_plane(n_rows, groups * channels), groups, channels)
    sizes = (n_rows, features, n_codes, slots, width.bit_length() - 1)
    inputs = (codes, rows.stats, order, offsets, code_start(binned.layout))
    return launch(name, grid, ACCUMULATE_THREADS, 2 * PLANE, sizes, *inputs, updates=[zeros])[0]
