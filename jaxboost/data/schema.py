"""What a model remembers about the columns it was trained on."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Literal

import numpy as np

from jaxboost.data.spelling import Lookup

Kind = Literal["number", "category", "ordered", "datetime", "duration"]
_MOST_LISTED = 10


@dataclasses.dataclass(frozen=True)
class Column:
    """One feature. Trees see it as a float64, with NaN for a missing value.

    Columns are equal if they read a table alike, whatever their `fits_float32` and `unseen_share`.

    Attributes:
        name: The name in the training frame, or None if training data had no names.
        kind: A "datetime" is seen as nanoseconds since 1970 (UTC), and a "duration" as nanoseconds. A "category" is
            seen as its position in `categories`, and is split into sets. An "ordered" category is seen as its position
            in `order`, and is split like a number. An unseen category is a missing value.
        categories: The values of a "category" column: str, int, float or bool.
        origin: Subtracted from integers before they become floats, so that those beyond 2^53 stay distinct.
        fits_float32: Whether every training value stays on its side of each bin edge when both are cast to float32.
        order: The values of an "ordered" column, from the lowest to the highest.
        unseen_share: The share of new rows that training expects to have an unseen category, or None if unknown.
    """

    name: str | int | None = None
    kind: Kind = "number"
    categories: tuple[Hashable, ...] = ()
    origin: int = 0
    fits_float32: bool = dataclasses.field(default=True, compare=False)
    order: tuple[Hashable, ...] = ()
    unseen_share: float | None = dataclasses.field(default=None, compare=False)

    @property
    def is_categorical(self) -> bool:
        """Whether the values are categories, ordered or not."""
        return self.kind in ("category", "ordered")

    @property
    def is_blank(self) -> bool:
        """Whether training saw nothing here but nulls of no particular type."""
        return self.kind == "category" and not self.categories

    @functools.cached_property
    def lookup(self) -> Lookup:
        return Lookup(self.order or self.categories)

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


Schema = tuple[Column, ...]


class Summarized(tuple[Column, ...]):
    """A `Schema` that keeps what reading a table needs to know of it, since a model reads one for each prediction."""

    @functools.cached_property
    def recoded(self) -> list[int]:
        """The features whose numbers trees do not see as they are."""
        return [feature for feature, column in enumerate(self) if column.origin or column.kind != "number"]


def float32_flags(columns: Schema) -> tuple[bool, ...]:
    """A pytree that has columns holds these too, or `jax.jit` would hand back the flags of an earlier call."""
    return tuple(column.fits_float32 for column in columns)


def flagged(columns: Schema, fits_float32: Iterable[bool]) -> Schema:
    """`columns`, which go on fitting float32 only where these further rows do too."""
    return tuple(
        column if fits else dataclasses.replace(column, fits_float32=False)
        for column, fits in zip(columns, fits_float32, strict=True)
    )


def extends(new: Column, old: Column) -> bool:
    """Whether `new` is `old`, or `old` with more categories."""
    if old.is_blank:
        return new.name == old.name
    kept_categories = new.categories[: len(old.categories)]
    kept_order = tuple(value for value in new.order if value in old.lookup.exact)
    return dataclasses.replace(new, categories=kept_categories, order=kept_order) == old


def moved_thresholds(thresholds: np.ndarray, old: Column, new: Column) -> np.ndarray:
    """Thresholds on an ordered column, for an order into which more categories have been inserted."""
    new_positions = [new.lookup.exact[value] for value in old.order]
    moved = np.interp(thresholds, np.arange(len(old.order)), new_positions)
    is_inside = (thresholds >= 0) & (thresholds < np.inf)
    return np.where(is_inside, moved, thresholds)


def labels(columns: Schema) -> list[str]:
    """A name to show for each column."""
    return [f"x{index}" if column.name is None else str(column.name) for index, column in enumerate(columns)]


def position(names: Sequence[Hashable], feature: Hashable, setting: str) -> int:
    """The index of a feature given by name or by position. A name wins where both fit."""
    if feature is not None and feature in names:
        return names.index(feature)
    if hasattr(feature, "__index__") and 0 <= feature.__index__() < len(names):
        return feature.__index__()
    message = f"{setting} names {feature!r}, which is neither a column's name nor a position below {len(names)}."
    if names and names[0] is not None:
        message += f" The columns are {listed(names)}."
    raise ValueError(message)


def listed(names: Sequence) -> str:
    """The first few, for a message."""
    shown = str(list(names[:_MOST_LISTED]))
    return shown if len(names) <= _MOST_LISTED else f"{shown} and {len(names) - _MOST_LISTED} more"
