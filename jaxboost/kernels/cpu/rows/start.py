"""`start` on CPU: one pass turns h and g into fixed point, adds them up, and lists the rows of each tile."""

from typing import Any

import jax
import numpy as np

from jaxboost.kernels.cpu.rows.partition import LANES, Rows
from jaxboost.kernels.cpu.runtime.compiler import inner
from jaxboost.kernels.cpu.runtime.ffi import atomic_add, flat, shape
from jaxboost.kernels.cpu.runtime.launch import Kernel
from jaxboost.kernels.ops import COARSE, GOLDEN, GradientPairs

u64 = np.uint64
_H, _G, _SCALE, _SEED, _TOTALS, _ORDER, _BOUNDS, _STATS = range(2, 10)  # the buffers of the call


def start(threads: int, stats: GradientPairs, leaves: int) -> tuple[Rows, jax.Array]:
    channels, rows = stats.h.shape
    lanes = 1 if channels == 1 else LANES
    tiles = min(64, 1 << (rows // 8192).bit_length(), max(8 * threads, rows // 32768))
    zeros = np.zeros((channels, 2), np.int32)
    shapes = zeros.shape, (rows,), (tiles, leaves, 2, 2), (-(-channels // lanes), rows, lanes, 2)
    results = [jax.ShapeDtypeStruct(size, np.int32) for size in shapes]
    totals, *found = Kernel(_start_tile, stats.h.dtype).launch(
        (threads, tiles, rows), results, zeros, *stats, aliases=(0,)
    )
    return Rows(*found), totals


@inner
def _round(frame: int, dtype: Any, channel: int, low: int, packed: Any) -> None:
    """One channel of the rows from `low` on, with h in the low words and g in the high ones."""
    (channels, rows), seed, scale = shape(frame, _H), flat(frame, _SEED, np.int32)[0], flat(frame, _SCALE, dtype)
    h, g = flat(frame, _H, dtype)[channel * rows + low :], flat(frame, _G, dtype)[channel * rows + low :]
    h_scale, g_scale, first, total = scale[channel], scale[channels + channel], np.uint32(seed + low), 0
    for row in range(u64(len(packed))):
        bits = np.uint32(np.uint32(first + row) * GOLDEN)
        noise = dtype(np.int32(bits >> np.uint32(8))) * dtype(2.0**-24) - dtype(0.5)
        own_h, own_g = h[row] * h_scale, g[row] * g_scale
        whole_h = np.int32(np.rint(own_h + (noise if abs(own_h) < dtype(COARSE) else dtype(0))))
        whole_g = np.int32(np.rint(own_g + (noise if abs(own_g) < dtype(COARSE) else dtype(0))))
        packed[row] = np.int64(np.uint32(whole_h)) | np.int64(whole_g) << 32
        total += packed[row]
    atomic_add(flat(frame, _TOTALS, np.int64), channel, total)


def _start_tile(frame: int, job: int, tile: int, dtype: Any) -> bool:
    order, bounds, stats = (
        flat(frame, _ORDER, np.uint32),
        flat(frame, _BOUNDS, np.uint32),
        flat(frame, _STATS, np.int64),
    )
    channels, tiles, (blocks, rows, lanes, _) = shape(frame, _H)[0], shape(frame, _BOUNDS)[0], shape(frame, _STATS)
    low, high = rows * tile // tiles, rows * (tile + 1) // tiles
    packed = adds = stats[low:high]
    if lanes > 1:
        packed, adds = np.zeros(high - low, np.int64), np.zeros(high - low, np.int64)
    for channel in range(blocks * lanes):  # spare lanes repeat the last channel
        if channel < channels:
            _round(frame, dtype, channel, low, packed)
        target = stats[(channel // lanes * rows + low) * lanes + channel % lanes :]
        for row in range(u64(len(packed) if lanes > 1 else 0)):
            target[row * u64(lanes)] = packed[row]
            adds[row] |= packed[row]
    own, adding = order[low:high], u64(0)
    for row in range(u64(len(own))):
        own[row], adding = u64(low) + row, adding + u64(adds[row] != 0)
    if 0 < adding < len(own):
        left, right = u64(0), adding
        for row in range(u64(len(own))):
            is_adding = u64(adds[row] != 0)
            own[left if is_adding else right] = u64(low) + row
            left, right = left + is_adding, right + u64(1) - is_adding
    root, middle = 4 * tile * shape(frame, _BOUNDS)[1], low + np.int64(adding)
    bounds[root], bounds[root + 1], bounds[root + 2], bounds[root + 3] = low, middle, middle, high
    return True
