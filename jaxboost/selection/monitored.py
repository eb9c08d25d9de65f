"""A plain fit from start to end, with all that watches its rounds: metrics, a callback and a progress bar."""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting.collect import joined
from jaxboost.boosting.fit import Fit, History, Rounds, started, with_learned
from jaxboost.boosting.run.flow import is_tracing, read
from jaxboost.boosting.state import State
from jaxboost.config import Config
from jaxboost.data.dataset import Dataset
from jaxboost.data.shards import hosts_of
from jaxboost.kernels.layout import Array
from jaxboost.losses.loss import Loss
from jaxboost.model.model import Model
from jaxboost.model.status import raise_for
from jaxboost.selection.metrics import Judge, Metric, best_round

if TYPE_CHECKING:
    from tqdm import tqdm

Callback: TypeAlias = Callable[[Model], object]

_QUIET_SECONDS = 0.5  # a bar that was not asked for appears only after so long


class Monitors(NamedTuple):
    """As `fit` takes them."""

    metrics: Mapping[str, Metric]
    callback: Callback | None = None
    progress: bool | None = None


def fit_plainly(
    loss: Loss, data: Dataset, config: Config, valid: Dataset | None, init_model: Model | None, monitors: Monitors
) -> Model:
    """So many rounds, with the settings as they are given."""
    rounds = config.plain().n_estimators
    patience = None
    if monitors.metrics and valid is not None:  # then the first metric stops the fit, and the loss does not
        patience = config.early_stopping_rounds
        config = dataclasses.replace(config, early_stopping_rounds=None)
    with started(loss, data, config, valid, init_model) as fit:
        log = MetricLog(fit, monitors.metrics) if monitors.metrics else None
        if not is_tracing():
            return _run(Rounds(fit, rounds), rounds, log, patience, monitors)
        if monitors.callback is not None:
            raise TypeError("A callback cannot run under a JAX transform. Use `init` and `step` in a scan of your own.")
        return _scan(fit, rounds, log, patience)


class MetricLog:
    """A fit's metrics in each round: on the validation rows, or without those on the training rows.

    Attributes:
        first_round: That of the fit's first state. The rounds of an `init_model` before it are not measured.
    """

    def __init__(self, fit: Fit, metrics: Mapping[str, Metric]) -> None:
        self._fit = fit
        self.judge = Judge(metrics, fit.loss, fit.valid or fit.data, "train_" if fit.valid is None else "valid_")
        self.first_round = len(fit.history["train"]) - 1
        self._values = {name: [value] for name, value in self.measure(fit.first).items()}

    def measure(self, state: State) -> History:
        raw = state.raw if state.scores.valid is None else state.scores.valid.raw
        return self.judge(raw, self._fit.params(state))

    def add(self, state: State) -> None:
        for name, value in self.measure(state).items():
            self._values[name].append(value)

    @property
    def latest(self) -> float:
        """The first metric, with the sign that makes lower better."""
        return self.judge.sign * float(self._values[self.judge.watched][-1])

    def history(self, scanned: History | None = None) -> History:
        """With NaN for the rounds that were not measured, and then the `scanned` values of a traced fit."""
        unmeasured = [np.nan] * self.first_round
        if scanned is None:
            return {name: np.array(unmeasured + values) for name, values in self._values.items()}
        return {
            name: jnp.append(jnp.array(unmeasured + values), scanned[name]) for name, values in self._values.items()
        }

    def best_round(self, history: History, patience: int) -> Array:
        values = history[self.judge.watched][self.first_round :]
        if not isinstance(values, jax.core.Tracer) and np.isnan(values).all():
            raise ValueError(f"Early stopping watches {self.judge.watched}, which is NaN in every round.")
        return self.first_round + best_round(self.judge.sign * values, patience)


def progress_bar(progress: bool | None, total: int | None, description: str | None = None) -> "tqdm":
    """None shows it on a terminal or in a notebook."""
    from tqdm import tqdm

    if progress is not None:
        return tqdm(desc=description, total=total, unit="round", disable=not progress)
    disable = False if "ipykernel" in sys.modules else None
    return tqdm(desc=description, total=total, unit="round", disable=disable, leave=False, delay=_QUIET_SECONDS)


def _scan(fit: Fit, most: int, log: MetricLog | None, patience: int | None) -> Model:
    def measure(state: State) -> tuple[History, dict[str, jax.Array]]:
        assert log is not None
        return log.measure(state), state.learned.latest

    state, trees, history, measured = fit.scan(most, None if log is None else measure)
    kept: Array = state.progress.best_round
    if log is not None and measured is not None:
        values, learned = measured
        history = history | log.history(values)
        if patience is not None:
            kept = log.best_round(history, patience)
            first = jax.tree.map(lambda param: param[None], fit.first.learned.latest)
            at_best = jax.tree.map(lambda by_round: by_round[kept - log.first_round], joined([first, learned]))
            state = with_learned(state, at_best)
    return fit.model(state, trees, history, kept)


def _run(rounds: Rounds, most: int, log: MetricLog | None, patience: int | None, monitors: Monitors) -> Model:
    hosts = hosts_of(rounds.fit.data.mesh)
    has_callback = any(hosts.gather(monitors.callback is not None))

    def model_so_far(kept: int | None = None) -> Model:
        model = rounds.model(kept)
        return model if log is None else dataclasses.replace(model, history=model.history | log.history())

    def is_stopped_by_callback() -> bool:
        model = model_so_far()
        with hosts.together():
            stops = monitors.callback is not None and bool(monitors.callback(model))
        return any(hosts.gather(stops))

    done = 0
    best = Best(0, np.nan if log is None else log.latest)
    try:
        with progress_bar(monitors.progress, most) as bar:
            while done - best.round < (patience or np.inf) and rounds.advance():
                done += 1
                if log is not None:
                    log.add(rounds.state)
                    best = best.after(done, log.latest)
                if bar.update():
                    bar.set_postfix({name: np.asarray(loss).item() for name, loss in rounds.state.losses.items()})
                if has_callback and is_stopped_by_callback():
                    break
        if has_callback and not done:
            is_stopped_by_callback()
    except KeyboardInterrupt as interrupt:
        interrupt.model = model_so_far() if done else None  # type: ignore[attr-defined]
        raise
    kept = read(rounds.state.progress.best_round)
    if log is not None and patience is not None:
        kept = int(log.best_round(log.history(), patience))
    model = model_so_far(kept)
    raise_for(int(model.status))
    return model


class Best(NamedTuple):
    round: int
    value: float

    def after(self, number: int, value: float) -> "Best":
        is_better = value < self.value or (np.isnan(self.value) and not np.isnan(value))
        return Best(number, value) if is_better else self
