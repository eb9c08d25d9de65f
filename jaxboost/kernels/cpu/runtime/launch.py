"""Calling a kernel from JAX. It is compiled and registered on first use."""

import functools
import hashlib
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numba
import numpy as np
from llvmlite import ir
from numba import types

from jaxboost.kernels.cpu.runtime import pool
from jaxboost.kernels.cpu.runtime.compiler import c_function
from jaxboost.kernels.cpu.runtime.emit import with_table

_registered: dict[str, Any] = {}  # what keeps each target's code alive
_kernels: dict[str, "Kernel"] = {}  # by the name of their target
_registering = threading.Lock()


class Kernel(NamedTuple):
    """The steps that `pool.py` runs.

    Attributes:
        dtype: What the steps are compiled for, and receive.
        emitted: A function that adds `emit.Function`s to an LLVM module and lists them, and its further arguments.
    """

    task: Callable | None
    dtype: Any = None
    before: Callable | None = None
    after: Callable | None = None
    emitted: tuple = ()

    def register(self) -> str:
        """Compile or load the kernel, and return the name that XLA knows it by."""
        with _registering:
            return _target(self)

    def launch(self, plan: tuple[int, int, int], results: Any, *operands: Any, aliases: Any = ()) -> Any:
        """`plan` is the threads, the tasks and about the nanoseconds of all work.

        `aliases` lists the operands whose memory the first results take over.
        """
        name = self.register()
        shared = {operand + 1: result for result, operand in enumerate(aliases)}
        call = jax.ffi.ffi_call(name, results, input_output_aliases=shared, vmap_method="sequential")
        return call(np.minimum(plan, 2**31 - 1).astype(np.int32), *operands)


def kernels_in(program: str) -> list[Kernel]:
    """The kernels that a program calls, given as StableHLO."""
    with _registering:
        return [kernel for name, kernel in _kernels.items() if name in program]


@functools.cache
def _address(function: Callable | None, *arguments: Any) -> int:
    if function is None:
        return 0
    code = c_function(function, types.int64(*arguments))
    _registered[code.native_name] = code
    return code.address


@functools.cache
def _target(kernel: Kernel) -> str:
    """The name that XLA knows a kernel by. A program holds only that, never an address."""
    module, word = ir.Module(), types.int64
    functions = kernel.emitted[0](module, *kernel.emitted[1:]) if kernel.emitted else []
    version = hashlib.sha256(f"{kernel.dtype}{module}".encode()).hexdigest()[:16]
    name = f"jaxboost{kernel.task.__name__ if kernel.task else ''}_{version}"
    if name not in _registered:
        dtype = types.none if kernel.dtype is None else types.NumberClass(numba.from_dtype(kernel.dtype))
        steps = (_address(step, word, word, word, dtype) for step in (kernel.before, kernel.task, kernel.after))
        table = [_address(pool.worker, word), *steps, *functions]
        _registered[name], entry = with_table(module, _address(pool.handler, word, word), table)
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(entry), platform="cpu")
        _kernels[name] = kernel
    return name
