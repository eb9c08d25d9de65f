"""From scikit-learn's kinds of target to the numbers and losses that the core takes."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Hashable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.metrics import r2_score

from jaxboost.data.arrays import Array, ColumnLike, as_numpy, imported
from jaxboost.data.cells import canonical, factorize, is_null
from jaxboost.data.dataset import checked_fields
from jaxboost.data.rows import checked_weight
from jaxboost.data.schema import listed
from jaxboost.losses.catalog import as_loss, built_in, is_built_in
from jaxboost.losses.loss import Loss, LossLike
from jaxboost.losses.vector import multi_target

MISSING = -1  # the class number of a row without a label


def is_bare(loss: LossLike) -> bool:
    """Whether `loss` is a user's plain function, which says nothing of its outputs or its link."""
    return not isinstance(loss, Loss) and not built_in(loss)


def for_columns(given: LossLike, params: Mapping[str, Array] | None, columns: int) -> Loss:
    """The loss for a (rows, columns) target. A user's `Loss` stays as it is: one score may have a pair of bounds."""
    loss = as_loss(given, params, n=columns)
    if is_bare(given):
        total = functools.update_wrapper(functools.partial(_total, loss.fn), loss.fn, assigned=(), updated=())
        return dataclasses.replace(loss, fn=total, n_outputs=columns)
    return multi_target(columns, loss) if is_built_in(loss) and loss.n_outputs is None else loss


def _total(fn: Callable, /, raw: jax.Array, y: jax.Array, **named: Array) -> jax.Array:
    return jnp.sum(fn(raw, y, **named))


def r_squared(y: ColumnLike, predictions: np.ndarray, weight: ColumnLike) -> float:
    """R², for targets and weights that are read as in training: a row of weight 0 need not have a target.

    With several targets it is their mean, each over the rows that have it.
    """
    rows = len(predictions)
    weight = checked_weight(weight, rows)
    y = np.asarray(checked_fields(y, weight, None, None, rows, copy=False).y).reshape(rows, -1)
    weight = np.ones(rows) if weight is None else np.asarray(weight)
    scores = []
    for target, prediction in zip(y.T, predictions.reshape(rows, -1).T, strict=True):
        counts = (weight > 0) & ~np.isnan(target)
        scores.append(r2_score(target[counts], prediction[counts], sample_weight=weight[counts]))
    return float(np.mean(scores))


def label_array(y: ColumnLike) -> np.ndarray:
    """(rows,) labels, or (rows, labels) of 0 and 1 with more than one column. Either may have nulls."""
    y = y.toarray() if hasattr(y, "toarray") else imported(y)
    if isinstance(y, list | tuple) and set(map(type, y)) <= {str, np.str_, bytes}:
        y = np.array(y)
    labels = as_numpy(y)
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    if labels.ndim != 1 and not (labels.ndim == 2 and _are_indicators(labels)):
        raise ValueError(
            f"y must hold one label for each row, or a column of 0 and 1 for each label, but has shape {labels.shape}. "
            "For several multiclass targets, use sklearn.multioutput.MultiOutputClassifier."
        )
    return labels


def _are_indicators(labels: np.ndarray) -> bool:
    distinct, _ = _distinct(labels.ravel())
    return all(is_null(label) or label in (0, 1) for label in distinct)


def _distinct(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values of (rows,) labels, and each row's position among them."""
    if labels.dtype.kind in "OT":  # hashing text is many times faster than sorting it
        index, distinct = factorize(labels.tolist())
        return np.fromiter(distinct, object), index
    return np.unique(labels, return_inverse=True)


def live_rows(weight: ColumnLike, n_rows: int) -> np.ndarray:
    """(rows,) whether each row has a positive weight."""
    return np.ones(n_rows, bool) if weight is None else np.asarray(checked_weight(weight, n_rows)) > 0


def find_classes(labels: np.ndarray, is_live: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes of (rows,) labels, and each row's position among them. Only a live row must have a label."""
    distinct, index = _distinct(labels)
    is_class = np.array([not is_null(label) for label in distinct], bool)
    lacks_label = ~is_class[index] & is_live
    if lacks_label.any():
        row = lacks_label.argmax()
        raise ValueError(f"y has a missing label: row {row} is {labels[row]}. Fix or drop it, or set its weight to 0.")
    for position, label in enumerate(distinct.tolist()):
        if is_class[position] and isinstance(label, numbers.Real) and label % 1 != 0:
            raise ValueError(
                f"Unknown label type: y is continuous: row {(index == position).argmax()} is {label!r}. Labels are "
                "text or whole numbers."
            )
    number = np.full(len(distinct), MISSING)
    try:
        classes, number[is_class] = np.unique(distinct[is_class], return_inverse=True)
    except TypeError:
        raise TypeError(f"y mixes kinds of labels, as in {distinct[:5].tolist()}. Use only text or numbers.") from None
    if classes.dtype == object and all(isinstance(label, numbers.Real) for label in classes):
        classes = np.array(classes.tolist())  # scikit-learn's metrics refuse numbers that are held as objects
    return classes, number[index]


def stored_labels(classes: np.ndarray) -> tuple[Hashable, ...]:
    """Classes as the strings and numbers that a model and its file hold."""
    if classes.dtype.kind == "f":
        return tuple(classes.tolist())
    return tuple(map(canonical, classes))


def class_numbers(labels: np.ndarray, known: tuple[Hashable, ...], is_live: np.ndarray) -> np.ndarray:
    """(rows,) the position of each label among `known` stored labels, or MISSING if it is none of them."""
    classes, index = find_classes(labels, is_live)
    number_of = {label: number for number, label in enumerate(known)}
    positions = [number_of.get(label, MISSING) for label in stored_labels(classes)]
    return np.array([*positions, MISSING])[index]


def restored_classes(known: tuple[Hashable, ...], labels: np.ndarray, is_live: np.ndarray) -> np.ndarray:
    """A model's stored labels as `classes_`, in the type that these further training labels have."""
    classes, _ = find_classes(labels, is_live)
    own = dict(zip(stored_labels(classes), classes, strict=True))
    if all(label in own for label in known):
        return np.fromiter((own[label] for label in known), classes.dtype)
    if classes.dtype.kind in "mM":
        return np.array(known, f"{classes.dtype.kind}8[ns]").astype(classes.dtype)
    if classes.dtype.kind == "S":
        return np.strings.encode(np.array(known))
    if any(stored != label for stored, label in own.items()):
        absent = [label for label in known if label not in own]
        raise ValueError(f"y lacks the classes {listed(absent)}, and a model keeps labels only as text or numbers.")
    return np.array(known, object if classes.dtype == object else None)
