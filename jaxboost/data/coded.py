"""The part of a `Dataset` that only `dataset` makes. Codes mean nothing without their own edges and columns."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxboost.data.groups import bucket_groups
from jaxboost.data.schema import Schema, float32_flags
from jaxboost.data.shards import Shards, deal, hosts_of
from jaxboost.kernels.layout import Binned, padded, row_shape


@jax.tree_util.register_dataclass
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
    """

    binned: Binned
    edges: Any
    groups: tuple[Any, ...] | None
    order: Any
    shards: Shards | None = dataclasses.field(metadata={"static": True})
    columns: Schema = dataclasses.field(metadata={"static": True})
    fits_float32: tuple[bool, ...] = dataclasses.field(metadata={"static": True})
    n_rows: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def placed(
        cls, binned: Binned, edges: Any, columns: Schema, group: np.ndarray | None, n_rows: int, mesh: Mesh | None
    ) -> "Coded":
        """Put rows on the default device, or on a mesh. `group` is None, or their `group_numbers`."""
        shards, order, dealt = None, None, None
        if mesh is not None:
            dealt = None if group is None else deal(group, len(mesh.local_devices))
            shards = Shards.of(mesh, n_rows, dealt)
            order = None if dealt is None else shards.row_of_slot(dealt)
            binned = shards.place_codes(binned, order)
        elif isinstance(binned.by_row, jax.core.Tracer):
            edges = jax.numpy.asarray(edges)
        else:
            with jax.ensure_compile_time_eval():
                binned, edges = jax.device_put((binned, edges), may_alias=True)
        buckets = None
        if group is not None:
            buckets = bucket_groups([group] if dealt is None else [group[rows] for rows in dealt], hosts_of(mesh))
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
        features, room, layout = len(self.columns), np.shape(self.edges)[1], self.binned.layout
        (groups, width), shards = row_shape(features), self.shards
        slots = shards.slots * shards.mesh.size if shards else padded(self.n_rows)
        dtype = np.uint8 if room == 255 else np.uint16
        return (
            _has(self.edges, (features, room, 2), np.uint32)
            and _has(self.binned.by_row, (groups, slots, width), dtype)
            and _has(self.binned.by_column, (features, slots), dtype)
            and (self.binned.bundled is None or _has(self.binned.bundled, (1,), bool))
            and all(_has(array, (features,), np.int32) for array in (layout.start, layout.size, layout.cells))
            and (not (shards and self.groups) or _has(self.order, (shards.local_slots,), np.int32))
            and (self.groups is None or _are_buckets(self.groups, self.n_rows))
        )


def _has(array: Any, shape: tuple[int, ...], dtype: Any) -> bool:
    return getattr(array, "shape", None) == shape and array.dtype == dtype


def _are_buckets(buckets: tuple[Any, ...], n_rows: int) -> bool:
    if not all(np.ndim(bucket) == 2 and getattr(bucket, "dtype", None) == np.int32 for bucket in buckets):
        return False
    known = [np.asarray(bucket) for bucket in buckets if not isinstance(bucket, jax.core.Tracer)]
    in_range = all(bucket.min(initial=-1) == -1 and bucket.max(initial=0) < n_rows for bucket in known)
    return in_range and sum(bucket.size for bucket in buckets) >= n_rows
