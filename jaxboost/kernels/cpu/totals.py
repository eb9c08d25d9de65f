"""Sums of floats over rows: `leaf_sums` and `gradient_sums` on CPU."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from llvmlite import ir

from jaxboost.kernels.cpu.runtime.ffi import word
from jaxboost.kernels.cpu.runtime.language import (
    INT,
    Array,
    ArrayValue,
    Task,
    compiled,
    compiled_with_reordered_sums,
    flat,
    intrinsic,
    zeros,
)
from jaxboost.kernels.cpu.runtime.launch import Kernel, Plan, result
from jaxboost.kernels.cpu.runtime.pool import TASKS
from jaxboost.kernels.layout import BLOCK

_WAYS = 4  # running sums for each leaf, so that neighbouring rows of one leaf do not wait for each other
_LANES = 4  # columns that are summed in one pass: the float64 values in a vector of 256 bits
_MOST_PARTS = 64
_FEWEST_PART_ROWS = 8192  # fewer would not be worth a task
_FEWEST_LEAF_ROWS = _WAYS * _LANES  # on average in a part, or clearing its running sums would cost more than the adds
_ROWS_PER_NANOSECOND = 2
_TASKS_PER_THREAD = 4  # so that threads finish together
_GRADIENT_SUMS = 5


class _LeafSums(NamedTuple):
    """A task sums one *part* of the rows, in up to `_LANES` columns.

    Attributes:
        sums: (2, columns, leaves), as `Backend.leaf_sums` returns them.
        by_part: (parts, columns, leaves) float64, as pairs of uint32, which JAX has at any precision.
        leaf: (rows,), or empty if there is only one.
        values: (some columns, rows) each.
    """

    sums: jax.Array
    by_part: jax.Array
    leaf: jax.Array
    values: list[jax.Array]


def leaf_sums(threads: int, values: Sequence[jax.Array], leaf: jax.Array, leaves: int) -> jax.Array:
    """Summed in float64. The parts depend on the shape alone, so the result does not depend on the threads."""
    rows = len(leaf)
    columns = sum(map(len, values))
    dtype = jnp.result_type(*values)
    parts = max(1, min(_MOST_PARTS, rows // max(_FEWEST_PART_ROWS, _FEWEST_LEAF_ROWS * leaves)))
    passes = -(-columns // _LANES)
    buffers = _LeafSums(
        sums=result((2, columns, leaves), dtype),
        by_part=result((parts, columns, leaves, 2), np.uint32),
        leaf=leaf if leaves > 1 else leaf[:0],
        values=[array.astype(dtype) for array in values],
    )
    plan = Plan(threads, tasks=parts * passes, nanoseconds=passes * rows // _ROWS_PER_NANOSECOND)
    return Kernel(_sum_by_leaf, after=_add_parts).launch(plan, buffers).sums


@compiled
def _sum_by_leaf(buffers: _LeafSums, task: Task) -> None:
    parts, columns, leaves, _ = buffers.by_part.shape
    rows = buffers.values[0].shape[1]
    part = task.number % parts
    start = rows * part // parts
    stop = rows * (part + 1) // parts
    first_column = task.number // parts * _LANES
    count = min(_LANES, columns - first_column)
    by_part = flat(buffers.by_part[part][first_column:], np.float64)
    if len(buffers.leaf) == 0:
        for lane in range(count):
            by_part[lane] = _total(_column(buffers, first_column + lane)[start:stop])
        return
    running = zeros(task, (leaves, _WAYS, _LANES), np.float64)
    _add_by_leaf(buffers, first_column, count, start, stop, flat(running, np.float64))
    for lane in range(count):
        for leaf in range(leaves):
            total = 0.0
            for way in range(_WAYS):
                total += running[leaf, way, lane]
            by_part[lane * leaves + leaf] = total


@compiled
def _column(buffers: _LeafSums, column: int) -> Array:
    index = 0
    while column >= len(buffers.values[index]):
        column -= len(buffers.values[index])
        index += 1
    return buffers.values[index][column]


@compiled_with_reordered_sums
def _total(values: Array) -> float:
    total = 0.0
    for row in range(len(values)):
        total += values[row]
    return total


@compiled
def _add_by_leaf(buffers: _LeafSums, first_column: int, count: int, start: int, stop: int, running: Array) -> None:
    """Add a range of rows to flat (leaves, `_WAYS`, `_LANES`) sums. Spare lanes repeat the last column."""
    leaf: Array = buffers.leaf[start:stop]
    last_column = first_column + count - 1
    first = _column(buffers, first_column)[start:stop]
    second = _column(buffers, min(first_column + 1, last_column))[start:stop]
    third = _column(buffers, min(first_column + 2, last_column))[start:stop]
    fourth = _column(buffers, last_column)[start:stop]
    turns = len(leaf) // _WAYS
    for turn in range(turns):
        for way in range(_WAYS):
            row = turn * _WAYS + way
            at = (leaf[row] * _WAYS + way) * _LANES
            if count == 1:
                running[at] += first[row]
            else:
                _add_vector(running, at, (first[row], second[row], third[row], fourth[row]))
    for row in range(turns * _WAYS, len(leaf)):
        _add_vector(running, leaf[row] * _WAYS * _LANES, (first[row], second[row], third[row], fourth[row]))


@intrinsic(None)
def _add_vector(builder: ir.IRBuilder, sums: ArrayValue, at: ir.Value, values: Sequence[ir.Value]) -> None:
    """Add a tuple of floats to as many float64 sums, in one instruction."""
    terms = ir.VectorType(values[0].type, len(values))(ir.Undefined)
    for lane, value in enumerate(values):
        terms = builder.insert_element(terms, value, INT(lane))
    doubles = ir.VectorType(ir.DoubleType(), len(values))
    pointer = sums.pointer(at, doubles)
    builder.store(builder.fadd(builder.load(pointer, align=8), builder.fpext(terms, doubles)), pointer, align=8)


@compiled
def _add_parts(buffers: _LeafSums, task: Task) -> None:
    rounded = flat(buffers.sums[0], buffers.sums.dtype)
    remainder = flat(buffers.sums[1], buffers.sums.dtype)
    by_part = flat(buffers.by_part, np.float64)
    for at in range(len(rounded)):
        total = 0.0
        for part in range(len(buffers.by_part)):
            total += by_part[part * len(rounded) + at]
        rounded[at] = total
        remainder[at] = total - rounded[at]


class _GradientSums(NamedTuple):
    h: jax.Array
    g: jax.Array
    sums: jax.Array


def gradient_sums(threads: int, h: jax.Array, g: jax.Array) -> jax.Array:
    """One pass, where XLA would write each term out and read it back."""
    channels, rows = h.shape
    buffers = _GradientSums(h, g, sums=result((_GRADIENT_SUMS, channels, rows // BLOCK), h.dtype))
    plan = Plan(threads, tasks=_TASKS_PER_THREAD * threads, nanoseconds=h.size // _ROWS_PER_NANOSECOND)
    return Kernel(_sum_gradients).launch(plan, buffers).sums


@compiled_with_reordered_sums
def _sum_gradients(buffers: _GradientSums, task: Task) -> None:
    """A task takes a share of the blocks of rows, counted through all channels."""
    all_h = flat(buffers.h, buffers.h.dtype)
    all_g = flat(buffers.g, buffers.g.dtype)
    sums = flat(buffers.sums, buffers.sums.dtype)
    real = sums.dtype.type
    blocks = len(sums) // _GRADIENT_SUMS
    tasks = word(task.job, TASKS)
    for block in range(blocks * task.number // tasks, blocks * (task.number + 1) // tasks):
        h = all_h[block * BLOCK : min((block + 1) * BLOCK, len(all_h))]
        g = all_g[block * BLOCK :]
        total_h = real(0)
        total_size = real(0)
        total_squares = real(0)
        size_where_flat = real(0)
        curved_rows = real(0)
        for row in range(len(h)):  # without branches, so that it vectorises
            size = abs(g[row])
            is_curved = real(h[row] > 0)
            total_h += h[row]
            total_size += size
            total_squares += size * size
            size_where_flat += (real(1) - is_curved) * size
            curved_rows += is_curved
        sums[block] = total_h
        sums[blocks + block] = total_size
        sums[2 * blocks + block] = total_squares
        sums[3 * blocks + block] = size_where_flat
        sums[4 * blocks + block] = curved_rows
