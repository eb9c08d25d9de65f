"""Learning what a column is from its training cells, and turning any cells into that column's numbers."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from jaxboost.config import MAX_BINS
from jaxboost.data.arrays import Array
from jaxboost.data.cells import Cells, canonical, from_levels
from jaxboost.data.disguised import find_disguise
from jaxboost.data.messages import warn
from jaxboost.data.schema import Column, listed
from jaxboost.data.spelling import as_number
from jaxboost.data.table import precision

EXACT = 2**53  # float64 holds every integer up to here
_WORD = 2**32
_FEW_ROWS = 16  # so few are quicker to look up one by one than to index
_ROWS_PER_LEVEL = 8  # whole numbers in a range this much shorter than the column are indexed without sorting

# Unseen categories get a warning if they fill a real part of the table, and far more rows than chance explains.
_LEAST_UNSEEN_SHARE = 0.03
_MOST_FIXED_CATEGORIES = 50  # a longer list, some of which occur only once, is taken for free text
_UNSEEN_FACTOR = 3  # times the expected rows
_UNSEEN_MARGIN = 5  # rows beyond that

_NOUNS = {
    "number": "numbers",
    "datetime": "dates",
    "duration": "durations",
    "text": "text",
    "category": "categories",
    "ordered": "categories",
}


def learn_column(cells: Cells, name: str | int | None, label: str, *, declared: bool, live: Array | None) -> Column:
    """The column that training cells make. Only `live` rows count. A `declared` one has categories without an order."""
    if not declared and cells.kind in ("number", "datetime", "duration"):
        return Column(name, cells.kind, origin=_origin(cells, live))
    counts = _category_counts(cells, live)
    if not declared and cells.kind == "ordered" and counts:
        order = _declared_order(cells)
        _require_few(len(order), label)
        return Column(name, "ordered", order=order, unseen_share=_unseen_share([], counts))
    if not declared and cells.kind == "text":
        _refuse_disguised(cells, counts, label)
    return Column(name, "category", in_order(set(counts), label), unseen_share=_unseen_share(counts, counts))


def extend_column(cells: Cells, column: Column, label: str, live: Array | None) -> Column:
    """A categorical column, with the categories that are new in these further training cells."""
    if column.is_blank:
        if not cells.present().any():
            return column
        return learn_column(cells, column.name, label, declared=False, live=live)
    counts = _category_counts(cells, live)
    new = [value for value in counts if not column.lookup.matches(value)]
    if not new:
        return column
    if len(new) == len(counts):
        _require_same_kind(new, column, label)
    if column.kind == "ordered":
        return dataclasses.replace(column, order=_extended_order(cells, column, new, label))
    categories = with_categories(column.categories, set(new), label)
    return dataclasses.replace(column, categories=categories, unseen_share=_unseen_share(new, counts))


def in_order(distinct: set, label: str) -> tuple[Hashable, ...]:
    """A column's categories: numbers, then text."""
    _require_few(len(distinct), label)
    text = {value for value in distinct if type(value) is str}
    return (*sorted(distinct - text), *sorted(text))


def with_categories(known: tuple[Hashable, ...], more: set, label: str) -> tuple[Hashable, ...]:
    """New categories come last, so that the known ones keep their positions."""
    categories = known + in_order(more - set(known), label)
    _require_few(len(categories), label)
    return categories


def _require_few(count: int, label: str) -> None:
    if count > MAX_BINS:
        raise ValueError(
            f"Column {label!r} has {count} categories, but the limit is {MAX_BINS}. "
            "Drop it if it is an identifier, or merge its rare values."
        )


def _declared_order(cells: Cells) -> tuple[Hashable, ...]:
    """All the values of an ordered dtype, since one that no row holds still has its place."""
    return tuple(value for value in dict.fromkeys(map(canonical, cells.levels)) if value is not None)


def _extended_order(cells: Cells, column: Column, new: list[Hashable], label: str) -> tuple[Hashable, ...]:
    order = []
    for value in _declared_order(cells) if cells.kind == "ordered" else ():
        matches = column.lookup.matches(value)
        order.append(column.order[matches[0]] if matches else value)
    if tuple(value for value in order if value in column.lookup.exact) != column.order:
        raise ValueError(
            f"Column {label!r} has the new categories {listed(new)}, but no place for them in the model's order "
            f"{listed(column.order)}. Give it an ordered categorical dtype that lists both, the old ones in that order."
        )
    _require_few(len(order), label)
    return tuple(order)


def _unseen_share(learned: Iterable[Hashable], counts: dict[Hashable, int]) -> float:
    """The Good-Turing estimate: new categories are about as common as those that just one row brought."""
    singletons = sum(counts[value] == 1 for value in learned)
    return (singletons + 1) / (sum(counts.values()) + 1)


def _origin(cells: Cells, live: Array | None) -> int:
    """0, unless float64 would merge two of the integers: then one of those, since floats are densest near 0."""
    if cells.tick > 1 or not is_large(cells.values):
        return 0
    counted = cells.present() if live is None else cells.present() & live
    distinct = np.unique(cells.values[counted])
    merged = np.flatnonzero(np.diff(distinct.astype(np.float64)) == 0)
    return int(distinct[merged[len(merged) // 2]]) if len(merged) else 0


def is_large(values: Array) -> bool:
    """Whether there are integers that float64 may round."""
    return _is_int64(values) and values.size > 0 and max(int(values.max()), -int(values.min())) > EXACT


def _is_int64(values: Array) -> bool:
    return values.dtype.kind in "iu" and values.dtype.itemsize == 8


def _levels(cells: Cells) -> tuple[np.ndarray, Sequence | np.ndarray]:
    """Any cells as (rows,) indices into levels, with -1 for a null."""
    if cells.has_levels:
        return cells.values, cells.levels
    present = cells.present()
    values = cells.values[present]
    index = np.full(len(present), -1)
    if values.dtype.kind in "iu" and len(values):
        low = int(values.min())
        high = int(values.max())
        if high - low < len(values) // _ROWS_PER_LEVEL and high < EXACT:
            index[present] = values.astype(np.int64) - low
            return index, range(low * cells.tick, (high + 1) * cells.tick, cells.tick)
    levels, index[present] = np.unique(values, return_inverse=True)
    if cells.tick == 1:
        return index, levels.tolist()
    return index, [level * cells.tick for level in levels.tolist()]


def _level_counts(index: np.ndarray, n_levels: int, live: Array | None) -> np.ndarray:
    """(levels,) the live rows of each."""
    counted = index if live is None else index[live]
    return np.bincount(counted + np.intp(1), minlength=n_levels + 1)[1:]


def _category_counts(cells: Cells, live: Array | None) -> dict[Hashable, int]:
    """The live rows of each value that has any."""
    index, levels = _levels(cells)
    level_counts = _level_counts(index, len(levels), live)
    used = np.flatnonzero(level_counts)
    counts: dict[Hashable, int] = {}
    for level, count in zip(used.tolist(), level_counts[used].tolist(), strict=True):
        value = canonical(levels[level])
        counts[value] = counts.get(value, 0) + count
    counts.pop(None, None)
    return counts


def _refuse_disguised(cells: Cells, counts: dict[Hashable, int], label: str) -> None:
    values = list(counts)
    found = find_disguise(values, np.array(list(counts.values()), int))
    if found is None:
        return
    disguise, is_culprit = found
    culprits = {values[position] for position in np.flatnonzero(is_culprit)}
    culprit_levels = [level for level, value in enumerate(cells.levels) if canonical(value) in culprits]
    row = int(np.isin(cells.values, culprit_levels).argmax())
    raise ValueError(
        f"Column {label!r} is text, but holds mostly {disguise}: row {row} is "
        f"{canonical(cells.levels[cells.values[row]])!r}. Convert the column to {disguise}, with nulls for what is "
        "missing, or list it in categorical= if its values are labels."
    )


def encode(cells: Cells, column: Column, label: str, live: Array | None = None) -> np.ndarray:
    """(rows,) the numbers that trees see: `cells.values` itself where that is all there is to it.

    Categories are respelled, refused and warned of only in `live` rows. None is all of them.
    """
    if column.is_categorical:
        return _positions(cells, column, label, live)
    if cells.kind != column.kind and cells.has_levels:
        cells = from_levels(cells.values, list(cells.levels))  # a categorical dtype may hold numbers or times
    if cells.kind != column.kind:
        if cells.present().any():
            raise changed_kind(label, _NOUNS[column.kind], _NOUNS[cells.kind])
        return np.full(len(cells.values), np.nan, np.float32)
    values = cells.values
    if column.origin or cells.tick > 1:
        ticks, rest = divmod(column.origin, cells.tick)
        values = minus(values, ticks, np.float64) * cells.tick - rest
    if cells.missing is not None and cells.missing.any():
        values = np.where(cells.missing, precision(values.dtype).type(np.nan), values)
    return values


def minus(values: Array, origin: int, dtype: DTypeLike) -> Array:
    """`values - origin` as floats, without rounding 64-bit integers first or letting them overflow."""
    origin_high, origin_low = divmod(origin, _WORD)
    if not _is_int64(values):
        return values.astype(dtype) - origin_high * float(_WORD) - float(origin_low)
    high = (values >> 32).astype(dtype) - origin_high
    low = (values & (_WORD - 1)).astype(dtype) - origin_low
    return high * float(_WORD) + low


def _positions(cells: Cells, column: Column, label: str, live: Array | None) -> np.ndarray:
    """(rows,) float32: each row's position among the column's categories, or NaN."""
    n_rows = len(cells.values)
    levels: Sequence | np.ndarray
    if cells.has_levels and n_rows <= max(_FEW_ROWS, len(cells.levels)):
        index = np.arange(n_rows)
        levels = [cells.levels[level] if level >= 0 else None for level in cells.values.tolist()]
    elif n_rows <= _FEW_ROWS and cells.missing is None and cells.tick == 1:
        index = np.arange(n_rows)
        levels = cells.values.tolist()
    else:
        index, levels = _levels(cells)
    values = [canonical(level) for level in levels]
    exact = column.lookup.exact
    positions = np.array([exact.get(value, np.nan) for value in values] + [np.nan], np.float32)
    inexact = [level for level, value in enumerate(values) if value is not None and value not in exact]
    if not inexact:
        return positions.take(index)

    counts = _level_counts(index, len(values), live).tolist()
    unseen = []
    for level in inexact:
        if not counts[level]:
            continue
        matches = column.lookup.matches(values[level])
        if len(matches) > 1 and not _is_free_text(column):
            raise ambiguous(values[level], column, label, f"in row {(index == level).argmax()}")
        if len(matches) == 1:
            positions[level] = matches[0]
        else:
            unseen.append(level)
    if unseen:
        unseen_values = [values[level] for level in unseen]
        unseen_rows = sum(counts[level] for level in unseen)
        present_rows = sum(count for count, value in zip(counts, values, strict=True) if value is not None)
        if unseen_rows == present_rows:
            _require_same_kind(unseen_values, column, label)
        if are_surprising(unseen_rows, present_rows, column):
            warn_of_unseen(unseen_rows, present_rows, unseen_values, label)
    return positions.take(index)


def _is_free_text(column: Column) -> bool:
    """Whether new values are to be expected. Then one that resembles several categories is just another new one."""
    return len(column.categories) > _MOST_FIXED_CATEGORIES and bool(column.unseen_share)


def _require_same_kind(values: list[Hashable], column: Column, label: str) -> None:
    """Values of which none is known must at least be of the column's kind. A category's code is not."""
    lookup = column.lookup
    if not lookup.exact:
        return
    if not lookup.numbers and not any(isinstance(value, str) for value in values):
        raise changed_kind(label, "text", "numbers")
    if not lookup.has_text and all(as_number(value) is None for value in values):
        raise changed_kind(label, "numbers", "text")


def are_surprising(unseen_rows: int, present_rows: int, column: Column) -> bool:
    """Whether unseen categories are far more common than training suggests."""
    if column.unseen_share is None or unseen_rows < _LEAST_UNSEEN_SHARE * present_rows:
        return False
    return unseen_rows >= _UNSEEN_FACTOR * column.unseen_share * present_rows + _UNSEEN_MARGIN


def warn_of_unseen(unseen_rows: int, present_rows: int, values: list[Hashable], label: str) -> None:
    warn(
        f"Column {label!r} has categories that training never saw in {unseen_rows / present_rows:.0%} of its values, "
        f"far more than training suggests: {listed(list(dict.fromkeys(values)))}. They count as missing. Map them to "
        "the training categories, or train on them."
    )


def ambiguous(value: Hashable, column: Column, label: str, where: str) -> ValueError:
    categories = column.order or column.categories
    candidates = [categories[position] for position in column.lookup.matches(value)]
    return ValueError(
        f"Column {label!r} has {value!r} {where}, which is ambiguous: it could be any of the training categories "
        f"{listed(candidates)}. Give it exactly as in training."
    )


def changed_kind(label: str, trained: str, given: str) -> ValueError:
    return ValueError(f"Column {label!r} held {trained} in training, but now holds {given}. Convert it back.")
