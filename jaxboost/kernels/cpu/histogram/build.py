"""`build_histograms` on CPU.

A task sums one leaf's rows over one group of features. When that would leave threads idle, the tiles are cut into
parts as well, whose tasks add to the same sums in a reduction. One 64-bit add updates h (the low word, never negative,
so it never borrows) and g (the high word).
"""

from typing import Any

import jax
import numpy as np
from llvmlite import ir

from jaxboost.kernels.cpu.histogram import adders, reduction, sparse
from jaxboost.kernels.cpu.histogram.adders import AHEAD, HALF, STRIDE
from jaxboost.kernels.cpu.histogram.bundles import bundle, take_digit
from jaxboost.kernels.cpu.rows.partition import Rows
from jaxboost.kernels.cpu.rows.simd import EIGHT, run_on
from jaxboost.kernels.cpu.runtime.compiler import inner
from jaxboost.kernels.cpu.runtime.emit import WORD
from jaxboost.kernels.cpu.runtime.ffi import calloc, flat, free, shape, word, words
from jaxboost.kernels.cpu.runtime.launch import Kernel
from jaxboost.kernels.cpu.runtime.pool import JOB, NANOSECONDS, SHARED, TASKS, threads_for
from jaxboost.kernels.layout import GROUP, Binned
from jaxboost.kernels.ops import Siblings

u64 = np.uint64
_NEAR = 2**18  # rows whose codes stay in the last-level cache, and their pages in the TLB
_RUN = 2048  # rows whose codes stay in cache between the two halves of a group
_COMMON = 1 + GROUP // 4  # words

# The buffers of the call.
_SUMS, _CODES, _ORDER, _BOUNDS, _STATS, _START, _SIZE, _CELLS, _NUMERIC, _BUNDLED = range(1, 11)
_COUNT, _LEAVES, _PARENT, _FIRST, _WANTED = range(11, 16)


def build_histograms(threads: int, binned: Binned, rows: Rows, sums: jax.Array, siblings: Siblings) -> jax.Array:
    layout, dtype, result = binned.layout, binned.by_row.dtype, jax.ShapeDtypeStruct(sums.shape, np.int32)
    bundled = np.False_ if binned.bundled is None else binned.bundled
    cells = layout.start, layout.size, layout.cells, np.int32(layout.numeric_cells), bundled
    kernel = Kernel(_sum_part, dtype, _plan, emitted=(_adders, dtype, rows.stats.shape[2]))
    return kernel.launch((threads, 0, 0), result, sums, binned.by_row, *rows, *cells, *siblings, aliases=(0,))


def _adders(module: Any, dtype: np.dtype, lanes: int) -> list[Any]:
    """In the order in which the two `add_run` call them."""
    kinds = ir.IntType(8 * dtype.itemsize), WORD if lanes == 1 else ir.VectorType(WORD, lanes)
    return [*adders.adders(module, *kinds), sparse.adder(module, *kinds)]


@inner
def _common(job: int, group: int, dtype: Any) -> tuple[Any, Any]:
    """(1,) whether a group is sparse, and its common codes. They lie first in the shared memory."""
    own = words(word(job, SHARED) + 8 * _COMMON * group, _COMMON)
    return own[:1], own[1:].view(dtype)


@inner
def _shared(frame: int, job: int) -> tuple[Any, Any, Any, Any]:
    """The count of groups in use, each one's first feature, the side to sum of each pair, and the relay's waiting."""
    pairs, groups = flat(frame, _COUNT, np.int32)[0], shape(frame, _CODES)[0]
    first = word(job, SHARED) + 8 * _COMMON * groups
    memory = words(first, 2 + groups + pairs * (1 + groups * shape(frame, _STATS)[0]))
    return memory[:1], memory[1 : 2 + groups], memory[2 + groups : 2 + groups + pairs], memory[2 + groups + pairs :]


def _plan(frame: int, job: int, task: int, dtype: Any) -> bool:
    """Count the tasks, and set up what they share."""
    record, pairs, (most_groups, table, width) = words(job, JOB), flat(frame, _COUNT, np.int32)[0], shape(frame, _CODES)
    bounds, leaves = flat(frame, _BOUNDS, np.int32), flat(frame, _LEAVES, np.int32)
    (tiles, room, _, _), size = shape(frame, _BOUNDS), flat(frame, _SIZE, np.int32)
    record[SHARED] = calloc(2 + (1 + _COMMON) * most_groups + pairs * (1 + most_groups * shape(frame, _STATS)[0]), 8)
    if not record[SHARED]:
        raise MemoryError
    (counted, firsts, sides, _), groups, rows, most = _shared(frame, job), 0, 0, 1
    while firsts[groups] < len(size):
        column, _, span = bundle(size[firsts[groups] :], flat(frame, _BUNDLED, np.bool_)[0])
        is_sparse, common = _common(job, groups, dtype)
        codes = flat(frame, _CODES, dtype)[groups * table * width :][: table * width]
        is_sparse[0] = width == GROUP and sparse.find_common(codes, len(span), common)
        firsts[groups + 1], groups = firsts[groups] + len(column), groups + 1
    counted[0], planes = groups, groups * shape(frame, _STATS)[0]
    for pair in range(pairs):
        is_root, left, right = flat(frame, _PARENT, np.int32)[pair] < 0, 0, 0
        for tile in range(tiles):
            at, other = 4 * (tile * room + leaves[2 * pair]), 4 * (tile * room + leaves[2 * pair + (not is_root)])
            left, right = left + bounds[at + 1] - bounds[at], right + bounds[other + 1] - bounds[other]
        sides[pair] = right < left  # only the sibling with fewer rows is summed
        rows, most = rows + min(left, right), max(most, min(left, right))
    record[NANOSECONDS] = rows * planes * width // 2 + pairs * shape(frame, _SUMS)[1] * shape(frame, _SUMS)[3]
    # Enough parts that the longest task is a small share of a thread's work, while each still has rows to speak of.
    parts = 1 if threads_for(job) == 1 else -(-4 * threads_for(job) * most // max(1, rows * planes))
    parts = max(parts, 2 * table // _NEAR if pairs > 1 and planes < 4 else 1)
    record[TASKS] = pairs * planes * max(1, min(parts, tiles, rows // (1024 * max(pairs, 1))))
    return True


def _sum_part(frame: int, job: int, task: int, dtype: Any) -> bool:
    """Tasks that run together read the same rows or their neighbours."""
    pairs, (blocks, _, lanes, _) = flat(frame, _COUNT, np.int32)[0], shape(frame, _STATS)
    (groups, firsts, sides, waiting), tiles = _shared(frame, job), shape(frame, _BOUNDS)[0]
    boxes, is_narrow = pairs * groups[0] * blocks, flat(frame, _CODES, dtype).itemsize == 1
    parts, part, box = word(job, TASKS) // boxes, task // boxes, task % boxes
    group, pair, block = box // (blocks * pairs), box // blocks % pairs, box % blocks
    size, side = flat(frame, _SIZE, np.int32)[firsts[group] : firsts[group + 1]], sides[pair]
    column, unit, span = bundle(size, flat(frame, _BUNDLED, np.bool_)[0])
    listed, zero, origin = _columns(flat(frame, _WANTED, np.bool_)[firsts[group] :], column, span, is_narrow)

    # The slack takes a sparse group's total, then a bundle's digits, and keeps any code inside whatever the layout is.
    room = (zero[-1] + (STRIDE if is_narrow else 2**16)) * lanes
    (partial, is_new), used = reduction.take(waiting, box, room), 0
    cells = reduction.sums_of(partial, room)
    for at in range(len(span)):
        used += span[at] * lanes
        for cell in range(u64(span[at] * lanes if is_new and origin[at] >= 0 else 0)):
            cells[u64(origin[at] * lanes) + cell] = 0
    for lane in range(lanes if is_new else 0):
        cells[zero[-1] * lanes + lane] = 0
    leaf = np.int64(flat(frame, _LEAVES, np.int32)[2 * pair + side])
    rows_of = leaf, tiles * part // parts, tiles * (part + 1) // parts, group, block
    _add_rows(frame, job, dtype, rows_of, (listed, zero, origin, used < HALF * STRIDE), cells)
    partial = reduction.hand_on(waiting, box, partial, (zero[-1] + 1) * lanes, parts)
    if partial:
        cells, first = reduction.sums_of(partial, room), flat(frame, _FIRST, np.int32)[0] + 2 * pair
        is_sparse, common = _common(job, group, dtype)
        for at in range(len(span) * is_sparse[0]):
            if origin[at] >= 0:
                sparse.add_common(cells[origin[at] * lanes :], span[at], cells[zero[-1] * lanes :][:lanes], common[at])
        for feature in range(len(size) - 1, -1, -1):
            if origin[column[feature]] >= 0:
                by_code = cells[origin[column[feature]] * lanes :]
                if unit[feature] > 1:
                    take_digit(by_code, unit[feature], size[feature] + 1, lanes, cells[zero[-1] * lanes :])
                    by_code = cells[zero[-1] * lanes :]
                _write(frame, by_code, firsts[group] + feature, block, first + side)
        free(partial)
        parent = np.int64(flat(frame, _PARENT, np.int32)[pair])
        if parent >= 0:
            _subtract(frame, (parent, first + side, first + 1 - side), firsts[group], firsts[group + 1], block)
    return True


@inner
def _columns(wanted: Any, column: Any, span: Any, is_narrow: bool) -> tuple[Any, Any, Any]:
    """The columns to sum, or none for all; the first cell of each, and then the end; and that of any column, or -1."""
    tables = np.zeros(3 * (GROUP + 1), np.int64)
    listed, zero, origin, count = tables, tables[GROUP + 1 :], tables[2 * (GROUP + 1) :], 0
    for feature in range(len(column)):
        if wanted[feature] and not origin[column[feature]]:
            origin[column[feature]], count = 1, count + 1
    takes_all, count = 3 * count > 2 * len(span), 0  # going by a list is slower
    for at in range(len(span)):
        if takes_all or origin[at]:
            listed[count], origin[at] = at, zero[count]
            zero[count + 1] = zero[count] + (STRIDE if is_narrow else span[at])
            count += 1
        else:
            origin[at] = -1
    return listed[: 0 if takes_all else count], zero[: count + 1], origin


@inner
def _add_rows(frame: int, job: int, dtype: Any, rows_of: Any, columns: Any, cells: Any) -> None:
    """Add the rows of a leaf, in a range of tiles, to a group's and a block's (cells × lanes) sums of single values."""
    (leaf, tile, last_tile, group, block), (_, rows, width) = rows_of, shape(frame, _CODES)
    order, bounds = flat(frame, _ORDER, np.uint32), flat(frame, _BOUNDS, np.int32)
    codes, lanes = flat(frame, _CODES, dtype)[group * rows * width :], shape(frame, _STATS)[2]
    run, request = np.zeros(_RUN + AHEAD, np.uint32), np.empty(adders.REQUEST + _RUN, np.int64)
    request[adders.STATS] = flat(frame, _STATS, np.int64)[block * rows * lanes :].ctypes.data
    request[adders.WIDTH], request[adders.RUN] = width, run.ctypes.data
    (is_sparse, common), at, end, count = _common(job, group, dtype), 0, 0, 0
    while True:
        while count < len(run) and (at < end or tile < last_tile):
            if at == end:
                span = 4 * (tile * shape(frame, _BOUNDS)[1] + leaf)
                at, end, tile = int(bounds[span]), int(bounds[span + 1]), tile + 1
            taken = min(end - at, len(run) - count)
            for k in range(u64(taken)):
                run[u64(count) + k] = order[u64(at) + k]
            at, count = at + taken, count + taken
        request[adders.ROWS] = ready = min(count, _RUN)
        is_scattered = rows > _NEAR and ready > 0 and run[ready - 1] - run[0] > 4 * ready
        if not is_sparse[0]:
            adders.add_run(job, request, codes, columns, cells, lanes, is_scattered)
        elif ready:
            sparse.add_run(job, request, codes, columns, cells, lanes, common)
        count -= ready
        if not count:
            return
        for k in range(count):
            run[k] = run[_RUN + k]


@inner
def _slot(frame: int, slot: int) -> Any:
    length = shape(frame, _SUMS)[1] * 2 * shape(frame, _SUMS)[3]
    return flat(frame, _SUMS, np.int32)[slot * length : (slot + 1) * length]


@inner
def _write(frame: int, by_code: Any, feature: int, block: int, slot: int) -> None:
    """Turn one feature's sums of single codes into its part of a slot, as the layout has it."""
    start, bins = flat(frame, _START, np.int32)[feature], u64(flat(frame, _SIZE, np.int32)[feature])
    (_, channels, _, total), lanes, out = shape(frame, _SUMS), shape(frame, _STATS)[2], _slot(frame, slot)
    is_numeric = start < flat(frame, _NUMERIC, np.int32)[0]
    for channel in range(block * lanes, min(channels, (block + 1) * lanes)):
        source, h = u64(channel - block * lanes), u64(2 * channel * total + start)
        g, running, missing = h + u64(total), 0, by_code[source]
        for t in range(u64(0) if is_numeric else bins + u64(1)):
            out[h + t], out[g + t] = by_code[source + t * u64(lanes)], by_code[source + t * u64(lanes)] >> 32
        whole = bins - bins % EIGHT if is_numeric and lanes == 1 else u64(0)
        for t in range(u64(0), whole, EIGHT):
            running = run_on(by_code, out, t + u64(1), h + t, g + t, running)
        for t in range(whole, bins if is_numeric else u64(0)):
            running += by_code[source + (t + u64(1)) * u64(lanes)]
            out[h + t], out[g + t] = running, running >> 32
        if is_numeric and flat(frame, _CELLS, np.int32)[feature] > bins:
            for line, more in (h, np.int32(missing)), (g, np.int32(missing >> 32)):
                for t in range(bins):
                    out[line + bins + t] = out[line + t] + more


@inner
def _subtract(frame: int, slots: Any, feature: int, last: int, block: int) -> None:
    """The third slot becomes the first less the second, in a range of features."""
    parent, built, sibling = _slot(frame, slots[0]), _slot(frame, slots[1]), _slot(frame, slots[2])
    start, length = flat(frame, _START, np.int32), flat(frame, _CELLS, np.int32)
    (_, channels, _, total), lanes = shape(frame, _SUMS), shape(frame, _STATS)[2]
    while feature < last:
        low, high = start[feature], start[feature]
        while feature < last and start[feature] == high:
            high, feature = high + length[feature], feature + 1
        for line in range(2 * block * lanes, 2 * min(channels, (block + 1) * lanes)):
            for t in range(u64(line * total + low), u64(line * total + high)):
                sibling[t] = parent[t] - built[t]
