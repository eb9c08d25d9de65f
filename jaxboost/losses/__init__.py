"""Losses: the `Loss` type, its derivatives, and the built-ins. A built-in is a formula like any user's."""

from jaxboost.losses.binary import focal, hinge, logistic
from jaxboost.losses.catalog import as_loss
from jaxboost.losses.counts import gamma, negative_binomial, poisson, tweedie
from jaxboost.losses.derivatives import derivatives
from jaxboost.losses.loss import Domain, Loss
from jaxboost.losses.regression import (
    absolute,
    expectile,
    huber,
    log_cosh,
    mape,
    pseudo_huber,
    quantile,
    squared,
    squared_log_error,
)
from jaxboost.losses.survival import aft
