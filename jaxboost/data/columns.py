"""Learning what a column is from its training cells, and turning any cells into that column's numbers."""

import functools
import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jaxboost.config import MAX_BINS
from jaxboost.data.cells import Cells, canonical
from jaxboost.data.schema import Column
from jaxboost.data.table import precision

EXACT = 2**53  # float64 holds every integer up to here
_FEW_ROWS = 16  # so few are quicker to look up one by one than to index
_DIGITS = r"(\d+([.,'’\s]\d{2,3})*([.,]\d*)?|[.,]\d+)([eE][-+]?\d{1,3})?"
_NUMBER = re.compile(rf"[\s'(<>+−$€£¥-]*{_DIGITS}[\s)%$€£¥-]*")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAYS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d\d?[-/.]\d\d?[-/.](\d\d){1,2}",
    rf"\d\d?[- ]{_MONTH}[- ](\d\d){{1,2}}",
    rf"{_MONTH} \d\d?,? \d{{4}}",
)
_DATE = re.compile(rf"\s*({'|'.join(_DAYS)})([ T]\d.*)?\s*", re.IGNORECASE)
_NOUNS = {"number": "numbers", "datetime": "dates", "duration": "durations", "text": "text", "category": "categories"}


def learn_column(cells: Cells, name: Any, label: str, *, declared: bool, live: np.ndarray | None) -> Column:
    """The column that training cells make. Only `live` rows count; a `declared` column is categorical."""
    if not declared and not cells.has_levels:
        return Column(name, cells.kind, origin=_origin(cells, live))  # type: ignore[arg-type]
    index, levels = _levels(cells)
    counts = np.bincount((index if live is None else index[live]) + np.intp(1), minlength=len(levels) + 1)[1:]
    used = np.flatnonzero(counts)
    values = [canonical(levels[level]) for level in used.tolist()]
    if cells.kind == "text" and not declared:
        _refuse_disguised(values, used, counts[used], index, label)
    return Column(name, "category", in_order(set(values) - {None}, label))


def in_order(distinct: set, label: str) -> tuple[Hashable, ...]:
    """A column's categories: numbers, then text."""
    if len(distinct) > MAX_BINS:
        raise ValueError(
            f"Column {label!r} has {len(distinct)} categories, but the limit is {MAX_BINS}. "
            "Drop it if it is an identifier, or merge its rare values."
        )
    text = {value for value in distinct if type(value) is str}
    return (*sorted(distinct - text), *sorted(text))


def _origin(cells: Cells, live: np.ndarray | None) -> int:
    """0, unless float64 would merge two of the integers: then one of those, since floats are densest near 0."""
    values = cells.values
    if values.dtype.kind not in "iu" or cells.tick > 1 or not is_large(values):
        return 0
    distinct = np.unique(values[cells.present() if live is None else cells.present() & live])
    merged = np.flatnonzero(np.diff(distinct.astype(np.float64)) == 0)
    return int(distinct[merged[len(merged) // 2]]) if len(merged) else 0


def is_large(values: np.ndarray) -> bool:
    """Whether there are integers that float64 may round."""
    is_wide = values.dtype.kind in "iu" and values.dtype.itemsize == 8
    return is_wide and values.size > 0 and max(int(values.max()), -int(values.min())) > EXACT


def _levels(cells: Cells) -> tuple[np.ndarray, Sequence[Any]]:
    """Any cells as (rows,) indices into levels, with -1 for a null."""
    if cells.has_levels:
        return cells.values, cells.levels
    present = cells.present()
    values = cells.values[present]
    index = np.full(len(present), -1)
    low, high = (
        (int(values.min()), int(values.max())) if values.dtype.kind in "iu" and len(values) else (0, len(values))
    )
    if high - low < len(values) // 8 and high < EXACT:  # small whole numbers need no sorting
        index[present] = values.astype(np.int64) - low
        return index, range(low * cells.tick, (high + 1) * cells.tick, cells.tick)
    levels, index[present] = np.unique(values, return_inverse=True)
    return index, levels.tolist() if cells.tick == 1 else [level * cells.tick for level in levels.tolist()]


def _refuse_disguised(values: list, levels: np.ndarray, counts: np.ndarray, index: np.ndarray, label: str) -> None:
    """Refuse text that is mostly numbers or dates, by its rows or by its distinct values: categories have no order."""
    known = np.array([value is not None for value in values], bool)
    for what, pattern in (("numbers", _NUMBER), ("dates", _DATE)):
        fits = known & np.array([type(value) is not str or bool(pattern.fullmatch(value)) for value in values], bool)
        if 2 * fits.sum() > known.sum() or 2 * counts[fits].sum() > counts[known].sum():
            # Show a row that kept the column from being read as numbers, if there is one.
            suspects = (~fits, np.array([not _parses(value) for value in values]), known)
            odd = next(suspect & known for suspect in suspects if (suspect & known).any())
            row = int(np.isin(index, levels[odd]).argmax())
            raise ValueError(
                f"Column {label!r} is text, but holds mostly {what}: row {row} is "
                f"{values[np.searchsorted(levels, index[row])]!r}. Convert the column to {what}, with nulls for what "
                "is missing, or list it in categorical= if its values are labels."
            )


def _parses(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError):
        return False
    return True


def encode(cells: Cells, column: Column, label: str) -> np.ndarray:
    """(rows,) the numbers that trees see: `cells.values` itself where that is all there is to it."""
    if column.kind == "category":
        return _positions(cells, column, label)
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


def minus(values: Any, origin: int, dtype: Any) -> Any:
    """`values - origin` as floats, without rounding 64-bit integers first or letting them overflow."""
    high, low = divmod(origin, 2**32)
    if values.dtype.kind in "iu" and values.dtype.itemsize == 8:
        return ((values >> 32).astype(dtype) - high) * 2.0**32 + ((values & 0xFFFFFFFF).astype(dtype) - low)
    return values.astype(dtype) - high * 2.0**32 - float(low)


def _positions(cells: Cells, column: Column, label: str) -> np.ndarray:
    index = None
    if cells.has_levels and len(cells.values) <= max(_FEW_ROWS, len(cells.levels)):
        levels: Sequence[Any] = [cells.levels[level] if level >= 0 else None for level in cells.values.tolist()]
    elif len(cells.values) <= _FEW_ROWS and cells.missing is None and cells.tick == 1:
        levels = cells.values.tolist()
    else:
        index, levels = _levels(cells)
    values = [canonical(level) for level in levels]
    lookup = _lookup(column.categories)
    positions = np.array([*(lookup.get(value, np.nan) for value in values), np.nan], np.float32)
    if lookup and lookup.keys().isdisjoint(values):
        # Numbers sort before text, so the two ends show which of them the column had.
        trained = {type(value) is str for value in (column.categories[0], column.categories[-1])}
        given = {type(value) is str for value in values if value is not None}
        if not trained & given and cells.present().any():
            raise changed_kind(label, *(("text", "numbers") if True in trained else ("numbers", "text")))
    return positions[:-1] if index is None else positions.take(index)


@functools.lru_cache(256)
def _lookup(categories: tuple[Hashable, ...]) -> dict[Hashable, int]:
    return {category: position for position, category in enumerate(categories)}


def changed_kind(label: str, trained: str, given: str) -> ValueError:
    return ValueError(f"Column {label!r} held {trained} in training, but now holds {given}. Convert it back.")
