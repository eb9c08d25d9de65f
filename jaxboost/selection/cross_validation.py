"""Cross-validation: the folds share the bins and the compiled stages, and run round by round together."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxboost.boosting.checks import checked_pair, precision_for
from jaxboost.boosting.fit import Rounds, started
from jaxboost.boosting.run.flow import is_traced, read
from jaxboost.config import Config, checked_config
from jaxboost.data.dataset import Dataset
from jaxboost.data.row_order import in_row_order
from jaxboost.losses.catalog import as_loss
from jaxboost.losses.loss import Loss, LossLike
from jaxboost.losses.unread import warn_if_unread
from jaxboost.model.model import Model
from jaxboost.model.status import raise_for
from jaxboost.selection.folds import Fold, Folds, folds_of
from jaxboost.selection.held_out import HeldOut, mean_score
from jaxboost.selection.metrics import Metric, Metrics, as_metrics, read_names
from jaxboost.selection.monitored import Best, progress_bar

_DEFAULTS = Config()


class CrossValidation(NamedTuple):
    """What `cv` returns.

    Attributes:
        oof: (rows,) or (rows, outputs) out-of-fold raw scores, with offsets, in the rows' order. A row that several
            folds hold out gets their mean, and one that none does gets NaN.
        history: The mean over the folds of each entry of `Model.history`.
        best_round: The round with the best mean of the first metric, or else of the held-out loss.
        models: One for each fold. With `early_stopping_rounds` they, and `oof`, are those of the best round.
    """

    oof: np.ndarray
    history: dict[str, np.ndarray]
    best_round: int
    models: list[Model]


def cv(
    loss: LossLike,
    data: Dataset,
    config: Config = _DEFAULTS,
    *,
    folds: Folds = 5,
    metrics: Metrics = None,
    progress: bool | None = None,
) -> CrossValidation:
    """Fit a model for each fold, and score the rows that it held out.

    Args:
        loss: As in `fit`.
        data: From `dataset`.
        config: How to boost. Early stopping watches the mean over the folds, and stops them all.
        folds: A number of folds, which are stratified by the target and keep groups whole; a scikit-learn splitter;
            or pairs of training and held-out row indices.
        metrics: As in `fit`.
        progress: Whether to show a bar. None shows one on a terminal or in a notebook.
    """
    loss = as_loss(loss)
    data, _ = checked_pair(data, None)
    if is_traced(loss, data, checked_config(config)):
        raise TypeError("cv cannot run under a JAX transform. Map `fit` over weights that are 0 on the held-out rows.")
    if config.is_automatic and not config.early_stopping_rounds:
        raise ValueError(
            "cv needs a number for n_estimators. Add early_stopping_rounds to find the best, or take the settings of "
            "an automatic fit: Config(**model.best_params)."
        )
    named = as_metrics(metrics)
    warn_if_unread(loss, data, read_elsewhere=read_names(named, data), splits_groups=True)
    return cross_validate(loss, data, config, folds_of(data, folds, int(config.random_state)), named, progress)


def cross_validate(
    loss: Loss, data: Dataset, config: Config, folds: list[Fold], metrics: Mapping[str, Metric], progress: bool | None
) -> CrossValidation:
    """`cv`, once its arguments have been checked."""
    most = config.plain().n_estimators
    patience = config.early_stopping_rounds
    with precision_for(data, may_switch=True), contextlib.ExitStack() as stack:
        runs = []
        for index, fold in enumerate(folds):
            own = dataclasses.replace(config.reseeded(index), early_stopping_rounds=None)
            train, held_out = fold.datasets(data)
            runs.append(HeldOut(Rounds(stack.enter_context(started(loss, train, own, held_out)), most), metrics))
        best = Best(0, mean_score(runs, 0))
        scores = [_scores(run) for run in runs]
        bar = stack.enter_context(progress_bar(progress, most))
        done = 0
        while done < most and done - best.round < (patience or np.inf):
            done += 1
            for run in runs:
                run.advance()
                if run.has_failed:
                    run.rounds.fit.raise_if_failed(run.rounds.state)
            best = best.after(done, mean_score(runs, done))
            for index, run in enumerate(runs):
                if done == (best.round if patience else read(run.state.progress.best_round)):
                    scores[index] = _scores(run)
            bar.update()
        if np.isnan(best.value):
            raise ValueError(f"The metric {next(iter(metrics))!r} is NaN in every round and fold.")
        models = [run.model(best.round if patience else read(run.state.progress.best_round)) for run in runs]
    for model in models:
        raise_for(int(model.status))
    history = {name: np.mean([model.history[name] for model in models], 0) for name in models[0].history}
    oof = _out_of_fold(data, folds, scores)
    return CrossValidation(oof[:, 0] if loss.n_outputs is None else oof, history, best.round, models)


def _scores(run: HeldOut) -> np.ndarray:
    return np.array(in_row_order(run.rounds.fit.valid, run.state.scores.valid.raw))  # type: ignore[arg-type,union-attr]


def _out_of_fold(data: Dataset, folds: list[Fold], scores: list[np.ndarray]) -> np.ndarray:
    total = np.zeros((data.n_rows, scores[0].shape[1]))
    times = np.zeros((data.n_rows, 1))
    for fold, of_fold in zip(folds, scores, strict=True):
        total[fold.held_out] += fold.held_out_scores(data, of_fold)
        times[fold.held_out] += 1
    return total / np.where(times > 0, times, np.nan)
