"""Rows gathered into the groups that a ranking or a conditional loss sees at once.

Groups of similar size share a *bucket*: bucket b has those whose size rounds up to 4^b. Bucket 0 has the empty ones.
"""

import numpy as np

from jaxboost.data.arrays import Array, ColumnLike, as_numpy, is_tracer
from jaxboost.data.cells import factorize, is_null
from jaxboost.data.hosts import Hosts
from jaxboost.data.rows import require_rows
from jaxboost.kernels.layout import padded

_BUCKETS = 16  # 4^15 rows are more than a data set may have
_CHEAP_PAIRS = 2**18  # pairs of rows that cost less than compiling the loss for another bucket


def group_numbers(ids: ColumnLike, n_rows: int, weight: Array | None) -> np.ndarray:
    """(rows,) groups numbered in the order of their first rows, whatever the type of an id."""
    if is_tracer(ids):
        raise TypeError("groups sets the shapes of the program, so it cannot be traced. Close over a NumPy array.")
    # NumPy would make text of a list of mixed ids, and a matrix of a list of pairs.
    is_list = isinstance(ids, list | tuple) and list not in map(type, ids)
    ids = np.fromiter(ids, object) if is_list else as_numpy(ids)
    if ids.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(f"groups must have one id for each of the {n_rows} rows, but has shape {ids.shape}.")
    ids = ids.ravel()
    if ids.dtype.kind in "OT":
        group, distinct = factorize(ids.tolist())
        is_missing = np.array([is_null(item) for item in distinct])[group]
    else:
        _, first_rows, sorted_group = np.unique(ids, return_index=True, return_inverse=True)
        group = np.argsort(np.argsort(first_rows))[sorted_group]
        is_missing = ids != ids
    require_rows(~is_missing, ids, None if is_tracer(weight) else weight, "groups must have no missing ids")
    return group


def bucket_groups(parts: list[np.ndarray], hosts: Hosts) -> tuple[np.ndarray, ...]:
    """One (groups, size) int32 matrix of rows, padded with -1, for each bucket in use.

    `parts` has the `group_numbers` of each of this process's devices. A matrix has an equal stretch for each of them,
    in which rows are counted from the device's first.
    """
    sizes = [np.bincount(group) for group in parts]
    own_shapes = np.max([_bucket_shapes(size) for size in sizes], 0)
    shapes = np.max(hosts.gather(own_shapes), 0)

    # Each bucket compiles the loss anew, so narrow ones are merged while that adds little work.
    merged_counts = shapes[:, 0].cumsum()
    merged_widths = np.maximum.accumulate(shapes[:, 1])
    is_cheap = merged_counts * merged_widths.astype(float) ** 2 <= _CHEAP_PAIRS
    narrowest = np.flatnonzero(is_cheap).max(initial=0)
    shapes[:narrowest] = 0
    shapes[narrowest] = merged_counts[narrowest], merged_widths[narrowest]

    matrices = {
        bucket: np.full((len(parts), padded(count, 1, 4), padded(width, 4, 1)), -1, np.int32)
        for bucket, (count, width) in enumerate(shapes.tolist())
        if count
    }
    for device, (group, size) in enumerate(zip(parts, sizes, strict=True)):
        bucket_of_group = np.where(size > 0, np.maximum(_bucket_of(size), narrowest), 0)
        rows_by_group = np.argsort(group, kind="stable")
        starts = np.cumsum(size) - size
        for bucket, matrix in matrices.items():
            members = np.flatnonzero(bucket_of_group == bucket)
            place = np.arange(matrix.shape[2])
            is_real = place < size[members, None]
            matrix[device, : len(members)][is_real] = rows_by_group[(starts[members, None] + place)[is_real]]
    return tuple(matrix.reshape(-1, matrix.shape[2]) for matrix in matrices.values())


def _bucket_of(size: np.ndarray) -> np.ndarray:
    _, bits = np.frexp(np.maximum(size, 2) - 1)
    return np.where(size > 0, (bits + 1) // 2, 0)


def _bucket_shapes(size: np.ndarray) -> np.ndarray:
    """(buckets, 2) the number of groups and the largest size. Cost may be quadratic in the width, so it is no wider."""
    bucket = _bucket_of(size)
    shapes = np.zeros((_BUCKETS, 2), int)
    shapes[:, 0] = np.bincount(bucket[size > 0], minlength=_BUCKETS)
    np.maximum.at(shapes[:, 1], bucket, size)
    return shapes
