"""Work on NumPy arrays: by Numba's kernels or, where Numba cannot be imported, by their plain JAX twins."""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxboost.kernels.xla import binning as xla


@functools.cache
def has_numba() -> bool:
    """Whether the CPU kernels can be compiled, with a warning if not."""
    try:
        importlib.import_module("jaxboost.kernels.cpu.compiler")
    except (ImportError, OSError) as error:  # llvmlite raises OSError if its library does not load
        warnings.warn(f"Numba does not load, so much slower plain JAX bins and predicts: {error}", stacklevel=2)
        return False
    return True


def in_ranges(run: Callable[[int, int], Any], size: int, grain: int) -> None:
    """`cpu.compiler.in_parallel`, or one call on this thread."""
    if not has_numba():
        return run(0, size)
    from jaxboost.kernels.cpu.compiler import in_parallel

    return in_parallel(run, size, grain)


def code_rows(
    read: Callable[[int, int], np.ndarray],
    rows: int,
    edges: np.ndarray,
    size: np.ndarray,
    dtype: type,
    *,
    bundled: bool,
) -> tuple[Any, ...]:
    """`cpu.binning.code_rows`, or its twin at the precision of `edges`, which does not bundle."""
    if not has_numba():
        with jax.enable_x64(True):
            return jax.device_get(xla.code_rows(read(0, rows), edges, dtype))
    from jaxboost.kernels.cpu import binning as cpu

    return cpu.code_rows(read, rows, edges, size, dtype, bundled=bundled)
