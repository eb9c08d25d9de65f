"""The built-in metrics. They agree with scikit-learn's, and run on NumPy and on traced arrays alike.

`prediction` is (rows,) or (rows, outputs). With several outputs, y is a class's number or has a column for each.
"""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.data.arrays import Array


def rmse(prediction: Array, y: Array, weight: Array) -> Array:
    xp = _namespace(prediction, y, weight)
    return xp.sqrt(_mean((prediction - y) ** 2, y, weight)).mean()


def mae(prediction: Array, y: Array, weight: Array) -> Array:
    return _mean(abs(prediction - y), y, weight).mean()


def logloss(prediction: Array, y: Array, weight: Array) -> Array:
    xp = _namespace(prediction, y, weight)
    least = np.finfo(prediction.dtype).eps
    if prediction.ndim > y.ndim:
        of_true_class = xp.take_along_axis(prediction, y.astype(np.int32)[:, None], 1)[:, 0]
        return -_mean(xp.log(xp.maximum(of_true_class, least)), y, weight)
    p = xp.clip(prediction, least, 1 - least)
    return -_mean(y * xp.log(p) + (1 - y) * xp.log(1 - p), y, weight).mean()


def error(prediction: Array, y: Array, weight: Array) -> Array:
    """The share of wrong classes, or of wrong labels."""
    predicted = prediction.argmax(1) if prediction.ndim > y.ndim else prediction > 0.5
    return _mean((predicted != y).astype(prediction.dtype), y, weight).mean()


def auc(prediction: Array, y: Array, weight: Array) -> Array:
    """The chance that a positive row outranks a negative one. With classes, the mean of each against the rest."""
    areas = []
    for positive, negative, start, stop in _ranked(prediction, y, weight):
        negatives = _running_total(negative)
        negatives_behind = negatives[-1] - (negatives[start] + negatives[stop]) / 2
        areas.append((positive * negatives_behind).sum() / (positive.sum() * negatives[-1]))
    return sum(areas) / len(areas)


def aucpr(prediction: Array, y: Array, weight: Array) -> Array:
    """Average precision. With classes, the mean of each against the rest."""
    xp = _namespace(prediction, y, weight)
    areas = []
    for positive, negative, _, stop in _ranked(prediction, y, weight):
        called = _running_total(positive + negative)[stop]
        precision = _running_total(positive)[stop] / xp.where(called > 0, called, 1)
        areas.append((positive * precision).sum() / positive.sum())
    return sum(areas) / len(areas)


def ndcg(prediction: Array, y: Array, weight: Array, groups: Array, k: float = np.inf) -> Array:
    """The mean NDCG at k, with gains of 2^y − 1, of the groups that have a relevant row.

    A group counts by the mean weight of its rows.
    """
    xp = _namespace(prediction, y, weight, groups)
    gain = 2**y - 1
    dcg = _discounted_gain(gain, prediction, groups, k)
    ideal_dcg = _discounted_gain(gain, gain, groups, k)
    by_group = xp.argsort(groups, stable=True)
    start, stop = _runs(groups[by_group])
    share = xp.where(ideal_dcg > 0, weight[by_group] / (stop - start).astype(weight.dtype), 0)
    return _mean(dcg / xp.where(ideal_dcg > 0, ideal_dcg, 1), y, share)


def _discounted_gain(gain: Array, scores: Array, groups: Array, k: float) -> Array:
    """(rows,) the DCG of each row's group, with rows sorted by group. Tied rows share their discounts."""
    xp = _namespace(gain, scores, groups)
    order = xp.lexsort((-scores, groups))
    start, _ = _runs(groups[order])
    tie_start, tie_stop = _runs(groups[order], scores[order])
    rank = xp.arange(len(order)) - start
    discounts = _running_total(xp.where(rank < k, 1 / xp.log2(2 + rank), 0))
    discount = (discounts[tie_stop] - discounts[tie_start]) / (tie_stop - tie_start)
    terms = gain[order] * discount
    if xp is np:
        return np.bincount(start, terms)[start]
    return jnp.bincount(start, terms, length=len(start))[start]


def _ranked(prediction: Array, y: Array, weight: Array) -> list[tuple[Array, Array, Array, Array]]:
    """For each output, from the highest prediction down: the positive and negative weights, and the `_runs` of ties."""
    xp = _namespace(prediction, y, weight)
    if prediction.ndim > y.ndim:
        y = y[:, None] == xp.arange(prediction.shape[1])[None]
    ranked = []
    for scores, labels in zip(prediction.reshape(len(y), -1).T, y.reshape(len(y), -1).T, strict=True):
        order = xp.argsort(-scores)
        total = weight[order]
        positive = total * labels[order]
        ranked.append((positive, total - positive, *_runs(scores[order])))
    return ranked


def _runs(*keys: Array) -> tuple[Array, Array]:
    """For each of some sorted rows, where its run of equal keys starts and stops."""
    xp = _namespace(*keys)
    rows = len(keys[0])
    differs = xp.stack([key[1:] != key[:-1] for key in keys]).any(0)
    position = xp.arange(1, rows)
    starts = xp.pad(xp.where(differs, position, 0), (1, 0))
    stops = xp.pad(xp.where(differs, position, rows), (0, 1), constant_values=rows)
    return xp.maximum.accumulate(starts), xp.minimum.accumulate(stops[::-1])[::-1]


def _running_total(values: Array) -> Array:
    """Entry i is the sum of the first i values."""
    return _namespace(values).cumulative_sum(values, include_initial=True)


def _mean(values: Array, y: Array, weight: Array) -> Array:
    """Over the rows whose target is not missing. A row of weight 0 may hold anything."""
    xp = _namespace(values, weight)
    if y.ndim > 1:
        weight = xp.where(xp.isnan(y), 0, weight[:, None])
    return xp.where(weight > 0, weight * values, 0).sum(0) / weight.sum(0)


def _namespace(*arrays: Array) -> ModuleType:
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np
