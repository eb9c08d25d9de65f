"""Tracing and checking the functions that a Config may hold: a schedule, a gain and a rule."""

import dataclasses
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting.problem import Problem
from jaxboost.boosting.rule import Rule
from jaxboost.boosting.rules.custom import Adapter
from jaxboost.config import Config
from jaxboost.losses.formula import Function


def with_functions_of(problem: Problem, config: Config, n_rows: int) -> Problem:
    """Traced for the problem's shapes, of whose padded rows the first `n_rows` are real."""
    plan = problem.plan
    objective = problem.train.objective
    if callable(config.learning_rate):
        schedule = _scalar_function(
            "learning_rate", config.learning_rate, {"round": jax.ShapeDtypeStruct((), np.int32)}, objective.weight.dtype
        )
        problem = dataclasses.replace(problem, schedule=schedule)
    if config.gain is not None:
        is_scalar = objective.n_outputs is None or plan.trees > 1
        sums = jax.ShapeDtypeStruct(() if is_scalar else (objective.outputs,), np.float32)
        arguments = dict.fromkeys(("G_left", "H_left", "G_right", "H_right"), sums)
        problem = dataclasses.replace(problem, gain=_scalar_function("gain", config.gain, arguments, np.float32))
    if isinstance(config.method, Rule):
        if plan.mesh is not None:
            raise ValueError("A Rule of your own sees all rows at once, so it cannot run on a mesh. Leave out mesh=.")
        adapter = Adapter(config.method, plan.kernels, n_rows, is_scalar=objective.n_outputs is None)
        methods = adapter.trace(
            objective, samples_rows=plan.samples_rows, trees=plan.trees, capacity=plan.limits.capacity
        )
        problem = dataclasses.replace(problem, methods=methods)
    return problem


def _scalar_function(
    name: str, fn: Callable, arguments: dict[str, jax.ShapeDtypeStruct], dtype: type | np.dtype
) -> Function:
    call = f"fn({', '.join(arguments)})"
    try:
        inspect.signature(fn).bind(*arguments)
    except TypeError as error:
        raise TypeError(f"{name} is called as {call}, but this function cannot be: {error}.") from None

    def checked(*args: jax.Array) -> jax.Array:
        result = jnp.asarray(fn(*args))
        if result.shape:
            raise ValueError(
                f"{name}, as {call}, must return one number, but returns shape {result.shape} for arguments of shape "
                f"{args[0].shape}. Add its terms up with jnp.sum."
            )
        return result.astype(dtype)

    return Function.trace(f"The function given as {name}", checked, *arguments.values())
