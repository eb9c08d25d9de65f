"""Histograms of sparse codes in plain JAX, on any device."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxboost.kernels.layout import Binned
from jaxboost.kernels.xla.growth import Xla


@dataclasses.dataclass(frozen=True)
class XlaOnEntries(Xla):
    def code_sums(self, binned: Binned, stats: jax.Array, slot: jax.Array, slots: int) -> jax.Array:
        """Entries are added by key, and each feature's absent code gets what they leave of the slot's total."""
        entries = jax.tree.map(jnp.asarray, binned.entries)
        keys = entries.row_keys[0]
        stops = entries.row_ranges[1]
        row = jnp.cumsum(jnp.zeros_like(keys).at[stops].add(1, mode="drop"), dtype=jnp.int32)
        slot = jnp.where(slot < 0, slots, slot)
        slot_of_entry = slot.at[row].get(mode="fill", fill_value=slots)  # padding lies beyond the last row

        zeros = jnp.zeros((slots, binned.layout.total_cells + binned.n_features, *stats.shape[1:]), jnp.int32)
        sums = zeros.at[slot_of_entry, keys].add(stats[row], mode="drop")
        running = jnp.cumsum(sums, 1, dtype=jnp.int32)  # its wrapping cancels in the differences
        first = entries.first_key
        present = running[:, first + binned.layout.size] - running[:, first] + sums[:, first]
        absent = jax.ops.segment_sum(stats, slot, slots)[:, None] - present
        return jnp.moveaxis(sums.at[:, first + entries.absent_code].add(absent), 1, -1)
