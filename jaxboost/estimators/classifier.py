"""Binary, multiclass and multi-label classification."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import ClassVar

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.metaestimators import available_if

from jaxboost import losses
from jaxboost.data.arrays import Array, ColumnLike, TableLike
from jaxboost.data.dataset import Dataset
from jaxboost.data.rows import checked_scores, checked_weight
from jaxboost.data.schema import listed
from jaxboost.estimators import targets
from jaxboost.estimators.base import JaxBoostEstimator, Rows
from jaxboost.estimators.binary_check import check_binary_loss
from jaxboost.losses.catalog import as_loss, is_built_in
from jaxboost.losses.links import apply_link, named_arguments
from jaxboost.losses.loss import Loss
from jaxboost.model.model import Model


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class JaxBoostClassifier(ClassifierMixin, JaxBoostEstimator):
    """Boosted trees for labels. It takes every field of `Config`, and those of `JaxBoostEstimator`.

    Attributes:
        loss: None for log loss, a function `fn(raw, y, **named)`, a `Loss`, or the name of a built-in. y reaches it as
            a position in `classes_`. Without a link of its own, `raw` is the log-odds of the second of two classes,
            the softmax logits of more, or the log-odds of each column of a multi-label target.
        class_weight: None, "balanced", or a mapping from labels to weights. It multiplies the rows' weights.
        classes_: The sorted labels, or the numbers of a multi-label target's columns.
        model_: The fitted `Model`.
    """

    class_weight: str | Mapping[Hashable, float] | None = None

    __metadata_request__predict: ClassVar = {"offset": True}
    __metadata_request__predict_proba: ClassVar = {"offset": True}
    __metadata_request__decision_function: ClassVar = {"offset": True}
    __metadata_request__score: ClassVar = {"offset": True}

    @property
    def _is_multi_label(self) -> bool:
        return self._indicator_dtype is not None

    def _learn_targets(self, y: ColumnLike, weight: ColumnLike, init_model: Model | None) -> np.ndarray:
        labels = targets.label_array(y)
        known = None if init_model is None else init_model.classes
        if labels.ndim == 2:
            return self._learn_indicators(labels, known)
        self._indicator_dtype: np.dtype | None = None
        is_live = targets.live_rows(weight, len(labels))
        if known is None:
            self.classes_, numbers = targets.find_classes(labels, is_live)
        else:
            numbers = targets.class_numbers(labels, known, is_live)
            if (row := _first_unknown(numbers, is_live)) is not None:
                raise ValueError(
                    f"Row {row} of y has the label {labels.tolist()[row]!r}, but init_model has only the classes "
                    f"{listed(known)}. A model cannot gain a class: drop those rows, or fit a new model."
                )
            self.classes_ = targets.restored_classes(known, labels, is_live)
        if len(self.classes_) == 1:
            raise ValueError(f"y has only one class, {self.classes_.tolist()[0]!r}. A classifier needs two or more.")
        numbers = np.maximum(numbers, 0)  # a row without a class has no weight, so any will do
        if self.class_weight:
            self._class_weights = self._weights_of_classes(numbers, checked_weight(weight, len(labels)))
        return numbers

    def _learn_indicators(self, labels: np.ndarray, known: tuple[Hashable, ...] | None) -> np.ndarray:
        if self.class_weight is not None:
            raise ValueError("class_weight does not apply to a multi-label target. Weigh labels in the loss.")
        if known is not None:
            raise ValueError(f"y has a column for each label, but init_model chooses one of {listed(known)}.")
        self._indicator_dtype = np.dtype(int) if labels.dtype == object else labels.dtype
        self.classes_ = np.arange(labels.shape[1])
        return labels

    def _weights_of_classes(self, numbers: np.ndarray, weight: Array | None) -> np.ndarray:
        """(classes,) factors. "balanced" evens out the classes that have weight here, and leaves the others at 1."""
        if self.class_weight != "balanced":
            return compute_class_weight(self.class_weight, classes=self.classes_, y=self.classes_[numbers])
        totals = np.bincount(numbers, weight, len(self.classes_))
        is_present = totals > 0
        factors = np.ones(len(totals))
        factors[is_present] = totals.sum() / (is_present.sum() * totals[is_present])
        return factors

    def _encoded(self, y: ColumnLike, weight: ColumnLike) -> np.ndarray:
        labels = targets.label_array(y)
        if self._is_multi_label:
            return labels
        is_live = targets.live_rows(weight, len(labels))
        known = targets.stored_labels(self.classes_)
        numbers = targets.class_numbers(labels, known, is_live)
        if (row := _first_unknown(numbers, is_live)) is not None:
            raise ValueError(
                f"The held-out label {labels.tolist()[row]!r} in row {row} is not among the training labels: "
                f"{listed(self.classes_.tolist())}."
            )
        return np.maximum(numbers, 0)

    def _labelled(self, model: Model) -> Model:
        if self._is_multi_label:
            return model
        return dataclasses.replace(model, classes=targets.stored_labels(self.classes_))

    def _weight(self, rows: Rows) -> ColumnLike:
        if not self.class_weight:
            return rows.sample_weight
        factors = self._class_weights[rows.y]
        if rows.sample_weight is None:
            return factors
        return factors * np.asarray(checked_weight(rows.sample_weight, len(factors)))

    def _check_loss(self, loss: Loss, train: Dataset) -> None:
        check_binary_loss(loss, train.extra)

    def _loss_for(self, y: Array) -> Loss:
        count = max(len(self.classes_), 2)  # an empty y is left for `dataset` to refuse
        given = self.loss
        if given is None:
            given = "logistic" if count == 2 or self._is_multi_label else "softmax"
        if self._is_multi_label:
            return self._linked(targets.for_columns(given, self.loss_params, count), "sigmoid")
        loss = as_loss(given, self.loss_params, n_classes=count)
        if loss.fn is losses.ordinal(2).fn and self.classes_.dtype.kind not in "biuf":
            raise ValueError(f"The ordinal loss would order the labels as {self.classes_.tolist()}. Use numbers.")
        if targets.is_bare(given) and count > 2:
            loss = dataclasses.replace(loss, n_outputs=count)
        return self._linked(loss, "sigmoid" if loss.n_outputs is None else "softmax")

    def _linked(self, loss: Loss, default: str) -> Loss:
        """`loss` with a link that gives each class a probability, or for the hinge loss a score."""
        if is_built_in(loss) and loss.inverse_link not in ("sigmoid", "softmax") and self._has_probabilities():
            raise ValueError(f"loss={self.loss!r} is no loss of classes. Use JaxBoostRegressor, or another loss.")
        if loss.inverse_link == "identity" and self._has_probabilities():
            loss = dataclasses.replace(loss, inverse_link=default)
        count = len(self.classes_)
        one_score = np.zeros((1, loss.n_outputs) if loss.n_outputs else 1)
        params = loss.params or {}
        columns = [name for name, is_needed in named_arguments(loss.inverse_link).items() if is_needed]
        one_row = {name: np.zeros(1) for name in columns if name not in params}
        shape = apply_link(loss.inverse_link, one_score, params, one_row).shape[1:]
        is_binary = shape == () and count <= 2 and not self._is_multi_label
        if shape != (count,) and not is_binary:
            raise ValueError(
                f"y has {count} classes or labels, but the loss predicts {np.prod(shape, dtype=int)} value(s) for a "
                f"row. Use loss=None, or Loss(fn, n_outputs={count})."
            )
        return loss

    def _has_probabilities(self) -> bool:
        return self.loss not in ("hinge", losses.hinge) and getattr(self.loss, "fn", None) is not losses.hinge().fn

    def decision_function(self, X: TableLike, *, offset: ColumnLike = None) -> np.ndarray:
        """Raw scores plus the offset: (rows,) in favour of the second of two classes, or else (rows, outputs)."""
        raw = self._scores(X, offset)
        is_pair = raw.shape[1:] == (2,) and len(self.classes_) == 2 and not self._is_multi_label
        return raw[:, 1] - raw[:, 0] if is_pair else raw

    @available_if(_has_probabilities)
    def predict_proba(self, X: TableLike, *, offset: ColumnLike = None) -> np.ndarray:
        """(rows, classes) probabilities. Rows add up to 1, unless the target is multi-label."""
        probabilities = self._predictions(X, offset)
        if probabilities.ndim == 1:
            return np.stack([1 - probabilities, probabilities], 1)
        return probabilities if self._is_multi_label else probabilities / probabilities.sum(1, keepdims=True)

    def predict(self, X: TableLike, *, offset: ColumnLike = None) -> np.ndarray:
        """(rows,) the likeliest label, or (rows, labels) of 0 and 1 for a multi-label target."""
        predictions = self._predictions(X, offset)
        cut = 0.5 if self._has_probabilities() else 0
        if self._is_multi_label:
            return (predictions > cut).astype(self._indicator_dtype)
        if predictions.ndim == 2:
            return self.classes_[predictions.argmax(1)]
        return self.classes_[(predictions > cut).astype(int)]

    def score(
        self, X: TableLike, y: ColumnLike, sample_weight: ColumnLike = None, *, offset: ColumnLike = None
    ) -> float:
        """The accuracy of the predictions."""
        self._check_scored(Rows(X, y, sample_weight, offset))
        predicted = self.predict(X, offset=offset)
        labels = targets.label_array(y)
        if len(labels) != len(predicted):
            raise ValueError(f"y has {len(labels)} rows, but X has {len(predicted)}.")
        weight = checked_weight(sample_weight, len(labels))
        is_live = targets.live_rows(weight, len(labels))
        if self._is_multi_label:
            labels = checked_scores(labels, "y", len(labels), weight)[is_live]
        else:
            classes, numbers = targets.find_classes(labels, is_live)
            labels = classes[numbers[is_live]]
        live_weight = None if weight is None else np.asarray(weight)[is_live]
        return accuracy_score(labels, predicted[is_live], sample_weight=live_weight)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        if hasattr(self, "model_") and self.model_.classes is None:  # pickled by version 0.1.0
            self.model_ = self._labelled(self.model_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.classifier_tags.multi_label = True
        return tags


def _first_unknown(numbers: np.ndarray, is_live: np.ndarray) -> int | None:
    """The first live row whose label is no class."""
    rows = np.flatnonzero((numbers == targets.MISSING) & is_live)
    return int(rows[0]) if len(rows) else None
