"""One column of any library, reduced to a NumPy array and what its entries mean."""

import datetime
import decimal
import numbers
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import numpy as np

_MICROSECOND = datetime.timedelta(microseconds=1)
_EPOCH = datetime.datetime(1970, 1, 1)


class Cells(NamedTuple):
    """A column as the user gave it.

    Attributes:
        kind: "category" is a categorical dtype; "text" is strings, perhaps mixed with other things.
        values: (rows,) numbers, ticks of time, or for text and categories an index into `levels`, with -1 for a null.
        missing: (rows,) nulls that `values` cannot show as NaN or -1, or None.
        levels: What the indices stand for. Some may be unused, null or equal.
        tick: The nanoseconds in a tick.
    """

    kind: Literal["number", "datetime", "duration", "text", "category"]
    values: np.ndarray
    missing: np.ndarray | None = None
    levels: Any = ()
    tick: int = 1

    @property
    def has_levels(self) -> bool:
        return self.kind in ("text", "category")

    def present(self) -> np.ndarray:
        """(rows,) whether a row has a value."""
        if self.has_levels:
            return np.array([not is_null(level) for level in self.levels] + [False])[self.values]
        present = self.values == self.values
        return present if self.missing is None else present & ~self.missing


def is_numeric(dtype: np.dtype) -> bool:
    """Whether a dtype holds real numbers. bfloat16 does, though NumPy gives it no kind."""
    return dtype.kind in "biuf" or np.can_cast(dtype, np.float64)


def is_null(item: Any) -> bool:
    """Whether an object is None, NaN, NaT or pandas' NA, whose comparisons give NA again."""
    differs = item is None or item != item
    return differs is True or differs is np.True_ or (differs is item and not isinstance(item, bool | np.bool_))


def from_array(array: np.ndarray, missing: np.ndarray | None = None) -> Cells:
    """The cells of a (rows,) array of any dtype, masked or not."""
    if isinstance(array, np.ma.MaskedArray):
        array, missing = array.data, np.ma.getmaskarray(array) if np.ma.is_masked(array) else None
    if is_numeric(array.dtype):
        return Cells("number", array, missing)
    if array.dtype.kind in "mM":
        unit, count = np.datetime_data(array.dtype)
        if unit not in ("D", "h", "m", "s", "ms", "us", "ns"):
            unit, count = "D" if unit in "YMW" else "ns", 1
        ticks = array.astype(f"{array.dtype.kind}8[{count}{unit}]", copy=False)
        missing = np.isnat(ticks) if missing is None else np.isnat(ticks) | missing
        tick = int(np.timedelta64(count, unit) // np.timedelta64(1, "ns"))  # type: ignore[call-overload]
        return Cells("datetime" if array.dtype.kind == "M" else "duration", ticks.view(np.int64), missing, tick=tick)
    if array.dtype.kind not in "OSUT":
        raise TypeError(f"{array.dtype} is not a type of real number, text or time")
    return from_levels(*factorize((array if missing is None else np.ma.array(array, mask=missing)).tolist()))


def factorize(items: list) -> tuple[np.ndarray, list]:
    """(rows,) indices into the distinct items, which are in the order of their first rows."""
    seen: dict[Any, int] = {}
    index = np.array([seen.setdefault(item, len(seen)) for item in items], np.intp)
    return index, list(seen)


def from_levels(index: np.ndarray, levels: list) -> Cells:
    """The cells of objects given as distinct `levels`: numbers or times if all of them are, else text."""
    kinds = {kind_of(level) for level in levels if type(level) is str or not is_null(level)}
    if len(kinds) != 1 or kinds == {"text"}:
        return Cells("text", index, levels=levels)
    missing = np.array([*map(is_null, levels), True])
    values = np.array([0 if null else canonical(level) for level, null in zip([*levels, None], missing, strict=True)])
    return Cells(kinds.pop(), (values.astype(float) if values.dtype == object else values)[index], missing[index])


def kind_of(item: Any) -> Any:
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


def canonical(item: Any) -> Hashable:
    """The str, int, float or bool that stands for an object in every library, or None for a null."""
    if type(item) in (str, int, bool):
        return item
    if type(item) is float and abs(item) < 2**64:
        return int(item) if item.is_integer() else item
    if is_null(item):
        return None
    if (kind := kind_of(item)) == "text":
        if isinstance(item, bytes):
            return item.decode(errors="backslashreplace")
        return str.__str__(item) if isinstance(item, str) else str(item)
    if kind != "number":
        return _nanoseconds(item)
    if isinstance(item, np.bool_):
        return bool(item)
    return int(item) if abs(float(item)) < 2**64 and item == int(item) else float(item)


def _nanoseconds(time: Any) -> int:
    time = getattr(time, "asm8", time)  # pandas' own scalars are finer than the classes that they extend
    if isinstance(time, np.generic):
        cells = from_array(np.array([time]))
        return int(cells.values[0]) * cells.tick
    if isinstance(time, datetime.time):
        time = datetime.datetime.combine(_EPOCH, time)
    if isinstance(time, datetime.datetime):
        time = time - (_EPOCH if time.utcoffset() is None else _EPOCH.replace(tzinfo=datetime.UTC))
    elif isinstance(time, datetime.date):
        time = time - _EPOCH.date()
    return time // _MICROSECOND * 1000
