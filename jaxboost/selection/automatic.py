"""`n_estimators="auto"`: choosing a fit's settings by what they do on held-out rows.

Two shapes of tree race each other at a high rate. The winner's best round says how far boosting should go, as the
product of rounds and rate. The final fits go that far on all rows, in more and smaller steps, and are averaged.
"""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxboost.boosting.fit import Rounds, started
from jaxboost.boosting.run.flow import read
from jaxboost.boosting.target_statistics import features_with_statistics
from jaxboost.choice import AUTO_RULES, FIRST_TRIED, STARTS, Choice, Reason
from jaxboost.config import PLAIN, Config, PlainConfig, recorded_params
from jaxboost.data.dataset import Dataset
from jaxboost.data.shards import hosts_of
from jaxboost.losses.loss import Loss
from jaxboost.losses.supplied import ROUND, supplied_names
from jaxboost.model.model import Model
from jaxboost.selection.averaging import fit_mean
from jaxboost.selection.folds import Folds
from jaxboost.selection.held_out import HeldOut
from jaxboost.selection.monitored import Monitors, fit_plainly, progress_bar
from jaxboost.selection.race import Runner, race
from jaxboost.selection.splits import Split, enough, live_rows, splits_of

Settings = dict[str, Any]  # arguments of `Config`

# Deep trees with few leaves suit targets with interactions, and small, varied ones suit the others.
_SHAPES: tuple[Settings, ...] = (
    {"max_depth": 10, "subsample": 0.9, "colsample_bylevel": 0.5},
    {"max_depth": 4, "subsample": 0.8, "colsample_bylevel": 0.3},
)
_MORE_FEATURES = 0.45  # what the second final fit adds to the share of features, since tables differ in what they want
_LEAVES = 48
_LEAVES_OF_LARGE_TABLES = 128
_LARGE_TABLE = 100_000  # rows

_SEARCH_RATE = 0.2
_LEAST_RATE = 0.03  # of a tree in the final model, after averaging
_MOST_SEARCH_ROUNDS = 300
_MOST_SCHEDULED_ROUNDS = 2000
_FINAL_ROUNDS = 1600  # that the rate is lowered to fill
_THRIFT = 0.7  # beyond a large table, those fall as this power of the rows: more rows leave less to gain by small steps
_ROOM_FOR_TWO = 3  # times the rounds of the search: with fewer, one fit at half the rate does better than two
_MOST_FINAL_ROUNDS = 20_000
_SMALLER_STEPS = 1.1  # how much further they can go before they overfit

_ROWS_TO_RACE = 1000  # held-out rows that are enough to tell shapes apart
_ROWS_TO_STOP = 1500  # and to find the best round
_ROUNDS_TO_STOP = 300  # in all folds: a long curve is so flat at its lowest that more folds would gain nothing
_MOST_RACING_FOLDS = 2


class _Pilot(NamedTuple):
    """What a start on all rows shows of the loss.

    Attributes:
        found: Settings that spare later starts the search for the intercept, and any trials of `method="auto"`.
        is_convex: Whether the loss is known to be convex and fixed, so that the mean of two fits is no worse than they.
    """

    found: Settings
    is_convex: bool


def fit_automatically(
    loss: Loss, data: Dataset, config: Config, valid: Dataset | None, cv: Folds | None, monitors: Monitors
) -> Model:
    """Choose the rounds and the settings that `config` leaves at None, and fit. The data sets have been checked."""
    shapes = _shapes(config, data)
    pilot = _pilot(loss, data, dataclasses.replace(config, **shapes[0]), valid)
    splits = splits_of(loss, data, valid, cv, int(config.random_state))
    # The values of a loss that names the round cannot be compared between rounds.
    can_compare = bool(monitors.metrics) or ROUND not in supplied_names(loss, data.extra)
    found = None
    if splits and can_compare:
        searched = dataclasses.replace(config, **pilot.found)
        found = _search(loss, searched, shapes, splits, monitors, uses_all=cv is not None)
    if valid is None:  # the metrics have done their work, and say little of the training rows
        monitors = monitors._replace(metrics={})
    if found is None:
        return fit_plainly(loss, data, config, valid, None, monitors)

    shape, rounds = found
    affordable = _FINAL_ROUNDS * min(1, _LARGE_TABLE / live_rows(data)) ** _THRIFT
    is_random = _is_random(dataclasses.replace(config, **shape).plain())
    members = 2 if pilot.is_convex and is_random and _ROOM_FOR_TWO * rounds <= affordable else 1
    chosen = shape | _final_steps(config, rounds, affordable, members)
    first = dataclasses.replace(config, **chosen)
    if members == 1:
        model = fit_plainly(loss, data, first, valid, None, monitors)
    else:
        second = dataclasses.replace(first.reseeded(1), **pilot.found)
        if "colsample_bylevel" in chosen:
            second = dataclasses.replace(second, colsample_bylevel=chosen["colsample_bylevel"] + _MORE_FEATURES)
        model = fit_mean(loss, data, [first, second], valid, monitors)
    return dataclasses.replace(model, resume=model.resume | recorded_params(chosen))


def _search(
    loss: Loss, config: Config, shapes: list[Settings], splits: list[Split], monitors: Monitors, *, uses_all: bool
) -> tuple[Settings, float] | None:
    """The best shape, and its best round at the rate of the search, scaled to all rows. None if nothing has a score."""
    most = _MOST_SCHEDULED_ROUNDS if callable(config.learning_rate) else _MOST_SEARCH_ROUNDS
    if not callable(config.learning_rate):
        config = dataclasses.replace(config, learning_rate=_search_rate(config))
    racing = min(enough(splits, _ROWS_TO_RACE), _MOST_RACING_FOLDS)
    with contextlib.ExitStack() as stack:
        bar = stack.enter_context(progress_bar(monitors.progress, None, "Choosing settings"))

        def runs_of(shape: Settings, pairs: list[tuple[Dataset, Dataset]]) -> list[HeldOut]:
            shaped = dataclasses.replace(config, n_estimators=most, **shape)
            fits = [stack.enter_context(started(loss, train, shaped, held_out)) for train, held_out in pairs]
            return [HeldOut(Rounds(fit, most, keeps_trees=False), monitors.metrics) for fit in fits]

        pairs = [split.datasets() for split in splits[:racing]]
        runners = [Runner(runs_of(shape, pairs)) for shape in shapes]
        winner = race(runners, most, bar.update)
        if winner is None:
            return None
        shape = shapes[runners.index(winner)]
        if not uses_all:
            affordable = _ROUNDS_TO_STOP // max(winner.rounds, 1)
            splits = splits[: max(racing, min(enough(splits, _ROWS_TO_STOP), affordable))]
        winner.join(runs_of(shape, [split.datasets() for split in splits[racing:]]), bar.update)
        race([winner], most, bar.update)
    return shape, winner.trusted_rounds() / float(np.mean([split.share for split in splits]))


def _search_rate(config: Config) -> float:
    return max(_SEARCH_RATE, float(config.learning_rate or 0))  # type: ignore[arg-type]


def _final_steps(config: Config, rounds: float, affordable: float, members: int) -> Settings:
    """Each member's rounds, and its rate if that is open, which go as far as so many rounds of the search."""
    if callable(config.learning_rate):
        return {"n_estimators": round(rounds)}
    chosen: Settings = {}
    distance = rounds * _search_rate(config)
    if config.learning_rate is None:
        rate = members * max(distance / affordable, _LEAST_RATE)
        chosen["learning_rate"] = round(min(rate, _SEARCH_RATE), 3)
    rate = float(config.learning_rate or chosen["learning_rate"])
    distance *= _SMALLER_STEPS if rate < _SEARCH_RATE else 1
    return chosen | {"n_estimators": min(round(distance / rate), _MOST_FINAL_ROUNDS)}


def _is_random(config: PlainConfig) -> bool:
    shares = config.subsample, config.colsample_bytree, config.colsample_bylevel
    return config.target_statistics or any(share < 1 for share in shares)


def _shapes(config: Config, data: Dataset) -> list[Settings]:
    """Those of `_SHAPES` that still differ, without the settings that were given."""
    shared: Settings = {}
    if config.max_depth is None and config.max_leaves is None:
        shared["max_leaves"] = _LEAVES if live_rows(data) <= _LARGE_TABLE else _LEAVES_OF_LARGE_TABLES
    if config.target_statistics is None and hosts_of(data.mesh).count == 1:
        shared["target_statistics"] = bool(features_with_statistics(data.columns))
    given = {name for name in PLAIN if getattr(config, name) is not None}
    if "colsample_bytree" in given:
        given.add("colsample_bylevel")
    shapes = [shared | {name: value for name, value in shape.items() if name not in given} for shape in _SHAPES]
    return [shape for index, shape in enumerate(shapes) if shape not in shapes[:index]]


def _pilot(loss: Loss, data: Dataset, config: Config, valid: Dataset | None) -> _Pilot:
    """This start also reports a bad row by the user's own number for it, which a fold could not."""
    with started(loss, data, dataclasses.replace(config, n_estimators=0, target_statistics=False), valid) as fit:
        chosen = fit.first.choice
    reason = read(chosen.reason)
    found: Settings = {"intercept": np.array(fit.first.intercept)}
    if config.method == "auto" and reason >= FIRST_TRIED:
        rule, *later = AUTO_RULES[read(chosen.first_rule) :]
        step = tuple(np.asarray(chosen.step).tolist())
        found["method"] = Choice(STARTS[read(chosen.start)], rule, step, tuple(later))  # type: ignore[arg-type]
    return _Pilot(found, reason in (Reason.SMOOTH, Reason.KINKED) and not fit.problem.train.objective.varies)
