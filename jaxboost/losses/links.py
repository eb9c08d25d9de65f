"""Inverse links: from raw scores to predictions. Several outputs lie along the last axis."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxboost.kernels.layout import padded

NAMES = ("identity", "exp", "expm1", "sigmoid", "softmax", "softplus", "sort")


def apply_link(link: str | Callable, raw: Any) -> Any:
    """Predictions for a batch of raw scores. A NumPy batch stays in NumPy, in float64."""
    if callable(link):
        if isinstance(raw, jax.Array):
            return jax.vmap(link)(raw)
        # Every new shape compiles, so rows are repeated up to a power of two.
        batch = np.resize(raw, (padded(len(raw), steps=1), *raw.shape[1:]))
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            return np.asarray(jax.vmap(link)(batch), np.float64)[: len(raw)]
    xp = raw.__array_namespace__()
    match link:
        case "exp":
            return xp.exp(raw)
        case "expm1":
            return xp.expm1(raw)
        case "sigmoid":
            return jax.nn.sigmoid(raw) if xp is not np else 1 / (1 + np.exp(np.minimum(-raw, 709)))
        case "softmax":
            odds = xp.exp(raw - raw.max(-1, keepdims=True))
            return odds / odds.sum(-1, keepdims=True)
        case "softplus":
            return xp.logaddexp(raw, 0)
        case "sort":
            return xp.sort(raw, axis=-1)
    return raw
