"""The three ways to give a loss: a function, a `Loss`, or the name of a built-in."""

import inspect
from collections.abc import Callable
from typing import Any

from jaxboost.losses import binary, counts, regression, survival
from jaxboost.losses.loss import Loss

BUILT_INS: dict[str, Callable[..., Loss]] = {
    name: function
    for family in (regression, counts, binary, survival)
    for name, function in inspect.getmembers(family, inspect.isfunction)
    if function.__module__ == family.__name__ and not name.startswith("_")
}


def as_loss(loss: Any) -> Loss:
    """A `Loss` from a function, a `Loss`, or the name of a built-in."""
    if isinstance(loss, str):
        if loss not in BUILT_INS:
            raise ValueError(f"There is no built-in loss named {loss!r}. There are: {', '.join(sorted(BUILT_INS))}.")
        loss = BUILT_INS[loss]
    if any(loss is function for function in BUILT_INS.values()):
        try:
            return loss()
        except TypeError as error:
            raise TypeError(f"This built-in needs arguments: call jaxboost.losses.{loss.__name__}(...).") from error
    return loss if isinstance(loss, Loss) else Loss(loss)
