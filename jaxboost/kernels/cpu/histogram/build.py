"""`build_histograms` on CPU, for dense codes. `tasks.py` divides the work."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from llvmlite import ir

from jaxboost.kernels.cpu.cell_ranges import CellRanges, cell_ranges
from jaxboost.kernels.cpu.histogram import adders, cells, reduction, sparse, tasks
from jaxboost.kernels.cpu.histogram.adders import ROWS_AHEAD, Run
from jaxboost.kernels.cpu.histogram.bundles import ROOM, Bundles, bundle, take_highest_digit
from jaxboost.kernels.cpu.histogram.columns import BYTE_COLUMN_ENTRIES, SKIPPED, Columns, choose_columns
from jaxboost.kernels.cpu.histogram.tasks import CACHED_ROWS, Part, Shared
from jaxboost.kernels.cpu.rows.partition import ADDING, START, STOP, Rows
from jaxboost.kernels.cpu.runtime.ffi import WORD_BYTES, free
from jaxboost.kernels.cpu.runtime.language import WORD, Array, Task, compiled, empty, flat, zeros
from jaxboost.kernels.cpu.runtime.launch import Kernel, Plan, updated
from jaxboost.kernels.layout import GROUP, Binned
from jaxboost.kernels.ops import Siblings

_RUN_ROWS = 2048  # whose codes stay in cache between the two halves of a group
_SCATTERED_GAP = 4  # rows from one of a run to the next, beyond which the processor does not fetch them by itself
_WIDE_CODES = 2**16

# A row of the table of groups that tasks share. The common values of a sparse group come last.
_FIRST_FEATURE, _END_FEATURE, _IS_SPARSE, _COMMON = range(4)
_GROUP_WORDS = _COMMON + GROUP * np.dtype(np.uint16).itemsize // WORD_BYTES


class _Buffers(NamedTuple):
    histograms: jax.Array
    by_row: jax.Array
    bundled: Array
    ranges: CellRanges
    rows: Rows
    siblings: Siblings


@dataclasses.dataclass(frozen=True)
class _Adders:
    code_bits: int
    lanes: int
    may_be_stored = True

    def llvm(self) -> str:
        module = ir.Module()
        code = ir.IntType(self.code_bits)
        entry = WORD if self.lanes == 1 else ir.VectorType(WORD, self.lanes)
        adders.emit_adder(module, adders.IN_ORDER, code, entry)
        adders.emit_adder(module, adders.LISTED, code, entry)
        sparse.emit_adder(module, code, entry)
        return str(module)


def build_histograms(threads: int, binned: Binned, rows: Rows, histograms: jax.Array, siblings: Siblings) -> jax.Array:
    bundled = np.zeros(1, bool) if binned.bundled is None else binned.bundled
    buffers = _Buffers(updated(histograms), binned.by_row, bundled, cell_ranges(binned.layout), rows, siblings)
    emitted = _Adders(code_bits=8 * binned.by_row.dtype.itemsize, lanes=rows.pairs.shape[2])
    kernel = Kernel(_sum_part, before=_plan, emitted=emitted)
    return kernel.launch(Plan(threads, tasks=0, nanoseconds=0), buffers).histograms


@compiled
def _shared(buffers: _Buffers, task: Task) -> Shared:
    return tasks.shared_of(buffers, task, len(buffers.by_row), _GROUP_WORDS)


@compiled
def _plan(buffers: _Buffers, task: Task) -> None:
    shared = _shared(buffers, task)
    _describe_groups(buffers, task, shared)
    tasks.plan(buffers, task, shared, buffers.by_row.shape[2])


@compiled
def _describe_groups(buffers: _Buffers, task: Task, shared: Shared) -> None:
    sizes = buffers.ranges.size
    room = empty(task, ROOM, np.int64)
    votes = empty(task, GROUP, np.int8)
    feature = 0
    index = 0
    while feature < len(sizes):
        bundles = bundle(sizes[feature:], buffers.bundled[0], buffers.by_row.shape[2], room)
        group = shared.groups[index]
        group[_FIRST_FEATURE] = feature
        feature += len(bundles.column)
        group[_END_FEATURE] = feature
        codes = buffers.by_row[index]
        if codes.shape[1] == GROUP:
            common = flat(group[_COMMON:], codes.dtype)
            group[_IS_SPARSE] = sparse.find_common(codes, len(bundles.values), common, votes)
        index += 1
    shared.groups_in_use[0] = index


@compiled
def _sum_part(buffers: _Buffers, task: Task) -> None:
    shared = _shared(buffers, task)
    part = tasks.part_of(buffers, task, shared)
    lanes = buffers.rows.pairs.shape[2]
    group = shared.groups[part.group]
    sizes = buffers.ranges.size[group[_FIRST_FEATURE] : group[_END_FEATURE]]
    bundles = bundle(sizes, buffers.bundled[0], buffers.by_row.shape[2], empty(task, ROOM, np.int64))
    code_bytes = buffers.by_row.itemsize
    columns = choose_columns(task, bundles, buffers.siblings.features[group[_FIRST_FEATURE] :], code_bytes)

    # The spare entries take a sparse group's total, and later a bundle's digits. They also keep the highest code of
    # the last column inside the memory, whatever the layout says.
    entries = columns.entries + (BYTE_COLUMN_ENTRIES if code_bytes == 1 else _WIDE_CODES)
    partial = reduction.take(shared.waiting, part.piece, entries, lanes)
    sums = reduction.sums_of(partial, entries, lanes)
    if reduction.tasks_in(partial)[0] == 0:
        _clear(sums, bundles, columns)
    _add_rows(buffers, task, part, group, columns, sums)
    partial = reduction.hand_in(shared.waiting, part.piece, partial, columns.entries + 1, lanes, part.parts)
    if partial != 0:
        _write_cells(buffers, part, group, bundles, columns, reduction.sums_of(partial, entries, lanes))
        free(partial)


@compiled
def _clear(sums: Array, bundles: Bundles, columns: Columns) -> None:
    """Zero the entries that will be read: those of the columns' values, and the first spare one."""
    for at in range(len(columns.listed)):
        by_value = flat(sums[columns.first_entry[at] :][: bundles.values[columns.listed[at]]], np.int64)
        for index in range(len(by_value)):
            by_value[index] = 0
    for lane in range(sums.shape[1]):
        sums[columns.entries, lane] = 0


@compiled
def _add_rows(buffers: _Buffers, task: Task, part: Part, group: Array, columns: Columns, sums: Array) -> None:
    """A leaf may have few rows in each tile, so they are queued, and added in long runs."""
    leaf = buffers.siblings.leaves[part.pair, part.side]
    order: Array = buffers.rows.order
    ranges: Array = buffers.rows.ranges
    codes: Array = buffers.by_row[part.group]
    queue = zeros(task, _RUN_ROWS + ROWS_AHEAD, np.uint32)
    items = empty(task, _RUN_ROWS, np.int64)
    queued = 0
    unread = order[:0]
    tile = part.first_tile
    while True:
        while queued < len(queue) and (len(unread) > 0 or tile < part.end_tile):
            if len(unread) == 0:
                unread = order[ranges[tile, leaf, ADDING, START] : ranges[tile, leaf, ADDING, STOP]]
                tile += 1
            taken = min(len(unread), len(queue) - queued)
            for at in range(taken):
                queue[queued + at] = unread[at]
            unread = unread[taken:]
            queued += taken
        if queued == 0:
            return
        count = min(queued, _RUN_ROWS)
        run = Run(queue[:count], codes, buffers.rows.pairs[part.block])
        if group[_IS_SPARSE]:
            sparse.add_run(task, run, columns, sums, group[_COMMON:], items)
        else:
            is_scattered = len(codes) > CACHED_ROWS and queue[count - 1] - queue[0] > _SCATTERED_GAP * count
            adders.add_run(task, run, columns, sums, is_scattered)
        queued -= count
        for at in range(queued):
            queue[at] = queue[_RUN_ROWS + at]


@compiled
def _write_cells(buffers: _Buffers, part: Part, group: Array, bundles: Bundles, columns: Columns, sums: Array) -> None:
    """From the sums of a whole piece, write its cells for both siblings."""
    spare = sums[columns.entries :]
    if group[_IS_SPARSE]:
        common = flat(group[_COMMON:], buffers.by_row.dtype)
        for at in range(len(columns.listed)):
            column = columns.listed[at]
            sparse.add_common(sums[columns.first_entry[at] :][: bundles.values[column]], spare[0], common[column])

    child = tasks.summed_histogram(buffers, part)
    for index in range(len(bundles.column) - 1, -1, -1):  # a column's highest digit is its last feature
        feature = group[_FIRST_FEATURE] + index
        first_entry = columns.first_entry_of[bundles.column[index]]
        if first_entry == SKIPPED:
            continue
        by_code = sums[first_entry:]
        if bundles.unit[index] > 1:
            take_highest_digit(by_code, bundles.unit[index], spare[: buffers.ranges.size[feature] + 1])
            by_code = spare
        cells.write_feature(buffers.ranges, feature, by_code, child)
    tasks.write_sibling(buffers, part, group[_FIRST_FEATURE], group[_END_FEATURE])
