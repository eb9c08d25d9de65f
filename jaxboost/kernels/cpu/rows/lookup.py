"""Finding one feature's codes in rows that are not also kept by column."""

from typing import NamedTuple

import numpy as np
from llvmlite import ir

from jaxboost.kernels.cpu.edge_search import first_not_below
from jaxboost.kernels.cpu.runtime.emit import element, prefetch
from jaxboost.kernels.cpu.runtime.ffi import address
from jaxboost.kernels.cpu.runtime.language import BYTE, WORD, Array, compiled, intrinsic
from jaxboost.kernels.layout import PLACE_COLUMN, PLACE_GROUP, PLACE_UNIT, Binned, Entries

_ROWS_AHEAD = 48  # how early a row is prefetched
_BYTE_VALUES = 256
_RECIPROCAL_BITS = 16  # enough to divide a byte by a number up to 256 exactly


class Codes(NamedTuple):
    """The fields of `Binned`, and the sizes of its layout. Numba leaves out the code for those that are None."""

    size: Array
    by_row: Array | None
    places: Array | None
    entries: Entries | None


def codes_of(binned: Binned) -> Codes:
    return Codes(binned.layout.size, binned.by_row, binned.places, binned.entries)


@compiled
def gather(codes: Codes, feature: int, rows: Array, column: Array) -> None:
    """Set `column[row]` to the row's code in this feature, for each of `rows`."""
    _from_rows(codes.by_row, codes, feature, rows, column)
    _from_entries(codes.entries, codes.size[feature], feature, rows, column)


@compiled
def _from_rows(by_row: Array | None, codes: Codes, feature: int, rows: Array, column: Array) -> None:
    if by_row is None:
        return
    place = codes.places[feature]  # type: ignore[index]
    group = by_row[place[PLACE_GROUP]]
    position = np.int64(place[PLACE_COLUMN])
    row_bytes = group.shape[1] * group.itemsize
    first_address = address(group[0][position:])
    last = len(rows) - 1
    for at in range(len(rows)):
        _prefetch(first_address + rows[min(at + _ROWS_AHEAD, last)] * row_bytes)
        column[rows[at]] = group[rows[at], position]
    base = codes.size[feature] + 1
    if 2 * base <= _BYTE_VALUES:  # the feature may share its byte
        _take_digit(rows, place[PLACE_UNIT], base, column)


@compiled
def _take_digit(rows: Array, unit: int, base: int, column: Array) -> None:
    """`value // unit % base`, by multiplying."""
    per_unit = (1 << _RECIPROCAL_BITS) // unit + 1
    per_higher_unit = (1 << _RECIPROCAL_BITS) // (unit * base) + 1
    for at in range(len(rows)):
        value = np.int64(column[rows[at]])
        higher_digits = value * per_higher_unit >> _RECIPROCAL_BITS
        column[rows[at]] = (value * per_unit >> _RECIPROCAL_BITS) - higher_digits * base


@compiled
def _from_entries(entries: Entries | None, size: int, feature: int, rows: Array, column: Array) -> None:
    if entries is None:
        return
    first_key = entries.first_key[feature]
    absent_code = entries.absent_code[feature]
    for at in range(len(rows)):
        row = rows[at]
        keys = entries.row_keys[0][entries.row_ranges[0, row] : entries.row_ranges[1, row]]
        code = keys[first_not_below(keys, first_key)] - first_key if len(keys) else -1
        column[row] = code if np.uint64(code) <= np.uint64(size) else absent_code


@intrinsic(None)
def _prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    prefetch(builder, element(builder, address, WORD(0), BYTE))
