"""The innermost step of a histogram, emitted as straight-line code: Numba neither unrolls nor vectorises it."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from jaxboost.kernels.cpu.compiler import intrinsic

STRIDE = 264  # cells from one uint8 feature to the next: with a power of two, low codes would share cache sets
HALF = 16  # features whose cells fill the first-level cache
_WORD = ir.IntType(64)


@intrinsic
def add_row(
    typing: Any,
    cells: Any,
    zero: Any,
    codes: Any,
    at: Any,
    columns: Any,
    first: Any,
    stop: Any,
    stats: Any,
    row: Any,
    lanes: Any,
) -> Any:
    """`cells[zero[k] + codes[at + columns[first + k]]] += stats[row]` for k below `HALF` and `stop - first`.

    The latter is even. `columns` may be None for all in order. `cells` and `stats` are flat int64 arrays with rows of
    `len(lanes)`, which are added as one vector. For uint8 codes `zero[k]` must be `k * STRIDE`, which costs no load.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def element(argument: int, index: Any, length: int = 1) -> Any:
            array = context.make_array(signature.args[argument])(context, builder, args[argument])
            index = builder.mul(index, _WORD(length))
            if context.enable_boundscheck:
                cgutils.do_boundscheck(context, builder, builder.add(index, _WORD(length - 1)), array.nitems)
            place = builder.gep(array.data, [index])
            return place if length == 1 else builder.bitcast(place, ir.VectorType(_WORD, length).as_pointer())

        def code_of(k: int) -> Any:
            column = builder.add(args[5], _WORD(k))
            column = column if columns == types.none else builder.load(element(4, column))
            return builder.zext(builder.load(element(2, builder.add(args[3], column))), _WORD)

        stat = builder.load(element(7, args[8], len(lanes)), align=8)
        for pair in range(0, HALF, 2):
            with builder.if_then(builder.icmp_signed(">", builder.sub(args[6], args[5]), _WORD(pair)), likely=True):
                for k, code in enumerate([code_of(pair), code_of(pair + 1)], pair):
                    origin = _WORD(k * STRIDE) if codes.dtype == types.uint8 else builder.load(element(1, _WORD(k)))
                    cell = element(0, builder.add(code, origin), len(lanes))
                    builder.store(builder.add(builder.load(cell, align=8), stat), cell, align=8)

    return types.void(
        cells, zero, codes, types.uint64, columns, types.int64, types.int64, stats, types.uint64, lanes
    ), emit
