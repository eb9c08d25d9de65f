"""The types of a jaxpr's values."""

from typing import cast

import jax
from jax.extend import core


def type_of(atom: core.Var | core.Literal) -> jax.ShapeDtypeStruct:
    """JAX declares it as any abstract value, but in a user's function it is that of an array."""
    return cast(jax.ShapeDtypeStruct, atom.aval)
