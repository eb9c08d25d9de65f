"""Running a part of a fit on a mesh: each device has its own rows, and a copy of all else."""

from collections.abc import Callable

import jax
from jax.sharding import Mesh, PartitionSpec
from jax.tree_util import GetAttrKey, KeyPath

from jaxboost.data.shards import AXIS

_COPIED = PartitionSpec()
_FIRST_AXIS = PartitionSpec(AXIS)
_SECOND_AXIS = PartitionSpec(None, AXIS)
# The fields that hold something for each row, wherever they are in the arguments, and the axis of their rows.
_BY_ROW = {
    **dict.fromkeys(("y", "weight", "extra", "groups", "clipping"), _FIRST_AXIS),
    **dict.fromkeys(("by_row", "by_column", "row_ranges", "row_keys", "offset", "scores"), _SECOND_AXIS),
}


def on_mesh(function: Callable[..., tuple], mesh: Mesh, *args: object) -> tuple:
    """`function(*args)` under `shard_map`.

    It returns arrays whose second axis is the rows, and then a result that is equal on all devices.
    """
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # in place of any that the user has set
        by_row, rest = jax.shard_map(
            function,
            mesh=mesh,
            in_specs=jax.tree.map_with_path(lambda path, _: _spec(path), args),
            out_specs=(_SECOND_AXIS, _COPIED),
            check_vma=False,  # kernels cannot say whether their results vary over devices
        )(*jax.tree.map(_adopted, args))
    if jax.sharding.get_abstract_mesh().explicit_axes:  # there, an array's type must name the user's mesh
        rest = jax.sharding.reshard(rest, _COPIED)
    return by_row, rest


def _spec(path: KeyPath) -> PartitionSpec:
    for key in path:
        if not isinstance(key, GetAttrKey):
            continue
        if key.name == "params":  # the user's own pytrees may have fields of any name
            break
        if key.name in _BY_ROW:
            return _BY_ROW[key.name]
    return _COPIED


def _adopted(array: jax.Array) -> jax.Array:
    """An array whose type names the user's mesh, on the current one. Its cotangent is then carried back."""
    return jax.sharding.reshard(array, _COPIED) if jax.typeof(array).sharding.mesh.explicit_axes else array
