"""Training data: validated and binned once, then used by any number of fits."""

import contextlib
import dataclasses
import numbers
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np
from jax.sharding import Mesh

from jaxboost.config import MAX_BINS, MAX_CELLS, MAX_FEATURES, MAX_ROWS
from jaxboost.data import bins, pooled, rows, tables
from jaxboost.data.alignment import indexes_of, require_same_order
from jaxboost.data.arrays import Array, ColumnLike, TableLike, imported, is_tracer
from jaxboost.data.coded import Coded
from jaxboost.data.groups import group_numbers
from jaxboost.data.hosts import Hosts
from jaxboost.data.schema import Schema, flagged, labels, moved_thresholds
from jaxboost.data.shards import flattened, hosts_of
from jaxboost.data.table import Stream, Table
from jaxboost.fork import require_unforked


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

    y: Array
    weight: Array
    offset: Array
    extra: dict[str, Array]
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
        categorical = sum(column.is_categorical for column in self.columns)
        parts = [f"{self.n_rows} rows", f"{len(self.columns)} features"]
        if categorical:
            parts.append(f"{categorical} categorical")
        parts += [name for name in ("weight", "offset", "groups") if getattr(self, name) is not None]
        if isinstance(self.extra, dict) and self.extra:
            parts.append(f"extra={list(self.extra)}")
        if self.shards:
            parts.append(f"{self.shards.mesh.size} devices")
        return f"Dataset({', '.join(parts)})"


@runtime_checkable
class Fitted(Protocol):
    """A model, as far as `like` needs it."""

    @property
    def columns(self) -> Schema: ...

    @property
    def trees(self) -> Any: ...


class _Fields(NamedTuple):
    """The fields of a `Dataset` that may be swapped, once they are checked."""

    y: Array
    weight: Array
    offset: Array
    extra: dict[str, Array]


def dataset(
    X: TableLike,
    y: ColumnLike,
    *,
    weight: ColumnLike = None,
    offset: ColumnLike = None,
    extra: TableLike = None,
    groups: ColumnLike = None,
    categorical: tables.Selection = None,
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
        categorical: Names, positions or a mask of columns to treat as categories without an order. Text and
            categorical dtypes need not be listed.
        max_bins: The most bins of a numeric feature. None gives each distinct value its own: exact greedy search.
        like: A `Dataset` whose columns, categories and bins to reuse, as a validation set must. Or a `Model` to go on
            training: its columns are reused, new categories are added, and its thresholds join this table's own
            edges. Either way `categorical` is not needed.
        mesh: Devices to spread the rows over, whatever its axes. A `Dataset` given as `like` passes on its own. If it
            spans several processes, each calls this with its own rows.
    """
    binning = Binning.of(categorical, max_bins, like, mesh)
    hosts = binning.hosts
    is_traced = is_tracer(X) or (isinstance(like, Dataset) and is_tracer(like.edges))
    # Rows that are known while someone else's function is traced are binned there and then.
    with contextlib.nullcontext() if is_traced else jax.ensure_compile_time_eval():
        with hosts.together():
            if hosts.count > 1:
                _require_untraced(X, y, weight, offset, extra)
            indexes = indexes_of({"X": X, "y": y, "weight": weight, "offset": offset, "extra": extra, "groups": groups})
            require_same_order(indexes)
            is_sparse = tables.is_sparse_matrix(X)
            if getattr(X, "ndim", None) == 2:  # merely opening a sparse matrix allocates for each row and column
                require_size(*X.shape, is_sparse=is_sparse)
            X = _nearest(X, hosts)
            source = tables.Source.of(X)
            n_rows = source.n_rows
            require_size(n_rows, len(source.names if like is None else like.columns), is_sparse=is_sparse)
            fields = checked_fields(y, weight, offset, extra, n_rows, copy=True)
            group = None if groups is None else group_numbers(groups, n_rows, fields.weight)
            live = _live(fields.weight, X)
        binning.require_same_everywhere(has_groups=groups is not None)
        with hosts.together():
            table, columns = binning.read(source, live)
        if hosts.count > 1 and not isinstance(like, Dataset):
            assert isinstance(table, Table)  # `_nearest` brings the rows of several processes to the host
            columns = pooled.pool_columns(hosts, pooled.Learned.of(table, columns), binning.known_columns)
            with hosts.together():
                table = source.read(columns, live)
        return Dataset(*fields, dataclasses.replace(binning.code(table, columns, live, group), indexes=indexes))


@dataclasses.dataclass(frozen=True)
class Binning:
    """The arguments of `dataset` that say how to bin a table, and the steps that depend on them."""

    categorical: tables.Selection
    max_bins: int | None
    like: Dataset | Fitted | None
    mesh: Mesh | None

    @classmethod
    def of(
        cls, categorical: tables.Selection, max_bins: int | None, like: Dataset | Fitted | None, mesh: Mesh | None
    ) -> "Binning":
        """With the arguments checked."""
        require_unforked()
        if like is not None and not isinstance(like, Dataset | Fitted):
            raise TypeError(f"like must be a Dataset or a Model, but is a {type(like).__name__}.")
        mesh = flattened(mesh)
        if isinstance(like, Dataset):
            like._coded.check()
            mesh = like.mesh if mesh is None else mesh
        with hosts_of(mesh).together():
            _require_bins(max_bins)
        return cls(categorical, None if max_bins is None else int(max_bins), like, mesh)

    @property
    def hosts(self) -> Hosts:
        return hosts_of(self.mesh)

    @property
    def known_columns(self) -> Schema | None:
        return None if self.like is None else self.like.columns

    def require_same_everywhere(self, *, has_groups: bool) -> None:
        self.hosts.require_same(max_bins=self.max_bins, groups=has_groups, like=type(self.like).__name__)

    def read(self, source: tables.Source, live: Array | None) -> tuple[Table | jax.Array, Schema]:
        """The table as trees see it, and the columns that its own rows show."""
        like = self.like
        if like is None:
            return source.learn(self.categorical, live)
        _require_categories(self.categorical, like.columns)
        columns = like.columns if isinstance(like, Dataset) else source.extend(like.columns, live)
        return source.read(columns, live), columns

    def code(self, table: Stream | jax.Array, columns: Schema, live: Array | None, group: np.ndarray | None) -> Coded:
        """Bin the rows, and put them on their devices. All processes agree on `columns`."""
        like = self.like
        if isinstance(like, Dataset):
            coding = bins.code(table, columns, like.edges, live, like.binned, self.hosts)
        else:
            edges = bins.find_edges(table, columns, live, self.max_bins, self.hosts)
            if like is not None:
                edges = bins.unite(edges, *_numeric_splits(like, columns))
            coding = bins.code(table, columns, edges, live, None, self.hosts)
        n_rows = table.n_rows if isinstance(table, Stream) else len(table)
        columns = flagged(columns, coding.fits_float32)
        return Coded.placed(coding.binned, coding.edges, columns, group, n_rows, self.mesh)


def _require_untraced(*columns: object) -> None:
    """Under a transform, JAX would take each process's own rows for copies of one array."""
    if any(map(is_tracer, jax.tree.leaves(columns))):
        raise TypeError("Data of several processes cannot be traced. Call dataset and fit outside jit, vmap and grad.")


def _require_bins(max_bins: object) -> None:
    if max_bins is not None and not (isinstance(max_bins, numbers.Integral) and 2 <= int(max_bins) <= MAX_BINS):
        raise ValueError(f"max_bins must be None or a whole number from 2 to {MAX_BINS}, but is {max_bins!r}.")


def require_size(n_rows: int, features: int, *, is_sparse: bool) -> None:
    """A sparse matrix is limited by its entries instead of its cells."""
    for what, size, limit in (
        ("rows", n_rows, MAX_ROWS),
        ("features", features, MAX_FEATURES),
        ("cells", 1 if is_sparse else n_rows * features, MAX_CELLS),
    ):
        if not 1 <= size <= limit:
            raise ValueError(f"X has {size} {what}, but must have from 1 to {limit}.")


def _nearest(X: TableLike, hosts: Hosts) -> TableLike:
    """A JAX array as NumPy if it is in host memory, which bins faster, if hosts must pool it, or if JAX rounds it."""
    if is_tracer(X):
        return jax.lax.stop_gradient(X)
    X = imported(X)
    if not isinstance(X, jax.Array):
        return X
    in_host_memory = all(device.platform == "cpu" for device in X.devices())
    return np.asarray(X) if in_host_memory or hosts.count > 1 or not tables.on_device(X) else X


def _live(weight: Array, X: TableLike) -> Array | None:
    """(rows,) which rows shape the bins, or None for all. Traced weights cannot reach the bins of a known X."""
    if weight is None:
        return None
    if is_tracer(weight):
        return weight > 0 if is_tracer(X) else None
    live = np.asarray(weight) > 0
    return None if live.all() else live


def _require_categories(categorical: tables.Selection, columns: Schema) -> None:
    for feature in tables.declared(categorical, [column.name for column in columns]):
        if not columns[feature].is_categorical:
            raise ValueError(f"categorical names column {labels(columns)[feature]!r}, which is no category in `like`.")


def _numeric_splits(model: Fitted, columns: Schema) -> tuple[np.ndarray, np.ndarray]:
    """The feature and the threshold of each numeric split that is not at +inf, for columns that extend the model's."""
    levels = model.trees.levels
    if any(is_tracer(level.feature) for level in levels):
        raise TypeError("A traced model cannot set the number of bins. Pass its training Dataset as like.")
    feature = np.concatenate([np.zeros(0, int), *(np.ravel(level.feature) for level in levels)])
    threshold = np.concatenate([np.zeros(0), *(np.ravel(level.threshold) for level in levels)])
    for index, (old, new) in enumerate(zip(model.columns, columns, strict=True)):
        if old.order and old.order != new.order:
            threshold[feature == index] = moved_thresholds(threshold[feature == index], old, new)
    numeric = [index for index, column in enumerate(model.columns) if column.kind != "category"]
    used = np.isin(feature, numeric) & (threshold < np.inf)
    return feature[used], threshold[used]


def checked(data: Dataset) -> Dataset:
    """`data` with its replaceable fields validated and turned into arrays. Of tracers, only shapes are checked.

    Every way to train starts here.
    """
    require_unforked()
    if not isinstance(data, Dataset):
        raise TypeError(f"Expected a Dataset, but got a {type(data).__name__}. Make one with jaxboost.dataset(X, y).")
    hosts = hosts_of(data.mesh)
    with hosts.together():
        if hosts.count > 1:
            _require_untraced(data)
        data._coded.check()
        swapped_in = indexes_of({"y": data.y, "weight": data.weight, "offset": data.offset, "extra": data.extra})
        if swapped_in:
            original = {name if name == "X" else f"original_{name}": x for name, x in data._coded.indexes.items()}
            require_same_order(original | swapped_in)
        fields = checked_fields(data.y, data.weight, data.offset, data.extra, data.n_rows, copy=False)
    return dataclasses.replace(data, **fields._asdict())


def checked_fields(
    y: ColumnLike, weight: ColumnLike, offset: ColumnLike, extra: TableLike, n_rows: int, *, copy: bool
) -> _Fields:
    weight = rows.checked_weight(weight, n_rows, copy=copy)
    y = rows.checked_scores(y, "y", n_rows, weight, copy=copy, may_lack=True)
    if offset is not None:
        offset = rows.checked_scores(offset, "offset", n_rows, weight, copy=copy)
    return _Fields(y, weight, offset, rows.checked_extra(extra, n_rows, weight, copy=copy))
