"""Losses: the `Loss` type, its derivatives, and the built-ins. A built-in is a formula like any user's."""

from jaxboost.losses.binary import focal, hinge, logistic
from jaxboost.losses.catalog import as_loss
from jaxboost.losses.counts import gamma, negative_binomial, poisson, tweedie
from jaxboost.losses.derivatives import derivatives
from jaxboost.losses.distributions import (
    beta_nll,
    gamma_nll,
    laplace_nll,
    log_normal_nll,
    negative_binomial_nll,
    normal_nll,
    student_t_nll,
    weibull_nll,
    zero_inflated_poisson_nll,
)
from jaxboost.losses.loss import Domain, Loss
from jaxboost.losses.ranking import lambdarank, listwise, pairwise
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
from jaxboost.losses.survival import aft, cox
from jaxboost.losses.vector import multi_label, multi_target, ordinal, quantiles, softmax

__all__ = [
    "Domain",
    "Loss",
    "absolute",
    "aft",
    "as_loss",
    "beta_nll",
    "cox",
    "derivatives",
    "expectile",
    "focal",
    "gamma",
    "gamma_nll",
    "hinge",
    "huber",
    "lambdarank",
    "laplace_nll",
    "listwise",
    "log_cosh",
    "log_normal_nll",
    "logistic",
    "mape",
    "multi_label",
    "multi_target",
    "negative_binomial",
    "negative_binomial_nll",
    "normal_nll",
    "ordinal",
    "pairwise",
    "poisson",
    "pseudo_huber",
    "quantile",
    "quantiles",
    "softmax",
    "squared",
    "squared_log_error",
    "student_t_nll",
    "tweedie",
    "weibull_nll",
    "zero_inflated_poisson_nll",
]
