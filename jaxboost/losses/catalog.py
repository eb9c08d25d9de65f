"""The three ways to give a loss: a function, a `Loss`, or the name of a built-in."""

import dataclasses
import difflib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from jaxboost.losses import binary, counts, distributions, ranking, regression, survival, vector
from jaxboost.losses.loss import Loss

BUILT_INS: dict[str, Callable[..., Loss]] = {
    name: function
    for family in (regression, counts, binary, survival, vector, ranking, distributions)
    for name, function in inspect.getmembers(family, inspect.isfunction)
    if function.__module__ == family.__name__ and not name.startswith("_")
}
# Other libraries' names whose spelling is far from ours, or closest to the wrong one.
_KNOWN_AS = {
    "squared": ("mse", "rmse", "l2", "regression", "squarederror", "squared_error"),
    "absolute": ("mae", "l1", "regression_l1"),
    "logistic": ("binary", "logloss", "log_loss", "cross_entropy"),
    "softmax": ("multiclass", "softprob"),
    "lambdarank": ("ndcg", "map"),
    "quantile": ("pinball",),
}


def built_in(loss: Any) -> Callable[..., Loss] | None:
    """The function that makes the built-in, if `loss` is that function or its name."""
    if not isinstance(loss, str):
        return loss if any(loss is function for function in BUILT_INS.values()) else None
    if loss not in BUILT_INS:
        raise ValueError(f"There is no built-in loss named {loss!r}. {_suggestion(loss)}")
    return BUILT_INS[loss]


def _suggestion(name: str) -> str:
    ours = {own: own for own in BUILT_INS} | {other: own for own, others in _KNOWN_AS.items() for other in others}
    close = difflib.get_close_matches(name.lower().rpartition(":")[2], ours, 1, 0.7)  # XGBoost's are "task:loss"
    return f"Did you mean {ours[close[0]]!r}?" if close else f"There are: {', '.join(sorted(BUILT_INS))}."


def is_built_in(loss: Loss) -> bool:
    """Whether the formula is one of this package's."""
    return str(getattr(inspect.unwrap(loss.fn), "__module__", "")).startswith(f"{__package__}.")


def as_loss(loss: Any, params: Mapping[str, Any] | None = None, **sizes: int) -> Loss:
    """A `Loss` from a function, a `Loss`, or the name of a built-in.

    `params` are a built-in's arguments or any other loss's parameters. A built-in also gets the `sizes` that it names.
    """
    if make := built_in(loss):
        signature = inspect.signature(make)
        arguments = {name: size for name, size in sizes.items() if name in signature.parameters} | dict(params or {})
        try:
            signature.bind(**arguments)
        except TypeError as error:
            call = f"jaxboost.losses.{make.__name__}({', '.join(signature.parameters)})"
            raise TypeError(f"This built-in needs arguments that fit {call}: {error}.") from None
        return make(**arguments)
    loss = loss if isinstance(loss, Loss) else Loss(loss)
    return dataclasses.replace(loss, params={**(loss.params or {}), **params}) if params else loss
