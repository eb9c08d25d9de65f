"""Several few-valued features in one column of `Binned.by_row`, so that one add serves them all.

The column holds a number whose digits are the features' codes, each in the base of its own count of codes.
A group of columns then takes more features than it has columns, and the last groups may stay empty.
"""

from typing import Any

import numpy as np

from jaxboost.kernels.cpu.runtime.compiler import inner
from jaxboost.kernels.layout import GROUP

u64 = np.uint64
_MOST = 256


@inner
def bundle(size: Any, shares: bool) -> tuple[Any, Any, Any]:
    """Fill one group of columns with as many of these features as fit, which is `GROUP` at least.

    Returns the column of each and the unit of its digit, and each column's count of values. If columns may be shared,
    a feature joins the first that has room, as its highest digit.
    """
    most = min(len(size), 8 * GROUP)
    tables, taken, used, first_open = np.zeros(3 * most, np.int64), 0, 0, 0
    column, unit, span = tables, tables[most:], tables[2 * most :]
    for feature in range(most):
        at, span[used] = first_open if shares and 2 * size[feature] < _MOST else used, 1
        while at < used and span[at] * (size[feature] + 1) > _MOST:
            at += 1
        if at == GROUP:
            break
        column[feature], unit[feature], used, taken = at, span[at], max(used, at + 1), feature + 1
        span[at] *= size[feature] + 1
        while first_open < used and 2 * span[first_open] > _MOST:
            first_open += 1
    return column[:taken], unit[:taken], span[:used]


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
