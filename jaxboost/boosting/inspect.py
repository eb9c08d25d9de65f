"""What `method="auto"` makes of a loss."""

from typing import Any

import jax
import numpy as np

from jaxboost.boosting.problem import Problem, prepare
from jaxboost.boosting.round import Round
from jaxboost.boosting.start import start
from jaxboost.boosting.transforms import compiled
from jaxboost.config import Config
from jaxboost.data.dataset import dataset
from jaxboost.losses.catalog import as_loss


def working_derivatives(loss: Any, raw: Any, y: Any, **extra: Any) -> tuple[str, np.ndarray, np.ndarray]:
    """The rule for rows with these scores, targets and columns, and the g and h that it would grow a tree on."""
    raw = np.asarray(raw, float)
    data = dataset(np.zeros((len(raw), 1)), y, offset=raw, extra=extra)
    uses_secants, g, h = _derivatives(prepare(as_loss(loss), data, Config(intercept=0.0), None))
    g, h = (np.asarray(x).T[: len(raw)].reshape(raw.shape) for x in (g, h))
    return "secant" if uses_secants else "newton", g, h


@compiled
def _derivatives(problem: Problem) -> tuple[jax.Array, ...]:
    state = start(problem)
    g, h, _ = Round(problem, state, problem.train.objective).derivatives()
    return state.uses_secants, g, h
