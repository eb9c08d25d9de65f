"""Compiling with Numba, and running a compiled function on every core."""

import contextlib
import hashlib
import itertools
import pathlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
from numba import extending

CORES: int = numba.config.NUMBA_DEFAULT_NUM_THREADS  # type: ignore[attr-defined]
intrinsic: Any = extending.intrinsic  # its own type counts the typing context as an argument of the call


def kernel(function: Callable) -> Any:
    """Compile `function` on first use, and keep its machine code on disk where a folder is writable."""
    return _cached(numba.njit, function, nogil=True)


def c_function(function: Callable, signature: Any) -> Any:
    """As `kernel`, but compiled now, to be called from C."""
    return _cached(numba.cfunc, function, signature)


def _cached(compiler: Callable, function: Callable, *args: Any, **options: Any) -> Any:
    # Numba's cache notices neither a change to a callee in another file nor bounds checks being turned on.
    function.__qualname__ = f"{function.__name__}_{_BUILD}"
    with contextlib.suppress(RuntimeError):  # no folder is writable
        return compiler(*args, cache=True, error_model="numpy", **options)(function)
    return compiler(*args, error_model="numpy", **options)(function)


def inner(function: Callable) -> Any:
    """A function that only kernels call. It is compiled into them."""
    return extending.register_jitable(error_model="numpy", no_cfunc_wrapper=True)(function)


def borrowing(function: Callable) -> Any:
    """As `inner`, for a function that neither makes nor returns arrays, and so need not count references to them."""
    return extending.register_jitable(error_model="numpy", no_cfunc_wrapper=True, _nrt=False)(function)


def reordered(function: Callable) -> Any:
    """As `inner`, for a function whose float sums may be reordered so that they vectorise."""
    return extending.register_jitable(error_model="numpy", no_cfunc_wrapper=True, fastmath={"reassoc", "nsz"})(function)


def thread_count(n_jobs: int | None) -> int:
    """The threads that `n_jobs` stands for, with negative values counted as in scikit-learn."""
    return CORES if n_jobs is None else max(1, min(CORES, n_jobs if n_jobs > 0 else CORES + 1 + n_jobs))


def in_parallel(run: Callable[[int, int], Any], size: int, grain: int, n_jobs: int | None = None) -> None:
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


_SOURCES = b"".join(path.read_bytes() for path in sorted(pathlib.Path(__file__).parents[1].rglob("*.py")))
_BUILD = hashlib.sha256(_SOURCES + repr(numba.config.BOUNDSCHECK).encode()).hexdigest()[:8]  # type: ignore[attr-defined]
