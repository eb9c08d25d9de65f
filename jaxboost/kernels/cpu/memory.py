"""Two things that XLA will not do when asked: leave memory unwritten, and copy a slice rather than fuse it."""

import jax
import numpy as np

from jaxboost.kernels.cpu.ffi import answered_query, flat, launch, shape


def empty(threads: int, size: tuple[int, ...], after: jax.Array) -> jax.Array:
    """XLA fills even `jnp.empty` with zeros, which costs more than a deep tree's live nodes do."""
    return launch(_empty, threads, jax.ShapeDtypeStruct(size, np.int32), after)


def _empty(frame: int) -> int:
    answered_query(frame)
    return 0


def take(threads: int, array: jax.Array, first: jax.Array, size: int) -> jax.Array:
    return launch(_take, threads, jax.ShapeDtypeStruct((size, *array.shape[1:]), array.dtype), array, first)


def _take(frame: int) -> int:
    if answered_query(frame):
        return 0
    source, target = flat(frame, 1, np.int32), flat(frame, 3, np.int32)
    source = source[len(source) // shape(frame, 1)[0] * flat(frame, 2, np.int32)[0] :]
    for at in range(np.uint64(min(len(source), len(target)))):
        target[at] = source[at]
    return 0
