"""The numbers of a Config, as arrays. Changing one compiles nothing that holds the loss or grows a tree."""

from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxboost.choice import Choice
from jaxboost.config import Config
from jaxboost.trees import feature_reuse

AUTOMATIC = -1.0  # a penalty of None
ENDLESS_PATIENCE = np.iinfo(np.int32).max
_SHARES = ("subsample", "colsample_bytree", "colsample_bylevel")
_PENALTIES = ("reg_lambda", "reg_alpha", "leaf_penalty", "min_child_weight", "feature_reuse_penalty")


class GivenPenalties(NamedTuple):
    reg_lambda: jax.Array
    reg_alpha: jax.Array
    leaf_penalty: jax.Array
    min_child_weight: jax.Array


class Settings(NamedTuple):
    """The fields are those of `Config`, but for the last four.

    Attributes:
        learning_rate: Under a schedule, each round sets it.
        step: None, or the (outputs,) step of a `Choice`.
        seed: `random_state`.
        patience: `early_stopping_rounds`, or more rounds than a fit can have.
        in_range: Whether the traced numbers are valid. `Config` has checked the others.
    """

    learning_rate: jax.Array
    penalties: GivenPenalties
    feature_reuse_penalty: jax.Array
    subsample: jax.Array
    colsample_bytree: jax.Array
    colsample_bylevel: jax.Array
    intercept: jax.Array | None
    step: jax.Array | None
    seed: jax.Array
    patience: jax.Array
    in_range: jax.Array

    @classmethod
    def of(cls, config: Config, outputs: int, dtype: np.dtype) -> "Settings":
        for name in ("learning_rate", *_PENALTIES, *_SHARES, "random_state"):
            if np.ndim(getattr(config, name)):
                raise ValueError(f"{name} must be one number. To fit a batch of settings, map over them with jax.vmap.")

        def number(name: str, default: float = AUTOMATIC) -> jax.Array:
            value = getattr(config, name)
            return _as(default if value is None else value, dtype)

        step = config.method.step if isinstance(config.method, Choice) else None
        is_auto = config.method == "auto" or isinstance(config.method, Choice)
        return cls(
            learning_rate=_as(0, dtype) if callable(config.learning_rate) else number("learning_rate"),
            penalties=GivenPenalties(*map(number, GivenPenalties._fields)),
            feature_reuse_penalty=number("feature_reuse_penalty", feature_reuse.DEFAULT_PENALTY if is_auto else 0),
            subsample=number("subsample"),
            colsample_bytree=number("colsample_bytree"),
            colsample_bylevel=number("colsample_bylevel"),
            intercept=None if config.intercept is None else _for_outputs("intercept", number("intercept"), outputs),
            step=None if step is None else _for_outputs("step", _as(np.asarray(step), dtype), outputs),
            seed=_as(config.random_state, np.uint32),
            patience=_as(config.early_stopping_rounds or ENDLESS_PATIENCE, np.int32),
            in_range=_as(_in_range(config), bool),
        )


def _as(value: ArrayLike, dtype: type | np.dtype) -> jax.Array:
    """A tracer stays one. Anything else becomes a NumPy array, which compiles nothing."""
    return value.astype(dtype) if isinstance(value, jax.core.Tracer) else np.asarray(value, dtype)  # type: ignore[return-value]


def _for_outputs(name: str, value: jax.Array, outputs: int) -> jax.Array:
    if value.shape not in ((), (outputs,)):
        raise ValueError(f"{name} must be a number or {outputs} of them, but has shape {value.shape}.")
    return value * np.ones(outputs, value.dtype)


def _in_range(config: Config) -> ArrayLike:
    in_range: ArrayLike = True
    for name in ("learning_rate", *_PENALTIES, *_SHARES):
        value = getattr(config, name)
        if isinstance(value, jax.core.Tracer):
            is_high_enough = value >= 0 if name in _PENALTIES else value > 0
            is_low_enough = value <= 1 if name in _SHARES else value < np.inf
            in_range &= is_high_enough & is_low_enough
    return in_range
