"""The part of a `Dataset` that only `dataset` makes. Codes mean nothing without their own edges and columns."""

import dataclasses

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import DTypeLike

from jaxboost.data.alignment import Index
from jaxboost.data.arrays import Array, is_tracer
from jaxboost.data.groups import bucket_groups
from jaxboost.data.schema import Schema, float32_flags
from jaxboost.data.shards import Shards, hosts_of, partition_groups
from jaxboost.data.storage import code_type
from jaxboost.kernels.layout import Binned, padded, row_shape


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Coded:
    """Binned rows, on their devices.

    Attributes:
        binned: The codes of the rows.
        edges: (features, room, 2) float64 words. A value has a code of at most t + 1 exactly when it is at most
            `edges[f, t]`. The last bin's edge, the padding and the edges of categorical features are +inf.
        groups: None, or (groups, size) int32 matrices of rows padded with -1, one for each range of group sizes.
        order: With groups on a mesh, the row in each slot of this process's devices, or -1. Otherwise None.
        shards: Where the rows are on a mesh, or None.
        columns: What the features are.
        fits_float32: The `float32_flags` of the columns.
        n_rows: The rows of this process, without padding.
        indexes: The pandas indexes that the rows came with. A JAX transform drops them.
    """

    binned: Binned
    edges: Array
    groups: tuple[Array, ...] | None
    order: Array | None
    shards: Shards | None
    columns: Schema
    fits_float32: tuple[bool, ...]
    n_rows: int
    indexes: dict[str, Index] = dataclasses.field(default_factory=dict)

    @classmethod
    def placed(
        cls, binned: Binned, edges: Array, columns: Schema, group: np.ndarray | None, n_rows: int, mesh: Mesh | None
    ) -> "Coded":
        """Put rows on the default device, or on a mesh. `group` is None, or their `group_numbers`."""
        shards = None
        order = None
        rows_by_device = None
        if mesh is not None:
            if group is not None:
                rows_by_device = partition_groups(group, len(mesh.local_devices))
            shards = Shards.of(mesh, n_rows, rows_by_device)
            if rows_by_device is not None:
                order = shards.row_of_slot(rows_by_device)
            binned = shards.place_codes(binned, order)
        elif is_tracer(binned.by_column):
            edges = jax.numpy.asarray(edges)
        else:
            with jax.ensure_compile_time_eval():
                binned, edges = jax.device_put((binned, edges), may_alias=True)
        buckets = None
        if group is not None:
            parts = [group] if rows_by_device is None else [group[rows] for rows in rows_by_device]
            buckets = bucket_groups(parts, hosts_of(mesh))
        return cls(binned, edges, buckets, order, shards, columns, float32_flags(columns), n_rows)

    def check(self) -> None:
        """Kernels trust these shapes, and `jax.tree.map` or `jax.vmap` can change them."""
        if not self._is_whole():
            raise ValueError(
                f"The bins or groups of this Dataset do not fit its {self.n_rows} rows and {len(self.columns)} "
                "columns. Use a batch of Datasets under jax.vmap; for other rows or columns, call jaxboost.dataset."
            )

    def _is_whole(self) -> bool:
        if np.ndim(self.edges) != 3:
            return False
        features = len(self.columns)
        room = np.shape(self.edges)[1]
        layout = self.binned.layout
        shards = self.shards
        slots = shards.slots * shards.mesh.size if shards else padded(self.n_rows)
        return (
            _has(self.edges, (features, room, 2), np.uint32)
            and _has_codes(self.binned, features, slots, code_type(self.edges))
            and all(_has(array, (features,), np.int32) for array in (layout.start, layout.size, layout.cells))
            and (not (shards and self.groups) or _has(self.order, (shards.local_slots,), np.int32))
            and (self.groups is None or _are_buckets(self.groups, self.n_rows))
        )


jax.tree_util.register_dataclass(
    Coded,
    data_fields=["binned", "edges", "groups", "order"],
    meta_fields=["shards", "columns", "fits_float32", "n_rows"],
    drop_fields=["indexes"],
)


def _has(array: Array, shape: tuple[int, ...], dtype: DTypeLike) -> bool:
    return getattr(array, "shape", None) == shape and array.dtype == dtype


def _has_codes(binned: Binned, features: int, slots: int, dtype: type) -> bool:
    if (entries := binned.entries) is not None:
        return (
            _has(entries.row_ranges, (2, slots), np.int32)
            and _has(entries.row_keys, (1, np.size(entries.row_keys)), np.int32)
            and all(_has(array, (features,), np.int32) for array in (entries.first_key, entries.absent_code))
        )
    is_only_copy = binned.by_column is None
    groups, width = row_shape(features, is_only_copy=is_only_copy)
    return (
        _has(binned.by_row, (groups, slots, width), dtype)
        and (_has(binned.places, (features, 3), np.int32) or _has(binned.by_column, (features, slots), dtype))
        and (binned.bundled is None or _has(binned.bundled, (1,), bool))
    )


def _are_buckets(buckets: tuple[Array, ...], n_rows: int) -> bool:
    if not all(np.ndim(bucket) == 2 and getattr(bucket, "dtype", None) == np.int32 for bucket in buckets):
        return False
    known = [np.asarray(bucket) for bucket in buckets if not is_tracer(bucket)]
    in_range = all(bucket.min(initial=-1) == -1 and bucket.max(initial=0) < n_rows for bucket in known)
    return in_range and sum(bucket.size for bucket in buckets) >= n_rows
