"""Inverse links: from raw scores to predictions. Several outputs lie along the last axis."""

import inspect
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import numpy as np

from jaxboost.kernels.layout import Array, padded

NAMES = ("identity", "exp", "expm1", "sigmoid", "softmax", "softplus", "sort")

_MAX_EXPONENT = 709  # exp of the next whole number overflows a float64

_Scores = TypeVar("_Scores", jax.Array, np.ndarray)


def named_arguments(link: str | Callable) -> dict[str, bool]:
    """The names that a link takes after the raw score, and whether it needs each, for want of a default."""
    if not callable(link):
        return {}
    return {
        parameter.name: parameter.default is parameter.empty
        for parameter in list(inspect.signature(link).parameters.values())[1:]
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }


def apply_link(
    link: str | Callable,
    raw: _Scores,
    params: Mapping[str, Array] | None = None,
    extra: Mapping[str, Array] | None = None,
) -> _Scores:
    """Predictions for a batch of raw scores. A NumPy batch stays in NumPy, in float64.

    A function receives those of the `params` and of the (rows, ...) `extra` columns that it names.
    """
    if callable(link):
        names = named_arguments(link)
        params = {name: value for name, value in (params or {}).items() if name in names}
        extra = {name: column for name, column in (extra or {}).items() if name in names}
        if isinstance(raw, jax.Array):
            return _apply_to_rows(link, raw, params, extra)
        return _apply_in_float64(link, raw, params, extra)
    xp = raw.__array_namespace__()
    match link:
        case "exp":
            return xp.exp(raw)
        case "expm1":
            return xp.expm1(raw)
        case "sigmoid":
            if isinstance(raw, jax.Array):
                return jax.nn.sigmoid(raw)
            return 1 / (1 + np.exp(np.minimum(-raw, _MAX_EXPONENT)))
        case "softmax":
            odds = xp.exp(raw - raw.max(-1, keepdims=True))
            return odds / odds.sum(-1, keepdims=True)
        case "softplus":
            return xp.logaddexp(raw, 0)
        case "sort":
            return xp.sort(raw, axis=-1)
    return raw


def _apply_to_rows(link: Callable, raw: Array, params: Mapping[str, Array], extra: Mapping[str, Array]) -> jax.Array:
    params = jax.tree.map(jax.numpy.asarray, params)  # a NumPy array cannot be indexed by a row's value
    return jax.vmap(lambda score, row: link(score, **params, **row))(raw, extra)


def _apply_in_float64(
    link: Callable, raw: np.ndarray, params: Mapping[str, Array], extra: Mapping[str, Array]
) -> np.ndarray:
    def repeated(column: Array) -> np.ndarray:
        """Every new shape compiles, so rows are repeated up to a power of two."""
        return np.resize(np.asarray(column), (padded(len(raw), steps=1), *column.shape[1:]))

    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        predictions = _apply_to_rows(link, repeated(raw), params, jax.tree.map(repeated, extra))
        return np.asarray(predictions, np.float64)[: len(raw)]
