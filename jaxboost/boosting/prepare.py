"""Checking a loss, data and a Config, and making a `Problem` of them."""

import dataclasses
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, use_abstract_mesh

from jaxboost.boosting.growing import CHANNELS
from jaxboost.boosting.missing_targets import with_mask
from jaxboost.boosting.placement import device_of
from jaxboost.boosting.problem import Examples, Plan, Problem
from jaxboost.boosting.rule import Rule
from jaxboost.boosting.rules.auto import Auto
from jaxboost.boosting.rules.custom import Custom
from jaxboost.boosting.rules.gradient import Gradient
from jaxboost.boosting.rules.newton import Newton
from jaxboost.boosting.rules.secant import Secant
from jaxboost.boosting.rules.trust_region import TrustRegion
from jaxboost.boosting.run.flow import is_traced
from jaxboost.boosting.settings import Settings
from jaxboost.boosting.user_functions import with_functions_of
from jaxboost.boosting.weight_clipping import clipping_of
from jaxboost.choice import AUTO_RULES, Choice
from jaxboost.config import (
    MAX_HISTOGRAM_BYTES,
    MAX_LEAVES,
    MAX_MODEL_BYTES,
    MAX_SCORES,
    Config,
    Number,
    PlainConfig,
    checked_config,
)
from jaxboost.data.dataset import Dataset
from jaxboost.data.shards import AXIS, hosts_of
from jaxboost.kernels.dispatch import Kernels
from jaxboost.kernels.layout import Array, padded
from jaxboost.losses.loss import Loss
from jaxboost.losses.objective import Objective
from jaxboost.losses.supplied import KEY, OBSERVED, ROUND, Draw, supplied_names
from jaxboost.trees.constraints import Constraints
from jaxboost.trees.limits import Limits

_NO_MESH = AbstractMesh((), ())
_SPLIT_BYTES = 32  # of a split in a model, without its set of categories
_HISTOGRAM_BYTES = 16  # of a cell: two levels' int32 sums of g and h


def prepare(loss: Loss, data: Dataset, config: Config, valid: Dataset | None) -> Problem:
    """`data` and `valid` have been checked. Floats take the precision that JAX is in."""
    config = checked_config(config).plain()
    hosts = hosts_of(data.mesh)
    # The loss is traced here and run under `shard_map`, so it must not take on a mesh that the user has set.
    with hosts.together(), use_abstract_mesh(_NO_MESH):
        problem = _prepare(loss, data, config, valid)
    if any(hosts.gather(data.weight is not None)):
        clipping = clipping_of(problem.train.objective.weight, data, config)
        problem = dataclasses.replace(problem, train=problem.train._replace(clipping=clipping))
    if hosts.count > 1:
        numbers = jax.tree.leaves((problem.settings, problem.train.objective.params))
        hosts.require_same(
            Config=repr(dataclasses.replace(config, n_jobs=None, learning_rate=None, gain=None)),
            functions=[function and str(function.code.jaxpr) for function in (problem.schedule, problem.gain)],
            parameters=[
                number.shape if isinstance(number, jax.core.Tracer) else number.tobytes() for number in numbers
            ],
            shapes=[f"{array.dtype}{list(array.shape)}" for array in jax.tree.leaves(problem)],
        )
    return problem


def _prepare(loss: Loss, data: Dataset, config: PlainConfig, valid: Dataset | None) -> Problem:
    if valid is not None:
        _require_same_bins(data, valid)
    elif config.early_stopping_rounds:
        raise ValueError("early_stopping_rounds needs a validation set: fit(..., valid=dataset(X, y, like=train)).")
    if data.mesh is not None and loss.over == "dataset":
        raise ValueError("A loss over the data set sees all rows at once, so it cannot run on a mesh. Leave out mesh=.")
    dtype = jax.dtypes.canonicalize_dtype(float)
    outputs = loss.n_outputs or 1
    limits = Limits(config.max_depth, config.max_leaves, padded((data.shards or data).n_rows))
    trees = outputs if config.multi_strategy == "one_output_per_tree" else 1
    constraints = Constraints.of(config, data.columns)
    _require_room(data, config, limits, outputs, trees)
    settings = Settings.of(config, outputs, dtype)
    train = _examples(loss, data, dtype, settings.seed, is_training=True)
    watched = None if valid is None else _examples(loss, valid, dtype, settings.seed, is_training=False)
    kernels = Kernels.choose(
        config.backend, _platform(data), config.n_jobs, portable=is_traced(train, watched, settings)
    )
    plan = Plan(
        kernels=dataclasses.replace(kernels, axis=None if data.mesh is None else AXIS),
        limits=limits,
        rule=_rule(config, loss),
        trees=trees,
        samples_rows=_may_sample(config.subsample),
        samples_features=_may_sample(config.colsample_bytree) or _may_sample(config.colsample_bylevel),
        start=_start(config),
        reports_sum=loss.over == "dataset",
        mesh=data.mesh,
    )
    return with_functions_of(Problem(train, watched, settings, constraints, plan), config, data.n_rows)


def _rule(config: Config, loss: Loss) -> Auto:
    couples_rows = loss.over != "row"
    if config.method == "newton":
        return Auto((Newton(couples_rows=couples_rows),), is_named=True)
    if config.method == "gradient":
        return Auto((Gradient(),), is_named=True)
    if isinstance(config.method, Rule):
        return Auto((Custom(bool(config.method.must_descend)),), is_named=True)
    if not isinstance(config.method, str | Choice):
        raise TypeError(
            f"A rule is an instance of a subclass of jaxboost.Rule, as in Config(method=MyRule()), but method is "
            f"{config.method!r}."
        )
    names = config.method.rules if isinstance(config.method, Choice) else AUTO_RULES
    rules = Newton(safeguarded=True, couples_rows=couples_rows), Secant(), TrustRegion(couples_rows)
    return Auto(tuple(rule for rule in rules if rule.name in names))


def _start(config: Config) -> str | None:
    if isinstance(config.method, Choice):
        return config.method.start
    return None if config.method == "auto" else "best"


def _may_sample(share: Number) -> bool:
    return isinstance(share, jax.core.Tracer) or bool(np.asarray(share) < 1)


def _platform(data: Dataset) -> str:
    device = device_of(data.binned) if data.mesh is None else data.mesh.local_devices[0]
    return jax.default_backend() if device is None else device.platform


def _examples(loss: Loss, data: Dataset, dtype: np.dtype, seed: jax.Array, *, is_training: bool) -> Examples:
    outputs = loss.n_outputs or 1
    integer = jax.dtypes.canonicalize_dtype(int)
    y = data.y[:, 0] if data.y.shape[1:] == (1,) and loss.n_outputs is None else data.y
    weight = _in_slots(data, np.ones(len(y), dtype) if data.weight is None else data.weight, dtype, "constant")
    kinds = {"b": np.dtype(bool), "i": integer, "u": integer}
    columns = dict(data.extra)
    y, observed = with_mask(loss, data, y, is_training=is_training)
    if observed is not None:
        columns[OBSERVED] = observed
    supplied = supplied_names(loss, data.extra)
    first_round = cast(jax.Array, np.zeros((), np.int32))
    if KEY in supplied:
        hosts = hosts_of(data.mesh)
        rows = np.arange(len(y)) * hosts.count + jax.process_index() % hosts.count
        columns[KEY] = rows if is_training else ~rows
    extra = {name: _in_slots(data, column, kinds.get(column.dtype.kind, dtype)) for name, column in columns.items()}

    is_weighted = loss.over != "row" and _is_weighted(data)

    def bind(target_type: np.dtype) -> Objective:
        targets = _in_slots(data, y, target_type)
        return Objective.bind(
            loss,
            targets,
            weight,
            extra,
            data.groups,
            weighted=is_weighted,
            round=first_round if ROUND in supplied else None,
            draw=Draw(seed, first_round) if KEY in supplied else None,
        )

    try:
        objective = bind(dtype)
    except (TypeError, IndexError):
        # Integer targets are given as floats, which cannot overflow, unless the loss indexes with them.
        if y.dtype.kind not in "iu":
            raise
        objective = bind(integer)
    offset = None
    if data.offset is not None:
        if data.offset.shape[1:] not in ((), (outputs,)):
            raise ValueError(f"offset has shape {data.offset.shape}, but the loss has {outputs} output(s).")
        offset = _in_slots(data, data.offset, dtype).reshape(len(weight), -1).T
    if shards := data.shards:
        by_row = {name: getattr(objective, name) for name in ("y", "weight", "extra", "groups")}
        objective = dataclasses.replace(objective, **jax.tree.map(shards.place, by_row))
        offset = None if offset is None else shards.place(offset, 1)
    return Examples(objective, offset, data.binned)


def _is_weighted(data: Dataset) -> bool:
    """Weights of 0 and 1 only choose rows, which a coupled loss learns from `where`."""
    if data.weight is None:
        return False
    return isinstance(data.weight, jax.core.Tracer) or not np.isin(data.weight, (0, 1)).all()


def _in_slots(data: Dataset, column: Array, dtype: np.dtype, mode: str = "edge") -> jax.Array:
    """A column in the order and to the length of this process's padded rows."""
    slots = data.shards.local_slots if data.shards else data.binned.padded_rows
    column = data.shards.whole(column) if data.shards else column
    is_on_host = isinstance(column, np.ndarray) and not isinstance(data.order, jax.core.Tracer)
    xp = np if is_on_host else jnp
    padding = slots - len(column) if data.order is None else 1  # an order has -1 for padding
    with np.errstate(over="ignore"):  # rows of weight 0 may hold anything
        column = xp.pad(column.astype(dtype), [(0, padding)] + [(0, 0)] * (column.ndim - 1), mode)
    return column if data.order is None else column[xp.asarray(data.order)]  # type: ignore[return-value]


def _require_same_bins(data: Dataset, valid: Dataset) -> None:
    are_edges_known = not any(isinstance(edges, jax.core.Tracer) for edges in (data.edges, valid.edges))
    if valid.columns != data.columns or (are_edges_known and not np.array_equal(data.edges, valid.edges)):
        raise ValueError("The validation set has its own bins. Make it with dataset(X_val, y_val, like=train).")
    if valid.mesh != data.mesh:
        raise ValueError("The validation set is on other devices. Make it with like=train, and without mesh=.")
    if (valid.offset is None) != (data.offset is None):
        raise ValueError("Only one of the training and validation sets has an offset. Give both one, or neither.")


def _require_room(data: Dataset, config: PlainConfig, limits: Limits, outputs: int, trees: int) -> None:
    def require(size: int, what: str, limit: int, advice: str) -> None:
        if size > limit:
            raise ValueError(f"This fit may need {size:,} {what}, and the limit is {limit:,}. {advice}")

    layout = data.binned.layout
    rows = data.shards.slots if data.shards else limits.rows
    channels = outputs // trees if config.gain else min(outputs // trees, CHANNELS)
    histogram_bytes = _HISTOGRAM_BYTES * limits.width * channels * layout.total_cells
    leaf_bytes = (_SPLIT_BYTES + 4 * layout.category_words) * trees + 4 * outputs
    model_bytes = config.n_estimators * limits.grown_leaves * leaf_bytes
    smaller = "Lower max_depth, or set max_leaves."
    require(limits.grown_leaves, "leaves in a tree", MAX_LEAVES, smaller)
    require(rows * outputs, "scores (rows × outputs)", MAX_SCORES, "Use fewer rows or outputs.")
    require(histogram_bytes, "bytes of histograms", MAX_HISTOGRAM_BYTES, smaller)
    require(model_bytes, "bytes of trees", MAX_MODEL_BYTES, "Lower n_estimators or max_depth.")
