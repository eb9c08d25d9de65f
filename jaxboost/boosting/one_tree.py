"""`grow`: one tree on any g and h, without a loss."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting import collect, defaults
from jaxboost.boosting.arithmetic import finite, scaled
from jaxboost.boosting.checks import precision_for
from jaxboost.boosting.faults import NO_FAULT
from jaxboost.boosting.growing import Partition, grow_trees
from jaxboost.boosting.leaves import sum_by_leaf
from jaxboost.boosting.loop import Record
from jaxboost.boosting.newton_step import NewtonSystem, diagonal_step
from jaxboost.boosting.placement import placed
from jaxboost.boosting.prepare import prepare
from jaxboost.boosting.problem import Problem
from jaxboost.boosting.round import shrink
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.stage import stage, zeros
from jaxboost.boosting.run.transforms import compiled, searching
from jaxboost.boosting.sampling import sample_rows
from jaxboost.boosting.settings import GivenPenalties
from jaxboost.boosting.staged_rule import Gradients
from jaxboost.boosting.survey import gradient_sums
from jaxboost.boosting.varying import with_rate_of
from jaxboost.config import Config, checked_config
from jaxboost.data import rows
from jaxboost.data.arrays import Array, ColumnLike, is_tracer
from jaxboost.data.dataset import Dataset, checked
from jaxboost.kernels.dispatch import GradientSums
from jaxboost.losses.loss import Loss
from jaxboost.model.status import raise_for
from jaxboost.model.tree import Tree
from jaxboost.trees import feature_reuse
from jaxboost.trees.penalties import Penalties

_DEFAULTS = Config()


def grow(
    data: Dataset, g: ColumnLike, h: ColumnLike, config: Config = _DEFAULTS, *, round: int | jax.Array = 0
) -> tuple[Tree, Array]:
    """One tree with leaves of `−learning_rate · G / (H + λ)`, and the leaf of each row.

    Args:
        data: Its bins and weights are used. The weights multiply g and h, as they do in a fit.
        g: (rows,) or (rows, outputs).
        h: Likewise and not negative, or one number for all.
        config: Of it, the tree's size, rate, penalties, gain, constraints and sampling apply.
        round: The number that sampling and a schedule go by.

    Returns:
        The tree, and (rows,) indices into its `values`; (rows, outputs) if each output has a tree.
    """
    data = _with_gradients(checked(data), g, h)
    config = dataclasses.replace(checked_config(config), method="newton", early_stopping_rounds=None, intercept=None)
    number: jax.Array = round.astype(np.int32) if is_tracer(round) else np.asarray(round, np.int32)  # type: ignore[union-attr, assignment]
    with precision_for(data, may_switch=not flow.is_traced(data, config, number)):
        loss = Loss(_quadratic, n_outputs=data.y.shape[1] if data.y.ndim > 1 else None)
        with placed(prepare(loss, data, config, None), number) as problem:
            record, leaf, status = (_grow_traced if flow.is_tracing() else _grow)(problem, number)
        if not is_tracer(status):
            raise_for(flow.read(status))
        of_row = collect.on_host(leaf)[:, : data.n_rows]
        return collect.trees_of(problem, data, record), of_row[0] if len(of_row) == 1 else of_row.T


def _with_gradients(data: Dataset, g: ColumnLike, h: ColumnLike) -> Dataset:
    """With g as its target, and h as its one extra column."""
    if data.mesh is not None:
        raise ValueError("grow takes the rows of one device. Make the data set without mesh=.")
    g = rows.checked_scores(g, "g", data.n_rows, data.weight)
    h = rows.as_numbers(h, "h")
    if h.shape not in ((), g.shape):
        raise ValueError(f"h must be one number or have the shape of g, {g.shape}, but has shape {h.shape}.")
    h = jnp.broadcast_to(h, g.shape) if is_tracer(h) else np.broadcast_to(h, g.shape)
    if not is_tracer(h) and not is_tracer(data.weight):
        rows.require_rows((h >= 0) & (h < np.inf), h, data.weight, "h must be finite and not negative")
    return dataclasses.replace(data, y=g, offset=None, extra={"h": h})


def _quadratic(raw: jax.Array, g: jax.Array, h: jax.Array) -> jax.Array:
    """The loss that these are the derivatives of. It only carries them into a `Problem`."""
    return jnp.sum(g * raw + h * raw**2 / 2)


def _grow(problem: Problem, number: jax.Array) -> tuple[Record, jax.Array, jax.Array]:
    """The tree, its (trees, rows) leaves, and a `Status`."""
    problem, fault = with_rate_of(problem, number, NO_FAULT)
    plan = problem.plan
    train = problem.train
    settings = problem.settings
    weight = train.objective.weight
    sample = None
    if plan.samples_rows:
        sample = sample_rows(weight, settings.subsample, settings.seed, number, kernels=plan.kernels)
    gradients = _weighted(train.objective.y, train.objective.extra["h"], weight, sample)
    sums = gradient_sums(*gradients, train.clipping, kernels=plan.kernels)
    penalties = _penalties(settings.penalties, sums)
    usage = zeros((plan.trees, feature_reuse.LEVELS, train.binned.n_features), np.float32)
    trees: Partition = searching(grow_trees, problem, gradients, sums, penalties, usage, train.clipping, number)
    # Summed again outside the search, the leaves have derivatives in g and h.
    G, H = sum_by_leaf(gradients, trees.leaf, None, kernels=plan.kernels, capacity=plan.limits.capacity)
    values = diagonal_step(NewtonSystem(G, H, penalties.l2, settings.penalties.reg_alpha))
    steps = shrink(problem, trees, values, np.True_).steps
    return Record(trees.splits, trees.gain, steps, trees.sums.cover, {}), trees.leaf, fault.status


_grow_traced = compiled(_grow)


@stage
def _weighted(g: jax.Array, h: jax.Array, weight: jax.Array, sample: jax.Array | None) -> Gradients:
    g, h = (finite(scaled(part.reshape(len(weight), -1).T, weight, sample)) for part in (g, h))
    return Gradients(g, jnp.maximum(h, 0))


@stage
def _penalties(given: GivenPenalties, sums: GradientSums) -> Penalties:
    """The defaults of a fit's first round, which has no estimate of the noise."""
    return defaults.penalties(given, sums, jnp.zeros((), sums.h.dtype), least=0.0, row_cost=1.0)
