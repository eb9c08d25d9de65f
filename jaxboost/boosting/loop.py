"""Running a fit: its start, and then its rounds, from Python or under a transform in one scan."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from jaxboost.boosting import derivatives
from jaxboost.boosting.derivatives import Smooth
from jaxboost.boosting.placement import part_of_fit
from jaxboost.boosting.problem import Problem
from jaxboost.boosting.round import boost_round
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.transforms import searching, with_derivatives
from jaxboost.boosting.start import first_state
from jaxboost.boosting.state import State
from jaxboost.kernels.ops import Splits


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


def start(problem: Problem) -> State:
    return _start(problem, None)[0]


@part_of_fit
def _start(problem: Problem, _: None) -> tuple[State, None]:
    state = searching(first_state, problem)
    found = Smooth.of(state), state.intercept, state.survey
    smooth, intercept, survey = with_derivatives(derivatives.of_start, found, problem, state)
    return smooth.put_in(state)._replace(intercept=intercept, survey=survey), None


def advance(problem: Problem, state: State, leaf: jax.Array | None = None) -> tuple[State, Record]:
    """`boost_round`, with derivatives."""
    if not flow.is_tracing():
        new, found = boost_round(problem, state, leaf)
        return new, Record(found.trees.splits, found.trees.gain, found.trial.steps, found.trees.sums.cover, new.losses)
    new, found = searching(boost_round, problem, state, leaf)
    smooth, steps = with_derivatives(derivatives.of_round, (Smooth.of(new), found.trial.steps), problem, state, found)
    new = smooth.put_in(new)._replace(intercept=state.intercept, survey=state.survey)
    return new, Record(found.trees.splits, found.trees.gain, steps, found.trees.sums.cover, new.losses)


_advance = part_of_fit(advance)


def with_rule_in_use(problem: Problem, state: State) -> Problem:
    """So that a plain fit compiles only the rules that it uses."""
    if flow.is_tracing():
        return problem
    rule = problem.plan.rule.narrowed(state.rule)
    return problem if rule == problem.plan.rule else problem.with_rule(rule)


def each_round(problem: Problem, state: State, rounds: int) -> Iterator[tuple[State, Record]]:
    """A plain fit's rounds, until there are so many or the fit stops early."""
    for _ in range(rounds):
        if not flow.read(state.progress.is_running):
            return
        problem = with_rule_in_use(problem, state)
        state, record = _advance(problem, state)
        yield state, record


def all_rounds(problem: Problem, state: State, rounds: int) -> tuple[State, Record]:
    """A traced fit's rounds. Those after an early stop have steps of 0."""
    return _scan_rounds(problem, state, np.zeros((rounds, 0), bool))


@part_of_fit
def _scan_rounds(problem: Problem, state: State, one_row_a_round: jax.Array) -> tuple[State, Record]:
    return lax.scan(lambda state, _: advance(problem, state), state, one_row_a_round)
