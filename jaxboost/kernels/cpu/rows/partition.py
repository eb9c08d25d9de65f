"""Which rows are in which leaf, kept as index lists so that a split reads only its own rows.

Rows are cut into *tiles*. Each tile keeps its part of one list of all rows grouped by leaf, so tiles split in parallel
and stay in cache. A leaf has two ranges of that list in each tile: the rows that add to histograms, and the *idle* ones
whose h and g are all 0 (padding, and rows left out of a sample), which follow the splits but are never summed.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxboost.kernels.cpu.rows import lookup
from jaxboost.kernels.cpu.runtime.ffi import address
from jaxboost.kernels.cpu.runtime.language import Array, Task, array_at, compiled, empty
from jaxboost.kernels.cpu.runtime.launch import Kernel, Plan, result, updated
from jaxboost.kernels.layout import Binned
from jaxboost.kernels.ops import Splits

ADDING, IDLE = range(2)  # a leaf's two ranges
START, STOP = range(2)  # the two ends of one


class Rows(NamedTuple):
    """The rows of a growing tree.

    Attributes:
        order: (rows,) uint32, the list of all rows. Each range of it ascends.
        ranges: (tiles, leaves, 2, 2) int32, where each leaf's adding and idle rows start and stop in `order`.
        pairs: (blocks, rows, lanes, 2) int32, h and g in fixed point. A *block* is the channels that one vector add
            updates, one in each lane.
    """

    order: jax.Array
    ranges: jax.Array
    pairs: jax.Array


class _Split(NamedTuple):
    order: jax.Array
    ranges: jax.Array
    codes: jax.Array | lookup.Codes
    splits: Splits


def split(threads: int, binned: Binned, rows: Rows, splits: Splits) -> Rows:
    plan = Plan(threads, tasks=len(rows.ranges), nanoseconds=len(rows.order))
    buffers = _Split(updated(rows.order), updated(rows.ranges), binned.by_column, splits)
    if binned.by_column is None:
        buffers = Kernel(_look_up_and_split_tile).launch(plan, buffers._replace(codes=lookup.codes_of(binned)))
    else:
        buffers = Kernel(_split_tile).launch(plan, buffers)
    return Rows(buffers.order, buffers.ranges, rows.pairs)


@compiled
def _split_tile(buffers: _Split, task: Task) -> None:
    by_column: Array = buffers.codes  # type: ignore[assignment]
    right_rows = empty(task, _tile_room(buffers), np.uint32)
    for index in range(buffers.splits.count):
        _split_leaf(buffers, task, index, by_column[buffers.splits.feature[index]], right_rows)


@compiled
def _look_up_and_split_tile(buffers: _Split, task: Task) -> None:
    """Without columns, the codes of a leaf's rows are first gathered into one."""
    order: Array = buffers.order
    ranges: Array = buffers.ranges[task.number]
    right_rows = empty(task, _tile_room(buffers), np.uint32)
    tile_codes = empty(task, _tile_room(buffers), np.uint16)
    first_row = len(order) * task.number // len(buffers.ranges)
    end_row = first_row + len(tile_codes)
    codes = array_at(address(tile_codes) - first_row * tile_codes.itemsize, end_row, np.uint16)  # indexed by row
    for index in range(buffers.splits.count):
        leaf = ranges[buffers.splits.leaves[index, 0]]
        for kind in range(len(leaf)):
            rows = order[leaf[kind, START] : leaf[kind, STOP]]
            lookup.gather(buffers.codes, buffers.splits.feature[index], rows, codes)  # type: ignore[arg-type]
        _split_leaf(buffers, task, index, codes, right_rows)


@compiled
def _tile_room(buffers: _Split) -> int:
    return len(buffers.order) // len(buffers.ranges) + 1


@compiled
def _split_leaf(buffers: _Split, task: Task, index: int, codes: Array, right_rows: Array) -> None:
    """Make one of the splits in this task's tile, given the codes of its feature."""
    splits = buffers.splits
    last_left: Array = splits.last_left
    missing_left: Array = splits.missing_left
    order: Array = buffers.order
    ranges: Array = buffers.ranges[task.number]
    left = ranges[splits.leaves[index, 0]]
    right = ranges[splits.leaves[index, 1]]
    for kind in range(len(left)):
        rows = order[left[kind, START] : left[kind, STOP]]
        if last_left[index] >= 0:
            left_count = _partition_by_threshold(rows, right_rows, codes, last_left[index], missing_left[index])
        else:
            left_count = _partition_by_set(rows, right_rows, codes, splits.categories[index], missing_left[index])
        for at in range(len(rows) - left_count):
            rows[left_count + at] = right_rows[at]
        right[kind, STOP] = left[kind, STOP]
        right[kind, START] = left[kind, START] + left_count
        left[kind, STOP] = right[kind, START]


@compiled
def _partition_by_threshold(rows: Array, right_rows: Array, codes: Array, last_left: int, missing_left: bool) -> int:
    """Move the rows that go left to the front, list the others in `right_rows`, and return the count of the first.

    No branch could be predicted. So each row is written to both lists, and only its own side moves on.
    """
    first_left = 0 if missing_left else 1
    left_codes = np.uint64(last_left + 1 - first_left)
    left_count = 0
    for at in range(len(rows)):
        row = rows[at]
        rows[left_count] = row
        right_rows[at - left_count] = row
        goes_left = np.uint64(codes[row] - first_left) < left_codes  # a code below the first wraps round to the top
        left_count += bool(goes_left)
    return left_count


@compiled
def _partition_by_set(rows: Array, right_rows: Array, codes: Array, left_set: Array, missing_left: bool) -> int:
    """As `_partition_by_threshold`, for a set of categories as `Splits` holds them."""
    left_count = 0
    for at in range(len(rows)):
        row = rows[at]
        rows[left_count] = row
        right_rows[at - left_count] = row
        category = np.int64(np.uint32(codes[row] - 1))  # a missing value wraps round, and reads the last word
        is_member = (left_set[min(category >> 5, len(left_set) - 1)] >> (category & 31)) & 1 != 0
        left_count += is_member if codes[row] else missing_left
    return left_count


class _LeafOfRow(NamedTuple):
    order: jax.Array
    ranges: jax.Array
    leaves: jax.Array
    leaf: jax.Array


def leaf_of_row(threads: int, rows: Rows, leaves: jax.Array) -> jax.Array:
    plan = Plan(threads, tasks=len(rows.ranges), nanoseconds=len(rows.order))
    buffers = _LeafOfRow(rows.order, rows.ranges, leaves, leaf=result(rows.order.shape, np.int32))
    return Kernel(_label_tile).launch(plan, buffers).leaf


@compiled
def _label_tile(buffers: _LeafOfRow, task: Task) -> None:
    order: Array = buffers.order
    ranges: Array = buffers.ranges[task.number]
    leaf_of: Array = buffers.leaf
    for leaf in range(buffers.leaves):
        for kind in range(ranges.shape[1]):
            rows = order[ranges[leaf, kind, START] : ranges[leaf, kind, STOP]]
            for at in range(len(rows)):
                leaf_of[rows[at]] = leaf
