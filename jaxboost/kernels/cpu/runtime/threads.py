"""Running a function of the host on every core."""

import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count(n_jobs: int | None) -> int:
    """The threads that `n_jobs` stands for, with negative values counted as in scikit-learn."""
    return CORES if n_jobs is None else max(1, min(CORES, n_jobs if n_jobs > 0 else CORES + 1 + n_jobs))


def in_parallel(run: Callable[[int, int], object], size: int, grain: int, n_jobs: int | None = None) -> None:
    """Call `run(start, stop)` on ranges that cover `size`, on threads. Ranges start at multiples of `grain`."""
    grains = -(-size // grain)
    threads = min(thread_count(n_jobs), grains)
    if threads <= 1:
        run(0, size)
        return
    pieces = min(grains, 4 * threads)  # a thread that starts late takes fewer
    bounds = [min(size, grains * piece // pieces * grain) for piece in range(pieces + 1)]
    ranges = iter(list(itertools.pairwise(bounds)))

    def work() -> None:
        try:
            for start, stop in ranges:
                run(start, stop)
        finally:
            list(ranges)  # after an error or Ctrl-C, the other threads find nothing left

    with ThreadPoolExecutor(threads - 1) as pool:
        helpers = [pool.submit(work) for _ in range(threads - 1)]
        work()
    for helper in helpers:
        helper.result()
