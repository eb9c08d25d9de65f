"""Rows on the devices of a mesh.

Each device holds the same number of *slots*, a multiple of `BLOCK`. A process fills the slots of its own devices with
its rows in order, and the rest is padding. So with one process a row's slot is its index, which random draws follow.
Only groups change that order, since each must lie on one device.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxboost.config import MAX_ROWS
from jaxboost.data.arrays import Array, is_tracer
from jaxboost.data.entries import packed, rows_in
from jaxboost.data.hosts import ALONE, Hosts
from jaxboost.kernels.layout import Binned, Entries, padded

AXIS = "rows"


def flattened(mesh: Mesh | None) -> Mesh | None:
    """All the devices of a user's mesh, along one axis."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, as from jax.make_mesh, but is a {type(mesh).__name__}.")
    processes = {device.process_index for device in mesh.devices.flat}
    if processes != {jax.process_index()} and len(processes) < jax.process_count():
        raise ValueError("A mesh must have devices of this process alone, or of every process.")
    return Mesh(mesh.devices.ravel(), (AXIS,), axis_types=(AxisType.Auto,))


def hosts_of(mesh: Mesh | None) -> Hosts:
    return Hosts(jax.process_count()) if mesh is not None and mesh.is_multi_process else ALONE


@dataclasses.dataclass(frozen=True)
class Shards:
    """Where a data set's rows are. It is the same in all processes.

    Attributes:
        mesh: As `flattened` gives it.
        slots: Those of one device.
        n_rows: The rows of all processes, without padding.
    """

    mesh: Mesh
    slots: int
    n_rows: int

    @classmethod
    def of(cls, mesh: Mesh, n_rows: int, parts: list[np.ndarray] | None) -> "Shards":
        """For this process's rows: in order, or in the given `parts`, one for each of its devices."""
        hosts = hosts_of(mesh)
        own_fullest = -(-n_rows // len(mesh.local_devices)) if parts is None else max(map(len, parts))
        fullest = max(hosts.gather(own_fullest))
        shards = cls(mesh, padded(fullest), sum(hosts.gather(n_rows)))
        if shards.n_rows > MAX_ROWS:
            raise ValueError(f"The processes have {shards.n_rows} rows in all, but the limit is {MAX_ROWS}.")
        if shards.slots * mesh.size > np.iinfo(np.int32).max:
            raise ValueError(f"Every device is padded to the fullest one's {fullest} rows. Spread rows more evenly.")
        return shards

    @property
    def local_slots(self) -> int:
        return self.slots * len(self.mesh.local_devices)

    def row_of_slot(self, parts: list[np.ndarray]) -> np.ndarray:
        """(local slots,) int32, with -1 for padding."""
        return np.concatenate([np.pad(rows, (0, self.slots - len(rows)), constant_values=-1) for rows in parts])

    def local_slot(self, slot: int) -> int | None:
        """The position of one of the mesh's slots among those of this process, if it is among them."""
        device = self.mesh.devices[slot // self.slots]
        if device not in self.mesh.local_devices:
            return None
        return self.mesh.local_devices.index(device) * self.slots + slot % self.slots

    def whole(self, column: Array) -> Array:
        """A column that may lie on any devices, in a form that can be padded and then placed."""
        if not is_tracer(column):
            return np.asarray(column)
        is_cut = any(jax.typeof(column).sharding.spec)
        return jax.device_put(column, NamedSharding(self.mesh, PartitionSpec())) if is_cut else column

    def place(self, array: Array, axis: int = 0) -> Array:
        """This process's part of an array, cut along `axis` among its devices. `shard_map` places traced ones."""
        if is_tracer(array):
            return array
        sharding = NamedSharding(self.mesh, PartitionSpec(*[None] * axis, AXIS))
        shape = list(array.shape)
        shape[axis] = shape[axis] // len(self.mesh.local_devices) * self.mesh.size
        with jax.core.eval_context():
            if not self.mesh.is_multi_process:
                return jax.device_put(array, sharding)
            return jax.make_array_from_process_local_data(sharding, np.asarray(array), tuple(shape))

    def place_codes(self, binned: Binned, row_of_slot: np.ndarray | None) -> Binned:
        if binned.entries is not None:
            return dataclasses.replace(binned, entries=self._place_entries(binned.entries, row_of_slot))

        def arranged(codes: Array) -> Array:
            xp = np if isinstance(codes, np.ndarray) else jnp
            if row_of_slot is not None:
                is_real = (row_of_slot >= 0).reshape(1, -1, *[1] * (codes.ndim - 2))
                return xp.where(is_real, codes[:, row_of_slot], 0)
            padding = [(0, 0)] * codes.ndim
            padding[1] = (0, max(0, self.local_slots - codes.shape[1]))
            return xp.pad(codes[:, : self.local_slots], padding)

        by_row, by_column = jax.tree.map(
            lambda codes: self.place(arranged(codes), 1), (binned.by_row, binned.by_column)
        )
        return dataclasses.replace(binned, by_row=by_row, by_column=by_column)

    def _place_entries(self, entries: Entries, row_of_slot: np.ndarray | None) -> Entries:
        if row_of_slot is None:
            row_of_slot = np.arange(self.local_slots)
            row_of_slot[entries.row_ranges.shape[1] :] = -1
        rows = rows_in(entries, row_of_slot)
        devices = len(self.mesh.local_devices)
        entries = packed(rows, entries.first_key, entries.absent_code, devices, hosts_of(self.mesh))
        return entries._replace(row_ranges=self.place(entries.row_ranges, 1), row_keys=self.place(entries.row_keys, 1))


def partition_groups(group: np.ndarray, devices: int) -> list[np.ndarray]:
    """The int32 rows of each device: whole groups, about evenly. `group` is each row's number of a group."""
    sizes = np.bincount(group)
    middle_rows = np.cumsum(sizes) - sizes / 2
    device = (middle_rows * devices // len(group))[group]
    return [np.flatnonzero(device == index).astype(np.int32) for index in range(devices)]
