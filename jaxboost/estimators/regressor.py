"""Regression on one target or several."""

import dataclasses
from typing import Any, ClassVar

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags

from jaxboost.estimators.base import JaxBoostEstimator
from jaxboost.estimators.targets import for_columns
from jaxboost.losses.loss import Loss


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class JaxBoostRegressor(RegressorMixin, JaxBoostEstimator):
    """Boosted trees for numbers. It takes every field of `Config`, and `loss_params`, `max_bins` and `categorical`.

    Attributes:
        loss: A function `fn(raw, y, **named)`, a `Loss`, or the name of a built-in. For a (rows, K) target, a built-in
            of one score is summed over the columns, and a bare function gets K scores and has its result summed.
        model_: The fitted `Model`.
    """

    loss: Any = "squared"

    __metadata_request__predict: ClassVar = {"offset": True}
    __metadata_request__score: ClassVar = {"offset": True}

    def _loss_for(self, y: Any) -> Loss:
        columns = np.shape(y)[1:2] if hasattr(y, "shape") else np.asarray(y, object).shape[1:2]
        if columns > (1,):
            return for_columns(self.loss, self.loss_params, *columns)
        return super()._loss_for(y)

    def predict(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """(rows,) or (rows, outputs) float64: the loss's inverse link of the raw score plus `offset`."""
        return np.asarray(self._model_for(X).predict(X, offset=offset), np.float64)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """R² of the predictions. If they are not one for each target, as with `quantiles`, minus the mean loss."""
        self._warn_if_left_out(offset=offset)
        predictions = self.predict(X, offset=offset)
        if predictions.size != np.asarray(y).size:
            return -self._mean_loss(X, y, sample_weight, offset)
        return r2_score(y, predictions, sample_weight=sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
