"""Choosing a start, a rule and a step by what lowers the loss, where the loss does not make the choice plain.

A trial is a few rounds at a high rate on a fixed sample of the rows. It is judged by the lowest loss that it reaches on
all rows, so the rows outside the sample count against a step that only fits noise. The trials depend on neither the
learning rate nor the number of rounds, so a longer fit of the same data makes the same choice.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting import window
from jaxboost.boosting.backtracking import Change, measure_change
from jaxboost.boosting.placement import is_small, runs_in_stages
from jaxboost.boosting.probes import Probe
from jaxboost.boosting.problem import Problem
from jaxboost.boosting.review import as_after_a_round
from jaxboost.boosting.round import boost_round, with_rule_in_use
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.stage import stage, zeros
from jaxboost.boosting.settings import ENDLESS_PATIENCE
from jaxboost.boosting.start import probe_at_offsets, start_at, state_at
from jaxboost.boosting.state import State
from jaxboost.boosting.survey import Survey
from jaxboost.choice import AUTO_RULES, STARTS
from jaxboost.model.status import Status

ROUNDS = 25
_RATE = 0.3
_SHARE = 0.5  # of the rows, unless that is more than
_MOST_ROWS = 20_000
_FEWEST_ROWS = 64  # a smaller table has none to spare
_FACTOR = 3  # between one step and the next
_FIRST_STEPS = (0, 1, -1)  # powers of that factor, times the window
_MOST_STEPS = 9
_IDLE_ROUNDS = 2  # after which a trial that has not moved the loss at all is given up
_CLEARLY = 0.02  # of how far the loss has fallen: the lead that a trial needs over one before it
_TRUST_REGION = AUTO_RULES.index("trust_region")


class Winner(NamedTuple):
    """The best trial so far.

    Attributes:
        loss: Its lowest, less that of the reference; infinite if there is none.
        fall: How far that is below its start.
        position: Its rule's, in `AUTO_RULES`.
        step: (outputs,) that of the best trial of the trust-region rule, whichever won.
    """

    loss: jax.Array
    fall: jax.Array
    position: jax.Array
    step: jax.Array


class _Trial(NamedTuple):
    """A trial between rounds, with its lowest loss so far and the rounds done."""

    state: State
    lowest: jax.Array
    done: jax.Array


class _Search(NamedTuple):
    """The trial to run next, and what those before it found.

    Attributes:
        position, power: Its rule, and for the trust-region rule the power of `_FACTOR` in its step.
        steps: How many steps have been tried.
        best_power, best_loss: Of the best of those.
    """

    position: jax.Array
    power: jax.Array
    steps: jax.Array
    best_power: jax.Array
    best_loss: jax.Array
    winner: Winner


def choose(problem: Problem, state: State, *, may_restart: bool) -> State:
    """`state` with the rule and step of the best trial, or the state at the steepest constant if that does better."""
    problem = problem.with_params(state.learned.latest)
    reference = state.scores.train.terms

    def state_for(start: flow.Scalar) -> State:
        def at_steepest() -> State:
            probe = probe_at_offsets(problem, problem.train)
            steepest = state_at(problem, probe, start_at(problem, probe, state.choice.steepest, state.survey.spread))
            return steepest._replace(choice=steepest.choice._replace(reason=state.choice.reason))

        return flow.cond(start > 0, at_steepest, lambda: state) if may_restart else state

    def try_start(index: flow.Scalar, best: tuple[State, Winner]) -> tuple[State, Winner]:
        here = state_for(index)
        winner = _best_trial(problem, here, reference)
        choice = here.choice._replace(first_rule=winner.position, step=winner.step)
        if may_restart:
            choice = choice._replace(start=index)
        chosen = here._replace(rule=here.rule._replace(position=winner.position), choice=choice)
        return flow.cond(_wins(winner, best[1], index, here.fault.status), lambda: (chosen, winner), lambda: best)

    starts = _count_starts(state.intercept, state.choice.steepest) if may_restart else 1
    nothing = _first_search(state.rule.position, state.choice.step).winner
    return flow.for_loop(starts, try_start, (state, nothing))[0]


@stage
def _count_starts(best: jax.Array, steepest: jax.Array) -> jax.Array:
    return jnp.where((best == steepest).all(), 1, len(STARTS)).astype(np.int32)


@stage
def _wins(challenger: Winner, holder: Winner, index: flow.Scalar, status: jax.Array) -> jax.Array:
    return (index == 0) | (_beats(challenger, holder) & (status == Status.OK))


def _best_trial(problem: Problem, state: State, reference: jax.Array) -> Winner:
    """Of the rules from the state's own on, and of steps around the window, for as long as they get better.

    Losses are measured from the terms `reference`.
    """
    plan = problem.plan
    rate, share, patience = _settings(state.survey)
    settings = problem.settings._replace(learning_rate=rate, subsample=share, patience=patience)
    on_sample = dataclasses.replace(
        problem, valid=None, settings=settings, plan=dataclasses.replace(plan, samples_rows=True, keeps_sample=True)
    )
    probe = Probe.at(plan.kernels, problem.train.objective, state.raw, plan.trees, plan.limits.capacity)
    probe = probe.jittered(state.survey.spread)
    length = window.measure(probe, probe.point_here().g, problem.train.clipping, state.survey.spread)
    first = state._replace(scores=state.scores._replace(valid=None), losses={"train": state.losses["train"]})

    def measure(terms: jax.Array) -> Change:
        return measure_change(reference, terms, None, None, kernels=plan.kernels, capacity=plan.limits.capacity)

    at_start = measure(state.scores.train.terms)

    def one_round(trial: _Trial) -> tuple[_Trial, jax.Array]:
        state, _ = boost_round(with_rule_in_use(on_sample, trial.state), trial.state)
        lowest, done, again = _track(
            trial.lowest,
            trial.done,
            measure(state.scores.train.terms),
            state.rule.position,
            state.choice.first_rule,
            at_start,
        )
        return _Trial(state, lowest, done), again

    run_rounds = flow.replayed_loop(one_round, records=is_small(problem))

    def run(search: _Search) -> tuple[_Search, None, jax.Array]:
        step, no_loss = _step(search.power, length)
        rule = first.rule._replace(position=search.position)
        state = first._replace(rule=rule, choice=first.choice._replace(first_rule=search.position, step=step))
        if runs_in_stages(problem):
            state = as_after_a_round(state)
        trial = run_rounds(_Trial(state, no_loss, zeros((), np.int32)))
        search, again = _next(search, trial.lowest, at_start, step)
        return search, None, again

    return flow.repeat(run, _first_search(state.rule.position, length))[0].winner


def _beats(challenger: Winner, holder: Winner) -> jax.Array:
    return challenger.loss < holder.loss - _CLEARLY * jnp.minimum(challenger.fall, holder.fall)


@stage
def _settings(survey: Survey) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The learning rate, the share of rows and the patience of a trial."""
    share = jnp.where(survey.rows < _FEWEST_ROWS, 1, jnp.minimum(_SHARE, _MOST_ROWS / survey.rows))
    return jnp.full_like(share, _RATE), share, jnp.int32(ENDLESS_PATIENCE)


@stage
def _first_search(position: jax.Array, length: jax.Array) -> _Search:
    none = jnp.full((), np.inf, length.dtype)
    zero = jnp.int32(0)
    return _Search(position, zero, zero, zero, none, Winner(none, jnp.zeros_like(none), position, length))


@stage
def _step(power: jax.Array, length: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The step of this power, and the lowest loss of a trial that has not begun."""
    return length * _FACTOR ** power.astype(length.dtype), jnp.full((), np.inf, length.dtype)


@stage
def _track(
    lowest: jax.Array, done: jax.Array, change: Change, position: jax.Array, first_rule: jax.Array, at_start: Change
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The trial's lowest loss and its rounds so far, and whether it goes on. It ends if its rule gives up."""
    loss = jnp.where(jnp.isfinite(change.loss), change.of_all_rows.sum(), np.inf)
    has_moved = (loss != at_start.of_all_rows.sum()) | (done < _IDLE_ROUNDS)
    return jnp.fmin(lowest, loss), done + 1, (done + 1 < ROUNDS) & (position == first_rule) & has_moved


@stage
def _next(search: _Search, loss: jax.Array, at_start: Change, step: jax.Array) -> tuple[_Search, jax.Array]:
    """With the trial that has just reached this loss; and whether there is another to run."""
    fall = jnp.where(jnp.isfinite(at_start.loss) & (loss < np.inf), abs(at_start.of_all_rows.sum() - loss), 0)
    is_step = search.position == _TRUST_REGION
    is_best_step = is_step & (loss < search.best_loss - _CLEARLY * fall)
    best_power = jnp.where(is_best_step, search.power, search.best_power)
    holder = search.winner._replace(step=jnp.where(is_best_step, step, search.winner.step))
    challenger = Winner(loss, fall, search.position, holder.step)
    wins = _beats(challenger, holder) & (is_best_step | ~is_step)
    winner = jax.tree.map(lambda new, old: jnp.where(wins, new, old), challenger, holder)
    steps = search.steps + is_step
    # After the first steps, it goes on outwards from the best one until the next is no better.
    is_first = steps < len(_FIRST_STEPS)
    is_outermost = jnp.where(steps == len(_FIRST_STEPS), best_power != 0, is_best_step)
    power = jnp.where(is_first, jnp.array(_FIRST_STEPS)[steps], best_power + jnp.sign(best_power)).astype(np.int32)
    position = jnp.minimum(search.position + 1, _TRUST_REGION)
    best_loss = jnp.where(is_best_step, loss, search.best_loss)
    return _Search(position, power, steps, best_power, best_loss, winner), is_first | (
        is_outermost & (steps < _MOST_STEPS)
    )
