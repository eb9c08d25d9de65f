"""Reductions over each feature's range of cells, which XLA would run as scalar scatters and sorts."""

from typing import Any

import jax
import numpy as np

from jaxboost.kernels.cpu.compiler import inner
from jaxboost.kernels.cpu.ffi import addressed, answered_query, flat, launch, shape
from jaxboost.kernels.cpu.pool import read_ticket, run_tasks, threads_for

u64 = np.uint64
_LOW = u64(0xFFFFFFFF)


def best_cells(threads: int, gain: jax.Array, start: jax.Array, cells: jax.Array) -> tuple[jax.Array, jax.Array]:
    results = [jax.ShapeDtypeStruct((len(gain), len(start)), dtype) for dtype in (np.float32, np.int32)]
    return launch(_best_cells, threads, results, gain, start, cells)


@addressed
def _best_of_node(ticket: int) -> None:
    """Floats that are not negative order as their bits do, and an integer maximum vectorises."""
    frame, _, node = read_ticket(ticket)
    gain, start, cells = flat(frame, 1, np.int32), flat(frame, 2, np.int32), flat(frame, 3, np.int32)
    best_gain, best_cell, origin = flat(frame, 4, np.int32), flat(frame, 5, np.int32), node * shape(frame, 1)[1]
    for feature in range(len(start)):
        own = gain[origin + start[feature] : origin + start[feature] + cells[feature]]
        best, first = np.int32(0), np.int32(len(own) - 1)
        for t in range(u64(len(own))):
            best = max(best, own[t])
        for t in range(u64(len(own))):
            first = min(first, np.int32(t) if own[t] == best else np.int32(2**31 - 1))
        last = first
        while best and last + 1 < len(own) and own[last + 1] == best:
            last += 1
        best_gain[node * len(start) + feature] = best
        best_cell[node * len(start) + feature] = start[feature] + (first + last) // 2


def _best_cells(frame: int) -> int:
    if answered_query(frame):
        return 0
    nodes, cells = shape(frame, 1)
    return run_tasks(frame, _best_of_node(), nodes, threads_for(frame, nodes * cells // 4), 0)


def ordered_sums(threads: int, sums: jax.Array, key: jax.Array, start: jax.Array, cells: jax.Array) -> tuple[Any, Any]:
    results = [jax.ShapeDtypeStruct(s, np.int32) for s in (sums.shape, (len(key), len(start)))]
    return launch(_ordered_sums, threads, results, sums, key, start, cells, aliases=(0,))


@inner
def _sort(entries: Any, spare: Any) -> Any:
    """Sort uint64 entries by their high words, stably, into either array."""
    if len(entries) < 48:
        for k in range(1, len(entries)):
            entry, at = entries[k], k
            while at and entries[at - 1] > entry:
                entries[at], at = entries[at - 1], at - 1
            entries[at] = entry
        return entries
    for shift in range(u64(32), u64(64), u64(8)):
        place = np.zeros(257, np.uint32)
        for entry in entries:
            place[(entry >> shift & u64(255)) + u64(1)] += 1
        for digit in range(256):
            place[digit + 1] += place[digit]
        for entry in entries:
            spare[place[entry >> shift & u64(255)]] = entry
            place[entry >> shift & u64(255)] += 1
        entries, spare = spare, entries
    return entries


@inner
def _sorted_cells(key: Any, room: Any) -> Any:
    """Entries of a key's order in the high word and its cell in the low one, from the bits of float32 keys.

    Keys of 0, which are most keys deep in a tree, are not sorted: one entry, past the last cell, stands for all.
    """
    count, sign = u64(1), u64(1 << 31)
    room[0] = sign << u64(32) | u64(len(key))
    for t in range(u64(len(key))):
        bits = u64(key[t])
        room[count] = (bits ^ (_LOW if bits & sign else sign)) << u64(32) | t
        count += u64(bits & ~sign != 0)
    return _sort(room[:count], room[count : count + count])


@inner
def _cumulate(sums: Any, key: Any, entries: Any, ordered: Any) -> None:
    length, at_zero, running = u64(len(key)), np.int32(0), np.int32(0)
    for t in range(length):
        at_zero = np.int32(at_zero + (np.int32(0) if np.uint32(key[t] << 1) else sums[t]))
    for k in range(u64(len(entries))):
        cell = entries[k] & _LOW
        running = np.int32(running + (at_zero if cell == length else sums[cell]))
        ordered[k], at_zero = running, running if cell == length else at_zero
    for t in range(length):
        sums[t] = at_zero
    for k in range(len(entries) - 1, -1, -1):  # backwards, so that equal keys take the sum at the last of them
        if k + 1 == len(entries) or entries[k] >> u64(32) != entries[k + 1] >> u64(32):
            running = ordered[k]
        if entries[k] & _LOW != length:
            sums[entries[k] & _LOW] = running


@addressed
def _order_node(ticket: int) -> None:
    frame, _, node = read_ticket(ticket)
    sums, keys, placed = flat(frame, 1, np.int32), flat(frame, 2, np.uint32), flat(frame, 6, np.int32)
    start, cells, (_, channels, _, total) = flat(frame, 3, np.int32), flat(frame, 4, np.int32), shape(frame, 1)
    room, ordered = np.empty(2 * total + 2, np.uint64), np.empty(total + 1, np.int32)
    for feature in range(len(start)):
        key = keys[node * total + start[feature] : node * total + start[feature] + cells[feature]]
        entries = _sorted_cells(key, room)
        placed[node * len(start) + feature] = len(entries) - 1
        for line in range(2 * channels * node, 2 * channels * (node + 1)):
            _cumulate(sums[line * total + start[feature] :], key, entries, ordered)


def _ordered_sums(frame: int) -> int:
    if answered_query(frame):
        return 0
    nodes, cells = shape(frame, 2)
    return run_tasks(frame, _order_node(), nodes, threads_for(frame, 8 * nodes * cells), 0)
