"""The unsafe layer: raw pointers, and foreign structures as 64-bit words.

The structures are those of XLA's C API (`xla/ffi/api/c_api.h`), and NumPy's array object. Tests check every offset.
"""

import sys
from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from llvmlite import ir

from jaxboost.kernels.cpu.runtime.buffers import Descriptor
from jaxboost.kernels.cpu.runtime.language import (
    BYTE,
    INT,
    WORD,
    Array,
    ArrayValue,
    array_at,
    checks_bounds,
    compiled,
    intrinsic,
)

WORD_BYTES = 8

Frame = IntEnum("Frame", {"extension_start": 1, "api": 2, "ctx": 3, "args": 5, "rets": 10})
Buffers = IntEnum("Buffers", {"size": 2, "args": 4})
Buffer = IntEnum("Buffer", {"data": 3, "dims": 5})
Extension = IntEnum("Extension", {"type": 1, "metadata": 3})
Metadata = IntEnum("Metadata", {"version": 3, "traits": 4})
Api = IntEnum("Api", {"XLA_FFI_Error_Create": 6, "XLA_FFI_Error_Destroy": 8, "XLA_FFI_ThreadPool_Schedule": 17})
METADATA_QUERY = 1
API_VERSION = 1 << 32  # major 0, minor 1
INTERNAL_ERROR = 13
REQUEST_BYTES = 5 * WORD_BYTES  # of a call to XLA: this size, no extension, and three fields

XLA_BUFFER = Descriptor(Buffer.data.value, Buffer.dims.value)
_OBJECT_HEADER = object.__basicsize__ // WORD_BYTES
NUMPY_ARRAY = Descriptor(data=_OBJECT_HEADER, dims=_OBJECT_HEADER + 2)  # the rank lies between them

FAILURE = "A jaxboost CPU kernel ran out of " + ("bounds or memory." if checks_bounds() else "memory.")
YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
_POINTER = BYTE.as_pointer()


@intrinsic(np.int64)
def address(builder: ir.IRBuilder, array: ArrayValue) -> ir.Value:
    return builder.ptrtoint(array.data, WORD)


@intrinsic(np.int64)
def call(builder: ir.IRBuilder, function: ir.Value, arguments: Sequence[ir.Value]) -> ir.Value:
    """Call the C function at an address, from a tuple of words to one word."""
    kind = ir.FunctionType(WORD, [WORD] * len(arguments))
    return builder.call(builder.inttoptr(function, kind.as_pointer()), arguments)


@intrinsic(np.int64)
def atomic_add(builder: ir.IRBuilder, array: ArrayValue, index: ir.Value, value: ir.Value) -> ir.Value:
    """Add to an int64 element, and return what it held."""
    return builder.atomic_rmw("add", array.pointer(index, WORD), value, "seq_cst")


@intrinsic(np.int64)
def atomic_exchange(builder: ir.IRBuilder, array: ArrayValue, index: ir.Value, value: ir.Value) -> ir.Value:
    """Replace an int64 element, and return what it held."""
    return builder.atomic_rmw("xchg", array.pointer(index, WORD), value, "seq_cst")


def _call_c_library(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(result, [value.type for value in arguments]), name)
    return builder.call(function, arguments)


@intrinsic(np.int64)
def malloc(builder: ir.IRBuilder, size: ir.Value) -> ir.Value:
    return builder.ptrtoint(_call_c_library(builder, "malloc", _POINTER, size), WORD)


@intrinsic(np.int64)
def calloc(builder: ir.IRBuilder, count: ir.Value, size: ir.Value) -> ir.Value:
    return builder.ptrtoint(_call_c_library(builder, "calloc", _POINTER, count, size), WORD)


@intrinsic(None)
def free(builder: ir.IRBuilder, memory: ir.Value) -> None:
    _call_c_library(builder, "free", ir.VoidType(), builder.inttoptr(memory, _POINTER))


@intrinsic(None)
def yield_core(builder: ir.IRBuilder) -> None:
    """Let another thread run on this core, if one is waiting to."""
    _call_c_library(builder, YIELD, INT)


@intrinsic(np.int64)
def _on_stack(builder: ir.IRBuilder, values: Sequence[ir.Value]) -> ir.Value:
    """The address of a copy of these words, which lives until the calling function returns."""
    with builder.goto_entry_block():
        copy = builder.alloca(WORD, len(values))
    for index, value in enumerate(values):
        builder.store(value, builder.gep(copy, [WORD(index)]))
    return builder.ptrtoint(copy, WORD)


@intrinsic(np.int64)
def _failure_text(builder: ir.IRBuilder) -> ir.Value:
    text = bytearray(FAILURE.encode() + b"\0")
    variable = ir.GlobalVariable(builder.module, ir.ArrayType(BYTE, len(text)), "failure_text")
    variable.initializer = variable.value_type(text)
    return builder.ptrtoint(variable, WORD)


@intrinsic(np.int64)
def word(builder: ir.IRBuilder, structure: ir.Value, field: ir.Value) -> ir.Value:
    """A field of the structure at an address."""
    return builder.load(builder.gep(builder.inttoptr(structure, WORD.as_pointer()), [field]))


@compiled
def buffers_of(frame: int, side: int) -> Array:
    """The addresses of a call frame's `XLA_FFI_Buffer`s. The side is `Frame.args` or `Frame.rets`."""
    return array_at(word(frame, side + Buffers.args.value), word(frame, side + Buffers.size.value), np.int64)


@compiled
def call_xla(frame: int, function: int, first: int, second: int, third: int) -> int:
    """Call one of `Api` with an argument structure of up to three fields. Returns an `XLA_FFI_Error`, or 0."""
    request = _on_stack((REQUEST_BYTES, 0, first, second, third))
    return call(word(word(frame, Frame.api.value), function), (request,))


@compiled
def answered_query(frame: int) -> bool:
    """At registration XLA calls a handler without buffers, to ask which version of the API it speaks."""
    extension = word(frame, Frame.extension_start.value)
    if extension == 0 or np.int32(word(extension, Extension.type.value)) != METADATA_QUERY:
        return False
    metadata = array_at(word(extension, Extension.metadata.value), Metadata.traits.value + 1, np.int64)
    metadata[Metadata.version.value] = API_VERSION
    metadata[Metadata.traits.value] = 0
    return True


@compiled
def failure(frame: int) -> int:
    """An `XLA_FFI_Error` for a handler to return, which JAX raises."""
    return call_xla(frame, Api.XLA_FFI_Error_Create.value, _failure_text(), INTERNAL_ERROR, 0)
