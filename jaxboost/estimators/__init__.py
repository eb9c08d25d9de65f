"""scikit-learn estimators, thin over `jaxboost.fit`. This is the only package that imports scikit-learn."""

from jaxboost.estimators.classifier import JaxBoostClassifier
from jaxboost.estimators.distribution import JaxBoostDistributionRegressor
from jaxboost.estimators.ranker import JaxBoostRanker
from jaxboost.estimators.regressor import JaxBoostRegressor
from jaxboost.estimators.scoring import neg_loss

__all__ = ["JaxBoostClassifier", "JaxBoostDistributionRegressor", "JaxBoostRanker", "JaxBoostRegressor", "neg_loss"]
