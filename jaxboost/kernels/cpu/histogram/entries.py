"""`build_histograms` on CPU, for sparse codes. `tasks.py` divides the work, with all features in one group.

Only entries are added, by key. Each feature's absent code gets what they leave of the rows' total.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxboost.kernels.cpu.cell_ranges import CellRanges, cell_ranges
from jaxboost.kernels.cpu.histogram import cells, reduction, tasks
from jaxboost.kernels.cpu.histogram.sparse import add_common
from jaxboost.kernels.cpu.histogram.tasks import Part, Shared
from jaxboost.kernels.cpu.rows.partition import ADDING, START, STOP, Rows
from jaxboost.kernels.cpu.runtime.ffi import free
from jaxboost.kernels.cpu.runtime.language import Array, Task, compiled, flat
from jaxboost.kernels.cpu.runtime.launch import Kernel, Plan, updated
from jaxboost.kernels.layout import Entries, Layout
from jaxboost.kernels.ops import Siblings

_ENTRY_COST = 4  # in adds of the dense loop, whose sums stay in the first-level cache


class _Buffers(NamedTuple):
    histograms: jax.Array
    entries: Entries
    ranges: CellRanges
    rows: Rows
    siblings: Siblings


def build_histograms(
    threads: int, entries: Entries, layout: Layout, rows: Rows, histograms: jax.Array, siblings: Siblings
) -> jax.Array:
    buffers = _Buffers(updated(histograms), entries, cell_ranges(layout), rows, siblings)
    return Kernel(_sum_entries, before=_plan).launch(Plan(threads, tasks=0, nanoseconds=0), buffers).histograms


@compiled
def _shared(buffers: _Buffers, task: Task) -> Shared:
    return tasks.shared_of(buffers, task, 1, 0)


@compiled
def _plan(buffers: _Buffers, task: Task) -> None:
    shared = _shared(buffers, task)
    shared.groups_in_use[0] = 1
    tasks.plan(buffers, task, shared, _ENTRY_COST * buffers.entries.row_keys.size // len(buffers.rows.order))


@compiled
def _sum_entries(buffers: _Buffers, task: Task) -> None:
    """The sums are (keys + 1, lanes) packed pairs, and the last are the rows' total."""
    shared = _shared(buffers, task)
    part = tasks.part_of(buffers, task, shared)
    lanes = buffers.rows.pairs.shape[2]
    last_feature = len(buffers.ranges.size) - 1
    keys = buffers.entries.first_key[last_feature] + buffers.ranges.size[last_feature] + 1
    partial = reduction.take(shared.waiting, part.piece, keys + 1, lanes)
    sums = reduction.sums_of(partial, keys + 1, lanes)
    if reduction.tasks_in(partial)[0] == 0:
        words = flat(sums, np.int64)
        for at in range(len(words)):
            words[at] = 0
    ranges: Array = buffers.rows.ranges
    order: Array = buffers.rows.order
    leaf = buffers.siblings.leaves[part.pair, part.side]
    for tile in range(part.first_tile, part.end_tile):
        rows = order[ranges[tile, leaf, ADDING, START] : ranges[tile, leaf, ADDING, STOP]]
        _add_rows(buffers.entries, flat(buffers.rows.pairs[part.block], np.int64), rows, sums)
    partial = reduction.hand_in(shared.waiting, part.piece, partial, keys + 1, lanes, part.parts)
    if partial != 0:
        _write_cells(buffers, part, reduction.sums_of(partial, keys + 1, lanes))
        free(partial)


@compiled
def _add_rows(entries: Entries, pairs: Array, rows: Array, sums: Array) -> None:
    lanes = sums.shape[1]
    for at in range(len(rows)):
        row = rows[at]
        keys = entries.row_keys[0][entries.row_ranges[0, row] : entries.row_ranges[1, row]]
        for lane in range(lanes):
            pair = pairs[row * lanes + lane]
            sums[len(sums) - 1, lane] += pair
            for entry in range(len(keys)):
                sums[keys[entry], lane] += pair


@compiled
def _write_cells(buffers: _Buffers, part: Part, sums: Array) -> None:
    histogram = tasks.summed_histogram(buffers, part)
    size = buffers.ranges.size
    for feature in range(len(size)):
        if buffers.siblings.features[feature]:
            by_code = sums[buffers.entries.first_key[feature] :][: size[feature] + 1]
            add_common(by_code, sums[len(sums) - 1], buffers.entries.absent_code[feature])
            cells.write_feature(buffers.ranges, feature, by_code, histogram)
    tasks.write_sibling(buffers, part, 0, len(size))
