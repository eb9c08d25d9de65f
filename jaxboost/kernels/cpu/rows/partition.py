"""Which rows are in which leaf, kept as index lists so that a split reads only its own rows.

Rows are cut into tiles, and each tile keeps its part of `order` grouped by leaf, so tiles split in parallel and stay
in cache. `bounds[tile, leaf]` holds two ranges of `order`: rows that add to sums, and rows whose h and g are all 0
(padding, and rows left out of a sample), which follow the splits but are never summed.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxboost.kernels.cpu.rows.simd import EIGHT, HAS_SIMD_PARTITION, in_range, partition_vector
from jaxboost.kernels.cpu.runtime.compiler import inner
from jaxboost.kernels.cpu.runtime.emit import prefetch
from jaxboost.kernels.cpu.runtime.ffi import flat, shape
from jaxboost.kernels.cpu.runtime.launch import Kernel
from jaxboost.kernels.layout import Binned
from jaxboost.kernels.ops import Splits

u64 = np.uint64
LANES = 4  # channels that one vector add updates


class Rows(NamedTuple):
    """`order` is (rows,), `bounds` is (tiles, leaves, 2, 2) and `stats` is (blocks of lanes, rows, lanes, 2)."""

    order: jax.Array
    bounds: jax.Array
    stats: jax.Array


def split(threads: int, binned: Binned, rows: Rows, splits: Splits) -> Rows:
    results = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in rows[:2]]
    kernel, plan = Kernel(_split_tile, binned.by_column.dtype), (threads, len(rows.bounds), len(rows.order))
    order, bounds = kernel.launch(plan, results, *rows[:2], binned.by_column, *splits, aliases=(0, 1))
    return Rows(order, bounds, rows.stats)


@inner
def _divide(
    order: Any, low: int, high: int, codes: Any, last_left: int, missing_left: bool, members: Any, right: Any
) -> Any:
    """Move the left rows of `order[low:high]` first, keeping each side ascending. Returns where they end."""
    middle = u64(low)
    if last_left >= 0:
        # Code 0 wraps round to the top when 1 is subtracted.
        shift, whole = u64(not missing_left), u64(low)
        if HAS_SIMD_PARTITION and last_left > 0:
            whole = u64(high) - u64(high - low) % EIGHT
            for at in range(u64(low), whole, EIGHT):
                prefetch(order, at + u64(512))
                prefetch(codes, u64(order[min(at + u64(128), whole - u64(1))]))
                middle += partition_vector(order, right, at, middle, in_range(codes, order, at, shift, last_left))
        for at in range(whole, u64(high)):
            row = order[at]
            order[middle], right[at - middle] = row, row
            middle += u64(u64(codes[row]) - shift < u64(last_left + 1) - shift)
    else:
        for at in range(u64(low), u64(high)):
            row = order[at]
            order[middle], right[at - middle] = row, row
            category = u64(codes[row]) - u64(1)
            bit = members[min(category >> u64(5), u64(len(members) - 1))] >> (category & u64(31)) & u64(1)
            middle += u64(bit) if codes[row] else u64(missing_left)
    for at in range(middle, u64(high)):
        order[at] = right[at - middle]
    return middle


def _split_tile(frame: int, job: int, tile: int, dtype: Any) -> bool:
    order, bounds, leaves = flat(frame, 1, np.uint32), flat(frame, 2, np.uint32), flat(frame, 5, np.int32)
    feature, last_left, missing_left = flat(frame, 6, np.int32), flat(frame, 7, np.int32), flat(frame, 8, np.bool_)
    categories, set_words, rows = flat(frame, 9, np.uint32), shape(frame, 9)[1], len(order)
    right = np.empty(rows // shape(frame, 2)[0] + 1, np.uint32)
    first, by_column = tile * shape(frame, 2)[1], flat(frame, 3, dtype)
    for j in range(flat(frame, 4, np.int32)[0]):
        members = categories[j * set_words : (j + 1) * set_words]
        codes = by_column[feature[j] * rows : (feature[j] + 1) * rows]
        for kind in range(2):
            old, new = 4 * (first + leaves[2 * j]) + 2 * kind, 4 * (first + leaves[2 * j + 1]) + 2 * kind
            middle = _divide(order, bounds[old], bounds[old + 1], codes, last_left[j], missing_left[j], members, right)
            bounds[new], bounds[new + 1], bounds[old + 1] = middle, bounds[old + 1], middle
    return True


def leaf_of_row(threads: int, rows: Rows, leaves: jax.Array) -> jax.Array:
    plan, result = (threads, len(rows.bounds), len(rows.order)), jax.ShapeDtypeStruct(rows.order.shape, np.int32)
    return Kernel(_label_tile).launch(plan, result, *rows[:2], leaves)


def _label_tile(frame: int, job: int, tile: int, _: None) -> bool:
    order, bounds, out = flat(frame, 1, np.uint32), flat(frame, 2, np.uint32), flat(frame, 4, np.int32)
    first = 4 * tile * shape(frame, 2)[1]
    for span in range(2 * flat(frame, 3, np.int32)[0]):
        for at in range(u64(bounds[first + 2 * span]), u64(bounds[first + 2 * span + 1])):
            out[order[at]] = span // 2
    return True
