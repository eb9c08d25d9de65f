"""A scorer of an estimator's own loss. scikit-learn's scorers call `predict(X)`, so they never see an offset."""

from typing import Any

from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRequest

from jaxboost.estimators.base import JaxBoostEstimator
from jaxboost.estimators.distribution import JaxBoostDistributionRegressor


class _NegLoss:
    """Minus the weighted mean loss of a fitted estimator, or of a pipeline that ends in one. Higher is better."""

    def __call__(
        self,
        estimator: Any,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        extra: Any = None,
        groups: Any = None,
    ) -> float:
        while isinstance(estimator, Pipeline):
            X, estimator = estimator[:-1].transform(X) if len(estimator) > 1 else X, estimator[-1]
        if isinstance(estimator, JaxBoostDistributionRegressor):
            return estimator.log_likelihood(X, y, sample_weight, offset=offset, extra=extra)
        if not isinstance(estimator, JaxBoostEstimator):
            raise TypeError(f"neg_loss scores jaxboost's estimators and their pipelines, not {estimator!r}.")
        estimator._warn_if_left_out(offset=offset, extra=extra)
        return -estimator._mean_loss(X, y, sample_weight, offset, extra=extra, groups=groups)

    def get_metadata_routing(self) -> MetadataRequest:
        request = MetadataRequest(owner=repr(self))
        for name in ("sample_weight", "offset", "extra", "groups"):
            request.score.add_request(param=name, alias=True)
        return request

    def _accept_sample_weight(self) -> bool:
        """scikit-learn 1.9 and 1.10 ask this of each scorer in a dict of them, when routing is off."""
        return True

    def __repr__(self) -> str:
        return "neg_loss"


neg_loss = _NegLoss()
