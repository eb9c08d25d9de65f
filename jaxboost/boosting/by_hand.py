"""`init`, `step`, `grow` and `finish`: the pure parts of a fit, for a loop of one's own."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxboost.boosting import collect, loop, resume
from jaxboost.boosting.checks import checked_pair, precision_for, raise_if_failed
from jaxboost.boosting.collect import Stacked
from jaxboost.boosting.one_tree import grow
from jaxboost.boosting.placement import placed
from jaxboost.boosting.prepare import prepare
from jaxboost.boosting.problem import Problem
from jaxboost.boosting.round import with_rule_in_use
from jaxboost.boosting.run.packing import Part
from jaxboost.boosting.state import State
from jaxboost.config import Config, checked_config
from jaxboost.data.arrays import is_tracer
from jaxboost.data.dataset import Dataset
from jaxboost.kernels.layout import Array
from jaxboost.losses.catalog import as_loss
from jaxboost.losses.loss import Loss
from jaxboost.model import assemble
from jaxboost.model.model import Model
from jaxboost.model.status import raise_for
from jaxboost.model.tree import Tree

__all__ = ["finish", "grow", "init", "step"]

Losses = dict[str, jax.Array]

_DEFAULTS = Config()


def init(
    loss: Loss | Callable | str, data: Dataset, config: Config = _DEFAULTS, *, valid: Dataset | None = None
) -> State:
    """The state before the first round: the intercept, and the scores it gives."""
    with placed(_problem(loss, data, config, valid)) as problem:
        state = loop.start(problem)
    raise_if_failed(state, as_loss(loss), data, valid)
    return _for_user(problem, state._replace(first_losses=state.losses))


def step(
    loss: Loss | Callable | str, data: Dataset, config: Config, state: State, *, valid: Dataset | None = None
) -> tuple[State, tuple[Tree, Losses]]:
    """One round, as the body of a `lax.scan`: the next state, the round's tree, and the losses after it."""
    problem = _problem(loss, data, config, valid)
    objective = problem.train.objective
    is_same_shape = state.raw.shape == (objective.outputs, len(objective.y)) and len(state.usage) == problem.plan.trees
    learns_the_same = state.learned.latest.keys() == set(objective.learn)
    if not is_same_shape or not learns_the_same or (state.scores.valid is None) != (valid is None):
        raise ValueError(
            "This state belongs to other data, another loss, or another validation set. Make one with `init`."
        )
    with placed(problem, state) as problem:
        state, record = resume.step_afresh(with_rule_in_use(problem, state), state)
    raise_if_failed(state, as_loss(loss), data, valid)
    state = _for_user(problem, state)
    return state, (collect.trees_of(problem, data, record), state.losses)


def finish(
    loss: Loss | Callable | str,
    data: Dataset,
    config: Config,
    state: State,
    trees: Tree | Sequence[Tree],
    losses: Losses | Sequence[Losses] | None = None,
) -> Model:
    """The `Model` of a loop of one's own: the state's intercept plus these trees.

    Args:
        loss: As it was given to `init`.
        data: Likewise.
        config: Likewise.
        state: From the last `step`; or from `init`, if the trees come from `grow`.
        trees: One for each round, in a list or stacked as by `lax.scan`. Their values may have been changed.
        losses: Those of `step`, likewise, for `Model.history`.
    """
    problem = _problem(loss, data, dataclasses.replace(config, early_stopping_rounds=None), None)
    if not isinstance(trees, Tree):
        if not trees or not all(isinstance(tree, Tree) for tree in trees):
            raise TypeError("trees must be a stack or a list of trees. `step` returns (state, (tree, losses)).")
        trees = assemble.concatenate(*map(_as_stack, trees))
    rounds = collect.on_host(state.progress.round)
    is_short = not is_tracer(rounds) and trees.shape and rounds > len(trees)
    is_long = not is_tracer(rounds) and trees.shape and 0 < rounds < len(trees) and state.progress.is_running
    if len(trees.shape) != 1 + (problem.plan.trees > 1) or is_short or is_long:
        raise ValueError(
            f"finish needs the trees of all rounds, and the state after the last. This state has done {rounds} rounds, "
            f"and the trees are a stack of shape {trees.shape}."
        )
    history = {}
    if losses is not None:
        later = [losses] if isinstance(losses, dict) else map(_as_stack, losses)
        history = collect.joined(jax.tree.map(collect.on_host, [_as_stack(state.first_losses), *later]))
    kept = collect.on_host(state.progress.best_round) + (rounds == 0) * np.int32(len(trees))
    trees = jax.tree.map(collect.on_host, trees)
    model = collect.model_of(as_loss(loss), problem, state, trees, history, kept, None)
    if not is_tracer(model.status):
        raise_for(int(model.status))
    return model


def _as_stack(one_round: Stacked) -> Stacked:
    return jax.tree.map(lambda array: collect.on_host(array)[None], one_round)


def _for_user(problem: Problem, state: State) -> State:
    """Made of true arrays, and knowing which offsets its scores include."""
    state = jax.tree.map(_true_array, state)
    offsets = problem.train.offset, None if problem.valid is None else problem.valid.offset
    return state._replace(scores=state.scores._replace(offsets=offsets))


def _true_array(leaf: Array | Part) -> Array:
    if isinstance(leaf, Part):
        return np.asarray(leaf)
    if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array):
        return leaf
    # The results of a program that was read from disk have an unpickled layout, which `lax.scan` takes for another.
    shards = [shard.data for shard in leaf.addressable_shards]
    return jax.make_array_from_single_device_arrays(leaf.shape, leaf.sharding, shards)


def _problem(loss: Loss | Callable | str, data: Dataset, config: Config, valid: Dataset | None) -> Problem:
    data, valid = checked_pair(data, valid)
    if checked_config(config).target_statistics:
        raise ValueError("target_statistics work only in `fit` and `cv`. Leave them out of a loop of your own.")
    with precision_for(data, may_switch=False):
        return prepare(as_loss(loss), data, config, valid)
