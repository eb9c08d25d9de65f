"""Running a kernel's tasks on XLA's own thread pool.

The pool promises no parallelism, so the caller works too and waits for tasks, never for threads. A worker may
start after the call has returned; the job record lives until its last owner lets go.
"""

import numpy as np

from jaxboost.kernels.cpu.compiler import inner
from jaxboost.kernels.cpu.ffi import (
    Api,
    Frame,
    addressed,
    api_call,
    atomic_add,
    call,
    failure,
    flat,
    free,
    malloc,
    word,
    words,
)

_NEXT, _DONE, _FAILED, _OWNERS, _TASKS, _FUNCTION, _FRAME, _SHARED = range(8)
_WAKING = 12_000  # about the nanoseconds of work that it pays to wake a thread for


@inner
def _work(job: int) -> None:
    record = words(job, 8)
    ticket = np.empty(3, np.int64)
    while True:
        task = atomic_add(record, _NEXT, 1)
        if task >= record[_TASKS]:
            return
        ticket[0], ticket[1], ticket[2] = record[_FRAME], record[_SHARED], task
        if call(record[_FUNCTION], ticket.ctypes.data):
            record[_FAILED] = 1
        atomic_add(record, _DONE, 1)


@inner
def _release(job: int) -> None:
    if atomic_add(words(job, 8), _OWNERS, -1) == 1:
        free(job)


@addressed
def _worker(job: int) -> None:
    _work(job)
    _release(job)


@inner
def read_ticket(ticket: int) -> tuple[int, int, int]:
    """What a task function receives: the call frame, a number that all tasks share, and the task's number."""
    return word(ticket, 0), word(ticket, 1), word(ticket, 2)


@inner
def threads_for(frame: int, nanoseconds: int) -> int:
    """The threads worth using for so much work."""
    return max(1, min(int(flat(frame, 0, np.int32)[0]), nanoseconds // _WAKING))


@inner
def run_tasks(frame: int, function: int, tasks: int, threads: int, shared: int) -> int:
    """Call the function at this address with a ticket for each task. Returns an `XLA_FFI_Error`, or 0."""
    helpers = max(0, min(threads, tasks) - 1)
    job = malloc(64)
    if not job:
        return failure(frame)
    record = words(job, 8)
    record[_NEXT], record[_DONE], record[_FAILED], record[_OWNERS] = 0, 0, 0, helpers + 1
    record[_TASKS], record[_FUNCTION], record[_FRAME], record[_SHARED] = tasks, function, frame, shared
    for _ in range(helpers):
        schedule = Api.XLA_FFI_ThreadPool_Schedule.value
        error = api_call(frame, schedule, word(frame, Frame.ctx.value), _worker(), job)
        if error:
            api_call(frame, Api.XLA_FFI_Error_Destroy.value, error, 0, 0)
            _release(job)
    _work(job)
    while atomic_add(record, _DONE, 0) < tasks:
        pass
    failed = record[_FAILED]
    _release(job)
    return failure(frame) if failed else 0
