"""Columns of X that are the offset or `extra` rather than features. In X, they follow their rows through any tool."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxboost.config import Config, Feature
from jaxboost.data.arrays import ColumnLike, TableLike
from jaxboost.data.rows import named_columns
from jaxboost.data.schema import listed, position
from jaxboost.data.table import require_shape
from jaxboost.data.tables import Selection, Source, declared

OffsetColumn = Feature | Sequence[Feature] | None
ExtraColumns = str | Sequence[str] | Mapping[str, Feature] | None


class Parts(NamedTuple):
    """A table taken apart, as `dataset` wants it."""

    features: TableLike
    offset: ColumnLike
    extra: TableLike


@dataclasses.dataclass(frozen=True)
class SideColumns:
    """The role of each column of the training X, by position.

    Attributes:
        names: The name of each column, or None for each.
        features: The columns that trees split on.
        offset: No column, one, or one for each output.
        extra: The column that reaches the loss under each name.
    """

    names: list
    features: list[int]
    offset: list[int]
    extra: dict[str, int]

    @classmethod
    def of(cls, X: TableLike, offset_column: OffsetColumn, extra_columns: ExtraColumns) -> "SideColumns":
        names = Source.of(X).names
        offset = [position(names, column, "offset_column") for column in _as_list(offset_column)]
        if not isinstance(extra_columns, Mapping):
            extra_columns = {name: name for name in _as_list(extra_columns)}
        if not all(isinstance(name, str) for name in extra_columns):
            raise TypeError(
                "extra_columns reach the loss by name. For columns without one, pass a dict from the loss's argument "
                f"to the column's position, as in {{'cost': 3}}, not {list(extra_columns)}."
            )
        extra = {name: position(names, column, "extra_columns") for name, column in extra_columns.items()}
        taken = {*offset, *extra.values()}
        features = [index for index in range(len(names)) if index not in taken]
        if not features:
            raise ValueError("offset_column and extra_columns leave X no feature.")
        return cls(names, features, offset, extra)

    def split(self, X: TableLike, offset: ColumnLike, extra: TableLike, *, needs_extra: bool) -> Parts:
        """The parts of X, together with the `offset` and `extra` that were passed beside it."""
        source = Source.of(X)
        by_name = self.names[0] is not None and source.names[:1] != [None]
        if not by_name:
            require_shape((source.n_rows, len(source.names)), len(self.names))

        def numbers(index: int, setting: str) -> np.ndarray:
            found = source.find(self.names[index]) if by_name else index
            if found is None:
                raise ValueError(
                    f"X is missing {self.names[index]!r}, which {setting} names. It has {listed(source.names)}."
                )
            return source.numbers(found)

        if self.offset:
            if offset is not None:
                raise ValueError("offset_column takes the offset from X, so offset= cannot be given too.")
            columns = [numbers(index, "offset_column") for index in self.offset]
            offset = columns[0] if len(columns) == 1 else np.column_stack(columns)
        if self.extra and needs_extra:
            extra = dict(named_columns(extra))
            for name, index in self.extra.items():
                if name in extra:
                    raise ValueError(f"{name!r} is in both extra_columns and extra=. Give it once.")
                extra[name] = numbers(index, "extra_columns")
        if by_name:
            side_names = {str(self.names[index]) for index in (*self.offset, *self.extra.values())}
            features = [index for index, name in enumerate(source.names) if str(name) not in side_names]
        else:
            features = self.features
        return Parts(source.select(features), offset, extra)

    def categorical(self, categorical: Selection) -> list[bool]:
        """A mask of the features, from a setting that counts positions in X."""
        chosen = {self._feature(index, "categorical") for index in declared(categorical, self.names)}
        return [feature in chosen for feature in range(len(self.features))]

    def config(self, config: Config) -> Config:
        """`config` with constraints on the features, from those that count positions in X."""
        signs = config.monotone_constraints
        if isinstance(signs, Mapping):
            by_index = {position(self.names, column, "monotone_constraints"): sign for column, sign in signs.items()}
            signs = self._signs(by_index)
        elif signs is not None and len(signs) == len(self.names):
            signs = self._signs(dict(enumerate(signs)))
        sets = config.interaction_constraints
        if sets is not None:
            sets = [[self._key(column, "interaction_constraints") for column in members] for members in sets]
        return dataclasses.replace(config, monotone_constraints=signs, interaction_constraints=sets)

    def _signs(self, by_index: dict[int, int]) -> list[int]:
        signs = [0] * len(self.features)
        for index, sign in by_index.items():
            if sign:
                signs[self._feature(index, "monotone_constraints")] = sign
        return signs

    def _key(self, column: Hashable, setting: str) -> Feature:
        """A feature's name, or its position among the features if it has none."""
        index = position(self.names, column, setting)
        feature = self._feature(index, setting)
        return feature if self.names[index] is None else self.names[index]

    def _feature(self, index: int, setting: str) -> int:
        if index not in self.features:
            shown = index if self.names[index] is None else self.names[index]
            raise ValueError(f"{setting} names column {shown!r}, which is an offset or an extra column and no feature.")
        return self.features.index(index)


def _as_list(columns: OffsetColumn) -> list:
    if columns is None:
        return []
    return [columns] if isinstance(columns, str | int | np.integer) else list(columns)
