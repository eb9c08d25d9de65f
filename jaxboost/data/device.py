"""Matrices that are traced or live on a device, read without a copy to the host."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.data.cells import is_numeric
from jaxboost.data.columns import changed_kind, minus
from jaxboost.data.schema import Schema, labels
from jaxboost.data.table import precision, require_shape

_HOST_MEMORY = (1, 3, 11)  # DLPack's kDLCPU, kDLCUDAHost and kDLROCMHost


def on_device(X: Any) -> bool:
    """Whether X is a JAX array, a tracer, or a DLPack array that is not in host memory."""
    if isinstance(X, np.ndarray):
        return False
    return isinstance(X, jax.Array) or (
        hasattr(type(X), "__dlpack_device__") and X.__dlpack_device__()[0] not in _HOST_MEMORY
    )


def as_jax(X: Any, *, copy: bool | None = None) -> jax.Array:
    """Anything that is `on_device`, as a JAX array. Only another library's memory, which may change, is copied."""
    return X if isinstance(X, jax.Array) else jax.dlpack.from_dlpack(X, copy=copy)


def read_device(X: Any, columns: Schema) -> jax.Array:
    """(rows, features) as `Table.block` gives them, matched by position. Without x64 mode that is always float32."""
    X = as_jax(X)
    require_shape(X.shape, len(columns))
    if not is_numeric(X.dtype):
        raise TypeError(f"X must hold real numbers, but is {X.dtype}.")
    has_origin = any(column.origin for column in columns)
    dtype = jax.dtypes.canonicalize_dtype(np.float64 if has_origin else precision(X.dtype))
    values = X.astype(dtype)
    for feature, column in enumerate(columns):
        if column.kind in ("datetime", "duration") or any(type(value) is str for value in column.categories):
            held = "text" if column.categories else f"{column.kind}s"
            error = changed_kind(labels(columns)[feature], held, "numbers")
            raise ValueError(f"{error} A JAX or device array cannot hold {held}, so pass a data frame.")
        if column.kind == "category":
            values = values.at[:, feature].set(_positions(X[:, feature], column.categories).astype(dtype))
        elif column.origin:
            values = values.at[:, feature].set(minus(X[:, feature], column.origin, dtype))
    return values


def _positions(values: jax.Array, categories: tuple) -> jax.Array:
    """(rows,) the position of each value among numeric categories, or NaN."""
    dtype = values.dtype if values.dtype.kind in "iu" else precision(values.dtype)
    info: Any = np.iinfo(dtype) if dtype.kind in "iu" else np.finfo(dtype)
    low, high = np.array([info.min, info.max], dtype).tolist()
    # A category that the dtype cannot hold equals no value, but rounded it might.
    held = [
        (category, position)
        for position, category in enumerate(categories)
        if (low <= category <= high or (dtype.kind == "f" and np.isinf(float(category))))
        and dtype.type(category).item() == category
    ]
    if not held:
        return jnp.full(len(values), np.nan)
    held.sort()
    keys = jnp.asarray(np.array([category for category, _ in held], dtype))
    positions = jnp.asarray(np.array([position for _, position in held], np.float32))
    values = values.astype(dtype)
    found = jnp.minimum(jnp.searchsorted(keys, values), len(keys) - 1)
    return jnp.where(keys[found] == values, positions[found], np.nan)
