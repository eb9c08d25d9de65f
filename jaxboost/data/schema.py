"""What a model remembers about the columns it was trained on."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Column:
    """One feature. Trees see it as a float64, with NaN for a missing value.

    Attributes:
        name: The name in the training frame, or None if training data had no names.
        kind: A "datetime" is seen as nanoseconds since 1970 (UTC), a "duration" as nanoseconds, and a "category" as
            its position in `categories`. An unseen category is a missing value.
        categories: The values of a categorical column: str, int, float or bool.
        origin: Subtracted from integers before they become floats, so that those beyond 2^53 stay distinct.
        fits_float32: Whether every training value stays on its side of each bin edge when both are cast to float32.
            It describes the rows and not how to read them, so columns that differ only in this are equal.
    """

    name: str | int | None = None
    kind: Literal["number", "category", "datetime", "duration"] = "number"
    categories: tuple[Hashable, ...] = ()
    origin: int = 0
    fits_float32: bool = dataclasses.field(default=True, compare=False)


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


def labels(columns: Schema) -> list[str]:
    """A name to show for each column."""
    return [f"x{index}" if column.name is None else str(column.name) for index, column in enumerate(columns)]


def position(names: Sequence[Hashable], feature: Hashable, setting: str) -> int:
    """The index of a feature given by name or by position. A name wins where both fit."""
    if feature is not None and feature in names:
        return names.index(feature)
    if hasattr(feature, "__index__") and 0 <= feature.__index__() < len(names):
        return feature.__index__()
    raise ValueError(
        f"{setting} names {feature!r}, which is neither a column's name nor a position below {len(names)}."
        + f" The columns are {listed(names)}." * (names[0] is not None)
    )


def listed(names: Sequence) -> str:
    """The first few, for a message."""
    return f"{list(names[:10])}" + f" and {len(names) - 10} more" * (len(names) > 10)
