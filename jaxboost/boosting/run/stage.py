"""A stage is a part of a fit that is compiled by itself, so that a change compiles only the stages that it touches.

A stage's positional arguments are pytrees of arrays, and its keyword arguments are static. A plain fit calls one
stage after another from Python. Under a transform the same functions are traced into one program.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike

from jaxboost.boosting.run import programs
from jaxboost.boosting.run.buffers import BufferPool
from jaxboost.boosting.run.flow import is_tracing
from jaxboost.boosting.run.programs import Program, Target
from jaxboost.kernels.ops import Backend

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

KEPT_PROGRAMS = 64  # of each stage, so that a long-lived process does not grow


class _Session(NamedTuple):
    target: Target
    pool: BufferPool | None


_session: contextvars.ContextVar[_Session] = contextvars.ContextVar("session")
_scratch: contextvars.ContextVar[list[jax.Array] | None] = contextvars.ContextVar("scratch", default=None)


@contextlib.contextmanager
def running_on(device: jax.Device, backend: Backend) -> Iterator[None]:
    """The block in which one plain fit calls its stages. Their arguments are on this device, or are NumPy arrays."""

    def allocate(like: jax.ShapeDtypeStruct) -> jax.Array:
        with _bound(_session, _Session(target, None)):
            return _empty(np.int32(0), shape=like.shape, dtype=like.dtype, backend=backend)

    target = Target(device, backend)
    pool = BufferPool(allocate) if device.platform == "cpu" else None  # accelerators pool their memory themselves
    with _bound(_session, _Session(target, pool)):
        yield


def stage(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A stage that holds no function of the user's, and is therefore kept on disk."""
    return _staged(function, on_disk=True)


def loss_stage(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A stage that holds the loss. It is compiled for each loss in each process, so it should do little else."""
    return _staged(function, on_disk=False)


def scratch(array: jax.Array) -> jax.Array:
    """Mark a large intermediate value of a stage, outside any of its loops, so that its memory is reused too."""
    if (arrays := _scratch.get()) is not None:
        arrays.append(array)
    return array


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """Zeros to pass to stages, made without compiling anything."""
    if is_tracing():
        return jnp.zeros(shape, dtype)
    return jax.device_put(np.zeros(shape, dtype), _session.get().target.device)


def _staged(function: Callable[Arguments, Result], *, on_disk: bool) -> Callable[Arguments, Result]:
    def flat_function(structure: PyTreeDef, static: tuple[tuple[str, Hashable], ...], *, keeps: bool) -> Callable:
        @functools.wraps(function)
        def run(*flat: jax.Array) -> tuple[Result, list[jax.Array]]:
            arrays: list[jax.Array] = []
            with _bound(_scratch, arrays if keeps else None):
                return function(*structure.unflatten(flat), **dict(static)), arrays  # type: ignore[call-arg]

        return run

    @functools.lru_cache(KEPT_PROGRAMS)
    def traceable(structure: PyTreeDef, shapes: tuple, static: tuple) -> Callable:
        return jax.jit(flat_function(structure, static, keeps=False))

    @functools.lru_cache(KEPT_PROGRAMS)
    def program(structure: PyTreeDef, shapes: tuple, static: tuple, target: Target, recycles: bool, _: bool) -> Program:
        key = repr((function.__module__, function.__qualname__, structure, shapes, static)) if on_disk else None
        run = flat_function(structure, static, keeps=recycles)
        return programs.build(run, shapes, target, recycles=recycles, disk_key=key)

    @functools.wraps(function)
    def call(*args: Arguments.args, **named: Arguments.kwargs) -> Result:
        flat, structure = jax.tree_util.tree_flatten(args)
        shapes = tuple([(array.shape, array.dtype) for array in flat])
        static = tuple(named.items())
        if is_tracing():
            return jax.tree.map(_unfused, traceable(structure, shapes, static)(*flat)[0])
        target, pool = _session.get()
        return _run(program(structure, shapes, static, target, pool is not None, jax.config.jax_enable_x64), flat, pool)

    return call


def _run(program: Program, flat: list[jax.Array], pool: BufferPool | None) -> Result:  # type: ignore[type-var]
    if pool is None or not program.large:
        results = program.executable(*flat)
    else:
        results = program.executable(*map(pool.take, program.large.values()), *flat)
        for position in program.large:
            pool.watch(results[position])
    return program.structure.unflatten(results)[0]


def _unfused(result: jax.Array) -> jax.Array:
    """Fused with its reader, a product could be rounded otherwise than in a plain fit, and one bit can flip a split."""
    return lax.optimization_barrier(result) if jnp.issubdtype(result.dtype, jnp.floating) else result


@contextlib.contextmanager
def _bound(variable: contextvars.ContextVar, value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@stage
def _empty(anything: np.int32, *, shape: tuple[int, ...], dtype: np.dtype, backend: Backend) -> jax.Array:
    return backend.empty(jax.ShapeDtypeStruct(shape, dtype), jnp.asarray(anything))
