"""The `cuda` backend: plain JAX, but for what would be a contended scatter. `kernels/ops.py` states each operation."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.kernels.cuda.geometry import (
    ACCUMULATE_THREADS,
    DIGIT_BITS,
    PLANE,
    RANGE_THREADS,
    SCAN_WORDS,
    THREADS,
    TILE,
)
from jaxboost.kernels.cuda.launch import MAX_GRID, WORD_BYTES, launch
from jaxboost.kernels.layout import Binned
from jaxboost.kernels.ops import Siblings
from jaxboost.kernels.xla.binning import by_row
from jaxboost.kernels.xla.cells import code_start
from jaxboost.kernels.xla.growth import Rows, Xla, add_exactly, entry_of_leaf, power_of_two

_HELD = 2048  # leaves or slots in shared memory: at six digits each, 48 KB
_BLOCKS = 264  # of `accumulate` that an H100 runs at once: a wave
_FEW_PLANES = 8  # fewer divide one wave evenly enough among them
_WAVES = 4  # for more planes, so that an uneven last wave matters less
_LEAST_BLOCK_ROWS = 1024  # for a block of `accumulate`, which clears and writes out its planes whatever its rows
_WARP = 32  # threads that run in step. More copies of a shared sum than these would shorten no queue
_BEST_CELLS_WORDS = 3  # of shared memory: the best gain, its first cell, and the end of its run
_THIRD_BITS = 16  # a sum of digits has up to 48 bits, and each third of it fits a float32


@dataclasses.dataclass(frozen=True)
class Cuda(Xla):
    loops_are_cheap: bool = False

    def build_histograms(self, binned: Binned, rows: Rows, sums: jax.Array, siblings: Siblings) -> jax.Array:
        """Only the rows of the smaller sibling are read. The larger follows by histogram subtraction."""
        pair = jnp.arange(len(siblings.leaves), dtype=np.int32)
        sizes = jnp.where((pair < siblings.count)[:, None], _rows_in_leaves(rows)[siblings.leaves], 0)
        builds_second = (sizes[:, 1] < sizes[:, 0]) & (siblings.parent_slot >= 0)
        built_leaves = jnp.where(builds_second, siblings.leaves[:, 1], siblings.leaves[:, 0])
        built_sizes = jnp.where(builds_second, sizes[:, 1], sizes[:, 0])
        by_code = _code_sums(binned, rows, entry_of_leaf(rows, built_leaves, siblings.count), built_sizes)

        first_slot = siblings.first_slot + 2 * pair
        built_slot = jnp.where(builds_second, first_slot + 1, first_slot)
        other_slot = jnp.where(builds_second, first_slot, first_slot + 1)
        slots = jnp.stack([built_slot, other_slot, siblings.parent_slot], 1)
        layout = binned.layout
        ranges = jnp.stack([code_start(layout), layout.start, layout.size, layout.cells], 1)
        grid = (len(ranges), 2 * sums.shape[1], min(len(pair), MAX_GRID))
        dims = (by_code.shape[-1], layout.total_cells, layout.numeric_cells)
        operands = [jnp.asarray(array, np.int32) for array in (by_code, ranges, slots, siblings.count[None])]
        (sums,) = launch("cumulate", grid, THREADS, SCAN_WORDS, dims, *operands, update=sums)
        return sums

    def best_cells(self, gain: jax.Array, start: jax.Array, cells: jax.Array) -> tuple[jax.Array, jax.Array]:
        shape = (len(gain), len(start))
        results = [jax.ShapeDtypeStruct(shape, np.float32), jax.ShapeDtypeStruct(shape, np.int32)]
        operands = (gain.astype(np.float32), start.astype(np.int32), cells.astype(np.int32))
        grid = (len(start), min(len(gain), MAX_GRID), 1)
        best, cell = launch(
            "best_cells", grid, RANGE_THREADS, _BEST_CELLS_WORDS, gain.shape, *operands, results=results
        )
        return best, cell

    def sum_by_leaf(self, values: jax.Array, leaf: jax.Array, leaves: int) -> jax.Array:
        """As in plain JAX, but digits are cut inside the kernel and summed in 64 bits."""
        if len(values) > MAX_GRID:
            return jnp.concatenate([self.sum_by_leaf(part, leaf, leaves) for part in jnp.array_split(values, 2)], 1)
        info = jnp.finfo(values.dtype)
        words = values.dtype.itemsize // WORD_BYTES
        digits = 2 * (words + 1)  # two to a word, for one word more than a value has
        held = min(leaves, _HELD)
        threads_per_leaf = max(1, THREADS // held)
        copies = min(_WARP, 1 << (threads_per_leaf.bit_length() - 1))  # a power of two
        grid = (_tiles(len(leaf)), len(values), 1)
        dims = (len(leaf), leaves, held, words, info.nmant, digits, copies)
        leaf = leaf.astype(np.int32)

        zeros = jnp.zeros((len(values), leaves), np.int32)
        (exponent,) = launch("leaf_exponents", grid, THREADS, held, dims, values, leaf, update=zeros)
        zeros = jnp.zeros((len(values), leaves, digits, 2), np.int32)  # int64, which JAX may not have
        shared_words = held * digits * copies
        (digit_sums,) = launch("leaf_digits", grid, THREADS, shared_words, dims, values, leaf, exponent, update=zeros)

        bias = info.maxexp - 1
        total = _from_digits(digit_sums, values.dtype) * power_of_two(exponent[None] - bias, values.dtype)
        is_not_finite = exponent[None] == 2 * bias + 1
        return jnp.where(is_not_finite, jnp.nan, total)


def _from_digits(digit_sums: jax.Array, dtype: np.dtype) -> jax.Array:
    """(columns, leaves, digits, 2) words -> (2, columns, leaves) as from `add_exactly`, in units of 2^exponent."""
    columns, leaves, digits, _ = digit_sums.shape
    low_word, high_word = jnp.moveaxis(digit_sums, (3, 2), (0, 1))
    middle_third = lax.shift_right_logical(low_word, np.int32(_THIRD_BITS))
    low_third = low_word & ((1 << _THIRD_BITS) - 1)
    thirds = jnp.stack([high_word, middle_third, low_third], 1)
    # The digits lie under twice the exponent's power.
    digit_exponents = 1 - DIGIT_BITS * np.arange(1, digits + 1)
    units = 2.0 ** (digit_exponents[:, None] + _THIRD_BITS * np.array([2, 1, 0]))
    terms = thirds.astype(dtype) * units.astype(dtype)[..., None, None]
    return add_exactly(terms.reshape(-1, columns, leaves), unroll=True)


def _tiles(rows: int) -> int:
    return math.ceil(rows / TILE)


def _rows_in_leaves(rows: Rows) -> jax.Array:
    """(leaves,) how many rows each has."""
    n_rows = len(rows.leaf)
    held = min(len(rows.unused), _HELD)
    grid = (_tiles(n_rows), 1, 1)
    (counts,) = launch("count", grid, THREADS, held, (n_rows, held), rows.leaf, update=jnp.zeros_like(rows.unused))
    return counts


def _rows_by_slot(rows: Rows, slot_of_leaf: jax.Array, starts: jax.Array) -> jax.Array:
    """(rows,) a counting sort of the rows that have a slot, given (slots,) where each slot's rows begin."""
    n_rows = len(rows.leaf)
    held = min(len(starts), _HELD)
    grid = (_tiles(n_rows), 1, 1)
    results = [jax.ShapeDtypeStruct((n_rows,), np.int32)]
    _, order = launch(
        "bucket", grid, THREADS, held, (n_rows, held), rows.leaf, slot_of_leaf, update=starts, results=results
    )
    return order


def _blocks_per_plane(n_rows: int, planes: int) -> int:
    """How many blocks of `accumulate` share the rows of one group of features in one channel."""
    blocks = _BLOCKS // planes if planes < _FEW_PLANES else math.ceil(_WAVES * _BLOCKS / planes)
    return max(1, min(blocks, n_rows // _LEAST_BLOCK_ROWS))


def _code_sums(binned: Binned, rows: Rows, slot_of_leaf: jax.Array, sizes: jax.Array) -> jax.Array:
    """As `Xla.code_sums`, given each leaf's slot and the (slots,) rows in each."""
    groups, n_rows, width = binned.by_row.shape
    features = len(binned.by_column)
    channels = rows.stats.shape[1]
    n_codes = binned.layout.total_cells + features
    dims = (n_rows, features, n_codes, len(sizes), width.bit_length() - 1)
    codes = binned.by_row if binned.bundled is None else by_row(binned.by_column)  # rows that were binned for a CPU
    code_zero = code_start(binned.layout).astype(np.int32)
    zeros = jnp.zeros((len(sizes), channels, 2, n_codes), np.int32)
    if binned.by_row.dtype == np.uint16:
        grid = (_tiles(n_rows), groups, channels)
        operands = (codes, rows.stats, rows.leaf, slot_of_leaf, code_zero)
        (by_code,) = launch("accumulate_wide", grid, THREADS, 0, dims, *operands, update=zeros)
        return by_code
    offsets = jnp.pad(jnp.cumsum(sizes, dtype=np.int32), (1, 0))
    order = _rows_by_slot(rows, slot_of_leaf, offsets[:-1])
    grid = (_blocks_per_plane(n_rows, groups * channels), groups, channels)
    operands = (codes, rows.stats, order, offsets, code_zero)
    (by_code,) = launch("accumulate", grid, ACCUMULATE_THREADS, 2 * PLANE, dims, *operands, update=zeros)
    return by_code
