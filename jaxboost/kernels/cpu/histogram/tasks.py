"""Dividing `build_histograms` among tasks, whatever form the codes have.

Of two siblings, only the one with fewer rows is summed; the other is their parent less that one. A *piece* of the work
is one such leaf, in one group of columns and one block of channels. Where pieces are too few to keep all threads busy,
the tiles of rows are cut into *parts* as well. A task sums one part of one piece, and the last to finish a piece
writes its cells.
"""

from typing import NamedTuple, Protocol

import jax
import numpy as np

from jaxboost.kernels.cpu.cell_ranges import CellRanges
from jaxboost.kernels.cpu.histogram import cells
from jaxboost.kernels.cpu.rows.partition import ADDING, START, STOP, Rows
from jaxboost.kernels.cpu.runtime.ffi import WORD_BYTES, calloc, word
from jaxboost.kernels.cpu.runtime.language import Array, Task, array_at, compiled
from jaxboost.kernels.cpu.runtime.pool import NANOSECONDS, SHARED, TASKS, state_of, useful_threads
from jaxboost.kernels.ops import Siblings

CACHED_ROWS = 2**18  # whose codes stay in the last-level cache, and their pages in the TLB
_ADDS_PER_NANOSECOND = 2
_TASKS_PER_THREAD = 4  # of the longest task's size, so that threads finish together
_FEWEST_PART_ROWS = 1024  # fewer cost less to add than their sums do to merge
_FEW_PIECES = 4  # of one leaf. More read enough of each row that they need not stay close in the table


class Buffers(Protocol):
    """Those that every histogram kernel has."""

    @property
    def histograms(self) -> jax.Array: ...

    @property
    def ranges(self) -> CellRanges: ...

    @property
    def rows(self) -> Rows: ...

    @property
    def siblings(self) -> Siblings: ...


class Shared(NamedTuple):
    """What a kernel's first step leaves for its tasks.

    Attributes:
        groups_in_use: (1,)
        groups: (groups, words) for the kernel's own use.
        summed_side: (pairs,) which of two siblings has fewer rows.
        waiting: (pieces,) where the partial sums of each wait.
    """

    groups_in_use: Array
    groups: Array
    summed_side: Array
    waiting: Array


class Part(NamedTuple):
    """What one task sums: one of the `parts` of a `piece`."""

    piece: int
    parts: int
    pair: int
    side: int
    group: int
    block: int
    first_tile: int
    end_tile: int


@compiled
def shared_of(buffers: Buffers, task: Task, groups: int, group_words: int) -> Shared:
    """The first call in a job allocates it."""
    pairs = int(buffers.siblings.count)
    sides_start = 1 + groups * group_words
    waiting_start = sides_start + pairs
    size = waiting_start + pairs * groups * len(buffers.rows.pairs)
    state = state_of(task.job)
    if state[SHARED] == 0:
        state[SHARED] = calloc(size, WORD_BYTES)
    if state[SHARED] == 0:
        raise MemoryError
    words = array_at(state[SHARED], size, np.int64)
    table = array_at(state[SHARED] + WORD_BYTES, (groups, group_words), np.int64)
    return Shared(words[:1], table, words[sides_start:waiting_start], words[waiting_start:])


@compiled
def plan(buffers: Buffers, task: Task, shared: Shared, adds_per_row: int) -> None:
    """Choose the siblings to sum, and count the tasks. `shared.groups_in_use` has been set."""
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

    _, channels, _, total_cells = buffers.histograms.shape
    leaf_pieces = shared.groups_in_use[0] * len(buffers.rows.pairs)
    state = state_of(task.job)
    state[NANOSECONDS] = all_rows * leaf_pieces * adds_per_row // _ADDS_PER_NANOSECOND + pairs * channels * total_cells
    threads = useful_threads(task.job)
    parts = 1
    if threads > 1:
        parts = -(-_TASKS_PER_THREAD * threads * most_rows // max(1, all_rows * leaf_pieces))
    if pairs > 1 and leaf_pieces < _FEW_PIECES:  # all leaves then read one stretch of the table before the next
        parts = max(parts, 2 * len(buffers.rows.order) // CACHED_ROWS)
    most_parts = min(len(buffers.rows.ranges), all_rows // (_FEWEST_PART_ROWS * max(pairs, 1)))
    state[TASKS] = pairs * leaf_pieces * max(1, min(parts, most_parts))


@compiled
def _adding_rows(ranges: Array, leaf: int) -> int:
    rows = 0
    for tile in range(len(ranges)):
        rows += ranges[tile, leaf, ADDING, STOP] - ranges[tile, leaf, ADDING, START]
    return rows


@compiled
def part_of(buffers: Buffers, task: Task, shared: Shared) -> Part:
    """Tasks are numbered so that those that run together read the same rows, or their neighbours."""
    blocks = len(buffers.rows.pairs)
    pairs = len(shared.summed_side)
    tiles = len(buffers.rows.ranges)
    pieces = shared.groups_in_use[0] * pairs * blocks
    parts = word(task.job, TASKS) // pieces
    part_number = task.number // pieces
    piece = task.number % pieces
    pair = piece // blocks % pairs
    return Part(
        piece=piece,
        parts=parts,
        pair=pair,
        side=shared.summed_side[pair],
        group=piece // (blocks * pairs),
        block=piece % blocks,
        first_tile=tiles * part_number // parts,
        end_tile=tiles * (part_number + 1) // parts,
    )


@compiled
def summed_histogram(buffers: Buffers, part: Part) -> Array:
    """(channels of the block, 2, cells) where the sums of a part's piece go."""
    return _in_block(buffers, part, int(buffers.siblings.first_slot) + 2 * part.pair + part.side)


@compiled
def write_sibling(buffers: Buffers, part: Part, first_feature: int, end_feature: int) -> None:
    """Its cells in a range of features, once those of the summed leaf are written. The root has no sibling."""
    parent_slot = int(buffers.siblings.parent_slot[part.pair])
    if parent_slot >= 0:
        parent = _in_block(buffers, part, parent_slot)
        slot = int(buffers.siblings.first_slot) + 2 * part.pair + 1 - part.side
        child = summed_histogram(buffers, part)
        cells.subtract(buffers.ranges, first_feature, end_feature, parent, child, _in_block(buffers, part, slot))


@compiled
def _in_block(buffers: Buffers, part: Part, slot: int) -> Array:
    histograms: Array = buffers.histograms
    lanes = buffers.rows.pairs.shape[2]
    first_channel = part.block * lanes
    return histograms[slot][first_channel : min(histograms.shape[1], first_channel + lanes)]
