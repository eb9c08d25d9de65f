"""A fit that is scored on its validation rows after every round."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jaxboost.boosting.fit import Rounds
from jaxboost.boosting.run.flow import read
from jaxboost.data.row_order import on_this_host
from jaxboost.data.shards import hosts_of
from jaxboost.model.model import Model
from jaxboost.selection.folds import weight_of
from jaxboost.selection.metrics import Metric
from jaxboost.selection.monitored import MetricLog


class HeldOut:
    """A score is the first metric, or else the change in the loss since the start. Lower is better.

    Attributes:
        state: The fit's latest.
        scores: One for the start, and one for each round since. They are infinite once the fit has failed.
        variances: Of each score, had other rows been held out. That of a metric is not known, and is given as 0.
    """

    def __init__(self, rounds: Rounds, metrics: Mapping[str, Metric]) -> None:
        fit = rounds.fit
        assert fit.valid is not None
        self.rounds = rounds
        self.state = fit.first
        self._valid = fit.valid
        self._hosts = hosts_of(fit.valid.mesh)
        self._log = MetricLog(fit, metrics) if metrics else None
        self._divisor = 1 if fit.problem.plan.reports_sum else sum(self._hosts.gather(weight_of(fit.valid).sum()))
        first_terms = self._terms()
        self._first_terms = np.where(np.isfinite(first_terms), first_terms, 0)
        self.scores: list[float] = []
        self.variances: list[float] = []
        self._record()

    @property
    def has_failed(self) -> bool:
        return not read(self.state.progress.is_running)

    def advance(self) -> None:
        if not self.rounds.advance():
            self.scores.append(np.inf)
            self.variances.append(0)
            return
        self.state = self.rounds.state
        if self._log is not None:
            self._log.add(self.state)
        self._record()

    def model(self, kept: int) -> Model:
        model = self.rounds.model(kept)
        return model if self._log is None else dataclasses.replace(model, history=model.history | self._log.history())

    def _terms(self) -> np.ndarray:
        assert self.state.scores.valid is not None
        return on_this_host(self._valid, self.state.scores.valid.terms)

    def _record(self) -> None:
        score, variance = self._change_in_loss() if self._log is None else (self._log.latest, 0)
        self.scores.append(score)
        self.variances.append(variance)

    def _change_in_loss(self) -> tuple[float, float]:
        """And its variance. Terms are subtracted one by one, so that a huge one does not drown the others."""
        change = np.subtract(self._terms()[0], self._first_terms[0], dtype=np.float64)
        own = np.array([len(change), change.sum(), np.einsum("i,i", change, change)])
        count, total, squares = np.sum(self._hosts.gather(own), 0)
        if not np.isfinite(squares):
            return np.inf, 0
        return total / self._divisor, max(squares - total**2 / count, 0) / self._divisor**2


def mean_score(runs: list[HeldOut], number: int) -> float:
    """After so many rounds, over the folds that have one: a fold without a positive row has no AUC."""
    scores = [run.scores[number] for run in runs if not np.isnan(run.scores[number])]
    return sum(scores) / len(scores) if scores else np.nan
