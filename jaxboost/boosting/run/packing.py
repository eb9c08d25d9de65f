"""Passing a stage's many small results on as parts of one array.

XLA takes a few microseconds for each argument and each result, and a round hands on about 70 small ones. That would
take as long as growing a tree on 10,000 rows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.kernels.layout import Array

_WORD = np.dtype(np.int32)


class Place(NamedTuple):
    """Where an array lies among `total` int32 words."""

    start: int
    stop: int
    total: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def words(self) -> slice:
        return slice(self.start, self.stop)


class Part:
    """Stands for an array in a plain fit. Stages take it as one, and NumPy can read it."""

    __slots__ = ("packed", "place")

    def __init__(self, packed: Array, place: Place) -> None:
        self.packed = packed
        self.place = place

    @property
    def shape(self) -> tuple[int, ...]:
        return self.place.shape

    @property
    def dtype(self) -> np.dtype:
        return self.place.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(read_place(np.asarray(self.packed), self.place), dtype)


def read_place(packed: np.ndarray, place: Place) -> np.ndarray:
    """On the host, from one packed array or a stack of them."""
    words = packed[..., place.words]
    values = words != 0 if place.dtype == bool else words.view(place.dtype)
    return values.reshape(packed.shape[:-1] + place.shape)


def places_for(arrays: Sequence[Array | jax.ShapeDtypeStruct]) -> list[Place]:
    sizes = [_words_of(array.shape, array.dtype) for array in arrays]
    ends = np.cumsum(sizes).tolist()
    return [
        Place(end - size, end, ends[-1], array.shape, array.dtype)
        for array, size, end in zip(arrays, sizes, ends, strict=True)
    ]


def pack(arrays: Sequence[jax.Array]) -> jax.Array:
    """Inside a stage: the arrays' bits, one after another. A boolean takes a word."""
    words = (array.astype(_WORD) if array.dtype == bool else lax.bitcast_convert_type(array, _WORD) for array in arrays)
    return jnp.concatenate([part.ravel() for part in words])


def unpack(packed: jax.Array, place: Place) -> jax.Array:
    words = packed[place.words]
    if place.dtype == bool:
        return words.reshape(place.shape) != 0
    words_each = place.dtype.itemsize // _WORD.itemsize
    return lax.bitcast_convert_type(words.reshape(place.shape + (words_each,) * (words_each > 1)), place.dtype)


def _words_of(shape: tuple[int, ...], dtype: np.dtype) -> int:
    return math.prod(shape) * max(1, dtype.itemsize // _WORD.itemsize)
