"""How searching meets JAX's transforms.

Searches (for splits, along lines) run on plain values, with loops and branches that follow the data. Under `vmap`
they run one batch member after another, so that none waits for the slowest. Under `grad`, what they found is held
fixed and a separate function, which is never run otherwise, supplies the derivatives.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxboost.boosting.problem import is_traced

_OPTIONS = {"xla_cpu_prefer_vector_width": 512}  # where the processor has vectors so wide
if jax.__version_info__ < (0, 11):  # XLA's older CPU emitters compile a fit in half the time, and run it as fast
    _OPTIONS["xla_cpu_use_fusion_emitters"] = False


def searching(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, as a constant under differentiation."""
    # JAX keeps what it traced for as long as the function lives, so it gets one that does not.
    return jax.custom_batching.sequential_vmap(lambda *args: function(*args))(*lax.stop_gradient(args))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_derivatives(function: Callable[..., Any], known: Any, *args: Any) -> Any:
    """`known`, with the derivatives of `function(*args)`. The backward pass keeps only `args`, and recomputes."""
    return known


def _tangent(function: Callable[..., Any], primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    # Inputs that do not move stay out of it: a loss may have no derivative in its target, and 0 × NaN is NaN.
    flat, structure = jax.tree.flatten(primals[1:])
    moving = {i: t for i, t in enumerate(jax.tree.leaves(tangents[1:])) if not isinstance(t, SymbolicZero)}

    def of_moving(values: dict[int, Any]) -> Any:
        return function(*jax.tree.unflatten(structure, [values.get(index, leaf) for index, leaf in enumerate(flat)]))

    tangent = jax.jvp(
        jax.checkpoint(of_moving, prevent_cse=False), ({index: flat[index] for index in moving},), (moving,)
    )[1]
    return with_derivatives(function, *primals), tangent


with_derivatives.defjvp(_tangent, symbolic_zeros=True)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `jax.jit`, but only the latest programs are kept, so that a long-lived process does not grow."""

    @functools.lru_cache(maxsize=24)
    def program(signature: Any, is_outermost: bool) -> Callable[..., Any]:
        options = _OPTIONS if is_outermost else None  # JAX refuses them inside a transform
        return jax.jit(functools.wraps(function)(lambda *args: function(*args)), compiler_options=options)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        flat, structure = jax.tree.flatten(args)
        return program((structure, tuple((leaf.shape, leaf.dtype) for leaf in flat)), not is_traced(flat))(*args)

    return call
