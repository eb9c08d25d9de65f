"""`best_splits` in plain JAX, from a backend's `best_cells` and `ordered_sums`."""

import functools
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.kernels.layout import WORD_BITS, Layout
from jaxboost.kernels.ops import BestSplits, Scoring
from jaxboost.kernels.xla.cells import owners


class Reductions(Protocol):
    """What the search needs of a backend: two reductions over each feature's range of cells. `Xla` describes them."""

    def best_cells(self, gain: jax.Array, start: jax.Array, cells: jax.Array) -> tuple[jax.Array, jax.Array]: ...

    def ordered_sums(
        self, sums: jax.Array, key: jax.Array, start: jax.Array, cells: jax.Array
    ) -> tuple[jax.Array, jax.Array]: ...


class _Candidates(NamedTuple):
    """Each feature's best split in each node. All are (nodes, features).

    Attributes:
        penalized_gain: The gain, less any cardinality penalty.
        cell: Counted over the whole histogram.
    """

    penalized_gain: jax.Array
    gain: jax.Array
    cell: jax.Array


class _CategoryOrder(NamedTuple):
    """The categorical part of the histograms, with categories in the order in which they are sent left.

    Attributes:
        keys: (nodes, cells) each category's sort key.
        left_sums: (nodes, channels, 2, cells) the sums of the feature's categories up to that key.
    """

    keys: jax.Array
    left_sums: jax.Array


def best_splits(backend: Reductions, layout: Layout, histograms: jax.Array, scoring: Scoring) -> BestSplits:
    """`histograms` has a slot for each node."""
    if not any(layout.categorical):
        return _choose(layout, histograms, scoring, _numeric_candidates(backend, layout, histograms, scoring))
    candidates, order = _categorical_candidates(backend, layout, histograms, scoring)
    if not all(layout.categorical):
        numeric = _numeric_candidates(backend, layout, histograms, scoring)
        candidates = _in_feature_order(layout, numeric, candidates)
    return _choose(layout, histograms, scoring, candidates, order)


def _gains(scoring: Scoring, sign: jax.Array, left_sums: jax.Array) -> jax.Array:
    """(nodes, cells)."""
    gain_in_node = functools.partial(scoring.gain, scoring.shared)
    return jax.vmap(gain_in_node, in_axes=(0, None, 0))(scoring.own, sign, left_sums)


def _numeric_candidates(backend: Reductions, layout: Layout, histograms: jax.Array, scoring: Scoring) -> _Candidates:
    features = np.flatnonzero(np.logical_not(layout.categorical)) if any(layout.categorical) else slice(None)
    start = layout.start[features]
    cells = layout.cells[features]
    sign = jnp.float32(0)
    if scoring.signs is not None:
        feature_of_cell = owners(layout.numeric_cells, start, cells).feature
        sign = jnp.pad(scoring.signs[features], (0, 1))[feature_of_cell]
    gains = _gains(scoring, sign, histograms[..., : layout.numeric_cells])
    gain, cell = backend.best_cells(gains, start, cells)
    return _Candidates(gain, gain, cell)


def _categorical_candidates(
    backend: Reductions, layout: Layout, histograms: jax.Array, scoring: Scoring
) -> tuple[_Candidates, _CategoryOrder]:
    """Sort each feature's categories by their keys, and try every cut of that order (Fisher, 1958)."""
    features = np.flatnonzero(layout.categorical)
    start = layout.start[features] - layout.numeric_cells
    cells = layout.cells[features]
    by_category = histograms[..., layout.numeric_cells :]
    keys = _sort_keys(backend, scoring, by_category, start, cells)
    left_sums, cardinality = backend.ordered_sums(by_category, keys, start, cells)
    gain, cell = backend.best_cells(_gains(scoring, jnp.float32(0), left_sums), start, cells)
    candidates = _Candidates(gain - scoring.cardinality_penalty[cardinality], gain, cell + layout.numeric_cells)
    return candidates, _CategoryOrder(keys, left_sums)


def _sort_keys(
    backend: Reductions, scoring: Scoring, by_category: jax.Array, start: jax.Array, cells: jax.Array
) -> jax.Array:
    """(nodes, cells) each feature's keys in the channel where one of its categories stands out the most."""
    by_channel = jax.vmap(functools.partial(scoring.order, scoring.shared))(scoring.own, by_category)
    keys = [key for _, key in by_channel]
    if len(keys) == 1:
        return keys[0]
    highest_contrasts = [backend.best_cells(contrast, start, cells)[0] for contrast, _ in by_channel]
    channel = jnp.stack(highest_contrasts).argmax(0)
    feature_of_cell = jnp.minimum(owners(by_category.shape[-1], start, cells).feature, len(start) - 1)
    return lax.select_n(channel[:, feature_of_cell], *keys)


def _in_feature_order(layout: Layout, numeric: _Candidates, categorical: _Candidates) -> _Candidates:
    numeric_first = np.argsort(layout.categorical, kind="stable")
    position = np.argsort(numeric_first)
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, 1)[:, position], numeric, categorical)


def _choose(
    layout: Layout,
    histograms: jax.Array,
    scoring: Scoring,
    candidates: _Candidates,
    order: _CategoryOrder | None = None,
) -> BestSplits:
    """The split of each node's feature of the highest score. `order` is given if any feature is categorical."""
    node = jnp.arange(len(histograms))
    score = jnp.where(scoring.weights > 0, scoring.weights * candidates.penalized_gain, 0)
    feature = score.argmax(1).astype(np.int32)
    cell = candidates.cell[node, feature]
    start = layout.start[feature]
    size = layout.size[feature]
    position = cell - start
    missing_left = position >= size
    as_numeric = BestSplits(
        gain=jnp.where(score.max(1) > 0, candidates.gain[node, feature], 0),
        left=histograms[node, ..., cell],
        known=histograms[node, ..., start + size - 1],
        feature=feature,
        last_left=jnp.where(missing_left, position - size, position) + 1,
        missing_left=missing_left,
        categories=jnp.zeros((len(histograms), 0), np.uint32),
    )
    if order is None:
        return as_numeric

    is_categorical = cell >= layout.numeric_cells
    category_cell = cell - layout.numeric_cells
    left_codes_in_node = functools.partial(_left_codes, words=layout.category_words)
    goes_left = jax.vmap(left_codes_in_node)(order.keys, category_cell, start - layout.numeric_cells, size)
    return as_numeric._replace(
        left=jnp.where(is_categorical[:, None, None], order.left_sums[node, ..., category_cell], as_numeric.left),
        known=jnp.where(is_categorical[:, None, None], 0, as_numeric.known),
        last_left=jnp.where(is_categorical, -1, as_numeric.last_left),
        missing_left=jnp.where(is_categorical, goes_left[:, 0], missing_left),
        categories=jnp.where(is_categorical[:, None], _pack(goes_left[:, 1:]), 0),
    )


def _left_codes(keys: jax.Array, cell: jax.Array, start: jax.Array, size: jax.Array, words: int) -> jax.Array:
    """(1 + 32·words,) bool: the codes that go left when a feature is cut at this cell's key."""
    code = jnp.arange(1 + WORD_BITS * words)
    feature_keys = lax.dynamic_slice_in_dim(jnp.pad(keys, (0, len(code))), jnp.maximum(start, 0), len(code))
    return (feature_keys <= keys[cell]) & (code <= size)


def _pack(bits: jax.Array) -> jax.Array:
    """(sets, 32·words) bool -> (sets, words) uint32."""
    shifts = np.arange(WORD_BITS, dtype=np.uint32)[None, None]
    return (bits.reshape(len(bits), -1, WORD_BITS).astype(np.uint32) << shifts).sum(-1, np.uint32)
