"""Regression on one target or several."""

import dataclasses
from typing import ClassVar

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from jaxboost.data.arrays import Array, ColumnLike, TableLike
from jaxboost.estimators.base import JaxBoostEstimator, LossLike, Rows
from jaxboost.estimators.targets import for_columns, r_squared
from jaxboost.losses.loss import Loss


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class JaxBoostRegressor(RegressorMixin, JaxBoostEstimator):
    """Boosted trees for numbers. It takes every field of `Config`, and those of `JaxBoostEstimator`.

    Attributes:
        loss: A function `fn(raw, y, **named)`, a `Loss`, or the name of a built-in. For a (rows, K) target, a built-in
            of one score is summed over the columns, and a bare function gets K scores and has its result summed.
        model_: The fitted `Model`.
    """

    loss: LossLike = "squared"

    __metadata_request__predict: ClassVar = {"offset": True, "extra": False}
    __metadata_request__score: ClassVar = {"offset": True}

    def _loss_for(self, y: Array) -> Loss:
        if y.ndim > 1 and y.shape[1] > 1:
            return for_columns(self.loss, self.loss_params, y.shape[1])
        return super()._loss_for(y)

    def predict(self, X: TableLike, *, offset: ColumnLike = None, extra: TableLike = None) -> np.ndarray:
        """(rows,) or (rows, outputs) float64: the loss's inverse link of the raw score plus the offset.

        `extra` has the columns that the link names, unless they are among `extra_columns`.
        """
        return self._predictions(X, offset, extra)

    def score(
        self, X: TableLike, y: ColumnLike, sample_weight: ColumnLike = None, *, offset: ColumnLike = None
    ) -> float:
        """R² of the predictions. If they are not one for each target, as with `quantiles`, minus the mean loss."""
        rows = Rows(X, y, sample_weight, offset)
        self._check_scored(rows)
        predictions = self.predict(X, offset=offset)
        targets = self._encoded(y, sample_weight)
        if predictions.size != targets.size:
            return -self._mean_loss(rows)
        return r_squared(targets, predictions, sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
