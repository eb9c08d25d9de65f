"""Plain JAX without scatters over rows or cells, for a TPU, which scatters slowly and multiplies matrices fast."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.kernels.layout import Binned
from jaxboost.kernels.xla.cells import code_start, owners
from jaxboost.kernels.xla.growth import Xla

_CODES = 128  # in one product: the width of the matrix unit
_CHUNK_ROWS = 2**14  # bytes of so many rows sum to less than 2^24, which float32 holds exactly
_CHUNK_ELEMENTS = 2**24  # of a one-hot matrix
_MOST_LEAVES = 2**12  # beyond which comparing each row with each leaf costs more than a scatter
_BYTE_SHIFTS = np.array([0, 8, 16, 24], np.int32)[:, None, None]  # of the bytes of an int32


class _BestAhead(NamedTuple):
    """For each of (nodes, cells), the best gain among the `distance` cells of its feature from it on, and its cell."""

    distance: jax.Array
    gain: jax.Array
    cell: jax.Array


def _over_chunks(
    add: Callable[..., jax.Array], total: jax.Array, group: jax.Array, elements: int, *by_row: jax.Array
) -> jax.Array:
    """Fold `add(total, group, *by_row)` over chunks of the last axis, given the elements that it makes of a row.

    The last chunk overlaps the one before it, and its repeated rows are put in group -1.
    """
    rows = len(group)
    most_rows = max(1, min(_CHUNK_ROWS, _CHUNK_ELEMENTS // elements))
    chunks = math.ceil(rows / most_rows)
    size = math.ceil(rows / chunks)

    def add_chunk(index: jax.Array, total: jax.Array) -> jax.Array:
        first = jnp.minimum(index * size, rows - size)
        is_repeated = first + jnp.arange(size) < index * size
        chunk_group = jnp.where(is_repeated, -1, lax.dynamic_slice_in_dim(group, first, size))
        chunk_arrays = [lax.dynamic_slice_in_dim(array, first, size, axis=-1) for array in by_row]
        return add(total, chunk_group, *chunk_arrays)

    return lax.fori_loop(0, chunks, add_chunk, total)


def _add_feature(
    sums: jax.Array, digits: jax.Array, codes: jax.Array, code_zero: jax.Array, size: jax.Array
) -> jax.Array:
    """Add (bytes, planes, rows) digits to (planes, codes) sums by one feature's (rows,) codes, `_CODES` at a time."""

    def add_window(window: jax.Array, sums: jax.Array) -> jax.Array:
        one_hot = codes[:, None] == window * _CODES + jnp.arange(_CODES, dtype=np.int32)[None]
        by_byte = jnp.dot(digits, one_hot.astype(jnp.bfloat16), preferred_element_type=np.float32)
        window_sums = (by_byte.astype(np.int32) << _BYTE_SHIFTS).sum(0, np.int32)
        first = code_zero + window * _CODES
        window_sums += lax.dynamic_slice_in_dim(sums, first, _CODES, axis=1)
        return lax.dynamic_update_slice_in_dim(sums, window_sums, first, axis=1)

    return lax.fori_loop(np.int32(0), size // _CODES + 1, add_window, sums)


@dataclasses.dataclass(frozen=True)
class OneHot(Xla):
    def code_sums(self, binned: Binned, stats: jax.Array, slot: jax.Array, slots: int) -> jax.Array:
        """Each byte of each statistic, by slot, times the one-hot codes. Bytes are exact in bfloat16."""
        features = len(binned.by_column)
        n_codes = binned.layout.total_cells + features
        planes = 2 * stats.shape[1]  # h and g of each channel
        code_zero = code_start(binned.layout)
        size = jnp.asarray(binned.layout.size)

        def add_chunk(sums: jax.Array, slot: jax.Array, stats: jax.Array, codes: jax.Array) -> jax.Array:
            in_slot = slot[None] == jnp.arange(slots)[:, None]
            stat_bytes = (stats[None] >> _BYTE_SHIFTS) & 0xFF
            digits = jnp.where(in_slot[None, :, None], stat_bytes[:, None], 0)
            digits = digits.astype(jnp.bfloat16).reshape(len(_BYTE_SHIFTS), slots * planes, -1)

            def add_feature(feature: jax.Array, sums: jax.Array) -> jax.Array:
                return _add_feature(sums, digits, codes[feature], code_zero[feature], size[feature])

            return lax.fori_loop(0, features, add_feature, sums)

        sums = jnp.zeros((slots * planes, n_codes + _CODES), np.int32)  # with room for the last window
        elements = max(len(_BYTE_SHIFTS) * slots * planes, features)
        sums = _over_chunks(add_chunk, sums, slot, elements, stats.reshape(-1, planes).T, binned.by_column)
        return sums[:, :n_codes].reshape(slots, -1, 2, n_codes)

    def by_leaf(self, values: jax.Array, leaf: jax.Array, leaves: int, *, highest: bool = False) -> jax.Array:
        if leaves > _MOST_LEAVES:
            return super().by_leaf(values, leaf, leaves, highest=highest)

        def add_chunk(total: jax.Array, leaf: jax.Array, values: jax.Array) -> jax.Array:
            in_leaf = leaf[None] == jnp.arange(leaves)[:, None]
            terms = jnp.where(in_leaf[:, None], values[None], 0)
            if highest:
                return jnp.maximum(total, terms.max(-1))
            return total + terms.sum(-1, total.dtype)

        columns = values.reshape(len(leaf), -1).T
        total = jnp.zeros((leaves, len(columns)), values.dtype)
        return _over_chunks(add_chunk, total, leaf, total.size, columns).reshape(leaves, *values.shape[1:])

    def first_best(self, gain: jax.Array, start: jax.Array, cells: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each cell takes the better of itself and one of its feature's cells 1, 2, 4, ... places on."""
        owner = owners(gain.shape[1], start, cells)
        remaining = cells[jnp.minimum(owner.feature, len(start) - 1)] - owner.position

        def look_ahead(best: _BestAhead) -> _BestAhead:
            other_gain = jnp.roll(best.gain, -best.distance, 1)
            other_cell = jnp.roll(best.cell, -best.distance, 1)
            is_better = (best.distance < remaining)[None] & (other_gain > best.gain)
            return _BestAhead(
                distance=2 * best.distance,
                gain=jnp.where(is_better, other_gain, best.gain),
                cell=jnp.where(is_better, other_cell, best.cell),
            )

        itself = _BestAhead(jnp.int32(1), gain, lax.broadcasted_iota(np.int32, gain.shape, 1))
        best = lax.while_loop(lambda best: best.distance < cells.max(), look_ahead, itself)
        return best.gain[:, start], best.cell[:, start]
