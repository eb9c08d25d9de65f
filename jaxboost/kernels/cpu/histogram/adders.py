"""The innermost loop of a histogram, emitted as straight-line code for each count of columns.

Numba neither unrolls nor vectorises it, and even well-predicted branches between columns cost a tenth.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from jaxboost.kernels.cpu.runtime.compiler import inner
from jaxboost.kernels.cpu.runtime.emit import WORD, Function, fetch_early
from jaxboost.kernels.cpu.runtime.ffi import call
from jaxboost.kernels.cpu.runtime.pool import emitted
from jaxboost.kernels.layout import GROUP

STRIDE = 264  # cells from one uint8 column to the next: with a power of two, low codes would share cache sets
HALF = 16  # columns whose cells fill the first-level cache
AHEAD = 32  # prefetch distance in rows
CELLS, ZERO, CODES, WIDTH, COLUMNS, COUNT, STATS, RUN, ROWS, COMMON, WANTED, TOTAL, WORK, REQUEST = range(14)
_INT = ir.IntType(32)


@inner
def add_run(job: int, request: Any, codes: Any, columns: Any, cells: Any, lanes: int, is_scattered: bool) -> None:
    """Two halves keep the cells in cache. Scattered rows of a large table wait for memory, which one pass hides."""
    listed, zero, _, is_small = columns
    count, is_listed = len(zero) - 1, len(listed) > 0
    at_once = (is_small or is_scattered) and not is_listed
    step = HALF if count <= HALF else count // 4 * 4 if at_once else (count + 3) // 4 * 2
    for first in range(0, count, step):
        request[CELLS] = cells[zero[first] * lanes if codes.itemsize == 1 else 0 :].ctypes.data
        request[CODES] = codes[0 if is_listed else first :].ctypes.data
        request[ZERO], request[COLUMNS] = zero[first:].ctypes.data, listed[first:].ctypes.data
        request[COUNT] = min(step, count - first)
        call(emitted(job, int(is_listed)), (request.ctypes.data,))


def adders(module: Any, code: Any, entry: Any) -> list[Any]:
    """`cells[zero[k] + codes[row * width + columns[k]]] += stats[row]`, for `count` columns and the `rows` of `run`.

    The first function takes columns in order, and the second those listed. `count` is at most `HALF`; for the first
    it may be any multiple of 4. For uint8 codes `zero[k]` must be `k * STRIDE`, which costs no load. Both `cells` and
    `stats` hold `entry`, an int64 or a vector of them. `run` holds `AHEAD` more uint32 than it has rows.
    """
    return [_adder(module, code, entry, listed=listed) for listed in (False, True)]


def _adder(module: Any, code: Any, entry: Any, *, listed: bool) -> Any:
    function = Function(module, REQUEST)
    builder, place, number, request = function.builder, function.place, function.number, function.request

    def four_codes(at: Any, k: int) -> list:
        """Loads are what limits the speed, so neighbours come in one word."""
        first = builder.bitcast(place(CODES, builder.add(at, WORD(k)), code), ir.IntType(4 * code.width).as_pointer())
        word = builder.zext(builder.load(first, align=1), WORD)
        return [builder.and_(builder.lshr(word, WORD(j * code.width)), WORD(2**code.width - 1)) for j in range(4)]

    def add_row(index: Any, count: int) -> None:
        row, ahead = number(RUN, index, _INT), number(RUN, builder.add(index, WORD(AHEAD)), _INT)
        fetch_early(builder, place(CODES, builder.mul(ahead, request[WIDTH]), code))
        fetch_early(builder, place(STATS, ahead, entry))
        stat, at = builder.load(place(STATS, row, entry), align=8), builder.mul(row, request[WIDTH])
        for k in range(count):
            if listed:
                found = [number(CODES, builder.add(at, number(COLUMNS, WORD(k))), code)] * 4
            elif k % 4 == 0:
                found = four_codes(at, k)
            origin = WORD(k * STRIDE) if code.width == 8 else number(ZERO, WORD(k))
            cell = place(CELLS, builder.add(found[k % 4], origin), entry)
            builder.store(builder.add(builder.load(cell, align=8), stat), cell, align=8)

    end = builder.append_basic_block()
    jump = builder.switch(request[COUNT], end)
    for count in [*range(1, HALF + 1), *range(HALF + 4, 0 if listed else GROUP + 1, 4)]:
        jump.add_case(WORD(count), block := builder.append_basic_block())
        builder.position_at_end(block)
        with cgutils.for_range(builder, request[ROWS]) as loop:
            add_row(loop.index, count)
        builder.branch(end)
    builder.position_at_end(end)
    builder.ret(WORD(0))
    return builder.function
