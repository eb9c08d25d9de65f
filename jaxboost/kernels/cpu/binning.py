"""Coding rows on the host."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jaxboost.kernels.cpu.edge_search import EdgeGrid, count_below, edge_grid, first_not_below
from jaxboost.kernels.cpu.histogram.bundles import ROOM, bundle
from jaxboost.kernels.cpu.runtime.host import HostKernel
from jaxboost.kernels.cpu.runtime.language import Array, Task, compiled, empty
from jaxboost.kernels.cpu.runtime.threads import in_parallel
from jaxboost.kernels.layout import (
    PLACE_COLUMN,
    PLACE_GROUP,
    PLACE_UNIT,
    Binned,
    Layout,
    aligned_zeros,
    padded,
    row_shape,
)

_TILE_ROWS = 256  # whose cache lines stay at hand from one feature to the next
_BLOCK_VALUES = 2**17  # that a thread reads at a time; they fit in its second-level cache
_BUCKETS_PER_BIN = 4  # so that few edges share one
_MOST_BUCKETS = 2**12


class DenseCodes(NamedTuple):
    """What `code_rows` fills in. All but the last are as in `Binned`, but an absent `by_column` has no features."""

    by_row: np.ndarray
    by_column: np.ndarray
    bundled: np.ndarray
    places: np.ndarray
    has_missing: np.ndarray

    @classmethod
    def blank(cls, rows: int, features: int, dtype: DTypeLike, *, bundled: bool, by_column: bool) -> "DenseCodes":
        groups, width = row_shape(features, is_only_copy=not by_column)
        return cls(
            by_row=aligned_zeros((groups, padded(rows), width), dtype),
            by_column=aligned_zeros((features if by_column else 0, padded(rows)), dtype),
            bundled=np.array([bundled]),
            places=np.zeros((features, 3), np.int32),
            has_missing=np.zeros(features, bool),
        )

    def with_layout(self, layout: Layout) -> Binned:
        bundled = self.bundled if self.bundled[0] else None
        if len(self.by_column):
            return Binned(self.by_row, self.by_column, layout, bundled)
        return Binned(self.by_row, None, layout, bundled, self.places)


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
    codes: DenseCodes


def code_rows(
    read: Callable[[int, int], np.ndarray], rows: range, edges: np.ndarray, size: np.ndarray, codes: DenseCodes
) -> None:
    """The twin of `xla.binning.code_rows`, on blocks of rows, so that no float copy of the table is ever whole.

    Args:
        read: Gives rows `start` to `stop` as a (rows, features) array of the dtype of `edges`, in C or Fortran order.
        rows: Those of `codes` to fill in. `read` counts from the first of them.
        edges: (features, room), ascending, each row ending in +inf.
        size: As in `Layout`.
        codes: The whole table's.
    """
    features, room = edges.shape
    is_listed = edges < np.inf
    is_listed[:, 0] = True  # so that no list is empty
    buckets = min(_BUCKETS_PER_BIN * (room + 1), _MOST_BUCKETS, max(len(rows), 1))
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
                first_row=rows.start + first_row,
                rows=len(block),
                grid=grid,
                size=size,
                codes=codes,
            )
            _code_block(buffers)

    in_parallel(run, len(rows), block_rows)


@HostKernel
def _code_block(buffers: _Buffers, task: Task) -> None:
    _write_places(buffers, task)
    places = buffers.codes.places
    by_column = buffers.codes.by_column
    tile_codes = empty(task, _TILE_ROWS, by_column.dtype)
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
            codes = (by_column[feature][first_row:] if len(by_column) else tile_codes)[: len(values)]
            has_missing = False
            for row in range(len(values)):
                is_present = values[row] == values[row]
                codes[row] = below[row] + is_present
                has_missing |= not is_present
            if has_missing:  # other threads write here too
                buffers.codes.has_missing[feature] = True
            by_row = buffers.codes.by_row[places[feature, PLACE_GROUP]][first_row:]
            _add_digit(codes, places[feature, PLACE_COLUMN], places[feature, PLACE_UNIT], by_row)


@compiled
def _write_places(buffers: _Buffers, task: Task) -> None:
    """All threads write the same values."""
    places = buffers.codes.places
    groups, _, width = buffers.codes.by_row.shape
    room = empty(task, ROOM, np.int64)
    feature = 0
    for group in range(groups):
        bundles = bundle(buffers.size[feature:], buffers.codes.bundled[0], width, room)
        for index in range(len(bundles.column)):
            places[feature, PLACE_GROUP] = group
            places[feature, PLACE_COLUMN] = bundles.column[index]
            places[feature, PLACE_UNIT] = bundles.unit[index]
            feature += 1


@compiled
def _add_digit(codes: Array, column: int, unit: int, by_row: Array) -> None:
    if unit == 1:  # the column's first digit, which spares reading it
        for row in range(len(codes)):
            by_row[row, column] = codes[row]
    else:
        for row in range(len(codes)):
            by_row[row, column] += codes[row] * unit


class _EntryBuffers(NamedTuple):
    feature: np.ndarray
    values: np.ndarray
    edges: np.ndarray
    size: np.ndarray
    codes: np.ndarray


def code_entries(feature: np.ndarray, values: np.ndarray, edges: np.ndarray, size: np.ndarray) -> np.ndarray:
    """(entries,) int32 codes of values, each in its own feature. `edges` and `size` are as for `code_rows`."""
    codes = np.empty(len(values), np.int32)
    _code_entries(_EntryBuffers(feature.astype(np.int32, copy=False), values, edges, size, codes))
    return codes


@HostKernel
def _code_entries(buffers: _EntryBuffers, task: Task) -> None:
    for at in range(len(buffers.values)):
        feature = buffers.feature[at]
        value = buffers.values[at]
        below = first_not_below(buffers.edges[feature][: buffers.size[feature]], value)
        buffers.codes[at] = below + 1 if value == value else 0
