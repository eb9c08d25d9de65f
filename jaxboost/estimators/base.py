"""What every estimator shares: its parameters, and the way from scikit-learn's arguments to `jaxboost.fit`."""

import copy
import dataclasses
import inspect
import numbers
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted

from jaxboost.boosting.by_hand import init
from jaxboost.config import Config
from jaxboost.data.alignment import require_aligned
from jaxboost.data.arrays import Array, ColumnLike, TableLike, as_numpy
from jaxboost.data.dataset import Dataset, dataset
from jaxboost.data.groups import group_numbers
from jaxboost.data.messages import warn
from jaxboost.data.records import as_table
from jaxboost.data.rows import as_numbers
from jaxboost.data.tables import Selection
from jaxboost.estimators.foreign import explains_foreign, refuse_foreign
from jaxboost.estimators.persistence import Persistent
from jaxboost.estimators.side_columns import ExtraColumns, OffsetColumn, Parts, SideColumns
from jaxboost.explain import importances
from jaxboost.fork import require_unforked
from jaxboost.losses.catalog import as_loss
from jaxboost.losses.links import named_arguments
from jaxboost.losses.loss import Loss, LossLike
from jaxboost.losses.unread import read_names
from jaxboost.model.model import Model
from jaxboost.selection.fit import fit
from jaxboost.selection.folds import Folds, Splitter
from jaxboost.selection.metrics import Metrics
from jaxboost.selection.monitored import Callback

_CONFIG_NAMES = [field.name for field in dataclasses.fields(Config)]
_ConfigFields: Any = dataclasses.make_dataclass(
    "_ConfigFields",
    [(field.name, field.type, field.default) for field in dataclasses.fields(Config)],
    kw_only=True,
    eq=False,
    repr=False,
)


class Rows(NamedTuple):
    """A set of rows, as the user passed it."""

    X: TableLike
    y: ColumnLike
    sample_weight: ColumnLike = None
    offset: ColumnLike = None
    extra: TableLike = None
    groups: ColumnLike = None

    def require_aligned(self, suffix: str = "") -> None:
        require_aligned(**{name + suffix: argument for name, argument in self._asdict().items()})


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class JaxBoostEstimator(_ConfigFields, Persistent):
    """Takes every field of `Config`, and those below. A subclass is a dataclass like this one.

    Attributes:
        n_estimators: By default "auto", which chooses the rounds and the other open settings on held-out rows.
        loss: A function `fn(raw, y, **named)`, a `Loss`, or the name of a built-in.
        loss_params: The arguments of a built-in, or the `params` of any other loss.
        max_bins, categorical: As in `dataset`.
        offset_column: The column of X that is added to the raw score, in `fit` and `predict` alike, or a list with
            one for each output. It is no feature.
        extra_columns: The columns of X that reach the loss by name, or a dict from those names to columns. They are
            no features.
        eval_metric: The `metrics` of `jaxboost.fit`.
        cv: The folds of an automatic fit: a number, a splitter, or pairs of row indices. None suits them to the table.
        mesh: Devices to spread the training rows over, as in `dataset`.
        model_: The fitted `Model`.
    """

    n_estimators: int | Literal["auto"] = "auto"
    loss: LossLike = None  # type: ignore[assignment]  # for the subclasses that take None to mean their default
    loss_params: Mapping[str, Array] | None = None
    max_bins: int | None = 255
    categorical: Selection = None
    offset_column: OffsetColumn = None
    extra_columns: ExtraColumns = None
    eval_metric: Metrics = None
    cv: Folds | None = None
    mesh: Mesh | None = None

    _side_columns = None  # the `SideColumns` of a fit with `offset_column` or `extra_columns`

    # Routed columns can only be meant for this estimator, except `groups`, which is most often the splitter's.
    __metadata_request__fit: ClassVar = {"offset": True, "extra": True, "groups": False}

    def __new__(cls, *_: object, **settings: object) -> Self:
        # `__init__` cannot give the hints: scikit-learn reads the parameters from its signature.
        refuse_foreign(settings.keys() - inspect.signature(cls.__init__).parameters.keys())
        return super().__new__(cls)

    def set_params(self, **params: object) -> Self:
        refuse_foreign(params.keys() - vars(self).keys(), ValueError)
        return super().set_params(**params)

    def __sklearn_clone__(self) -> Self:
        """Devices cannot be copied, so clones share the mesh."""
        without_mesh = copy.copy(self).set_params(mesh=None)
        return super(JaxBoostEstimator, without_mesh).__sklearn_clone__().set_params(mesh=self.mesh)

    @explains_foreign
    def fit(
        self,
        X: TableLike,
        y: ColumnLike,
        sample_weight: ColumnLike = None,
        *,
        offset: ColumnLike = None,
        extra: TableLike = None,
        groups: ColumnLike = None,
        X_val: TableLike = None,
        y_val: ColumnLike = None,
        sample_weight_val: ColumnLike = None,
        offset_val: ColumnLike = None,
        extra_val: TableLike = None,
        groups_val: ColumnLike = None,
        init_model: Model | None = None,
        callback: Callback | None = None,
    ) -> Self:
        """Boost trees. The arguments are those of `jaxboost.dataset` and `jaxboost.fit`.

        Those that end in `_val` make the validation set, which takes the place of folds and is never trained on.
        """
        rows = Rows(X, y, sample_weight, offset, extra, groups)
        self._begin_fit(rows)
        valid_rows = self._validation_rows(Rows(X_val, y_val, sample_weight_val, offset_val, extra_val, groups_val))
        if init_model is not None and not isinstance(init_model, Model):
            raise TypeError(
                f"init_model must be a Model, as an estimator's model_ is, not {type(init_model).__name__}."
            )
        config = self._config()
        targets = self._learn_targets(y, sample_weight, init_model)
        loss = self._loss_for(targets)
        train = self._dataset(rows._replace(y=targets), like=init_model)
        valid = None
        if valid_rows is not None:
            valid = self._dataset(valid_rows._replace(y=self._encoded(y_val, sample_weight_val)), like=train)
        self._check_loss(loss, train)
        self._remember_arguments(rows, loss, train)
        watcher = None if callback is None else lambda model: callback(self._labelled(model))
        try:
            model = fit(
                loss,
                train,
                config,
                valid=valid,
                metrics=self.eval_metric,
                cv=self._folds_for(X, train, groups) if config.is_automatic else None,
                init_model=init_model,
                callback=watcher,
                progress=None if config.is_automatic else False,
            )
        except KeyboardInterrupt as interrupt:
            if getattr(interrupt, "model", None) is not None:
                interrupt.model = self._labelled(interrupt.model)  # type: ignore[attr-defined]
            raise
        self.model_ = self._labelled(model)
        return self

    def _begin_fit(self, rows: Rows) -> None:
        require_unforked()
        self.__dict__.pop("model_", None)  # a fit that fails must not leave old trees beside new classes or columns
        if rows.y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        if isinstance(rows.X, np.ndarray) and (rows.X.dtype.kind == "c" or not rows.X.size):
            check_array(rows.X)  # refuses it in the words that scikit-learn's tools expect
        rows.require_aligned()
        self._side_columns = None
        if self.offset_column is not None or self.extra_columns is not None:
            self._side_columns = SideColumns.of(rows.X, self.offset_column, self.extra_columns)

    def _validation_rows(self, rows: Rows) -> Rows | None:
        if all(argument is None for argument in rows):
            if self.early_stopping_rounds:
                raise ValueError("early_stopping_rounds needs a validation set: fit(X, y, X_val=..., y_val=...).")
            return None
        if rows.X is None or rows.y is None:
            raise ValueError("A validation set needs both X_val and y_val.")
        rows.require_aligned("_val")
        return rows

    def _folds_for(self, X: TableLike, train: Dataset, groups: ColumnLike) -> Folds | None:
        """A splitter sees the user's own table and groups."""
        if not isinstance(self.cv, Splitter):
            return self.cv
        return list(self.cv.split(X, np.asarray(train.y), None if groups is None else _group_ids(groups, train)))

    def _remember_arguments(self, rows: Rows, loss: Loss, train: Dataset) -> None:
        """Note what came beside X and had an effect, since a score needs it too."""
        in_X = self._side_columns.extra if self._side_columns else {}
        reads_extra = any(name not in in_X for name in read_names(loss, train.extra))
        self._fitted_with = {"offset": rows.offset is not None, "extra": reads_extra}

    def _learn_targets(self, y: ColumnLike, weight: ColumnLike, init_model: Model | None) -> Array:
        """Keep what must be known of the training targets, and return them as the loss sees them."""
        return self._encoded(y, weight)

    def _encoded(self, y: ColumnLike, weight: ColumnLike) -> Array:
        """Targets as the loss sees them, once training has shown what they can be."""
        return as_numbers(y, "y")

    def _labelled(self, model: Model) -> Model:
        """`model`, with what it must remember of the targets."""
        return model

    def _loss_for(self, y: Array) -> Loss:
        return as_loss(self.loss, self.loss_params)

    def _check_loss(self, loss: Loss, train: Dataset) -> None:
        """Refuse a loss that `jaxboost.fit` would take, but that does not suit this estimator."""

    def _config(self) -> Config:
        settings = {name: getattr(self, name) for name in _CONFIG_NAMES}
        if not isinstance(self.random_state, numbers.Integral):
            settings["random_state"] = int(check_random_state(self.random_state).randint(np.iinfo(np.int32).max))
        config = Config(**settings)
        return self._side_columns.config(config) if self._side_columns else config

    def _parts(self, X: TableLike, offset: ColumnLike, extra: TableLike = None, *, needs_extra: bool = False) -> Parts:
        if self._side_columns is None:
            return Parts(X, offset, extra)
        require_aligned(X=X, offset=offset)
        return self._side_columns.split(as_table(X, self._side_columns.names), offset, extra, needs_extra=needs_extra)

    def _weight(self, rows: Rows) -> ColumnLike:
        """The weights that the loss sees, for rows whose targets are encoded."""
        return rows.sample_weight

    def _dataset(self, rows: Rows, like: Dataset | Model | None = None) -> Dataset:
        """`dataset` of rows whose targets are encoded, with this estimator's bins and categories."""
        _require_sliced(rows)
        parts = self._parts(rows.X, rows.offset, rows.extra, needs_extra=True)
        return dataset(
            parts.features,
            rows.y,
            weight=self._weight(rows),
            offset=parts.offset,
            extra=parts.extra,
            groups=rows.groups,
            categorical=self._side_columns.categorical(self.categorical) if self._side_columns else self.categorical,
            max_bins=self.max_bins,
            like=like,
            mesh=self.mesh,
        )

    def _inputs(self, X: TableLike, offset: ColumnLike) -> Parts:
        """What `model_` predicts from, once X is known to be as wide as in training. A frame is matched by name."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)  # raises scikit-learn's own error, but is slow enough for one row to feel
        if isinstance(X, np.ndarray) and X.ndim == 2 and X.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {X.shape[1]} features, but {type(self).__name__} is expecting {self.n_features_in_} features "
                "as input."
            )
        return self._parts(X, offset)

    def _predictions(self, X: TableLike, offset: ColumnLike, extra: TableLike = None) -> np.ndarray:
        parts = self._inputs(X, offset)
        if self._side_columns and named_arguments(self.model_.inverse_link or "identity"):
            extra = self._parts(X, offset, extra, needs_extra=True).extra
        return np.asarray(self.model_.predict(parts.features, offset=parts.offset, extra=extra), np.float64)

    def _scores(self, X: TableLike, offset: ColumnLike) -> np.ndarray:
        parts = self._inputs(X, offset)
        return np.asarray(self.model_.predict_raw(parts.features, offset=parts.offset), np.float64)

    def _mean_loss(self, rows: Rows) -> float:
        """The loss that these rows would have as a validation set."""
        scores = self._scores(rows.X, rows.offset)
        rows = rows._replace(y=self._encoded(rows.y, rows.sample_weight))
        _require_sliced(rows)
        extra = self._parts(rows.X, rows.offset, rows.extra, needs_extra=True).extra
        no_features = np.zeros((len(scores), 1), np.float32)  # the scores already hold all that X tells
        data = dataset(no_features, rows.y, weight=self._weight(rows), offset=scores, extra=extra, groups=rows.groups)
        loss = self._loss_for(data.y)
        learned = {name: self.model_.params[name] for name in loss.learn}  # and not learned again from these rows
        loss = dataclasses.replace(loss, params={**(loss.params or {}), **learned}, learn=())
        with jax.enable_x64(True):  # `init` does not change precision by itself, as `fit` does
            state = init(loss, data, Config(intercept=0, backend=self.backend))
            return float(state.losses["train"])

    def _check_scored(self, rows: Rows, *, reads_extra: bool = False) -> None:
        """Refuse rows that do not line up, and warn of arguments that the fit had and the score lacks.

        A search passes those to `fit` but, without routing, not to the scorer. It would pick the wrong model.
        """
        check_is_fitted(self)
        rows.require_aligned()
        if rows.offset is None and self._fitted_with["offset"]:
            _warn_of_left_out("offset", "offset_column")
        if reads_extra and rows.extra is None and self._fitted_with.get("extra"):
            _warn_of_left_out("extra", "extra_columns")

    def apply(self, X: TableLike) -> np.ndarray:
        """The leaf that each row reaches: (rows, rounds), or (rows, rounds, outputs) with a tree per output."""
        features = self._inputs(X, None).features
        return np.asarray(self.model_.apply(features))

    @property
    def n_features_in_(self) -> int:
        """The columns of the training X, with those that are an offset or extra."""
        columns = self.model_.columns
        return len(self._side_columns.names if self._side_columns else columns)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """(`n_features_in_`,) the training columns' names, if they are all text."""
        columns = self.model_.columns
        names = self._side_columns.names if self._side_columns else [column.name for column in columns]
        if not all(isinstance(name, str) for name in names):
            raise AttributeError("The training columns had no names, or not all of them were text.")
        return np.array(names, object)

    @property
    def feature_importances_(self) -> np.ndarray:
        """(`n_features_in_`,) each column's share of the total gain; zeros if no tree has a split."""
        check_is_fitted(self)
        gain = importances(self.model_)
        if self._side_columns:
            gain = np.bincount(self._side_columns.features, gain, self.n_features_in_)
        return gain / (gain.sum() or 1)

    @property
    def n_iter_(self) -> int:
        """The rounds that predictions use. After early stopping, that is the best round."""
        return self.model_.n_rounds

    @property
    def best_params_(self) -> dict[str, int | float | bool]:
        """The settings that an automatic fit chose. `set_params(**best_params_)` makes later fits plain ones."""
        return self.model_.best_params

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        tags.target_tags.required = True
        return tags


def _group_ids(groups: ColumnLike, data: Dataset) -> np.ndarray:
    """(rows,) ids that a splitter can sort: the user's own, or numbers if some are missing or of mixed types."""
    numbered = group_numbers(groups, data.n_rows, data.weight)
    ids = as_numpy(groups)
    is_sortable = ids.dtype != object or len(set(map(type, ids.ravel()))) == 1
    return ids.ravel() if is_sortable and ids.size == data.n_rows else numbered


def _require_sliced(rows: Rows) -> None:
    if isinstance(rows.extra, Mapping) and any(np.shape(x)[:1] > np.shape(rows.y)[:1] for x in rows.extra.values()):
        raise ValueError(
            f"extra has more rows than the {len(rows.y)} of y. Cross-validation does not slice a dict: put the columns "
            "in X and name them in extra_columns, or pass extra as a data frame."
        )


def _warn_of_left_out(argument: str, setting: str) -> None:
    warn(
        f"The model was fitted with {argument}= but is scored without it, so the score misleads. Pass {argument}=. "
        f"In a search or cross-validation, use {setting}, or call sklearn.set_config(enable_metadata_routing=True)."
    )
