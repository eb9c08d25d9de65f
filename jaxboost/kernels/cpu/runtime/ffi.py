"""The unsafe layer: raw pointers, and the structures of XLA's C API (`xla/ffi/api/c_api.h`) as 64-bit words.

A kernel sees an `XLA_FFI_CallFrame`'s operands and then its results as numbered buffers. `launch.py` puts the job's
plan first, so a kernel's own operands count from 1.
"""

from enum import IntEnum
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, types
from numba.core import cgutils

from jaxboost.kernels.cpu.runtime.compiler import inner, intrinsic
from jaxboost.kernels.cpu.runtime.emit import WORD

Frame = IntEnum("Frame", {"extension_start": 1, "api": 2, "ctx": 3, "args": 5, "rets": 10})
Buffers = IntEnum("Buffers", {"size": 2, "args": 4})
Buffer = IntEnum("Buffer", {"data": 3, "rank": 4, "dims": 5})
Extension = IntEnum("Extension", {"type": 1, "metadata": 3})
Metadata = IntEnum("Metadata", {"version": 3, "traits": 4})
Api = IntEnum("Api", {"XLA_FFI_Error_Create": 6, "XLA_FFI_Error_Destroy": 8, "XLA_FFI_ThreadPool_Schedule": 17})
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
def call(typing: Any, function: Any, arguments: Any) -> Any:
    """Call a C function from a tuple of words to one word."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(WORD, [WORD] * len(arguments))
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), cgutils.unpack_tuple(builder, args[1]))

    return types.int64(types.int64, arguments), emit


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
calloc: Any = types.ExternalFunction("calloc", types.int64(types.int64, types.int64))
free: Any = types.ExternalFunction("free", types.void(types.int64))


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
    error = call(word(word(frame, Frame.api.value), function), (request.ctypes.data,))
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
