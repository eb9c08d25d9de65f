"""A plain fit: so many rounds with the settings as they are given."""

import dataclasses
import sys
from collections.abc import Callable

import jax
import numpy as np

from jaxboost.boosting import collect, loop, resume
from jaxboost.boosting.checks import checked_pair, precision_for, raise_if_failed
from jaxboost.boosting.collect import first_losses, joined, on_host
from jaxboost.boosting.loop import Record
from jaxboost.boosting.placement import placed
from jaxboost.boosting.prepare import prepare
from jaxboost.boosting.problem import Problem
from jaxboost.boosting.run.flow import is_traced, is_tracing, read
from jaxboost.boosting.run.replay import Flat
from jaxboost.boosting.state import State
from jaxboost.config import Config, checked_config
from jaxboost.data.dataset import Dataset
from jaxboost.data.shards import hosts_of
from jaxboost.kernels.layout import Array
from jaxboost.losses.catalog import as_loss
from jaxboost.losses.loss import Loss
from jaxboost.losses.unread import warn_if_unread
from jaxboost.model import assemble
from jaxboost.model.model import Model, require_same_link
from jaxboost.model.status import raise_for
from jaxboost.model.tree import Tree

_DEFAULTS = Config()
_CALLBACK_ROUNDS = 10


def fit(
    loss: Loss | Callable | str,
    data: Dataset,
    config: Config = _DEFAULTS,
    *,
    valid: Dataset | None = None,
    init_model: Model | None = None,
    callback: Callable[[Model], object] | None = None,
    progress: bool | None = None,
) -> Model:
    """Boost trees to minimise `loss`. It may be called under `jax.jit`, `jax.vmap` and `jax.grad`.

    Args:
        loss: `fn(raw, y, **named)` for one row, a `Loss`, or the name of a built-in.
        data: From `dataset`.
        config: How to boost.
        valid: From `dataset(..., like=data)`. Its loss is recorded in `Model.history`, and early stopping watches it.
        init_model: A model to add `config.n_estimators` rounds to.
        callback: Called with the model so far, at least every 10 rounds. It returns true to stop.
        progress: Whether to show a bar. None shows one on a terminal or in a notebook.

    Raises:
        KeyboardInterrupt: On Ctrl-C, with the rounds so far as its `model`.
    """
    loss = as_loss(loss)
    rounds = checked_config(config).plain().n_estimators
    data, valid = checked_pair(data, valid)
    with precision_for(data, may_switch=not is_traced(loss, data, config, valid, init_model)):
        old_trees = None
        with hosts_of(data.mesh).together():
            if init_model is not None:
                old_trees = resume.kept_trees(init_model, loss, data)
                require_same_link(init_model, loss.inverse_link)
                config = dataclasses.replace(config, intercept=init_model.intercept)
        with placed(prepare(loss, data, config, valid), init_model) as problem:
            warn_if_unread(loss, data)
            run, state = _begin(_Run(loss, data, valid, problem, init_model, old_trees, []))
            if not is_tracing():
                return _run_rounds(run, state, rounds, callback, progress)
            if callback is not None:
                raise TypeError(
                    "A callback cannot run under a JAX transform. Use `init` and `step` in a scan of your own."
                )
            state, records = loop.all_rounds(problem, state, rounds)
            return run.model(state, records, state.progress.best_round)


@dataclasses.dataclass(frozen=True)
class _Run:
    """A call of `fit`. `history` has the losses before its own rounds, and `old_trees` those of `init_model`."""

    loss: Loss
    data: Dataset
    valid: Dataset | None
    problem: Problem
    init_model: Model | None
    old_trees: Tree | None
    history: list[dict[str, Array]]

    def model(self, state: State, records: Record, kept: Array) -> Model:
        trees = collect.trees_of(self.problem, self.data, records)
        if self.old_trees is not None:
            trees = assemble.concatenate(self.old_trees, trees)
        history = joined([*self.history, jax.tree.map(on_host, records.losses)])
        return collect.model_of(self.loss, self.problem, state, trees, history, kept, self.init_model)


def _begin(run: _Run) -> tuple[_Run, State]:
    problem = run.problem
    if run.old_trees is not None and (len(run.old_trees.shape) > 1) != (problem.plan.trees > 1):
        raise ValueError("init_model was fitted with another multi_strategy than this Config has.")
    state = loop.start(problem, runs_trials=run.init_model is None)
    history = [first_losses(state)]
    if run.init_model is not None and run.old_trees is not None:
        state, losses = resume.resume(problem, state, run.data.edges, run.init_model, run.old_trees)
        history.append(jax.tree.map(on_host, losses))
    raise_if_failed(state, run.loss, run.data, run.valid)
    return dataclasses.replace(run, history=history), state


def _run_rounds(
    run: _Run, first: State, rounds: int, callback: Callable[[Model], object] | None, progress: bool | None
) -> Model:
    from tqdm import tqdm

    hosts = hosts_of(run.data.mesh)
    has_callback = any(hosts.gather(callback is not None))
    records = collect.Records(run.problem, first)
    latest = Flat.of(first)

    def model_so_far(*, at_best: bool = False) -> Model:
        state = latest.tree()
        raise_if_failed(state, run.loss, run.data, run.valid)
        done = np.asarray(state.progress.round)
        own_rounds = records.first(done - read(first.progress.round))
        return run.model(state, own_rounds, state.progress.best_round if at_best else done)

    def is_stopped() -> bool:
        model = model_so_far()
        with hosts.together():
            stops = callback is not None and bool(callback(model))
        return any(hosts.gather(stops))

    done = 0
    try:
        with tqdm(total=rounds, unit="round", disable=_hides_bar(progress), leave=bool(progress)) as bar:
            for done, (state, record) in enumerate(loop.each_round(run.problem, first, rounds), 1):
                records.add(record)  # before the state, so that Ctrl-C never finds a state without its trees
                latest = state
                if bar.update():
                    bar.set_postfix({name: np.asarray(loss).item() for name, loss in state.tree().losses.items()})
                if has_callback and done % _CALLBACK_ROUNDS == 0 and is_stopped():
                    break
        if has_callback and (done % _CALLBACK_ROUNDS or not done):
            is_stopped()
    except KeyboardInterrupt as interrupt:
        interrupt.model = model_so_far() if done else None  # type: ignore[attr-defined]
        raise
    model = model_so_far(at_best=True)
    raise_for(int(model.status))
    return model


def _hides_bar(progress: bool | None) -> bool | None:
    """As tqdm takes it: None hides the bar except on a terminal."""
    if progress is not None:
        return not progress
    return False if "ipykernel" in sys.modules else None
