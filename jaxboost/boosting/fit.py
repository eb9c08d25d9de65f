"""A fit with the settings as they are given: its start, its rounds, and the model so far."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.boosting import collect, loop, resume
from jaxboost.boosting.checks import raise_if_failed
from jaxboost.boosting.collect import first_losses, joined, on_host
from jaxboost.boosting.growing_stack import GrowingStack
from jaxboost.boosting.loop import Record
from jaxboost.boosting.placement import part_of_fit, placed
from jaxboost.boosting.prepare import prepare
from jaxboost.boosting.problem import Problem
from jaxboost.boosting.run.flow import is_tracing, read
from jaxboost.boosting.run.replay import Flat, stacks
from jaxboost.boosting.state import Learned, State
from jaxboost.boosting.target_statistics import TargetStatistics, features_with_statistics
from jaxboost.config import Config
from jaxboost.data.arrays import Array
from jaxboost.data.dataset import Dataset
from jaxboost.data.row_order import in_row_order
from jaxboost.data.shards import hosts_of
from jaxboost.losses.loss import Loss
from jaxboost.model import assemble
from jaxboost.model.model import Model, require_same_link
from jaxboost.model.tree import Tree
from jaxboost.trees.constraints import Constraints

History = dict[str, Array]
Measured = tuple[History, dict[str, jax.Array]]  # metrics, and learned parameters

_BATCH = 64  # rounds whose records are copied from the device together

_advance = part_of_fit(loop.advance)


@dataclasses.dataclass(frozen=True)
class Fit:
    """A fit before its own first round.

    Attributes:
        data: The training rows, with the features of `statistics` if there are any.
        first: The state at the intercept, or after the trees of `init_model`.
        history: The losses up to that state.
    """

    loss: Loss
    data: Dataset
    valid: Dataset | None
    problem: Problem
    statistics: TargetStatistics | None
    init_model: Model | None
    old_trees: Tree | None
    first: State
    history: History

    def trees(self, records: Record) -> Tree:
        trees = collect.trees_of(self.problem, self.data, records)
        return trees if self.statistics is None else self.statistics.as_sets(trees)

    def after_old(self, trees: Tree) -> Tree:
        return trees if self.old_trees is None else assemble.concatenate(self.old_trees, trees)

    def model(self, state: State, trees: Tree, history: History, kept: Array) -> Model:
        model = collect.model_of(self.loss, self.problem, state, trees, history, kept, self.init_model)
        return model if self.statistics is None else _without_usage(model)

    def params(self, state: State) -> Mapping[str, Array]:
        """The loss's parameters in this state."""
        return {**(self.loss.params or {}), **jax.tree.map(on_host, state.learned.latest)}

    def raise_if_failed(self, state: State) -> None:
        raise_if_failed(state, self.loss, self.data, self.valid)

    def scan(
        self, rounds: int, measure: Callable[[State], Measured] | None
    ) -> tuple[State, Tree, History, Measured | None]:
        """All rounds of a traced fit: the last state, the trees, the losses, and what was measured in each."""
        measured = None
        if measure is None:
            state, records = loop.all_rounds(self.problem, self.first, rounds)
        else:
            state, (records, measured) = _measured_rounds(self.problem, self.first, rounds, measure)
        return state, self.after_old(self.trees(records)), joined([self.history, records.losses]), measured


def _measured_rounds(
    problem: Problem, first: State, rounds: int, measure: Callable[[State], Measured]
) -> tuple[State, tuple[Record, Measured]]:
    def one_round(state: State, _: jax.Array) -> tuple[State, tuple[Record, Measured]]:
        state, record = _advance(problem, state)
        return state, (record, measure(state))

    return lax.scan(one_round, first, jnp.arange(rounds))


def with_learned(state: State, params: dict[str, Array]) -> State:
    """For the model of a round that the fit itself did not choose."""
    return state._replace(learned=Learned(params, params))


@contextlib.contextmanager
def started(
    loss: Loss, data: Dataset, config: Config, valid: Dataset | None, init_model: Model | None = None
) -> Iterator[Fit]:
    """The block in which a fit's rounds may run. `data` and `valid` have been checked, and the precision is set."""
    old_trees = None
    with hosts_of(data.mesh).together():
        if init_model is not None:
            old_trees = resume.kept_trees(init_model, loss, data)
            require_same_link(init_model, loss.inverse_link)
            config = dataclasses.replace(config, intercept=init_model.intercept)
    problem = prepare(loss, data, config, valid)
    if old_trees is not None and (len(old_trees.shape) > 1) != (problem.plan.trees > 1):
        raise ValueError("init_model was fitted with another multi_strategy than this Config has.")
    statistics = None
    if config.target_statistics and features_with_statistics(data.columns):
        statistics = _statistics(problem, data, config)
        data = statistics.for_training(data)
        problem = _with_features(problem, statistics, data, valid)
        init_model = init_model and _without_usage(init_model)
    with placed(problem, init_model) as problem:
        state = loop.start(problem, runs_trials=init_model is None)
        history = first_losses(state)
        if init_model is not None and old_trees is not None:
            state, losses = resume.resume(problem, state, data.edges, init_model, old_trees)
            history = joined([history, jax.tree.map(on_host, losses)])
        raise_if_failed(state, loss, data, valid)
        yield Fit(loss, data, valid, problem, statistics, init_model, old_trees, state, history)


def _statistics(problem: Problem, data: Dataset, config: Config) -> TargetStatistics:
    with placed(problem) as problem:
        if is_tracing():
            raise TypeError("target_statistics cannot be used under a JAX transform, since they set the bins.")
        point = loop.start(problem, runs_trials=False).scores.train
    g = in_row_order(data, point.g)
    h = in_row_order(data, point.h)
    return TargetStatistics.of(data, g, h, int(config.random_state))


def _with_features(problem: Problem, statistics: TargetStatistics, data: Dataset, valid: Dataset | None) -> Problem:
    """A statistic is under the constraints of its source."""
    watched = problem.valid
    if watched is not None and valid is not None:
        watched = watched._replace(binned=statistics.for_prediction(valid).binned)
    constraints: Constraints = jax.tree.map(lambda array: array[..., statistics.sources], problem.constraints)
    train = problem.train._replace(binned=data.binned)
    return dataclasses.replace(problem, train=train, valid=watched, constraints=constraints)


def _without_usage(model: Model) -> Model:
    """The usage of features does not carry over between a fit with statistics and any other."""
    return dataclasses.replace(model, resume={name: x for name, x in model.resume.items() if name != "usage"})


class Rounds:
    """The rounds of a plain fit, which the caller takes one at a time."""

    def __init__(self, fit: Fit, most: int, *, keeps_trees: bool = True) -> None:
        self.fit = fit
        self._rounds = loop.each_round(fit.problem, fit.first, most)
        self._state = Flat.of(fit.first)
        self._keeps_trees = keeps_trees
        self._learned = [fit.first.learned.latest]  # in each round, if the loss learns parameters
        self._pending: list[Flat[Record]] = []
        if keeps_trees:
            no_trees = fit.trees(collect.no_rounds(fit.problem, fit.first))
            self._trees = GrowingStack.of(fit.after_old(no_trees))
            self._history = GrowingStack.of(fit.history)

    @property
    def state(self) -> State:
        return self._state.tree()

    def advance(self) -> bool:
        """Run a round, unless there have been enough, or the fit has failed or stopped early."""
        result = next(self._rounds, None)
        if result is None:
            return False
        if self._keeps_trees:
            self._pending.append(result[1])  # before the state, so that Ctrl-C never finds a state without its trees
        if self.fit.loss.learn:
            self._learned.append(jax.tree.map(np.array, result[0].tree().learned.latest))
        self._state = result[0]
        if len(self._pending) == _BATCH:
            self._collect()
        return True

    def model(self, kept: int | None = None) -> Model:
        """The model of the first `kept` rounds, by default of all so far."""
        state = self.state
        self.fit.raise_if_failed(state)
        self._collect()
        done = read(state.progress.round)
        history = jax.tree.map(lambda losses: losses[: done + 1], self._history.view())
        kept = done if kept is None else kept
        if self.fit.loss.learn and (own_rounds := kept - read(self.fit.first.progress.round)) >= 0:
            state = with_learned(state, self._learned[own_rounds])
        return self.fit.model(state, self._trees.view(), history, np.asarray(kept, np.int32))

    def _collect(self) -> None:
        trees = self._trees
        history = self._history
        for records in stacks(self._pending):
            new = self.fit.trees(records)
            if self.fit.old_trees is not None:
                new = assemble.concatenate(trees.view()[:0], new)  # as deep and as wide as the old ones
            trees = trees.extended(new)
            history = history.extended(records.losses)
        self._trees, self._history, self._pending = trees, history, []  # in one statement, which Ctrl-C cannot part
