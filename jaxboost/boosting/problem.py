"""A loss, data and a Config, checked and put in the form that compiled programs take."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.config import MAX_HISTOGRAM_BYTES, MAX_LEAVES, MAX_MODEL_BYTES, MAX_SCORES, Config
from jaxboost.data.dataset import Dataset
from jaxboost.kernels.dispatch import Kernels
from jaxboost.kernels.layout import Binned
from jaxboost.losses.loss import Loss
from jaxboost.losses.objective import Objective
from jaxboost.trees.constraints import Constraints
from jaxboost.trees.grow import Limits

CHANNELS = 8  # with more outputs than this, splits are searched on a sketch
AUTOMATIC = -1.0  # a penalty of None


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
    """A data set's padded rows. `offset` is (outputs, rows) or None."""

    objective: Objective
    offset: Any
    binned: Binned


@dataclasses.dataclass(frozen=True)
class Plan:
    """The choices that shape the program.

    Attributes:
        rule: The one rule to compile, or None for a program that can change from "newton" to "secant" as it runs.
    """

    kernels: Kernels
    limits: Limits
    method: str
    rule: str | None
    tree_per_output: bool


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


def needs_float64(data: Dataset) -> bool:
    """Whether float32 would blur a column that the loss sees: its level dwarfs its spread, or squares overflow."""
    for column in (data.y, data.offset, *data.extra.values()):
        if not isinstance(column, np.ndarray) or isinstance(data.weight, jax.core.Tracer):
            continue
        stride = -(-len(column) // 4096)
        sample = column[::stride][slice(None) if data.weight is None else np.asarray(data.weight[::stride]) > 0]
        sample = np.sort(np.where(np.isfinite(sample), sample, 0).reshape(len(sample), column[0].size).astype(float), 0)
        if len(sample):
            low, lower, middle, upper, high = sample[np.arange(5) * (len(sample) - 1) // 4]
            spread, size = np.where(upper > lower, upper - lower, high - low), np.maximum(abs(low), abs(high))
            if np.any((spread > 0) & (abs(middle) > 2**10 * spread) | (size > 2**30) | (size > 0) & (size < 2**-30)):
                return True
    return False


def prepare(loss: Loss, data: Dataset, config: Config, valid: Dataset | None) -> Problem:
    """`data` and `valid` have been checked. Floats take the precision that JAX is in."""
    if not isinstance(config, Config):
        raise TypeError(f"config must be a jaxboost.Config, not a {type(config).__name__}.")
    if valid is not None:
        _require_same_bins(data, valid)
    elif config.early_stopping_rounds:
        raise ValueError("early_stopping_rounds needs a validation set: fit(..., valid=dataset(X, y, like=train)).")
    dtype, outputs, rows = jax.dtypes.canonicalize_dtype(float), loss.n_outputs or 1, data.binned.by_column.shape[1]
    limits = Limits(config.max_depth, config.max_leaves, rows, Constraints.of(config, data.columns))
    tree_per_output = outputs > 1 and config.multi_strategy == "one_output_per_tree"
    _require_room(data, config, limits, outputs, tree_per_output)
    arrays = _examples(loss, data, dtype), valid and _examples(loss, valid, dtype), _settings(config, outputs, dtype)
    codes = data.binned.by_row
    is_placed = isinstance(codes, jax.Array) and not isinstance(codes, jax.core.Tracer)
    platform = next(iter(codes.devices())).platform if is_placed else jax.default_backend()
    kernels = Kernels.choose(config.backend, platform, config.n_jobs, portable=is_traced(arrays))
    rule = None if config.method == "auto" else config.method
    return Problem(*arrays, Plan(kernels, limits, config.method, rule, tree_per_output))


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
    rows, outputs = data.binned.by_column.shape[1], loss.n_outputs or 1

    def pad(column: Any, kind: Any = dtype, mode: str = "edge") -> Any:
        xp = np if isinstance(column, np.ndarray) else jnp
        with np.errstate(over="ignore"):  # rows of weight 0 may hold anything
            return xp.pad(column.astype(kind), [(0, rows - len(column))] + [(0, 0)] * (column.ndim - 1), mode)  # type: ignore[call-overload]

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
    if data.offset is None:
        return Examples(objective, None, data.binned)
    if data.offset.shape[1:] not in ((), (outputs,)):
        raise ValueError(f"offset has shape {data.offset.shape}, but the loss has {outputs} output(s).")
    return Examples(objective, pad(data.offset).reshape(rows, -1).T, data.binned)


def _require_same_bins(data: Dataset, valid: Dataset) -> None:
    known = not any(isinstance(edges, jax.core.Tracer) for edges in (data.edges, valid.edges))
    if valid.columns != data.columns or (known and not np.array_equal(data.edges, valid.edges)):
        raise ValueError("The validation set has its own bins. Make it with dataset(X_val, y_val, like=train).")
    if (valid.offset is None) != (data.offset is None):
        raise ValueError("Only one of the training and validation sets has an offset. Give both one, or neither.")


def _require_room(data: Dataset, config: Config, limits: Limits, outputs: int, tree_per_output: bool) -> None:
    layout, channels = data.binned.layout, 1 if tree_per_output else min(outputs, CHANNELS)
    split_bytes = (32 + 4 * layout.category_words) * (outputs if tree_per_output else 1)
    smaller = "Lower max_depth, or set max_leaves."
    for what, size, limit, advice in (
        ("leaves in a tree", limits.grown_leaves, MAX_LEAVES, smaller),
        ("scores (rows × outputs)", limits.rows * outputs, MAX_SCORES, "Use fewer rows or outputs."),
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
