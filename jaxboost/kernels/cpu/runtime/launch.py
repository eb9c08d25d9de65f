"""Calling a kernel from JAX. It is compiled or loaded, and registered with XLA, on first use."""

import ctypes
import dataclasses
import functools
import hashlib
import itertools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from jaxboost.kernels.cpu.runtime import ffi, machine_code, pool
from jaxboost.kernels.cpu.runtime.buffers import RecordType, describe
from jaxboost.kernels.cpu.runtime.emit import function_name
from jaxboost.kernels.cpu.runtime.language import WORD, Task

_Buffers = TypeVar("_Buffers", bound=tuple)
Step = Callable[[Any, Task], None]


class Plan(NamedTuple):
    """The most threads to use, the count of tasks, and about how long they take together on one thread."""

    threads: int
    tasks: int
    nanoseconds: int


class Emitted(Protocol):
    """Inner loops that depend on the fit, written as LLVM instructions. The `repr` of one determines its code."""

    @property
    def may_be_stored(self) -> bool:
        """False if it was made from a function of the user's, which must stay off the disk."""

    def llvm(self) -> str:
        """A module of functions from `emit.Function`, which tasks find by `pool.emitted_function`."""


@dataclasses.dataclass(frozen=True)
class _Result:
    shape: tuple[int, ...]
    dtype: np.dtype
    operand: jax.Array | np.ndarray | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)


def result(shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """Stands for a buffer that the kernel writes. It starts with any contents."""
    return cast(jax.Array, _Result(shape, np.dtype(dtype)))


def updated(operand: jax.Array | np.ndarray) -> jax.Array:
    """Stands for a buffer that the kernel changes in place."""
    return cast(jax.Array, _Result(operand.shape, operand.dtype, operand))


class Kernel(NamedTuple):
    """The steps that `pool.py` runs."""

    task: Step | None = None
    before: Step | None = None
    after: Step | None = None
    emitted: Emitted | None = None

    def launch(self, plan: Plan, buffers: _Buffers) -> _Buffers:
        """Returns the buffers, with arrays in place of those that `result` and `updated` stood for."""
        leaves, structure = jax.tree.flatten(buffers)
        leaves = [leaf if isinstance(leaf, _Result) else _as_operand(leaf) for leaf in leaves]
        written = [index for index, leaf in enumerate(leaves) if isinstance(leaf, _Result)]
        read = [index for index, leaf in enumerate(leaves) if not isinstance(leaf, _Result)]
        positions = np.argsort(written + read).tolist()
        target = Target(self, describe(jax.tree.unflatten(structure, leaves), iter(positions), ffi.XLA_BUFFER))

        operands = [np.minimum(plan, np.iinfo(np.int32).max).astype(np.int32), *(leaves[index] for index in read)]
        aliases = {}
        for position, index in enumerate(written):
            if leaves[index].operand is not None:
                aliases[len(operands)] = position
                operands.append(leaves[index].operand)
        shapes = [jax.ShapeDtypeStruct(leaves[index].shape, leaves[index].dtype) for index in written]
        call = jax.ffi.ffi_call(target.register(), shapes, input_output_aliases=aliases, vmap_method="sequential")
        for index, array in zip(written, call(*operands), strict=True):
            leaves[index] = array
        return jax.tree.unflatten(structure, leaves)


def _as_operand(value: jax.typing.ArrayLike) -> jax.Array | np.ndarray:
    """With the type that XLA will give it, which for NumPy's and Python's numbers depends on JAX's precision."""
    if isinstance(value, jax.Array):
        return value
    return np.asarray(value, jnp.result_type(value))


class Target(NamedTuple):
    """A kernel for buffers of certain types. It can be pickled, and has the same name in every process."""

    kernel: Kernel
    buffers: RecordType

    def register(self) -> str:
        """Make it known to XLA, and return the name that programs call it by. They never hold an address."""
        with _registering:
            if self not in _registered:
                _registered[self] = _register(self)
            return _registered[self].name


class _Registration(NamedTuple):
    """A target's name, and the memory that XLA's pointer to it leads to."""

    name: str
    entry: machine_code.Library
    functions: np.ndarray


_registered: dict[Target, _Registration] = {}
_registering = threading.Lock()


def targets_in(program: str) -> list[Target]:
    """The targets that a program calls, given as StableHLO."""
    with _registering:
        return [target for target, registration in _registered.items() if registration.name in program]


def _register(target: Target) -> _Registration:
    kernel = target.kernel
    steps = {"before": kernel.before, "task": kernel.task, "after": kernel.after}
    present = {role: step for role, step in steps.items() if step is not None}
    runner = machine_code.load_functions({"handler": pool.handler, "worker": pool.worker})
    addresses = [runner.address("handler"), runner.address("worker")]
    for role in steps:
        addresses.append(machine_code.load_functions(present, target.buffers).address(role) if role in present else 0)
    if kernel.emitted is not None:
        loops = machine_code.load_emitted(
            repr(kernel.emitted), kernel.emitted.llvm, on_disk=kernel.emitted.may_be_stored
        )
        addresses += itertools.takewhile(bool, (loops.address(function_name(index)) for index in itertools.count()))

    # XLA passes a handler nothing but the call frame, so each target has a copy of the entry, with a list of its own.
    functions = np.array(addresses, np.uint64)
    entry = machine_code.Library(_entry_code())
    ctypes.c_uint64.from_address(entry.address("functions")).value = functions.ctypes.data

    title = kernel.task.__name__.strip("_") if kernel.task else "nothing"
    digest = hashlib.sha256(repr((target.buffers, kernel.emitted)).encode()).hexdigest()
    name = f"jaxboost_{title}_{digest[:16]}"
    handler = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(entry.address("entry"))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
    return _Registration(name, entry, functions)


@functools.cache
def _entry_code() -> bytes:
    return machine_code.from_cache("entry", lambda: machine_code.assemble(_entry_llvm()))


def _entry_llvm() -> str:
    """`entry(frame)` calls `pool.handler(frame, functions)`, where `functions` is a variable."""
    module = ir.Module()
    variable = ir.GlobalVariable(module, WORD, "functions")
    variable.initializer = WORD(0)
    entry = ir.Function(module, ir.FunctionType(WORD, [WORD]), "entry")
    builder = ir.IRBuilder(entry.append_basic_block())
    functions = builder.load(variable)
    handler = ffi.word(builder, functions, WORD(pool.HANDLER))
    builder.ret(ffi.call(builder, handler, [entry.args[0], functions]))
    return str(module)
