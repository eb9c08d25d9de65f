"""Two slips in a loss of two classes that would train without an error, to a useless model.

Each is known by a mark that no sound loss has, so a loss that is merely unusual passes.
"""

import functools
from collections.abc import Callable, Hashable

import jax
import numpy as np

from jaxboost.data.arrays import Array
from jaxboost.losses.catalog import is_built_in
from jaxboost.losses.formula import Formula
from jaxboost.losses.loss import Loss

_SCORES = np.array([-64, -4, -0.5, -1 / 64, 0, 0.5, 1, 1.5, 4, 64], np.float32)
_BELOW, _ZERO, _HALF, _ONE, _ABOVE = np.searchsorted(_SCORES, [-0.5, 0, 0.5, 1, 1.5])
_LABELS = np.array([0, 1], np.float32)
_KEPT_PROGRAMS = 24
_UNOPTIMISED = {"xla_backend_optimization_level": 0}  # halves the time to compile, which is all that the check costs
_ROWS = 64  # probed at a time, so that one program serves tables of any length


def check_binary_loss(loss: Loss, extra: dict[str, Array]) -> None:
    """Refuse a user's loss of log-odds if, with every row's `extra`, it expects probabilities or labels of ±1.

    No verdict is remembered, because it depends on parameters, columns and whatever the function closes over.
    """
    is_binary = loss.inverse_link == "sigmoid" and loss.n_outputs is None and loss.over == "row"
    if is_built_in(loss) or not is_binary:
        return
    if slip := _slip(loss, {name: np.asarray(column) for name, column in extra.items()}):
        raise ValueError(f"In a loss of two classes, raw is a score, the log-odds, and y is 0 or 1. This loss {slip}.")


def _slip(loss: Loss, extra: dict[str, np.ndarray]) -> str | None:
    params = dict(loss.params or {})
    first_row = {name: column[0] for name, column in extra.items()}
    try:
        formula = Formula.trace(loss.fn, (_SCORES[0], _LABELS[0]), params | first_row)
    except (TypeError, IndexError):
        return None  # it indexes with y, or has a fault that `fit` will explain
    if formula.shape:
        return None
    params = jax.tree.map(np.asarray, params)
    columns = {name: extra[name] for name in formula.names if name in extra}
    n_rows = max(map(len, columns.values()), default=1)
    # Every pairing is spelled out on the host, since a loop over flat arrays is the quickest program to compile.
    shape = (len(_LABELS), len(_SCORES), _ROWS if columns else 1)
    label, score, row = np.indices(shape).reshape(len(shape), -1)
    program = _program(jax.tree.structure(formula))
    for first in range(0, n_rows, _ROWS):
        rows = {name: column[(first + row) % n_rows] for name, column in columns.items()}
        values = np.asarray(program(formula, params, _SCORES[score], _LABELS[label], rows))
        negative, positive = values.reshape(shape)
        ignores_zeros = (negative == negative[0]).all(0)
        if not (ignores_zeros | _expects_probabilities(negative, positive)).all():
            return None
    if ignores_zeros.all():
        return "does not depend on raw where y is 0, as if y were -1 or 1. For that sign, write 2 * y - 1"
    return "treats raw as a probability. For the probability, write jax.nn.sigmoid(raw)"


@functools.lru_cache(_KEPT_PROGRAMS)
def _program(formula_structure: Hashable) -> Callable[..., jax.Array]:
    """A program for each formula, which JAX frees once this cache lets go of it."""

    def values(formula: Formula, params: dict[str, Array], raw: Array, y: Array, rows: dict[str, Array]) -> jax.Array:
        return jax.vmap(lambda raw, y, row: formula(raw, y, named=params | row))(raw, y, rows)

    return jax.jit(values, compiler_options=_UNOPTIMISED)


def _expects_probabilities(negative: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """(rows,) whether the loss is undefined on both sides of 0 to 1, or is least where the score equals the label.

    `negative` and `positive` are the (scores, rows) losses for a y of 0 and of 1.
    """
    is_confined = np.isfinite(positive[_HALF]) & ~np.isfinite(positive[_BELOW]) & ~np.isfinite(negative[_ABOVE])
    aims_at_labels = (negative[_ZERO] <= negative).all(0) & (positive[_ONE] <= positive).all(0)
    return is_confined | (aims_at_labels & (positive[_ONE] < positive[_HALF]))
