"""Exact derivatives of a loss, for looking at."""

from typing import Any

import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike

from jaxboost.fork import require_unforked
from jaxboost.losses.catalog import as_loss
from jaxboost.losses.formula import wanted_names
from jaxboost.losses.loss import Loss, LossLike
from jaxboost.losses.supplied import stand_ins


def derivatives(loss: LossLike, raw: ArrayLike, y: ArrayLike, **named: Any) -> tuple[jax.Array, jax.Array]:
    """Each row's gradient g and Hessian h, from `jax.grad` and `jax.hessian`.

    Args:
        loss: A function, a `Loss` or a built-in's name. One over groups or the data set sees these rows as one group.
        raw: (rows,) or (rows, outputs) scores.
        y: (rows, ...) targets.
        named: Per-row columns, or single values for all rows. They replace the loss's parameters of the same name.

    Returns:
        (rows,) and (rows,), or (rows, outputs) and (rows, outputs, outputs). Of coupled rows, h is a row's own block.
    """
    require_unforked()
    loss = as_loss(loss)
    raw = jnp.asarray(raw, float)
    y = jnp.asarray(y)
    if not raw.ndim or raw.shape[:1] != y.shape[:1]:
        raise ValueError(f"raw and y must have one entry for each row, but have shapes {raw.shape} and {y.shape}.")
    try:
        return _derivatives(loss, raw, y.astype(float), named)
    except (TypeError, IndexError):
        # As in `fit`, integer targets are given as floats unless the loss indexes with them.
        if y.dtype.kind not in "iu":
            raise
        return _derivatives(loss, raw, y, named)


def _derivatives(loss: Loss, raw: jax.Array, y: jax.Array, named: dict[str, Any]) -> tuple[jax.Array, jax.Array]:
    params = loss.params or {}
    shared = {**params, **stand_ins(loss, y.shape[1:] if loss.over == "row" else y.shape, named)}
    columns = {}
    for name, value in named.items():
        if name not in params and jnp.asarray(value).shape[:1] == raw.shape[:1]:
            columns[name] = jnp.asarray(value)
        else:
            shared[name] = value
    if loss.over != "row":
        return _coupled_derivatives(loss, raw, y, shared | columns)

    def row_loss(score: jax.Array, target: jax.Array, row_columns: dict[str, jax.Array]) -> jax.Array:
        return loss.fn(score, target, **shared, **row_columns)

    g = jax.vmap(jax.grad(row_loss))(raw, y, columns)
    h = jax.vmap(jax.hessian(row_loss))(raw, y, columns)
    return g, h


def _coupled_derivatives(
    loss: Loss, raw: jax.Array, y: jax.Array, given: dict[str, Any]
) -> tuple[jax.Array, jax.Array]:
    """Of a loss over all the rows, with respect to one row's score at a time."""
    offered = {"where": jnp.ones(len(raw), bool), "weight": jnp.ones(len(raw)), **given}
    named = {name: offered[name] for name in wanted_names(loss.fn, 2, offered)} | given

    def total_loss(score: jax.Array, row: jax.Array) -> jax.Array:
        return loss.fn(raw.at[row].set(score), y, **named)

    def of_row(row: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.grad(total_loss)(raw[row], row), jax.hessian(total_loss)(raw[row], row)

    return jax.lax.map(of_row, jnp.arange(len(raw)))
