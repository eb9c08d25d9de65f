"""The unsafe layer: raw pointers, and the structures of XLA's C API (`xla/ffi/api/c_api.h`) as 64-bit words.

A *handler* is a Numba function from the address of an `XLA_FFI_CallFrame` to an `XLA_FFI_Error`, or 0. It sees the
call's operands and then its results as numbered buffers. Buffer 0 is the thread count, which `launch` puts first.
A handler cannot report an exception, so it leaves allocating and all real work to tasks (`pool.py`).
"""

import functools
import hashlib
import threading
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import jax
import numba
import numpy as np
from llvmlite import ir
from numba import carray, types
from numba.core import cgutils

from jaxboost.kernels.cpu.compiler import c_function, inner, intrinsic
from jaxboost.kernels.cpu.emit import WORD, with_table

Frame = IntEnum("Frame", {"extension_start": 1, "api": 2, "ctx": 3, "args": 5, "rets": 10})
Buffers = IntEnum("Buffers", {"size": 2, "args": 4})
Buffer = IntEnum("Buffer", {"dtype": 2, "data": 3, "rank": 4, "dims": 5})
Extension = IntEnum("Extension", {"type": 1, "metadata": 3})
Metadata = IntEnum("Metadata", {"version": 3, "traits": 4})
Api = IntEnum("Api", {"XLA_FFI_Error_Create": 6, "XLA_FFI_Error_Destroy": 8, "XLA_FFI_ThreadPool_Schedule": 17})
DataType = IntEnum("DataType", {"U8": 6, "F32": 11})
METADATA_QUERY = 1
API_VERSION = 1 << 32  # major 0, minor 1
INTERNAL_ERROR = 13
_FAILURE = np.frombuffer(b"A jaxboost CPU kernel ran out of memory or out of bounds.\0", np.uint8)


@intrinsic
def pointer(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), emit


@intrinsic
def call(typing: Any, function: Any, argument: Any) -> Any:
    """Call a C function from one word to one word."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.call(builder.inttoptr(args[0], ir.FunctionType(WORD, [WORD]).as_pointer()), [args[1]])

    return types.int64(types.int64, types.int64), emit


def _atomic(operation: str) -> Any:
    """A function of an int64 array, an index and a value that changes the element, and returns what it held."""

    @intrinsic
    def atomic(typing: Any, array: Any, index: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            data = context.make_array(array)(context, builder, args[0]).data
            return builder.atomic_rmw(operation, builder.gep(data, [args[1]]), args[2], "seq_cst")

        return types.int64(array, types.int64, types.int64), emit

    return atomic


atomic_add, atomic_exchange = _atomic("add"), _atomic("xchg")
malloc: Any = types.ExternalFunction("malloc", types.int64(types.int64))
free: Any = types.ExternalFunction("free", types.void(types.int64))


def addressed(source: Callable[[int], None]) -> Any:
    """Turn a function of one word into one that gives its address, as a C function that returns whether it raised.

    The address is found when the code is linked. A literal one would go stale in Numba's cache.
    """
    options: Any = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    function = numba.njit(**options)(source)

    @intrinsic
    def address(typing: Any) -> Any:
        wanted = types.void(types.int64)
        compiled = function.get_compile_result(wanted)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            context.add_linking_libs([compiled.library])
            name = builder.module.get_unique_name("entry")
            entry = ir.Function(builder.module, ir.FunctionType(WORD, [WORD]), name)
            entry.linkage = "internal"
            body = ir.IRBuilder(entry.append_basic_block())
            status, _ = context.call_internal_no_propagate(body, compiled.fndesc, wanted, entry.args)
            body.ret(body.zext(status.is_error, WORD))
            return builder.ptrtoint(entry, WORD)

        return types.int64(), emit

    return address


@inner
def words(address: int, count: int) -> np.ndarray:
    return carray(pointer(address), count, np.int64)


@inner
def word(address: int, field: int) -> int:
    return words(address, field + 1)[field]


@inner
def _buffer(frame: int, index: int) -> int:
    operands = word(frame, Frame.args.value + Buffers.size.value)
    if index < operands:
        return word(word(frame, Frame.args.value + Buffers.args.value), index)
    return word(word(frame, Frame.rets.value + Buffers.args.value), index - operands)


@inner
def shape(frame: int, index: int) -> np.ndarray:
    return words(word(_buffer(frame, index), Buffer.dims.value), word(_buffer(frame, index), Buffer.rank.value))


@inner
def holds(frame: int, index: int, data_type: int) -> bool:
    return np.int32(word(_buffer(frame, index), Buffer.dtype.value)) == data_type


@inner
def flat(frame: int, index: int, dtype: Any) -> np.ndarray:
    """A buffer's elements in one dimension."""
    size = 1
    for length in shape(frame, index):
        size *= length
    return carray(pointer(word(_buffer(frame, index), Buffer.data.value)), size, dtype)


@inner
def api_call(frame: int, function: int, first: int, second: int, third: int) -> int:
    """Call XLA with an argument structure of up to three fields. Returns an `XLA_FFI_Error`, or 0."""
    request = np.empty(5, np.int64)
    request[0], request[1], request[2], request[3], request[4] = 40, 0, first, second, third
    error = call(word(word(frame, Frame.api.value), function), request.ctypes.data)
    return error + request[1]  # reading the request keeps it alive through the call


@inner
def answered_query(frame: int) -> bool:
    """At registration XLA calls a handler without buffers, to ask which version of the API it speaks."""
    extension = word(frame, Frame.extension_start.value)
    if not extension or np.int32(word(extension, Extension.type.value)) != METADATA_QUERY:
        return False
    metadata = words(word(extension, Extension.metadata.value), Metadata.traits.value + 1)
    metadata[Metadata.version.value], metadata[Metadata.traits.value] = API_VERSION, 0
    return True


@inner
def failure(frame: int) -> int:
    """An `XLA_FFI_Error` for a handler to return, which JAX raises."""
    return api_call(frame, Api.XLA_FFI_Error_Create.value, np.int64(_FAILURE.ctypes.data), INTERNAL_ERROR, 0)


_registered: dict[str, Any] = {}  # what keeps each target's code alive
_registering = threading.Lock()


@functools.cache
def _compiled(handler: Callable[..., int]) -> Any:
    return c_function(handler, types.int64(*[types.int64] * handler.__code__.co_argcount))


@functools.cache
def _target(handler: Callable[..., int], emitter: Any, *settings: Any) -> str:
    """The name that XLA knows a handler by. A program holds only that, never an address."""
    name, code = f"jaxboost_{handler.__name__.strip('_')}", _compiled(handler)
    if functions := emitter and emitter(*settings):
        name += "_" + hashlib.sha256(str(functions[0].module).encode()).hexdigest()[:16]
    if name not in _registered:
        _registered[name], entry = with_table(code.address, functions) if functions else (code, code.ctypes)
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(entry), platform="cpu")
    return name


def launch(
    handler: Callable[..., int], threads: int, results: Any, *operands: Any, aliases: Any = (), emitted: Any = (None,)
) -> Any:
    """Call a handler from JAX, compiling it on first use.

    `aliases` lists the operands whose memory the first results take over. `emitted` is a function that gives a list
    of `emit.Function`s, followed by its hashable arguments. The handler then also receives the address of their table.
    """
    with _registering:
        name = _target(handler, *emitted)
    shared = {operand + 1: result for result, operand in enumerate(aliases)}
    return jax.ffi.ffi_call(name, results, input_output_aliases=shared, vmap_method="sequential")(
        np.int32(threads), *operands
    )
