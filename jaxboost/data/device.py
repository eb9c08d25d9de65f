"""Matrices that are traced or live on a device, read without a copy to the host."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.data.arrays import TableLike, imported, is_tracer
from jaxboost.data.cells import is_numeric
from jaxboost.data.columns import ambiguous, are_surprising, changed_kind, minus, warn_of_unseen
from jaxboost.data.schema import Column, Schema, labels
from jaxboost.data.table import precision, require_shape
from jaxboost.fork import require_unforked

_EXACT_IN_FLOAT32 = 2**24  # float32 holds every integer up to here


def on_device(X: TableLike) -> bool:
    """Whether X is read in JAX: a tracer, a JAX array or a device's DLPack array, unless JAX would round it."""
    X = imported(X)
    if not isinstance(X, jax.Array):
        return False
    needed = precision(X.dtype)
    if is_tracer(X) or jax.dtypes.canonicalize_dtype(needed) == needed:
        return True
    integers = np.asarray(X)
    return max(int(integers.max(initial=0)), -int(integers.min(initial=0))) <= _EXACT_IN_FLOAT32


def read_device(X: TableLike, columns: Schema) -> jax.Array:
    """(rows, features) as `Table.block` gives them, matched by position. Without x64 mode that is always float32."""
    require_unforked()
    X = imported(X)
    require_shape(X.shape, len(columns))
    if not is_numeric(X.dtype):
        raise TypeError(f"X must hold real numbers, but is {X.dtype}.")
    has_origin = any(column.origin for column in columns)
    dtype = jax.dtypes.canonicalize_dtype(np.float64 if has_origin else precision(X.dtype))
    values = X.astype(dtype)
    for feature, (column, label) in enumerate(zip(columns, labels(columns), strict=True)):
        _require_numbers(column, label)
        if column.is_categorical:
            values = values.at[:, feature].set(_positions(X[:, feature], column, label).astype(dtype))
        elif column.origin:
            values = values.at[:, feature].set(minus(X[:, feature], column.origin, dtype))
    return values


def _require_numbers(column: Column, label: str) -> None:
    if column.kind in ("datetime", "duration"):
        held = f"{column.kind}s"
    elif column.is_categorical and len(column.lookup.numbers) < len(column.lookup.exact):
        held = "text"
    else:
        return
    error = changed_kind(label, held, "numbers")
    raise ValueError(f"{error} A JAX or device array cannot hold {held}, so pass a data frame.")


def _positions(values: jax.Array, column: Column, label: str) -> jax.Array:
    """(rows,) the position of each value among numeric categories, or NaN."""
    dtype = values.dtype if values.dtype.kind in "iu" else precision(values.dtype)
    position_of = _spellings(column, dtype, label)
    if not position_of:
        return jnp.full(len(values), np.nan)
    ascending = sorted(position_of)
    keys = jnp.asarray(np.array(ascending, dtype))
    key_positions = jnp.asarray(np.array([position_of[key] for key in ascending], np.float32))
    values = values.astype(dtype)
    nearest = jnp.minimum(jnp.searchsorted(keys, values), len(keys) - 1)
    positions = jnp.where(keys[nearest] == values, key_positions[nearest], np.nan)
    if not is_tracer(positions) and column.unseen_share is not None:
        is_present = ~jnp.isnan(values)
        is_unseen = is_present & jnp.isnan(positions)
        unseen_rows = int(is_unseen.sum())
        present_rows = int(is_present.sum())
        if are_surprising(unseen_rows, present_rows, column):
            warn_of_unseen(unseen_rows, present_rows, np.asarray(values)[np.asarray(is_unseen)].tolist(), label)
    return positions


def _spellings(column: Column, dtype: np.dtype, label: str) -> dict[int | float, int]:
    """The position that the host gives each number of `dtype` that may stand for a category."""
    held = _held(column.lookup.numbers, dtype)
    position_of: dict[int | float, int] = {}
    for number in held.tolist():
        matches = column.lookup.matches(number)
        if len(matches) > 1:  # traced values cannot be checked, so the dtype is refused
            raise ambiguous(number, column, label, f"as a possible {dtype} value")
        if matches:
            position_of[number] = matches[0]
    if dtype == np.float64:
        # A category may also come as the float32 nearest to it, or have been one: then 2.2 stands for 2.2000000477.
        singles = _held(held.tolist(), np.dtype(np.float32))
        for number in singles.tolist() + singles.astype(str).astype(dtype).tolist():
            matches = column.lookup.matches(number)
            if len(matches) == 1:
                position_of[number] = matches[0]
    return position_of


def _held(numbers: list[int | float], dtype: np.dtype) -> np.ndarray:
    """Those of the numbers that are in the range of `dtype`. A float type rounds them."""
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.array([x for x in numbers if isinstance(x, int) and limits.min <= x <= limits.max], dtype)
    largest = float(np.finfo(dtype).max)
    with np.errstate(under="ignore"):
        return np.array([x for x in numbers if abs(x) <= largest or abs(x) == np.inf], dtype)
