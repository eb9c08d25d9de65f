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
    typing: Any, cells: Any, zero: Any, codes: Any, at: Any, features: Any, stats: Any, row: Any, lanes: Any
) -> Any:
    """`cells[zero[f] + codes[at + f]] += stats[row]` for f below `features`: even, or at least `HALF`.

    `cells` and `stats` are flat int64 arrays with rows of `len(lanes)`, which are added as one vector.
    For uint8 codes `zero[f]` must be `f * STRIDE`, which then costs no load.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def element(argument: int, index: Any, length: int = 1) -> Any:
            array = context.make_array(signature.args[argument])(context, builder, args[argument])
            index = builder.mul(index, _WORD(length))
            if context.enable_boundscheck:
                cgutils.do_boundscheck(context, builder, builder.add(index, _WORD(length - 1)), array.nitems)
            place = builder.gep(array.data, [index])
            return place if length == 1 else builder.bitcast(place, ir.VectorType(_WORD, length).as_pointer())

        stat = builder.load(element(5, args[6], len(lanes)), align=8)
        for pair in range(0, HALF, 2):
            with builder.if_then(builder.icmp_unsigned(">", args[4], _WORD(pair)), likely=True):
                two_codes = [builder.load(element(2, builder.add(args[3], _WORD(f)))) for f in (pair, pair + 1)]
                for f, code in enumerate(two_codes, pair):
                    first = _WORD(f * STRIDE) if codes.dtype == types.uint8 else builder.load(element(1, _WORD(f)))
                    cell = element(0, builder.add(builder.zext(code, _WORD), first), len(lanes))
                    builder.store(builder.add(builder.load(cell, align=8), stat), cell, align=8)

    return types.void(cells, zero, codes, types.uint64, types.uint64, stats, types.uint64, lanes), emit
