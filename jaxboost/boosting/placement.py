"""Where a part of a fit runs: stage by stage on one device, or as one program under a transform or on a mesh."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax

from jaxboost.boosting.problem import Problem
from jaxboost.boosting.run.flow import is_traced, is_tracing
from jaxboost.boosting.run.sharding import on_mesh
from jaxboost.boosting.run.stage import packed, running_on, tracing
from jaxboost.boosting.run.transforms import compiled
from jaxboost.boosting.state import Scores, State
from jaxboost.kernels.layout import Binned

Result = TypeVar("Result")
Part = Callable[..., tuple[State, Result]]

_MOST_SCORES = 2**19


def runs_in_stages(problem: Problem) -> bool:
    return problem.plan.mesh is None and not is_tracing()


def is_small(problem: Problem) -> bool:
    """Whether a plain round is so short that the host's time counts, and its arrays so few that two rounds' fit."""
    return runs_in_stages(problem) and problem.train.objective.outputs * problem.plan.limits.rows <= _MOST_SCORES


def device_of(binned: Binned) -> jax.Device | None:
    """The device that holds the rows, if that is known."""
    codes = jax.tree.leaves(binned)[0]
    is_placed = isinstance(codes, jax.Array) and not isinstance(codes, jax.core.Tracer)
    return min(codes.sharding.addressable_devices, key=lambda device: device.id) if is_placed else None


@contextlib.contextmanager
def placed(problem: Problem, *others: object) -> Iterator[Problem]:
    """The block in which the parts of a fit run: plainly, unless the problem or one of its `others` is traced."""
    if is_traced(problem, others):
        with tracing():
            yield problem
        return
    with jax.core.eval_context():  # outside any `vmap` or `grad` that the fit does not depend on
        if problem.plan.mesh is not None:
            with tracing():
                yield problem
            return
        device = device_of(problem.train.binned) or jax.local_devices()[0]
        with running_on(device, problem.plan.kernels.backend):
            on_device = jax.device_put(dataclasses.replace(problem, settings=None), device)  # type: ignore[arg-type]
            # Settings that only some fits have would move the others, and the stages that read those would recompile.
            given = problem.settings
            settings = packed(given._replace(intercept=None, step=None))
            settings = settings._replace(intercept=given.intercept, step=given.step)
            yield dataclasses.replace(on_device, settings=settings)


def part_of_fit(function: Part[Result]) -> Part[Result]:
    """For `function(problem, state, *args) -> (state, result)`. The result must be equal on all devices of a mesh."""

    def on_device(problem: Problem, state: State | None, *args: object) -> tuple[Scores, tuple[State, Result]]:
        state, result = function(problem, state, *args)
        return state.scores, (state._replace(scores=None), result)  # type: ignore[arg-type]

    @compiled
    @functools.wraps(function)
    def as_one_program(problem: Problem, state: State | None, *args: object) -> tuple[State, Result]:
        if problem.plan.mesh is None:
            return function(problem, state, *args)
        scores, (rest, result) = on_mesh(on_device, problem.plan.mesh, problem, state, *args)
        return rest._replace(scores=scores), result

    @functools.wraps(function)
    def call(problem: Problem, state: State | None, *args: object) -> tuple[State, Result]:
        return (function if runs_in_stages(problem) else as_one_program)(problem, state, *args)

    return call
