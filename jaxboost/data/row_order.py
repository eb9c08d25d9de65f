"""From padded slots back to this process's rows, in the user's order."""

import jax.numpy as jnp
import numpy as np

from jaxboost.data.arrays import Array, is_tracer
from jaxboost.data.dataset import Dataset


def on_this_host(data: Dataset, by_slot: Array) -> Array:
    """This process's part of an (outputs, slots) array, as NumPy unless it is traced."""
    if is_tracer(by_slot):
        return by_slot
    if data.mesh is None or by_slot.is_fully_addressable:
        return np.asarray(by_slot)
    return np.concatenate([part.data for part in by_slot.addressable_shards], 1)


def in_row_order(data: Dataset, by_slot: Array) -> Array:
    """(outputs, slots) -> (rows, outputs)."""
    own = on_this_host(data, by_slot).T
    return own[: data.n_rows] if data.order is None else own[slots_of_rows(data)]


def slots_of_rows(data: Dataset) -> Array:
    """(rows,) where each row is among this process's slots."""
    if data.order is None:
        return np.arange(data.n_rows)
    return data.order.argsort()[-data.n_rows :]  # padding is -1, and sorts first


def group_of_rows(data: Dataset) -> Array | None:
    """(rows,) a number for each row's group, or None without groups."""
    if data.groups is None:
        return None
    xp = jnp if is_tracer(data.groups[0]) else np
    devices = len(data.mesh.local_devices) if data.mesh else 1
    device_slots = data.shards.slots if data.shards else 0
    slots = []
    groups = []
    count = 0
    for bucket in data.groups:
        number = np.arange(len(bucket))
        first_slot = number // (len(bucket) // devices) * device_slots
        slots.append(xp.where(bucket >= 0, bucket + first_slot[:, None], -1).ravel())
        groups.append(np.repeat(count + number, bucket.shape[1]))
        count += len(bucket)
    slot = xp.concatenate(slots)
    row = slot if data.order is None else xp.where(slot >= 0, xp.asarray(data.order)[slot], -1)
    return xp.concatenate(groups)[row.argsort()[-data.n_rows :]]
