"""Going on from a fitted model, or from a state that was made with other targets, weights or offsets."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.boosting import faults, validation
from jaxboost.boosting.backtracking import measure_change
from jaxboost.boosting.collect import memory_of, name_in_memory
from jaxboost.boosting.defaults import Noise
from jaxboost.boosting.faults import fault_if
from jaxboost.boosting.loop import Record, advance, choose_by_trials
from jaxboost.boosting.placement import part_of_fit
from jaxboost.boosting.problem import Problem
from jaxboost.boosting.round import with_rule_in_use
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.stage import stage
from jaxboost.boosting.settings import ENDLESS_PATIENCE
from jaxboost.boosting.state import Chosen, Fault, Learned, Progress, Scores, State, Watched
from jaxboost.boosting.survey import weigh
from jaxboost.boosting.varying import point_at
from jaxboost.choice import AUTO_RULES, FIRST_TRIED, RULES, Reason
from jaxboost.config import MAX_DEPTH
from jaxboost.data.dataset import Dataset
from jaxboost.kernels.layout import Array, Binned
from jaxboost.losses.loss import Loss
from jaxboost.model.assemble import route_tree
from jaxboost.model.model import Model
from jaxboost.model.recode import with_columns
from jaxboost.model.status import Status
from jaxboost.model.tree import Tree
from jaxboost.trees.limits import Limits


def kept_trees(model: Model, loss: Loss, data: Dataset) -> Tree:
    """The rounds that `model` predicts with, once it is known to suit this loss and these columns."""
    if not isinstance(model, Model):
        raise TypeError(
            f"Expected a Model to start from, not a {type(model).__name__}. An estimator's is its `model_`."
        )
    model.check()
    trees = with_columns(model.trees, data.columns)
    if np.shape(model.intercept) != (() if loss.n_outputs is None else (loss.n_outputs,)):
        raise ValueError(
            f"The model's scores have shape {np.shape(model.intercept)}, but the loss has n_outputs={loss.n_outputs}."
        )
    return trees if isinstance(model.n_rounds, jax.core.Tracer) else trees[: model.n_rounds]


class _Replay(NamedTuple):
    """The scores after some of a model's rounds, and the terms of the training loss there."""

    raw: jax.Array
    terms: jax.Array
    watched: Watched | None
    best_round: jax.Array
    fault: Fault


def resume(
    problem: Problem, state: State, edges: jax.Array, model: Model, trees: Tree
) -> tuple[State, Mapping[str, Array]]:
    """The state after the model's trees, and the losses of these data after each of them."""
    memory = _recalled(model.resume, memory_of(state))
    rule_states = [
        jax.tree.map_with_path(lambda path, _: memory[name_in_memory(path)], old) for old in state.rule.states
    ]
    state = state._replace(
        noise=Noise(memory["noise"], memory["overfit"]),
        usage=memory["usage"],
        rule=state.rule._replace(states=tuple(rule_states)),
    )
    if not len(trees):
        no_losses = {name: np.zeros(0, loss.dtype) for name, loss in state.losses.items()}
        return _with_choice_of(problem, state, model), no_losses
    numbers = np.arange(1, len(trees) + 1, dtype=np.int32)
    learned = _recalled(model.params, state.learned.latest)
    state = state._replace(learned=Learned(learned, learned))
    mean_fall = model.resume.get("mean_fall") if problem.train.objective.varies else None
    ending = model.rule, model.status, mean_fall
    state, losses = _add_trees(problem, state, edges, _bare(trees, state), numbers, *ending)
    return _with_choice_of(problem, state, model), losses


def _recalled(kept: Mapping[str, Array], unset: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """The `unset` arrays, each replaced by the one of its name and shape that a model has kept."""

    def recall(name: str, default: jax.Array) -> jax.Array:
        is_kept = name in kept and kept[name].shape == default.shape
        return kept[name].astype(default.dtype) if is_kept else default  # type: ignore[return-value]

    return {name: recall(name, default) for name, default in unset.items()}


def _with_choice_of(problem: Problem, state: State, model: Model) -> State:
    """A choice that trials made for the model stands. Otherwise they are run now, if the loss calls for them."""
    if problem.plan.start is not None:
        return state
    if "reason" not in model.resume:
        return choose_by_trials(problem, state, may_restart=False)
    old = {name: model.resume[name] for name in ("reason", "start", "rules", "step")}
    state, open_reason = _inherit(problem, state, old, model.rule)
    tried = choose_by_trials(
        problem, state._replace(choice=state.choice._replace(reason=open_reason)), may_restart=False
    )
    return tried._replace(choice=tried.choice._replace(reason=state.choice.reason))


@part_of_fit
def _inherit(problem: Problem, state: State, old: dict[str, jax.Array], last_rule: Array) -> tuple[State, jax.Array]:
    choice, position, open_reason = _inherited(state.choice, state.rule.position, old, last_rule)
    return state._replace(choice=choice, rule=state.rule._replace(position=position)), open_reason


@stage
def _inherited(
    new: Chosen, position: jax.Array, old: dict[str, jax.Array], last_rule: Array
) -> tuple[Chosen, jax.Array, jax.Array]:
    """The choice, the position of the rule in use, and the reason that is left for trials."""
    was_tried = old["reason"] >= FIRST_TRIED
    last_position = (np.array([RULES.index(name) for name in AUTO_RULES]) == last_rule).argmax().astype(np.int32)
    kept = Chosen(old["reason"], old["start"], old["rules"].argmax(), old["step"], new.steepest)
    choice = jax.tree.map(lambda kept, new: jnp.where(was_tried, kept, new).astype(new.dtype), kept, new)
    return choice, jnp.where(was_tried, last_position, position), jnp.where(was_tried, Reason.SMOOTH, new.reason)


def _bare(trees: Tree, state: State) -> Tree:
    """Without what would only cause compiling, in the fit's precision."""
    bare = dataclasses.replace(trees, columns=(), values=trees.values.astype(state.intercept.dtype))
    return jax.tree.map(lambda array: array if flow.is_tracing() else np.asarray(array), bare)


@part_of_fit
def _add_trees(
    problem: Problem,
    state: State,
    edges: jax.Array,
    trees: Tree,
    numbers: jax.Array,
    last_rule: Array,
    status: Array,
    mean_fall: Array | None,
) -> tuple[State, dict[str, jax.Array]]:
    """A model keeps only its last learned parameters, so the losses of all its rounds are taken under those."""
    problem = problem.with_params(state.learned.latest)
    plan = problem.plan
    varies = problem.train.objective.varies
    capacity = _limits_of(trees).capacity

    def add(old: _Replay, entry: tuple[Tree, jax.Array]) -> tuple[_Replay, dict[str, jax.Array]]:
        tree, number = entry
        then = problem.at_round(_before(number)) if varies else problem
        objective = then.train.objective
        steps, forgets = _steps_of(
            tree.values,
            number,
            problem.settings.patience,
            rounds=len(trees),
            by_output=bool(tree.shape),
            capacity=capacity,
        )
        leaf, fault = _leaves_in(tree, problem.train.binned, edges, old.fault)
        raw, terms = validation.values_after(objective, old.raw, steps, leaf)
        losses = {
            "train": validation.reported_loss(
                terms, objective.weight, kernels=plan.kernels, reports_sum=plan.reports_sum
            )
        }
        if then.valid is None or old.watched is None:
            return _Replay(raw, terms, None, number, fault), losses  # type: ignore[arg-type]
        leaf, _ = _leaves_in(tree, then.valid.binned, edges, fault)
        after = validation.validate(then.valid, plan, old.watched, steps, leaf, fault, np.True_ if varies else forgets)
        best_round = flow.cond(after.is_best, lambda: number, lambda: old.best_round)
        return _Replay(raw, terms, after.watched, best_round, after.fault), losses | {"valid": after.loss}  # type: ignore[arg-type]

    first = _Replay(state.raw, state.scores.train.terms, state.scores.valid, state.progress.best_round, state.fault)
    last, losses = flow.scan(add, first, (trees, numbers))
    before, after = lax.stop_gradient((first.terms, last.terms)) if flow.is_tracing() else (first.terms, last.terms)
    change = measure_change(before, after, None, None, kernels=plan.kernels, capacity=plan.limits.capacity)
    rules = np.array([RULES.index(rule.name) for rule in plan.rule.rules], np.int32)
    progress, position, fault = _after_trees(
        _Ending(np.int32(len(trees)), last.best_round, change.of_all_rows, change.loss, last.fault),
        status,
        problem.settings.patience,
        (rules, last_rule, state.rule.position),
    )
    if mean_fall is not None:  # of a loss that varies, its first and last values do not tell it
        progress = progress._replace(fall=_times(mean_fall, state.survey.total_weight))
    state = state._replace(
        scores=Scores(point_at(problem, last.raw), last.watched),
        losses={name: history[-1] for name, history in losses.items()},
        progress=progress,
        rule=state.rule._replace(position=position),
        fault=fault,
    )
    return state, losses


@stage
def _before(number: jax.Array) -> jax.Array:
    return number - 1


@stage
def _times(mean: Array, total_weight: jax.Array) -> jax.Array:
    return jnp.asarray(mean, total_weight.dtype) * total_weight


class _Ending(NamedTuple):
    rounds: flow.Scalar
    best_round: jax.Array
    change: jax.Array
    loss: jax.Array
    fault: Fault


@stage
def _after_trees(
    ending: _Ending, status: Array, patience: jax.Array, rules: tuple[Array, Array, jax.Array]
) -> tuple[Progress, jax.Array, Fault]:
    """The progress, the position of the rule to go on with, and the first fault. `status` is the model's own."""
    fault = faults.first_of(
        [Fault(status, -1, False), ending.fault, fault_if(~jnp.isfinite(ending.loss), Status.NAN_VALUE)]  # type: ignore[arg-type]
    )
    best_round = jnp.where(patience < ENDLESS_PATIENCE, ending.best_round, ending.rounds)
    fall = jnp.nan_to_num(-ending.change.sum())
    progress = Progress(
        round=jnp.asarray(ending.rounds),
        best_round=best_round,
        excess=jnp.zeros_like(fall),
        fall=fall,
        has_learned=jnp.array(True),
        is_misled=jnp.array(False),
        is_running=fault.status == Status.OK,
    )
    in_order, last_rule, first_position = rules
    return progress, jnp.maximum((in_order == last_rule).argmax(), first_position).astype(np.int32), fault


def _limits_of(trees: Tree) -> Limits:
    leaves = trees.cover.shape[-1]
    return Limits(MAX_DEPTH, leaves, leaves)


@stage
def _steps_of(
    values: jax.Array, number: jax.Array, patience: jax.Array, *, rounds: int, by_output: bool, capacity: int
) -> tuple[jax.Array, jax.Array]:
    """One round's steps; and whether it is so long ago that early stopping would not look back beyond it."""
    steps = values if by_output else values.reshape(len(values), -1).T
    return jnp.pad(steps, ((0, 0), (0, capacity - steps.shape[1]))), rounds - number >= patience - 1


@stage
def _leaves_in(trees: Tree, binned: Binned, edges: jax.Array, fault: Fault) -> tuple[jax.Array, Fault]:
    """The (trees, rows) leaves in one round's trees. It is a fault if the bins cannot tell them."""
    stack = trees if trees.shape else jax.tree.map(lambda array: array[None], trees)
    leaf, fits = lax.map(lambda tree: route_tree(tree, binned, edges), stack)
    return leaf, faults.first_of([fault, fault_if(~fits.all(), Status.OTHER_BINS)])


def refitted(problem: Problem, state: State, edges: jax.Array, trees: Tree, rounds: jax.Array) -> tuple[State, Record]:
    """The last state and the records of rounds that keep these trees' splits. Only the first `rounds` are real."""
    return _refit(problem, state, edges, _bare(trees, state), rounds, np.arange(len(trees), dtype=np.int32))


def with_limits_of(problem: Problem, trees: Tree) -> Problem:
    plan = dataclasses.replace(problem.plan, limits=_limits_of(trees), trees=trees.shape[1] if trees.shape[1:] else 1)
    return dataclasses.replace(problem, plan=plan)


@part_of_fit
def _refit(
    problem: Problem, state: State, edges: jax.Array, trees: Tree, rounds: jax.Array, numbers: jax.Array
) -> tuple[State, Record]:
    def one_round(state: State, entry: tuple[Tree, jax.Array]) -> tuple[State, Record]:
        tree, number = entry
        leaf, fault = _leaves_in(tree, problem.train.binned, edges, state.fault)
        fault = flow.cond(number < rounds, lambda: fault, lambda: state.fault)
        return advance(with_rule_in_use(problem, state), state._replace(fault=fault), leaf)

    return flow.scan(one_round, state, (trees, numbers))


@part_of_fit
def step_afresh(problem: Problem, state: State) -> tuple[State, Record]:
    """A round that takes nothing but the trees' sums from earlier ones: the loss and all columns may have changed."""
    old_offset, old_valid_offset = state.scores.offsets or (None, None)
    train = problem.train
    watched = state.scores.valid
    if watched is not None and problem.valid is not None:
        watched = watched._replace(raw=_with_new_offset(watched.raw, old_valid_offset, problem.valid.offset))
    point = point_at(problem, _with_new_offset(state.raw, old_offset, train.offset))
    total_weight = _first(weigh(train.objective.weight, train.clipping, kernels=problem.plan.kernels))
    state = state._replace(scores=Scores(point, watched), survey=state.survey._replace(total_weight=total_weight))
    return advance(problem, state)


@stage
def _first(values: jax.Array) -> jax.Array:
    return values[0]


@stage
def _with_new_offset(raw: jax.Array, old: jax.Array | None, new: jax.Array | None) -> jax.Array:
    """An offset that has not changed leaves every bit as it was."""
    change = (0 if new is None else new) - (0 if old is None else old)
    return raw + jnp.where(jnp.isfinite(change), change, 0)
