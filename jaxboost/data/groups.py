"""Rows gathered into the groups that a ranking or a conditional loss sees at once."""

from typing import Any

import jax
import numpy as np

from jaxboost.data.cells import factorize, is_null
from jaxboost.data.device import as_jax, on_device
from jaxboost.data.hosts import Hosts
from jaxboost.data.rows import as_numpy, require_rows
from jaxboost.kernels.layout import padded

_RANKS = 16  # powers of four that a group's size may round up to
_CHEAP_PAIRS = 2**18


def group_numbers(ids: Any, n_rows: int, weight: Any) -> np.ndarray:
    """(rows,) groups numbered in the order of their first rows, whatever the type of an id."""
    if isinstance(ids, jax.core.Tracer):
        raise TypeError("groups sets the shapes of the program, so it cannot be traced. Close over a NumPy array.")
    # NumPy would make text of a list of mixed ids, and a matrix of a list of pairs.
    is_list = isinstance(ids, list | tuple) and list not in map(type, ids)
    ids = np.fromiter(ids, object) if is_list else as_numpy(as_jax(ids) if on_device(ids) else ids)
    if ids.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(f"groups must have one id for each of the {n_rows} rows, but has shape {ids.shape}.")
    ids = ids.ravel()
    if ids.dtype.kind in "OT":
        group, distinct = factorize(ids.tolist())
        missing = np.array([is_null(item) for item in distinct])[group]
    else:
        _, first, group = np.unique(ids, return_index=True, return_inverse=True)
        group, missing = np.argsort(np.argsort(first))[group], ids != ids
    require_rows(
        ~missing, ids, None if isinstance(weight, jax.core.Tracer) else weight, "groups must have no missing ids"
    )
    return group


def bucket_groups(parts: list[np.ndarray], hosts: Hosts) -> tuple[np.ndarray, ...]:
    """One (groups, size) int32 matrix of rows, padded with -1, for each power of four that group sizes round up to.

    `parts` has the `group_numbers` of each of this process's devices. A matrix has an equal stretch for each of them,
    in which rows are counted from the device's first.
    """
    sizes = [np.bincount(group) for group in parts]
    ranks = [np.where(size > 0, (np.frexp(np.maximum(size, 2) - 1)[1] + 1) // 2, 0) for size in sizes]
    # A group's cost may be quadratic in its width, so a bucket is no wider than its largest group needs.
    needs = np.zeros((len(parts), _RANKS, 2), int)
    for need, size, own in zip(needs, sizes, ranks, strict=True):
        need[:, 0] = np.bincount(own, size > 0, _RANKS)
        np.maximum.at(need[:, 1], own, size)
    most = np.max(hosts.gather(needs.max(0)), 0)
    # Each bucket compiles the loss anew, so narrow ones are merged while that adds little work.
    counts, widths = most[:, 0].cumsum(), np.maximum.accumulate(most[:, 1])
    least = np.flatnonzero(counts * widths.astype(float) ** 2 <= _CHEAP_PAIRS).max(initial=0)
    most[:least], most[least] = 0, (counts[least], widths[least])
    ranks = [np.where(own > 0, np.maximum(own, least), 0) for own in ranks]
    buckets = {
        rank: np.full((len(parts), padded(count, 1, 4), padded(width, 4, 1)), -1, np.int32)
        for rank, (count, width) in enumerate(most.tolist())
        if count
    }
    for device, (group, size) in enumerate(zip(parts, sizes, strict=True)):
        order, starts = np.argsort(group, kind="stable"), np.cumsum(size) - size
        for rank, bucket in buckets.items():
            members, place = np.flatnonzero(ranks[device] == rank), np.arange(bucket.shape[2])
            is_real = place < size[members, None]
            bucket[device, : len(members)][is_real] = order[(starts[members, None] + place)[is_real]]
    return tuple(bucket.reshape(-1, bucket.shape[2]) for bucket in buckets.values())
