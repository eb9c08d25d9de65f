"""Regression that predicts a whole distribution, with every parameter boosted out of fold.

Residuals on training rows are far smaller than on new ones, and so is a scale that is boosted on them. Here the
parameters take turns. Each is boosted once for every fold, while the others stay at values from models that never saw
the row. The fitted model is the mean of all those models.
"""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats
from sklearn.base import RegressorMixin

from jaxboost.boosting.by_hand import init
from jaxboost.config import Config
from jaxboost.data import tables
from jaxboost.data.alignment import require_aligned
from jaxboost.data.arrays import Array, ColumnLike, TableLike
from jaxboost.data.dataset import Dataset, checked
from jaxboost.data.rows import as_numbers, require_rows
from jaxboost.estimators.base import JaxBoostEstimator, Rows
from jaxboost.estimators.foreign import explains_foreign
from jaxboost.estimators.targets import r_squared
from jaxboost.losses.catalog import as_loss
from jaxboost.losses.distributions import MAX_LOG_SHAPE
from jaxboost.losses.formula import wanted_names
from jaxboost.losses.loss import Loss
from jaxboost.losses.unread import warn_if_unread
from jaxboost.model import assemble
from jaxboost.model.model import Model, split_intercept
from jaxboost.selection.cross_validation import cross_validate
from jaxboost.selection.folds import Fold, Folds, folds_of, live_units, weight_of

Distribution: TypeAlias = Any  # frozen by `scipy.stats`, which does not export the class

_SHUFFLES = 2  # the fewest that show how much averaging models helps
_MAX_CORRECTION = 0.25  # a score that the loss hardly depends on is too noisy to extrapolate far


class _ZeroInflatedPoisson(stats.rv_discrete):
    """A Poisson count of mean `rate`, which is replaced by 0 with probability `zero`."""

    def _argcheck(self, rate: Array, zero: Array) -> Array:
        return (rate >= 0) & (zero >= 0) & (zero <= 1)

    def _logpmf(self, k: Array, rate: Array, zero: Array) -> Array:
        with np.errstate(divide="ignore"):
            return np.logaddexp(np.log(np.where(k == 0, zero, 0)), np.log1p(-zero) + stats.poisson.logpmf(k, rate))

    def _pmf(self, k: Array, rate: Array, zero: Array) -> Array:
        return np.exp(self._logpmf(k, rate, zero))

    def _cdf(self, k: Array, rate: Array, zero: Array) -> Array:
        return zero + (1 - zero) * stats.poisson.cdf(k, rate)

    def _ppf(self, q: Array, rate: Array, zero: Array) -> Array:
        return np.where(q > zero, stats.poisson.ppf((q - zero) / np.where(q > zero, 1 - zero, 1), rate), 0)

    def _stats(self, rate: Array, zero: Array) -> tuple:
        return (1 - zero) * rate, (1 - zero) * rate * (1 + zero * rate), None, None


def _negative_binomial(log_mean: Array, log_size: Array) -> Distribution:
    log_size = np.minimum(log_size, MAX_LOG_SHAPE)
    return stats.nbinom(np.exp(log_size), special.expit(log_size - log_mean))


# From the scores of the built-in `<name>_nll` to its distribution.
FAMILIES: dict[str, Callable[..., Distribution]] = {
    "normal": lambda a, b: stats.norm(a, np.exp(b)),
    "log_normal": lambda a, b: stats.lognorm(np.exp(b), scale=np.exp(a)),
    "student_t": lambda a, b, c: stats.t(1 + np.exp(np.minimum(c, MAX_LOG_SHAPE)), a, np.exp(b)),
    "laplace": lambda a, b: stats.laplace(a, np.exp(b)),
    "gamma": lambda a, b: stats.gamma(np.exp(b), scale=np.exp(a - b)),
    "beta": lambda a, b: stats.beta(special.expit(a) * np.exp(b), special.expit(-a) * np.exp(b)),
    "negative_binomial": _negative_binomial,
    "zero_inflated_poisson": lambda a, b: _ZeroInflatedPoisson(name="zip")(np.exp(a), special.expit(b)),
    "weibull": lambda a, b: stats.weibull_min(np.exp(b), scale=np.exp(a)),
}


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class JaxBoostDistributionRegressor(RegressorMixin, JaxBoostEstimator):
    """A calibrated distribution for each row. The fields of `Config` apply to each fold's model of each parameter.

    Attributes:
        distribution: A name in `FAMILIES`. With a `loss` of your own, a function from one (rows,) array for each of
            its scores to a frozen `scipy.stats` distribution.
        loss: The negative log-density, as `Loss(fn, n_outputs=K)`. Its first score must place the distribution.
        cv: The number of folds, which are drawn twice; or a splitter that holds out every row equally often.
        shape_depth: `max_depth` for the parameters after the first, about which data say much less.
        model_: The fitted `Model`, with an output for each parameter.
    """

    distribution: str | Callable[..., Distribution] = "normal"
    cv: Folds = 5
    shape_depth: int = 3
    n_estimators: int = 2000
    early_stopping_rounds: int | None = 20
    subsample: float = 0.8

    __metadata_request__predict: ClassVar = {"offset": True}
    __metadata_request__score: ClassVar = {"offset": True}

    @explains_foreign
    def fit(  # type: ignore[override]
        self,
        X: TableLike,
        y: ColumnLike,
        sample_weight: ColumnLike = None,
        *,
        offset: ColumnLike = None,
        extra: TableLike = None,
        groups: ColumnLike = None,
    ) -> Self:
        """Boost each parameter in turn. Rows with the same `groups` id are held out together.

        An offset is (rows,) for the first score, or (rows, scores).
        """
        rows = Rows(X, y, sample_weight, offset, extra, groups)
        self._begin_fit(rows)
        if self.intercept is not None:
            raise ValueError("The intercepts calibrate the distribution, so they cannot be fixed. Use an offset.")
        if self.eval_metric is not None:
            raise ValueError("eval_metric cannot be used, since each parameter is boosted by itself on the likelihood.")
        config = self._config()
        shape_config = dataclasses.replace(config, max_depth=self.shape_depth, monotone_constraints=None)
        loss = self._loss_for(y)
        n_scores = loss.n_outputs or 1
        parts = self._parts(X, offset)
        data = self._dataset(Rows(X, self._encoded(y, sample_weight), sample_weight, extra=extra, groups=groups))
        if data.y.ndim != 1:
            raise ValueError(f"y must be one column, but has shape {data.y.shape}.")
        self._remember_arguments(rows, loss, data)
        warn_if_unread(loss, data, splits_groups=True)
        weight = weight_of(data)
        data = checked(dataclasses.replace(data, weight=weight, offset=_per_score(parts.offset, data.n_rows, n_scores)))
        folds = self._folds(X, data, groups, int(config.random_state))
        if np.ptp(np.asarray(data.y, float)[weight > 0]) == 0:
            raise ValueError("Every y is the same, so there is no spread to fit a distribution to.")
        table = tables.read(parts.features, data.columns, live=weight > 0)
        self.model_ = _cross_fit(loss, table, data, folds, [config] + [shape_config] * (n_scores - 1))
        return self

    def predict_distribution(self, X: TableLike, *, offset: ColumnLike = None) -> Distribution:
        """A frozen `scipy.stats` distribution whose parameters are (rows,) arrays."""
        scores = self._scores(X, offset)
        family = FAMILIES[self.distribution] if isinstance(self.distribution, str) else self.distribution
        return family(*scores.T)

    def predict(self, X: TableLike, *, offset: ColumnLike = None) -> np.ndarray:
        """(rows,) the distributions' means."""
        return self.predict_distribution(X, offset=offset).mean()

    def score(
        self, X: TableLike, y: ColumnLike, sample_weight: ColumnLike = None, *, offset: ColumnLike = None
    ) -> float:
        """R² of the means, as for any regressor. `log_likelihood` judges the whole distribution."""
        self._check_scored(Rows(X, y, sample_weight, offset))
        return r_squared(y, self.predict(X, offset=offset), sample_weight)

    def log_likelihood(
        self,
        X: TableLike,
        y: ColumnLike,
        sample_weight: ColumnLike = None,
        *,
        offset: ColumnLike = None,
        extra: TableLike = None,
    ) -> float:
        """The weighted mean log-likelihood. The unbound method serves as scikit-learn's `scoring`."""
        rows = Rows(X, y, sample_weight, offset, extra)
        self._check_scored(rows, reads_extra=True)
        return -self._mean_loss(rows)

    def _scores(self, X: TableLike, offset: ColumnLike) -> np.ndarray:
        require_aligned(X=X, offset=offset)
        parts = self._inputs(X, offset)
        scores = np.asarray(self.model_.predict_raw(parts.features), np.float64)
        offsets = _per_score(parts.offset, *scores.shape)
        require_rows(np.isfinite(offsets), offsets, None, "offset must be finite")
        return scores + offsets

    def _loss_for(self, y: Array) -> Loss:
        if not callable(self.distribution):
            if not isinstance(self.distribution, str) or self.distribution not in FAMILIES:
                raise ValueError(
                    f"distribution must be a function or one of {', '.join(FAMILIES)}, not {self.distribution!r}."
                )
            if self.loss is None:
                return as_loss(f"{self.distribution}_nll", self.loss_params)
        if self.loss is None or not callable(self.distribution):
            raise ValueError(
                "A family of your own needs both loss=Loss(negative_log_density, n_outputs=K), and as distribution "
                "a function from its K scores to a frozen scipy.stats distribution."
            )
        loss = as_loss(self.loss, self.loss_params)
        if loss.n_outputs is None or loss.over != "row":
            raise ValueError("loss must be over rows and count its parameters: Loss(fn, n_outputs=K).")
        return loss

    def _folds(self, X: TableLike, data: Dataset, groups: ColumnLike, seed: int) -> list[Fold]:
        if isinstance(self.cv, numbers.Integral):
            units = live_units(data)
            if units < 2:
                raise ValueError("A spread cannot be fitted to 1 sample or group. Give at least 2.")
            count = min(int(self.cv), units)
            return [fold for shuffle in range(_SHUFFLES) for fold in folds_of(data, count, seed + shuffle)]
        folds = folds_of(data, self._folds_for(X, data, groups), seed)  # type: ignore[arg-type]
        times_held_out = _times_held_out(folds, data)[data.weight > 0]
        if times_held_out.min() == 0 or times_held_out.min() != times_held_out.max():
            raise ValueError("cv must hold out every row equally often, as KFold, GroupKFold and RepeatedKFold do.")
        return folds


def _times_held_out(folds: list[Fold], data: Dataset) -> np.ndarray:
    return np.bincount(np.concatenate([fold.held_out for fold in folds]), minlength=data.n_rows)


def _per_score(offset: ColumnLike, rows: int, outputs: int) -> np.ndarray:
    """(rows, outputs) offsets. A number or a single column moves the first score alone."""
    offset = np.asarray(0 if offset is None else as_numbers(offset, "offset"), np.float64)
    if offset.shape not in ((), (rows,), (rows, outputs)):
        raise ValueError(f"offset must have shape {(rows,)} or {(rows, outputs)}, but has {offset.shape}.")
    if offset.ndim == 2:
        return offset
    return np.column_stack([np.broadcast_to(offset, rows), np.zeros((rows, outputs - 1))])


def _cross_fit(loss: Loss, table: tables.Table, data: Dataset, folds: list[Fold], configs: list[Config]) -> Model:
    """The mean of the folds' models, with a `Config` for each score. `data` has weights and offsets."""
    times_held_out = _times_held_out(folds, data).max()
    out_of_fold = np.zeros((times_held_out, *data.offset.shape))  # each row's scores from the models that held it out
    stages = []
    for output, config in enumerate(configs):
        scores = data.offset + out_of_fold.mean(0)
        is_own = np.arange(len(configs)) == output
        constants = _best_constants(loss, data, scores, config)
        one_loss, one_data = _one_score(loss, data, is_own, scores + np.where(is_own, 0, constants))
        config = dataclasses.replace(config, intercept=constants[output])
        models = cross_validate(one_loss, one_data, config, folds, {}, progress=False).models
        times_scored = np.zeros(data.n_rows, int)
        for model, (_, held_out) in zip(models, folds, strict=True):
            out_of_fold[times_scored[held_out], held_out, output] = model.predict_raw(table)[held_out]
            times_scored[held_out] += 1
        stages.append(models)
    return _mean_model(stages, _calibration(loss, data, out_of_fold, configs[0]))


def _best_constants(loss: Loss, data: Dataset, scores: np.ndarray, config: Config) -> np.ndarray:
    """(outputs,) what to add to (rows, outputs) scores for the greatest likelihood."""
    with jax.enable_x64(True):  # `init` does not change precision by itself, as `fit` does
        plain = Config(backend=config.backend, n_jobs=config.n_jobs)
        return np.asarray(init(loss, dataclasses.replace(data, offset=scores), plain).intercept)


def _one_score(loss: Loss, data: Dataset, is_own: np.ndarray, scores: np.ndarray) -> tuple[Loss, Dataset]:
    """`loss` as a function of what is added to one of the scores. Which one is traced, so all share a program."""

    def moved(
        fn: Callable, raw: jax.Array, y: jax.Array, _own: Array, _level: Array, _rest: Array, **named: Array
    ) -> Array:
        taken = {name: named[name] for name in wanted_names(fn, 2, named)}
        return fn(_level + _rest + jnp.where(_own, raw, 0), y, **taken)

    def curvature(raw: jax.Array, y: jax.Array, _own: Array, **named: Array) -> jax.Array:
        given = moved(loss.curvature, raw, y, _own, **named)  # type: ignore[arg-type]
        return jnp.where(_own, given if given.ndim == 1 else jnp.diagonal(given), 0).sum()

    # Left in the column, the level of a nearly constant score would make `fit` change to float64.
    level = np.median(scores[data.weight > 0], 0)
    params = {**(loss.params or {}), "_own": is_own, "_level": level}
    return (
        Loss(functools.partial(moved, loss.fn), params, curvature=loss.curvature and curvature),
        dataclasses.replace(data, offset=None, extra={**data.extra, "_rest": scores - level}),
    )


def _calibration(loss: Loss, data: Dataset, out_of_fold: np.ndarray, config: Config) -> np.ndarray:
    """(outputs,) the constants that suit the mean of all models, from (times, rows, outputs) out-of-fold scores.

    A mean of m models errs less than one model, by a term in 1/m, and only `times` models have not seen a row. So the
    constants for one model and for `times` are extrapolated to many.
    """
    together = _best_constants(loss, data, data.offset + out_of_fold.mean(0), config)
    if len(out_of_fold) == 1:
        return together
    alone = np.mean([_best_constants(loss, data, data.offset + scores, config) for scores in out_of_fold], 0)
    correction = np.clip((together - alone) / (len(out_of_fold) - 1), -_MAX_CORRECTION, _MAX_CORRECTION)
    return together + np.append(0, correction[1:])  # averaging narrows a distribution, but does not move it


def _mean_model(stages: list[list[Model]], constants: np.ndarray) -> Model:
    """One model with vector leaves, whose output k is a constant plus the mean of `stages[k]`."""
    stacks = [
        dataclasses.replace(model.trees, values=model.trees.values[..., None] * share / len(models))
        for models, share in zip(stages, np.eye(len(stages), dtype=np.float32), strict=True)
        for model in models
    ]
    trees = assemble.concatenate(*stacks)
    return dataclasses.replace(
        stages[0][0],
        trees=trees,
        intercept_terms=split_intercept(constants + np.array([models[0].intercept for models in stages])),
        kept_rounds=np.array(len(trees), np.int32),
        history={},
        resume={},
    )
