"""Sums of floats over rows."""

from typing import Any

import jax
import numpy as np

from jaxboost.kernels.cpu.compiler import inner, reordered
from jaxboost.kernels.cpu.ffi import DataType, addressed, answered_query, flat, holds, launch, shape
from jaxboost.kernels.cpu.pool import read_ticket, run_tasks, threads_for
from jaxboost.kernels.layout import BLOCK

u64 = np.uint64
_WAYS = 4  # running sums for each leaf, so that neighbouring rows of one leaf do not wait for each other


def leaf_sums(threads: int, values: jax.Array, leaf: jax.Array, leaves: int) -> jax.Array:
    """Summed in float64. The parts depend on the shape alone, so the result does not depend on the threads."""
    parts = max(1, min(64, len(leaf) // max(16384, 16 * leaves)))
    sums, partial = (2, len(values), leaves), (parts, len(values), leaves, 2)
    results = [jax.ShapeDtypeStruct(sums, values.dtype), jax.ShapeDtypeStruct(partial, np.uint32)]
    return launch(_leaf_sums, threads, results, values, leaf if leaves > 1 else leaf[:0])[0]


@reordered
def _add_by_leaf(values: Any, leaf: Any, sums: Any) -> None:
    if len(sums) == _WAYS:
        total = 0.0
        for row in range(u64(len(values))):
            total += values[row]
        sums[0] = total
    whole = u64(len(leaf) // _WAYS * _WAYS)
    for row in range(u64(0), whole, u64(_WAYS)):
        for way in range(u64(_WAYS)):
            sums[u64(leaf[row + way]) * u64(_WAYS) + way] += values[row + way]
    for row in range(whole, u64(len(leaf))):
        sums[u64(leaf[row]) * u64(_WAYS)] += values[row]


@addressed
def _sum_part(ticket: int) -> None:
    frame, _, task = read_ticket(ticket)
    rows, (parts, columns, leaves, _) = shape(frame, 1)[1], shape(frame, 4)
    low, high, origin = rows * (task // columns) // parts, rows * (task // columns + 1) // parts, task % columns * rows
    leaf, sums = flat(frame, 2, np.uint32)[low:high], np.zeros(leaves * _WAYS)
    if holds(frame, 1, DataType.F32.value):
        _add_by_leaf(flat(frame, 1, np.float32)[origin + low : origin + high], leaf, sums)
    else:
        _add_by_leaf(flat(frame, 1, np.float64)[origin + low : origin + high], leaf, sums)
    partial = flat(frame, 4, np.float64)
    for at in range(leaves):
        partial[task * leaves + at] = (
            sums[_WAYS * at] + sums[_WAYS * at + 1] + sums[_WAYS * at + 2] + sums[_WAYS * at + 3]
        )


@inner
def _add_parts(partial: Any, parts: int, out: Any) -> None:
    size = len(out) // 2
    for at in range(size):
        total = 0.0
        for part in range(parts):
            total += partial[part * size + at]
        out[at] = total
        out[size + at] = total - out[at]


def _leaf_sums(frame: int) -> int:
    if answered_query(frame):
        return 0
    parts, columns = shape(frame, 4)[0], shape(frame, 4)[1]
    error = run_tasks(frame, _sum_part(), parts * columns, threads_for(frame, columns * shape(frame, 1)[1] // 2), 0)
    if holds(frame, 1, DataType.F32.value):
        _add_parts(flat(frame, 4, np.float64), parts, flat(frame, 3, np.float32))
    else:
        _add_parts(flat(frame, 4, np.float64), parts, flat(frame, 3, np.float64))
    return error


def moments(threads: int, h: jax.Array, g: jax.Array) -> jax.Array:
    """One pass, where XLA would write each term out and read it back."""
    return launch(_moments, threads, jax.ShapeDtypeStruct((5, len(h), h.shape[1] // BLOCK), h.dtype), h, g)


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


@addressed
def _moments_of_part(ticket: int) -> None:
    frame, parts, part = read_ticket(ticket)
    blocks = shape(frame, 3)[1] * shape(frame, 3)[2]
    first, last = blocks * part // parts, blocks * (part + 1) // parts
    if holds(frame, 1, DataType.F32.value):
        _add_moments(flat(frame, 1, np.float32), flat(frame, 2, np.float32), flat(frame, 3, np.float32), first, last)
    else:
        _add_moments(flat(frame, 1, np.float64), flat(frame, 2, np.float64), flat(frame, 3, np.float64), first, last)


def _moments(frame: int) -> int:
    if answered_query(frame):
        return 0
    threads = threads_for(frame, shape(frame, 1)[0] * shape(frame, 1)[1] // 2)
    return run_tasks(frame, _moments_of_part(), 4 * threads, threads, 4 * threads)
