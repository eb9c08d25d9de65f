"""`left_sums` on CPU.

A task sums one leaf's rows over one group of features. When that would leave threads idle, the tiles are cut into
parts as well, whose tasks add to the same sums in a relay. One 64-bit add updates h (the low word, never negative,
so it never borrows) and g (the high word).
"""

from typing import Any

import jax
import numpy as np

from jaxboost.kernels.cpu import relay, scatter
from jaxboost.kernels.cpu.bundles import bundle, take_digit
from jaxboost.kernels.cpu.compiler import inner
from jaxboost.kernels.cpu.ffi import (
    DataType,
    addressed,
    answered_query,
    call,
    failure,
    flat,
    free,
    holds,
    launch,
    malloc,
    shape,
    word,
    words,
)
from jaxboost.kernels.cpu.partition import Rows
from jaxboost.kernels.cpu.pool import read_ticket, run_tasks, threads_for
from jaxboost.kernels.cpu.scatter import AHEAD, HALF, STRIDE
from jaxboost.kernels.layout import GROUP, Binned
from jaxboost.kernels.ops import Siblings

u64 = np.uint64
_NEAR = 2**18  # rows whose codes stay in the last-level cache, and their pages in the TLB
_RUN = 2048  # rows whose codes stay in cache between the two halves of a group

# The buffers of the call.
_SUMS, _CODES, _ORDER, _BOUNDS, _STATS, _START, _SIZE, _CELLS, _NUMERIC, _BUNDLED = range(1, 11)
_COUNT, _LEAVES, _PARENT, _FIRST, _WANTED = range(11, 16)


def empty(threads: int, size: tuple[int, ...], after: jax.Array) -> jax.Array:
    """XLA fills even `jnp.empty` with zeros, which costs more than a deep tree's live nodes do."""
    return launch(_empty, threads, jax.ShapeDtypeStruct(size, np.int32), after)


def _empty(frame: int) -> int:
    answered_query(frame)
    return 0


def left_sums(threads: int, binned: Binned, rows: Rows, sums: jax.Array, siblings: Siblings) -> jax.Array:
    layout, result = binned.layout, jax.ShapeDtypeStruct(sums.shape, np.int32)
    cells = layout.start, layout.size, layout.cells, np.int32(layout.numeric_cells), np.bool_(binned.bundled)
    emitted = scatter.adders, np.dtype(binned.by_row.dtype), rows.stats.shape[2]
    return launch(
        _left_sums, threads, result, sums, binned.by_row, *rows, *cells, *siblings, aliases=(0,), emitted=emitted
    )


@inner
def _smaller_side(frame: int, pair: int) -> tuple[int, int]:
    """The sibling with fewer rows to sum, and their number."""
    bounds, leaves = flat(frame, _BOUNDS, np.int32), flat(frame, _LEAVES, np.int32)
    tiles, room = shape(frame, _BOUNDS)[0], shape(frame, _BOUNDS)[1]
    is_root, left, right = flat(frame, _PARENT, np.int32)[pair] < 0, 0, 0
    for tile in range(tiles):
        at = 4 * (tile * room + leaves[2 * pair])
        left += bounds[at + 1] - bounds[at]
        if not is_root:
            at = 4 * (tile * room + leaves[2 * pair + 1])
            right += bounds[at + 1] - bounds[at]
    return (0, left) if is_root or left <= right else (1, right)


@inner
def _add_run(frame: int, adders: int, request: Any, codes: int, columns: Any, cells: Any, run: Any) -> None:
    """Add the rows of `run` but the last `AHEAD`."""
    (listed, zero, is_small), rows, lanes = columns, len(run) - AHEAD, shape(frame, _STATS)[2]
    count, first = len(zero) - 1, 0
    # Two halves keep the cells in cache. Scattered rows of a large table wait for memory instead, which one pass hides.
    waits = shape(frame, _ORDER)[0] > _NEAR and rows > 0 and run[rows - 1] - run[0] > 4 * rows
    at_once = (is_small or waits) and not len(listed)
    step = count if count <= HALF else count // 4 * 4 if at_once else (count + 3) // 4 * 2
    while first < count:
        request[scatter.CELLS], request[scatter.ZERO] = cells.ctypes.data, zero[first:].ctypes.data
        if holds(frame, _CODES, DataType.U8.value):
            request[scatter.CELLS], request[scatter.CODES] = cells[zero[first] * lanes :].ctypes.data, codes + first
        else:
            request[scatter.CODES] = codes + 2 * first
        if len(listed):
            request[scatter.CODES], request[scatter.COLUMNS] = codes, listed[first:].ctypes.data
        request[scatter.COUNT], request[scatter.ROWS] = min(step, count - first), rows
        call(word(adders, int(len(listed) > 0)), request.ctypes.data)
        first += step


@inner
def _columns(frame: int, group: int, column: Any, span: Any) -> tuple[Any, Any, Any]:
    """The columns to sum, or none for all; the first cell of each, and then the end; and that of any column, or -1."""
    wanted, is_narrow = flat(frame, _WANTED, np.bool_)[group * GROUP :], holds(frame, _CODES, DataType.U8.value)
    tables = np.full((3, len(span) + 1), -1, np.int64)
    listed, zero, origin, count = tables[0], tables[1], tables[2], 0
    for feature in range(len(column)):
        if wanted[feature] and origin[column[feature]] < 0:
            origin[column[feature]], count = 0, count + 1
    takes_all, count, zero[0] = 3 * count > 2 * len(span), 0, 0  # going by a list is slower
    for at in range(len(span)):
        if takes_all or origin[at] == 0:
            listed[count], origin[at], zero[count + 1] = (
                at,
                zero[count],
                zero[count] + (STRIDE if is_narrow else span[at]),
            )
            count += 1
    return listed[: 0 if takes_all else count], zero[: count + 1], origin


@inner
def _code_sums(frame: int, adders: int, rows_of: Any, columns: Any, cells: Any) -> None:
    """Add the rows of a leaf, in a range of tiles, to a group's and a block's (cells × lanes) sums of single values."""
    (leaf, tile, last_tile, group, block), (_, rows, width) = rows_of, shape(frame, _CODES)
    order, bounds = flat(frame, _ORDER, np.uint32), flat(frame, _BOUNDS, np.int32)
    size = 1 if holds(frame, _CODES, DataType.U8.value) else 2
    codes = np.int64(flat(frame, _CODES, np.uint8).ctypes.data) + group * rows * width * size
    run, request, at, end, count = np.zeros(_RUN + AHEAD, np.uint32), np.empty(scatter.REQUEST, np.int64), 0, 0, 0
    request[scatter.STATS] = flat(frame, _STATS, np.int64)[block * rows * shape(frame, _STATS)[2] :].ctypes.data
    request[scatter.WIDTH], request[scatter.RUN] = width, run.ctypes.data
    while True:
        while count < len(run) and (at < end or tile < last_tile):
            if at == end:
                span = 4 * (tile * shape(frame, _BOUNDS)[1] + leaf)
                at, end, tile = int(bounds[span]), int(bounds[span + 1]), tile + 1
            taken = min(end - at, len(run) - count)
            for k in range(u64(taken)):
                run[u64(count) + k] = order[u64(at) + k]
            at, count = at + taken, count + taken
        ready = min(count, _RUN)
        _add_run(frame, adders, request, codes, columns, cells, run[: ready + AHEAD])
        count -= ready
        if not count:
            return
        for k in range(count):
            run[k] = run[_RUN + k]


@inner
def _write(frame: int, by_code: Any, feature: int, block: int, out: Any) -> None:
    """Turn one feature's sums of single codes into its part of a slot's (channels, 2, cells), as the layout has it."""
    start, bins = flat(frame, _START, np.int32)[feature], u64(flat(frame, _SIZE, np.int32)[feature])
    channels, total, lanes = shape(frame, _SUMS)[1], shape(frame, _SUMS)[3], shape(frame, _STATS)[2]
    for channel in range(block * lanes, min(channels, (block + 1) * lanes)):
        source, h = u64(channel - block * lanes), u64(2 * channel * total + start)
        g, running, missing = h + u64(total), 0, by_code[source]
        if start >= flat(frame, _NUMERIC, np.int32)[0]:
            for t in range(bins + u64(1)):
                out[h + t], out[g + t] = by_code[source + t * u64(lanes)], by_code[source + t * u64(lanes)] >> 32
            continue
        for t in range(bins):
            running += by_code[source + (t + u64(1)) * u64(lanes)]
            out[h + t], out[g + t] = running, running >> 32
        if flat(frame, _CELLS, np.int32)[feature] > bins:
            for t in range(bins):
                out[h + bins + t] = out[h + t] + np.int32(missing)
            for t in range(bins):
                out[g + bins + t] = out[g + t] + np.int32(missing >> 32)


@inner
def _slot(frame: int, slot: int) -> Any:
    length = shape(frame, _SUMS)[1] * 2 * shape(frame, _SUMS)[3]
    return flat(frame, _SUMS, np.int32)[slot * length : (slot + 1) * length]


@inner
def _subtract(frame: int, parent: Any, built: Any, sibling: Any, group: int, block: int) -> None:
    start, length = flat(frame, _START, np.int32), flat(frame, _CELLS, np.int32)
    channels, total, lanes = shape(frame, _SUMS)[1], shape(frame, _SUMS)[3], shape(frame, _STATS)[2]
    feature, last = group * GROUP, min(len(start), (group + 1) * GROUP)
    while feature < last:
        low, high = start[feature], start[feature]
        while feature < last and start[feature] == high:
            high, feature = high + length[feature], feature + 1
        for line in range(2 * block * lanes, 2 * min(channels, (block + 1) * lanes)):
            for t in range(u64(line * total + low), u64(line * total + high)):
                sibling[t] = parent[t] - built[t]


@addressed
def _sum_part(ticket: int) -> None:
    """Tasks that run together read the same rows or their neighbours."""
    frame, shared, task = read_ticket(ticket)
    pairs, groups, (blocks, _, lanes, _) = (
        flat(frame, _COUNT, np.int32)[0],
        shape(frame, _CODES)[0],
        shape(frame, _STATS),
    )
    adders, parts, tiles = word(shared, 0), word(shared, 1), shape(frame, _BOUNDS)[0]
    boxes, (part, box) = words(shared + 16, pairs * groups * blocks), divmod(task, pairs * groups * blocks)
    group, pair, block = box // (blocks * pairs), box // blocks % pairs, box % blocks
    size = flat(frame, _SIZE, np.int32)[group * GROUP : (group + 1) * GROUP]
    column, unit, span = bundle(size, flat(frame, _BUNDLED, np.bool_)[0])
    listed, zero, origin = _columns(frame, group, column, span)

    # With this slack no code can lead outside, whatever the layout claims.
    room = (zero[-1] + (STRIDE if holds(frame, _CODES, DataType.U8.value) else 2**16)) * lanes
    tally, is_new = relay.take(boxes, box, room)
    for at in range(len(span) if is_new else 0):
        if origin[at] >= 0:
            relay.sums_of(tally, room)[origin[at] * lanes : (origin[at] + span[at]) * lanes] = 0
    side = _smaller_side(frame, pair)[0]
    leaf = np.int64(flat(frame, _LEAVES, np.int32)[2 * pair + side])
    rows_of = leaf, tiles * part // parts, tiles * (part + 1) // parts, group, block
    _code_sums(frame, adders, rows_of, (listed, zero, span.sum() * lanes < HALF * STRIDE), relay.sums_of(tally, room))
    tally = relay.hand_on(boxes, box, tally, zero[-1] * lanes, parts)
    if not tally:
        return

    first, parent = flat(frame, _FIRST, np.int32)[0] + 2 * pair, flat(frame, _PARENT, np.int32)[pair]
    cells, built = relay.sums_of(tally, room), _slot(frame, first + side)
    for feature in range(len(size) - 1, -1, -1):
        if origin[column[feature]] >= 0:
            by_code = cells[origin[column[feature]] * lanes :]
            if unit[feature] > 1:
                take_digit(by_code, unit[feature], size[feature] + 1, lanes, cells[zero[-1] * lanes :])
                by_code = cells[zero[-1] * lanes :]
            _write(frame, by_code, group * GROUP + feature, block, built)
    free(tally)
    if parent >= 0:
        _subtract(frame, _slot(frame, parent), built, _slot(frame, first + 1 - side), group, block)


def _left_sums(frame: int, adders: int) -> int:
    if answered_query(frame) or not flat(frame, _COUNT, np.int32)[0]:
        return 0
    pairs, (groups, table, width) = flat(frame, _COUNT, np.int32)[0], shape(frame, _CODES)
    blocks, cells, rows, most = shape(frame, _STATS)[0], shape(frame, _SUMS)[1] * shape(frame, _SUMS)[3], 0, 1
    for pair in range(pairs):
        count = _smaller_side(frame, pair)[1]
        rows, most = rows + count, max(most, count)
    threads = threads_for(frame, rows * groups * width * blocks // 2 + pairs * cells)
    # Enough parts that the longest task is a small share of a thread's work, while each still has rows to speak of.
    parts = 1 if threads == 1 else -(-4 * threads * most // max(1, rows * groups * blocks))
    parts = max(parts, 2 * table // _NEAR if pairs > 1 and groups * blocks < 4 else 1)
    parts, boxes = max(1, min(parts, shape(frame, _BOUNDS)[0], rows // (1024 * pairs))), pairs * groups * blocks
    shared = malloc(8 * (2 + boxes))
    if not shared:
        return failure(frame)
    words(shared, 2 + boxes)[:] = 0
    words(shared, 2)[0], words(shared, 2)[1] = adders, parts
    error = run_tasks(frame, _sum_part(), boxes * parts, threads, shared)
    free(shared)
    return error
