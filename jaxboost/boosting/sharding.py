"""Running a part of a fit on a mesh: each device has its own rows and scores, and a copy of all else."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jaxboost.boosting.problem import BY_ROW, Examples, Problem
from jaxboost.data.shards import AXIS

_COPIED, _FIRST_AXIS, _SECOND_AXIS = PartitionSpec(), PartitionSpec(AXIS), PartitionSpec(None, AXIS)


def sharded(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function(problem, state, *args) -> (state, *results)` under `shard_map`, if the problem has a mesh.

    The state that it is given may be None. What it returns must be equal on all devices, but for the state's scores.
    """

    def on_device(problem: Problem, scores: dict[str, Any], state: Any, *args: Any) -> tuple:
        state, *results = function(problem, state and state._replace(**scores), *args)
        return _apart(state), results

    @functools.wraps(function)
    def call(problem: Problem, state: Any, *args: Any) -> Any:
        if (mesh := problem.plan.mesh) is None:
            return function(problem, state, *args)
        specs = Problem(_specs(problem.train), _specs(problem.valid), _copied(problem.settings), problem.plan)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # in place of any that the user has set
            (scores, state), results = jax.shard_map(
                on_device,
                mesh=mesh,
                in_specs=(specs, _SECOND_AXIS, _COPIED, *[_COPIED] * len(args)),
                out_specs=((_SECOND_AXIS, _COPIED), _COPIED),
                check_vma=False,  # kernels cannot say whether their results vary over devices
            )(*jax.tree.map(_adopted, (problem, *_apart(state), *args)))
        if jax.sharding.get_abstract_mesh().explicit_axes:  # there, an array's type must name the user's mesh
            state, results = jax.sharding.reshard((state, results), _COPIED)
        return state._replace(**scores), *results

    return call


def _adopted(array: Any) -> Any:
    """An array whose type names the user's mesh, on the current one. Its cotangent is then carried back."""
    return jax.sharding.reshard(array, _COPIED) if jax.typeof(array).sharding.mesh.explicit_axes else array


def _apart(state: Any) -> tuple[dict[str, Any], Any]:
    """A state's scores, and the rest of it."""
    if state is None:
        return {}, None
    by_row = "raw", "valid_raw", "terms"
    return {name: getattr(state, name) for name in by_row}, state._replace(**dict.fromkeys(by_row))


def _copied(tree: Any) -> Any:
    return jax.tree.map(lambda _: _COPIED, tree)


def _specs(examples: Examples | None) -> Any:
    if examples is None:
        return None
    by_row: dict[str, Any] = dict.fromkeys(BY_ROW, _FIRST_AXIS)
    objective = dataclasses.replace(_copied(examples.objective), **by_row)
    codes = examples.binned and dataclasses.replace(
        _copied(examples.binned), by_row=_SECOND_AXIS, by_column=_SECOND_AXIS
    )
    return Examples(objective, _SECOND_AXIS, codes, _FIRST_AXIS)
