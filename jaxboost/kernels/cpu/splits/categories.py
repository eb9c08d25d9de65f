"""Summing a categorical feature's cells in the order of their keys."""

from typing import Any

import numpy as np

from jaxboost.kernels.cpu.runtime.compiler import inner

u64 = np.uint64
CELL = u64(0xFFFFFFFF)  # the part of an entry that is its cell


@inner
def sorted_cells(key: Any, room: Any) -> Any:
    """Entries of a key's order in the high word and its cell in the low one, from the bits of float32 keys.

    Keys of 0, which are most keys deep in a tree, are not sorted: one entry, past the last cell, stands for all.
    """
    count, sign = u64(1), u64(1 << 31)
    room[0] = len(key)
    for t in range(u64(len(key))):
        room[count] = t
        count += u64(np.uint32(key[t] << 1) != 0)
    room[0] |= sign << u64(32)
    for k in range(u64(1), count):
        bits = u64(np.uint32(key[room[k]]))
        room[k] |= (bits ^ (CELL if bits & sign else sign)) << u64(32)
    return _sort(room[:count], room[count : count + count])


@inner
def _sort(entries: Any, spare: Any) -> Any:
    """Sort uint64 entries by their high words, into either array."""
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
def cumulate(sums: Any, key: Any, entries: Any, ordered: Any) -> None:
    """For each entry, the sum of the cells whose key is at most its own."""
    length, at_zero, running = u64(len(key)), np.int32(0), np.int32(0)
    for t in range(length):
        at_zero = np.int32(at_zero + (np.int32(0) if np.uint32(key[t] << 1) else sums[t]))
    for k in range(u64(len(entries))):
        cell = entries[k] & CELL
        running = np.int32(running + (at_zero if cell == length else sums[cell]))
        ordered[k] = running
    for k in range(len(entries) - 1, 0, -1):
        if entries[k - 1] >> u64(32) == entries[k] >> u64(32):
            ordered[k - 1] = ordered[k]
