"""Coding rows on the host."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxboost.kernels.cpu.edge_search import EdgeGrid, count_below, edge_grid
from jaxboost.kernels.cpu.histogram.bundles import ROOM, bundle
from jaxboost.kernels.cpu.runtime.host import HostKernel
from jaxboost.kernels.cpu.runtime.language import CACHE_LINE, Array, Task, compiled, empty
from jaxboost.kernels.cpu.runtime.threads import in_parallel
from jaxboost.kernels.layout import padded, row_shape

_TILE_ROWS = 256  # whose cache lines stay at hand from one feature to the next
_BLOCK_VALUES = 2**17  # that a thread reads at a time; they fit in its second-level cache
_BUCKETS_PER_BIN = 4  # so that few edges share one
_MOST_BUCKETS = 2**12
_GROUP, _COLUMN, _UNIT = range(3)  # a feature's place in `by_row`


class _Buffers(NamedTuple):
    """A block of rows, and the whole table's codes.

    Attributes:
        values: The block as one axis, so that either order of a table takes the same machine code.
        row_stride: From one row's value of a feature to the next row's.
        feature_stride: From one feature's value in a row to the next feature's.
    """

    values: np.ndarray
    row_stride: int
    feature_stride: int
    first_row: int
    rows: int
    grid: EdgeGrid
    size: np.ndarray
    bundled: bool
    by_row: np.ndarray
    by_column: np.ndarray
    has_missing: np.ndarray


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
    is_listed = edges < np.inf
    is_listed[:, 0] = True  # so that no list is empty
    buckets = min(_BUCKETS_PER_BIN * (room + 1), _MOST_BUCKETS, max(rows, 1))
    grid = edge_grid(edges[is_listed], is_listed.sum(1), np.full(features, buckets))
    block_rows = -(-_BLOCK_VALUES // (features * _TILE_ROWS)) * _TILE_ROWS

    def run(start: int, stop: int) -> None:
        for first_row in range(start, stop, block_rows):
            block = read(first_row, min(stop, first_row + block_rows))
            is_by_rows = block.flags.c_contiguous
            buffers = _Buffers(
                values=block.ravel("C" if is_by_rows else "F"),
                row_stride=features if is_by_rows else 1,
                feature_stride=1 if is_by_rows else len(block),
                first_row=first_row,
                rows=len(block),
                grid=grid,
                size=size,
                bundled=bundled,
                by_row=by_row,
                by_column=by_column,
                has_missing=has_missing,
            )
            _code_block(buffers)

    in_parallel(run, rows, block_rows)
    return by_row, by_column, has_missing


def _aligned_zeros(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Zeros that `jax.device_put` adopts without a copy."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][:size].view(dtype).reshape(shape)


@HostKernel
def _code_block(buffers: _Buffers, task: Task) -> None:
    places = _places(buffers, task)
    tile_values = empty(task, _TILE_ROWS, buffers.values.dtype)
    below = empty(task, _TILE_ROWS, np.uint32)
    row_stride = buffers.row_stride
    for tile_start in range(0, buffers.rows, _TILE_ROWS):
        values = tile_values[: min(_TILE_ROWS, buffers.rows - tile_start)]
        first_row = buffers.first_row + tile_start
        for feature in range(len(places)):
            source = buffers.values[tile_start * row_stride + feature * buffers.feature_stride :]
            for row in range(len(values)):
                values[row] = source[row * row_stride]
            count_below(buffers.grid, feature, values, below)
            codes = buffers.by_column[feature][first_row:][: len(values)]
            has_missing = False
            for row in range(len(values)):
                is_present = values[row] == values[row]
                codes[row] = below[row] + is_present
                has_missing |= not is_present
            if has_missing:  # other threads write here too
                buffers.has_missing[feature] = True
            by_row = buffers.by_row[places[feature, _GROUP]][first_row:]
            _add_digit(codes, places[feature, _COLUMN], places[feature, _UNIT], by_row)


@compiled
def _places(buffers: _Buffers, task: Task) -> Array:
    """(features, 3) the group, the column and the unit of each feature's digit."""
    places = empty(task, (len(buffers.size), 3), np.int64)
    room = empty(task, ROOM, np.int64)
    feature = 0
    for group in range(len(buffers.by_row)):
        bundles = bundle(buffers.size[feature:], buffers.bundled, room)
        for index in range(len(bundles.column)):
            places[feature, _GROUP] = group
            places[feature, _COLUMN] = bundles.column[index]
            places[feature, _UNIT] = bundles.unit[index]
            feature += 1
    return places


@compiled
def _add_digit(codes: Array, column: int, unit: int, by_row: Array) -> None:
    if unit == 1:  # the column's first digit, which spares reading it
        for row in range(len(codes)):
            by_row[row, column] = codes[row]
    else:
        for row in range(len(codes)):
            by_row[row, column] += codes[row] * unit
