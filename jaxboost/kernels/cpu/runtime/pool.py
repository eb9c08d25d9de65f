"""Running a kernel's tasks on XLA's own thread pool.

A kernel has one step that runs for each task, and may have one before them and one after. A *job* is one call of a
kernel. Its state is an array of words, followed by the table of the call's buffers: the results, then the operands.

The pool promises no parallelism, so the caller works too and waits for tasks, never for threads. A worker may start
after the call has returned, so the job lives until its last owner lets go.
"""

import numpy as np

from jaxboost.kernels.cpu.runtime import ffi
from jaxboost.kernels.cpu.runtime.ffi import WORD_BYTES, Api, Buffer, Frame, atomic_add, word
from jaxboost.kernels.cpu.runtime.language import Array, Task, array_at, compiled

# The words of a job. The first three are those of `launch.Plan`. The step before the tasks may change them, and set
# `SHARED` to the address of memory for all tasks, which the pool frees.
THREADS, TASKS, NANOSECONDS, SHARED, _NEXT_TASK, _DONE_TASKS, _HAS_FAILED, _OWNERS, _FUNCTIONS, _JOB_WORDS = range(10)
# The words of a kernel's list of functions. A step that it lacks is 0, and its emitted functions come last.
HANDLER, WORKER, BEFORE, TASK, AFTER, FIRST_EMITTED = range(6)
_WAKING_NANOSECONDS = 12_000  # about the least work that it pays to wake a thread for
_POLLS_BEFORE_YIELDING = 2048  # some ten microseconds


@compiled
def state_of(job: int) -> Array:
    return array_at(job, _JOB_WORDS, np.int64)


@compiled
def emitted_function(task: Task, index: int) -> int:
    """The address of one of the kernel's emitted functions."""
    return word(word(task.job, _FUNCTIONS), FIRST_EMITTED + index)


@compiled
def useful_threads(job: int) -> int:
    """The threads worth using for the job's work."""
    return max(1, min(word(job, THREADS), word(job, NANOSECONDS) // _WAKING_NANOSECONDS))


@compiled
def handler(frame: int, functions: int) -> int:
    """What XLA calls. Returns an `XLA_FFI_Error`, or 0."""
    if ffi.answered_query(frame):
        return 0
    job = _new_job(frame, functions)
    if job == 0:
        return ffi.failure(frame)
    state = state_of(job)
    _run_step(job, BEFORE, 0)
    if state[_HAS_FAILED]:
        state[TASKS] = 0
    helpers = max(0, min(useful_threads(job), state[TASKS]) - 1)
    state[_OWNERS] = helpers + 2  # this thread owns it twice: as a worker, and until the call's end
    for _ in range(helpers):
        _wake_helper(frame, job, word(functions, WORKER))
    worker(job)
    _wait_for_tasks(state)
    _run_step(job, AFTER, 0)
    has_failed = state[_HAS_FAILED]
    ffi.free(state[SHARED])
    _release(job)
    return ffi.failure(frame) if has_failed else 0


@compiled
def worker(job: int) -> int:
    """Take tasks until none is left."""
    state = state_of(job)
    while True:
        number = atomic_add(state, _NEXT_TASK, 1)
        if number >= state[TASKS]:
            _release(job)
            return 0
        _run_step(job, TASK, number)
        atomic_add(state, _DONE_TASKS, 1)


@compiled
def _wait_for_tasks(state: Array) -> None:
    """The last tasks usually end within microseconds. If not, their thread may be waiting for this very core."""
    polls = 0
    while atomic_add(state, _DONE_TASKS, 0) < state[TASKS]:
        polls += 1
        if polls > _POLLS_BEFORE_YIELDING:
            ffi.yield_core()


@compiled
def _new_job(frame: int, functions: int) -> int:
    """0 if there is no memory. The call's first operand is its plan."""
    results = ffi.buffers_of(frame, Frame.rets.value)
    operands = ffi.buffers_of(frame, Frame.args.value)
    buffers = len(results) + len(operands) - 1
    job = ffi.calloc(_JOB_WORDS + buffers, WORD_BYTES)
    if job == 0:
        return 0
    table = array_at(job + _JOB_WORDS * WORD_BYTES, buffers, np.int64)
    for position in range(buffers):
        table[position] = results[position] if position < len(results) else operands[1 + position - len(results)]
    state = state_of(job)
    plan = array_at(word(operands[0], Buffer.data.value), NANOSECONDS + 1, np.int32)
    for field in range(len(plan)):
        state[field] = plan[field]
    state[_FUNCTIONS] = functions
    return job


@compiled
def _wake_helper(frame: int, job: int, function: int) -> None:
    """If XLA has no pool to offer, the caller does all the work."""
    error = ffi.call_xla(frame, Api.XLA_FFI_ThreadPool_Schedule.value, word(frame, Frame.ctx.value), function, job)
    if error:
        ffi.call_xla(frame, Api.XLA_FFI_Error_Destroy.value, error, 0, 0)
        _release(job)


@compiled
def _run_step(job: int, step: int, number: int) -> None:
    function = word(word(job, _FUNCTIONS), step)
    if function and ffi.call(function, (job + _JOB_WORDS * WORD_BYTES, job, number)):
        state_of(job)[_HAS_FAILED] = 1


@compiled
def _release(job: int) -> None:
    if atomic_add(state_of(job), _OWNERS, -1) == 1:
        ffi.free(job)
