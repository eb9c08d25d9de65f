"""A loss, data and a Config, checked and put in the form that compiled programs take."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, use_abstract_mesh

from jaxboost.boosting.damping import damping
from jaxboost.config import MAX_HISTOGRAM_BYTES, MAX_LEAVES, MAX_MODEL_BYTES, MAX_SCORES, Config
from jaxboost.data.dataset import Dataset
from jaxboost.data.shards import AXIS, hosts_of
from jaxboost.kernels.dispatch import Kernels
from jaxboost.kernels.layout import Binned, padded
from jaxboost.losses.loss import Loss
from jaxboost.losses.objective import Objective
from jaxboost.trees.constraints import Constraints
from jaxboost.trees.grow import Limits

CHANNELS = 4  # with more outputs than this, splits are searched on a sketch
AUTOMATIC = -1.0  # a penalty of None
BY_ROW = ("y", "weight", "extra", "groups")  # what a mesh divides, of an Objective
_NO_MESH = AbstractMesh((), ())


class Settings(NamedTuple):
    """The numbers of a Config. Changing one does not recompile."""

    learning_rate: Any
    reg_lambda: Any
    reg_alpha: Any
    leaf_penalty: Any
    min_child_weight: Any
    subsample: Any
    colsample_bytree: Any
    colsample_bylevel: Any
    intercept: Any
    seed: Any
    patience: Any
    in_range: Any


class Examples(NamedTuple):
    """A data set's padded rows. `offset` is (outputs, rows) or None, and `damping` is (rows,) or None."""

    objective: Objective
    offset: Any
    binned: Binned
    damping: Any = None

    def damped(self, objective: Objective) -> Objective:
        """What splits and penalties see of this objective."""
        if self.damping is None:
            return objective
        return dataclasses.replace(
            objective, sample=self.damping * (1 if objective.sample is None else objective.sample)
        )


@dataclasses.dataclass(frozen=True)
class Plan:
    """The choices that shape the program.

    Attributes:
        rule: The one rule to compile, or None for a program that can change from "newton" to "secant" as it runs.
        mesh: The devices that rows are spread over, or None.
    """

    kernels: Kernels
    limits: Limits
    method: str
    rule: str | None
    tree_per_output: bool
    mesh: Mesh | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    train: Examples
    valid: Examples | None
    settings: Settings
    plan: Plan = dataclasses.field(metadata={"static": True})

    def with_rule(self, rule: str) -> "Problem":
        return dataclasses.replace(self, plan=dataclasses.replace(self.plan, rule=rule))


def is_traced(*trees: Any) -> bool:
    """Whether this runs under a JAX transform: an argument is traced, or JAX is recording operations."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((trees, jax.device_put(0))))


def prepare(loss: Loss, data: Dataset, config: Config, valid: Dataset | None) -> Problem:
    """`data` and `valid` have been checked. Floats take the precision that JAX is in."""
    # The loss is traced here and run under `shard_map`, so it must not take on a mesh that the user has set.
    with (hosts := hosts_of(data.mesh)).together(), use_abstract_mesh(_NO_MESH):
        problem = _prepare(loss, data, config, valid)
    if any(hosts.gather(data.weight is not None)):
        problem = dataclasses.replace(problem, train=_with_damping(problem.train, data, config))
    if hosts.count > 1:
        numbers = problem.settings, problem.train.objective.params
        hosts.require_same(
            Config=repr(dataclasses.replace(config, n_jobs=None)),
            parameters=[x.shape if isinstance(x, jax.core.Tracer) else x.tobytes() for x in jax.tree.leaves(numbers)],
            shapes=[f"{x.dtype}{list(x.shape)}" for x in jax.tree.leaves(problem)],
        )
    return problem


def _prepare(loss: Loss, data: Dataset, config: Config, valid: Dataset | None) -> Problem:
    if not isinstance(config, Config):
        raise TypeError(f"config must be a jaxboost.Config, not {type(config).__name__}.")
    if valid is not None:
        _require_same_bins(data, valid)
    elif config.early_stopping_rounds:
        raise ValueError("early_stopping_rounds needs a validation set: fit(..., valid=dataset(X, y, like=train)).")
    if data.mesh is not None and loss.over == "dataset":
        raise ValueError("A loss over the data set sees all rows at once, so it cannot run on a mesh. Leave out mesh=.")
    dtype, outputs = jax.dtypes.canonicalize_dtype(float), loss.n_outputs or 1
    rows = padded((data.shards or data).n_rows)
    limits = Limits(config.max_depth, config.max_leaves, rows, Constraints.of(config, data.columns))
    tree_per_output = outputs > 1 and config.multi_strategy == "one_output_per_tree"
    _require_room(data, config, limits, outputs, tree_per_output)
    train, watched = _examples(loss, data, dtype), None if valid is None else _examples(loss, valid, dtype)
    arrays = train, watched, _settings(config, outputs, dtype)
    kernels = Kernels.choose(config.backend, _platform(data), config.n_jobs, portable=is_traced(arrays))
    kernels = dataclasses.replace(kernels, axis=None if data.mesh is None else AXIS)
    rule = None if config.method == "auto" else config.method
    return Problem(*arrays, Plan(kernels, limits, config.method, rule, tree_per_output, data.mesh))


def _with_damping(train: Examples, data: Dataset, config: Config) -> Examples:
    """Under penalties that were given, only the resolution of fixed point calls for a cap, and a loose one will do."""
    weight: Any = train.objective.weight
    if (shards := data.shards) and not isinstance(weight, jax.core.Tracer):
        weight = np.concatenate([part.data for part in weight.addressable_shards])
    ceiling = 1 if config.reg_lambda is None or config.min_child_weight is None else 256
    factors = damping(weight, ceiling, hosts_of(data.mesh))
    return train._replace(damping=shards.place(factors) if shards and factors is not None else factors)


def _platform(data: Dataset) -> str:
    if data.mesh is not None:
        return data.mesh.local_devices[0].platform
    codes = data.binned.by_row
    is_placed = isinstance(codes, jax.Array) and not isinstance(codes, jax.core.Tracer)
    return next(iter(codes.devices())).platform if is_placed else jax.default_backend()


def _settings(config: Config, outputs: int, dtype: Any) -> Settings:
    def number(value: Any) -> Any:
        return value.astype(dtype) if isinstance(value, jax.Array) else np.asarray(value, dtype)

    given = {name: getattr(config, name) for name in Settings._fields[:8]}
    for name, value in {**given, "random_state": config.random_state}.items():
        if np.ndim(value):
            raise ValueError(f"{name} must be one number. To fit a batch of settings, map over them with jax.vmap.")
    in_range: Any = np.True_
    for name, value in given.items():
        if isinstance(value, jax.core.Tracer):
            is_share = "sample" in name
            in_range &= (value > 0 if is_share or name == "learning_rate" else value >= 0) & (
                value <= 1 if is_share else value < np.inf
            )
    intercept = None if config.intercept is None else number(config.intercept)
    if intercept is not None:
        if intercept.shape not in ((), (outputs,)):
            raise ValueError(f"intercept must be a number or {outputs} of them, but has shape {intercept.shape}.")
        intercept = intercept * np.ones(outputs, dtype)
    numbers = (number(AUTOMATIC if value is None else value) for value in given.values())
    seed = (
        config.random_state.astype(np.uint32)
        if isinstance(config.random_state, jax.Array)
        else np.uint32(config.random_state)
    )
    return Settings(*numbers, intercept, seed, np.int32(config.early_stopping_rounds or 2**31 - 1), in_range)  # type: ignore[call-arg]


def _examples(loss: Loss, data: Dataset, dtype: Any) -> Examples:
    shards, order, outputs = data.shards, data.order, loss.n_outputs or 1
    rows = shards.local_slots if shards else data.binned.by_column.shape[1]

    def pad(column: Any, kind: Any = dtype, mode: str = "edge") -> Any:
        column = shards.whole(column) if shards else column
        xp: Any = np if isinstance(column, np.ndarray) and not isinstance(order, jax.core.Tracer) else jnp
        room = [(0, rows - len(column) if order is None else 1)] + [(0, 0)] * (column.ndim - 1)
        with np.errstate(over="ignore"):  # rows of weight 0 may hold anything
            column = xp.pad(column.astype(kind), room, mode)
        return column if order is None else column[xp.asarray(order)]

    integer = jax.dtypes.canonicalize_dtype(int)
    y = data.y[:, 0] if data.y.shape[1:] == (1,) and loss.n_outputs is None else data.y
    weight = pad(np.ones(len(y), dtype) if data.weight is None else data.weight, mode="constant")
    extra = {
        name: pad(x, {"b": bool, "i": integer, "u": integer}.get(x.dtype.kind, dtype)) for name, x in data.extra.items()
    }
    try:
        objective = Objective.bind(loss, pad(y), weight, extra, data.groups, weighted=data.weight is not None)
    except (TypeError, IndexError):
        # Integer targets are given as floats, which cannot overflow, unless the loss indexes with them.
        if y.dtype.kind not in "iu":
            raise
        objective = Objective.bind(loss, pad(y, integer), weight, extra, data.groups, weighted=data.weight is not None)
    if data.offset is not None and data.offset.shape[1:] not in ((), (outputs,)):
        raise ValueError(f"offset has shape {data.offset.shape}, but the loss has {outputs} output(s).")
    offset = None if data.offset is None else pad(data.offset).reshape(rows, -1).T
    if shards:
        by_row = {name: getattr(objective, name) for name in BY_ROW}
        objective = dataclasses.replace(objective, **jax.tree.map(shards.place, by_row))
        offset = None if offset is None else shards.place(offset, 1)
    return Examples(objective, offset, data.binned)


def _require_same_bins(data: Dataset, valid: Dataset) -> None:
    known = not any(isinstance(edges, jax.core.Tracer) for edges in (data.edges, valid.edges))
    if valid.columns != data.columns or (known and not np.array_equal(data.edges, valid.edges)):
        raise ValueError("The validation set has its own bins. Make it with dataset(X_val, y_val, like=train).")
    if valid.mesh != data.mesh:
        raise ValueError("The validation set is on other devices. Make it with like=train, and without mesh=.")
    if (valid.offset is None) != (data.offset is None):
        raise ValueError("Only one of the training and validation sets has an offset. Give both one, or neither.")


def _require_room(data: Dataset, config: Config, limits: Limits, outputs: int, tree_per_output: bool) -> None:
    layout, channels = data.binned.layout, 1 if tree_per_output else min(outputs, CHANNELS)
    split_bytes = (32 + 4 * layout.category_words) * (outputs if tree_per_output else 1)
    rows, smaller = data.shards.slots if data.shards else limits.rows, "Lower max_depth, or set max_leaves."
    for what, size, limit, advice in (
        ("leaves in a tree", limits.grown_leaves, MAX_LEAVES, smaller),
        ("scores (rows × outputs)", rows * outputs, MAX_SCORES, "Use fewer rows or outputs."),
        ("bytes of histograms", 16 * limits.width * channels * layout.total_cells, MAX_HISTOGRAM_BYTES, smaller),
        (
            "bytes of trees",
            config.n_estimators * limits.grown_leaves * (split_bytes + 4 * outputs),
            MAX_MODEL_BYTES,
            "Lower n_estimators or max_depth.",
        ),
    ):
        if size > limit:
            raise ValueError(f"This fit may need {size:,} {what}, and the limit is {limit:,}. {advice}")
