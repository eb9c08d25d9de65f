"""Calling a kernel from Python, on NumPy's arrays."""

import array
import ctypes
import itertools
from collections.abc import Callable
from typing import Generic, TypeVar

import jax
import numpy as np

from jaxboost.kernels.cpu.runtime import ffi, machine_code
from jaxboost.kernels.cpu.runtime.buffers import describe
from jaxboost.kernels.cpu.runtime.language import Task, compiled

_Buffers = TypeVar("_Buffers", bound=tuple)
_STEP = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


class HostKernel(Generic[_Buffers]):
    """A decorator that makes a step callable with its buffers alone. Other Python threads run meanwhile.

    Attributes:
        signatures: The machine code for each list of the buffers' types and ranks that it has met.
    """

    def __init__(self, step: Callable[[_Buffers, Task], None]) -> None:
        self._step = compiled(step)
        self.signatures: dict[tuple, Callable[[int, int, int], int]] = {}

    def __call__(self, buffers: _Buffers) -> None:
        leaves, structure = jax.tree_util.tree_flatten(buffers)
        arrays = list(map(np.asarray, leaves))
        if not all(buffer.flags.c_contiguous for buffer in arrays):
            raise ValueError("A CPU kernel takes only arrays in C order.")
        signature = tuple([(buffer.dtype, buffer.ndim) for buffer in arrays])
        if signature not in self.signatures:
            if not all(buffer.dtype.isnative for buffer in arrays):
                raise ValueError("A CPU kernel takes only numbers in this machine's byte order.")
            record = describe(jax.tree.unflatten(structure, arrays), itertools.count(), ffi.NUMPY_ARRAY)
            self.signatures[signature] = _STEP(
                machine_code.load_functions({"task": self._step}, record).address("task")
            )
        table = array.array("Q", map(id, arrays))  # in CPython, an object's id is its address
        if self.signatures[signature](table.buffer_info()[0], 0, 0):
            raise (IndexError if machine_code.checks_bounds() else MemoryError)(ffi.FAILURE)
