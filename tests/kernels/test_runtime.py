"""Compiling, caching and calling CPU kernels, on kernels so small that they compile in a moment."""

import ast
import errno
import functools
import io
import os
import pathlib
import pickle
import subprocess
import sys
from typing import NamedTuple

import jax
import numpy as np
import pytest

import jaxboost
from jaxboost import cache
from jaxboost.kernels.cpu.backend import Cpu
from jaxboost.kernels.cpu.runtime import compiler, launch, machine_code
from jaxboost.kernels.cpu.runtime.host import HostKernel
from jaxboost.kernels.cpu.runtime.language import compiled, empty
from jaxboost.kernels.cpu.splits import search
from jaxboost.kernels.layout import Layout
from jaxboost.kernels.ops import Scoring
from jaxboost.trees import categories, gain
from jaxboost.trees.penalties import Penalties

PACKAGE = pathlib.Path(jaxboost.__file__).parent


class Shift(NamedTuple):
    values: np.ndarray
    offset: int
    out: np.ndarray


@compiled
def copy_from_offset(buffers: Shift, task: object):
    rest = buffers.values[buffers.offset :]
    for at in range(len(buffers.out)):
        buffers.out[at] = rest[at]


@compiled
def allocate_too_much(buffers: Shift, task: object):
    room = empty(task, 2**59, np.int64)
    room[buffers.offset] = 1
    buffers.out[0] = room[buffers.values[0]]


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """With an empty cache, a function that runs a kernel as a new process would, and counts the times it compiled."""
    monkeypatch.setenv("JAXBOOST_CACHE_DIR", str(tmp_path))
    link = compiler.link
    linked = []
    monkeypatch.setattr(compiler, "link", lambda *args: linked.append(args) or link(*args))

    def run():
        monkeypatch.setattr(machine_code, "_loaded", {})
        machine_code.environment.cache_clear()
        linked.clear()
        out = np.zeros(3, int)
        HostKernel(copy_from_offset)(Shift(np.arange(5), 2, out))
        assert out.tolist() == [2, 3, 4]
        return len(linked)

    yield run
    machine_code.environment.cache_clear()


@pytest.mark.parametrize("damage", [lambda _: b"", lambda entry: entry[:-100], lambda entry: entry[:-1] + b"!"])
def test_a_damaged_entry_is_compiled_again(compilations, tmp_path, damage):
    assert (compilations(), compilations()) == (1, 0)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert (compilations(), compilations()) == (1, 0)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS], ids=["full", "read-only"])
def test_a_cache_that_cannot_be_written_costs_only_time(compilations, monkeypatch, code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(cache.tempfile, "mkstemp", refuse)
    assert (compilations(), compilations()) == (1, 1)


def test_an_empty_name_turns_the_cache_off(compilations, monkeypatch):
    monkeypatch.setenv("JAXBOOST_CACHE_DIR", "")
    assert (compilations(), compilations()) == (1, 1)


@pytest.mark.parametrize(
    ("owner", "name", "changed"),
    [
        (cache, "source_digest", lambda _: "edited"),
        (machine_code.importlib.metadata, "version", lambda _: "0.1"),
        (machine_code.llvmlite, "__version__", "0.1"),
        (np, "__version__", "0.1"),
        (sys, "version", "3.1"),
        (machine_code, "checks_bounds", lambda: "otherwise"),
        (machine_code, "_processor", lambda found=machine_code._processor: (*found()[:2], "")),
    ],
)
def test_the_key_covers_what_machine_code_depends_on(compilations, monkeypatch, owner, name, changed):
    assert (compilations(), compilations()) == (1, 0)
    monkeypatch.setattr(owner, name, changed)
    assert compilations() == 1


def test_kernels_import_only_source_that_the_key_covers():
    imported = set()
    for path in [*(PACKAGE / "kernels/cpu").rglob("*.py"), PACKAGE / "kernels/ops.py", PACKAGE / "kernels/layout.py"]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxboost"):
                imported |= {f"{node.module}.{alias.name}" for alias in node.names}
    outside = {name for name in imported if not name.startswith("jaxboost.kernels.")}
    assert outside == {"jaxboost.cache", "jaxboost.config.MAX_DEPTH"}  # which is passed as a buffer


@pytest.mark.parametrize("is_terminal", [False, True])
def test_only_a_terminal_is_told_why_it_waits_and_only_once(compilations, monkeypatch, is_terminal):
    compilations()
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    machine_code._say_why_it_waits.cache_clear()
    assert compilations() == 0
    assert stream.getvalue() == ""
    monkeypatch.setenv("JAXBOOST_CACHE_DIR", "")
    assert (compilations(), compilations()) == (1, 1)
    assert len(stream.getvalue().splitlines()) == is_terminal


def test_a_users_formula_stays_off_the_disk(monkeypatch, tmp_path):
    layout = Layout.of(np.array([5]), np.zeros(1, bool), (False,), 5)
    histograms = np.zeros((1, 1, 2, layout.total_cells), np.int32)
    penalties = Penalties(*np.ones((7, 1), np.float32))
    node = gain.Node(np.ones((1, 1, 2), np.int32), None)

    def entries_after_tracing(gain):
        scoring = Scoring(gain, categories.order, penalties, node, None, np.ones((1, 1), "f4"), np.zeros(2, "f4"))
        jax.eval_shape(lambda: Cpu(1).best_splits(layout, histograms, np.int32(0), np.int32(1), scoring))
        return len(list(tmp_path.iterdir()))

    def own_gain(*args):
        return gain.gain(*args) * 77

    entries_after_tracing(gain.gain)
    monkeypatch.setenv("JAXBOOST_CACHE_DIR", str(tmp_path))
    assert entries_after_tracing(own_gain) == 0
    monkeypatch.setattr(search, "_is_built_in", lambda _: True)
    assert entries_after_tracing(lambda *args: gain.gain(*args) * 78) == 1


def test_only_the_packages_own_plain_functions_count_as_built_in():
    assert search._is_built_in(gain.gain) and search._is_built_in(categories.order)
    assert not search._is_built_in(search._in_channel(None, 0))
    assert not search._is_built_in(functools.partial(gain.gain))


def test_racing_processes_fill_a_cache_that_later_ones_use_without_numba(tmp_path):
    values = np.ones((1, 256), np.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        program = jax.jit(Cpu(1).gradient_sums).lower(values, values).as_text()
    (target,) = Cpu(1).targets_in(program)
    code = """
import pickle, sys
import jax, numpy as np
jax.config.update("jax_platforms", "cpu")
name = pickle.loads(bytes.fromhex(sys.argv[1])).register()
values = np.ones((1, 256), np.float32)
sums = jax.ffi.ffi_call(name, jax.ShapeDtypeStruct((5, 1, 1), np.float32))(np.int32([1, 1, 0]), values, values)
print(name, sums[0, 0, 0], "numba" in sys.modules)
"""
    command = [sys.executable, "-c", code, pickle.dumps(target).hex()]
    environment = {**os.environ, "JAXBOOST_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(PACKAGE.parent)}

    def run(processes):
        started = [
            subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for _ in range(processes)
        ]
        return [process.communicate()[0].split() for process in started]

    racing = run(2)
    assert [output[:2] for output in racing] == [[target.register(), "256.0"]] * 2
    assert "True" in [output[2] for output in racing]
    assert run(1) == [[target.register(), "256.0", "False"]]


@pytest.fixture
def bounds_checks(monkeypatch):
    def forget():
        for remembering in machine_code.checks_bounds, machine_code.environment, compiler._compile:
            remembering.cache_clear()

    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")
    monkeypatch.setattr(machine_code, "_loaded", {})
    forget()
    yield
    forget()


@pytest.mark.parametrize("offset", [-1, 3, 6])
def test_bounds_checks_catch_an_index_or_a_slice(bounds_checks, offset):
    with pytest.raises(IndexError):
        HostKernel(copy_from_offset)(Shift(np.arange(5), offset, np.zeros(3, int)))


def test_the_host_refuses_arrays_that_a_kernel_would_misread():
    for values in np.arange(10)[::2], np.arange(5).astype(np.dtype(int).newbyteorder()):
        with pytest.raises(ValueError, match="A CPU kernel takes only"):
            HostKernel(copy_from_offset)(Shift(values, 0, np.zeros(3, int)))


def test_a_lack_of_memory_is_an_error_on_the_host_and_in_xla():
    with pytest.raises((MemoryError, IndexError), match="memory"):
        HostKernel(allocate_too_much)(Shift(np.arange(5), 0, np.zeros(3, int)))
    buffers = Shift(np.arange(5), 0, launch.result((3,), np.int32))
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(jax.errors.JaxRuntimeError, match="memory"):
        np.asarray(jax.jit(lambda: launch.Kernel(allocate_too_much).launch(launch.Plan(2, 4, 10**6), buffers).out)())
