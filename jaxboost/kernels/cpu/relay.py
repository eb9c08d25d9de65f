"""Sums that several tasks add to without a lock, and without a copy for each task.

A *tally* is the address of int64 sums, after a count of the tasks that have added to them. It waits in a mailbox
between tasks. One that finds the box empty starts another tally, and two are merged when they meet.
"""

from typing import Any

import numpy as np

from jaxboost.kernels.cpu.compiler import inner
from jaxboost.kernels.cpu.ffi import atomic_exchange, free, malloc, words


@inner
def sums_of(tally: int, size: int) -> Any:
    return words((tally + 8 + 63) & -64, size)


@inner
def take(boxes: Any, box: int, room: int) -> tuple[int, bool]:
    """A tally with room for so many sums, and whether it is new, so that they hold anything."""
    tally = atomic_exchange(boxes, box, 0)
    if tally:
        return tally, False
    tally = malloc(8 * room + 72)
    if not tally:
        raise MemoryError
    words(tally, 1)[0] = 0
    return tally, True


@inner
def hand_on(boxes: Any, box: int, tally: int, size: int, tasks: int) -> int:
    """Count a task as done. The last of all gets the whole tally, which it must free; the others get 0."""
    words(tally, 1)[0] += 1
    while tally and words(tally, 1)[0] < tasks:
        other = atomic_exchange(boxes, box, 0)
        if other:
            words(tally, 1)[0] += words(other, 1)[0]
            own, more = sums_of(tally, size), sums_of(other, size)
            for at in range(np.uint64(size)):
                own[at] += more[at]
            free(other)
        else:
            tally = atomic_exchange(boxes, box, tally)
    return tally
