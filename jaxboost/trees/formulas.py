"""Arithmetic for the formulas of `kernels.ops.Scoring`, which run on JAX's arrays and on the CPU kernel's vectors."""

from typing import Any


def where(condition: Any, chosen: Any, other: Any) -> Any:
    return condition.__array_namespace__().where(condition, chosen, other)


def clip(value: Any, low: Any, high: Any) -> Any:
    """Unlike `jnp.clip`, it spends no time on passing NaN through."""
    below = where(high > value, value, high)
    return where(below > low, below, low)


def product(left: Any, right: Any) -> Any:
    """`left * right`, rounded. XLA fuses some products into the sums that follow, which would tip near ties."""
    exact = left * right
    return where(exact > 3e38, 3e38, exact)
