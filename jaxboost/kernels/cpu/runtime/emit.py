"""Inner loops that depend on the fit, written as LLVM instructions. They compile in a fraction of Numba's time.

A kernel calls one through `ffi.call`, with the address of a *request*: its arguments as int64 words.
"""

import ctypes
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from jaxboost.kernels.cpu.runtime.compiler import intrinsic

WORD = ir.IntType(64)


class Function:
    """A new function of a request of so many words, with a builder in its first block."""

    def __init__(self, module: Any, words: int) -> None:
        function = ir.Function(module, ir.FunctionType(WORD, [WORD]), module.get_unique_name("emitted"))
        self.builder = builder = ir.IRBuilder(function.append_basic_block())
        first = builder.inttoptr(function.args[0], WORD.as_pointer())
        self.request = [builder.load(builder.gep(first, [WORD(k)])) for k in range(words)]

    def place(self, field: int, index: Any, kind: Any, builder: Any = None) -> Any:
        """The address of an element of the array that this word of the request points to."""
        builder = builder or self.builder
        return builder.gep(builder.inttoptr(self.request[field], kind.as_pointer()), [index])

    def number(self, field: int, index: Any, kind: Any = WORD) -> Any:
        """The unsigned element at that `place`, as a word."""
        return self.builder.zext(self.builder.load(self.place(field, index, kind)), WORD)


def places(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """For an intrinsic: a function from an array argument's position, an index and a type to such a value's address."""

    def place(argument: int, index: Any, kind: Any) -> Any:
        array = context.make_array(signature.args[argument])(context, builder, args[argument])
        if context.enable_boundscheck:
            last = builder.add(index, WORD(getattr(kind, "count", 1) - 1))
            cgutils.do_boundscheck(context, builder, last, array.nitems)
        return builder.bitcast(builder.gep(array.data, [index]), kind.as_pointer())

    return place


def broadcast(builder: Any, value: Any, lanes: int) -> Any:
    """A vector with this value in every lane."""
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), lanes)(None))


def fetch_early(builder: Any, address: Any) -> None:
    """Ask for an address to be brought into cache. It need not be valid."""
    number = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, number, number, number])
    function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
    builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), number(0), number(3), number(1)])


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """`fetch_early` for Numba, by an index into the flat array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        fetch_early(builder, builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]]))

    return types.void(array, types.uint64), emit


def with_table(module: Any, handler: int, functions: list) -> tuple[Any, Any]:
    """Compile a module. Returns what owns the code, and a C function of a frame that calls `handler(frame, table)`.

    The table lists `functions`, which are addresses or the module's own.
    """
    addresses = [WORD(function) if isinstance(function, int) else function.ptrtoint(WORD) for function in functions]
    table = cgutils.global_constant(module, "table", ir.Constant.literal_array(addresses))
    entry = ir.Function(module, ir.FunctionType(WORD, [WORD]), "entry")
    body = ir.IRBuilder(entry.append_basic_block())
    target = body.inttoptr(WORD(handler), ir.FunctionType(WORD, [WORD, WORD]).as_pointer())
    body.ret(body.call(target, [entry.args[0], body.ptrtoint(table, WORD)]))
    module.triple, processor, features = cpu_target.target_context.codegen().magic_tuple()
    machine = binding.Target.from_triple(module.triple).create_target_machine(processor, features, jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()
    return engine, ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(engine.get_function_address("entry"))
