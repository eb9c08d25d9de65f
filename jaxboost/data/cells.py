"""One column of any library, reduced to a NumPy array and what its entries mean."""

import datetime
import decimal
import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple

import numpy as np

ItemKind = Literal["number", "datetime", "duration", "text"]

_MICROSECOND = datetime.timedelta(microseconds=1)
_NANOSECONDS_PER_MICROSECOND = 1000
_EPOCH = datetime.datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=datetime.UTC)
_FIXED_UNITS = ("D", "h", "m", "s", "ms", "us", "ns")  # of NumPy's times: those that are a whole number of nanoseconds
_INTEGER_LIMIT = 2**64  # a larger whole number stays a float


class Cells(NamedTuple):
    """A column as the user gave it.

    Attributes:
        kind: "category" and "ordered" are categorical dtypes; "text" is strings, perhaps mixed with other things.
        values: (rows,) numbers, ticks of time, or for text and categories an index into `levels`, with -1 for a null.
        missing: (rows,) nulls that `values` cannot show as NaN or -1, or None.
        levels: What the indices stand for. Some may be unused, null or equal. If "ordered", they ascend.
        tick: The nanoseconds in a tick.
    """

    kind: ItemKind | Literal["category", "ordered"]
    values: np.ndarray
    missing: np.ndarray | None = None
    levels: Sequence | np.ndarray = ()
    tick: int = 1

    @property
    def has_levels(self) -> bool:
        return self.kind in ("text", "category", "ordered")

    def present(self) -> np.ndarray:
        """(rows,) whether a row has a value."""
        if self.has_levels:
            return np.array([not is_null(level) for level in self.levels] + [False])[self.values]
        present = self.values == self.values
        return present if self.missing is None else present & ~self.missing


class OpenTable(NamedTuple):
    """A table whose columns are read when they are asked for.

    Attributes:
        names: Each column's name, or None for each.
        n_rows: The number of rows.
        cells: Reads the column at a position.
    """

    names: list
    n_rows: int
    cells: Callable[[int], Cells]


def is_numeric(dtype: np.dtype) -> bool:
    """Whether a dtype holds real numbers. bfloat16 does, though NumPy gives it no kind."""
    return dtype.kind in "biuf" or np.can_cast(dtype, np.float64)


def is_null(item: object) -> bool:
    """Whether an object is None, NaN, NaT or pandas' NA."""
    if item is None:
        return True
    differs = item != item
    if isinstance(differs, bool | np.bool_):
        return bool(differs)
    return differs is item  # comparing NA gives NA again


def from_array(array: np.ndarray, missing: np.ndarray | None = None) -> Cells:
    """The cells of a (rows,) array of any dtype, masked or not."""
    if isinstance(array, np.ma.MaskedArray):
        missing = np.ma.getmaskarray(array) if np.ma.is_masked(array) else None
        array = array.data
    if is_numeric(array.dtype):
        return Cells("number", array, missing)
    if array.dtype.kind in "mM":
        return _from_times(array, missing)
    if array.dtype.kind not in "OSUT":
        raise TypeError(f"{array.dtype} is not a type of real number, text or time")
    if missing is not None:
        array = np.ma.array(array, mask=missing)
    return from_levels(*factorize(array.tolist()))


def _from_times(times: np.ndarray, missing: np.ndarray | None) -> Cells:
    unit, count = np.datetime_data(times.dtype)
    if unit not in _FIXED_UNITS:
        unit = "D" if unit in ("Y", "M", "W") else "ns"
        count = 1
    ticks = times.astype(f"{times.dtype.kind}8[{count}{unit}]", copy=False)
    missing = np.isnat(ticks) if missing is None else np.isnat(ticks) | missing
    tick = int(np.timedelta64(count, unit) // np.timedelta64(1, "ns"))  # type: ignore[call-overload]
    return Cells("datetime" if times.dtype.kind == "M" else "duration", ticks.view(np.int64), missing, tick=tick)


def factorize(items: list) -> tuple[np.ndarray, list]:
    """(rows,) indices into the distinct items, which are in the order of their first rows."""
    index, distinct = _factorize(items)
    if has_zoned_times(distinct):
        return _factorize([item.astimezone(datetime.UTC) if _is_zoned(item) else item for item in items])
    return index, distinct


def _factorize(items: list) -> tuple[np.ndarray, list]:
    seen: dict[Hashable, int] = {}
    index = np.array([seen.setdefault(item, len(seen)) for item in items], np.intp)
    return index, list(seen)


def has_zoned_times(items: list) -> bool:
    """Whether equal items may be different instants, as the two 01:30 of the night that summer time ends are."""
    has_times = any(issubclass(kind, datetime.datetime) for kind in set(map(type, items)))
    return has_times and any(map(_is_zoned, items))


def _is_zoned(item: object) -> bool:
    return isinstance(item, datetime.datetime) and item.tzinfo is not None


def from_levels(index: np.ndarray, levels: list) -> Cells:
    """The cells of objects given as distinct `levels`: numbers or times if all of them are, else text."""
    kinds = {kind_of(level) for level in levels if type(level) is str or not is_null(level)}
    if len(kinds) != 1 or kinds == {"text"}:
        return Cells("text", index, levels=levels)
    kind = kinds.pop()
    items: list = [*map(canonical, levels), None]  # index -1 is a null
    missing = np.array([item is None for item in items])
    items = [0 if item is None else item for item in items]
    tick = 1
    # int64 holds any Python datetime in microseconds, but in nanoseconds only those from 1678 to 2262.
    if kind != "number" and not any(item % _NANOSECONDS_PER_MICROSECOND for item in items):
        tick = _NANOSECONDS_PER_MICROSECOND
        items = [item // tick for item in items]
    values = np.array(items)
    if values.dtype == object:
        values = values.astype(float)
    return Cells(kind, values[index], missing[index], tick=tick)


def kind_of(item: object) -> ItemKind:
    """The `Cells.kind` of one object."""
    if type(item) is str:
        return "text"
    if isinstance(item, datetime.date | np.datetime64):
        return "datetime"
    if isinstance(item, datetime.timedelta | datetime.time | np.timedelta64):
        return "duration"
    if isinstance(item, numbers.Real | decimal.Decimal | np.bool_):
        return "number"
    if isinstance(item, numbers.Complex | tuple | frozenset):
        raise TypeError(f"{item!r} is not a real number, text or a time")
    return "text"


def canonical(item: object) -> Hashable:
    """The str, int, float or bool that stands for an object in every library, or None for a null."""
    if type(item) in (str, int, bool):
        return item
    if type(item) is float and abs(item) < _INTEGER_LIMIT:
        return int(item) if item.is_integer() else item
    if is_null(item):
        return None
    kind = kind_of(item)
    if kind == "text":
        return _as_text(item)
    if kind == "number":
        return _as_number(item)  # type: ignore[arg-type]
    return _nanoseconds(item)


def _as_text(item: object) -> str:
    if isinstance(item, bytes):
        return item.decode(errors="backslashreplace")
    return str.__str__(item) if isinstance(item, str) else str(item)  # a string enum stands for its value


def _as_number(item: float) -> int | float:
    if isinstance(item, np.bool_):
        return bool(item)
    is_whole = abs(float(item)) < _INTEGER_LIMIT and item == int(item)
    return int(item) if is_whole else float(item)


def _nanoseconds(time: object) -> int:
    time = getattr(time, "asm8", time)  # pandas' own scalars are finer than the classes that they extend
    if isinstance(time, np.generic):
        cells = from_array(np.array([time]))
        return int(cells.values[0]) * cells.tick
    if isinstance(time, datetime.time):
        time = datetime.datetime.combine(_EPOCH, time)
    if isinstance(time, datetime.datetime):
        time = time - (_EPOCH if time.utcoffset() is None else _UTC_EPOCH)
    elif isinstance(time, datetime.date):
        time = time - _EPOCH.date()
    assert isinstance(time, datetime.timedelta)
    return time // _MICROSECOND * _NANOSECONDS_PER_MICROSECOND
