"""`build_histograms` on CPU.

Of two siblings, only the one with fewer rows is summed; the other is their parent less that one. A *piece* of the work
is one such leaf, in one group of columns and one block of channels. Where pieces are too few to keep all threads busy,
the tiles of rows are cut into *parts* as well. A task sums one part of one piece, and the last to finish a piece
writes its cells.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from llvmlite import ir

from jaxboost.kernels.cpu.cell_ranges import CellRanges, cell_ranges
from jaxboost.kernels.cpu.histogram import adders, cells, reduction, sparse
from jaxboost.kernels.cpu.histogram.adders import ROWS_AHEAD, Run
from jaxboost.kernels.cpu.histogram.bundles import ROOM, Bundles, bundle, take_highest_digit
from jaxboost.kernels.cpu.histogram.columns import BYTE_COLUMN_ENTRIES, SKIPPED, Columns, choose_columns
from jaxboost.kernels.cpu.rows.partition import ADDING, START, STOP, Rows
from jaxboost.kernels.cpu.runtime.ffi import WORD_BYTES, calloc, free, word
from jaxboost.kernels.cpu.runtime.language import WORD, Array, Task, array_at, compiled, empty, flat, zeros
from jaxboost.kernels.cpu.runtime.launch import Kernel, Plan, updated
from jaxboost.kernels.cpu.runtime.pool import NANOSECONDS, SHARED, TASKS, state_of, useful_threads
from jaxboost.kernels.layout import GROUP, Binned
from jaxboost.kernels.ops import Siblings

_CACHED_ROWS = 2**18  # whose codes stay in the last-level cache, and their pages in the TLB
_RUN_ROWS = 2048  # whose codes stay in cache between the two halves of a group
_SCATTERED_GAP = 4  # rows from one of a run to the next, beyond which the processor does not fetch them by itself
_WIDE_CODES = 2**16
_ADDS_PER_NANOSECOND = 2
_TASKS_PER_THREAD = 4  # of the longest task's size, so that threads finish together
_FEWEST_PART_ROWS = 1024  # fewer cost less to add than their sums do to merge
_FEW_PIECES = 4  # of one leaf. More read enough of each row that they need not stay close in the table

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


class _Shared(NamedTuple):
    """What `_plan` leaves for the tasks.

    Attributes:
        groups_in_use: (1,)
        groups: (groups, `_GROUP_WORDS`)
        summed_side: (pairs,) which of two siblings has fewer rows.
        waiting: (pieces,) where the partial sums of each wait.
    """

    groups_in_use: Array
    groups: Array
    summed_side: Array
    waiting: Array


class _Part(NamedTuple):
    """What one task sums."""

    pair: int
    side: int
    group: int
    block: int
    first_tile: int
    end_tile: int


@compiled
def _shared(buffers: _Buffers, task: Task) -> _Shared:
    """The first call in a job, which is `_plan`'s, allocates it."""
    groups = len(buffers.by_row)
    pairs = int(buffers.siblings.count)
    sides_start = 1 + groups * _GROUP_WORDS
    waiting_start = sides_start + pairs
    size = waiting_start + pairs * groups * len(buffers.rows.pairs)
    state = state_of(task.job)
    if state[SHARED] == 0:
        state[SHARED] = calloc(size, WORD_BYTES)
    if state[SHARED] == 0:
        raise MemoryError
    words = array_at(state[SHARED], size, np.int64)
    table = array_at(state[SHARED] + WORD_BYTES, (groups, _GROUP_WORDS), np.int64)
    return _Shared(words[:1], table, words[sides_start:waiting_start], words[waiting_start:])


@compiled
def _plan(buffers: _Buffers, task: Task) -> None:
    """Choose the siblings to sum, and count the tasks."""
    shared = _shared(buffers, task)
    _describe_groups(buffers, task, shared)
    leaves: Array = buffers.siblings.leaves
    pairs = len(shared.summed_side)
    all_rows = 0
    most_rows = 1
    for pair in range(pairs):
        rows = _adding_rows(buffers.rows.ranges, leaves[pair, 0])
        if buffers.siblings.parent_slot[pair] >= 0:
            right_rows = _adding_rows(buffers.rows.ranges, leaves[pair, 1])
            shared.summed_side[pair] = right_rows < rows
            rows = min(rows, right_rows)
        all_rows += rows
        most_rows = max(most_rows, rows)

    _, table_rows, width = buffers.by_row.shape
    _, channels, _, total_cells = buffers.histograms.shape
    leaf_pieces = shared.groups_in_use[0] * len(buffers.rows.pairs)
    state = state_of(task.job)
    state[NANOSECONDS] = all_rows * leaf_pieces * width // _ADDS_PER_NANOSECOND + pairs * channels * total_cells
    threads = useful_threads(task.job)
    parts = 1
    if threads > 1:
        parts = -(-_TASKS_PER_THREAD * threads * most_rows // max(1, all_rows * leaf_pieces))
    if pairs > 1 and leaf_pieces < _FEW_PIECES:  # all leaves then read one stretch of the table before the next
        parts = max(parts, 2 * table_rows // _CACHED_ROWS)
    most_parts = min(len(buffers.rows.ranges), all_rows // (_FEWEST_PART_ROWS * max(pairs, 1)))
    state[TASKS] = pairs * leaf_pieces * max(1, min(parts, most_parts))


@compiled
def _describe_groups(buffers: _Buffers, task: Task, shared: _Shared) -> None:
    sizes = buffers.ranges.size
    room = empty(task, ROOM, np.int64)
    votes = empty(task, GROUP, np.int8)
    feature = 0
    index = 0
    while feature < len(sizes):
        bundles = bundle(sizes[feature:], buffers.bundled[0], room)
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
def _adding_rows(ranges: Array, leaf: int) -> int:
    rows = 0
    for tile in range(len(ranges)):
        rows += ranges[tile, leaf, ADDING, STOP] - ranges[tile, leaf, ADDING, START]
    return rows


@compiled
def _sum_part(buffers: _Buffers, task: Task) -> None:
    """Tasks are numbered so that those that run together read the same rows, or their neighbours."""
    shared = _shared(buffers, task)
    blocks, _, lanes, _ = buffers.rows.pairs.shape
    pairs = len(shared.summed_side)
    tiles = len(buffers.rows.ranges)
    pieces = shared.groups_in_use[0] * pairs * blocks
    parts = word(task.job, TASKS) // pieces
    part_number = task.number // pieces
    piece = task.number % pieces
    pair = piece // blocks % pairs
    part = _Part(
        pair=pair,
        side=shared.summed_side[pair],
        group=piece // (blocks * pairs),
        block=piece % blocks,
        first_tile=tiles * part_number // parts,
        end_tile=tiles * (part_number + 1) // parts,
    )
    group = shared.groups[part.group]
    sizes = buffers.ranges.size[group[_FIRST_FEATURE] : group[_END_FEATURE]]
    bundles = bundle(sizes, buffers.bundled[0], empty(task, ROOM, np.int64))
    code_bytes = buffers.by_row.itemsize
    columns = choose_columns(task, bundles, buffers.siblings.features[group[_FIRST_FEATURE] :], code_bytes)

    # The spare entries take a sparse group's total, and later a bundle's digits. They also keep the highest code of
    # the last column inside the memory, whatever the layout says.
    entries = columns.entries + (BYTE_COLUMN_ENTRIES if code_bytes == 1 else _WIDE_CODES)
    partial = reduction.take(shared.waiting, piece, entries, lanes)
    sums = reduction.sums_of(partial, entries, lanes)
    if reduction.tasks_in(partial)[0] == 0:
        _clear(sums, bundles, columns)
    _add_rows(buffers, task, part, group, columns, sums)
    partial = reduction.hand_in(shared.waiting, piece, partial, columns.entries + 1, lanes, parts)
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
def _add_rows(buffers: _Buffers, task: Task, part: _Part, group: Array, columns: Columns, sums: Array) -> None:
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
            is_scattered = len(codes) > _CACHED_ROWS and queue[count - 1] - queue[0] > _SCATTERED_GAP * count
            adders.add_run(task, run, columns, sums, is_scattered)
        queued -= count
        for at in range(queued):
            queue[at] = queue[_RUN_ROWS + at]


@compiled
def _write_cells(buffers: _Buffers, part: _Part, group: Array, bundles: Bundles, columns: Columns, sums: Array) -> None:
    """From the sums of a whole piece, write its cells for both siblings."""
    spare = sums[columns.entries :]
    if group[_IS_SPARSE]:
        common = flat(group[_COMMON:], buffers.by_row.dtype)
        for at in range(len(columns.listed)):
            column = columns.listed[at]
            sparse.add_common(sums[columns.first_entry[at] :][: bundles.values[column]], spare[0], common[column])

    histograms: Array = buffers.histograms
    lanes = sums.shape[1]
    first_channel = part.block * lanes
    end_channel = min(histograms.shape[1], first_channel + lanes)
    left_slot = buffers.siblings.first_slot + 2 * part.pair
    child = histograms[left_slot + part.side][first_channel:end_channel]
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

    parent_slot = buffers.siblings.parent_slot[part.pair]
    if parent_slot >= 0:
        parent = histograms[parent_slot][first_channel:end_channel]
        sibling = histograms[left_slot + 1 - part.side][first_channel:end_channel]
        cells.subtract(buffers.ranges, group[_FIRST_FEATURE], group[_END_FEATURE], parent, child, sibling)
