"""Several few-valued features in one column of `Binned.by_row`, so that one add serves them all.

The column holds a number whose digits are the features' codes, each in the base of its own count of codes.
"""

from typing import Any

import numpy as np

from jaxboost.kernels.cpu.compiler import inner

u64 = np.uint64
_MOST = 256


@inner
def bundle(size: Any, shares: bool) -> tuple[Any, Any, Any]:
    """For one group's features, the column of each and the unit of its digit; and each column's count of values.

    If columns may be shared, a feature joins the first that has room, as its highest digit.
    """
    tables, used, first_open = np.zeros(3 * len(size), np.int64), 0, 0
    column, unit, span = tables[: len(size)], tables[len(size) :], tables[2 * len(size) :]
    for feature in range(len(size)):
        span[used] = 1
        at = first_open if shares and 2 * size[feature] < _MOST else used
        while at < used and span[at] * (size[feature] + 1) > _MOST:
            at += 1
        column[feature], unit[feature], used = at, span[at], max(used, at + 1)
        span[at] *= size[feature] + 1
        while first_open < used and 2 * span[first_open] > _MOST:
            first_open += 1
    return column, unit, span[:used]


@inner
def take_digit(cells: Any, unit: int, codes: int, lanes: int, by_code: Any) -> None:
    """From a column's (values × lanes) sums, those of its highest digit. The lower digits' sums are left in front."""
    block = u64(unit * lanes)
    for code in range(u64(codes)):
        for lane in range(u64(lanes)):
            total = 0
            for at in range(code * block + lane, (code + u64(1)) * block, u64(lanes)):
                total += cells[at]
            by_code[code * u64(lanes) + lane] = total
        for at in range(block if code else u64(0)):
            cells[at] += cells[code * block + at]
