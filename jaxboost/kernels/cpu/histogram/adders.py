"""The innermost loop of a histogram, emitted as straight-line code for each count of columns.

Numba neither unrolls nor vectorises it, and even well-predicted branches between columns cost a tenth.
An *adder* takes a *run* of rows, and adds each row's packed pairs to the entry of its value in each column.
"""

from typing import NamedTuple

from llvmlite import ir

from jaxboost.kernels.cpu.histogram.columns import BYTE_COLUMN_ENTRIES, Columns
from jaxboost.kernels.cpu.runtime.emit import Function, element, for_range, load_word, prefetch
from jaxboost.kernels.cpu.runtime.ffi import address, call
from jaxboost.kernels.cpu.runtime.language import INT, WORD, Array, Task, compiled
from jaxboost.kernels.cpu.runtime.pool import emitted_function
from jaxboost.kernels.layout import GROUP

IN_ORDER, LISTED, SPARSE = range(3)  # the emitted functions of the histogram kernel
ROWS_AHEAD = 32  # how early a row's codes and pairs are prefetched
_CACHED_COLUMNS = 16  # whose entries fill a first-level cache of 32 KiB
_CODES_PER_LOAD = 4  # loads are what limits the speed


class Run(NamedTuple):
    """Some rows of a leaf, and what is read of them.

    Attributes:
        rows: (rows,) uint32. The memory after them holds `ROWS_AHEAD` more, of any value.
        codes: (all rows, width), one group of `Binned.by_row`.
        pairs: (all rows, lanes, 2), one block of `Rows.pairs`.
    """

    rows: Array
    codes: Array
    pairs: Array


class _Request(NamedTuple):
    """`sums[first_entry[k] + codes[row, listed[k]]] += pairs[row]`, for `columns` values of k and all `rows`.

    Arrays are given by their addresses. `IN_ORDER` takes `listed[k]` to be k. For uint8 codes, `first_entry[k]` is
    taken to be `k * BYTE_COLUMN_ENTRIES`, which costs no load. `columns` is at most `_CACHED_COLUMNS`, or for
    `IN_ORDER` any multiple of `_CODES_PER_LOAD` up to `GROUP`.
    """

    sums: int
    first_entry: int
    codes: int
    width: int
    listed: int
    columns: int
    pairs: int
    rows: int
    row_count: int


@compiled
def add_run(task: Task, run: Run, columns: Columns, sums: Array, is_scattered: bool) -> None:
    """Many columns are added in two halves, which keeps their sums in cache.

    Scattered rows of a large table wait for memory instead, and one pass waits only once.
    """
    count = len(columns.listed)
    is_in_order = count == len(columns.first_entry_of)
    fits_in_cache = columns.values * sums.shape[1] < _CACHED_COLUMNS * BYTE_COLUMN_ENTRIES
    if count <= _CACHED_COLUMNS:
        step = _CACHED_COLUMNS
    elif is_in_order and (fits_in_cache or is_scattered):
        step = min(GROUP, count - count % _CODES_PER_LOAD)
    else:  # half, rounded up to even, so that no load of codes passes the row's end
        step = min(_CACHED_COLUMNS, (count + 3) // 4 * 2)
    adder = emitted_function(task, IN_ORDER if is_in_order else LISTED)
    for first in range(0, count, step):
        request = _Request(
            sums=address(sums[columns.first_entry[first] :] if run.codes.itemsize == 1 else sums),
            first_entry=address(columns.first_entry[first:]),
            codes=address(run.codes[0][first:] if is_in_order else run.codes[0]),
            width=run.codes.shape[1],
            listed=address(columns.listed[first:]),
            columns=min(step, count - first),
            pairs=address(run.pairs),
            rows=address(run.rows),
            row_count=len(run.rows),
        )
        call(adder, request)


def emit_adder(module: ir.Module, index: int, code: ir.IntType, entry: ir.Type) -> None:
    """Add `IN_ORDER` or `LISTED` to a module. An entry is an int64, or a vector of them."""
    function = Function(module, index, _Request)
    builder = function.builder
    request = function.request
    counts = list(range(1, _CACHED_COLUMNS + 1))
    if index == IN_ORDER:
        counts += range(_CACHED_COLUMNS + _CODES_PER_LOAD, GROUP + 1, _CODES_PER_LOAD)
    end = builder.append_basic_block()
    switch = builder.switch(request.columns, end)
    for count in counts:
        builder.position_at_end(builder.append_basic_block())
        switch.add_case(WORD(count), builder.block)
        with for_range(builder, request.row_count) as at:
            _add_row(function, at, count, code, entry, in_order=index == IN_ORDER)
        builder.branch(end)
    builder.position_at_end(end)
    builder.ret(WORD(0))


def _add_row(
    function: Function[_Request], at: ir.Value, columns: int, code: ir.IntType, entry: ir.Type, *, in_order: bool
) -> None:
    builder = function.builder
    request = function.request
    later_row = load_word(builder, request.rows, builder.add(at, WORD(ROWS_AHEAD)), INT)
    prefetch(builder, element(builder, request.codes, builder.mul(later_row, request.width), code))
    prefetch(builder, element(builder, request.pairs, later_row, entry))

    row = load_word(builder, request.rows, at, INT)
    pairs = builder.load(element(builder, request.pairs, row, entry), align=8)
    codes = element(builder, request.codes, builder.mul(row, request.width), code)
    sums = builder.inttoptr(request.sums, entry.as_pointer())
    for k in range(columns):
        if in_order:
            if k % _CODES_PER_LOAD == 0:
                neighbours = _load_neighbours(builder, builder.gep(codes, [WORD(k)]), code)
            shifted = builder.lshr(neighbours, WORD(k % _CODES_PER_LOAD * code.width))
            value = builder.and_(shifted, WORD(2**code.width - 1))
        else:
            column = load_word(builder, request.listed, WORD(k))
            value = builder.zext(builder.load(builder.gep(codes, [column])), WORD)
        if code.width == 8:
            first_entry = WORD(k * BYTE_COLUMN_ENTRIES)
        else:
            first_entry = load_word(builder, request.first_entry, WORD(k))
        add_to(builder, builder.gep(sums, [builder.add(value, first_entry)]), pairs)


def _load_neighbours(builder: ir.IRBuilder, first: ir.Value, code: ir.IntType) -> ir.Value:
    """Several codes as one word, with the first in its lowest bits."""
    pointer = builder.bitcast(first, ir.IntType(_CODES_PER_LOAD * code.width).as_pointer())
    return builder.zext(builder.load(pointer, align=1), WORD)


def add_to(builder: ir.IRBuilder, pointer: ir.Value, pairs: ir.Value) -> None:
    builder.store(builder.add(builder.load(pointer, align=8), pairs), pointer, align=8)
