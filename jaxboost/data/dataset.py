"""Training data: validated and binned once, then used by any number of fits."""

import contextlib
import dataclasses
import numbers
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np

from jaxboost.config import MAX_BINS, MAX_FEATURES, MAX_ROWS
from jaxboost.data import bins, rows, tables
from jaxboost.data.device import as_jax
from jaxboost.data.schema import Schema, labels
from jaxboost.kernels.layout import Binned, padded, row_shape

MAX_CELLS = 2**36  # rows times features: codes take two bytes for each, however sparse X is


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Dataset:
    """What `dataset` returns. `dataclasses.replace` may swap `y`, `weight`, `offset` and `extra`; the bins stay.

    Attributes:
        y: (rows,) or (rows, targets).
        weight: None or (rows,).
        offset: None, (rows,) or (rows, outputs), added to the raw score.
        extra: (rows, ...) arrays that reach the loss by name.
        binned: The codes of the rows.
        edges: (features, room, 2) float64 words. A value has a code of at most t + 1 exactly when it is at most
            `edges[f, t]`. The last bin's edge, the padding and the edges of categorical features are +inf.
        groups: None, or (groups, size) int32 matrices of rows padded with -1, one for each range of group sizes.
        columns: What the features are.
        n_rows: The rows, without padding.
    """

    y: Any
    weight: Any
    offset: Any
    extra: dict[str, Any]
    binned: Binned
    edges: Any
    groups: tuple[Any, ...] | None
    columns: Schema = dataclasses.field(metadata={"static": True})
    n_rows: int = dataclasses.field(metadata={"static": True})

    def __repr__(self) -> str:
        categorical = sum(column.kind == "category" for column in self.columns)
        parts = [f"{self.n_rows} rows", f"{len(self.columns)} features"]
        parts += [f"{categorical} categorical"] if categorical else []
        parts += [name for name in ("weight", "offset", "groups") if getattr(self, name) is not None]
        parts += [f"extra={list(self.extra)}"] if isinstance(self.extra, dict) and self.extra else []
        return f"Dataset({', '.join(parts)})"


@runtime_checkable
class Fitted(Protocol):
    """A model, as far as `like` needs it."""

    @property
    def columns(self) -> Schema: ...

    @property
    def trees(self) -> Any: ...


def dataset(
    X: Any,
    y: Any,
    *,
    weight: Any = None,
    offset: Any = None,
    extra: Any = None,
    groups: Any = None,
    categorical: Any = None,
    max_bins: int | None = 255,
    like: Dataset | Fitted | None = None,
) -> Dataset:
    """Validate and bin a table.

    Args:
        X: (rows, features): a NumPy, JAX or DLPack array, a pandas, polars or Arrow frame, or a SciPy sparse matrix.
        y: (rows,) or (rows, targets) numbers.
        weight: (rows,). A row of weight 0 has no effect, not even on bins and categories.
        offset: (rows,) or (rows, outputs), added to the raw score.
        extra: A dict, frame or structured array of per-row columns, which reach the loss by name.
        groups: (rows,) ids of any type and in any order, for a loss over groups.
        categorical: Names, positions or a mask of columns to treat as categories, besides text and categorical ones.
        max_bins: The most bins of a numeric feature. None gives each distinct value its own: exact greedy search.
        like: A `Dataset` whose columns, categories and bins to reuse, as a validation set must. Or a `Model` to go on
            training: its columns and categories are reused, and its thresholds join this table's own edges.
            Either way `categorical` is not needed.
    """
    if max_bins is not None and not (isinstance(max_bins, numbers.Integral) and 2 <= int(max_bins) <= MAX_BINS):
        raise ValueError(f"max_bins must be None or a whole number from 2 to {MAX_BINS}, but is {max_bins!r}.")
    if like is not None and not isinstance(like, Dataset | Fitted):
        raise TypeError(f"like must be a Dataset or a Model, but is a {type(like).__name__}.")
    traced = isinstance(X, jax.core.Tracer)
    if isinstance(like, Dataset):
        _require_whole(like)
        traced |= isinstance(like.edges, jax.core.Tracer)
    # Rows that are known while someone else's function is traced are binned there and then.
    with contextlib.nullcontext() if traced else jax.ensure_compile_time_eval():
        X = _nearest(X)
        source = tables.Source(X)
        n_rows = source.n_rows
        _require_size(n_rows, len(source.names if like is None else like.columns))
        fields = _fields(y, weight, offset, extra, n_rows, copy=True)
        buckets = None if groups is None else rows.bucket_groups(groups, n_rows, fields["weight"])
        live = _live(fields["weight"], X)
        if like is None:
            table, columns = source.learn(categorical, live)
        else:
            _require_categories(categorical, like.columns)
            table, columns = source.read(like.columns), like.columns
        if isinstance(like, Dataset):
            binned, edges = bins.code(table, columns, like.edges, like.binned)
        else:
            edges = bins.find_edges(table, columns, live, max_bins and int(max_bins))
            binned, edges = bins.code(table, columns, edges if like is None else bins.unite(edges, *_splits(like)))
    return Dataset(**fields, binned=binned, edges=edges, groups=buckets, columns=columns, n_rows=n_rows)


def _require_size(n_rows: int, features: int) -> None:
    sizes = (("rows", n_rows, MAX_ROWS), ("features", features, MAX_FEATURES), ("cells", n_rows * features, MAX_CELLS))
    for what, size, limit in sizes:
        if not 1 <= size <= limit:
            raise ValueError(f"X has {size} {what}, but must have from 1 to {limit}.")


def _nearest(X: Any) -> Any:
    """A JAX array in host memory as a NumPy view, which is binned faster and compiles nothing."""
    X = jax.lax.stop_gradient(X) if isinstance(X, jax.core.Tracer) else X
    if not tables.on_device(X):
        return X
    X = as_jax(X)
    in_host_memory = not isinstance(X, jax.core.Tracer) and all(device.platform == "cpu" for device in X.devices())
    return np.asarray(X) if in_host_memory else X


def _live(weight: Any, X: Any) -> Any:
    """(rows,) which rows shape the bins, or None for all. Traced weights cannot reach the bins of a known X."""
    if isinstance(weight, jax.core.Tracer):
        return weight > 0 if isinstance(X, jax.core.Tracer) else None
    return None if weight is None or np.all(live := np.asarray(weight) > 0) else live


def _require_categories(categorical: Any, columns: Schema) -> None:
    for feature in tables.declared(categorical, [column.name for column in columns]):
        if columns[feature].kind != "category":
            raise ValueError(f"categorical names column {labels(columns)[feature]!r}, which is no category in `like`.")


def _splits(model: Fitted) -> tuple[np.ndarray, np.ndarray]:
    """The feature and the threshold of each numeric split that is not at +inf."""
    levels = model.trees.levels
    if any(isinstance(level.feature, jax.core.Tracer) for level in levels):
        raise TypeError("A traced model cannot set the number of bins. Pass its training Dataset as like.")
    feature = np.concatenate([np.zeros(0, int), *(np.ravel(level.feature) for level in levels)])
    threshold = np.concatenate([np.zeros(0), *(np.ravel(level.threshold) for level in levels)])
    numeric = [index for index, column in enumerate(model.columns) if column.kind != "category"]
    used = np.isin(feature, numeric) & (threshold < np.inf)
    return feature[used], threshold[used]


def checked(data: Dataset) -> Dataset:
    """`data` with its replaceable fields validated and turned into arrays. Of tracers, only shapes are checked."""
    if not isinstance(data, Dataset):
        raise TypeError(f"Expected a Dataset, but got a {type(data).__name__}. Make one with jaxboost.dataset(X, y).")
    _require_whole(data)
    return dataclasses.replace(data, **_fields(data.y, data.weight, data.offset, data.extra, data.n_rows, copy=False))


def _fields(y: Any, weight: Any, offset: Any, extra: Any, n_rows: int, *, copy: bool) -> dict[str, Any]:
    weight = rows.checked_weight(weight, n_rows, copy=copy)
    return {
        "y": rows.checked_scores(y, "y", n_rows, weight, copy=copy),
        "weight": weight,
        "offset": None if offset is None else rows.checked_scores(offset, "offset", n_rows, weight, copy=copy),
        "extra": rows.checked_extra(extra, n_rows, weight, copy=copy),
    }


def _require_whole(data: Dataset) -> None:
    if not _is_whole(data):
        raise ValueError(
            f"The bins or groups of this Dataset do not fit its {data.n_rows} rows and {len(data.columns)} columns. "
            "Only y, weight, offset and extra may be replaced: for other rows or columns, call jaxboost.dataset."
        )


def _is_whole(data: Dataset) -> bool:
    """Whether the arrays that kernels read have the shapes and types that `n_rows` and `columns` promise."""

    def has(array: Any, shape: tuple[int, ...], dtype: Any) -> bool:
        return getattr(array, "shape", None) == shape and array.dtype == dtype

    if not isinstance(data.binned, Binned) or np.ndim(data.edges) != 3 or data.n_rows < 1:
        return False
    features, room, layout = len(data.columns), np.shape(data.edges)[1], data.binned.layout
    groups, width = row_shape(features)
    dtype = np.uint8 if room == 255 else np.uint16
    return (
        has(data.edges, (features, room, 2), np.uint32)
        and has(data.binned.by_row, (groups, padded(data.n_rows), width), dtype)
        and has(data.binned.by_column, (features, padded(data.n_rows)), dtype)
        and all(has(array, (features,), np.int32) for array in (layout.start, layout.size, layout.cells))
        and layout.categorical == tuple(column.kind == "category" for column in data.columns)
        and (data.groups is None or (isinstance(data.groups, tuple) and _are_buckets(data.groups, data.n_rows)))
    )


def _are_buckets(buckets: tuple[Any, ...], n_rows: int) -> bool:
    if not all(np.ndim(bucket) == 2 and getattr(bucket, "dtype", None) == np.int32 for bucket in buckets):
        return False
    known = [np.asarray(bucket) for bucket in buckets if not isinstance(bucket, jax.core.Tracer)]
    in_range = all(bucket.min(initial=-1) == -1 and bucket.max(initial=0) < n_rows for bucket in known)
    return in_range and sum(bucket.size for bucket in buckets) >= n_rows
