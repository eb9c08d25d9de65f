"""The three ways to give a loss: a function, a `Loss`, or the name of a built-in."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from jaxboost.losses import lookup, vector
from jaxboost.losses.loss import Loss, LossLike

BUILT_INS = lookup.BUILT_INS | vector.BUILT_INS


def built_in(loss: LossLike) -> Callable[..., Loss] | None:
    """The function that makes the built-in, if `loss` is that function or its name."""
    return lookup.find(BUILT_INS, loss)


def is_built_in(loss: Loss) -> bool:
    """Whether the formula is one of this package's."""
    module = getattr(inspect.unwrap(loss.fn), "__module__", "")
    return str(module).startswith(f"{__package__}.")


def as_loss(loss: LossLike, params: Mapping[str, Any] | None = None, **sizes: int) -> Loss:
    """A `Loss` from a function, a `Loss`, or the name of a built-in.

    `params` are a built-in's arguments or any other loss's parameters. A built-in also gets the `sizes` that it names.
    """
    return lookup.resolve(BUILT_INS, loss, dict(params or {}), sizes)
