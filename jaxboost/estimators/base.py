"""What every estimator shares: its parameters, and the way from scikit-learn's arguments to `jaxboost.fit`."""

import dataclasses
import inspect
import numbers
import warnings
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted

from jaxboost.boosting.fit import fit, init
from jaxboost.config import Config
from jaxboost.data.dataset import Dataset, dataset
from jaxboost.estimators.foreign import explains_foreign, refuse_foreign
from jaxboost.explain import importances
from jaxboost.losses.catalog import as_loss
from jaxboost.losses.formula import taken_names
from jaxboost.losses.loss import Loss
from jaxboost.model.model import Model

_CONFIG = {field.name: (field.type, field.default) for field in dataclasses.fields(Config)}
_ConfigFields: Any = dataclasses.make_dataclass(
    "_ConfigFields", [(name, *field) for name, field in _CONFIG.items()], kw_only=True, eq=False, repr=False
)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class JaxBoostEstimator(_ConfigFields, BaseEstimator):
    """Takes every field of `Config`, and those below. A subclass is a dataclass like this one.

    Attributes:
        loss: A function `fn(raw, y, **named)`, a `Loss`, or the name of a built-in.
        loss_params: The arguments of a built-in, or the `params` of any other loss.
        max_bins, categorical: As in `dataset`.
        model_: The fitted `Model`.
    """

    loss: Any = None
    loss_params: Mapping[str, Any] | None = None
    max_bins: int | None = 255
    categorical: Any = None

    # Routed columns can only be meant for this estimator, except `groups`, which is most often the splitter's.
    __metadata_request__fit: ClassVar = {"offset": True, "extra": True, "groups": False}

    def __new__(cls, *_: Any, **settings: Any) -> Self:
        # `__init__` cannot give the hints: scikit-learn reads the parameters from its signature.
        refuse_foreign(settings.keys() - inspect.signature(cls.__init__).parameters.keys())
        return super().__new__(cls)

    def set_params(self, **params: Any) -> Self:
        refuse_foreign(params.keys() - vars(self).keys(), ValueError)
        return super().set_params(**params)

    @explains_foreign
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        extra: Any = None,
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        offset_val: Any = None,
        extra_val: Any = None,
        groups_val: Any = None,
        init_model: Model | None = None,
        callback: Callable[[Model], Any] | None = None,
    ) -> Self:
        """Boost trees. The arguments are those of `jaxboost.dataset` and `jaxboost.fit`.

        Those that end in `_val` make the validation set. No rows are held out unless it is given.
        """
        self.__dict__.pop("model_", None)  # a fit that fails must not leave old trees beside new classes
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        held_out = {"offset": offset_val, "extra": extra_val, "groups": groups_val}
        if any(part is not None for part in (X_val, y_val, sample_weight_val, *held_out.values())):
            if X_val is None or y_val is None:
                raise ValueError("A validation set needs both X_val and y_val.")
        elif self.early_stopping_rounds:
            raise ValueError("early_stopping_rounds needs a validation set: fit(X, y, X_val=..., y_val=...).")
        if init_model is not None and not isinstance(init_model, Model):
            raise TypeError(
                f"init_model must be a Model, as an estimator's model_ is, not {type(init_model).__name__}."
            )
        config = self._config()
        y = self._learn_targets(y, sample_weight)
        loss = self._loss_for(y)
        train = self._dataset(X, y, sample_weight, offset=offset, extra=extra, groups=groups, like=init_model)
        valid = None
        if X_val is not None:
            valid = self._dataset(X_val, self._encoded(y_val), sample_weight_val, **held_out, like=train)
        self._check_loss(loss, train)
        self._fitted_with = {"offset": offset is not None, "extra": _takes_any(loss, train.extra)}
        if train.extra and not self._fitted_with["extra"]:
            warnings.warn(
                f"The loss takes none of the extra columns {list(train.extra)}, so they have no effect. A column "
                "reaches the loss's argument of the same name. For an exposure, pass offset=np.log(exposure).",
                stacklevel=3,
            )
        self.model_ = fit(loss, train, config, valid=valid, init_model=init_model, callback=callback, progress=False)
        return self

    def _learn_targets(self, y: Any, weight: Any) -> Any:
        """Keep what must be known of the training targets, and return them as the loss sees them."""
        return y

    def _encoded(self, y: Any) -> Any:
        """Targets other than those of training, as the loss sees them."""
        return y

    def _loss_for(self, y: Any) -> Loss:
        return as_loss(self.loss, self.loss_params)

    def _check_loss(self, loss: Loss, train: Dataset) -> None:
        """Refuse a loss that `jaxboost.fit` would take, but that does not suit this estimator."""

    def _config(self) -> Config:
        settings = {name: getattr(self, name) for name in _CONFIG}
        if not isinstance(self.random_state, numbers.Integral):
            settings["random_state"] = int(check_random_state(self.random_state).randint(2**31 - 1))
        return Config(**settings)

    def _dataset(self, X: Any, y: Any, weight: Any = None, **named: Any) -> Dataset:
        """`dataset`, with this estimator's bins and categories."""
        if isinstance(X, np.ndarray) and (X.dtype.kind == "c" or not X.size):
            check_array(X)  # refuses it in the words that scikit-learn's tools expect
        extra = named.get("extra")
        if isinstance(extra, Mapping) and any(np.shape(column)[:1] > (len(y),) for column in extra.values()):
            raise ValueError(
                f"extra has more rows than the {len(y)} of y. Cross-validation does not slice a dict: "
                "pass extra as a data frame or a structured array."
            )
        return dataset(X, y, weight=weight, categorical=self.categorical, max_bins=self.max_bins, **named)

    def _model_for(self, X: Any) -> Model:
        """`model_`, once X is known to be as wide as in training. A frame is left to be matched by name."""
        check_is_fitted(self)
        shape: tuple = X.shape if isinstance(X, np.ndarray) else ()
        features = self.n_features_in_
        if len(shape) == 2 and shape[1] != features:
            raise ValueError(
                f"X has {shape[1]} features, but {type(self).__name__} is expecting {features} features as input."
            )
        return self.model_

    def _scores(self, X: Any, offset: Any) -> Any:
        return self._model_for(X).predict_raw(X, offset=offset)

    def _mean_loss(self, X: Any, y: Any, weight: Any, offset: Any, **named: Any) -> float:
        """The loss that these rows would have as a validation set."""
        raw = self._scores(X, offset)
        data = self._dataset(X, self._encoded(y), weight, offset=raw, like=self.model_, **named)
        with jax.enable_x64(True):  # `init` does not change precision by itself, as `fit` does
            return float(init(self._loss_for(data.y), data, Config(intercept=0, backend=self.backend)).losses["train"])

    def _warn_if_left_out(self, **columns: Any) -> None:
        """A search passes these to `fit` but, without routing, not to the scorer. It would pick the wrong model."""
        check_is_fitted(self)
        for name, column in columns.items():
            if column is None and self._fitted_with[name]:
                warnings.warn(
                    f"The model was fitted with {name}= but is scored without it, so the score misleads. Pass {name}=. "
                    "In a search or cross-validation, call sklearn.set_config(enable_metadata_routing=True) first.",
                    stacklevel=3,
                )

    def apply(self, X: Any) -> np.ndarray:
        """The leaf that each row reaches: (rows, rounds), or (rows, rounds, outputs) with a tree per output."""
        return np.asarray(self._model_for(X).apply(X))

    @property
    def n_features_in_(self) -> int:
        return len(self.model_.columns)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """(features,) the training columns' names, if they are all text."""
        names = [column.name for column in self.model_.columns]
        if not all(isinstance(name, str) for name in names):
            raise AttributeError("The training columns had no names, or not all of them were text.")
        return np.array(names, object)

    @property
    def feature_importances_(self) -> np.ndarray:
        """(features,) each feature's share of the total gain; zeros if no tree has a split."""
        check_is_fitted(self)
        gain = importances(self.model_)
        return gain / (gain.sum() or 1)

    @property
    def n_iter_(self) -> int:
        """The rounds that predictions use. After early stopping, that is the best round."""
        return self.model_.n_rounds

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.target_tags.required = True
        return tags


def _takes_any(loss: Loss, columns: Mapping[str, Any]) -> bool:
    functions = (loss.fn, 2), (loss.curvature, 2), (loss.domain and loss.domain.holds, 1)
    return bool(columns) and any(taken_names(fn, positional, columns) for fn, positional in functions if fn)
