"""Compiling a function for given shapes, and keeping the program on disk."""

import contextlib
import functools
import math
import os
import pickle
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jaxlib
from jax.experimental import serialize_executable
from jax.sharding import make_single_device_sharding
from jax.tree_util import PyTreeDef

from jaxboost import cache
from jaxboost.boosting.run.buffers import LARGE_BYTES
from jaxboost.kernels.ops import Backend

COMPILER_OPTIONS: dict[str, int | bool] = {"xla_cpu_prefer_vector_width": 512}  # where the processor has such vectors
if jax.__version_info__ < (0, 11):  # XLA's older CPU emitters compile in half the time, and their code is as fast
    COMPILER_OPTIONS["xla_cpu_use_fusion_emitters"] = False

# From flat arguments to a pytree of results, and the arrays that only serve as room to work in.
FlatFunction = Callable[..., tuple[object, list[jax.Array]]]


class Program(NamedTuple):
    """A compiled function of a donated array for each of its large results, and then of its flat arguments.

    Attributes:
        structure: Of the results and the scratch arrays, which `executable` returns flat.
        large: The shape of each large result, by its position among those.
    """

    executable: jax.stages.Compiled
    structure: PyTreeDef
    large: dict[int, jax.ShapeDtypeStruct]


class Target(NamedTuple):
    """Where a plain fit runs."""

    device: jax.Device
    backend: Backend


def build(
    function: FlatFunction, shapes: Sequence[tuple], target: Target, *, recycles: bool, disk_key: str | None
) -> Program:
    """`function` for arguments of these (shape, dtype). With a `disk_key`, it comes from the disk cache if it can."""
    key = disk_key and repr((disk_key, recycles, target.backend, _environment(target.device)))
    if key and (stored := cache.read(key)):
        with contextlib.suppress(Exception):  # whatever is wrong with an entry, compiling again mends it
            return _load(stored, target)
    sharding = make_single_device_sharding(target.device)
    arguments = [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape, dtype in shapes]
    traced, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
    flat_results, structure = jax.tree.flatten(results)
    large = {
        position: jax.ShapeDtypeStruct(result.shape, result.dtype)
        for position, result in enumerate(flat_results)
        if recycles and math.prod(result.shape) * result.dtype.itemsize >= LARGE_BYTES
    }
    donors = [result.update(sharding=sharding) for result in large.values()]

    def run(*flat: jax.Array) -> list[jax.Array]:
        return jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *flat[len(donors) :])

    run.__name__ = function.__name__
    jitted = jax.jit(run, donate_argnums=range(len(donors)), keep_unused=True, out_shardings=sharding)
    lowered = jitted.lower(*donors, *arguments)
    program = Program(lowered.compile(COMPILER_OPTIONS), structure, large)
    if key:
        _store(key, program, target.backend.targets_in(lowered.as_text()))
    return program


def _store(key: str, program: Program, kernels: object) -> None:
    try:
        executable = serialize_executable.serialize(program.executable)
    except (ValueError, jax.errors.JaxRuntimeError):  # not every platform can serialize its programs
        return
    large = {position: (result.shape, result.dtype) for position, result in program.large.items()}
    cache.write(key, pickle.dumps((kernels, executable, program.structure, large)))


def _load(stored: bytes, target: Target) -> Program:
    kernels, serialized, structure, large = pickle.loads(stored)
    target.backend.register(kernels)
    executable = serialize_executable.deserialize_and_load(*serialized, target.device.client, [target.device])
    return Program(executable, structure, {position: jax.ShapeDtypeStruct(*large[position]) for position in large})


def _environment(device: jax.Device) -> tuple:
    """All that shapes a program besides its function and arguments."""
    settings = (jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision, os.environ.get("XLA_FLAGS"))
    return _installation(), settings, device.id, device.device_kind, device.client.platform_version


@functools.cache
def _installation() -> tuple:
    from jaxboost.kernels.cpu.runtime import machine_code

    return cache.source_digest(), jax.__version__, jaxlib.__version__, machine_code.environment()
