"""Launching the exact sums by leaf, which `source/sums.py` describes."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.kernels.cuda.geometry import DIGIT_BITS, THREADS
from jaxboost.kernels.cuda.launch import HELD, UNUSED, WORD_BYTES, launch, tiles

_ARRAYS = 3  # that one launch sums, as a round does g, h and the weights
_WARP = 32  # threads that run in step. More copies of a shared sum than these would shorten no queue
_CARRY_DIGITS = 2  # above those of the largest float, for the sum of 2^32 of them
_SMALLER_DIGITS = 3  # in shared memory under those of a tile's largest value, for values down to 2^-48 of it
_MOST_ACCUMULATORS = 2**21  # in one launch, if there are several columns. In float32 they take 350 MB


def leaf_sums(values: Sequence[jax.Array], leaf: jax.Array, leaves: int) -> jax.Array:
    """As `Backend.leaf_sums`. Each sum is exact before it is rounded."""
    most_columns = max(1, _MOST_ACCUMULATORS // (_ARRAYS * leaves))
    dtype = jnp.result_type(*values)
    parts = [
        array[first : first + most_columns].astype(dtype)
        for array in values
        for first in range(0, len(array), most_columns)
    ]
    sums = [_sum_together(parts[first : first + _ARRAYS], leaf, leaves) for first in range(0, len(parts), _ARRAYS)]
    return jnp.concatenate(sums, 1)


def _sum_together(arrays: list[jax.Array], leaf: jax.Array, leaves: int) -> jax.Array:
    dtype = arrays[0].dtype
    info = jnp.finfo(dtype)
    words = dtype.itemsize // WORD_BYTES
    value_digits = 1 + math.ceil(info.nmant / DIGIT_BITS)  # that a significand may touch
    digits = 2 * info.maxexp // DIGIT_BITS - 1 + value_digits + _CARRY_DIGITS
    window = value_digits + _SMALLER_DIGITS
    held = min(leaves, HELD)
    threads_per_leaf = max(1, THREADS // held)
    copies = min(_WARP, 1 << (threads_per_leaf.bit_length() - 1))  # a power of two

    unused = _ARRAYS - len(arrays)
    column_ends = np.cumsum([len(array) for array in arrays] + [0] * unused).tolist()
    columns = column_ends[-1]
    n_rows = len(leaf)
    operands = (*arrays, *[UNUSED] * unused, leaf.astype(np.int32) if leaves > 1 else UNUSED)
    dims = (n_rows, leaves, held, copies, words, info.nmant, digits, value_digits, window, *column_ends)
    zeros = jnp.zeros((columns, leaves, digits + 1, 2), np.int32)  # int64, which JAX may not have
    grid = (tiles(n_rows) * columns, 1, 1)
    (sums,) = launch("leaf_digits", grid, THREADS, held * window * copies + 1, dims, *operands, updates=[zeros])

    accumulators = columns * leaves
    grid = (math.ceil(accumulators / THREADS), 1, 1)
    results = [jax.ShapeDtypeStruct((2, columns, leaves), dtype)]
    dims = (accumulators, words, info.nmant, digits)
    return launch("round_sums", grid, THREADS, 0, dims, updates=[sums], results=results)[1]
