"""Compiling with Numba."""

import contextlib
import hashlib
import pathlib
from collections.abc import Callable
from typing import Any

import numba
from numba import extending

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


_SOURCES = b"".join(path.read_bytes() for path in sorted(pathlib.Path(__file__).parents[2].rglob("*.py")))
_BUILD = hashlib.sha256(_SOURCES + repr(numba.config.BOUNDSCHECK).encode()).hexdigest()[:8]  # type: ignore[attr-defined]
