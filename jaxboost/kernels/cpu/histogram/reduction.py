"""The reduction of partial sums that several tasks make, without a lock and without a copy for each task.

A *partial* is the address of a count of the tasks that have added to it, and then of int64 sums. Between tasks it waits
in a word that they share. A task that finds none waiting starts another, and two are merged when they meet.
"""

import numpy as np

from jaxboost.kernels.cpu.runtime.ffi import WORD_BYTES, atomic_exchange, free, malloc
from jaxboost.kernels.cpu.runtime.language import CACHE_LINE, Array, array_at, compiled, flat


@compiled
def sums_of(partial: int, entries: int, lanes: int) -> Array:
    return array_at((partial + CACHE_LINE) & -CACHE_LINE, (entries, lanes), np.int64)


@compiled
def tasks_in(partial: int) -> Array:
    """(1,) how many tasks have added to it. With none, its sums may hold anything."""
    return array_at(partial, 1, np.int64)


@compiled
def take(waiting: Array, index: int, entries: int, lanes: int) -> int:
    """The partial that waits at this index, or a new one with room for (entries, lanes) sums."""
    partial = atomic_exchange(waiting, index, 0)
    if partial == 0:
        partial = malloc(CACHE_LINE + entries * lanes * WORD_BYTES)
        if partial == 0:
            raise MemoryError
        tasks_in(partial)[0] = 0
    return partial


@compiled
def hand_in(waiting: Array, index: int, partial: int, entries: int, lanes: int, tasks: int) -> int:
    """Count one of so many tasks as done. The last gets the sums of all, as a partial to free; the others get 0."""
    tasks_in(partial)[0] += 1
    while partial != 0 and tasks_in(partial)[0] < tasks:
        other = atomic_exchange(waiting, index, 0)
        if other == 0:
            partial = atomic_exchange(waiting, index, partial)  # not 0 if another arrived in between
            continue
        tasks_in(partial)[0] += tasks_in(other)[0]
        sums = flat(sums_of(partial, entries, lanes), np.int64)
        other_sums = flat(sums_of(other, entries, lanes), np.int64)
        for at in range(len(sums)):
            sums[at] += other_sums[at]
        free(other)
    return partial
