"""Coding rows on the host."""

from collections.abc import Callable

import numpy as np

from jaxboost.kernels.cpu.histogram.bundles import bundle
from jaxboost.kernels.cpu.runtime.compiler import kernel
from jaxboost.kernels.cpu.runtime.threads import in_parallel
from jaxboost.kernels.layout import padded, row_shape

_TILE = 256  # rows whose cache lines stay at hand from one feature to the next
_BLOCK_CELLS = 2**17
_MOST_BUCKETS = 2**12
u64 = np.uint64  # unsigned indices spare Numba the test for negative ones


def code_rows(
    read: Callable[[int, int], np.ndarray],
    rows: int,
    edges: np.ndarray,
    size: np.ndarray,
    dtype: type,
    *,
    bundled: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The twin of `xla.binning.code_rows`, on blocks of rows, so that no float copy of the table is ever whole.

    Args:
        read: Gives rows `start` to `stop` as a (rows, features) array of the dtype of `edges`, in C or Fortran order.
        rows: The number of rows.
        edges: (features, room), ascending, each row ending in +inf.
        size: As in `Layout`.
        dtype: The type of a code.
        bundled: As in `Binned`.
    """
    features, room = edges.shape
    groups, width = row_shape(features)
    by_row = _aligned_zeros((groups, padded(rows), width), dtype)
    by_column = _aligned_zeros((features, padded(rows)), dtype)
    has_missing = np.zeros(features, bool)
    guide = _guide(edges, min(4 * (room + 1), _MOST_BUCKETS, rows))
    block_rows = -(-_BLOCK_CELLS // (features * _TILE)) * _TILE

    def run(start: int, stop: int) -> None:
        for first in range(start, stop, block_rows):
            block = read(first, min(stop, first + block_rows))
            _code(*_flat(block), first, *guide, size, bundled, by_row, by_column, has_missing)

    in_parallel(run, rows, block_rows)
    return by_row, by_column, has_missing


def _guide(edges: np.ndarray, buckets: int) -> tuple[np.ndarray, ...]:
    """Tables that skip most of a binary search, by cutting the range of a feature's edges into equal buckets.

    A value's bucket never falls as the value rises, however it rounds. So edges in lower buckets are below the value,
    those in higher ones are not, and only its own bucket is left to search.

    Returns:
        The edges with room for a search to overshoot, and for each feature its lowest edge, the buckets in a unit,
        (buckets,) the edges before each bucket, and the first step of a search within one.
    """
    features, room = edges.shape
    is_real = edges < np.inf
    count = is_real.sum(1)
    largest = np.finfo(edges.dtype).max
    low = np.clip(edges[:, 0], -largest, largest)
    with np.errstate(all="ignore"):
        scale = (buckets - 1) / (edges[np.arange(features), count - 1] - low)
        scale = np.where((scale > 0) & (scale < np.inf), scale, 1)
        bucket = np.clip((edges - low[:, None]) * scale[:, None], 0, buckets - 1).astype(np.intp)
    bucket += buckets * np.arange(features)[:, None]
    within = np.bincount(bucket[is_real], minlength=features * buckets).astype(np.uint16).reshape(features, buckets)
    step = (1 << np.frexp(within.max(1))[1] >> 1).astype(np.uint32)
    table = np.full((features, room + 2 * int(step.max())), np.inf, edges.dtype)
    table[:, :room] = edges
    return table, low, scale, within.cumsum(1, np.uint16) - within, step


def _flat(block: np.ndarray) -> tuple[np.ndarray, int, int, int]:
    """A block's values, rows, and strides by row and feature: one type to compile for, whatever the order."""
    rows, features = block.shape
    by_rows = block.flags.c_contiguous
    values = block.ravel("C" if by_rows else "F")
    values.flags.writeable = False
    return (values, rows, features, 1) if by_rows else (values, rows, 1, rows)


def _aligned_zeros(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Zeros that `jax.device_put` adopts without a copy."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


@kernel
def _code(
    values: np.ndarray,
    rows: int,
    row_stride: int,
    feature_stride: int,
    first: int,
    table: np.ndarray,
    low: np.ndarray,
    scale: np.ndarray,
    before: np.ndarray,
    first_step: np.ndarray,
    sizes: np.ndarray,
    bundled: bool,
    by_row: np.ndarray,
    by_column: np.ndarray,
    has_missing: np.ndarray,
) -> None:
    x = np.zeros(_TILE, values.dtype)
    below = np.zeros(_TILE, np.uint32)
    zero, top = values.dtype.type(0), values.dtype.type(before.shape[1] - 1)
    places, filled = np.empty((3, len(sizes)), np.uint32), 0
    for group in range(len(by_row)):
        column, digit, _ = bundle(sizes[filled:], bundled)
        for k in range(len(column)):
            places[0, filled + k], places[1, filled + k], places[2, filled + k] = group, column[k], digit[k]
        filled += len(column)
    for tile in range(0, rows, _TILE):
        size = u64(min(_TILE, rows - tile))
        for f in range(u64(len(table))):
            at, row = u64(tile * row_stride) + f * u64(feature_stride), u64(first + tile)
            for i in range(size):
                x[i] = values[at + i * u64(row_stride)]
            lowest, unit = low[f], scale[f]
            for i in range(size):
                place = (x[i] - lowest) * unit
                place = place if place > zero else zero  # NaN too
                below[i] = np.int32(place if place < top else top)
            for i in range(size):
                below[i] = before[f, below[i]]
            # The searches of a tile advance together and without branches, so that none waits for its own loads.
            step = first_step[f]
            while step:
                for i in range(size):
                    below[i] += step * np.uint32(table[f, np.uint32(below[i] + step - u64(1))] < x[i])
                step = np.uint32(step >> 1)
            missing = False
            for i in range(size):
                by_column[f, row + i] = below[i] + (x[i] == x[i])
                missing |= x[i] != x[i]
            own_group, own, factor = places[0, f], places[1, f], places[2, f]
            if factor == 1:
                for i in range(size):
                    by_row[own_group, row + i, own] = by_column[f, row + i]
            else:
                for i in range(size):
                    by_row[own_group, row + i, own] += by_column[f, row + i] * factor
            if missing:
                has_missing[f] = True
