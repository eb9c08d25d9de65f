"""Exact derivatives of a loss, for looking at."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxboost.losses.catalog import as_loss
from jaxboost.losses.formula import wanted_names
from jaxboost.losses.loss import Loss


def derivatives(loss: Any, raw: Any, y: Any, **named: Any) -> tuple[jax.Array, jax.Array]:
    """Each row's gradient g and Hessian h, from `jax.grad` and `jax.hessian`.

    Args:
        loss: A function, a `Loss` or a built-in's name. One over groups or the data set sees these rows as one group.
        raw: (rows,) or (rows, outputs) scores.
        y: (rows, ...) targets.
        named: Per-row columns, or single values for all rows. They replace the loss's parameters of the same name.

    Returns:
        (rows,) and (rows,), or (rows, outputs) and (rows, outputs, outputs). Of coupled rows, h is a row's own block.
    """
    loss, raw, y = as_loss(loss), jnp.asarray(raw, float), jnp.asarray(y)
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
    params = dict(loss.params or {})
    columns = {
        k: jnp.asarray(v)
        for k, v in named.items()
        if k not in params and jnp.shape(jnp.asarray(v))[:1] == raw.shape[:1]
    }
    shared = {**params, **{name: value for name, value in named.items() if name not in columns}}

    def of_row(score: jax.Array, target: jax.Array, own: dict[str, jax.Array]) -> jax.Array:
        return loss.fn(score, target, **shared, **own)

    def of_all(score: jax.Array, row: jax.Array) -> jax.Array:
        given = {**shared, **columns}
        offered = {"where": jnp.ones(len(raw), bool), "weight": jnp.ones(len(raw)), **given}
        taken = {name: offered[name] for name in wanted_names(loss.fn, 2, offered)}
        return loss.fn(raw.at[row].set(score), y, **taken | given)

    if loss.over == "row":
        return jax.vmap(jax.grad(of_row))(raw, y, columns), jax.vmap(jax.hessian(of_row))(raw, y, columns)
    return jax.lax.map(lambda at: (jax.grad(of_all)(*at), jax.hessian(of_all)(*at)), (raw, jnp.arange(len(raw))))
