"""What may change between rounds: the learning rate, the number and keys that a loss names, and learned parameters.

All of it is settled before a round, which then sees one fixed loss, so backtracking compares like with like. The
intercept and the trials see the loss of round 0.
"""

import dataclasses
import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.boosting import learning
from jaxboost.boosting.faults import fault_if, first_of
from jaxboost.boosting.leaves import Point, evaluate
from jaxboost.boosting.probes import Probe
from jaxboost.boosting.problem import Problem
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.stage import loss_stage, stage
from jaxboost.boosting.run.transforms import searching, with_derivatives
from jaxboost.boosting.state import Fault, Learned, Progress, State
from jaxboost.losses.formula import Function
from jaxboost.losses.objective import Objective
from jaxboost.model.status import Status

Kept = TypeVar("Kept")


def for_round(problem: Problem, state: State) -> tuple[Problem, State]:
    """The problem with the next round's rate and loss, and the state under that loss."""
    if problem.schedule is None and not problem.train.objective.varies:
        return problem, state
    number, learning_steps = _next_round(state.progress)
    problem, fault = with_rate_of(problem, number, state.fault)
    state = state._replace(fault=fault)
    if not problem.train.objective.varies:
        return problem, state

    problem = problem.at_round(number).with_params(state.learned.latest)
    if problem.train.objective.learn:
        best = _at_best_round(state.progress, *state.learned)
        latest = _learned(problem, state.raw, learning_steps)
        problem = problem.with_params(latest)
        state = state._replace(learned=Learned(latest, best))
    watched = state.scores.valid
    if problem.valid is not None and watched is not None and watched.best_raw is not None:
        best_raw = _at_best_round(state.progress, watched.raw, watched.best_raw)
        best_terms = terms_at(*_fixed((problem.valid.objective.with_params(state.learned.best), best_raw)))
        watched = watched._replace(best_terms=best_terms, best_raw=best_raw)
    return problem, state._replace(scores=state.scores._replace(train=point_at(problem, state.raw), valid=watched))


def with_rate_of(problem: Problem, number: flow.Scalar, fault: Fault) -> tuple[Problem, Fault]:
    """With any schedule's rate for this round; and the fault, which is now BAD_SETTING if that is no rate."""
    if problem.schedule is None:
        return problem, fault
    rate, fault = _checked_rate(_scheduled(problem.schedule, number), fault)
    return dataclasses.replace(problem, settings=problem.settings._replace(learning_rate=rate)), fault


def point_at(problem: Problem, raw: jax.Array) -> Point:
    """Only the scores have derivatives, since a differentiated round works out the rest from them."""
    plan = problem.plan
    objective, fixed = _fixed((problem.train.objective, raw))
    probe = Probe.at(plan.kernels, objective, fixed, plan.trees, plan.limits.capacity)
    return evaluate(objective, fixed, probe.no_steps, probe.root.of_row)._replace(raw=raw)


def _fixed(tree: Kept) -> Kept:
    return lax.stop_gradient(tree) if flow.is_tracing() else tree


def _learned(problem: Problem, raw: jax.Array, steps: jax.Array) -> learning.Params:
    objective = problem.train.objective
    kernels = problem.plan.kernels
    params, _ = searching(functools.partial(learning.learn, kernels=kernels), objective, raw, steps)
    derivatives = functools.partial(learning.differentiable, kernels=kernels)
    return with_derivatives(derivatives, params, objective.with_params(params), raw)


@stage
def _next_round(progress: Progress) -> tuple[jax.Array, jax.Array]:
    """Its number, and its steps in the parameters. A traced fit that has stopped repeats its last, without any."""
    steps = progress.is_running.astype(np.int32)
    return jnp.maximum(progress.round + steps - 1, 0), steps


@stage
def _at_best_round(progress: Progress, latest: Kept, earlier_best: Kept) -> Kept:
    return jax.tree.map(functools.partial(jnp.where, progress.best_round == progress.round), latest, earlier_best)


@loss_stage
def terms_at(objective: Objective, raw: jax.Array) -> jax.Array:
    return objective.values(raw)[None]


@loss_stage
def _scheduled(schedule: Function, number: flow.Scalar) -> jax.Array:
    return schedule(number)


@stage
def _checked_rate(rate: jax.Array, fault: Fault) -> tuple[jax.Array, Fault]:
    """A schedule may be 0, as a warm-up is at first."""
    is_rate = (rate >= 0) & (rate < np.inf)
    return jnp.where(is_rate, rate, 0), first_of([fault, fault_if(~is_rate, Status.BAD_SETTING)])
