"""A stage is a part of a fit that is compiled by itself, so that a change compiles only the stages that it touches.

A stage's positional arguments are pytrees of arrays, and its keyword arguments are static. A plain fit calls one
stage after another from Python. Under a transform the same functions are traced into one program.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike

from jaxboost.boosting.run import programs, replay
from jaxboost.boosting.run.buffers import BufferPool
from jaxboost.boosting.run.packing import Part
from jaxboost.boosting.run.programs import Program, Signature, Target
from jaxboost.kernels.ops import Backend
from jaxboost.losses.formula import holds_code

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Static = tuple[tuple[str, Hashable], ...]

KEPT_PROGRAMS = 96  # of each stage, so that a long-lived process does not grow


class _Session(NamedTuple):
    target: Target
    pool: BufferPool | None


@dataclasses.dataclass
class _Marks:
    """The arrays that `scratch` and `whole` were called with, while a stage is being compiled."""

    scratch: list[jax.Array]
    whole: list[jax.Array]


# There is a session exactly when stages are called, and not traced.
_session: contextvars.ContextVar[_Session | None] = contextvars.ContextVar("session", default=None)
_marks: contextvars.ContextVar[_Marks | None] = contextvars.ContextVar("marks", default=None)


@contextlib.contextmanager
def running_on(device: jax.Device, backend: Backend) -> Iterator[None]:
    """The block in which one plain fit calls its stages. Their arguments are on this device, or are NumPy arrays."""

    def allocate(like: jax.ShapeDtypeStruct) -> jax.Array:
        without_pool = _Session(programs.target(device, backend, recycles=False), None)
        with _bound(_session, without_pool), _bound(replay.recorder, None):
            return _empty(np.int32(0), shape=like.shape, dtype=like.dtype, backend=backend)

    is_cpu = device.platform == "cpu"  # accelerators pool their memory themselves
    session = _Session(programs.target(device, backend, recycles=is_cpu), BufferPool(allocate) if is_cpu else None)
    with _bound(_session, session):
        yield


def tracing() -> contextlib.AbstractContextManager:
    """The block in which a fit traces its stages, even if a plain fit's callback has started it."""
    return _bound(_session, None)


def stage(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A stage that is kept on disk, unless it is called with a function of the user's."""
    return _Stage(function).call


def packing_stage(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A `stage` of every round, whose small results are handed on as `packing.Part`s."""
    return _Stage(function, packs=True).call


def loss_stage(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A stage that holds the loss. It is compiled for each loss in each process, so it should do little else."""
    return _Stage(function, holds_loss=True).call


def scratch(array: jax.Array) -> jax.Array:
    """Mark a large intermediate value of a stage, outside any of its loops, so that its memory is reused too."""
    if (marks := _marks.get()) is not None:
        marks.scratch.append(array)
    return array


def whole(array: jax.Array) -> jax.Array:
    """Mark a result of a `packing_stage` that is to stay an array of its own, as those that go to the loss should."""
    if (marks := _marks.get()) is not None:
        marks.whole.append(array)
    return array


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """Zeros to pass to stages, made without compiling anything."""
    session = _session.get()
    return jnp.zeros(shape, dtype) if session is None else jax.device_put(np.zeros(shape, dtype), session.target.device)


@dataclasses.dataclass
class _Stage:
    function: Callable
    packs: bool = False
    holds_loss: bool = False

    def __post_init__(self) -> None:
        self._traceable = functools.lru_cache(KEPT_PROGRAMS)(self._trace)
        self._program = functools.lru_cache(KEPT_PROGRAMS)(self._compile)

        @functools.wraps(self.function)
        def call(*args: object, **named: Hashable) -> object:
            leaves, structure = jax.tree_util.tree_flatten(args)
            session = _session.get()
            if session is None:
                shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
                return jax.tree.map(_unfused, self._traceable(structure, shapes, tuple(named.items()))(*leaves))
            if self.holds_loss:  # one program serves, wherever its arguments come from
                leaves = [_unpacked(leaf) if type(leaf) is Part else leaf for leaf in leaves]
            arrays, signature = _arguments(leaves)
            program = self._program(structure, signature, tuple(named.items()), session.target)
            return _run(program, arrays, session)

        self.call: Callable = call

    def _trace(self, structure: PyTreeDef, shapes: tuple, static: Static) -> Callable:
        @functools.wraps(self.function)
        def run(*leaves: jax.Array) -> object:
            with _bound(_marks, None):
                return self.function(*structure.unflatten(leaves), **dict(static))

        return jax.jit(run)

    def _compile(self, structure: PyTreeDef, signature: Signature, static: Static, target: Target) -> Program:
        @functools.wraps(self.function)
        def run(*leaves: jax.Array) -> programs.Traced:
            marks = _Marks([], [])
            with tracing(), _bound(_marks, marks):
                results = self.function(*structure.unflatten(leaves), **dict(static))
            return programs.Traced(results, marks.scratch, marks.whole if self.packs else None)

        name = self.function.__module__, self.function.__qualname__
        key = None if self.holds_loss or holds_code(structure) else repr((name, structure, signature, static))
        return programs.build(run, signature, target, key)


def _arguments(leaves: list) -> tuple[list, Signature]:
    """The arrays to pass, with each packed one once."""
    arrays: list = []
    signature: list = []
    positions: dict[int, int] = {}
    for leaf in leaves:
        if type(leaf) is Part:
            position = positions.setdefault(id(leaf.packed), len(arrays))
            if position == len(arrays):
                arrays.append(leaf.packed)
            signature.append((position, leaf.place))
        else:
            arrays.append(leaf)
            signature.append((leaf.shape, leaf.dtype))
    return arrays, tuple(signature)


def _execute(program: Program, pool: BufferPool | None, arrays: list) -> list[jax.Array]:
    if pool is None or not program.large:
        return program.executable(*arrays)
    results = program.executable(*map(pool.take, program.large.values()), *arrays)
    for position in program.large:
        pool.watch(results[position])
    return results[: program.outputs]


def _run(program: Program, arrays: list, session: _Session) -> object:
    execute = functools.partial(_execute, program, session.pool)
    recorder = replay.recorder.get()
    results = execute(arrays) if recorder is None else recorder.call(execute, arrays, session.target.device)
    packed = results[-1]
    return program.structure.unflatten(
        [results[source] if isinstance(source, int) else Part(packed, source) for source in program.sources]
    )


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


@stage
def _unpacked(part: Result) -> Result:
    return part


@packing_stage
def packed(tree: Result) -> Result:
    """Small arrays that every round reads, as parts of one."""
    return tree
