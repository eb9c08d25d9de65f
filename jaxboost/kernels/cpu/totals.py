"""Sums of floats over rows."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from jaxboost.kernels.cpu.runtime.compiler import inner, intrinsic, reordered
from jaxboost.kernels.cpu.runtime.emit import places
from jaxboost.kernels.cpu.runtime.ffi import flat, shape, word
from jaxboost.kernels.cpu.runtime.launch import Kernel
from jaxboost.kernels.cpu.runtime.pool import TASKS
from jaxboost.kernels.layout import BLOCK

u64 = np.uint64
_WAYS = 4  # running sums for each leaf, so that neighbouring rows of one leaf do not wait for each other
_COLUMNS = 4  # summed in one pass
_ARRAYS, _LEAF, _VALUES = range(1, 4)  # the buffers of `leaf_sums`: the last is the first of so many arrays


def leaf_sums(threads: int, values: Sequence[jax.Array], leaf: jax.Array, leaves: int) -> jax.Array:
    """Summed in float64. The parts depend on the shape alone, so the result does not depend on the threads."""
    parts, columns = max(1, min(64, len(leaf) // max(8192, 16 * leaves))), sum(map(len, values))
    sums, partial = (2, columns, leaves), (parts, columns, leaves, 2)
    results = [jax.ShapeDtypeStruct(sums, dtype := jnp.result_type(*values)), jax.ShapeDtypeStruct(partial, np.uint32)]
    operands = np.int32(len(values)), leaf if leaves > 1 else leaf[:0], *(part.astype(dtype) for part in values)
    passes = -(-columns // _COLUMNS)
    plan = threads, parts * passes, passes * len(leaf) // 2
    return Kernel(_sum_by_leaf, dtype, after=_add_parts).launch(plan, results, *operands)[0]


@intrinsic
def _add_together(typing: Any, sums: Any, at: Any, values: Any) -> Any:
    """Add a tuple of floats to as many float64 sums, as one vector."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        wide = ir.VectorType(ir.DoubleType(), len(values))
        terms = ir.VectorType(args[2].type.element, len(values))(ir.Undefined)
        for k, value in enumerate(cgutils.unpack_tuple(builder, args[2])):
            terms = builder.insert_element(terms, value, ir.IntType(32)(k))
        place = places(context, builder, signature, args)(0, args[1], wide)
        builder.store(builder.fadd(builder.load(place, align=8), builder.fpext(terms, wide)), place, align=8)

    return types.void(sums, types.uint64, values), emit


@inner
def _column(frame: int, column: int, low: int, high: int, dtype: Any) -> Any:
    buffer = _VALUES
    while column >= shape(frame, buffer)[0]:
        buffer, column = buffer + 1, column - shape(frame, buffer)[0]
    return flat(frame, buffer, dtype)[column * shape(frame, buffer)[1] :][low:high]


@reordered
def _add_by_leaf(frame: int, first: int, count: int, low: int, high: int, dtype: Any, sums: Any) -> None:
    """Add up to `_COLUMNS` columns to (leaves, `_WAYS`, `_COLUMNS`) sums."""
    leaf, last = flat(frame, _LEAF, np.uint32)[low:high], first + count - 1
    a, b = _column(frame, first, low, high, dtype), _column(frame, min(first + 1, last), low, high, dtype)
    c, d = _column(frame, min(first + 2, last), low, high, dtype), _column(frame, last, low, high, dtype)
    if not len(leaf):
        for column in range(count):
            values, total = _column(frame, first + column, low, high, dtype), 0.0
            for row in range(u64(len(values))):
                total += values[row]
            sums[column] = total
    whole = u64(len(leaf) // _WAYS * _WAYS)
    for start in range(u64(0), whole, u64(_WAYS)):
        for way in range(u64(_WAYS)):
            row = start + way
            at = (u64(leaf[row]) * u64(_WAYS) + way) * u64(_COLUMNS)
            if count == 1:
                sums[at] += a[row]
            else:
                _add_together(sums, at, (a[row], b[row], c[row], d[row]))
    for row in range(whole, u64(len(leaf))):
        _add_together(sums, u64(leaf[row]) * u64(_WAYS * _COLUMNS), (a[row], b[row], c[row], d[row]))


def _sum_by_leaf(frame: int, job: int, task: int, dtype: Any) -> bool:
    results = _VALUES + flat(frame, _ARRAYS, np.int32)[0]
    rows, (parts, columns, leaves, _) = shape(frame, _VALUES)[1], shape(frame, results + 1)
    part, first = task % parts, task // parts * _COLUMNS
    low, high, count = rows * part // parts, rows * (part + 1) // parts, min(_COLUMNS, columns - first)
    sums = np.zeros((leaves * _WAYS + 1) * _COLUMNS)
    sums = sums[-(np.int64(sums.ctypes.data) >> 3) % _COLUMNS :]
    _add_by_leaf(frame, first, count, low, high, dtype, sums)
    partial = flat(frame, results + 1, np.float64)[(part * columns + first) * leaves :]
    for column in range(u64(count)):
        for at in range(u64(leaves)):
            total = 0.0
            for way in range(u64(_WAYS)):
                total += sums[(at * u64(_WAYS) + way) * u64(_COLUMNS) + column]
            partial[column * u64(leaves) + at] = total
    return True


def _add_parts(frame: int, job: int, _: int, dtype: Any) -> bool:
    results = _VALUES + flat(frame, _ARRAYS, np.int32)[0]
    out, partial, parts = (
        flat(frame, results, dtype),
        flat(frame, results + 1, np.float64),
        shape(frame, results + 1)[0],
    )
    size = len(out) // 2
    for at in range(size):
        total = 0.0
        for part in range(parts):
            total += partial[part * size + at]
        out[at] = total
        out[size + at] = total - out[at]
    return True


def gradient_sums(threads: int, h: jax.Array, g: jax.Array) -> jax.Array:
    """One pass, where XLA would write each term out and read it back."""
    result = jax.ShapeDtypeStruct((5, len(h), h.shape[1] // BLOCK), h.dtype)
    return Kernel(_moments_of_part, h.dtype).launch((threads, 4 * threads, h.size // 2), result, h, g)


@reordered
def _add_moments(h: Any, g: Any, out: Any, first: int, last: int) -> None:
    blocks, zero, one = len(h) // BLOCK, h.dtype.type(0), h.dtype.type(1)
    for block in range(first, last):
        own_h, own_g = h[block * BLOCK : (block + 1) * BLOCK], g[block * BLOCK : (block + 1) * BLOCK]
        curvature = size = squares = unmet = rows = zero
        for row in range(u64(len(own_h))):  # without branches, so that it vectorises
            pull, is_curved = abs(own_g[row]), h.dtype.type(own_h[row] > 0)
            curvature, size, squares = curvature + own_h[row], size + pull, squares + pull * pull
            unmet, rows = unmet + (one - is_curved) * pull, rows + is_curved
        for index, total in enumerate((curvature, size, squares, unmet, rows)):
            out[index * blocks + block] = total


def _moments_of_part(frame: int, job: int, part: int, dtype: Any) -> bool:
    blocks, parts = shape(frame, 3)[1] * shape(frame, 3)[2], word(job, TASKS)
    first, last = blocks * part // parts, blocks * (part + 1) // parts
    _add_moments(flat(frame, 1, dtype), flat(frame, 2, dtype), flat(frame, 3, dtype), first, last)
    return True
