"""Making machine code, keeping it in the disk cache, and loading it. Loading needs llvmlite, but not Numba."""

import functools
import importlib.metadata
import sys
import threading
from collections.abc import Callable, Mapping

import llvmlite
import numpy as np
from llvmlite import binding

from jaxboost import cache
from jaxboost.kernels.cpu.runtime.buffers import RecordType
from jaxboost.kernels.cpu.runtime.language import checks_bounds

_NOTICE = "jaxboost is compiling its CPU kernels. This takes a few seconds; later runs load them from its cache."
_lock = threading.RLock()  # threads that need the same code wait for the first to make it
_loaded: dict[str, "Library"] = {}


class Library:
    """An object file in this process's memory. Its addresses hold for as long as this lives."""

    def __init__(self, object_code: bytes) -> None:
        self._object_code = object_code  # LLVM does not copy it
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _target_machine())
        self._engine.add_object_file(binding.ObjectFileRef.from_data(object_code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        """Of a function or a variable. 0 if there is none."""
        return self._engine.get_global_value_address(name)


@functools.cache
def environment() -> str:
    """All that machine code depends on, beyond the request for it. Kernels take nothing from outside their folder."""
    versions = importlib.metadata.version("numba"), llvmlite.__version__, np.__version__, sys.version
    return repr((cache.source_digest("kernels"), versions, _processor(), checks_bounds()))


def load_functions(functions: Mapping[str, Callable], record: RecordType | None = None) -> Library:
    """Compiled functions, exported as `compiler.link` describes."""

    def make() -> bytes:
        _say_why_it_waits()
        from jaxboost.kernels.cpu.runtime import compiler

        return _optimised(compiler.link(functions, record))

    names = {name: f"{function.__module__}.{function.__name__}" for name, function in functions.items()}
    return _load(repr((names, record)), make, on_disk=True)


def load_emitted(name: str, emit: Callable[[], str], *, on_disk: bool) -> Library:
    """A module that `emit` gives as LLVM's text, and that the name determines. It is not optimised further."""
    return _load(name, lambda: assemble(emit()), on_disk=on_disk)


def assemble(text: str) -> bytes:
    machine = _target_machine()
    module = binding.parse_assembly(text)
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    return machine.emit_object(module)


def from_cache(name: str, make: Callable[[], bytes]) -> bytes:
    """What `make` returns, from the disk if an earlier process left it there."""
    key = name + environment()
    content = cache.read(key)
    if content is None:
        content = make()
        cache.write(key, content)
    return content


def _load(name: str, make: Callable[[], bytes], *, on_disk: bool) -> Library:
    with _lock:
        if name not in _loaded:
            _loaded[name] = Library(from_cache(name, make) if on_disk else make())
        return _loaded[name]


def _optimised(module: binding.ModuleRef) -> bytes:
    machine = _target_machine()
    options = binding.create_pipeline_tuning_options(speed_level=3)  # 2 leaves tests of constants within loops
    options.loop_vectorization = True
    builder = binding.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return machine.emit_object(module)


@functools.cache
def _say_why_it_waits() -> None:
    try:
        if sys.stderr.isatty():
            print(_NOTICE, file=sys.stderr, flush=True)
    except (AttributeError, OSError, ValueError):  # it may be None, broken or closed
        pass


@functools.cache
def _processor() -> tuple[str, str, str]:
    """The triple, the name and the features of this machine's processor."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on some systems, where the name implies them
        features = ""
    return binding.get_process_triple(), binding.get_host_cpu_name(), features


def _target_machine() -> binding.TargetMachine:
    """A new one each time, since an engine takes its own over."""
    triple, name, features = _processor()
    return binding.Target.from_triple(triple).create_target_machine(name, features, jit=True)
