"""Binning a table that is only ever in memory one batch at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxboost.data import pooled, rows, tables
from jaxboost.data.alignment import require_aligned
from jaxboost.data.arrays import ColumnLike, TableLike, as_numpy, imported, is_tracer
from jaxboost.data.dataset import Binning, Dataset, Fitted, checked_fields, require_size
from jaxboost.data.groups import group_numbers
from jaxboost.data.schema import Schema, listed
from jaxboost.data.table import Stream, Table

Batches = Callable[[], Iterable[tuple]]
_OPTIONS = ("weight", "offset", "extra", "groups")


class _PerRow(NamedTuple):
    """What a batch has beside its features, as NumPy arrays, or None."""

    y: np.ndarray
    weight: np.ndarray | None
    offset: np.ndarray | None
    extra: dict[str, np.ndarray]
    groups: np.ndarray | None


def dataset_from_batches(
    batches: Batches,
    *,
    categorical: tables.Selection = None,
    max_bins: int | None = 255,
    like: Dataset | Fitted | None = None,
    mesh: Mesh | None = None,
) -> Dataset:
    """What `dataset` makes of all batches together, without ever holding more than one of them as floats.

    Args:
        batches: A function without arguments that yields `(X, y)`, or `(X, y, options)` with a dict of any of
            "weight", "offset", "extra" and "groups". Each is as for `dataset`. It is called up to five times, and must
            yield the same rows in the same batches each time.
        categorical: As for `dataset`.
        max_bins: As for `dataset`.
        like: As for `dataset`.
        mesh: As for `dataset`. If it spans several processes, each yields its own rows.
    """
    binning = Binning.of(categorical, max_bins, like, mesh)
    with jax.ensure_compile_time_eval():
        with binning.hosts.together():
            if not callable(batches):
                raise TypeError(
                    "batches must be a function that yields the batches anew each time, but is a "
                    f"{type(batches).__name__}. Pass a generator function without calling it, or `lambda: [...]`."
                )
            if isinstance(like, Dataset) and is_tracer(like.edges):
                raise TypeError("Batches cannot be binned like a traced Dataset. Bin them outside jit and vmap.")
            first = _first_pass(batches, binning)
            n_rows = len(first.per_row.y)
            require_size(n_rows, len(first.learned.columns), is_sparse=first.is_sparse)
            fields = checked_fields(*first.per_row[:-1], n_rows, copy=False)
            ids = first.per_row.groups
            group = None if ids is None else group_numbers(ids, n_rows, fields.weight)
        binning.require_same_everywhere(has_groups=group is not None)
        columns = pooled.pool_columns(binning.hosts, first.learned, binning.known_columns)
        live = _live(fields.weight)
        return Dataset(*fields, binning.code(_Stream(batches, first, columns, live), columns, live, group))


class _FirstPass(NamedTuple):
    per_row: _PerRow
    learned: pooled.Learned
    is_sparse: bool


def _first_pass(batches: Batches, binning: Binning) -> _FirstPass:
    """Keep all but the features, and learn what the columns are."""
    kept: list[_PerRow] = []
    learned = None
    is_sparse = False
    for number, source, y, options in _opened(batches):
        try:
            per_row = _per_row(y, options, source.n_rows)
            if kept and _described(per_row) != _described(kept[0]):
                raise ValueError(f"It has {_described(per_row)}, but the first has {_described(kept[0])}.")
            table, columns = binning.read(source, _live(per_row.weight))
            assert isinstance(table, Table)  # `_opened` brings batches to the host
            own = pooled.Learned.of(table, columns)
            if learned is not None and [column.name for column in columns] != learned.names:
                raise ValueError(f"Its columns are {listed(own.names)}, but the first has {listed(learned.names)}.")
            learned = own if learned is None else pooled.merged([learned, own], binning.known_columns, "batch")
        except (TypeError, ValueError) as error:
            error.add_note(f"This is in batch {number}, whose rows are counted from 0.")
            raise
        is_sparse = table.is_sparse
        kept.append(per_row)
    if learned is None:
        raise ValueError("batches() yielded no rows.")
    return _FirstPass(jax.tree.map(lambda *parts: np.concatenate(parts), *kept), learned, is_sparse)


def _opened(batches: Batches) -> Iterator[tuple[int, tables.Source, ColumnLike, Mapping]]:
    """The number, the table, the target and the options of each batch that has rows."""
    for number, batch in enumerate(batches()):
        if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
            raise TypeError(f"Batch {number} must be (X, y) or (X, y, options), but is a {type(batch).__name__}.")
        X, y = batch[:2]
        options = batch[2] if len(batch) == 3 else {}
        if not isinstance(options, Mapping) or set(options) - set(_OPTIONS):
            raise TypeError(f"The third part of batch {number} must be a dict with keys among {list(_OPTIONS)}.")
        require_aligned(X=X, y=y, **options)
        source = tables.Source.of(_on_host(X))
        if source.n_rows:
            yield number, source, y, options


def _on_host(X: TableLike) -> TableLike:
    X = imported(X)
    return np.asarray(X) if isinstance(X, jax.Array) else X


def _per_row(y: ColumnLike, options: Mapping, n_rows: int) -> _PerRow:
    """All are copies, since a reader may fill the same memory with its next batch."""

    def numbers(values: ColumnLike, name: str) -> np.ndarray:
        return np.array(rows.per_row(values, name, n_rows))

    weight, offset, extra, groups = map(options.get, _OPTIONS)
    if groups is not None and len(groups) != n_rows:
        raise ValueError(f"groups has {len(groups)} rows, but X has {n_rows}.")
    return _PerRow(
        y=numbers(y, "y"),
        weight=None if weight is None else numbers(weight, "weight"),
        offset=None if offset is None else numbers(offset, "offset"),
        extra={name: numbers(column, f"extra[{name!r}]") for name, column in rows.named_columns(extra).items()},
        groups=None if groups is None else np.array(as_numpy(groups)),
    )


def _described(per_row: _PerRow) -> dict[str, tuple[int, ...]]:
    """The shape of each part in one row."""
    parts = jax.tree.leaves_with_path(per_row)
    return {jax.tree_util.keystr(path).lstrip("."): array.shape[1:] for path, array in parts}


def _live(weight: np.ndarray | None) -> np.ndarray | None:
    return None if weight is None or (weight > 0).all() else weight.ravel() > 0


class _Stream(Stream):
    """The batches, read again. Codes are matched to the first pass's targets by position, so those must not move."""

    def __init__(self, batches: Batches, first: _FirstPass, columns: Schema, live: np.ndarray | None) -> None:
        self.n_rows = len(first.per_row.y)
        self.is_sparse = first.is_sparse
        self._batches = batches
        self._y = first.per_row.y
        self._columns = columns
        self._live = live
        self._nonzero_share: float | None = None  # that of the first batch, which stands for all

    def parts(self) -> Iterator[tuple[range, Table]]:
        start = 0
        for _, source, y, _ in _opened(self._batches):
            stop = start + source.n_rows
            if not np.array_equal(rows.as_numbers(y, "y"), self._y[start:stop], equal_nan=True):
                raise _changed(start)
            live = None if self._live is None else self._live[start:stop]
            yield range(start, stop), source.read_host(self._columns, live)
            start = stop
        if start != self.n_rows:
            raise _changed(start)

    def nonzero_share(self) -> float:
        if self._nonzero_share is None:
            _, first = next(self.parts())
            self._nonzero_share = first.nonzero_share()
        return self._nonzero_share


def _changed(row: int) -> ValueError:
    return ValueError(
        f"batches() gave other rows when it was called again, from row {row} on. It must start again from the first "
        "batch each time, and must not shuffle or sample."
    )
