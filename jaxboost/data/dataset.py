"""Training data: validated and binned once, then used by any number of fits."""

import contextlib
import dataclasses
import numbers
from operator import attrgetter
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np
from jax.sharding import Mesh

from jaxboost.config import MAX_BINS, MAX_CELLS, MAX_FEATURES, MAX_ROWS
from jaxboost.data import bins, float32, pooled, rows, tables
from jaxboost.data.coded import Coded
from jaxboost.data.device import as_jax, on_device
from jaxboost.data.groups import group_numbers
from jaxboost.data.hosts import Hosts
from jaxboost.data.schema import Schema, flagged, labels
from jaxboost.data.shards import flattened, hosts_of
from jaxboost.kernels.layout import Binned


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Dataset:
    """What `dataset` returns. `dataclasses.replace` may swap `y`, `weight`, `offset` and `extra`; the bins stay.

    The attributes of `Coded` can be read here too. They are no fields, so none can be swapped without the others.

    Attributes:
        y: (rows,) or (rows, targets).
        weight: None or (rows,).
        offset: None, (rows,) or (rows, outputs), added to the raw score.
        extra: (rows, ...) arrays that reach the loss by name.
    """

    y: Any
    weight: Any
    offset: Any
    extra: dict[str, Any]
    _coded: Coded

    binned = property(attrgetter("_coded.binned"))
    edges = property(attrgetter("_coded.edges"))
    groups = property(attrgetter("_coded.groups"))
    order = property(attrgetter("_coded.order"))
    shards = property(attrgetter("_coded.shards"))
    columns = property(attrgetter("_coded.columns"))
    fits_float32 = property(attrgetter("_coded.fits_float32"))
    n_rows = property(attrgetter("_coded.n_rows"))

    @property
    def mesh(self) -> Mesh | None:
        """The devices that hold the rows, along one axis."""
        return self.shards.mesh if self.shards else None

    def __repr__(self) -> str:
        categorical = sum(column.kind == "category" for column in self.columns)
        parts = [f"{self.n_rows} rows", f"{len(self.columns)} features"]
        parts += [f"{categorical} categorical"] if categorical else []
        parts += [name for name in ("weight", "offset", "groups") if getattr(self, name) is not None]
        parts += [f"extra={list(self.extra)}"] if isinstance(self.extra, dict) and self.extra else []
        parts += [f"{self.shards.mesh.size} devices"] if self.shards else []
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
    mesh: Mesh | None = None,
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
        mesh: Devices to spread the rows over, whatever its axes. A `Dataset` given as `like` passes on its own. If it
            spans several processes, each calls this with its own rows.
    """
    if like is not None and not isinstance(like, Dataset | Fitted):
        raise TypeError(f"like must be a Dataset or a Model, but is a {type(like).__name__}.")
    traced = isinstance(X, jax.core.Tracer)
    if isinstance(like, Dataset):
        like._coded.check()
        traced |= isinstance(like.edges, jax.core.Tracer)
    mesh = like.mesh if mesh is None and isinstance(like, Dataset) else flattened(mesh)
    hosts = hosts_of(mesh)
    # Rows that are known while someone else's function is traced are binned there and then.
    with contextlib.nullcontext() if traced else jax.ensure_compile_time_eval():
        with hosts.together():
            _require_bins(max_bins)
            if hosts.count > 1:
                _require_untraced(X, y, weight, offset, extra)
            if getattr(X, "ndim", None) == 2:  # merely opening a sparse matrix allocates for each row and column
                _require_size(*X.shape)
            X = _nearest(X, hosts)
            source = tables.Source(X)
            n_rows = source.n_rows
            _require_size(n_rows, len(source.names if like is None else like.columns))
            fields = _fields(y, weight, offset, extra, n_rows, copy=True)
            group = None if groups is None else group_numbers(groups, n_rows, fields["weight"])
            live = _live(fields["weight"], X)
        hosts.require_same(max_bins=max_bins, groups=groups is not None, like=type(like).__name__)
        table, columns = _read(hosts, source, categorical, live, like)
        binned, edges = _bin(hosts, table, columns, live, max_bins and int(max_bins), like)
        columns = flagged(columns, np.all(hosts.gather(float32.fits(table, edges, live)), 0))
        return Dataset(**fields, _coded=Coded.placed(binned, edges, columns, group, n_rows, mesh))


def _read(hosts: Hosts, source: tables.Source, categorical: Any, live: Any, like: Any) -> tuple[Any, Schema]:
    if like is None:
        with hosts.together():
            table, own = source.learn(categorical, live)
        if hosts.count == 1:
            return table, own
        columns = pooled.pool_columns(hosts, table, own)
    else:
        columns = like.columns
    with hosts.together():
        _require_categories(categorical if like is not None else None, columns)
        return source.read(columns), columns


def _bin(hosts: Hosts, table: Any, columns: Schema, live: Any, max_bins: int | None, like: Any) -> tuple[Binned, Any]:
    if isinstance(like, Dataset):
        return bins.code(table, columns, like.edges, like.binned)
    edges = bins.find_edges(table, columns, live, max_bins, hosts)
    return bins.code(table, columns, edges if like is None else bins.unite(edges, *_splits(like)), hosts=hosts)


def _require_untraced(*columns: Any) -> None:
    """Under a transform, JAX would take each process's own rows for copies of one array."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(columns)):
        raise TypeError("Data of several processes cannot be traced. Call dataset and fit outside jit, vmap and grad.")


def _require_bins(max_bins: Any) -> None:
    if max_bins is not None and not (isinstance(max_bins, numbers.Integral) and 2 <= int(max_bins) <= MAX_BINS):
        raise ValueError(f"max_bins must be None or a whole number from 2 to {MAX_BINS}, but is {max_bins!r}.")


def _require_size(n_rows: int, features: int) -> None:
    sizes = (("rows", n_rows, MAX_ROWS), ("features", features, MAX_FEATURES), ("cells", n_rows * features, MAX_CELLS))
    for what, size, limit in sizes:
        if not 1 <= size <= limit:
            raise ValueError(f"X has {size} {what}, but must have from 1 to {limit}.")


def _nearest(X: Any, hosts: Hosts) -> Any:
    """A JAX array as NumPy if it is in host memory, where that is binned faster, or if hosts must pool it."""
    X = jax.lax.stop_gradient(X) if isinstance(X, jax.core.Tracer) else X
    if not on_device(X):
        return X
    X = as_jax(X)
    in_host_memory = not isinstance(X, jax.core.Tracer) and all(device.platform == "cpu" for device in X.devices())
    return np.asarray(X) if in_host_memory or hosts.count > 1 else X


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
    with (hosts := hosts_of(data.mesh)).together():
        if hosts.count > 1:
            _require_untraced(data)
        data._coded.check()
        fields = _fields(data.y, data.weight, data.offset, data.extra, data.n_rows, copy=False)
    return dataclasses.replace(data, **fields)


def _fields(y: Any, weight: Any, offset: Any, extra: Any, n_rows: int, *, copy: bool) -> dict[str, Any]:
    weight = rows.checked_weight(weight, n_rows, copy=copy)
    return {
        "y": rows.checked_scores(y, "y", n_rows, weight, copy=copy),
        "weight": weight,
        "offset": None if offset is None else rows.checked_scores(offset, "offset", n_rows, weight, copy=copy),
        "extra": rows.checked_extra(extra, n_rows, weight, copy=copy),
    }
