"""Several few-valued features in one column of `Binned.by_row`, so that one add serves them all.

The column holds a number whose digits are the features' codes, each in the base of its own count of codes.
A group of columns then takes more features than it has columns, and the last groups may stay empty.
"""

from typing import NamedTuple

from jaxboost.kernels.cpu.runtime.language import Array, compiled
from jaxboost.kernels.layout import GROUP

_BYTE_VALUES = 256
_MOST_FEATURES = 8 * GROUP  # a feature has two codes or more, so it takes a bit at least
ROOM = (3, _MOST_FEATURES)  # the shape of the int64 array that `bundle` keeps its results in


class Bundles(NamedTuple):
    """The features of one group of columns.

    Attributes:
        column: (features,) the column of each.
        unit: (features,) what its code is multiplied by there.
        values: (columns,) how many values each column can hold.
    """

    column: Array
    unit: Array
    values: Array


@compiled
def bundle(size: Array, may_share: bool, width: int, room: Array) -> Bundles:
    """Fill one group of columns with as many features of these sizes as fit, which is its `width` at least.

    If columns may be shared, a feature joins the first that has room, as its highest digit.
    """
    column = room[0]
    unit = room[1]
    values = room[2]
    features = 0
    columns = 0
    first_open = 0  # the columns before it have no room for another digit
    while features < min(len(size), _MOST_FEATURES):
        codes = size[features] + 1
        at = first_open if may_share and 2 * codes <= _BYTE_VALUES else columns
        while at < columns and values[at] * codes > _BYTE_VALUES:
            at += 1
        if at == width:
            break
        if at == columns:
            values[at] = 1
            columns += 1
        column[features] = at
        unit[features] = values[at]
        values[at] *= codes
        features += 1
        while first_open < columns and 2 * values[first_open] > _BYTE_VALUES:
            first_open += 1
    return Bundles(column[:features], unit[:features], values[:columns])


@compiled
def take_highest_digit(by_value: Array, unit: int, by_code: Array) -> None:
    """From a column's (values, lanes) sums, write the (codes, lanes) sums of its highest digit.

    The first `unit` entries of `by_value` become the sums of the lower digits.
    """
    for lane in range(by_value.shape[1]):
        for code in range(len(by_code)):
            total = 0
            for lower in range(unit):
                total += by_value[code * unit + lower, lane]
            by_code[code, lane] = total
        for code in range(1, len(by_code)):
            for lower in range(unit):
                by_value[lower, lane] += by_value[code * unit + lower, lane]
