"""Two slips in a loss of two classes that would train without an error, to a useless model.

Each is known by a mark that no sound loss has, so a loss that is merely unusual passes.
"""

import collections
import inspect
from typing import Any

import jax
import numpy as np

from jaxboost.boosting.run.transforms import compiled
from jaxboost.losses.catalog import is_built_in
from jaxboost.losses.formula import Formula
from jaxboost.losses.loss import Loss

_SCORES = np.array([-64, -4, -0.5, -1 / 64, 0, 0.5, 1, 1.5, 4, 64], np.float32)
_BELOW, _ZERO, _HALF, _ONE, _ABOVE = np.searchsorted(_SCORES, [-0.5, 0, 0.5, 1, 1.5])
_ROWS = 64  # probed at a time, so that one program serves tables of any length
_passed: collections.deque = collections.deque(maxlen=64)  # tracing takes milliseconds, which a warm fit would feel


def check_binary_loss(loss: Loss, extra: dict[str, Any]) -> None:
    """Refuse a user's loss of log-odds if, with every row's `extra`, it expects probabilities or labels of ±1."""
    if is_built_in(loss) or (loss.inverse_link, loss.n_outputs, loss.over) != ("sigmoid", None, "row"):
        return
    # A lambda that is defined again keeps its code. Only the same closure is sure to compute the same thing.
    key = loss.fn.__code__ if inspect.isfunction(loss.fn) and not loss.fn.__closure__ else loss.fn
    if any(key is known for known in tuple(_passed)):
        return
    if slip := _slip(loss, extra):
        raise ValueError(f"In a loss of two classes, raw is a score, the log-odds, and y is 0 or 1. This loss {slip}.")
    _passed.append(key)


def _slip(loss: Loss, extra: dict[str, Any]) -> str | None:
    params, number = dict(loss.params or {}), _SCORES[0]
    try:
        formula = Formula.trace(loss.fn, (number, number), params | {name: extra[name][0] for name in extra})
    except (TypeError, IndexError):
        return None  # it indexes with y, or has a fault that `fit` will explain
    if formula.shape:
        return None
    columns = {name: np.asarray(extra[name]) for name in formula.names if name in extra}
    for first in range(0, max(map(len, columns.values()), default=1), _ROWS):
        rows = {name: column[np.arange(first, first + _ROWS) % len(column)] for name, column in columns.items()}
        negative, positive = np.asarray(_probe(formula, jax.tree.map(np.asarray, params), rows))
        ignores_zeros = (negative == negative[0]).all(0)
        if not (ignores_zeros | _expects_probabilities(negative, positive)).all():
            return None
    if ignores_zeros.all():
        return "does not depend on raw where y is 0, as if y were -1 or 1. For that sign, write 2 * y - 1"
    return "treats raw as a probability. For the probability, write jax.nn.sigmoid(raw)"


@compiled
def _probe(formula: Formula, params: dict[str, Any], rows: dict[str, Any]) -> jax.Array:
    """(2, scores, rows) the loss for a y of 0 and of 1."""

    def over_rows(raw: Any, y: Any) -> jax.Array:
        return jax.vmap(lambda row: formula(raw, y, named=params | row), axis_size=_ROWS)(rows)

    return jax.vmap(jax.vmap(over_rows))(*np.meshgrid(_SCORES, np.array([0, 1], np.float32)))


def _expects_probabilities(negative: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """(rows,) whether the loss is undefined on both sides of 0 to 1, or is least where the score equals the label."""
    is_confined = np.isfinite(positive[_HALF]) & ~np.isfinite(positive[_BELOW]) & ~np.isfinite(negative[_ABOVE])
    aims_at_labels = (negative[_ZERO] <= negative).all(0) & (positive[_ONE] <= positive).all(0)
    return is_confined | (aims_at_labels & (positive[_ONE] < positive[_HALF]))
