"""Binary, multiclass and multi-label classification."""

import dataclasses
from typing import Any, ClassVar

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if

from jaxboost import losses
from jaxboost.data.dataset import Dataset
from jaxboost.data.rows import checked_weight
from jaxboost.estimators.base import JaxBoostEstimator
from jaxboost.estimators.binary_check import check_binary_loss
from jaxboost.estimators.targets import class_numbers, find_classes, for_columns, is_bare, label_array
from jaxboost.losses.catalog import as_loss, is_built_in
from jaxboost.losses.links import apply_link
from jaxboost.losses.loss import Loss


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class JaxBoostClassifier(ClassifierMixin, JaxBoostEstimator):
    """Boosted trees for labels. It takes every field of `Config`, and `loss_params`, `max_bins` and `categorical`.

    Attributes:
        loss: None for log loss, a function `fn(raw, y, **named)`, a `Loss`, or the name of a built-in. y reaches it as
            a position in `classes_`. Without a link of its own, `raw` is the log-odds of the second of two classes,
            the softmax logits of more, or the log-odds of each column of a multi-label target.
        class_weight: None, "balanced", or a mapping from labels to weights. It multiplies the rows' weights.
        classes_: The sorted labels, or the numbers of a multi-label target's columns.
        model_: The fitted `Model`.
    """

    class_weight: Any = None

    __metadata_request__predict: ClassVar = {"offset": True}
    __metadata_request__predict_proba: ClassVar = {"offset": True}
    __metadata_request__decision_function: ClassVar = {"offset": True}
    __metadata_request__score: ClassVar = {"offset": True}

    def _learn_targets(self, y: Any, weight: Any) -> np.ndarray:
        labels = label_array(y)
        self._indicator_dtype = labels.dtype if labels.ndim == 2 else None
        if labels.ndim == 2:
            if self.class_weight is not None:
                raise ValueError("class_weight does not apply to a multi-label target. Weigh labels in the loss.")
            self.classes_ = np.arange(labels.shape[1])
            return labels
        self.classes_, numbers = find_classes(labels)
        if len(self.classes_) == 1:
            raise ValueError(f"y has only one class, {self.classes_.tolist()[0]!r}. A classifier needs two or more.")
        self._class_weights = self.class_weight and compute_class_weight(
            self.class_weight, classes=self.classes_, y=labels, sample_weight=checked_weight(weight, len(labels))
        )
        return numbers

    def _encoded(self, y: Any) -> np.ndarray:
        labels = label_array(y)
        return class_numbers(labels, self.classes_) if self._indicator_dtype is None else labels

    def _dataset(self, X: Any, y: Any, weight: Any = None, **named: Any) -> Dataset:
        if self.class_weight:
            weight = self._class_weights[y] * (1 if weight is None else checked_weight(weight, len(y)))
        return super()._dataset(X, y, weight, **named)

    def _check_loss(self, loss: Loss, train: Dataset) -> None:
        check_binary_loss(loss, train.extra)

    def _loss_for(self, y: Any) -> Loss:
        count = max(len(self.classes_), 2)  # an empty y is left for `dataset` to refuse
        if self._indicator_dtype is not None:
            given = "logistic" if self.loss is None else self.loss
            return self._linked(for_columns(given, self.loss_params, count), "sigmoid")
        given = ("softmax" if count > 2 else "logistic") if self.loss is None else self.loss
        loss = as_loss(given, self.loss_params, n_classes=count)
        if loss.fn is losses.ordinal(2).fn and self.classes_.dtype.kind not in "biuf":
            raise ValueError(f"The ordinal loss would order the labels as {self.classes_.tolist()}. Use numbers.")
        if is_bare(given) and count > 2:
            loss = dataclasses.replace(loss, n_outputs=count)
        return self._linked(loss, "sigmoid" if loss.n_outputs is None else "softmax")

    def _linked(self, loss: Loss, default: str) -> Loss:
        """`loss` with a link that gives each class a probability, or for the hinge loss a score."""
        if is_built_in(loss) and loss.inverse_link not in ("sigmoid", "softmax") and self._has_probabilities():
            raise ValueError(f"loss={self.loss!r} is no loss of classes. Use JaxBoostRegressor, or another loss.")
        if loss.inverse_link == "identity" and self._has_probabilities():
            loss = dataclasses.replace(loss, inverse_link=default)
        raw, count = np.zeros((1, loss.n_outputs) if loss.n_outputs else 1), len(self.classes_)
        shape = apply_link(loss.inverse_link, raw).shape[1:]
        if shape != (count,) and (shape or count > 2 or self._indicator_dtype is not None):
            raise ValueError(
                f"y has {count} classes or labels, but the loss predicts {np.prod(shape, dtype=int)} value(s) for a "
                f"row. Use loss=None, or Loss(fn, n_outputs={count})."
            )
        return loss

    def _has_probabilities(self) -> bool:
        return self.loss not in ("hinge", losses.hinge) and getattr(self.loss, "fn", None) is not losses.hinge().fn

    def decision_function(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """Raw scores plus `offset`: (rows,) in favour of the second of two classes, or else (rows, outputs)."""
        raw = np.asarray(self._scores(X, offset), np.float64)
        is_pair = raw.shape[1:] == (2,) == self.classes_.shape and self._indicator_dtype is None
        return raw[:, 1] - raw[:, 0] if is_pair else raw

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """(rows, classes) probabilities. Rows add up to 1, unless the target is multi-label."""
        chances = np.asarray(self._model_for(X).predict(X, offset=offset), np.float64)
        if chances.ndim == 1:
            return np.stack([1 - chances, chances], 1)
        return chances if self._indicator_dtype is not None else chances / chances.sum(1, keepdims=True)

    def predict(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """(rows,) the likeliest label, or (rows, labels) of 0 and 1 for a multi-label target."""
        scores = np.asarray(self._model_for(X).predict(X, offset=offset))
        cut = 0.5 if self._has_probabilities() else 0
        if self._indicator_dtype is not None:
            return (scores > cut).astype(self._indicator_dtype)
        return self.classes_[scores.argmax(1) if scores.ndim == 2 else (scores > cut).astype(int)]

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """The accuracy of the predictions."""
        self._warn_if_left_out(offset=offset)
        return accuracy_score(y, self.predict(X, offset=offset), sample_weight=sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = tags.classifier_tags.multi_label = True
        return tags
