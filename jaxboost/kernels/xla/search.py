"""`best_splits` in plain JAX, from a backend's `best_cells` and `ordered_sums`."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.kernels.layout import Layout
from jaxboost.kernels.ops import BestSplits, Scoring

if TYPE_CHECKING:
    from jaxboost.kernels.xla.growth import Xla


def owners(total: int, start: jax.Array, cells: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The feature of each of `total` cells, or `len(start)` if it has none; and the cell's place in its feature."""
    cell, none = jnp.arange(total, dtype=jnp.int32), len(start)
    opens = jnp.full(total, none, jnp.int32).at[start].set(jnp.arange(none, dtype=jnp.int32))
    first = lax.cummax(jnp.where(opens < none, cell, 0))
    feature = opens[first]
    return jnp.where(cell - first < cells[jnp.minimum(feature, none - 1)], feature, none), cell - first


def best_splits(backend: "Xla", layout: Layout, sums: jax.Array, scoring: Scoring) -> BestSplits:
    """`sums` has a slot for each node."""
    score = jax.vmap(functools.partial(scoring.gain, scoring.shared), (0, None, 0))
    is_category, nodes = np.array(layout.categorical), jnp.arange(len(sums))
    numeric, categorical, border = np.flatnonzero(~is_category), np.flatnonzero(is_category), layout.numeric_cells
    found, no_sign = [], jnp.float32(0)
    if numeric.size:
        ranges, sign = (layout.start[numeric], layout.cells[numeric]), no_sign
        if scoring.signs is not None:
            sign = jnp.pad(scoring.signs[numeric], (0, 1))[owners(border, *ranges)[0]]
        best, cell = backend.best_cells(score(scoring.own, sign, sums[..., :border]), *ranges)
        found.append((best, best, cell))
    if categorical.size:
        ranges = layout.start[categorical] - border, layout.cells[categorical]
        keys = _keys(backend, scoring, sums[..., border:], ranges)
        ordered, placed = backend.ordered_sums(sums[..., border:], keys, *ranges)
        best, cell = backend.best_cells(score(scoring.own, no_sign, ordered), *ranges)
        found.append((best - scoring.cardinality_penalty[placed], best, cell + border))
    merit, gain, cell = (jnp.concatenate(part, 1) for part in zip(*found, strict=True))
    if numeric.size and categorical.size:
        merit, gain, cell = (x[:, np.argsort(np.r_[numeric, categorical])] for x in (merit, gain, cell))

    merit = jnp.where(scoring.weights > 0, scoring.weights * merit, 0)
    feature = merit.argmax(1).astype(np.int32)
    gain = jnp.where(merit.max(1) > 0, gain[nodes, feature], 0)
    cell, start, size = cell[nodes, feature], layout.start[feature], layout.size[feature]
    left, known = sums[nodes, ..., cell], sums[nodes, ..., start + size - 1]
    last_left, missing_left = cell - start + 1 - size * (cell - start >= size), cell - start >= size
    sets = jnp.zeros((len(sums), 0), np.uint32)
    if categorical.size:
        chosen = cell >= border
        members = jax.vmap(_members, (0, 0, 0, 0, None))(
            keys, cell - border, start - border, size, layout.category_words
        )
        sets = jnp.where(chosen[:, None], _pack(members[:, 1:]), 0)
        left = jnp.where(chosen[:, None, None], ordered[nodes, ..., cell - border], left)
        known = jnp.where(chosen[:, None, None], 0, known)
        last_left, missing_left = jnp.where(chosen, -1, last_left), jnp.where(chosen, members[:, 0], missing_left)
    return BestSplits(gain, left, known, feature, last_left, missing_left, sets)


def _keys(backend: "Xla", scoring: Scoring, sums: jax.Array, ranges: Any) -> jax.Array:
    """(nodes, cells) each feature's keys in its channel of the widest spread."""
    spreads, keys = zip(*jax.vmap(functools.partial(scoring.order, scoring.shared))(scoring.own, sums), strict=True)
    if len(keys) == 1:
        return keys[0]
    channel = jnp.stack([backend.best_cells(spread, *ranges)[0] for spread in spreads]).argmax(0)
    feature = jnp.minimum(owners(sums.shape[-1], *ranges)[0], channel.shape[1] - 1)
    return lax.select_n(channel[:, feature], *keys)


def _members(keys: jax.Array, cell: jax.Array, start: jax.Array, size: jax.Array, words: int) -> jax.Array:
    """(1 + 32·words,) bool: the codes that go left when a feature is cut at this cell's key."""
    code = jnp.arange(1 + 32 * words)
    own = lax.dynamic_slice_in_dim(jnp.pad(keys, (0, len(code))), jnp.maximum(start, 0), len(code))
    return (own <= keys[cell]) & (code <= size)


def _pack(bits: jax.Array) -> jax.Array:
    """(sets, 32·words) bool -> (sets, words) uint32."""
    shifts = np.arange(32, dtype=np.uint32)[None, None]
    return (bits.reshape(len(bits), -1, 32).astype(np.uint32) << shifts).sum(-1, np.uint32)
