"""Arrays of any library, as NumPy or JAX arrays with the same values."""

from typing import Any, TypeAlias

import jax
import numpy as np

from jaxboost.fork import require_unforked

# Inputs come from libraries that share no base class, and that need not be installed.
TableLike: TypeAlias = Any  # (rows, features): a matrix, a frame, a dict of columns or a list of rows
ColumnLike: TypeAlias = Any  # an entry for each row: an array, a series or a list
# In code that serves NumPy and JAX alike, `xp` is whichever of the two the array belongs to.
Array: TypeAlias = Any

_HOST_MEMORY = (1, 3, 11)  # DLPack's kDLCPU, kDLCUDAHost and kDLROCMHost
_ALIGNMENT = 256  # bytes, of all that CUDA allocates


def is_tracer(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def imported(values: ColumnLike) -> ColumnLike:
    """A view of a DLPack array as a NumPy or JAX array. Anything else is returned as it is.

    Outside x64 mode, 64-bit values on a device are copied to the host, since JAX would round or wrap them.
    """
    if isinstance(values, np.ndarray) or is_tracer(values):
        return values
    if not isinstance(values, jax.Array):
        is_arrow = hasattr(type(values), "to_pylist")  # its DLPack cannot express nulls or text
        if is_arrow or not hasattr(type(values), "__dlpack_device__"):
            return values
        if values.__dlpack_device__()[0] in _HOST_MEMORY:
            return np.asarray(values) if hasattr(values, "__array__") else np.from_dlpack(values)
        require_unforked()
        with jax.enable_x64(True):
            values = jax.dlpack.from_dlpack(_compact(values))  # with copy=True, JAX would read it on the host
    if jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype:
        return np.asarray(values)
    return values


def _compact(values: ColumnLike) -> ColumnLike:
    """A CuPy or PyTorch array, copied on its device if it is a view with gaps or an odd start, which XLA refuses."""
    interface = getattr(values, "__cuda_array_interface__", None)
    if interface is None or (interface.get("strides") is None and interface["data"][0] % _ALIGNMENT == 0):
        return values
    return values.new_empty(values.shape).copy_(values) if hasattr(values, "new_empty") else values.copy()


def as_numpy(values: ColumnLike) -> np.ndarray:
    """`np.asarray`, but with None for a masked entry or an Arrow null, where NumPy would show what lies under it."""
    values = imported(values)
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        return np.array(values.tolist(), object)
    if hasattr(values, "to_pylist") and getattr(values, "null_count", None):
        return np.array(values.to_pylist(), object)
    array = np.asarray(values)
    if array.dtype.kind in "SU" and isinstance(values, list | tuple):
        return np.array(values, object)  # one string would turn the list's numbers and NaNs into text
    return array
