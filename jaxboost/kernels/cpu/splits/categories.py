"""Summing a categorical feature's cells in the order of their keys. Keys are given as the bits of float32 values.

An *item* is an int64 with a key's rank among all floats in its high half, and the key's cell in its low half. Deep in a
tree most keys are 0. Those are not sorted: one item, whose cell lies past the last, stands for them all.
"""

import numpy as np

from jaxboost.kernels.cpu.runtime.language import Array, compiled

CELL_MASK = 2**32 - 1
RADIX = 256  # the digits of the sort are bytes
_MAGNITUDE_MASK = 2**31 - 1
_FEWEST_FOR_RADIX_SORT = 48  # below this, insertion is quicker


@compiled
def sorted_items(keys: Array, room: Array, counts: Array) -> Array:
    """The items in ascending order, within a (2, more than the keys) `room`. `counts` is room for `RADIX` numbers."""
    items = room[0]
    items[0] = len(keys)
    count = 1
    for cell in range(len(keys)):
        items[count] = cell
        count += keys[cell] & _MAGNITUDE_MASK != 0
    for at in range(1, count):
        bits = np.int64(keys[items[at]])
        rank = bits ^ _MAGNITUDE_MASK if bits < 0 else bits
        items[at] |= rank << 32
    if count < _FEWEST_FOR_RADIX_SORT:
        _insertion_sort(items[:count])
    else:
        _radix_sort(items[:count], room[1][:count], counts)
    return items[:count]


@compiled
def _insertion_sort(items: Array) -> None:
    for unsorted in range(1, len(items)):
        item = items[unsorted]
        at = unsorted
        while at > 0 and items[at - 1] > item:
            items[at] = items[at - 1]
            at -= 1
        items[at] = item


@compiled
def _radix_sort(items: Array, spare: Array, counts: Array) -> None:
    """By the high halves, a byte at a time. The passes are even in number, so they end in `items`."""
    for shift in range(32, 64, 8):
        sign_flip = RADIX // 2 if shift == 56 else 0
        for digit in range(RADIX):
            counts[digit] = 0
        for at in range(len(items)):
            counts[((items[at] >> shift) & (RADIX - 1)) ^ sign_flip] += 1
        before = 0
        for digit in range(RADIX):
            count = counts[digit]
            counts[digit] = before
            before += count
        for at in range(len(items)):
            item = items[at]
            digit = ((item >> shift) & (RADIX - 1)) ^ sign_flip
            spare[counts[digit]] = item
            counts[digit] += 1
        items, spare = spare, items


@compiled
def cumulate(sums: Array, keys: Array, items: Array, ordered: Array) -> None:
    """For each of the sorted items, write the sum of the cells whose key is at most its own."""
    at_zero = np.int32(0)
    for cell in range(len(keys)):
        value = sums[cell]
        at_zero = np.int32(at_zero + (value if keys[cell] & _MAGNITUDE_MASK == 0 else np.int32(0)))
    running = np.int64(0)
    for at in range(len(items)):
        cell = items[at] & CELL_MASK
        running += at_zero if cell == len(keys) else sums[cell]
        ordered[at] = running
    for at in range(len(items) - 1, 0, -1):
        if items[at - 1] >> 32 == items[at] >> 32:
            ordered[at - 1] = ordered[at]
