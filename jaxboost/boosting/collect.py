"""From the records of rounds and the last state to a `Model`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting.loop import Record
from jaxboost.boosting.problem import Problem
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.transforms import compiled
from jaxboost.boosting.state import State
from jaxboost.data.dataset import Dataset
from jaxboost.kernels.layout import Array
from jaxboost.kernels.ops import Splits
from jaxboost.losses.loss import Loss
from jaxboost.model import assemble
from jaxboost.model.model import RULES, Model, split_intercept
from jaxboost.model.tree import Tree
from jaxboost.trees import levels

_BATCH = 64  # rounds whose records are copied from the device together


class Records:
    """The records of a plain fit's rounds, which move to the host in batches."""

    def __init__(self, problem: Problem, state: State) -> None:
        self._batches = [_no_rounds(problem, state)]
        self._latest: list[Record] = []

    def add(self, record: Record) -> None:
        self._latest.append(record)
        if len(self._latest) == _BATCH:
            self._batches, self._latest = [*self._batches, flow.stack(self._latest)], []

    def first(self, rounds: int) -> Record:
        latest = [flow.stack(self._latest)] if self._latest else []
        return jax.tree.map(lambda array: array[:rounds], joined([*self._batches, *latest]))


def _no_rounds(problem: Problem, state: State) -> Record:
    limits = problem.plan.limits
    dtype = state.intercept.dtype

    def by_split(kind: type | np.dtype, *more: int) -> np.ndarray:
        return np.zeros((0, problem.plan.trees, limits.depth, limits.width, *more), kind)

    splits = Splits(
        count=by_split(np.int32)[..., 0],
        leaves=by_split(np.int32, 2),
        feature=by_split(np.int32),
        last_left=by_split(np.int32),
        missing_left=by_split(bool),
        categories=by_split(np.uint32, problem.train.binned.layout.category_words),
    )
    steps = np.zeros((0, len(state.intercept), limits.capacity), dtype)
    cover = np.zeros((0, problem.plan.trees, limits.capacity), dtype)
    return Record(splits, by_split(dtype), steps, cover, dict.fromkeys(state.losses, np.zeros(0, dtype)))


def on_host(array: Array) -> Array:
    return array if isinstance(array, jax.core.Tracer) else np.asarray(array)


def joined(parts: list) -> object:
    """Pytrees whose arrays are concatenated along their first axes."""

    def join(*arrays: Array) -> Array:
        is_on_host = all(isinstance(array, np.ndarray) for array in arrays)
        return np.concatenate(arrays) if is_on_host else jnp.concatenate(arrays)

    return jax.tree.map(join, *parts)


def trees_of(problem: Problem, data: Dataset, record: Record) -> Tree:
    """Of one round, or of a stack of them."""
    record = jax.tree.map(on_host, record._replace(losses={}))
    leaves = problem.plan.limits.leaves
    *rounds, trees, capacity = record.cover.shape
    values = record.steps.reshape(*rounds, trees, record.steps.shape[-2] // trees, capacity)[..., :leaves]
    is_traced = any(isinstance(array, jax.core.Tracer) for array in jax.tree.leaves(record))
    grown = (_link if is_traced else levels.link)(record.splits, record.gain, values, record.cover[..., :leaves])
    if trees == 1:
        grown = jax.tree.map(lambda array: array.squeeze(len(rounds)), grown)
    vector_leaves = problem.train.objective.n_outputs is not None and trees == 1
    return assemble.to_tree(grown, data.edges, data.columns, vector_leaves=vector_leaves)


_link = compiled(levels.link)


def memory_of(state: State) -> dict[str, jax.Array]:
    """`Model.resume`: all that a round leaves for the next, by name."""
    memory = {"noise": state.noise.share, "overfit": state.noise.overfit, "usage": state.usage}
    for rule_state in state.rule.states:
        memory |= rule_state._asdict()
    return memory


def model_of(
    loss: Loss,
    problem: Problem,
    state: State,
    trees: Tree,
    history: dict[str, Array],
    kept: Array,
    earlier: Model | None,
) -> Model:
    """With the first `kept` of these rounds. It takes its classes from the `earlier` model that it came from."""
    intercept, status, kept, position, memory = jax.tree.map(
        on_host, (state.intercept, state.fault.status, kept, state.rule.position, memory_of(state))
    )
    if isinstance(kept, jax.core.Tracer):
        is_kept = jnp.expand_dims(jnp.arange(len(trees)) < kept, range(1, trees.values.ndim))
        trees = dataclasses.replace(trees, values=jnp.where(is_kept, trees.values, 0))
        history = jax.tree.map(lambda losses: losses * jnp.where(status == 0, 1, np.nan), history)
    else:
        trees = trees[: int(kept)]
    xp = position.__array_namespace__()
    rule = xp.asarray(xp.asarray([RULES.index(rule.name) for rule in problem.plan.rule.rules], np.int32)[position])
    terms = split_intercept(intercept[0] if loss.n_outputs is None else intercept)
    return Model(trees, terms, history, status, kept, rule, memory, loss.inverse_link, earlier and earlier.classes)
