"""Histograms of a group of columns that each hold one *common* value in most rows, such as the code of zero.

Only the other values are added up. The common one gets what is left of the rows' total, so the sums are the same.
"""

from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir

from jaxboost.kernels.cpu.histogram.adders import ROWS_AHEAD, SPARSE, Run, add_to
from jaxboost.kernels.cpu.histogram.columns import Columns
from jaxboost.kernels.cpu.runtime.emit import Function, element, load_word, prefetch
from jaxboost.kernels.cpu.runtime.ffi import address, call
from jaxboost.kernels.cpu.runtime.language import INT, WORD, Array, Task, compiled
from jaxboost.kernels.cpu.runtime.pool import emitted_function
from jaxboost.kernels.layout import GROUP

_SAMPLE_ROWS = 32
_SAMPLE_STEPS = _SAMPLE_ROWS + _SAMPLE_ROWS // 8  # the sample ends before the last eighth, which may be padding
# The measured costs of a row and of each uncommon value in it, in adds of the dense loop.
_ROW_COST = 4
_VALUE_COST = 3


@compiled
def find_common(codes: Array, columns: int, common: Array, votes: Array) -> bool:
    """Set each column's majority value in a sample of (rows, `GROUP`) codes, and say whether skipping it pays.

    This is Boyer and Moore's vote. `votes` is room for a small number for each column.
    """
    step = len(codes) // _SAMPLE_STEPS
    for column in range(GROUP):
        votes[column] = 0
    for sample in range(_SAMPLE_ROWS):
        row = codes[sample * step]
        for column in range(GROUP):
            value = row[column]
            leader = common[column]
            if votes[column] == 0:
                leader = value
            votes[column] += 1 if leader == value else -1
            common[column] = leader
    uncommon = 0
    for sample in range(_SAMPLE_ROWS):
        row = codes[sample * step]
        for column in range(GROUP):
            uncommon += row[column] != common[column]
    return _ROW_COST * _SAMPLE_ROWS + _VALUE_COST * uncommon < columns * _SAMPLE_ROWS


class _Request(NamedTuple):
    """As that of the other adders, for the values that differ from `common`, and for one row at least.

    The columns are those whose bits are set in `wanted`. All rows are added to `total`. `items` has a word for each.
    """

    sums: int
    first_entry_of: int
    codes: int
    common: int
    wanted: int
    pairs: int
    rows: int
    row_count: int
    total: int
    items: int


@compiled
def add_run(task: Task, run: Run, columns: Columns, sums: Array, common: Array, items: Array) -> None:
    """Add the uncommon values, and keep the rows' total in the entry after the last column's."""
    wanted = 0
    for at in range(len(columns.listed)):
        wanted |= 1 << columns.listed[at]
    request = _Request(
        sums=address(sums),
        first_entry_of=address(columns.first_entry_of),
        codes=address(run.codes),
        common=address(common),
        wanted=wanted,
        pairs=address(run.pairs),
        rows=address(run.rows),
        row_count=len(run.rows),
        total=address(sums[columns.entries]),
        items=address(items),
    )
    call(emitted_function(task, SPARSE), request)


@compiled
def add_common(by_value: Array, total: Array, common: int) -> None:
    """Complete one column's (values, lanes) sums, given the (lanes,) total."""
    for lane in range(len(total)):
        rest = total[lane]
        for value in range(len(by_value)):
            rest -= by_value[value, lane]
        by_value[common, lane] += rest


def emit_adder(module: ir.Module, code: ir.IntType, entry: ir.Type) -> None:
    """Add `SPARSE` to a module.

    A loop over each row's uncommon values would end unpredictably. So rows are listed as *items*, with the row in the
    high half of a word and a mask of its uncommon columns in the low half. Each pass over the list adds one value of
    every row, and drops the rows that are done.
    """
    function = Function(module, SPARSE, _Request)
    builder = function.builder
    request = function.request
    row_codes = ir.VectorType(code, GROUP)
    common = builder.load(element(builder, request.common, WORD(0), row_codes), align=1)

    def pairs_of(row: ir.Value) -> ir.Value:
        return builder.load(element(builder, request.pairs, row, entry), align=8)

    def list_row(at: ir.Value, total: ir.Value) -> tuple[ir.Value, ir.Value]:
        later_row = load_word(builder, request.rows, builder.add(at, WORD(ROWS_AHEAD)), INT)
        prefetch(builder, element(builder, request.codes, later_row, row_codes))
        prefetch(builder, element(builder, request.pairs, later_row, entry))
        row = load_word(builder, request.rows, at, INT)
        values = builder.load(element(builder, request.codes, row, row_codes), align=1)
        uncommon = builder.bitcast(builder.icmp_unsigned("!=", values, common), INT)
        mask = builder.and_(builder.zext(uncommon, WORD), request.wanted)
        return builder.or_(builder.shl(row, WORD(INT.width)), mask), builder.add(total, pairs_of(row))

    def add_one_value(at: ir.Value, total: ir.Value) -> tuple[ir.Value, ir.Value]:
        item = load_word(builder, request.items, at)
        row = builder.lshr(item, WORD(INT.width))
        column = builder.cttz(item, ir.IntType(1)(1))
        value = load_word(builder, request.codes, builder.add(builder.mul(row, WORD(GROUP)), column), code)
        first_entry = load_word(builder, request.first_entry_of, column)
        add_to(builder, element(builder, request.sums, builder.add(first_entry, value), entry), pairs_of(row))
        without_lowest_bit = builder.and_(item, builder.sub(item, WORD(1)))
        return without_lowest_bit, total

    total_pointer = element(builder, request.total, WORD(0), entry)
    listed, total = _emit_pass(function, request.row_count, list_row, builder.load(total_pointer, align=8))
    builder.store(total, total_pointer, align=8)

    before = builder.block
    test = builder.append_basic_block()
    body = builder.append_basic_block()
    end = builder.append_basic_block()
    builder.branch(test)
    builder.position_at_end(test)
    remaining = builder.phi(WORD)
    remaining.add_incoming(listed, before)
    builder.cbranch(builder.icmp_signed(">", remaining, WORD(0)), body, end)
    builder.position_at_end(body)
    kept, _ = _emit_pass(function, remaining, add_one_value, total)
    remaining.add_incoming(kept, builder.block)
    builder.branch(test)
    builder.position_at_end(end)
    builder.ret(WORD(0))


def _emit_pass(
    function: Function[_Request],
    count: ir.Value,
    make_item: Callable[[ir.Value, ir.Value], tuple[ir.Value, ir.Value]],
    first_total: ir.Value,
) -> tuple[ir.Value, ir.Value]:
    """A loop of `item, total = make_item(index, total)` for a count above 0, which lists the items that have a mask.

    Returns the length of the list, and the last total.
    """
    builder = function.builder
    before = builder.block
    body = builder.append_basic_block()
    end = builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(WORD)
    kept = builder.phi(WORD)
    total = builder.phi(first_total.type)
    item, next_total = make_item(index, total)
    builder.store(item, element(builder, function.request.items, kept, WORD))
    has_mask = builder.icmp_unsigned("!=", builder.trunc(item, INT), INT(0))
    next_kept = builder.add(kept, builder.zext(has_mask, WORD))
    next_index = builder.add(index, WORD(1))
    for phi, first, later in (index, WORD(0), next_index), (kept, WORD(0), next_kept), (total, first_total, next_total):
        phi.add_incoming(first, before)
        phi.add_incoming(later, body)
    builder.cbranch(builder.icmp_signed("<", next_index, count), body, end)
    builder.position_at_end(end)
    return next_kept, next_total
