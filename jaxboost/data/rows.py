"""What a row carries besides its features: target, weight, offset and extra columns."""

import decimal
import numbers
from collections.abc import Mapping

import jax
import numpy as np

from jaxboost.data.arrays import Array, ColumnLike, TableLike, as_numpy, imported, is_tracer
from jaxboost.data.cells import is_null

_INT64_MAX = np.iinfo(np.int64).max


def per_row(values: ColumnLike, name: str, n_rows: int, *, copy: bool = False) -> Array:
    """(rows, ...) real numbers, as `as_numbers` gives them."""
    if values is None:
        raise TypeError(f"{name} is None, but must have a number for each row.")
    array = as_numbers(values, name, copy=copy)
    if not array.ndim:
        raise ValueError(f"{name} must have an entry for each row, but is a single value.")
    if len(array) != n_rows:
        raise ValueError(f"{name} has {len(array)} rows, but X has {n_rows}.")
    return array


def as_numbers(values: ColumnLike, name: str, *, copy: bool = False) -> Array:
    """Real numbers, with NaN for a null. A JAX array stays one, unless JAX would round it; all else becomes NumPy."""
    if isinstance(values, list | tuple) and any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, values))):
        values = jax.numpy.asarray(values)
    array = imported(values) if isinstance(values, jax.Array) else _host_numbers(values, name, copy)
    if array.dtype.kind == "c":
        raise TypeError(f"{name} must hold real numbers, but is {array.dtype}.")
    return array


def _host_numbers(values: ColumnLike, name: str, copy: bool) -> np.ndarray:
    if hasattr(values, "tocsr"):
        raise TypeError(f"{name} is sparse. Pass {name}.toarray().")
    try:
        array = as_numpy(values)
    except ValueError as error:
        raise ValueError(f"{name} must have the same shape in every row.") from error
    if array.dtype.kind in "biufc" or not array.ndim:
        is_long_double = array.dtype.kind == "f" and array.itemsize > 8
        return array.astype(np.float64 if is_long_double else array.dtype.newbyteorder("="), order="C", copy=copy)
    if array.dtype.kind in "mM":
        raise TypeError(f"{name} holds {array.dtype}. Convert it to numbers in the unit that the loss should see.")
    return _from_objects(array, name)


def _from_objects(array: np.ndarray, name: str) -> np.ndarray:
    items = array.ravel().tolist()
    for index, item in enumerate(items):
        if is_null(item):
            items[index] = np.nan
        elif not isinstance(item, numbers.Real | decimal.Decimal | np.bool_):
            row = np.unravel_index(index, array.shape)[0]
            raise TypeError(
                f"{name} must hold numbers, but row {row} is {item!r}. "
                "Encode labels as 0, 1, ..., or use JaxBoostClassifier."
            )
    converted = np.array(items)
    if converted.dtype == object:
        converted = converted.astype(float)
    return converted.reshape(array.shape)


def checked_weight(weight: ColumnLike, n_rows: int, *, copy: bool = False) -> Array | None:
    """None, or (rows,) finite weights, none negative and some positive."""
    if weight is None:
        return None
    weight = per_row(weight, "weight", n_rows, copy=copy)
    if weight.shape[1:] not in ((), (1,)):
        raise ValueError(f"weight must have one number for each row, but has shape {weight.shape}.")
    if weight.ndim == 2:
        weight = weight[:, 0] if is_tracer(weight) else np.asarray(weight)[:, 0]
    if not is_tracer(weight):
        known = np.asarray(weight)
        require_rows((known >= 0) & (known < np.inf), known, None, "weight must be finite and not negative")
        if not known.any():
            raise ValueError("Every weight is zero. At least one row needs a positive weight.")
    return weight


def checked_scores(
    values: ColumnLike, name: str, n_rows: int, weight: Array | None, *, copy: bool = False, may_lack: bool = False
) -> Array:
    """A target or an offset: (rows,) or (rows, outputs), finite wherever the weight is not 0.

    If it `may_lack` some and has several columns, NaN marks the entries that are missing.
    """
    values = per_row(values, name, n_rows, copy=copy)
    if values.ndim > 2 or not values.size:
        raise ValueError(f"{name} must have shape (rows,) or (rows, outputs), but has shape {values.shape}.")
    if not is_tracer(values) and not is_tracer(weight) and values.dtype.kind not in "biu":
        known = np.asarray(values)
        is_sound = ~np.isinf(known) if may_lack and known[0].size > 1 else np.isfinite(known)
        require_rows(is_sound, known, weight, f"{name} must be finite")
    return values


def checked_extra(extra: TableLike, n_rows: int, weight: Array | None, *, copy: bool = False) -> dict[str, Array]:
    """Named (rows, ...) arrays. An infinity may be a censoring bound, but NaN is refused."""
    columns = {}
    for name, given in named_columns(extra).items():
        if not isinstance(name, str):
            raise TypeError(f"extra's columns reach the loss by name, so {name!r} must be a string.")
        label = f"extra[{name!r}]"
        columns[name] = per_row(given, label, n_rows, copy=copy)
        if is_tracer(columns[name]) or is_tracer(weight):
            continue
        known = np.asarray(columns[name])
        if known.dtype == np.uint64:
            require_rows(known <= _INT64_MAX, known, weight, f"{label} reaches the loss as int64, and must fit that")
        elif known.dtype.kind not in "biu":
            require_rows(known == known, known, weight, f"{label} must have no missing values")
    return columns


def named_columns(extra: TableLike) -> Mapping[str, ColumnLike]:
    """The columns of a dict, a frame or a structured array. None has none."""
    if extra is None:
        return {}
    if isinstance(extra, Mapping):
        return extra
    if isinstance(extra, np.ndarray) and extra.dtype.names:
        return {name: extra[name] for name in extra.dtype.names}
    names = getattr(extra, "column_names", None) or list(getattr(extra, "columns", ()))
    if not names:
        raise TypeError(f"extra must be a dict, a data frame or a structured array, but is a {type(extra).__name__}.")
    if len(set(names)) < len(names):
        raise ValueError(f"extra has more than one column named {max(names, key=names.count)!r}.")
    return {name: extra[name] for name in names}


def require_rows(holds: np.ndarray, values: np.ndarray, weight: Array | None, rule: str) -> None:
    """Name the first row with weight for which `holds` is not all true."""
    if holds.all():
        return
    is_bad = ~holds.reshape(len(holds), -1).all(1)
    if weight is not None:
        is_bad &= np.asarray(weight) > 0
    rows = np.flatnonzero(is_bad)
    if len(rows):
        shown = str(np.asarray(values[rows[0]])).replace("nan", "NaN")
        more = f", the first of {len(rows)} such rows" if len(rows) > 1 else ""
        raise ValueError(f"{rule}, but row {rows[0]} is {shown}{more}. Fix or drop them, or set their weight to 0.")
