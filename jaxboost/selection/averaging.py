"""The mean of a few fits, as one ordinary model. It errs less than one fit with as many trees."""

import contextlib
import dataclasses

import jax
import numpy as np

from jaxboost.boosting.fit import Rounds, started
from jaxboost.boosting.mean_scores import mean_state
from jaxboost.config import Config
from jaxboost.data.dataset import Dataset
from jaxboost.losses.loss import Loss
from jaxboost.model.model import Model, split_intercept
from jaxboost.model.status import raise_for
from jaxboost.selection.monitored import MetricLog, Monitors, progress_bar


def fit_mean(loss: Loss, data: Dataset, configs: list[Config], valid: Dataset | None, monitors: Monitors) -> Model:
    """The members take turns, so `model[:k]` and the history mean what they do for any model.

    The configs have the same rounds and the same size of tree.
    """
    most = configs[0].plain().n_estimators
    with contextlib.ExitStack() as stack:
        members = [Rounds(stack.enter_context(started(loss, data, config, valid)), most) for config in configs]
        fit = members[0].fit
        states = [member.state for member in members]
        log = MetricLog(fit, monitors.metrics) if monitors.metrics else None
        losses = [fit.first.losses]

        def model_so_far() -> Model:
            rounds = (len(losses) - 1) // len(members)
            history = {name: np.array([np.asarray(entry[name]) for entry in losses]) for name in losses[0]}
            history |= {} if log is None else log.history()
            history = {name: values[: rounds * len(members) + 1] for name, values in history.items()}
            return dataclasses.replace(_interleaved([member.model(rounds) for member in members]), history=history)

        try:
            with progress_bar(monitors.progress, most * len(members)) as bar:
                for turn in range(most * len(members)):
                    index = turn % len(members)
                    if not members[index].advance():
                        break
                    states[index] = members[index].state
                    mean = mean_state(fit.problem, states)
                    if log is not None:
                        log.add(mean)
                    losses.append(mean.losses)
                    bar.update()
        except KeyboardInterrupt as interrupt:
            interrupt.model = model_so_far()  # type: ignore[attr-defined]
            raise
        return model_so_far()


def _interleaved(models: list[Model]) -> Model:
    for model in models:
        raise_for(int(model.status))

    def in_turns(*stacks: np.ndarray) -> np.ndarray:
        return np.stack(stacks, 1).reshape(-1, *stacks[0].shape[1:]) if stacks[0].size else np.concatenate(stacks)

    trees = jax.tree.map(in_turns, *(model.trees for model in models))
    return dataclasses.replace(
        models[0],
        trees=dataclasses.replace(trees, values=trees.values / len(models)),
        intercept_terms=split_intercept(np.mean([model.intercept for model in models], 0)),
        kept_rounds=np.array(len(trees), np.int32),
    )
