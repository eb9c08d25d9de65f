"""What a row carries besides its features: target, weight, offset and extra columns."""

import decimal
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxboost.data.cells import is_null
from jaxboost.data.device import as_jax, on_device


def per_row(values: Any, name: str, n_rows: int, *, copy: bool = False) -> Any:
    """(rows, ...) real numbers, with NaN for a null: a JAX array as it is, anything else as a NumPy array."""
    if values is None:
        raise TypeError(f"{name} is None, but must have a number for each row.")
    if on_device(values):
        values = as_jax(values, copy=True)
    if isinstance(values, list | tuple) and any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, values))):
        values = jax.numpy.asarray(values)
    array = values if isinstance(values, jax.Array) else _numbers(values, name, copy)
    if array.dtype.kind == "c":
        raise TypeError(f"{name} must hold real numbers, but is {array.dtype}.")
    if not array.ndim:
        raise ValueError(f"{name} must have an entry for each row, but is a single value.")
    if len(array) != n_rows:
        raise ValueError(f"{name} has {len(array)} rows, but X has {n_rows}.")
    return array


def _numbers(values: Any, name: str, copy: bool) -> np.ndarray:
    if hasattr(values, "tocsr"):
        raise TypeError(f"{name} is sparse. Pass {name}.toarray().")
    try:
        array = as_numpy(values)
    except ValueError as error:
        raise ValueError(f"{name} must have the same shape in every row.") from error
    if array.dtype.kind in "biufc" or not array.ndim:
        dtype = np.float64 if array.dtype.kind == "f" and array.itemsize > 8 else array.dtype.newbyteorder("=")
        return array.astype(dtype, order="C", copy=copy)
    if array.dtype.kind in "mM":
        raise TypeError(f"{name} holds {array.dtype}. Convert it to numbers in the unit that the loss should see.")
    items = array.ravel().tolist()
    for index, item in enumerate(items):
        if is_null(item):
            items[index] = np.nan
        elif not isinstance(item, numbers.Real | decimal.Decimal | np.bool_):
            raise TypeError(
                f"{name} must hold numbers, but row {index // (array.size // len(array))} is {item!r}. "
                "Encode labels as 0, 1, ..., or use JaxBoostClassifier."
            )
    converted = np.array(items)
    return (converted.astype(float) if converted.dtype == object else converted).reshape(array.shape)


def as_numpy(values: Any) -> np.ndarray:
    """`np.asarray`, which alone would show what lies under a mask or under the null of an Arrow dictionary."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        return np.array(values.tolist(), object)
    if hasattr(values, "to_pylist") and getattr(values, "null_count", False):
        return np.array(values.to_pylist(), object)
    array = np.asarray(values)
    # One string in a list would turn its numbers into text, and hide the row at fault.
    return np.array(values, object) if array.dtype.kind in "SU" and isinstance(values, list | tuple) else array


def checked_weight(weight: Any, n_rows: int, *, copy: bool = False) -> Any:
    """None, or (rows,) finite weights, none negative and some positive."""
    if weight is None:
        return None
    weight = per_row(weight, "weight", n_rows, copy=copy)
    if weight.shape[1:] not in ((), (1,)):
        raise ValueError(f"weight must have one number for each row, but has shape {weight.shape}.")
    weight = weight if weight.ndim == 1 else weight[:, 0]
    if not isinstance(weight, jax.core.Tracer):
        with jax.ensure_compile_time_eval():
            require_rows((weight >= 0) & (weight < np.inf), weight, None, "weight must be finite and not negative")
            if not weight.any():
                raise ValueError("Every weight is zero. At least one row needs a positive weight.")
    return weight


def checked_scores(values: Any, name: str, n_rows: int, weight: Any, *, copy: bool = False) -> Any:
    """A target or an offset: (rows,) or (rows, outputs), finite wherever the weight is not 0."""
    values = per_row(values, name, n_rows, copy=copy)
    if values.ndim > 2 or not values.size:
        raise ValueError(f"{name} must have shape (rows,) or (rows, outputs), but has shape {values.shape}.")
    if _can_check(values, weight):
        with jax.ensure_compile_time_eval():
            require_rows(values.__array_namespace__().isfinite(values), values, weight, f"{name} must be finite")
    return values


def checked_extra(extra: Any, n_rows: int, weight: Any, *, copy: bool = False) -> dict[str, Any]:
    """Named (rows, ...) arrays. An infinity may be a censoring bound, but NaN is refused."""
    columns = {}
    for name, values in _named(extra).items():
        if not isinstance(name, str):
            raise TypeError(f"extra's columns reach the loss by name, so {name!r} must be a string.")
        label = f"extra[{name!r}]"
        columns[name] = values = per_row(values, label, n_rows, copy=copy)
        if _can_check(values, weight):
            with jax.ensure_compile_time_eval():
                require_rows(values == values, values, weight, f"{label} must have no missing values")
    return columns


def _named(extra: Any) -> Mapping:
    if extra is None or isinstance(extra, Mapping):
        return extra or {}
    if isinstance(extra, np.ndarray) and extra.dtype.names:
        return {name: extra[name] for name in extra.dtype.names}
    names = getattr(extra, "column_names", None) or list(getattr(extra, "columns", ()))
    if not names:
        raise TypeError(f"extra must be a dict, a data frame or a structured array, but is a {type(extra).__name__}.")
    if len(set(names)) < len(names):
        raise ValueError(f"extra has more than one column named {max(names, key=names.count)!r}.")
    return {name: extra[name] for name in names}


def _can_check(values: Any, weight: Any) -> bool:
    traced = isinstance(values, jax.core.Tracer) or isinstance(weight, jax.core.Tracer)
    return not traced and values.dtype.kind not in "biu"


def require_rows(holds: Any, values: Any, weight: Any, rule: str) -> None:
    """Name the first row with weight for which `holds` is not all true."""
    if holds.all():
        return
    bad = ~np.asarray(holds).reshape(len(holds), -1).all(1)
    rows = np.flatnonzero(bad if weight is None else bad & (np.asarray(weight) > 0))
    if len(rows):
        found = str(np.asarray(values[rows[0]])).replace("nan", "NaN")
        more = f", the first of {len(rows)} such rows" if len(rows) > 1 else ""
        raise ValueError(f"{rule}, but row {rows[0]} is {found}{more}. Fix or drop them, or set their weight to 0.")
