"""What `method="auto"` makes of a loss."""

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxboost.boosting import loop
from jaxboost.boosting.placement import placed
from jaxboost.boosting.prepare import prepare
from jaxboost.boosting.round import begin_round
from jaxboost.config import Config
from jaxboost.data.dataset import dataset
from jaxboost.losses.loss import Loss


def working_derivatives(loss: Loss, raw: ArrayLike, y: ArrayLike) -> tuple[str, np.ndarray, np.ndarray]:
    """The rule for rows with these scores and targets, and the g and h that it would grow a tree on."""
    scores = np.asarray(raw, float)
    data = dataset(np.zeros((len(scores), 1)), y, offset=scores)
    with placed(prepare(loss, data, Config(intercept=0.0), None)) as problem:
        state = loop.start(problem, runs_trials=False)
        rule = problem.plan.rule.narrowed(state.rule)
        gradients, _ = rule.gradients(begin_round(problem, state), state.rule)
    g, h = (part.T[: len(scores)].reshape(scores.shape) for part in jax.device_get(gradients))
    return rule.in_use.name, g, h
