"""Scores and leaves for new rows: from the CPU kernel when all is on the host, otherwise from its XLA twin."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.data import tables
from jaxboost.data.schema import Schema
from jaxboost.data.words import floor_words, to_words
from jaxboost.kernels.xla import forest as xla
from jaxboost.model.tree import Tree

if TYPE_CHECKING:
    from jaxboost.model.model import Model

_CHUNK_CELLS = 2**20  # of the input, converted at a time by each thread
_THREAD_WORK = 2**18  # rows times trees and columns that are worth starting a thread for
_XLA_ROWS = 256


def raw_scores(model: "Model", X: Any, offset: Any, n_rounds: Any, temperature: Any) -> Any:
    """(rows[, outputs])."""
    if n_rounds is not None:
        model.check(n_rounds)
    if temperature is not None:
        temperature = _temperatures(temperature, len(model.columns))
    if tables.on_device(X) or model._is_traced or any(map(_is_traced, (offset, n_rounds, temperature))):
        rows = _device_rows(model, X)
        scores = _device_scores(_without_extras(model), rows, n_rounds, temperature)
    elif temperature is None:
        scores = _host_scores(model, X, n_rounds)
    else:
        scores = _xla_host_scores(model, X, n_rounds, temperature)
    return scores if offset is None else scores + _offsets(offset, scores)


def leaf_indices(model: "Model", X: Any) -> Any:
    """(rows, rounds[, outputs]) int32."""
    if tables.on_device(X) or model._is_traced:
        rows = _device_rows(model, X)
        leaves = _device_leaves(model.trees, rows, model.status)
        return leaves if _is_traced(model.kept_rounds) else leaves[:, : model.n_rounds]
    from jaxboost.kernels.cpu.predict.forest import find_leaves

    forest, table = model._forest, tables.read(X, model.columns)
    leaves = np.empty((table.n_rows, len(forest.trees) - 1), np.int32)
    _in_chunks(lambda block, part: find_leaves(forest, block, part), table, leaves, model)
    return leaves.reshape(table.n_rows, model.n_rounds, *model.trees.shape[1:])


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _offsets(offset: Any, scores: Any) -> Any:
    if not _is_traced(offset):
        offset = np.asarray(offset, np.float64)
    if scores.ndim == 1 and offset.shape[1:] == (1,):
        offset = offset[:, 0]
    if offset.shape not in ((), scores.shape):
        raise ValueError(f"offset must have the shape {scores.shape} of the raw scores, but has {offset.shape}.")
    if not _is_traced(offset) and not np.isfinite(offset).all():
        row = np.argwhere(~np.isfinite(np.atleast_1d(offset)))[0, 0]
        raise ValueError(f"offset must be finite, but is {np.atleast_1d(offset)[row]} in row {row}.")
    return offset


def _temperatures(temperature: Any, n_features: int) -> Any:
    xp: Any = jnp if any(map(_is_traced, jax.tree.leaves(temperature))) else np
    widths = xp.asarray(temperature, float)
    if widths.shape not in ((), (n_features,)) or (xp is np and not np.all((widths >= 0) & (widths < np.inf))):
        raise ValueError(
            f"temperature must be finite and not negative, one number or one for each of the {n_features} features, "
            f"but is {temperature!r}."
        )
    return xp.broadcast_to(widths, (n_features,))


def _host_scores(model: "Model", X: Any, n_rounds: Any) -> np.ndarray:
    from jaxboost.kernels.cpu.predict.forest import sum_leaves

    forest, table, intercept = model._forest, tables.read(X, model.columns), model.intercept
    n_trees = len(forest.trees) - 1
    if n_rounds is not None:
        n_trees = n_trees // max(1, model.n_rounds) * int(n_rounds)
    scores = np.empty((table.n_rows, intercept.size))
    _in_chunks(lambda block, part: sum_leaves(forest, n_trees, block, part), table, scores, model)
    scores += intercept
    return scores if intercept.ndim else scores[:, 0]


def _in_chunks(run: Any, table: Any, result: np.ndarray, model: "Model") -> None:
    """Call `run(rows of the table, those of the result)` for all rows, on threads if there are enough."""
    from jaxboost.kernels.cpu.predict.forest import BLOCK
    from jaxboost.kernels.cpu.runtime.threads import in_parallel

    chunk = BLOCK * max(1, _CHUNK_CELLS // (BLOCK * max(1, len(model.columns))))

    def run_range(first: int, last: int) -> None:
        for start in range(first, last, chunk):
            stop = min(start + chunk, last)
            run(table.block(start, stop), result[start:stop])

    work = BLOCK * (len(model._forest.trees) + len(model.columns))
    in_parallel(run_range, table.n_rows, BLOCK * max(1, _THREAD_WORK // work))


def _xla_host_scores(model: "Model", X: Any, n_rounds: Any, temperature: np.ndarray | None) -> np.ndarray:
    """In float64, and in blocks of one size so that a new batch size does not compile."""
    model._checked  # noqa: B018
    table, bare = tables.read(X, model.columns), _without_extras(model)
    scores = np.empty((table.n_rows, *model.intercept.shape))
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        bare = jax.device_put(bare)
        for start in range(0, table.n_rows, _XLA_ROWS):
            size, block = min(_XLA_ROWS, table.n_rows - start), np.zeros((_XLA_ROWS, len(model.columns)))
            block[:size] = table.block(start, start + size)
            rows = xla.Rows(block, None, _counts(model.columns))
            scores[start : start + size] = np.asarray(_device_scores(bare, rows, n_rounds, temperature))[:size]
    return scores


def _without_extras(model: "Model") -> tuple:
    """What a score depends on. The rest, such as the link, would only cause recompiling."""
    return model.trees, model.intercept_terms, model.kept_rounds, model.status


def _counts(columns: Schema) -> np.ndarray:
    return np.array([len(column.categories) if column.kind == "category" else -1 for column in columns], np.int32)


def _device_rows(model: "Model", X: Any) -> xla.Rows:
    model._checked  # noqa: B018
    if tables.on_device(X):
        return xla.Rows(tables.read_device(X, model.columns), None, _counts(model.columns))
    table = tables.read(X, model.columns)
    values = table.block(0, table.n_rows)
    if values.dtype == jax.dtypes.canonicalize_dtype(values.dtype):
        return xla.Rows(values, None, _counts(model.columns))
    with np.errstate(over="ignore"):
        return xla.Rows(values.astype(np.float32), _keys(to_words(values)), _counts(model.columns))


def _keys(words: Any) -> Any:
    """(..., 2) words of float64 values -> words whose unsigned order is that of the values, with -0 equal to 0."""
    xp, sign = words.__array_namespace__(), np.uint32(1 << 31)
    low, high = words[..., 0], words[..., 1]
    negative = (high > sign) | (high == sign) & (low > 0)
    return xp.stack([xp.where(negative, ~low, low), xp.where(negative, ~high, high | sign)], -1)


def _splits(trees: Tree, rows: xla.Rows) -> tuple[xla.Splits, ...]:
    return tuple(
        xla.Splits(
            level.feature,
            floor_words(level.threshold_words, rows.values.dtype),
            None if rows.keys is None else _keys(level.threshold_words),
            level.categories,
            level.missing_left,
            level.children,
        )
        for level in trees.levels
    )


@jax.jit
def _device_scores(model: tuple, rows: xla.Rows, n_rounds: Any, temperature: Any) -> jax.Array:
    trees, intercept_terms, kept, status = model
    n_rounds = kept if n_rounds is None else n_rounds
    used = jnp.expand_dims(jnp.arange(len(trees)) < n_rounds, range(1, trees.values.ndim))
    values = jnp.where(used, trees.values.astype(float), 0)
    scores = xla.sum_leaves(rows, _splits(trees, rows), values, temperature).astype(float)
    sound = (status == 0) & (n_rounds >= 0) & (n_rounds <= kept)
    if temperature is not None:
        sound &= jnp.all(temperature >= 0)
    # A product, because a `where` would give a failed model a gradient of 0.
    return (scores + intercept_terms.astype(float).sum(0, keepdims=True)) * jnp.where(sound, 1, jnp.nan)


@jax.jit
def _device_leaves(trees: Tree, rows: xla.Rows, status: Any) -> jax.Array:
    return jnp.where(status == 0, jnp.moveaxis(xla.find_leaves(rows, _splits(trees, rows)), -1, 0), -1)
