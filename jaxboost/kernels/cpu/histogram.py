"""`left_sums` on CPU.

A task sums one leaf's rows over one group of features. When that would leave threads idle, the tiles are cut into
parts as well, and a second wave of tasks adds the parts up. One 64-bit add updates h (the low word, never negative,
so it never borrows) and g (the high word).
"""

from typing import Any

import jax
import numpy as np

from jaxboost.kernels.cpu.compiler import inner
from jaxboost.kernels.cpu.ffi import DataType, addressed, answered_query, flat, holds, launch, shape
from jaxboost.kernels.cpu.partition import LANES, Rows
from jaxboost.kernels.cpu.pool import read_ticket, run_tasks, threads_for
from jaxboost.kernels.cpu.scatter import AHEAD, HALF, STRIDE, add_rows
from jaxboost.kernels.layout import GROUP, Binned
from jaxboost.kernels.ops import Siblings

u64 = np.uint64
_RUN = 2048  # rows whose codes stay in cache between the two halves of a group
_ONE, _MANY = (0,), (0,) * LANES  # a tuple's length is known when compiling

# The buffers of the call.
_SUMS, _CODES, _ORDER, _BOUNDS, _STATS, _START, _SIZE, _CELLS, _NUMERIC = range(1, 10)
_COUNT, _LEAVES, _PARENT, _FIRST, _WANTED, _RESULT, _PARTIAL = range(10, 17)


def empty(threads: int, size: tuple[int, ...], after: jax.Array) -> jax.Array:
    """XLA fills even `jnp.empty` with zeros, which costs more than a deep tree's live nodes do."""
    return launch(_empty, threads, jax.ShapeDtypeStruct(size, np.int32), after)


def _empty(frame: int) -> int:
    answered_query(frame)
    return 0


def left_sums(threads: int, binned: Binned, rows: Rows, sums: jax.Array, siblings: Siblings) -> jax.Array:
    layout, (tiles, groups) = binned.layout, (len(rows.bounds), len(binned.by_row))
    partials = 1 if groups >= 4 * threads else min(tiles * len(siblings.leaves), 32 * threads)
    results = [jax.ShapeDtypeStruct(s, np.int32) for s in (sums.shape, (partials, *sums.shape[1:]))]
    cells = layout.start, layout.size, layout.cells, np.int32(layout.numeric_cells)
    return launch(_left_sums, threads, results, sums, binned.by_row, *rows, *cells, *siblings, aliases=(0,))[0]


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
def _add_run(cells: Any, zero: Any, columns: Any, codes: Any, width: int, stats: Any, run: Any, lanes: int) -> None:
    """Add the rows of `run` but the last `AHEAD`, in the listed `columns` or, if there are none, in all."""
    features = len(zero) - 1
    step = features if features <= HALF else (features + 2) // 4 * 2  # equal halves leave the most room in cache
    for first in range(0, features, max(step, 1)):
        own_cells, own_zero = cells[zero[first] * lanes :], zero[first : min(first + step, features)] - zero[first]
        if lanes == 1 and len(columns):
            add_rows(own_cells, own_zero, codes, width, columns[first:], stats, run, _ONE)
        elif lanes == 1:
            add_rows(own_cells, own_zero, codes[first:], width, None, stats, run, _ONE)
        elif len(columns):
            add_rows(own_cells, own_zero, codes, width, columns[first:], stats, run, _MANY)
        else:
            add_rows(own_cells, own_zero, codes[first:], width, None, stats, run, _MANY)


@inner
def _columns(frame: int, group: int) -> tuple[Any, int]:
    """The columns of a group to sum, and how many. Going by a list is slower, so it must leave out enough."""
    wanted = flat(frame, _WANTED, np.bool_)[group * GROUP : (group + 1) * GROUP]
    columns, count = np.zeros(GROUP + 4, np.int64), 0
    for f in range(len(wanted)):
        columns[count], count = f, count + wanted[f]
    if 3 * count > 2 * len(wanted):
        for count in range(len(wanted) + 1):
            columns[count] = count % len(wanted)
    return columns, count


@inner
def _code_sums(frame: int, leaf: int, group: int, block: int, first_tile: int, last_tile: int) -> tuple[Any, Any]:
    """The (cells × lanes) sums of single codes over these tiles, and the cell of code 0 in each of `_columns`."""
    rows, width, lanes = shape(frame, _CODES)[1], shape(frame, _CODES)[2], shape(frame, _STATS)[2]
    size, is_narrow = flat(frame, _SIZE, np.int32)[group * GROUP :], holds(frame, _CODES, DataType.U8.value)
    columns, listed = _columns(frame, group)
    some = columns if listed < min(GROUP, len(size)) else columns[:0]
    zero = np.zeros(listed + listed % 2 + 1, np.int64)  # columns are added in pairs
    for k in range(len(zero) - 1):
        zero[k + 1] = zero[k] + (STRIDE if is_narrow else size[columns[k]] + 1 if k < listed else 1)
    # With this slack no code can lead outside, whatever the layout claims.
    cells = np.empty((zero[-1] + (0 if is_narrow else 2**16)) * lanes + 8, np.int64)
    cells = cells[-(np.int64(cells.ctypes.data) >> 3) & 7 :]
    for k in range(listed):
        cells[zero[k] * lanes : (zero[k] + size[columns[k]] + 1) * lanes] = 0

    order, bounds = flat(frame, _ORDER, np.uint32), flat(frame, _BOUNDS, np.int32)
    stats = flat(frame, _STATS, np.int64)[block * rows * lanes : (block + 1) * rows * lanes]
    narrow, wide = (
        flat(frame, _CODES, np.uint8)[group * rows * width :],
        flat(frame, _CODES, np.uint16)[group * rows * width :],
    )
    run, tile, at, end, count = np.zeros(_RUN + AHEAD, np.uint32), first_tile, 0, 0, 0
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
        if is_narrow:
            _add_run(cells, zero, some, narrow, width, stats, run[: ready + AHEAD], lanes)
        else:
            _add_run(cells, zero, some, wide, width, stats, run[: ready + AHEAD], lanes)
        count -= ready
        if not count:
            return cells, zero
        for k in range(count):
            run[k] = run[_RUN + k]


@inner
def _write(frame: int, cells: Any, zero: Any, group: int, block: int, out: Any) -> None:
    """Turn sums of single codes into one slot's (channels, 2, cells), as the layout defines them."""
    start, size, length = flat(frame, _START, np.int32), flat(frame, _SIZE, np.int32), flat(frame, _CELLS, np.int32)
    channels, total, lanes = shape(frame, _SUMS)[1], shape(frame, _SUMS)[3], shape(frame, _STATS)[2]
    columns, listed = _columns(frame, group)
    for channel in range(block * lanes, min(channels, (block + 1) * lanes)):
        for k in range(listed):
            feature = group * GROUP + columns[k]
            source, bins = u64(zero[k] * lanes + channel % lanes), u64(size[feature])
            h, missing = u64(2 * channel * total + start[feature]), cells[source]
            g, running = h + u64(total), 0
            if start[feature] >= flat(frame, _NUMERIC, np.int32)[0]:
                for t in range(bins + u64(1)):
                    out[h + t], out[g + t] = cells[source + t * u64(lanes)], cells[source + t * u64(lanes)] >> 32
                continue
            for t in range(bins):
                running += cells[source + (t + u64(1)) * u64(lanes)]
                out[h + t], out[g + t] = running, running >> 32
            if length[feature] > size[feature]:
                for t in range(bins):
                    out[h + bins + t] = out[h + t] + np.int32(missing)
                for t in range(bins):
                    out[g + bins + t] = out[g + t] + np.int32(missing >> 32)


@inner
def _slot(frame: int, buffer: int, slot: int) -> Any:
    length = shape(frame, _SUMS)[1] * 2 * shape(frame, _SUMS)[3]
    return flat(frame, buffer, np.int32)[slot * length : (slot + 1) * length]


@inner
def _finish(frame: int, pair: int, side: int, group: int, block: int, parts: int) -> None:
    """Add the other parts to the first, and take the sibling from the parent."""
    start, length = flat(frame, _START, np.int32), flat(frame, _CELLS, np.int32)
    channels, total, lanes = shape(frame, _SUMS)[1], shape(frame, _SUMS)[3], shape(frame, _STATS)[2]
    slot, parent_slot = flat(frame, _FIRST, np.int32)[0] + 2 * pair, flat(frame, _PARENT, np.int32)[pair]
    built, sibling = _slot(frame, _SUMS, slot + side), _slot(frame, _SUMS, slot + 1 - side)
    feature, last = group * GROUP, min(len(start), (group + 1) * GROUP)
    while feature < last:
        low, high = start[feature], start[feature]
        while feature < last and start[feature] == high:
            high, feature = high + length[feature], feature + 1
        for line in range(2 * block * lanes, 2 * min(channels, (block + 1) * lanes)):
            for part in range(1, parts):
                partial = _slot(frame, _PARTIAL, pair * (parts - 1) + part - 1)
                for t in range(u64(line * total + low), u64(line * total + high)):
                    built[t] += partial[t]
            if parent_slot >= 0:
                parent = _slot(frame, _SUMS, parent_slot)
                for t in range(u64(line * total + low), u64(line * total + high)):
                    sibling[t] = parent[t] - built[t]


@inner
def _unpack(frame: int, task: int) -> tuple[int, int, int, int]:
    """The pair, group, block of lanes and part. Tasks that run together read the same rows or their neighbours."""
    pairs, groups, blocks = flat(frame, _COUNT, np.int32)[0], shape(frame, _CODES)[0], shape(frame, _STATS)[0]
    return task // blocks % pairs, task // (blocks * pairs) % groups, task % blocks, task // (blocks * pairs * groups)


@addressed
def _sum_part(ticket: int) -> None:
    frame, parts, task = read_ticket(ticket)
    pair, group, block, part = _unpack(frame, task)
    side, tiles = _smaller_side(frame, pair)[0], shape(frame, _BOUNDS)[0]
    leaf = flat(frame, _LEAVES, np.int32)[2 * pair + side]
    cells, zero = _code_sums(frame, leaf, group, block, tiles * part // parts, tiles * (part + 1) // parts)
    slot = pair * (parts - 1) + part - 1 if part else flat(frame, _FIRST, np.int32)[0] + 2 * pair + side
    _write(frame, cells, zero, group, block, _slot(frame, _PARTIAL if part else _SUMS, slot))
    if parts == 1:
        _finish(frame, pair, side, group, block, parts)


@addressed
def _merge_parts(ticket: int) -> None:
    frame, parts, task = read_ticket(ticket)
    pair, group, block, _ = _unpack(frame, task)
    _finish(frame, pair, _smaller_side(frame, pair)[0], group, block, parts)


def _left_sums(frame: int) -> int:
    if answered_query(frame) or not flat(frame, _COUNT, np.int32)[0]:
        return 0
    pairs, (groups, _, width) = flat(frame, _COUNT, np.int32)[0], shape(frame, _CODES)
    blocks, cells, rows, most = shape(frame, _STATS)[0], shape(frame, _SUMS)[1] * shape(frame, _SUMS)[3], 0, 1
    for pair in range(pairs):
        count = _smaller_side(frame, pair)[1]
        rows, most = rows + count, max(most, count)
    threads = threads_for(frame, rows * groups * width * blocks // 2 + pairs * cells)
    # Enough parts that the longest task is a small share of a thread's work, while each still has rows to speak of.
    parts = 1 if threads == 1 else -(-4 * threads * most // max(1, rows * groups * blocks))
    parts = max(1, min(parts, shape(frame, _BOUNDS)[0], 1 + shape(frame, _PARTIAL)[0] // pairs, rows // (2048 * pairs)))
    error = run_tasks(frame, _sum_part(), pairs * groups * blocks * parts, threads, parts)
    if error or parts == 1:
        return error
    return run_tasks(
        frame, _merge_parts(), pairs * groups * blocks, threads_for(frame, pairs * cells * parts // 4), parts
    )
