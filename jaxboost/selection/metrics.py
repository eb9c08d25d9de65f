"""Metrics: the ways to give one, and how it is measured on a fit's scores."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxboost.data.arrays import Array, is_tracer
from jaxboost.data.dataset import Dataset
from jaxboost.data.row_order import group_of_rows, in_row_order
from jaxboost.data.shards import hosts_of
from jaxboost.losses import binary
from jaxboost.losses.catalog import is_built_in
from jaxboost.losses.formula import taken_names
from jaxboost.losses.links import apply_link
from jaxboost.losses.loss import Loss, takes_target_first
from jaxboost.selection import measures


@dataclasses.dataclass(frozen=True)
class Metric:
    """A number that judges predictions. Unlike a loss, it needs no gradient.

    Attributes:
        fn: `fn(prediction, y, **named)` for all rows at once, in NumPy or JAX. It receives what it names of `weight`
            (or `sample_weight`), `groups` and the `extra` columns. If its first parameter is named like a target, as
            scikit-learn's `y_true` is, it gets the target first.
        higher_is_better: The direction that early stopping and automatic rounds look for.
    """

    fn: Callable[..., ArrayLike]
    higher_is_better: bool = False

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"A Metric needs a function fn(prediction, y), but got {self.fn!r}.")


MetricLike: TypeAlias = str | Callable[..., ArrayLike] | Metric
Metrics: TypeAlias = MetricLike | Sequence[MetricLike] | Mapping[str, MetricLike] | None

BUILT_INS = {
    "auc": Metric(measures.auc, higher_is_better=True),
    "aucpr": Metric(measures.aucpr, higher_is_better=True),
    "error": Metric(measures.error),
    "merror": Metric(measures.error),
    "logloss": Metric(measures.logloss),
    "mlogloss": Metric(measures.logloss),
    "mae": Metric(measures.mae),
    "rmse": Metric(measures.rmse),
    "ndcg": Metric(measures.ndcg, higher_is_better=True),
}
_OF_PROBABILITIES = (measures.error, measures.logloss)
_OF_CLASSES = (*_OF_PROBABILITIES, measures.auc, measures.aucpr)
_OF_NUMBERS = (measures.rmse, measures.mae)


def as_metrics(given: Metrics) -> dict[str, Metric]:
    """By name, in the order given."""
    if given is None:
        return {}
    if isinstance(given, Mapping):
        return {str(name): _as_metric(metric) for name, metric in given.items()}
    listed = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    metrics = {_name_of(metric): _as_metric(metric) for metric in listed}
    if len(metrics) < len(listed):
        raise ValueError("Two metrics have the same name. Give them as a dict: metrics={'one': ..., 'other': ...}.")
    return metrics


def _as_metric(given: MetricLike) -> Metric:
    if isinstance(given, Metric):
        return given
    if callable(given):
        function = _unbound(given)
        is_sklearn = str(getattr(function, "__module__", "")).startswith("sklearn.")
        return Metric(given, higher_is_better=is_sklearn and _name_of(given).endswith("_score"))  # their convention
    if isinstance(given, str) and given in BUILT_INS:
        return BUILT_INS[given]
    if isinstance(given, str) and (top := re.fullmatch(r"ndcg@([1-9]\d*)", given)):
        return Metric(functools.partial(measures.ndcg, k=int(top[1])), higher_is_better=True)
    raise ValueError(
        f"A metric is a function fn(prediction, y), a Metric, or one of {', '.join(BUILT_INS)} and ndcg@k, but got "
        f"{given!r}."
    )


def _unbound(fn: object) -> object:
    return fn.func if isinstance(fn, functools.partial) else fn


def _name_of(given: MetricLike) -> str:
    if isinstance(given, str):
        return given
    function = _unbound(given.fn if isinstance(given, Metric) else given)
    name = getattr(function, "__name__", "metric")
    return name if name.isidentifier() else "metric"


def read_names(metrics: Mapping[str, Metric], data: Dataset) -> set[str]:
    """Those of the `extra` columns, and of "groups", that a metric takes."""
    offered = dict.fromkeys([*data.extra, "groups"])
    return {name for metric in metrics.values() for name in taken_names(metric.fn, 2, offered)}


class _Rows(NamedTuple):
    """The rows of all processes. `live` picks those of a weight above 0, unless that is traced."""

    y: Array
    named: dict[str, Array]
    extra: dict[str, Array]
    live: np.ndarray | slice


class Judge:
    """Metrics, bound to the rows that they are measured on."""

    def __init__(self, metrics: Mapping[str, Metric], loss: Loss, data: Dataset, prefix: str) -> None:
        self._loss = loss
        self._data = data
        self._rows = _rows_of(data)
        self._calls = {prefix + name: _bound(name, metric, loss, self._rows) for name, metric in metrics.items()}
        self.watched = next(iter(self._calls))
        self.sign = -1 if next(iter(metrics.values())).higher_is_better else 1  # times the first: lower is better

    def __call__(self, raw: Array, params: Mapping[str, Array]) -> dict[str, Array]:
        """Each metric of (outputs, slots) scores."""
        scores = _of_all_hosts(self._data, in_row_order(self._data, raw))[self._rows.live]
        scores = scores if is_tracer(scores) else scores.astype(np.float64)
        scores = scores[:, 0] if self._loss.n_outputs is None else scores
        prediction = apply_link(self._loss.inverse_link, scores, params, self._rows.extra)
        with hosts_of(self._data.mesh).together(), np.errstate(invalid="ignore", divide="ignore"):
            return {name: call(prediction) for name, call in self._calls.items()}


def _of_all_hosts(data: Dataset, column: Array) -> Array:
    hosts = hosts_of(data.mesh)
    if is_tracer(column):
        return column
    return np.asarray(column) if hosts.count == 1 else np.concatenate(hosts.gather(np.asarray(column)))


def _rows_of(data: Dataset) -> _Rows:
    hosts = hosts_of(data.mesh)
    weight = _of_all_hosts(data, np.ones(data.n_rows) if data.weight is None else data.weight)
    live = slice(None) if is_tracer(weight) or (weight > 0).all() else np.flatnonzero(weight > 0)
    y = _of_all_hosts(data, data.y[:, 0] if data.y.shape[1:] == (1,) else data.y)[live]
    extra = {name: _of_all_hosts(data, column)[live] for name, column in data.extra.items()}
    named = extra | dict.fromkeys(("weight", "sample_weight"), weight[live].astype(float))
    if (group := group_of_rows(data)) is not None:
        named["groups"] = _of_all_hosts(data, group * hosts.count + hosts.index)[live]
    return _Rows(y, named, extra, live)


def _bound(name: str, metric: Metric, loss: Loss, rows: _Rows) -> Callable[[Array], Array]:
    """The metric as a function of the predictions alone."""
    named = {name: rows.named[name] for name in taken_names(metric.fn, 2, rows.named)}
    try:
        inspect.signature(metric.fn).bind(None, None, **named)
    except TypeError as error:
        raise TypeError(
            f"The metric {name!r} cannot be called as fn(prediction, y, **named): {error}. The names on offer are "
            f"{sorted(rows.named)}; `groups` and others come from dataset(..., groups=..., extra={{...}})."
        ) from None
    is_built_in_metric = getattr(_unbound(metric.fn), "__module__", None) == measures.__name__
    y = _checked_targets(name, metric, loss, rows.y) if is_built_in_metric else rows.y
    is_margin = metric.fn in _OF_PROBABILITIES and loss.fn is binary.hinge().fn
    is_target_first = takes_target_first(metric.fn)

    def call(prediction: Array) -> Array:
        if metric.fn in _OF_NUMBERS and prediction.shape != y.shape:
            raise ValueError(
                f"The metric {name!r} needs a prediction for each target, but predictions have the shape "
                f"{prediction.shape} and y has {y.shape}. Write a function fn(prediction, y) that picks one."
            )
        prediction = apply_link("sigmoid", prediction) if is_margin else prediction
        try:
            value = metric.fn(y, prediction, **named) if is_target_first else metric.fn(prediction, y, **named)
        except jax.errors.JAXTypeError as error:
            raise TypeError(f"Under a JAX transform, the metric {name!r} must be written with jax.numpy.") from error
        if isinstance(value, tuple) or np.ndim(value):
            raise ValueError(f"The metric {name!r} must return one number, but returns {value!r}.")
        return value if is_tracer(value) else np.asarray(value, np.float64)  # type: ignore[return-value]

    return call


def _checked_targets(name: str, metric: Metric, loss: Loss, y: Array) -> Array:
    """As floats, once they and the loss's link are known to suit a built-in metric."""
    if metric.fn in _OF_PROBABILITIES and loss.inverse_link == "identity" and not is_built_in(loss):
        raise ValueError(
            f"The metric {name!r} needs probabilities, but the loss predicts its raw score. Give it a link, as in "
            "Loss(fn, inverse_link='sigmoid') or 'softmax'."
        )
    is_binary = metric.fn in _OF_CLASSES and (loss.n_outputs is None or y.ndim > 1) and not callable(loss.inverse_link)
    if is_binary and not is_tracer(y) and (y.min() < 0 or y.max() > 1):
        raise ValueError(f"The metric {name!r} needs targets of 0 and 1, but y runs from {y.min()} to {y.max()}.")
    return y.astype(float)


def best_round(values: Array, patience: int) -> Array:
    """Where early stopping ends up on these values, of which lower is better, and NaN is worst."""
    xp = jax.numpy if is_tracer(values) else np
    values = xp.where(xp.isnan(values), np.inf, values)
    number = xp.arange(len(values))
    lowest_before = xp.pad(xp.minimum.accumulate(values)[:-1], (1, 0), constant_values=np.inf)
    best_so_far = xp.maximum.accumulate(xp.where(values < lowest_before, number, 0))
    is_over = (number - best_so_far >= patience) | (number == len(values) - 1)
    return best_so_far[is_over.argmax()].astype(np.int32)
