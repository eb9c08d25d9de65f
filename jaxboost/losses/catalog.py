"""The three ways to give a loss: a function, a `Loss`, or the name of a built-in."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from jaxboost.losses import binary, counts, regression, survival
from jaxboost.losses.loss import Loss

BUILT_INS: dict[str, Callable[..., Loss]] = {
    name: function
    for family in (regression, counts, binary, survival)
    for name, function in inspect.getmembers(family, inspect.isfunction)
    if function.__module__ == family.__name__ and not name.startswith("_")
}


def built_in(loss: Any) -> Callable[..., Loss] | None:
    """The function that makes the built-in, if `loss` is that function or its name."""
    if not isinstance(loss, str):
        return loss if any(loss is function for function in BUILT_INS.values()) else None
    if loss not in BUILT_INS:
        raise ValueError(f"There is no built-in loss named {loss!r}. There are: {', '.join(sorted(BUILT_INS))}.")
    return BUILT_INS[loss]


def as_loss(loss: Any, params: Mapping[str, Any] | None = None) -> Loss:
    """A `Loss` from a function, a `Loss`, or the name of a built-in. `params` are a built-in's arguments."""
    if make := built_in(loss):
        signature = inspect.signature(make)
        try:
            signature.bind(**(params or {}))
        except TypeError as error:
            call = f"jaxboost.losses.{make.__name__}({', '.join(signature.parameters)})"
            raise TypeError(f"This built-in needs arguments that fit {call}: {error}.") from None
        return make(**(params or {}))
    loss = loss if isinstance(loss, Loss) else Loss(loss)
    return dataclasses.replace(loss, params={**(loss.params or {}), **params}) if params else loss
