"""Binning a table in two steps, so that several hosts can code their own rows: find edges, then code with them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.config import MAX_BINS
from jaxboost.data import float32, pooled, sparse_edges, storage
from jaxboost.data.edges import choose, edges_of, quantiles, sample, sample_size, tally
from jaxboost.data.float32 import snap
from jaxboost.data.hosts import Hosts
from jaxboost.data.schema import Schema, labels
from jaxboost.data.table import Stream, Table
from jaxboost.data.words import floor_words, from_words, to_words
from jaxboost.kernels.cpu.runtime.threads import in_parallel
from jaxboost.kernels.layout import Binned, Layout, aligned_zeros, padded
from jaxboost.kernels.xla import binning as xla

_INFINITY = to_words(np.inf)
_CHUNK_CELLS = 2**22  # values that a thread sorts at a time, or one column
_THREAD_CELLS = 2**17  # values that are worth a thread


def find_edges(table: Stream | jax.Array, columns: Schema, live: Any, max_bins: int | None, hosts: Hosts) -> Any:
    """(features, bins, 2) words: each feature's ascending edges, filled up with +inf.

    Quantiles come from a sample. A column that shows no more than `max_bins` values there is read in full, so that
    rare values get their bins.

    Args:
        table: The rows, on the host or on a device.
        columns: Their schema. Categorical columns get no edges.
        live: (rows,) whether a row counts, or None if all do.
        max_bins: The most bins of a feature. None gives each distinct value one.
        hosts: The processes whose rows, one after another, make the table. Each takes its own part of the one sample.
    """
    if isinstance(table, Stream):
        return to_words(_host_edges(table, columns, live, max_bins, hosts))
    if max_bins is None and isinstance(table, jax.core.Tracer) and len(table) > MAX_BINS:
        raise ValueError(f"max_bins=None takes at most {MAX_BINS} traced rows, but X has {len(table)}. Set max_bins.")
    edges, is_crowded = _device_edges(table, live, max_bins or min(len(table), MAX_BINS))
    is_category = np.array([column.kind == "category" for column in columns])
    if max_bins is None and len(table) > MAX_BINS:
        _require_exact(np.asarray(is_crowded) & ~is_category, columns)
    return to_words(jnp.where(is_category[:, None], np.inf, edges))


def _host_edges(table: Stream, columns: Schema, live: Any, max_bins: int | None, hosts: Hosts) -> np.ndarray:
    is_category = np.array([column.kind == "category" for column in columns])
    find = sparse_edges.find_edges if storage.is_mostly_zeros(table, len(columns), hosts) else _dense_edges
    edges, is_crowded = find(table, is_category, live, max_bins, hosts)
    if max_bins is None:
        _require_exact(is_crowded, columns)
    return edges


def _dense_edges(
    table: Stream, is_category: np.ndarray, live: np.ndarray | None, max_bins: int | None, hosts: Hosts
) -> tuple[np.ndarray, np.ndarray]:
    """The edges, and which features have more distinct values than bins in all rows."""

    def fill(rows: np.ndarray | None, features: np.ndarray) -> np.ndarray:
        if hosts.count == 1 and isinstance(table, Table):
            return _fill(edges, table, rows, features)
        return pooled.fill_edges(hosts, edges, table, rows, features)

    rows = None if live is None else np.flatnonzero(live)
    counts = hosts.gather(table.n_rows if rows is None else len(rows))
    edges = np.full((len(is_category), min(max_bins or MAX_BINS, sum(counts))), np.inf)
    features = np.flatnonzero(~is_category)
    size = sample_size(max_bins or MAX_BINS)
    if size and size < sum(counts):
        chosen = sample(sum(counts), size, np) - sum(counts[: hosts.index])
        own = chosen[(chosen >= 0) & (chosen < counts[hosts.index])]
        is_crowded = fill(own if rows is None else rows[own], features)
        features = features[~is_crowded[features]]
    return edges, fill(rows, features)


def _fill(edges: np.ndarray, table: Table, rows: np.ndarray | None, features: np.ndarray) -> np.ndarray:
    """Set the edges of some features from some rows, and tell which have more distinct values there than bins."""
    n_rows, bins = table.n_rows if rows is None else len(rows), edges.shape[1]
    is_crowded = np.zeros(len(edges), bool)
    step = max(1, min(16, _CHUNK_CELLS // n_rows))

    def run(features: np.ndarray, start: int, stop: int) -> None:
        for first in range(start, stop, step):
            chunk = features[first : min(stop, first + step)]
            ordered = table.take(rows, chunk)
            ordered.sort()
            edges[chunk], is_crowded[chunk] = edges_of(ordered, bins)

    is_single = np.array([table.precision(feature) == np.float32 for feature in features], bool)
    for alike in features[is_single], features[~is_single]:
        in_parallel(functools.partial(run, alike), len(alike), -(-_THREAD_CELLS // n_rows))
    return is_crowded


@functools.partial(jax.jit, static_argnames="max_bins")
def _device_edges(X: jax.Array, live: jax.Array | None, max_bins: int) -> tuple[jax.Array, jax.Array]:
    """(features, max_bins) edges, and (features,) whether there are more distinct values than bins."""
    rows, features = X.shape
    size = sample_size(max_bins)
    live = jnp.ones(rows, bool) if live is None else live

    def of_column(column: jax.Array) -> tuple[jax.Array, jax.Array]:
        ordered = jnp.sort(column, stable=False)
        (even,), (holds,) = quantiles(ordered[None], max_bins)
        values, counts = tally(ordered)
        edges, is_crowded = jnp.where(holds, even, choose(values, counts, max_bins)), (counts > 0).sum() > max_bins
        return jnp.where(is_crowded, snap(edges, ordered), edges), is_crowded

    def of_all_rows(feature: jax.Array) -> tuple[jax.Array, jax.Array]:
        return of_column(jnp.where(live, X[:, feature], np.nan))

    if not size or size >= rows:
        return lax.map(of_all_rows, jnp.arange(features))
    live_before = jnp.cumsum(lax.optimization_barrier(live))  # XLA would take minutes to fold a long constant
    chosen = jnp.searchsorted(live_before, sample(live_before[-1], size, jnp), side="right")

    def of_sample(feature: jax.Array) -> tuple[jax.Array, jax.Array]:
        edges, is_crowded = of_column(X[chosen, feature])
        return lax.cond(is_crowded & (live_before[-1] > size), lambda _: (edges, is_crowded), of_all_rows, feature)

    return lax.map(of_sample, jnp.arange(features))


def _require_exact(is_crowded: np.ndarray, columns: Schema) -> None:
    if is_crowded.any():
        raise ValueError(
            f"max_bins=None gives every distinct value a bin, but column {labels(columns)[is_crowded.argmax()]!r} "
            f"has more than the limit of {MAX_BINS}. Set max_bins, or round the column."
        )


def unite(edges: Any, feature: np.ndarray, threshold: np.ndarray) -> Any:
    """`edges` with more thresholds, given as (splits,) features and (splits,) finite or -inf float64 values."""
    feature, threshold = np.unique([feature, threshold + 0.0], axis=1)
    feature = feature.astype(int)
    place = np.arange(len(feature)) - np.searchsorted(feature, feature)
    more = np.full((len(edges), place.max(initial=-1) + 1), np.inf)
    more[feature, place] = threshold
    xp = edges.__array_namespace__()

    def ascending(words: Any) -> Any:
        flip = (words[..., 1] >> 31) * np.uint32(2**32 - 1)
        order = xp.lexsort((words[..., 0] ^ flip, words[..., 1] ^ (flip | np.uint32(2**31))))
        return xp.take_along_axis(words, order[..., None], 1)

    edges = ascending(xp.concatenate([edges, to_words(more)], 1))
    repeated = (edges == xp.roll(edges, 1, 1)).all(-1, keepdims=True)
    return ascending(xp.where(repeated, _INFINITY[None, None], edges))


def _sizes(edges: Any, columns: Schema) -> tuple[Any, int]:
    """(features,) the bins or categories of each feature, and a bound on them that is known while tracing."""
    xp = edges.__array_namespace__()
    categories = np.array([len(column.categories) for column in columns], np.int32)
    size = xp.maximum(1 + (edges[..., 1] != _INFINITY[1]).sum(1, dtype=np.int32), categories)
    return size, int(max(edges.shape[1], categories.max()) if isinstance(size, jax.core.Tracer) else size.max())


class Coding(NamedTuple):
    """Binned rows that are yet to be placed, their edges as a `Dataset` holds them, and `float32.fits` of them."""

    binned: Binned
    edges: Any
    fits_float32: np.ndarray


def code(
    table: Stream | jax.Array, columns: Schema, edges: Any, live: Any, like: Binned | None, hosts: Hosts
) -> Coding:
    """`like` gives a layout and a type of code. Otherwise the layout has room for the missing values of all `hosts`."""
    traced = isinstance(edges, jax.core.Tracer)
    edges = edges if traced else np.asarray(edges)
    size, most = _sizes(edges, columns)
    if like is None:
        if most > MAX_BINS:
            raise ValueError(f"A feature would have {most} bins, but the limit is {MAX_BINS}. Lower max_bins.")
        edges = resized(edges, room_for(most))
    if isinstance(table, Stream) and not traced:
        stored = _code_on_host(table, columns, edges, size, live, hosts)
    else:
        assert isinstance(table, Table | jax.Array)
        X = jnp.asarray(table.block(0, table.n_rows)) if isinstance(table, Table) else table
        stored = _code_in_jax(X, columns, edges, float32.fits(table, edges, live))
    fits = np.all(hosts.gather(stored.fits_float32), 0)
    if like is not None:
        return Coding(stored.with_layout(like.layout), edges, fits)
    has_missing = stored.has_missing if traced else np.any(hosts.gather(np.asarray(stored.has_missing)), 0)
    is_category = tuple(column.kind == "category" for column in columns)
    return Coding(stored.with_layout(Layout.of(size, has_missing, is_category, most)), edges, fits)


def _code_on_host(
    table: Stream, columns: Schema, edges: np.ndarray, size: np.ndarray, live: np.ndarray | None, hosts: Hosts
) -> storage.Stored:
    @functools.cache
    def limits(dtype: np.dtype) -> np.ndarray:
        return _limits(_floor(from_words(edges[:, : size.max()]), dtype), columns)

    if storage.suits_entries(table, len(columns), hosts):
        return storage.code_sparse(table, limits, size, live, hosts)
    return storage.code_dense(table, limits, edges, size, live, hosts)


def _code_in_jax(X: jax.Array, columns: Schema, edges: Any, fits: np.ndarray) -> storage.Stored:
    limits = _limits(floor_words(edges, X.dtype), columns)
    by_row, by_column, has_missing = xla.code_rows(X, limits, storage.code_type(edges))
    bundled = np.array([False]) if jax.default_backend() == "cpu" else None
    return storage.Stored(functools.partial(Binned, by_row, by_column, bundled=bundled), has_missing, fits)


def room_for(bins: int) -> int:
    """The edges that a `Dataset` keeps for each feature, if one has so many bins."""
    return 255 if bins <= 255 else padded(int(bins))


def resized(edges: Any, room: int) -> Any:
    filling = np.broadcast_to(_INFINITY, (len(edges), max(0, room - edges.shape[1]), 2))
    if isinstance(edges, jax.Array):
        return jnp.concatenate([edges[:, :room], filling], 1)
    return np.concatenate([edges[:, :room], filling], 1, out=aligned_zeros((len(edges), room, 2), np.uint32))


def _floor(values: np.ndarray, dtype: Any) -> np.ndarray:
    """`floor_words` on the host."""
    with np.errstate(over="ignore", under="ignore"):
        rounded = values.astype(dtype)
        return np.nextafter(rounded, -np.inf, out=rounded, where=rounded > values)


def _limits(edges: Any, columns: Schema) -> Any:
    """(features, room) what a kernel searches: a category's position is binned like a whole number."""
    last = np.array([len(column.categories) - 1 for column in columns])
    position = np.arange(edges.shape[1], dtype=edges.dtype)[None]
    return edges.__array_namespace__().where(position < last[:, None], position, edges)
