"""Candidates run side by side, and each stops once it is past its best round or cannot catch up."""

from collections.abc import Callable

import numpy as np

from jaxboost.selection.held_out import HeldOut, mean_score

_LAP = 4  # rounds between decisions
_FIRST_DROP = 16  # small trees start slowly
_DOUBLINGS = 2
_LEAST_PATIENCE = 8
_PATIENCE = 0.3  # of the rounds up to the best
_DOUBT = 0.5
_WINDOW = 0.15  # of a round's number: how far on either side the scores are averaged to judge it


class Runner:
    """One candidate's fits on some folds.

    Attributes:
        scores: Their mean after each round. Lower is better.
    """

    def __init__(self, runs: list[HeldOut]) -> None:
        self._runs = runs
        self.scores = [mean_score(runs, 0)]

    @property
    def rounds(self) -> int:
        return len(self.scores) - 1

    def run(self, rounds: int, on_rounds: Callable[[int], object]) -> None:
        """Until there are so many."""
        for run in self._runs:
            more = rounds + 1 - len(run.scores)
            for _ in range(more):
                run.advance()
            on_rounds(more)
        self.scores += [mean_score(self._runs, number) for number in range(len(self.scores), rounds + 1)]

    def join(self, runs: list[HeldOut], on_rounds: Callable[[int], object]) -> None:
        """Add folds, and bring them up to the others."""
        rounds = self.rounds
        self._runs += runs
        self.scores = []
        self.run(rounds, on_rounds)

    def smoothed(self) -> np.ndarray:
        """Infinite where a score is missing. Averaging keeps one lucky round from being taken for the best."""
        scores = np.array(self.scores)
        is_known = np.isfinite(scores)
        number = np.arange(len(scores))
        reach = (_WINDOW * number).astype(int)
        start = number - reach
        stop = np.minimum(number + reach + 1, len(scores))
        total = np.cumulative_sum(np.where(is_known, scores, 0), include_initial=True)
        count = np.cumulative_sum(is_known, include_initial=True)
        return np.where(is_known, (total[stop] - total[start]) / np.maximum(count[stop] - count[start], 1), np.inf)

    def best_round(self) -> int:
        return int(self.smoothed().argmin())

    def trusted_rounds(self) -> float:
        """The best round, shrunk towards 0 as far as its gain over the start could be chance (James and Stein)."""
        best = self.best_round()
        variance = sum(run.variances[best] for run in self._runs) / len(self._runs) ** 2
        gain = self.scores[0] - self.scores[best]
        return best * max(1 - _DOUBT * variance / gain**2, 0) if variance and gain else best

    def is_past_its_best(self) -> bool:
        best = self.best_round()
        return self.rounds - best >= max(_LEAST_PATIENCE, _PATIENCE * best)

    def hope(self) -> float:
        """Its score if the next doublings of its rounds each gained as much as the last. They seldom gain more."""
        scores = self.smoothed()
        halfway = scores[: self.rounds // 2 + 1].min()
        if self.rounds < _FIRST_DROP or halfway == np.inf:
            return -np.inf
        return scores.min() - _DOUBLINGS * (halfway - scores.min())


def race(runners: list[Runner], most: int, on_rounds: Callable[[int], object]) -> Runner | None:
    """The one that reaches the lowest score within `most` rounds, or None if none has a score."""
    running = runners
    while running := [runner for runner in running if runner.rounds < most and not runner.is_past_its_best()]:
        for runner in running:
            runner.run(min(runner.rounds + _LAP, most), on_rounds)
        lead = min(runner.smoothed().min() for runner in runners)
        running = [runner for runner in running if runner.hope() <= lead]
    winner = min(runners, key=lambda runner: runner.smoothed().min())
    return winner if winner.smoothed().min() < np.inf else None
