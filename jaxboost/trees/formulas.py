"""Arithmetic for the formulas of `kernels.ops.Scoring`, which run on JAX's arrays and on the CPU kernel's vectors.

A formula is annotated as if it ran on JAX's arrays. The kernel's vectors have the same operators.
"""

import jax

_NEARLY_LARGEST = 3e38  # of float32


def where(condition: jax.Array, chosen: jax.Array | float, other: jax.Array | float) -> jax.Array:
    return condition.__array_namespace__().where(condition, chosen, other)


def clip(value: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    """Unlike `jnp.clip`, it spends no time on passing NaN through."""
    below = where(high > value, value, high)
    return where(below > low, below, low)


def product(left: jax.Array, right: jax.Array) -> jax.Array:
    """`left * right`, rounded. XLA fuses some products into the sums that follow, which would tip near ties."""
    exact = left * right
    return where(exact > _NEARLY_LARGEST, _NEARLY_LARGEST, exact)


def total(terms: list[jax.Array]) -> jax.Array:
    return sum(terms[1:], terms[0])
