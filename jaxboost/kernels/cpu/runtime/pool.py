"""Running a kernel's tasks on XLA's own thread pool.

A *step* is a Numba function of the call frame, the job, a task's number and a dtype. It returns true, which Numba
turns to false if it raises. A kernel has one step that runs for each task, and may have one before and one after.

The pool promises no parallelism, so the caller works too and waits for tasks, never for threads. A worker may
start after the call has returned; the job record lives until its last owner lets go.
"""

import numpy as np

from jaxboost.kernels.cpu.runtime.compiler import inner
from jaxboost.kernels.cpu.runtime.ffi import (
    Api,
    Frame,
    answered_query,
    api_call,
    atomic_add,
    call,
    calloc,
    failure,
    flat,
    free,
    word,
    words,
)

# The words of a job. The step before may set the last three: `SHARED` to memory for all tasks, which the pool frees.
_NEXT, _DONE, _FAILED, _OWNERS, _FRAME, _TABLE, THREADS, TASKS, NANOSECONDS, SHARED, JOB = range(11)
_WORKER, _BEFORE, _TASK, _AFTER, _EMITTED = range(5)  # the table of a kernel's functions
_WAKING = 12_000  # about the nanoseconds of work that it pays to wake a thread for


@inner
def emitted(job: int, index: int) -> int:
    """The address of one of the kernel's emitted functions."""
    return word(word(job, _TABLE), _EMITTED + index)


@inner
def threads_for(job: int) -> int:
    """The threads worth using for the job's work."""
    return max(1, min(word(job, THREADS), word(job, NANOSECONDS) // _WAKING))


@inner
def _step(job: int, step: int, task: int) -> None:
    function = word(word(job, _TABLE), step)
    if function and not call(function, (word(job, _FRAME), job, task, 0)):
        words(job, JOB)[_FAILED] = 1


@inner
def _release(job: int) -> None:
    if atomic_add(words(job, JOB), _OWNERS, -1) == 1:
        free(job)


def worker(job: int) -> int:
    """Take tasks until none is left."""
    record = words(job, JOB)
    task = atomic_add(record, _NEXT, 1)
    while task < record[TASKS]:
        _step(job, _TASK, task)
        atomic_add(record, _DONE, 1)
        task = atomic_add(record, _NEXT, 1)
    _release(job)
    return 0


def handler(frame: int, table: int) -> int:
    """What XLA calls. Buffer 0 holds the job's threads, tasks and nanoseconds. Returns an `XLA_FFI_Error`, or 0."""
    if answered_query(frame):
        return 0
    job = calloc(JOB, 8)
    if not job:
        return failure(frame)
    record, plan = words(job, JOB), flat(frame, 0, np.int32)
    record[THREADS], record[TASKS], record[NANOSECONDS] = plan[0], plan[1], plan[2]
    record[_FRAME], record[_TABLE] = frame, table
    _step(job, _BEFORE, 0)
    record[TASKS] *= not record[_FAILED]
    helpers = max(0, min(threads_for(job), record[TASKS]) - 1)
    record[_OWNERS] = helpers + 2
    for _ in range(helpers):
        schedule = Api.XLA_FFI_ThreadPool_Schedule.value
        error = api_call(frame, schedule, word(frame, Frame.ctx.value), word(table, _WORKER), job)
        if error:
            api_call(frame, Api.XLA_FFI_Error_Destroy.value, error, 0, 0)
            _release(job)
    call(word(table, _WORKER), (job,))
    while atomic_add(record, _DONE, 0) < record[TASKS]:
        pass
    _step(job, _AFTER, 0)
    failed = record[_FAILED]
    free(record[SHARED])
    _release(job)
    return failure(frame) if failed else 0
