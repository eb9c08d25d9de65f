"""The exact diagonal of a K × K Hessian in O(K), where outputs meet only in sums over all of them, as in softmax.

Such a Hessian is `D + Σᵢ aᵢbᵢᵀ`, with a term for each scalar sᵢ that the gradient draws from the whole vector.
bᵢ is the derivative of sᵢ. D and aᵢ are derivatives of the gradient, once it is cut off from those scalars.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

# Linear operations in which entry k of the result depends on no other entry of a vector.
_ELEMENTWISE = {"add", "add_any", "sub", "neg", "mul", "div", "select_n", "convert_element_type", "copy"}
_ELEMENTWISE |= {"broadcast_in_dim", "reshape", "squeeze"}  # where they only add or drop axes of length 1


class Entangled(Exception):
    """The outputs meet in other ways, so only K products with the Hessian give its diagonal."""


class _Value(NamedTuple):
    """A value in a linear function of a vector, and whether its entry k depends on entry k of the vector."""

    array: jax.Array
    is_elementwise: bool


class _Product(NamedTuple):
    """The Hessian times a vector, and the scalars sᵢ that were drawn from the vector on the way."""

    result: jax.Array
    scalars: list[jax.Array]


def hessian_diagonal(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Of a scalar function of the (K,) vector x, for K > 1. Raises `Entangled` while tracing."""
    _, hessian_vector_product = jax.linearize(jax.grad(function), x)
    linear = jax.make_jaxpr(hessian_vector_product)(x)
    zero = jnp.zeros_like(x)
    scalars, transpose = jax.vjp(lambda vector: _multiply(linear, vector).scalars, zero)
    diagonal = _multiply(linear, jnp.ones_like(x), [jnp.zeros_like(scalar) for scalar in scalars]).result  # D
    for index in range(len(scalars)):
        one_hot = [jnp.full_like(scalar, other == index) for other, scalar in enumerate(scalars)]
        a = _multiply(linear, zero, one_hot).result
        (b,) = transpose(one_hot)
        diagonal += a * b
    return diagonal


def _multiply(linear: core.ClosedJaxpr, vector: jax.Array, replacements: list[jax.Array] | None = None) -> _Product:
    """Run the Hessian-vector product, with `replacements`, if given, in place of the scalars that it draws."""
    scalars: list[jax.Array] = []

    def on_scalar(scalar: jax.Array) -> jax.Array:
        scalars.append(scalar)
        return scalar if replacements is None else replacements[len(scalars) - 1]

    (product,) = _evaluate(linear, [_Value(vector, is_elementwise=True)], on_scalar)
    return _Product(product.array, scalars)


def _evaluate(closed: core.ClosedJaxpr, inputs: list[_Value], on_scalar: Callable) -> list[_Value]:
    """Run a linear jaxpr, and pass each scalar that it draws from the vector through `on_scalar`."""
    jaxpr = closed.jaxpr
    environment = {var: _Value(array, False) for var, array in zip(jaxpr.constvars, closed.consts, strict=True)}
    environment.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: Sequence[core.Var | core.Literal]) -> list[_Value]:
        return [_Value(atom.val, False) if isinstance(atom, core.Literal) else environment[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        operands = read(equation.invars)
        if equation.primitive.name == "jit":
            results = _evaluate(equation.params["jaxpr"], operands, on_scalar)
        else:
            results = [_apply(equation, operands, on_scalar)]
        environment.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _apply(equation: core.JaxprEqn, operands: list[_Value], on_scalar: Callable) -> _Value:
    if equation.primitive.multiple_results:  # loops, branches and calls of other kinds
        raise Entangled
    result = equation.primitive.bind(*(operand.array for operand in operands), **equation.params)
    vector_sizes = {jnp.size(operand.array) for operand in operands if operand.is_elementwise}
    if not vector_sizes:
        return _Value(result, is_elementwise=False)
    if result.size == 1:
        return _Value(on_scalar(result), is_elementwise=False)
    is_same_vector = vector_sizes == {result.size} and result.size == max(result.shape)
    if equation.primitive.name in _ELEMENTWISE and is_same_vector:
        return _Value(result, is_elementwise=True)
    raise Entangled
