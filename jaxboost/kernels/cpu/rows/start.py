"""`start` on CPU: one pass turns h and g into fixed point, adds them up, and lists the rows of each tile.

A *packed pair* is one int64 with h in its low half and g in its high half. h is never negative, so it never borrows
from g, and one add sums both.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxboost.kernels.cpu.rows.partition import ADDING, IDLE, START, STOP, Rows
from jaxboost.kernels.cpu.runtime.ffi import atomic_add
from jaxboost.kernels.cpu.runtime.language import Array, Task, compiled, empty, flat, zeros
from jaxboost.kernels.cpu.runtime.launch import Kernel, Plan, result, updated
from jaxboost.kernels.ops import COARSE, GOLDEN, GradientPairs

_LANES = 4  # packed pairs in a vector of 256 bits
_MOST_TILES = 64  # each costs every leaf two ranges
_FEWEST_TILE_ROWS = 4096  # fewer would not be worth a task
_CACHED_TILE_ROWS = 32768  # whose list, and the list of those that go right, stay in the second-level cache
_TILES_PER_THREAD = 8  # so that threads finish together
_NOISE_BITS = 24  # as many as a float32 holds exactly
_NOISE_UNIT = 2.0**-_NOISE_BITS


class _Start(NamedTuple):
    gradients: GradientPairs
    totals: jax.Array
    rows: Rows


def start(threads: int, gradients: GradientPairs, leaves: int) -> tuple[Rows, jax.Array]:
    channels, rows = gradients.h.shape
    lanes = 1 if channels == 1 else _LANES
    blocks = -(-channels // lanes)
    worthwhile_tiles = 1 << (rows // (2 * _FEWEST_TILE_ROWS)).bit_length()
    wanted_tiles = max(_TILES_PER_THREAD * threads, rows // _CACHED_TILE_ROWS)
    tiles = min(_MOST_TILES, worthwhile_tiles, wanted_tiles)
    buffers = _Start(
        gradients,
        totals=updated(np.zeros((channels, 2), np.int32)),
        rows=Rows(
            order=result((rows,), np.uint32),
            ranges=result((tiles, leaves, 2, 2), np.int32),
            pairs=result((blocks, rows, lanes, 2), np.int32),
        ),
    )
    buffers = Kernel(_start_tile).launch(Plan(threads, tasks=tiles, nanoseconds=rows), buffers)
    return buffers.rows, buffers.totals


@compiled
def _start_tile(buffers: _Start, task: Task) -> None:
    order: Array = buffers.rows.order
    ranges: Array = buffers.rows.ranges
    blocks, rows, lanes, _ = buffers.rows.pairs.shape
    pairs = flat(buffers.rows.pairs, np.int64)
    first_row = rows * task.number // len(ranges)
    end_row = rows * (task.number + 1) // len(ranges)
    if blocks * lanes == 1:
        any_bits = pairs[first_row:end_row]
        _to_fixed_point(buffers, 0, first_row, any_bits)
    else:
        any_bits = zeros(task, end_row - first_row, np.int64)
        packed = empty(task, end_row - first_row, np.int64)
        for channel in range(blocks * lanes):
            if channel < len(buffers.totals):  # spare lanes repeat the last channel
                _to_fixed_point(buffers, channel, first_row, packed)
            lane = pairs[(channel // lanes * rows + first_row) * lanes + channel % lanes :]
            for row in range(len(packed)):
                lane[row * lanes] = packed[row]
                any_bits[row] |= packed[row]
    first_idle = first_row + _list_rows(any_bits, first_row, order[first_row:end_row])
    root = ranges[task.number, 0]
    root[ADDING, START] = first_row
    root[ADDING, STOP] = first_idle
    root[IDLE, START] = first_idle
    root[IDLE, STOP] = end_row


@compiled
def _to_fixed_point(buffers: _Start, channel: int, first_row: int, packed: Array) -> None:
    """Fill in one channel's packed pairs for the rows from `first_row` on, and add them to its total."""
    gradients = buffers.gradients
    h: Array = gradients.h[channel][first_row:]
    g: Array = gradients.g[channel][first_row:]
    h_scale = gradients.scale[0, channel]
    g_scale = gradients.scale[1, channel]
    first_seed = np.uint32(gradients.seed + first_row)
    real = h.dtype.type
    total = np.int64(0)
    for row in range(len(packed)):
        bits = np.uint32(np.uint32(first_seed + row) * GOLDEN)
        noise = real(np.int32(bits >> (32 - _NOISE_BITS))) * real(_NOISE_UNIT) - real(0.5)
        h_units = h[row] * h_scale
        g_units = g[row] * g_scale
        whole_h = np.int32(np.rint(h_units + (noise if abs(h_units) < real(COARSE) else real(0))))
        whole_g = np.int32(np.rint(g_units + (noise if abs(g_units) < real(COARSE) else real(0))))
        pair = np.int64(np.uint32(whole_h)) | (np.int64(whole_g) << 32)
        packed[row] = pair
        total += pair
    atomic_add(flat(buffers.totals, np.int64), channel, total)


@compiled
def _list_rows(any_bits: Array, first_row: int, order: Array) -> int:
    """List a tile's rows, with the idle ones, whose `any_bits` are 0, last. Returns the count of the others."""
    adding = 0
    for row in range(len(order)):
        order[row] = first_row + row
        adding += any_bits[row] != 0
    if 0 < adding < len(order):
        next_adding = 0
        next_idle = adding
        for row in range(len(order)):
            is_adding = any_bits[row] != 0
            order[next_adding if is_adding else next_idle] = first_row + row
            next_adding += is_adding
            next_idle += not is_adding
    return adding
