"""Scores and leaves for new rows: from the CPU kernel when all is on the host, otherwise from its XLA twin."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.data import records, tables
from jaxboost.data.alignment import require_aligned
from jaxboost.data.arrays import Array, ColumnLike, TableLike, imported, is_tracer
from jaxboost.data.rows import as_numbers, checked_extra, named_columns
from jaxboost.data.schema import Schema
from jaxboost.data.table import Sparse, Table
from jaxboost.data.words import floor_words, to_words
from jaxboost.fork import require_unforked
from jaxboost.kernels.xla import forest as xla
from jaxboost.losses.links import apply_link, named_arguments
from jaxboost.model.tree import Tree

if TYPE_CHECKING:
    from jaxboost.kernels.cpu.predict.forest import Entries, Forest

_CHUNK_CELLS = 2**20  # of the input, converted at a time by each thread
_THREAD_WORK = 2**18  # rows times trees and columns that are worth starting a thread for
_XLA_ROWS = 256


class Ensemble(Protocol):
    """A `Model`, as far as prediction needs it."""

    @property
    def trees(self) -> Tree: ...
    @property
    def columns(self) -> Schema: ...
    @property
    def intercept(self) -> Array: ...
    @property
    def intercept_terms(self) -> Array: ...
    @property
    def n_rounds(self) -> Array: ...
    @property
    def kept_rounds(self) -> Array: ...
    @property
    def status(self) -> Array: ...
    @property
    def _is_traced(self) -> bool: ...
    @property
    def _checked(self) -> bool: ...
    @property
    def _forest(self) -> "Forest": ...
    def check(self, n_rounds: Array | None = None) -> None: ...


class _ScoreTerms(NamedTuple):
    """What a score depends on. The rest of a model, such as its link, would only cause recompiling."""

    trees: Tree
    intercept_terms: Array
    kept_rounds: Array
    status: Array


def raw_scores(model: Ensemble, X: TableLike, offset: ColumnLike, n_rounds: Array, temperature: Array) -> Array:
    """(rows[, outputs])."""
    X = imported(X)
    if offset is not None:
        require_aligned(X=X, offset=offset)
    if n_rounds is not None:
        model.check(n_rounds)
    if temperature is not None:
        temperature = _temperatures(temperature, len(model.columns))
    if isinstance(X, jax.Array) or model._is_traced or any(map(is_tracer, (offset, n_rounds, temperature))):
        rows = _device_rows(model, X)
        scores = _device_scores(_score_terms(model), rows, n_rounds, temperature)
    elif temperature is None:
        scores = _host_scores(model, X, n_rounds)
    else:
        scores = _xla_host_scores(model, X, n_rounds, temperature)
    return scores if offset is None else scores + _offsets(offset, scores)


def linked(link: str | Callable, raw: Array, params: dict[str, Array], extra: TableLike) -> Array:
    """Predictions from raw scores. A link that is a function gets the parameters and extra columns that it names."""
    if not callable(link):
        return apply_link(link, raw)
    require_unforked()
    given = named_columns(extra)
    columns = {}
    for name, is_needed in named_arguments(link).items():
        if name in given and name in params:
            raise ValueError(f"The name {name!r} would reach the inverse link twice: it is in extra and Model.params.")
        if name in given:
            columns[name] = _for_each_row(given[name], name, len(raw))
        elif is_needed and name not in params:
            raise ValueError(
                f"The inverse link needs {name!r}, which is not among the model's params. Pass it as "
                f"predict(X, extra={{{name!r}: ...}}), or use predict_raw."
            )
    if any(map(is_tracer, columns.values())):
        raw = jnp.asarray(raw)
    return apply_link(link, raw, params, columns)


def _for_each_row(column: ColumnLike, name: str, n_rows: int) -> Array:
    values = as_numbers(column, f"extra[{name!r}]")
    if not values.ndim:
        values = values[None].repeat(n_rows)
    return checked_extra({name: values}, n_rows, None)[name]


def leaf_indices(model: Ensemble, X: TableLike) -> Array:
    """(rows, rounds[, outputs]) int32."""
    X = imported(X)
    if isinstance(X, jax.Array) or model._is_traced:
        rows = _device_rows(model, X)
        leaves = _device_leaves(model.trees, rows, model.status)
        return leaves if is_tracer(model.kept_rounds) else leaves[:, : model.n_rounds]
    from jaxboost.kernels.cpu.predict.forest import find_leaves

    forest = model._forest
    table = records.read(X, model.columns)
    leaves = np.empty((table.n_rows, len(forest.trees) - 1), np.int32)
    _in_chunks(lambda block, part: find_leaves(forest, block, part), table, leaves, model)
    return leaves.reshape(table.n_rows, model.n_rounds, *model.trees.shape[1:])


def _offsets(offset: ColumnLike, scores: Array) -> Array:
    if not is_tracer(offset):
        offset = np.asarray(as_numbers(offset, "offset"), np.float64)
    if scores.ndim == 1 and offset.shape[1:] == (1,):
        offset = offset[:, 0]
    if offset.shape not in ((), scores.shape):
        raise ValueError(f"offset must have the shape {scores.shape} of the raw scores, but has {offset.shape}.")
    if not is_tracer(offset) and not np.isfinite(offset).all():
        row = np.argwhere(~np.isfinite(np.atleast_1d(offset)))[0, 0]
        raise ValueError(f"offset must be finite, but is {np.atleast_1d(offset)[row]} in row {row}.")
    return offset


def _temperatures(temperature: Array, n_features: int) -> Array:
    is_traced = any(map(is_tracer, jax.tree.leaves(temperature)))
    xp = jnp if is_traced else np
    widths = xp.asarray(temperature, float)
    is_in_range = is_traced or np.all((widths >= 0) & (widths < np.inf))
    if widths.shape not in ((), (n_features,)) or not is_in_range:
        raise ValueError(
            f"temperature must be finite and not negative, one number or one for each of the {n_features} features, "
            f"but is {temperature!r}."
        )
    return xp.broadcast_to(widths, (n_features,))


def _host_scores(model: Ensemble, X: TableLike, n_rounds: Array) -> np.ndarray:
    from jaxboost.kernels.cpu.predict.forest import sum_leaves

    forest = model._forest
    table = records.read(X, model.columns)
    intercept = model.intercept
    n_trees = len(forest.trees) - 1
    if n_rounds is not None:
        n_trees = n_trees // max(1, model.n_rounds) * int(n_rounds)
    scores = np.empty((table.n_rows, intercept.size))
    _in_chunks(lambda block, part: sum_leaves(forest, n_trees, block, part), table, scores, model)
    scores += intercept
    return scores if intercept.ndim else scores[:, 0]


def _in_chunks(
    run: "Callable[[np.ndarray | Entries, np.ndarray], object]", table: Table, result: np.ndarray, model: Ensemble
) -> None:
    """Call `run(rows of the table, those of the result)` for all rows, on threads if there are enough."""
    from jaxboost.kernels.cpu.predict.forest import BLOCK
    from jaxboost.kernels.cpu.runtime.threads import in_parallel

    read: Callable[[int, int], np.ndarray | Entries] = table.block
    cells_in_row = len(model.columns)
    if isinstance(table, Sparse) and table.n_rows and not table.replaced:
        read = functools.partial(_entries, table)
        cells_in_row = table.row_values()
    chunk = BLOCK * max(1, _CHUNK_CELLS // (BLOCK * max(1, cells_in_row)))

    def run_range(first: int, last: int) -> None:
        for start in range(first, last, chunk):
            stop = min(start + chunk, last)
            run(read(start, stop), result[start:stop])

    work = BLOCK * (len(model._forest.trees) + cells_in_row)
    in_parallel(run_range, table.n_rows, BLOCK * max(1, _THREAD_WORK // work))


def _entries(table: Sparse, start: int, stop: int) -> "Entries":
    from jaxboost.kernels.cpu.predict.forest import Entries

    rows = table.sparse_rows(start, stop)
    return Entries(rows.indptr.astype(np.int64), rows.indices.astype(np.int64), rows.data.astype(np.float64))


def _xla_host_scores(model: Ensemble, X: TableLike, n_rounds: Array, temperature: np.ndarray | None) -> np.ndarray:
    """In float64, and in blocks of one size so that a new batch size does not compile."""
    require_unforked()
    model._checked  # noqa: B018
    table = records.read(X, model.columns)
    scores = np.empty((table.n_rows, *model.intercept.shape))
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        terms = jax.device_put(_score_terms(model))
        for start in range(0, table.n_rows, _XLA_ROWS):
            size = min(_XLA_ROWS, table.n_rows - start)
            block = np.zeros((_XLA_ROWS, len(model.columns)))
            block[:size] = table.block(start, start + size)
            rows = xla.Rows(block, None, _category_counts(model.columns))
            scores[start : start + size] = np.asarray(_device_scores(terms, rows, n_rounds, temperature))[:size]
    return scores


def _score_terms(model: Ensemble) -> _ScoreTerms:
    return _ScoreTerms(model.trees, model.intercept_terms, model.kept_rounds, model.status)


def _category_counts(columns: Schema) -> np.ndarray:
    """(features,) the number of categories, or -1 for a column that is split like a number."""
    return np.array([len(column.categories) if column.kind == "category" else -1 for column in columns], np.int32)


def _device_rows(model: Ensemble, X: TableLike) -> xla.Rows:
    require_unforked()
    model._checked  # noqa: B018
    if tables.on_device(X):
        return xla.Rows(tables.read_device(X, model.columns), None, _category_counts(model.columns))
    table = records.read(X, model.columns)
    values = table.block(0, table.n_rows)
    if values.dtype == jax.dtypes.canonicalize_dtype(values.dtype):
        return xla.Rows(values, None, _category_counts(model.columns))
    with np.errstate(over="ignore"):
        return xla.Rows(values.astype(np.float32), _sort_keys(to_words(values)), _category_counts(model.columns))


def _sort_keys(words: Array) -> Array:
    """(..., 2) words of float64 values -> words whose unsigned order is that of the values, with -0 equal to 0."""
    xp = words.__array_namespace__()
    sign = np.uint32(1 << 31)
    low = words[..., 0]
    high = words[..., 1]
    negative = (high > sign) | (high == sign) & (low > 0)
    return xp.stack([xp.where(negative, ~low, low), xp.where(negative, ~high, high | sign)], -1)


def _splits(trees: Tree, rows: xla.Rows) -> tuple[xla.Splits, ...]:
    return tuple(
        xla.Splits(
            level.feature,
            floor_words(level.threshold_words, rows.values.dtype),
            None if rows.keys is None else _sort_keys(level.threshold_words),
            level.categories,
            level.missing_left,
            level.children,
        )
        for level in trees.levels
    )


@jax.jit
def _device_scores(terms: _ScoreTerms, rows: xla.Rows, n_rounds: Array, temperature: Array) -> jax.Array:
    trees = terms.trees
    n_rounds = terms.kept_rounds if n_rounds is None else n_rounds
    used = jnp.expand_dims(jnp.arange(len(trees)) < n_rounds, range(1, trees.values.ndim))
    values = jnp.where(used, trees.values.astype(float), 0)
    scores = xla.sum_leaves(rows, _splits(trees, rows), values, temperature).astype(float)
    sound = (terms.status == 0) & (n_rounds >= 0) & (n_rounds <= terms.kept_rounds)
    if temperature is not None:
        sound &= jnp.all(temperature >= 0)
    # A product, because a `where` would give a failed model a gradient of 0.
    return (scores + terms.intercept_terms.astype(float).sum(0, keepdims=True)) * jnp.where(sound, 1, jnp.nan)


@jax.jit
def _device_leaves(trees: Tree, rows: xla.Rows, status: Array) -> jax.Array:
    return jnp.where(status == 0, jnp.moveaxis(xla.find_leaves(rows, _splits(trees, rows)), -1, 0), -1)
