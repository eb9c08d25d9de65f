"""Losses: the `Loss` type, its derivatives, and the built-ins."""

from jaxboost.losses.catalog import as_loss
from jaxboost.losses.derivatives import derivatives
from jaxboost.losses.loss import Domain, Loss

__all__ = ["Domain", "Loss", "as_loss", "derivatives"]
