"""How a fit meets JAX's transforms.

Searches (for splits, along lines) follow the data with loops and branches. Under `vmap` they run one batch member
after another, so that none waits for the slowest. Under `grad`, what they found is held fixed and a separate
function, which is never run otherwise, supplies the derivatives.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxboost.boosting.run.flow import is_tracing
from jaxboost.boosting.run.programs import COMPILER_OPTIONS

Result = TypeVar("Result")

KEPT_PROGRAMS = 24  # of each whole program, so that a long-lived process does not grow


def searching(function: Callable[..., Result], *args: object) -> Result:
    """`function(*args)`, as a constant under differentiation."""
    if not is_tracing():
        return function(*args)
    # JAX keeps what it traced for as long as the function lives, so it gets one that does not.
    return jax.custom_batching.sequential_vmap(lambda *args: function(*args))(*lax.stop_gradient(args))


def with_derivatives(function: Callable[..., Result], value: Result, *args: object) -> Result:
    """`value`, with the derivatives of `function(*args)`. The backward pass keeps only `args`, and recomputes."""
    return _with_derivatives(function, value, *args) if is_tracing() else value


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_derivatives(function: Callable[..., Result], value: Result, *args: object) -> Result:
    return value


@functools.partial(_with_derivatives.defjvp, symbolic_zeros=True)
def _tangent(function: Callable[..., Result], primals: tuple, tangents: tuple) -> tuple[Result, Result]:
    # Inputs that do not move stay out of it: a loss may have no derivative in its target, and 0 × NaN is NaN.
    flat, structure = jax.tree.flatten(primals[1:])
    flat_tangents = jax.tree.leaves(tangents[1:])
    moving = {index: tangent for index, tangent in enumerate(flat_tangents) if not isinstance(tangent, SymbolicZero)}

    def of_moving(values: dict[int, jax.Array]) -> Result:
        return function(*jax.tree.unflatten(structure, [values.get(index, leaf) for index, leaf in enumerate(flat)]))

    at = {index: flat[index] for index in moving}
    _, tangent = jax.jvp(jax.checkpoint(of_moving, prevent_cse=False), (at,), (moving,))
    return _with_derivatives(function, *primals), tangent


def compiled(function: Callable[..., Result]) -> Callable[..., Result]:
    """As `jax.jit`, but only the latest programs are kept."""

    @functools.lru_cache(KEPT_PROGRAMS)
    def program(signature: tuple, is_outermost: bool) -> Callable[..., Result]:
        options = COMPILER_OPTIONS if is_outermost else None  # JAX refuses them inside a transform
        return jax.jit(functools.wraps(function)(lambda *args: function(*args)), compiler_options=options)

    @functools.wraps(function)
    def call(*args: object) -> Result:
        flat, structure = jax.tree.flatten(args)
        shapes = tuple((array.shape, array.dtype) for array in flat)
        return program((structure, shapes), not is_tracing())(*args)

    return call
