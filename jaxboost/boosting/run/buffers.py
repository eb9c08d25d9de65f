"""Letting a stage write its large results into the memory of earlier results that nothing refers to any more.

On a CPU, XLA takes every result from `malloc`, and the system's handing out of fresh pages takes five times as long
as an elementwise pass over them. An array is reused only when the pool holds the last reference to it, so whatever
backtracking, a trial, Ctrl-C or the user still needs is safe without being marked.
"""

import collections
import sys
from collections.abc import Callable

import jax

LARGE_BYTES = 2**17  # glibc's first threshold for taking a block from the system


def _references(items: list, index: int) -> int:
    return sys.getrefcount(items[index])


_UNUSED = _references([object()], 0)


class BufferPool:
    """The large results of one fit's stages, by shape and dtype."""

    def __init__(self, allocate: Callable[[jax.ShapeDtypeStruct], jax.Array]) -> None:
        self._allocate = allocate
        self._arrays: dict[tuple, list[jax.Array]] = collections.defaultdict(list)

    def take(self, like: jax.ShapeDtypeStruct) -> jax.Array:
        """An array to donate, with any contents."""
        arrays = self._arrays[like.shape, like.dtype]
        for index in reversed(range(len(arrays))):  # the latest is the likeliest to be in the processor's cache
            if _references(arrays, index) == _UNUSED:
                return arrays.pop(index)
        return self._allocate(like)

    def watch(self, array: jax.Array) -> None:
        self._arrays[array.shape, array.dtype].append(array)
