"""From marked Python functions to one LLVM module. Only a process that misses the cache imports this, and Numba.

Left to itself, Numba optimises every function and makes machine code for it, and then again within each of its callers.
Here it only infers types and emits instructions. `machine_code.py` optimises the linked whole, once.
"""

# Numba's annotations lack the attributes that it makes at run time.
# mypy: disable-error-code="attr-defined, assignment, misc"

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType

import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, codegen, compiler, typed_passes, types, untyped_passes
from numba.core.base import BaseContext
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target
from numba.core.typing.templates import Signature, signature

from jaxboost.kernels.cpu.runtime import ffi, language
from jaxboost.kernels.cpu.runtime.buffers import RecordType
from jaxboost.kernels.cpu.runtime.language import WORD
from jaxboost.kernels.cpu.runtime.numba_types import (
    TASK,
    ArrayType,
    Record,
    Values,
    array_value,
    define,
    free_scratch,
    widened,
)

_C_LIBRARY = {"malloc", "calloc", "free", ffi.YIELD}
_defined: set[Callable] = set()


@language.compiled
def _min(first: float, second: float) -> float:
    return second if second < first else first


@language.compiled
def _max(first: float, second: float) -> float:
    return second if second > first else first


# Numba's own versions of these go through its whole JIT, which is slow, and which `NUMBA_DISABLE_JIT` turns off.
_BUILTINS = {"min": _min, "max": _max, "int": np.int64}


def link(functions: Mapping[str, Callable], record: RecordType | None) -> binding.ModuleRef:
    """A module that exports these compiled functions to C under these names, with 64-bit words for all arguments.

    With the type of their buffers they are steps, `(table, job, task) -> whether it raised`. Without, they take and
    return whole numbers, and must not raise.
    """
    with global_compiler_lock, _without_garbage_collection():
        _define_marked_functions()
        context = cpu_target.target_context
        library = _Library(context.codegen(), "kernel")
        exports = library.create_ir_module("exports")
        for name, function in functions.items():
            if record is None:
                result = _compile(function, (types.int64,) * function.__code__.co_argcount)
                _export_function(context, exports, name, result)
            else:
                result = _compile(function, (Record(record), TASK))
                _export_step(context, exports, name, result)
            library.add_linking_library(result.library)
        module = binding.parse_assembly(str(exports))
        for callee in library.callees:
            module.link_in(callee._get_module_for_linking(), preserve=True)
    for symbol in [*module.functions, *module.global_variables]:
        if not symbol.is_declaration and symbol.name not in functions:
            symbol.linkage = "internal"
    for symbol in module.functions:
        if symbol.is_declaration and symbol.name not in _C_LIBRARY and not symbol.name.startswith("llvm."):
            raise RuntimeError(f"A kernel calls {symbol.name}, which a process without Numba does not have.")
    return module


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Numba makes many small objects, and searching all of JAX's for cycles meanwhile takes a tenth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Library(codegen.CodeLibrary):
    """One function's instructions as Numba emitted them, and the libraries of all that it calls."""

    def __init__(self, generator: codegen.CPUCodegen, name: str) -> None:
        super().__init__(generator, name)
        self.callees: dict[codegen.CodeLibrary, None] = {}  # a set in a fixed order, so that machine code is too
        self.text = ""
        self._reload_init: set[Callable] = set()  # Numba 0.63 expects this of every library

    def add_linking_library(self, library: codegen.CodeLibrary) -> None:
        self.callees[library] = None
        if isinstance(library, _Library):  # Numba's own hold their callees already
            self.callees.update(library.callees)

    def add_ir_module(self, module: ir.Module) -> None:
        self.text = str(module)

    def _get_module_for_linking(self) -> binding.ModuleRef:
        return binding.parse_assembly(self.text)

    def finalize(self) -> None:
        """There is no machine code to make."""

    def get_llvm_str(self) -> str:
        return self.text

    def get_function(self, name: str) -> None:
        raise NotImplementedError

    def get_asm_str(self) -> str:
        raise NotImplementedError


class _Pipeline(compiler.CompilerBase):
    """Numba's passes, without those for closures, generators, array expressions and reference counts."""

    def define_pipelines(self) -> list[PassManager]:
        passes = PassManager("kernel")
        for step in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            untyped_passes.DeadBranchPrune,
            untyped_passes.GenericRewrites,
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):
            passes.add_pass(step)
        passes.finalize()
        return [passes]


@functools.cache
def _compile(function: Callable, arguments: tuple[types.Type, ...]) -> compiler.CompileResult:
    flags = compiler.Flags()
    flags.no_compile = True
    flags.no_cpython_wrapper = True
    flags.no_cfunc_wrapper = True
    flags.nrt = False
    flags.error_model = "numpy"
    if language.COMPILED[function]:
        flags.fastmath = {"reassoc", "nsz"}
    context = cpu_target.target_context
    library = _Library(context.codegen(), function.__name__)
    pipeline = _Pipeline(cpu_target.typing_context, context, library, arguments, None, flags, {})
    return pipeline.compile_extra(FunctionType(function.__code__, function.__globals__ | _BUILTINS))


def _define_marked_functions() -> None:
    """Modules of kernels are imported as they are needed, so more may have been marked since the last time."""
    for function in list(language.COMPILED):
        if function not in _defined:
            define(function, functools.partial(_type_call, function), functools.partial(_call, function))
            _defined.add(function)
    for function in list(language.INTRINSICS):
        if function not in _defined:
            define(function, functools.partial(_type_intrinsic, function), functools.partial(_emit, function))
            _defined.add(function)


def _type_call(function: Callable, *arguments: types.Type) -> Signature:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    annotations = [function.__annotations__[name] for name in names]
    kinds = [types.int64 if note is int else kind for note, kind in zip(annotations, arguments, strict=True)]
    return _compile(function, tuple(kinds)).signature


def _call(function: Callable, context: BaseContext, builder: ir.IRBuilder, call: Signature, args: Values) -> ir.Value:
    result = _compile(function, call.args)
    context.add_linking_libs([result.library])
    return context.call_internal(builder, result.fndesc, call, args)


def _type_intrinsic(function: Callable, *arguments: types.Type) -> Signature:
    dtype = language.INTRINSICS[function]
    return signature(types.none if dtype is None else getattr(types, dtype.__name__), *map(widened, arguments))


def _emit(function: Callable, context: BaseContext, builder: ir.IRBuilder, call: Signature, args: Values) -> ir.Value:
    def unpacked(kind: types.Type, value: ir.Value) -> ir.Value | Sequence[ir.Value] | language.ArrayValue:
        if isinstance(kind, ArrayType):
            return array_value(context, builder, kind, value)
        return cgutils.unpack_tuple(builder, value, len(kind)) if isinstance(kind, types.BaseTuple) else value

    result = function(builder, *map(unpacked, call.args, args))
    return context.get_dummy_value() if result is None else result


def _begin(module: ir.Module, name: str, words: int) -> ir.IRBuilder:
    function = ir.Function(module, ir.FunctionType(WORD, [WORD] * words), name)
    return ir.IRBuilder(function.append_basic_block())


def _export_function(context: BaseContext, module: ir.Module, name: str, result: compiler.CompileResult) -> None:
    builder = _begin(module, name, len(result.signature.args))
    _, value = context.call_internal_no_propagate(builder, result.fndesc, result.signature, builder.function.args)
    builder.ret(value)


def _export_step(context: BaseContext, module: ir.Module, name: str, result: compiler.CompileResult) -> None:
    builder = _begin(module, name, 3)
    table, job, number = builder.function.args
    scratch = cgutils.alloca_once_value(builder, WORD(0))
    task = cgutils.pack_array(builder, language.Task(number, job, builder.ptrtoint(scratch, WORD)))
    status, _ = context.call_internal_no_propagate(builder, result.fndesc, result.signature, [table, task])
    free_scratch(builder, scratch)
    builder.ret(builder.zext(status.is_error, WORD))
