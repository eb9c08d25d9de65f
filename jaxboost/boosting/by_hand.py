"""`init` and `step`: the pure parts of a fit, for a loop of one's own."""

from collections.abc import Callable

import jax
import numpy as np

from jaxboost.boosting import collect, loop, resume
from jaxboost.boosting.checks import checked_pair, precision_for, raise_if_failed
from jaxboost.boosting.placement import placed
from jaxboost.boosting.prepare import prepare
from jaxboost.boosting.problem import Problem
from jaxboost.boosting.round import with_rule_in_use
from jaxboost.boosting.run.packing import Part
from jaxboost.boosting.state import State
from jaxboost.config import Config
from jaxboost.data.dataset import Dataset
from jaxboost.kernels.layout import Array
from jaxboost.losses.catalog import as_loss
from jaxboost.losses.loss import Loss
from jaxboost.model.tree import Tree

_DEFAULTS = Config()


def init(
    loss: Loss | Callable | str, data: Dataset, config: Config = _DEFAULTS, *, valid: Dataset | None = None
) -> State:
    """The state before the first round: the intercept, and the scores it gives."""
    with placed(_problem(loss, data, config, valid)) as problem:
        state = loop.start(problem)
    raise_if_failed(state, as_loss(loss), data, valid)
    return _for_user(problem, state)


def step(
    loss: Loss | Callable | str, data: Dataset, config: Config, state: State, *, valid: Dataset | None = None
) -> tuple[State, tuple[Tree, dict[str, jax.Array]]]:
    """One round, as the body of a `lax.scan`: the next state, the round's tree, and the losses after it."""
    problem = _problem(loss, data, config, valid)
    objective = problem.train.objective
    is_same_shape = state.raw.shape == (objective.outputs, len(objective.y)) and len(state.usage) == problem.plan.trees
    if not is_same_shape or (state.scores.valid is None) != (valid is None):
        raise ValueError(
            "This state belongs to other data, another loss, or another validation set. Make one with `init`."
        )
    with placed(problem, state) as problem:
        state, record = resume.step_afresh(with_rule_in_use(problem, state), state)
    raise_if_failed(state, as_loss(loss), data, valid)
    state = _for_user(problem, state)
    return state, (collect.trees_of(problem, data, record), state.losses)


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
    with precision_for(data, may_switch=False):
        return prepare(as_loss(loss), data, config, valid)
