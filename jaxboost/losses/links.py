"""Inverse links: from raw scores to predictions. Several outputs lie along the last axis."""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

from jaxboost.kernels.layout import padded

NAMES = ("identity", "exp", "expm1", "sigmoid", "softmax", "softplus", "sort")

_MAX_EXPONENT = 709  # exp of the next whole number overflows a float64

_Scores = TypeVar("_Scores", jax.Array, np.ndarray)


def apply_link(link: str | Callable, raw: _Scores) -> _Scores:
    """Predictions for a batch of raw scores. A NumPy batch stays in NumPy, in float64."""
    if callable(link):
        if isinstance(raw, jax.Array):
            return jax.vmap(link)(raw)
        return _apply_in_float64(link, raw)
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


def _apply_in_float64(link: Callable, raw: np.ndarray) -> np.ndarray:
    # Every new shape compiles, so rows are repeated up to a power of two.
    batch = np.resize(raw, (padded(len(raw), steps=1), *raw.shape[1:]))
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        return np.asarray(jax.vmap(link)(batch), np.float64)[: len(raw)]
