"""Compiling a stage for given shapes, and keeping the program on disk."""

import contextlib
import dataclasses
import functools
import math
import os
import pickle
from collections.abc import Callable
from typing import NamedTuple

import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable
from jax.extend.core import ClosedJaxpr
from jax.sharding import make_single_device_sharding
from jax.tree_util import PyTreeDef

from jaxboost import cache
from jaxboost.boosting.run import packing
from jaxboost.boosting.run.buffers import LARGE_BYTES
from jaxboost.boosting.run.packing import Place
from jaxboost.kernels.ops import Backend

COMPILER_OPTIONS: dict[str, int | bool] = {"xla_cpu_prefer_vector_width": 512}  # where the processor has such vectors
if jax.__version_info__ < (0, 11):  # XLA's older CPU emitters compile in half the time, and their code is as fast
    COMPILER_OPTIONS["xla_cpu_use_fusion_emitters"] = False

# For each leaf of the arguments: its (shape, dtype), or the (position, place) of the packed argument that holds it.
Signature = tuple[tuple[tuple[int, ...], np.dtype] | tuple[int, Place], ...]


class Traced(NamedTuple):
    """What a stage's function gives.

    Attributes:
        results: A pytree.
        scratch: Arrays that only serve as room to work in.
        whole: The results that are not to be packed, or None if none is.
    """

    results: object
    scratch: list[jax.Array]
    whole: list[jax.Array] | None


@dataclasses.dataclass(frozen=True)
class Program:
    """A compiled function of a donated array for each of its large outputs, and then of its arguments.

    Attributes:
        structure: Of the results.
        sources: For each of their leaves, its position among the outputs, or its place in the one after those.
        large: The shape of each large output, by its position.
    """

    executable: jax.stages.Compiled
    structure: PyTreeDef
    sources: list[int | Place]
    large: dict[int, jax.ShapeDtypeStruct]

    @functools.cached_property
    def outputs(self) -> int:
        """How many of them hold results. The others are scratch arrays."""
        whole = [source for source in self.sources if isinstance(source, int)]
        return len(whole) + (len(whole) < len(self.sources))


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """Where a plain fit runs. `environment` spells out all that shapes a program besides its function and arguments."""

    device: jax.Device
    backend: Backend
    recycles: bool
    environment: str


def target(device: jax.Device, backend: Backend, *, recycles: bool) -> Target:
    """The same object for the same environment, so that looking a program up is quick."""
    settings = jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision, os.environ.get("XLA_FLAGS")
    return _target(device, backend, recycles, settings)


@functools.cache
def _target(device: jax.Device, backend: Backend, recycles: bool, settings: tuple) -> Target:
    from jaxboost.kernels.cpu.runtime import machine_code

    installation = cache.source_digest(), jax.__version__, jaxlib.__version__, machine_code.environment()
    hardware = device.id, device.device_kind, device.client.platform_version
    return Target(device, backend, recycles, repr((installation, hardware, backend, recycles, settings)))


def build(function: Callable[..., Traced], signature: Signature, target: Target, disk_key: str | None) -> Program:
    """`function` of the leaves that the signature describes. With a `disk_key`, the disk cache keeps the program."""
    key = disk_key and disk_key + target.environment
    if key and (stored := cache.read(key)):
        with contextlib.suppress(Exception):  # whatever is wrong with an entry, compiling again mends it
            return _load(stored, target)
    sharding = make_single_device_sharding(target.device)
    arguments = [argument.update(sharding=sharding) for argument in _argument_shapes(signature)]
    jaxpr, structure, sources = _trace(function, signature, arguments, target)
    outputs = [jax.ShapeDtypeStruct(output.shape, output.dtype) for output in jaxpr.out_avals]
    large = {position: output for position, output in enumerate(outputs) if target.recycles and _is_large(output)}
    donors = [output.update(sharding=sharding) for output in large.values()]

    def run(*arrays: jax.Array) -> list[jax.Array]:
        return jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *arrays[len(donors) :])

    run.__name__ = function.__name__
    jitted = jax.jit(run, donate_argnums=range(len(donors)), keep_unused=True, out_shardings=sharding)
    lowered = jitted.lower(*donors, *arguments)
    program = Program(lowered.compile(COMPILER_OPTIONS), structure, sources, large)
    if key:
        _store(key, program, target.backend.targets_in(lowered.as_text()))
    return program


def _argument_shapes(signature: Signature) -> list[jax.ShapeDtypeStruct]:
    shapes = []
    for first, second in signature:
        if not isinstance(second, Place):
            shapes.append(jax.ShapeDtypeStruct(first, jax.dtypes.canonicalize_dtype(second)))
        elif first == len(shapes):
            shapes.append(jax.ShapeDtypeStruct((second.total,), np.int32))
    return shapes


def _leaves(signature: Signature, arguments: tuple[jax.Array, ...]) -> list[jax.Array]:
    leaves = []
    seen = 0
    for position, place in signature:
        if isinstance(position, int) and isinstance(place, Place):
            leaves.append(packing.unpack(arguments[position], place))
            seen = max(seen, position + 1)
        else:
            leaves.append(arguments[seen])
            seen += 1
    return leaves


def _trace(
    function: Callable[..., Traced], signature: Signature, arguments: list[jax.ShapeDtypeStruct], target: Target
) -> tuple[ClosedJaxpr, PyTreeDef, list[int | Place]]:
    """The program, whose outputs are the results that stay whole, the packed ones, and the scratch arrays."""
    structures = []
    sources: list[int | Place] = []

    def outputs_of(*arrays: jax.Array) -> list[jax.Array]:
        traced = function(*_leaves(signature, arrays))
        results, structure = jax.tree.flatten(traced.results)
        structures.append(structure)
        # Packing takes bitcasts, which a TPU lacks for float64. On a GPU it saves a launch for each result.
        packs = traced.whole is not None and target.device.platform != "tpu"
        whole = {id(result) for result in traced.whole or ()}
        is_packed = [packs and id(result) not in whole and not _is_large(result) for result in results]
        parts = [jax.numpy.asarray(result) for result, packed in zip(results, is_packed, strict=True) if packed]
        outputs = [result for result, packed in zip(results, is_packed, strict=True) if not packed]
        places = iter(packing.places_for(parts))
        positions = iter(range(len(outputs)))
        sources.extend(next(places) if packed else next(positions) for packed in is_packed)
        outputs += [packing.pack(parts)] if parts else []
        return outputs + [array for array in traced.scratch if target.recycles and _is_large(array)]

    return jax.make_jaxpr(outputs_of)(*arguments), structures[0], sources


def _is_large(array: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return math.prod(array.shape) * array.dtype.itemsize >= LARGE_BYTES


def _store(key: str, program: Program, kernels: object) -> None:
    try:
        executable = serialize_executable.serialize(program.executable)
    except (ValueError, jax.errors.JaxRuntimeError):  # not every platform can serialize its programs
        return
    large = {position: (output.shape, output.dtype) for position, output in program.large.items()}
    cache.write(key, pickle.dumps((kernels, executable, program.structure, program.sources, large)))


def _load(stored: bytes, target: Target) -> Program:
    kernels, serialized, structure, sources, large = pickle.loads(stored)
    target.backend.register(kernels)
    content, takes, gives = serialized
    device = target.device
    executable = serialize_executable.deserialize_and_load(content, takes, gives, device.client, [device])
    shapes = {position: jax.ShapeDtypeStruct(*output) for position, output in large.items()}
    return Program(executable, structure, sources, shapes)
