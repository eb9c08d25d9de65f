"""Running rounds: in compiled chunks that Python can interrupt, or under a transform in one scan."""

import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.boosting.guard import Attempt
from jaxboost.boosting.problem import Problem
from jaxboost.boosting.sharding import sharded
from jaxboost.boosting.start import State
from jaxboost.boosting.step import advance, is_running
from jaxboost.boosting.transforms import compiled
from jaxboost.data.shards import hosts_of
from jaxboost.trees.levels import Grown

Rounds = tuple[Grown, dict[str, Any]]  # trees and losses, stacked over rounds

# A chunk pays one or two rounds' time for fresh memory. Ctrl-C does not wait for it, but loses its rounds.
_ROUNDS, _LEAST_SECONDS, _MOST_SECONDS = 32, 1.0, 8.0
_BYTES = 2**23  # of the trees that a chunk has room for, or an eighth of one channel's histograms if that is more
_BLIND = 10  # rounds between two looks from the host; it divides the usual counts, so that few are thrown away
_SECONDS_PER_CELL = 2e-9  # a cautious guess for the first chunk


def in_chunks(problem: Problem, state: State, rounds: int, most: int) -> Iterator[tuple[State, Rounds]]:
    """Run up to `rounds` rounds, at most `most` at a time, compiling only the rules that are used.

    There is at least one chunk, which is empty if there is nothing to do.
    """
    limits, layout = problem.plan.limits, problem.train.binned.layout
    work = len(state.raw) * (limits.rows * (len(layout.categorical) + 8) + limits.width * layout.total_cells)
    seconds, done, patience = work * _SECONDS_PER_CELL, int(state.round), int(problem.settings.patience)
    end, compiled_rule = done + rounds, None
    while True:
        rule = problem.plan.rule or ("secant" if state.uses_secants else "newton")
        wanted = max(1, int(np.clip(_ROUNDS * seconds, _LEAST_SECONDS, _MOST_SECONDS) / seconds))
        wanted = -(-wanted // _BLIND) * _BLIND if _is_blind(problem.with_rule(rule)) else wanted
        # Processes have clocks and callbacks of their own, but must run the same rounds.
        count = min(hosts_of(problem.plan.mesh).gather(min(end - done, most, wanted)))
        began = time.perf_counter()
        state, found = _chunk(problem.with_rule(rule), state, np.int32(count))
        ran = int(state.round) - done
        if rule == compiled_rule:
            seconds = (time.perf_counter() - began) / max(ran, 1)
        done, compiled_rule = done + ran, rule
        yield state, jax.tree.map(lambda array, ran=ran: np.asarray(array)[:ran].copy(), found)
        if done == end or done - int(state.best_round) >= patience:
            return


def _is_blind(problem: Problem) -> bool:
    return problem.plan.rule == "newton" and not problem.plan.kernels.backend.loops_are_cheap


@compiled
@sharded
def _chunk(problem: Problem, state: State, rounds: jax.Array) -> tuple[State, Rounds]:
    """It ends early when the rule changes.

    Where a loop's condition is a trip to the host, Newton rounds run blind, `_BLIND` at a time. Each makes one attempt
    at its steps. One that fails, or comes after the end, is thrown away, so the trees are those of the plain loop.
    """
    is_blind = _is_blind(problem)
    if is_blind:
        state = state._replace(attempt=Attempt.first(problem.plan.limits.leaves, state.raw.dtype))
    one_round = jax.jit(lambda *args: _one_round(*args))  # traced once, for its shapes and for the loop, and not kept
    shapes = one_round.eval_shape(problem, state)[1]
    most = max(_BYTES, 2 * problem.plan.limits.width * problem.train.binned.layout.total_cells)
    room = max(1, min(12 * _BLIND, most // sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))))
    room -= room % min(_BLIND, room)
    empty = jax.tree.map(lambda x: jnp.zeros((room + is_blind, *x.shape), x.dtype), shapes)

    def goes_on(carry: tuple) -> jax.Array:
        index, now, _ = carry
        return (index < jnp.minimum(rounds, room)) & is_running(problem, now) & (now.uses_secants == state.uses_secants)

    def run(carry: tuple) -> tuple:
        index, last, stack = carry
        now, found = one_round(problem, last)
        stack = jax.tree.map(lambda whole, part: lax.dynamic_update_index_in_dim(whole, part, index, 0), stack, found)
        if not is_blind:
            return index + 1, now, stack
        stands = goes_on(carry) & (now.attempt.tries == 0)
        kept = jax.tree.map(lambda *either: jnp.where(stands, *either), now, last)
        return index + stands, kept._replace(attempt=now.attempt), stack

    def run_blind(carry: tuple) -> tuple:
        return lax.fori_loop(0, min(_BLIND, room), lambda _, carry: run(carry), carry)

    _, state, stack = lax.while_loop(goes_on, run_blind if is_blind else run, (0, state, empty))
    return state._replace(attempt=None), stack


@compiled
@sharded
def in_one_scan(problem: Problem, state: State, each_round: Any) -> tuple[State, Rounds]:
    """`each_round` is an empty array with one row for each round."""
    return lax.scan(lambda state, _: _one_round(problem, state), state, each_round)


def _one_round(problem: Problem, state: State) -> tuple[State, Rounds]:
    state, grown = advance(problem, state)
    return state, (grown, state.losses)
