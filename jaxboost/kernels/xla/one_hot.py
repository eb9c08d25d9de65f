"""Plain JAX without scatters over rows or cells, for a TPU, which scatters slowly and multiplies matrices fast."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.kernels.layout import Binned
from jaxboost.kernels.xla.growth import Xla, code_start
from jaxboost.kernels.xla.search import owners

_CODES = 128  # in one product: the width of the matrix unit
_CHUNK_ROWS = 2**14  # bytes of so many rows sum to less than 2^24, which float32 holds exactly
_CHUNK_ELEMENTS = 2**24  # of a one-hot matrix
_MOST_LEAVES = 2**12  # beyond which comparing each row with each leaf costs more than a scatter


def _over_chunks(add: Callable[..., Any], total: Any, group: jax.Array, elements: int, *by_row: jax.Array) -> Any:
    """Fold `add(total, group, *by_row)` over chunks of the last axis, given the elements that it makes of a row.

    The last chunk overlaps the one before it, and its repeated rows are put in group -1.
    """
    rows = len(group)
    chunks = -(-rows // max(1, min(_CHUNK_ROWS, _CHUNK_ELEMENTS // elements)))
    size = -(-rows // chunks)

    def add_chunk(index: jax.Array, total: Any) -> Any:
        first = jnp.minimum(index * size, rows - size)
        own, *rest = (lax.dynamic_slice_in_dim(x, first, size, -1) for x in (group, *by_row))
        return add(total, jnp.where(first + jnp.arange(size) < index * size, -1, own), *rest)

    return lax.fori_loop(0, chunks, add_chunk, total)


@dataclasses.dataclass(frozen=True)
class OneHot(Xla):
    def code_sums(self, binned: Binned, stats: jax.Array, slot: jax.Array, slots: int) -> jax.Array:
        """Each byte of each statistic, by slot, times the one-hot codes. Bytes are exact in bfloat16."""
        layout, features, planes = binned.layout, len(binned.by_column), 2 * stats.shape[1]
        zero, size = code_start(layout), jnp.asarray(layout.size)
        shifts = np.arange(0, 32, 8, dtype=np.int32)[:, None, None]

        def add_chunk(sums: jax.Array, slot: jax.Array, stats: jax.Array, codes: jax.Array) -> jax.Array:
            in_slot = slot[None] == jnp.arange(slots)[:, None]
            digits = jnp.where(in_slot[None, :, None], (stats[None] >> shifts & 255)[:, None], 0)
            digits = digits.astype(jnp.bfloat16).reshape(4, slots * planes, -1)

            def add_feature(feature: jax.Array, sums: jax.Array) -> jax.Array:
                def add_codes(window: jax.Array, sums: jax.Array) -> jax.Array:
                    is_code = codes[feature, :, None] == window * _CODES + jnp.arange(_CODES, dtype=np.int32)[None]
                    product = jnp.dot(digits, is_code.astype(jnp.bfloat16), preferred_element_type=np.float32)
                    part = (product.astype(np.int32) << shifts).sum(0, np.int32)
                    first = zero[feature] + window * _CODES
                    part += lax.dynamic_slice_in_dim(sums, first, _CODES, 1)
                    return lax.dynamic_update_slice_in_dim(sums, part, first, 1)

                return lax.fori_loop(np.int32(0), size[feature] // _CODES + 1, add_codes, sums)

            return lax.fori_loop(0, features, add_feature, sums)

        sums = jnp.zeros((slots * planes, layout.total_cells + features + _CODES), np.int32)
        elements = max(4 * slots * planes, features)
        sums = _over_chunks(add_chunk, sums, slot, elements, stats.reshape(-1, planes).T, binned.by_column)
        return sums[:, :-_CODES].reshape(slots, -1, 2, layout.total_cells + features)

    def by_leaf(self, values: jax.Array, leaf: jax.Array, leaves: int, *, highest: bool = False) -> jax.Array:
        if leaves > _MOST_LEAVES:
            return super().by_leaf(values, leaf, leaves, highest=highest)

        def add_chunk(total: jax.Array, leaf: jax.Array, values: jax.Array) -> jax.Array:
            terms = jnp.where((leaf[None] == jnp.arange(leaves)[:, None])[:, None], values[None], 0)
            return jnp.maximum(total, terms.max(-1)) if highest else total + terms.sum(-1, total.dtype)

        columns = values.reshape(len(leaf), -1).T
        total = jnp.zeros((leaves, len(columns)), values.dtype)
        return _over_chunks(add_chunk, total, leaf, total.size, columns).reshape(leaves, *values.shape[1:])

    def first_best(self, gain: jax.Array, start: jax.Array, cells: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each cell takes the better of itself and one of its feature's cells 1, 2, 4, ... places on."""
        feature, place = owners(gain.shape[1], start, cells)
        remaining = cells[jnp.minimum(feature, len(start) - 1)] - place

        def look_ahead(state: tuple) -> tuple:
            distance, best, cell = state
            other, its_cell = (jnp.roll(x, -distance, 1) for x in (best, cell))
            is_better = (distance < remaining)[None] & (other > best)
            return 2 * distance, jnp.where(is_better, other, best), jnp.where(is_better, its_cell, cell)

        state = np.int32(1), gain, lax.broadcasted_iota(np.int32, gain.shape, 1)
        _, best, cell = lax.while_loop(lambda state: state[0] < cells.max(), look_ahead, state)
        return best[:, start], cell[:, start]
