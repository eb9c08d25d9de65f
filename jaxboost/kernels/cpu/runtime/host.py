"""Calling a kernel from Python, on NumPy's arrays."""

import array
import ctypes
import itertools
import operator
from collections.abc import Callable
from typing import Generic, TypeVar

import jax
import numpy as np

from jaxboost.kernels.cpu.runtime import ffi, machine_code
from jaxboost.kernels.cpu.runtime.buffers import describe
from jaxboost.kernels.cpu.runtime.language import Task, checks_bounds, compiled

_Buffers = TypeVar("_Buffers", bound=tuple)
_STEP = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
_KIND_OF_ARRAY = operator.attrgetter("dtype", "ndim", "flags.c_contiguous")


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
        signature = tuple(map(_KIND_OF_ARRAY, arrays))
        step = self.signatures.get(signature)
        if step is None:
            step = self.signatures[signature] = self._load(jax.tree.unflatten(structure, arrays))
        table = array.array("Q", map(id, arrays))  # in CPython, an object's id is its address
        if step(table.buffer_info()[0], 0, 0):
            raise (IndexError if checks_bounds() else MemoryError)(ffi.FAILURE)

    def _load(self, buffers: _Buffers) -> Callable[[int, int, int], int]:
        if not all(buffer.flags.c_contiguous and buffer.dtype.isnative for buffer in jax.tree.leaves(buffers)):
            raise ValueError("A CPU kernel takes only arrays in C order, and in this machine's byte order.")
        record = describe(buffers, itertools.count(), ffi.NUMPY_ARRAY)
        return _STEP(machine_code.load_functions({"task": self._step}, record).address("task"))
