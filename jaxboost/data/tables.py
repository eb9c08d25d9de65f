"""Reading a user's table."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.data.schema import Column, Schema
from jaxboost.data.table import Dense, Table


def on_device(X: Any) -> bool:
    return isinstance(X, jax.Array)


def read_device(X: Any, columns: Schema) -> jax.Array:
    return jnp.asarray(X, float)


def read(X: Any, columns: Schema) -> Table:
    return Dense(np.asarray(X))


def learn(X: Any, categorical: Any, live: Any) -> tuple[Table, Schema]:
    return read(X, ()), (Column(),) * np.shape(X)[1]


def declared(categorical: Any, names: list) -> set[int]:
    return set()
