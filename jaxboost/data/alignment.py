"""Rows match by position. pandas indexes with the same labels in another order show that this would be wrong."""

import itertools
import sys
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from jaxboost.data.arrays import ColumnLike

Index: TypeAlias = Any  # a `pandas.Index`, though pandas need not be installed
_SHOWN_LABELS = 3


def indexes_of(arguments: Mapping[str, ColumnLike]) -> dict[str, Index]:
    """The index of each argument that has one, and of each series in an argument that is a dict."""
    pandas = sys.modules.get("pandas")
    if pandas is None:
        return {}
    indexes = {}
    for name, argument in arguments.items():
        if isinstance(argument, pandas.Series | pandas.DataFrame):
            indexes[name] = argument.index
        elif isinstance(argument, Mapping):
            indexes |= indexes_of({f"{name}[{key!r}]": column for key, column in argument.items()})
    return indexes


def require_aligned(**arguments: ColumnLike) -> None:
    """Raise if two of the arguments have indexes that are permutations of each other."""
    require_same_order(indexes_of(arguments))


def require_same_order(indexes: Mapping[str, Index]) -> None:
    distinct: dict[str, Index] = {}
    for name, index in indexes.items():
        if not any(index.equals(other) for other in distinct.values()):
            distinct[name] = index
    for first, second in itertools.combinations(distinct, 2):
        row = _first_moved_row(distinct[first], distinct[second])
        if row is not None:
            shown = slice(row, row + _SHOWN_LABELS)
            raise ValueError(
                f"The indexes of {first} and {second} have the same labels in another order: from row {row} they are "
                f"{distinct[first][shown].tolist()} and {distinct[second][shown].tolist()}. To match rows by label, "
                f"pass {second}.loc[{first}.index]. To match them by position, pass {second}.to_numpy()."
            )


def _first_moved_row(first: Index, second: Index) -> int | None:
    """The first row at which the indexes differ, if they have the same labels equally often."""
    if len(first) != len(second):
        return None
    codes, _ = first.to_flat_index().append(second.to_flat_index()).factorize()
    first_codes, second_codes = np.split(codes, 2)
    moved = np.flatnonzero(first_codes != second_codes)
    if len(moved) and np.array_equal(np.sort(first_codes), np.sort(second_codes)):
        return int(moved[0])
    return None
