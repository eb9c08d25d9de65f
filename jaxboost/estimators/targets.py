"""From scikit-learn's kinds of target to the numbers and losses that the core takes."""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.data.cells import factorize, is_null
from jaxboost.losses.catalog import as_loss, built_in, is_built_in
from jaxboost.losses.loss import Loss
from jaxboost.losses.vector import multi_target


def is_bare(loss: Any) -> bool:
    """Whether `loss` is a user's plain function, which says nothing of its outputs or its link."""
    return not isinstance(loss, Loss) and not built_in(loss)


def for_columns(given: Any, params: Any, columns: int) -> Loss:
    """The loss for a (rows, columns) target. A user's `Loss` stays as it is: one score may have a pair of bounds."""
    loss = as_loss(given, params, n=columns)
    if is_bare(given):
        total = functools.update_wrapper(functools.partial(_total, loss.fn), loss.fn, assigned=(), updated=())
        return dataclasses.replace(loss, fn=total, n_outputs=columns)
    return multi_target(columns, loss) if is_built_in(loss) and loss.n_outputs is None else loss


def _total(fn: Callable, /, raw: jax.Array, y: jax.Array, **named: Any) -> jax.Array:
    return jnp.sum(fn(raw, y, **named))


def label_array(y: Any) -> np.ndarray:
    """(rows,) labels, or (rows, labels) of 0 and 1 with more than one column."""
    if hasattr(y, "toarray"):
        y = y.toarray()
    # NumPy would show what lies under an Arrow null, and turn a NaN in a list of text into a label.
    y = y.to_pylist() if getattr(y, "null_count", 0) and hasattr(y, "to_pylist") else y
    labels = np.asarray(y)
    if isinstance(y, list | tuple) and labels.dtype.kind == "U" and labels.ndim == 1 and set(map(type, y)) != {str}:
        labels = np.array(y, object)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.ndim != 1 and not (labels.ndim == 2 and np.isin(labels, (0, 1)).all()):
        raise ValueError(
            f"y must hold one label for each row, or a column of 0 and 1 for each label, but has shape {labels.shape}. "
            "For several multiclass targets, use sklearn.multioutput.MultiOutputClassifier."
        )
    return labels


def find_classes(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted distinct values of (rows,) labels, and each row's position among them."""
    if labels.dtype.kind in "OT":  # hashing text is many times faster than sorting it
        index, found = factorize(labels.tolist())
        distinct = np.fromiter(found, object)
    else:
        distinct, index = np.unique(labels, return_inverse=True)
    for position, label in enumerate(distinct.tolist()):
        if is_null(label) or (isinstance(label, numbers.Real) and label % 1 != 0):
            problem = "y has a missing label" if is_null(label) else "Unknown label type: y is continuous"
            raise ValueError(
                f"{problem}: row {(index == position).argmax()} is {label!r}. Labels are text or whole numbers."
            )
    try:
        classes, order = np.unique(distinct, return_inverse=True)
    except TypeError:
        raise TypeError(f"y mixes kinds of labels, as in {distinct[:5].tolist()}. Use only text or numbers.") from None
    if classes.dtype == object and all(isinstance(label, numbers.Real) for label in classes):
        classes = np.array(classes.tolist())  # scikit-learn's metrics refuse numbers that are held as objects
    return classes, order[index]


def class_numbers(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """(rows,) the position of each label in the training `classes`."""
    found, index = find_classes(labels)
    number = {label: position for position, label in enumerate(classes.tolist())}
    if unseen := [label for label in found.tolist() if label not in number]:
        raise ValueError(f"The held-out label {unseen[0]!r} is not among the training labels: {list(number)[:10]}.")
    return np.array([number[label] for label in found.tolist()], int)[index]
