"""A scorer of an estimator's own loss."""

from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRequest

from jaxboost.data.arrays import ColumnLike, TableLike
from jaxboost.estimators.base import JaxBoostEstimator, Rows
from jaxboost.estimators.distribution import JaxBoostDistributionRegressor


class _NegLoss:
    """Minus the weighted mean loss of a fitted estimator, or of a pipeline that ends in one. Higher is better."""

    def __call__(
        self,
        estimator: BaseEstimator,
        X: TableLike,
        y: ColumnLike,
        sample_weight: ColumnLike = None,
        *,
        offset: ColumnLike = None,
        extra: TableLike = None,
        groups: ColumnLike = None,
    ) -> float:
        Rows(X, y, sample_weight, offset, extra, groups).require_aligned()  # before a pipeline drops the index
        while isinstance(estimator, Pipeline):
            if len(estimator) > 1:
                X = estimator[:-1].transform(X)
            estimator = estimator[-1]
        if isinstance(estimator, JaxBoostDistributionRegressor):
            return estimator.log_likelihood(X, y, sample_weight, offset=offset, extra=extra)
        if not isinstance(estimator, JaxBoostEstimator):
            raise TypeError(f"neg_loss scores jaxboost's estimators and their pipelines, not {estimator!r}.")
        rows = Rows(X, y, sample_weight, offset, extra, groups)
        estimator._check_scored(rows, reads_extra=True)
        return -estimator._mean_loss(rows)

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
