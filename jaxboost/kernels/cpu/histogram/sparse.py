"""Histograms of a group of columns that each hold one code in most rows, such as that of zero.

Only the other codes are added up. The common one gets what is left of the rows' total, so the sums are the same.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from jaxboost.kernels.cpu.histogram.adders import (
    AHEAD,
    CELLS,
    CODES,
    COMMON,
    REQUEST,
    ROWS,
    RUN,
    STATS,
    TOTAL,
    WANTED,
    WORK,
    ZERO,
)
from jaxboost.kernels.cpu.runtime.compiler import inner
from jaxboost.kernels.cpu.runtime.emit import WORD, Function, fetch_early
from jaxboost.kernels.cpu.runtime.ffi import call
from jaxboost.kernels.cpu.runtime.pool import emitted
from jaxboost.kernels.layout import GROUP

u64 = np.uint64
_SAMPLE = 32
_ROW_COST, _CODE_COST = 4, 3  # in adds of the dense loop
_INT = ir.IntType(32)


@inner
def find_common(codes: Any, columns: int, common: Any) -> bool:
    """Set each column's majority code in a sample of flat (rows, `GROUP`) codes. Says whether skipping it pays."""
    step, votes, others = u64(len(codes) // GROUP // (_SAMPLE + 4) * GROUP), np.zeros(GROUP, np.int8), 0
    for row in range(u64(_SAMPLE)):  # Boyer and Moore's vote; padding is in the last eighth
        for k in range(u64(GROUP)):
            code = codes[row * step + k]
            common[k] = common[k] if votes[k] else code
            votes[k] += 1 if common[k] == code else -1
    for row in range(u64(_SAMPLE)):
        for k in range(u64(GROUP)):
            others += codes[row * step + k] != common[k]
    return _ROW_COST * _SAMPLE + _CODE_COST * others < columns * _SAMPLE


@inner
def add_run(job: int, request: Any, codes: Any, columns: Any, cells: Any, lanes: int, common: Any) -> None:
    """As `adders.add_run`, for at least one row. Their total goes after the last column's cells."""
    (listed, zero, origin, _), wanted = columns, 0
    for at in range(len(zero) - 1):
        wanted |= 1 << (listed[at] if len(listed) else at)
    request[CELLS], request[TOTAL] = cells.ctypes.data, cells[zero[-1] * lanes :].ctypes.data
    request[CODES], request[COMMON] = codes.ctypes.data, common.ctypes.data
    request[ZERO], request[WANTED] = origin.ctypes.data, wanted
    request[WORK] = request[REQUEST:].ctypes.data
    call(emitted(job, 2), (request.ctypes.data,))


@inner
def add_common(cells: Any, values: int, total: Any, common: int) -> None:
    """Complete one column's (values × lanes) sums, given the (lanes,) total."""
    lanes = u64(len(total))
    for lane in range(lanes):
        rest = total[lane]
        for at in range(lane, u64(values) * lanes, lanes):
            rest -= cells[at]
        cells[u64(common) * lanes + lane] += rest


def adder(module: Any, code: Any, entry: Any) -> Any:
    """As `adders.adders`, for the codes that differ from `common` in the columns whose bits are set in `wanted`.

    Column k's cells start at `zero[k]`, and all rows are added to `total`. `work` has a word for each row.

    A loop over each row's codes would end unpredictably. So rows are listed with a mask of their codes, and each pass
    over the list adds one code of every row and drops the rows that are done.
    """
    function = Function(module, REQUEST)
    builder, place, number, request = function.builder, function.place, function.number, function.request
    line = ir.VectorType(code, GROUP)

    def stat(row: Any) -> Any:
        return builder.load(place(STATS, row, entry), align=8)

    def sift(count: Any, item_at: Any, carried: Any) -> tuple[Any, Any]:
        """For a count above 0, list the items whose masks are not empty. Returns how many, and what was carried."""
        before, body = builder.block, builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        index, kept, so_far = builder.phi(WORD), builder.phi(WORD), builder.phi(entry)
        item, more = item_at(index, so_far)
        builder.store(item, place(WORK, kept, WORD))
        stays = builder.zext(builder.icmp_unsigned("!=", builder.trunc(item, _INT), _INT(0)), WORD)
        following = builder.add(index, WORD(1)), builder.add(kept, stays), more
        for phi, first, later in zip((index, kept, so_far), (WORD(0), WORD(0), carried), following, strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(later, body)
        builder.cbranch(builder.icmp_signed("<", following[0], count), body, after := builder.append_basic_block())
        builder.position_at_end(after)
        return following[1:]

    def list_row(index: Any, total: Any) -> tuple[Any, Any]:
        row, later = number(RUN, index, _INT), number(RUN, builder.add(index, WORD(AHEAD)), _INT)
        fetch_early(builder, place(CODES, later, line))
        fetch_early(builder, place(STATS, later, entry))
        differs = builder.icmp_unsigned("!=", builder.load(place(CODES, row, line), align=1), common)
        mask = builder.and_(builder.zext(builder.bitcast(differs, _INT), WORD), request[WANTED])
        return builder.or_(builder.shl(row, WORD(32)), mask), builder.add(total, stat(row))

    def add_code(index: Any, unchanged: Any) -> tuple[Any, Any]:
        item = number(WORK, index)
        row, column = builder.lshr(item, WORD(32)), builder.cttz(item, ir.IntType(1)(1))
        found = number(CODES, builder.add(builder.mul(row, WORD(GROUP)), column), code)
        cell = place(CELLS, builder.add(number(ZERO, column), found), entry)
        builder.store(builder.add(builder.load(cell, align=8), stat(row)), cell, align=8)
        return builder.and_(item, builder.sub(item, WORD(1))), unchanged

    common, total_at = builder.load(place(COMMON, WORD(0), line), align=1), place(TOTAL, WORD(0), entry)
    listed, total = sift(request[ROWS], list_row, builder.load(total_at, align=8))
    builder.store(total, total_at, align=8)
    before, (head, body, end) = builder.block, (builder.append_basic_block() for _ in range(3))
    builder.branch(head)
    builder.position_at_end(head)
    left = builder.phi(WORD)
    builder.cbranch(builder.icmp_signed(">", left, WORD(0)), body, end)
    builder.position_at_end(body)
    left.add_incoming(listed, before)
    left.add_incoming(sift(left, add_code, total)[0], builder.block)
    builder.branch(head)
    builder.position_at_end(end)
    builder.ret(WORD(0))
    return builder.function
