"""Finding a value among a column's categories, also when it is spelled another way."""

import collections
import decimal
import functools
import re
import unicodedata
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

_NUMBER = re.compile(r"[-+]?(\d{1,400}\.?\d{0,400}|\.\d{1,400})(e[-+]?\d{1,3})?")
_INVISIBLE = "\ufeff\u200b"  # a byte order mark and a zero-width space, which `str.strip` keeps
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class _RoundsTo(NamedTuple):
    """The key of the categories that become this number in float32."""

    number: float


class Lookup:
    """The positions of a column's categories.

    Attributes:
        exact: The position of each category.
    """

    def __init__(self, categories: tuple[Hashable, ...]) -> None:
        self.exact = {category: position for position, category in enumerate(categories)}

    def matches(self, value: Hashable) -> list[int]:
        """The position of a category that equals `value`, or else those of all that it is another spelling of."""
        if value in self.exact:
            return [self.exact[value]]
        keys = _spellings(value)
        number = as_number(value)
        if isinstance(number, float):
            keys.append(_RoundsTo(number))
            rounded = _as_float32(number)
            if not rounded.is_integer():
                keys.append(rounded)
        return sorted({position for key in keys for position in self._by_spelling.get(key, ())})

    @functools.cached_property
    def numbers(self) -> list[int | float]:
        """The categories that can be read as numbers, as those numbers."""
        return [number for number in map(as_number, self.exact) if number is not None]

    @functools.cached_property
    def has_text(self) -> bool:
        return any(isinstance(category, str) for category in self.exact)

    @functools.cached_property
    def _by_spelling(self) -> dict[Hashable, list[int]]:
        positions = collections.defaultdict(list)
        for category, position in self.exact.items():
            for key in _spellings(category):
                positions[key].append(position)
                if isinstance(key, float):
                    positions[_RoundsTo(_as_float32(key))].append(position)
        return dict(positions)


def as_number(value: Hashable) -> int | float | None:
    """The number that a value is or spells. A whole number is an exact int, so rounding never merges two ids."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, int | float):
        return value
    text = _folded(str(value))
    if not _NUMBER.fullmatch(text):
        return None
    number = decimal.Decimal(text)
    return int(number) if number == number.to_integral_value() else float(number)


def _spellings(value: Hashable) -> list[Hashable]:
    """The keys that two spellings of one category share."""
    keys: list[Hashable] = []
    if isinstance(value, str | bool):
        keys.append(_folded(str(value)))
    number = as_number(value)
    if number is not None:
        keys.append(number)
    return keys


def _folded(text: str) -> str:
    """Text without case, outer spaces or differences of Unicode form. Folding the case can undo the normal form."""
    caseless = unicodedata.normalize("NFKC", text).casefold()
    return unicodedata.normalize("NFKC", caseless).strip().strip(_INVISIBLE).strip()


def _as_float32(number: float) -> float:
    return float(np.float32(number)) if abs(number) <= _FLOAT32_MAX else number
