"""The exact diagonal of a K × K Hessian in O(K), where outputs meet only in sums over all of them, as in softmax.

Such a Hessian is `D + Σᵢ aᵢbᵢᵀ`, with a term for each scalar sᵢ that the gradient draws from the whole vector.
bᵢ is the derivative of sᵢ. D and aᵢ are derivatives of the gradient, once it is cut off from those scalars.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

# Linear operations in which entry k of the result depends on no other entry of a vector.
_ELEMENTWISE = {"add", "add_any", "sub", "neg", "mul", "div", "select_n", "convert_element_type", "copy"}
_ELEMENTWISE |= {"broadcast_in_dim", "reshape", "squeeze"}  # where they only add or drop axes of length 1


class Entangled(Exception):
    """The outputs meet in other ways, so only K products with the Hessian give its diagonal."""


def hessian_diagonal(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Of a scalar function of the (K,) vector x, for K > 1. Raises `Entangled` while tracing."""
    linear = jax.make_jaxpr(jax.linearize(jax.grad(function), x)[1])(x)

    def times(vector: jax.Array, cuts: Any = None) -> tuple[jax.Array, list]:
        """The Hessian times `vector`, and the scalars on the way, which `cuts` replace."""
        scalars: list[jax.Array] = []

        def drawn(scalar: jax.Array) -> jax.Array:
            scalars.append(scalar)
            return scalar if cuts is None else cuts[len(scalars) - 1]

        return _evaluate(linear, [(vector, True)], drawn)[0][0], scalars

    zero = jnp.zeros_like(x)
    scalars, pull_back = jax.vjp(lambda vector: times(vector)[1], zero)
    diagonal = times(jnp.ones_like(x), [jnp.zeros_like(scalar) for scalar in scalars])[0]
    for index in range(len(scalars)):
        unit = [jnp.full_like(scalar, other == index) for other, scalar in enumerate(scalars)]
        diagonal += times(zero, unit)[0] * pull_back(unit)[0]
    return diagonal


def _evaluate(closed: Any, inputs: list[tuple[Any, bool]], drawn: Callable) -> list[tuple[Any, bool]]:
    """Run a linear jaxpr. Each value comes with whether its entries follow those of the vector one by one."""
    jaxpr = closed.jaxpr
    known = {var: (value, False) for var, value in zip(jaxpr.constvars, closed.consts, strict=True)}
    known.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: Any) -> list[tuple[Any, bool]]:
        return [(atom.val, False) if isinstance(atom, core.Literal) else known[atom] for atom in atoms]

    for step in jaxpr.eqns:
        given, name = read(step.invars), step.primitive.name
        if name == "jit":
            known.update(zip(step.outvars, _evaluate(step.params["jaxpr"], given, drawn), strict=True))
            continue
        if step.primitive.multiple_results:  # loops, branches and calls of other kinds
            raise Entangled
        value = step.primitive.bind(*(value for value, _ in given), **step.params)
        sizes = {jnp.size(value) for value, follows in given if follows}
        if sizes and value.size == 1:
            value, sizes = drawn(value), set()
        if sizes and not (name in _ELEMENTWISE and sizes == {value.size} == {max(value.shape)}):
            raise Entangled
        known[step.outvars[0]] = value, bool(sizes)
    return read(jaxpr.outvars)
