"""The `cuda` backend: plain JAX, but for what would be a contended scatter. `kernels/ops.py` states each operation."""

import dataclasses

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
from jaxboost.kernels.cuda.launch import MAX_GRID, launch
from jaxboost.kernels.layout import Binned
from jaxboost.kernels.ops import Siblings
from jaxboost.kernels.xla.binning import by_row
from jaxboost.kernels.xla.growth import Rows, Xla, add_exactly, code_start, entry_of_leaf, power_of_two

_HELD = 2048  # leaves or slots in shared memory: at six digits each, 48 KB
_BLOCKS = 264  # of `accumulate` that an H100 runs at once


@dataclasses.dataclass(frozen=True)
class Cuda(Xla):
    loops_are_cheap: bool = False

    def build_histograms(self, binned: Binned, rows: Rows, sums: jax.Array, siblings: Siblings) -> jax.Array:
        """Only the rows of the smaller sibling are read."""
        layout, pair = binned.layout, jnp.arange(len(siblings.leaves), dtype=np.int32)
        sizes = jnp.where((pair < siblings.count)[:, None], _rows_in_leaves(rows)[siblings.leaves], 0)
        side = (sizes[:, 1] < sizes[:, 0]) & (siblings.parent_slot >= 0)
        leaves, sizes = (jnp.where(side, both[:, 1], both[:, 0]) for both in (siblings.leaves, sizes))
        by_code = _code_sums(binned, rows, entry_of_leaf(rows, leaves, siblings.count), sizes)
        ranges = jnp.stack([code_start(layout), layout.start, layout.size, layout.cells], 1)
        first = siblings.first_slot + 2 * pair
        slots = jnp.stack([first + side, first + ~side, siblings.parent_slot], 1)
        grid = len(ranges), 2 * sums.shape[1], min(len(pair), MAX_GRID)
        dims = by_code.shape[-1], layout.total_cells, layout.numeric_cells
        operands = (jnp.asarray(x, np.int32) for x in (by_code, ranges, slots, siblings.count[None]))
        return launch("cumulate", grid, THREADS, SCAN_WORDS, dims, *operands, update=sums)[0]

    def best_cells(self, gain: jax.Array, start: jax.Array, cells: jax.Array) -> tuple[jax.Array, jax.Array]:
        results = [jax.ShapeDtypeStruct((len(gain), len(start)), dtype) for dtype in (np.float32, np.int32)]
        operands = gain.astype(np.float32), start.astype(np.int32), cells.astype(np.int32)
        grid = len(start), min(len(gain), MAX_GRID), 1
        best, cell = launch("best_cells", grid, RANGE_THREADS, 3, gain.shape, *operands, results=results)
        return best, cell

    def sum_by_leaf(self, values: jax.Array, leaf: jax.Array, leaves: int) -> jax.Array:
        """As in plain JAX, but digits are cut inside the kernel and summed in 64 bits."""
        if len(values) > MAX_GRID:
            return jnp.concatenate([self.sum_by_leaf(part, leaf, leaves) for part in jnp.array_split(values, 2)], 1)
        info, words, held = jnp.finfo(values.dtype), values.dtype.itemsize // 4, min(leaves, _HELD)
        digits, copies = 2 + 2 * words, min(32, 1 << (THREADS // held or 1).bit_length() - 1)
        grid, shape = (_tiles(len(leaf)), len(values), 1), (len(values), leaves)
        inputs = (len(leaf), leaves, held, words, info.nmant, digits, copies), values, leaf.astype(np.int32)
        (exponent,) = launch("leaf_exponents", grid, THREADS, held, *inputs, update=jnp.zeros(shape, np.int32))
        zeros = jnp.zeros((*shape, digits, 2), np.int32)  # int64, which JAX may not have
        (sums,) = launch("leaf_digits", grid, THREADS, held * digits * copies, *inputs, exponent, update=zeros)
        # A sum has up to 48 bits; each third of it fits a float32. The digits lie under twice the exponent's power.
        low, high = jnp.moveaxis(sums, (3, 2), (0, 1))
        thirds = jnp.stack([high, lax.shift_right_logical(low, np.int32(16)), low & 0xFFFF], 1)
        units = 2.0 ** (np.array([[33, 17, 1]]) - DIGIT_BITS * np.arange(1, digits + 1)[:, None])
        terms = thirds.astype(values.dtype) * units.astype(values.dtype)[..., None, None]
        total = add_exactly(terms.reshape(-1, *shape), unroll=True)
        total *= power_of_two(exponent[None] + 1 - info.maxexp, values.dtype)
        return jnp.where(exponent[None] == 2 * info.maxexp - 1, jnp.nan, total)


def _tiles(rows: int) -> int:
    return -(-rows // TILE)


def _rows_in_leaves(rows: Rows) -> jax.Array:
    n, held = len(rows.leaf), min(len(rows.unused), _HELD)
    zeros = jnp.zeros_like(rows.unused)
    return launch("count", (_tiles(n), 1, 1), THREADS, held, (n, held), rows.leaf, update=zeros)[0]


def _code_sums(binned: Binned, rows: Rows, slot_of_leaf: jax.Array, sizes: jax.Array) -> jax.Array:
    """As `Xla.code_sums`, given each leaf's slot and the (slots,) rows in each."""
    (groups, n, width), features, channels = binned.by_row.shape, len(binned.by_column), rows.stats.shape[1]
    zeros = jnp.zeros((len(sizes), channels, 2, binned.layout.total_cells + features), np.int32)
    dims = n, features, zeros.shape[-1], len(sizes), width.bit_length() - 1
    codes = binned.by_row if binned.bundled is None else by_row(binned.by_column)  # rows that were binned for a CPU
    table, zero = (dims, codes, rows.stats), code_start(binned.layout).astype(np.int32)
    if binned.by_row.dtype == np.uint16:
        grid = _tiles(n), groups, channels
        return launch("accumulate_wide", grid, THREADS, 0, *table, rows.leaf, slot_of_leaf, zero, update=zeros)[0]
    offsets, held = jnp.pad(jnp.cumsum(sizes, dtype=np.int32), (1, 0)), min(len(sizes), _HELD)
    inputs, listed = ((n, held), rows.leaf, slot_of_leaf), [jax.ShapeDtypeStruct((n,), np.int32)]
    _, order = launch("bucket", (_tiles(n), 1, 1), THREADS, held, *inputs, update=offsets[:-1], results=listed)
    # One wave of blocks if it divides evenly enough among the planes, else about four.
    planes = groups * channels
    shares = _BLOCKS // planes if planes < 8 else -(-4 * _BLOCKS // planes)
    grid = max(1, min(shares, n // 1024)), groups, channels
    return launch("accumulate", grid, ACCUMULATE_THREADS, 2 * PLANE, *table, order, offsets, zero, update=zeros)[0]
