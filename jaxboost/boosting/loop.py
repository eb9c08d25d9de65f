"""Running a fit: its start, and then its rounds, from Python or under a transform in one scan."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import lax

from jaxboost.boosting import derivatives, trials, varying
from jaxboost.boosting.derivatives import Smooth
from jaxboost.boosting.placement import is_small, part_of_fit, runs_in_stages
from jaxboost.boosting.problem import Problem
from jaxboost.boosting.review import as_after_a_round
from jaxboost.boosting.round import boost_round, with_rule_in_use
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.replay import Flat, Replayed
from jaxboost.boosting.run.transforms import searching, with_derivatives
from jaxboost.boosting.start import first_state
from jaxboost.boosting.state import State
from jaxboost.choice import FIRST_TRIED
from jaxboost.kernels.ops import Splits
from jaxboost.model.status import Status

Number = TypeVar("Number", jax.Array, np.ndarray)

_CAREFUL_ROUNDS = 8  # the fewest after a wrong guess, which wastes two rounds


class Record(NamedTuple):
    """What a model keeps of a round, or of many along a first axis.

    Attributes:
        splits, gain: (trees, depth, ...), or None if the round was given its leaves.
        steps: (outputs, capacity)
        cover: (trees, capacity)
    """

    splits: Splits | None
    gain: jax.Array | None
    steps: jax.Array
    cover: jax.Array
    losses: dict[str, jax.Array]


class _Verdict(NamedTuple):
    """What the host reads of a round: whether its steps need backtracking, and how the fit goes on."""

    rejections: list[flow.Scalar]
    is_running: jax.Array
    position: jax.Array


def start(problem: Problem, *, runs_trials: bool = True) -> State:
    state, _ = _first_state(problem, None)
    if runs_trials:
        state = choose_by_trials(problem, state, may_restart=problem.settings.intercept is None)
    return _with_derivatives(problem, state)[0] if flow.is_tracing() else state


def choose_by_trials(problem: Problem, state: State, *, may_restart: bool) -> State:
    """If the method is "auto", and the loss does not make the choice plain."""
    if problem.plan.start is not None:
        return state
    facts = state.choice.reason, state.fault.status
    if not any(isinstance(fact, jax.core.Tracer) for fact in facts) and not _needs_trials(*map(np.asarray, facts)):
        return state
    return (_choose_start if may_restart else _choose_rule)(problem, state)[0]


def _needs_trials(reason: Number, status: Number) -> Number:
    return (reason >= FIRST_TRIED) & (status == Status.OK)


def _choose(problem: Problem, state: State, *, may_restart: bool) -> State:
    def search(problem: Problem, state: State) -> State:
        def run_trials() -> State:
            return trials.choose(problem, state, may_restart=may_restart)

        if not flow.is_tracing():
            return run_trials()
        return flow.cond(_needs_trials(state.choice.reason, state.fault.status), run_trials, lambda: state)

    chosen = searching(search, problem, state)
    return chosen if may_restart else state._replace(rule=chosen.rule, choice=chosen.choice)


@part_of_fit
def _choose_start(problem: Problem, state: State) -> tuple[State, None]:
    return _choose(problem, state, may_restart=True), None


@part_of_fit
def _choose_rule(problem: Problem, state: State) -> tuple[State, None]:
    return _choose(problem, state, may_restart=False), None


@part_of_fit
def _first_state(problem: Problem, _: None) -> tuple[State, None]:
    return searching(first_state, problem), None


@part_of_fit
def _with_derivatives(problem: Problem, state: State) -> tuple[State, None]:
    found = Smooth.of(state), state.intercept, state.survey
    smooth, intercept, survey = with_derivatives(derivatives.of_start, found, problem, state)
    return smooth.put_in(state)._replace(intercept=intercept, survey=survey), None


def advance(problem: Problem, state: State, leaf: jax.Array | None = None) -> tuple[State, Record]:
    """`boost_round` with the round's own rate and loss, and with derivatives."""
    problem, state = varying.for_round(problem, state)
    if not flow.is_tracing():
        new, found = boost_round(problem, state, leaf)
        return new, Record(found.trees.splits, found.trees.gain, found.trial.steps, found.trees.sums.cover, new.losses)
    new, found = searching(boost_round, problem, state, leaf)
    smooth, steps = with_derivatives(derivatives.of_round, (Smooth.of(new), found.trial.steps), problem, state, found)
    new = smooth.put_in(new)._replace(intercept=state.intercept, survey=state.survey, learned=state.learned)
    return new, Record(found.trees.splits, found.trees.gain, steps, found.trees.sums.cover, new.losses)


_advance = part_of_fit(advance)


def each_round(problem: Problem, first: State, rounds: int) -> Iterator[tuple[Flat[State], Flat[Record]]]:
    """A plain fit's rounds, until there are so many or the fit stops early."""

    def careful_round(state: State) -> tuple[State, Record, _Verdict]:
        state, record = _advance(with_rule_in_use(problem, state), state)
        return state, record, _Verdict([], state.progress.is_running, state.rule.position)

    def guessed_round(state: State) -> tuple[State, Record, _Verdict]:
        with flow.guessing() as rejections:
            state, record = advance(with_first_rule, state)
        return state, record, _Verdict(rejections, state.progress.is_running, state.rule.position)

    with_first_rule = problem.with_rule(dataclasses.replace(problem.plan.rule, active=0))
    careful = Replayed(careful_round, records=is_small(problem))
    guessed = Replayed(guessed_round, records=is_small(problem))
    # Only Newton rounds ask the host nothing but whether their steps stand.
    may_guess = problem.plan.rule.rules[0].name == "newton" and (is_small(problem) or _is_on_accelerator(problem))
    state = Flat.of(as_after_a_round(first) if runs_in_stages(problem) else first)
    verdict = _Verdict([], first.progress.is_running, first.rule.position)
    ahead = None  # the next round, if it was started before this one's verdict was read
    careful_until = 1
    for done in range(rounds):
        if not flow.read(verdict.is_running):
            return
        result = None
        if may_guess and done >= careful_until and flow.read(verdict.position) == 0:
            result = ahead or guessed(state)
            ahead = guessed(result[0]) if done + 1 < rounds else None
            verdict = result[2].tree()
            if any(map(flow.read, verdict.rejections)):
                result = None
                careful_until = done + max(_CAREFUL_ROUNDS, done // 2)
        if result is None:
            ahead = None
            result = careful(state)
            verdict = result[2].tree()
        state = result[0]
        yield state, result[1]


def _is_on_accelerator(problem: Problem) -> bool:
    return problem.plan.kernels.platform != "cpu" and problem.plan.mesh is None


def all_rounds(problem: Problem, state: State, rounds: int) -> tuple[State, Record]:
    """A traced fit's rounds. Those after an early stop have steps of 0."""
    return _scan_rounds(problem, state, np.zeros((rounds, 0), bool))


@part_of_fit
def _scan_rounds(problem: Problem, state: State, one_row_a_round: jax.Array) -> tuple[State, Record]:
    return lax.scan(lambda state, _: advance(problem, state), state, one_row_a_round)
