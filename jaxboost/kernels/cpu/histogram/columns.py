"""Which columns of a group a task sums, and where it keeps their sums.

A task's sums are (entries, lanes) packed pairs. Each summed column has an entry for each of its values.
"""

from typing import NamedTuple

import numpy as np

from jaxboost.kernels.cpu.histogram.bundles import Bundles
from jaxboost.kernels.cpu.runtime.language import Array, Task, compiled, empty, zeros

BYTE_COLUMN_ENTRIES = 256 + 8  # with a power of two, the low codes of all columns would share a few cache sets
SKIPPED = -1
_LISTED_COST = 1.5  # of a column that is found through a list, over one that is taken in order


class Columns(NamedTuple):
    """The columns to sum.

    Attributes:
        listed: (summed columns,) their places in the group, ascending.
        first_entry: (summed columns,) where their sums start.
        first_entry_of: (all columns,) likewise, or `SKIPPED`.
        entries: Where the last one's sums end.
        values: How many entries can be added to.
    """

    listed: Array
    first_entry: Array
    first_entry_of: Array
    entries: int
    values: int


@compiled
def choose_columns(task: Task, bundles: Bundles, is_wanted: Array, code_bytes: int) -> Columns:
    """Those that hold a wanted feature, or all if that is quicker."""
    columns = len(bundles.values)
    holds_wanted = zeros(task, columns, np.bool_)
    wanted_columns = 0
    for feature in range(len(bundles.column)):
        if is_wanted[feature] and not holds_wanted[bundles.column[feature]]:
            holds_wanted[bundles.column[feature]] = True
            wanted_columns += 1
    takes_all = _LISTED_COST * wanted_columns > columns

    tables = empty(task, (3, columns), np.int64)
    listed = tables[0]
    first_entry = tables[1]
    first_entry_of = tables[2]
    count = 0
    entries = 0
    values = 0
    for column in range(columns):
        first_entry_of[column] = SKIPPED
        if takes_all or holds_wanted[column]:
            listed[count] = column
            first_entry[count] = entries
            first_entry_of[column] = entries
            count += 1
            entries += BYTE_COLUMN_ENTRIES if code_bytes == 1 else bundles.values[column]
            values += bundles.values[column]
    return Columns(listed[:count], first_entry[:count], first_entry_of, entries, values)
