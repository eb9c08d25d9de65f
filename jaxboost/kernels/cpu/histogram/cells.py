"""Writing the cells of histograms, as `layout.py` describes them. A histogram is (channels, 2, cells) int32."""

import numpy as np
from llvmlite import ir

from jaxboost.kernels.cpu.cell_ranges import CellRanges
from jaxboost.kernels.cpu.runtime.emit import broadcast
from jaxboost.kernels.cpu.runtime.language import INT, WORD, Array, ArrayValue, compiled, intrinsic

_VECTOR_CELLS = 8  # the int32 values in a vector of 256 bits


@compiled
def write_feature(ranges: CellRanges, feature: int, by_code: Array, histogram: Array) -> None:
    """Unpack one feature's (codes, lanes) sums into its cells, in the channels of one block."""
    start = ranges.start[feature]
    bins = ranges.size[feature]
    for lane in range(len(histogram)):
        h = histogram[lane, 0][start:]
        g = histogram[lane, 1][start:]
        if start >= ranges.numeric_cells:
            for code in range(bins + 1):
                h[code] = by_code[code, lane]
                g[code] = by_code[code, lane] >> 32
            continue
        left = 0
        vector_cells = bins - bins % _VECTOR_CELLS if by_code.shape[1] == 1 else 0
        for cell in range(0, vector_cells, _VECTOR_CELLS):
            left = _cumulate_vector(by_code[1:], cell, left, h, g)
        for cell in range(vector_cells, bins):
            left += by_code[cell + 1, lane]
            h[cell] = left
            g[cell] = left >> 32
        if ranges.cells[feature] > bins:
            missing_h = np.int32(by_code[0, lane])
            missing_g = np.int32(by_code[0, lane] >> 32)
            for cell in range(bins):
                h[bins + cell] = h[cell] + missing_h
            for cell in range(bins):
                g[bins + cell] = g[cell] + missing_g


@intrinsic(np.int64)
def _cumulate_vector(
    builder: ir.IRBuilder, pairs: ArrayValue, first: ir.Value, total: ir.Value, h: ArrayValue, g: ArrayValue
) -> ir.Value:
    """Add `_VECTOR_CELLS` packed pairs to a total, and return it. Each running total is unpacked into h and g.

    LLVM does not vectorise a running total, and single stores limit its speed. This is Hillis and Steele's scan.
    """
    words = ir.VectorType(WORD, _VECTOR_CELLS)
    ints = ir.VectorType(INT, _VECTOR_CELLS)
    sums = builder.load(pairs.pointer(first, words), align=8)
    for distance in 1, 2, 4:
        from_earlier_lane = ints([_VECTOR_CELLS + lane - distance for lane in range(_VECTOR_CELLS)])
        sums = builder.add(sums, builder.shuffle_vector(words(None), sums, from_earlier_lane))
    running = builder.add(sums, broadcast(builder, total, _VECTOR_CELLS))
    high_halves = builder.lshr(running, words([INT.width] * _VECTOR_CELLS))
    builder.store(builder.trunc(running, ints), h.pointer(first, ints), align=4)
    builder.store(builder.trunc(high_halves, ints), g.pointer(first, ints), align=4)
    return builder.add(total, builder.extract_element(sums, INT(_VECTOR_CELLS - 1)))


@compiled
def subtract(ranges: CellRanges, feature: int, end_feature: int, parent: Array, child: Array, sibling: Array) -> None:
    """`sibling = parent - child`, in the cells of a range of features. Those that adjoin are taken in one loop."""
    starts = ranges.start
    lengths = ranges.cells
    while feature < end_feature:
        start = starts[feature]
        stop = start
        while feature < end_feature and starts[feature] == stop:
            stop += lengths[feature]
            feature += 1
        for channel in range(len(sibling)):
            for half in range(2):
                whole = parent[channel, half][start:stop]
                part = child[channel, half][start:stop]
                rest = sibling[channel, half][start:stop]
                for cell in range(len(rest)):
                    rest[cell] = whole[cell] - part[cell]
