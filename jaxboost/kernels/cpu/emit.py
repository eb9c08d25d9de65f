"""Inner loops that depend on the fit, written as LLVM instructions. They compile in a fraction of Numba's time.

A kernel calls one through `ffi.call`, with the address of a *request*: its arguments as int64 words.
"""

import ctypes
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils
from numba.core.registry import cpu_target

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


def with_table(handler: int, functions: list) -> tuple[Any, Any]:
    """Compile the functions of one module. Returns what owns their code, and a C function of a frame that calls the
    handler at this address with the frame and the address of a table of theirs."""
    module = functions[0].module
    table = cgutils.global_constant(module, "table", ir.Constant.literal_array(functions))
    entry = ir.Function(module, ir.FunctionType(WORD, [WORD]), "entry")
    body = ir.IRBuilder(entry.append_basic_block())
    target = body.inttoptr(WORD(handler), ir.FunctionType(WORD, [WORD, WORD]).as_pointer())
    body.ret(body.call(target, [entry.args[0], body.ptrtoint(table, WORD)]))
    module.triple, processor, features = cpu_target.target_context.codegen().magic_tuple()
    machine = binding.Target.from_triple(module.triple).create_target_machine(processor, features, jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()
    return engine, ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(engine.get_function_address("entry"))
