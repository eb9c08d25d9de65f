"""From the records of rounds and the last state to a `Model`."""

import dataclasses
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from jaxboost.boosting.loop import Record
from jaxboost.boosting.problem import Problem
from jaxboost.boosting.review import final_status
from jaxboost.boosting.run.transforms import compiled
from jaxboost.boosting.state import State
from jaxboost.choice import AUTO_RULES, RULES
from jaxboost.data.dataset import Dataset
from jaxboost.kernels.layout import Array
from jaxboost.kernels.ops import Splits
from jaxboost.losses.links import named_arguments
from jaxboost.losses.loss import Loss
from jaxboost.model import assemble
from jaxboost.model.model import Model, split_intercept
from jaxboost.model.tree import Tree
from jaxboost.trees import levels

Stacked = TypeVar("Stacked")


def no_rounds(problem: Problem, state: State) -> Record:
    limits = problem.plan.limits
    dtype = state.intercept.dtype

    def empty(kind: type | np.dtype, *shape: int) -> jax.Array:
        return cast(jax.Array, np.zeros((0, *shape), kind))

    def by_split(kind: type | np.dtype, *more: int) -> jax.Array:
        return empty(kind, problem.plan.trees, limits.depth, limits.width, *more)

    splits = Splits(
        count=by_split(np.int32)[..., 0],
        leaves=by_split(np.int32, 2),
        feature=by_split(np.int32),
        last_left=by_split(np.int32),
        missing_left=by_split(bool),
        categories=by_split(np.uint32, problem.train.binned.layout.category_words),
    )
    steps = empty(dtype, len(state.intercept), limits.capacity)
    cover = empty(dtype, problem.plan.trees, limits.capacity)
    return Record(splits, by_split(dtype), steps, cover, dict.fromkeys(state.losses, empty(dtype)))


def on_host(array: Array) -> Array:
    return array if isinstance(array, jax.core.Tracer) else np.asarray(array)


def first_losses(state: State) -> dict[str, Array]:
    return {name: on_host(loss)[None] for name, loss in state.losses.items()}


def joined(parts: list[Stacked]) -> Stacked:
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
        memory |= {name_in_memory(path): array for path, array in jax.tree.leaves_with_path(rule_state)}
    return memory


def name_in_memory(path: KeyPath) -> str:
    """Of an array in a rule's state."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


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
    state = jax.tree.map(on_host, state._replace(scores=None))  # type: ignore[arg-type]
    kept = on_host(kept)
    status = final_status(state.progress, state.losses["train"], state.fault.status)
    if isinstance(kept, jax.core.Tracer):
        is_kept = jnp.expand_dims(jnp.arange(len(trees)) < kept, range(1, trees.values.ndim))
        trees = dataclasses.replace(trees, values=jnp.where(is_kept, trees.values, 0))
        history = jax.tree.map(lambda losses: losses * jnp.where(status == 0, 1, np.nan), history)
    else:
        trees = trees[: int(kept)]
    position = state.rule.position
    xp = position.__array_namespace__()
    names = [rule.name for rule in problem.plan.rule.rules]
    rule = xp.asarray(xp.asarray([RULES.index(name) for name in names], np.int32)[position])
    resume = memory_of(state) | _choice_of(state, names)
    if problem.train.objective.varies:
        resume["mean_fall"] = on_host(state.progress.fall / state.survey.total_weight)
    return Model(
        trees=trees,
        intercept_terms=split_intercept(state.intercept[0] if loss.n_outputs is None else state.intercept),
        history=history,
        status=status,
        kept_rounds=kept,
        rule=rule,
        resume=resume,
        inverse_link=loss.inverse_link,
        classes=None if earlier is None else earlier.classes,
        params=_params_of(loss, state, kept),
    )


def _params_of(loss: Loss, state: State, kept: Array) -> dict[str, Array]:
    """Those that the link names, and the learned ones: the latest if every round is kept, or else the best round's."""
    linked = named_arguments(loss.inverse_link)
    params = {name: on_host(value) for name, value in (loss.params or {}).items() if name in linked}
    is_latest = kept >= state.progress.round
    for name, latest in state.learned.latest.items():
        best = state.learned.best[name]
        xp = jnp if any(isinstance(part, jax.core.Tracer) for part in (is_latest, latest, best)) else np
        params[name] = xp.where(is_latest, latest, best)
    return params


def _choice_of(state: State, names: list[str]) -> dict[str, Array]:
    """As floats, for `choice.recorded_choice`. "rules" marks those of `AUTO_RULES` that were in use."""
    choice = state.choice
    xp = jnp if any(isinstance(part, jax.core.Tracer) for part in (*choice, state.rule.position)) else np
    positions = xp.asarray([names.index(name) if name in names else -1 for name in AUTO_RULES])
    is_used = (choice.first_rule <= positions) & (positions <= state.rule.position)
    parts = {"reason": choice.reason, "start": choice.start, "rules": is_used}
    return {name: xp.asarray(part, np.float32) for name, part in parts.items()} | {"step": choice.step}
