"""The innermost loop of a histogram, emitted as straight-line code: Numba neither unrolls nor vectorises it."""

import contextlib
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from jaxboost.kernels.cpu.compiler import intrinsic

STRIDE = 264  # cells from one uint8 feature to the next: with a power of two, low codes would share cache sets
HALF = 16  # features whose cells fill the first-level cache
AHEAD = 32  # prefetch distance in rows
_WORD, _INT = ir.IntType(64), ir.IntType(32)
_CELLS, _ZERO, _CODES, _WIDTH, _COLUMNS, _STATS, _RUN = range(7)


@intrinsic
def add_rows(
    typing: Any, cells: Any, zero: Any, codes: Any, width: Any, columns: Any, stats: Any, run: Any, lanes: Any
) -> Any:
    """`cells[zero[k] + codes[row * width + columns[k]]] += stats[row]`, for each row of `run` but the last `AHEAD`.

    `zero` has an even length of at most `HALF`. For uint8 codes `zero[k]` must be `k * STRIDE`, which costs no load.
    `columns` may be None for all in order, and is read in fours. `cells` and `stats` are flat int64 arrays with rows
    of `len(lanes)`, which are added as one vector.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def array(argument: int) -> Any:
            return context.make_array(signature.args[argument])(context, builder, args[argument])

        def element(argument: int, index: Any, length: int = 1) -> Any:
            """The address of `length` elements."""
            if context.enable_boundscheck:
                last = builder.add(index, _WORD(length - 1))
                cgutils.do_boundscheck(context, builder, last, array(argument).nitems)
            return builder.gep(array(argument).data, [index])

        def number(argument: int, index: Any) -> Any:
            return builder.zext(builder.load(element(argument, index)), _WORD)

        def vector(argument: int, index: Any) -> Any:
            place = element(argument, builder.mul(index, _WORD(len(lanes))), len(lanes))
            return place if len(lanes) == 1 else builder.bitcast(place, ir.VectorType(_WORD, len(lanes)).as_pointer())

        def four_codes(at: Any, k: int) -> list:
            """Loads are what limits the speed, so neighbours come in one word."""
            if columns != types.none:
                return [number(_CODES, builder.add(at, number(_COLUMNS, _WORD(k + j)))) for j in range(4)]
            bits = codes.dtype.bitwidth
            place = builder.bitcast(element(_CODES, builder.add(at, _WORD(k)), 4), ir.IntType(4 * bits).as_pointer())
            word = builder.zext(builder.load(place, align=1), _WORD)
            return [builder.and_(builder.lshr(word, _WORD(j * bits)), _WORD(2**bits - 1)) for j in range(4)]

        with cgutils.for_range(builder, builder.sub(array(_RUN).nitems, _WORD(AHEAD))) as loop:
            row, ahead = number(_RUN, loop.index), number(_RUN, builder.add(loop.index, _WORD(AHEAD)))
            _prefetch(builder, element(_CODES, builder.mul(ahead, args[_WIDTH])))
            _prefetch(builder, vector(_STATS, ahead))
            stat, at = builder.load(vector(_STATS, row), align=8), builder.mul(row, args[_WIDTH])
            with contextlib.ExitStack() as nested:
                for k in range(HALF):
                    if k and k % 2 == 0:
                        more = builder.icmp_signed(">", array(_ZERO).nitems, _WORD(k))
                        nested.enter_context(builder.if_then(more, likely=True))
                    if k % 4 == 0:
                        found = four_codes(at, k)
                    origin = _WORD(k * STRIDE) if codes.dtype == types.uint8 else number(_ZERO, _WORD(k))
                    cell = vector(_CELLS, builder.add(found[k % 4], origin))
                    builder.store(builder.add(builder.load(cell, align=8), stat), cell, align=8)

    return types.void(cells, zero, codes, types.int64, columns, stats, run, lanes), emit


def _prefetch(builder: Any, address: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
    function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
    builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), _INT(0), _INT(3), _INT(1)])
