"""Helpers for loops that are written as LLVM instructions, which compile in a fraction of Numba's time.

A kernel calls such a function through `ffi.call`, with a *request*: a named tuple of int64 arguments. Bounds checks
do not reach these functions, so each states the room that it needs.
"""

import contextlib
from collections.abc import Iterator
from typing import Generic, TypeVar

from llvmlite import ir

from jaxboost.kernels.cpu.runtime.language import BYTE, INT, WORD

_Request = TypeVar("_Request", bound=tuple)


def function_name(index: int) -> str:
    return f"emitted_{index}"


class Function(Generic[_Request]):
    """A module's function of this index, with a builder in its first block, and its arguments by name."""

    def __init__(self, module: ir.Module, index: int, request: type[_Request]) -> None:
        function = ir.Function(
            module, ir.FunctionType(WORD, [WORD] * len(request.__annotations__)), function_name(index)
        )
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.request = request(*function.args)


def element(builder: ir.IRBuilder, address: ir.Value, index: ir.Value, kind: ir.Type) -> ir.Value:
    """A pointer to an element of the array of this type at an address."""
    return builder.gep(builder.inttoptr(address, kind.as_pointer()), [index])


def load_word(builder: ir.IRBuilder, address: ir.Value, index: ir.Value, kind: ir.Type = WORD) -> ir.Value:
    """That `element`, an unsigned integer, as a word."""
    return builder.zext(builder.load(element(builder, address, index, kind)), WORD)


def broadcast(builder: ir.IRBuilder, value: ir.Value, lanes: int) -> ir.Value:
    """A vector with this value in every lane."""
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT, lanes)(None))


def prefetch(builder: ir.IRBuilder, pointer: ir.Value) -> None:
    """Ask for memory to be brought into cache. The pointer need not be valid."""
    kind = ir.FunctionType(ir.VoidType(), [BYTE.as_pointer(), INT, INT, INT])
    function = builder.module.declare_intrinsic("llvm.prefetch", [BYTE.as_pointer()], kind)
    for_reading = INT(0)
    into_all_levels = INT(3)
    as_data = INT(1)
    builder.call(function, [builder.bitcast(pointer, BYTE.as_pointer()), for_reading, into_all_levels, as_data])


@contextlib.contextmanager
def for_range(builder: ir.IRBuilder, count: ir.Value) -> Iterator[ir.Value]:
    """What is emitted within runs for each index below `count`."""
    before = builder.block
    test = builder.append_basic_block()
    body = builder.append_basic_block()
    end = builder.append_basic_block()
    builder.branch(test)
    builder.position_at_end(test)
    index = builder.phi(WORD)
    index.add_incoming(WORD(0), before)
    builder.cbranch(builder.icmp_signed("<", index, count), body, end)
    builder.position_at_end(body)
    yield index
    index.add_incoming(builder.add(index, WORD(1)), builder.block)
    builder.branch(test)
    builder.position_at_end(end)
