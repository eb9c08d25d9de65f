"""The three ways to give a loss."""

from typing import Any

from jaxboost.losses.loss import Loss


def as_loss(loss: Any) -> Loss:
    """A `Loss` from a function, a `Loss`, or the name of a built-in."""
    return loss if isinstance(loss, Loss) else Loss(loss)
