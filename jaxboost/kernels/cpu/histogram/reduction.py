"""Sums that several tasks add to without a lock, and without a copy for each task.

A *partial* is the address of int64 sums, after a count of the tasks that have added to them. It waits in a mailbox
between tasks. One that finds the box empty starts another partial, and two are merged when they meet.
"""

from typing import Any

import numpy as np

from jaxboost.kernels.cpu.runtime.compiler import inner
from jaxboost.kernels.cpu.runtime.ffi import atomic_exchange, free, malloc, words


@inner
def sums_of(partial: int, size: int) -> Any:
    return words((partial + 8 + 63) & -64, size)


@inner
def take(boxes: Any, box: int, room: int) -> tuple[int, bool]:
    """A partial with room for so many sums, and whether it is new, so that they hold anything."""
    partial = atomic_exchange(boxes, box, 0)
    if partial:
        return partial, False
    partial = malloc(8 * room + 72)
    if not partial:
        raise MemoryError
    words(partial, 1)[0] = 0
    return partial, True


@inner
def hand_on(boxes: Any, box: int, partial: int, size: int, tasks: int) -> int:
    """Count a task as done. The last of all gets the whole partial, which it must free; the others get 0."""
    words(partial, 1)[0] += 1
    while partial and words(partial, 1)[0] < tasks:
        other = atomic_exchange(boxes, box, 0)
        if other:
            words(partial, 1)[0] += words(other, 1)[0]
            own, more = sums_of(partial, size), sums_of(other, size)
            for at in range(np.uint64(size)):
                own[at] += more[at]
            free(other)
        else:
            partial = atomic_exchange(boxes, box, partial)
    return partial
