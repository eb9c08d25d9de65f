"""`fit`, and the pure `init` and `step` that it is made of."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable

import jax
import numpy as np

from jaxboost.boosting import collect, loop, resume
from jaxboost.boosting.collect import joined, on_host
from jaxboost.boosting.loop import Record
from jaxboost.boosting.placement import placed
from jaxboost.boosting.prepare import prepare
from jaxboost.boosting.problem import Problem
from jaxboost.boosting.round import with_rule_in_use
from jaxboost.boosting.run.flow import is_traced, is_tracing, read
from jaxboost.boosting.run.packing import Part
from jaxboost.boosting.run.replay import Flat
from jaxboost.boosting.state import State
from jaxboost.config import Config
from jaxboost.data.dataset import Dataset, checked
from jaxboost.data.precision import strains_float32
from jaxboost.data.shards import hosts_of
from jaxboost.kernels.layout import Array
from jaxboost.losses.catalog import as_loss
from jaxboost.losses.loss import Loss
from jaxboost.losses.unread import warn_if_unread
from jaxboost.model import assemble
from jaxboost.model.model import Model, require_same_link
from jaxboost.model.status import Status, raise_for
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
    data, valid = _checked(data, valid)
    with _precision(data, may_switch=not is_traced(loss, data, config, valid, init_model)):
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
                return _run_rounds(run, state, config.n_estimators, callback, progress)
            if callback is not None:
                raise TypeError(
                    "A callback cannot run under a JAX transform. Use `init` and `step` in a scan of your own."
                )
            state, records = loop.all_rounds(problem, state, config.n_estimators)
            return run.model(state, records, state.progress.best_round)


def init(
    loss: Loss | Callable | str, data: Dataset, config: Config = _DEFAULTS, *, valid: Dataset | None = None
) -> State:
    """The state before the first round: the intercept, and the scores it gives."""
    with placed(_problem(loss, data, config, valid)) as problem:
        state = loop.start(problem)
    _raise_if_failed(state, as_loss(loss), data, valid)
    return _for_user(problem, state)


def step(
    loss: Loss | Callable | str, data: Dataset, config: Config, state: State, *, valid: Dataset | None = None
) -> tuple[State, tuple[Tree, dict[str, jax.Array]]]:
    """One round, as the body of a `lax.scan`: the next state, the round's tree, and the losses after it."""
    problem = _problem(loss, data, config, valid)
    objective = problem.train.objective
    is_same_shape = state.raw.shape == (objective.outputs, len(objective.y)) and len(state.usage) == problem.plan.trees
    if not is_same_shape or (state.scores.valid is None) != (valid is None):
        raise ValueError(
            "This state belongs to other data, another loss, or another validation set. Make one with `init`."
        )
    with placed(problem, state) as problem:
        state, record = resume.step_afresh(with_rule_in_use(problem, state), state)
    _raise_if_failed(state, as_loss(loss), data, valid)
    state = _for_user(problem, state)
    return state, (collect.trees_of(problem, data, record), state.losses)


def refit(loss: Loss | Callable | str, model: Model, data: Dataset, config: Config = _DEFAULTS) -> Model:
    """`model`'s splits, with the intercept and leaves that boosting finds on `data`, which is made with `like=model`.

    Gains and covers stay those of the first fit. A leaf that no row reaches gets 0.
    """
    loss = as_loss(loss)
    data = checked(data)
    if config.monotone_constraints:
        raise ValueError("refit cannot keep monotone_constraints. Use fit.")
    with _precision(data, may_switch=not is_traced(loss, data, config, model)):
        with hosts_of(data.mesh).together():
            trees = resume.kept_trees(model, loss, data)
        problem = prepare(loss, data, dataclasses.replace(config, early_stopping_rounds=None), None)
        warn_if_unread(loss, data)
        with placed(resume.with_limits_of(problem, trees), model) as problem:
            state = loop.start(problem)
            history = [_first_losses(state)]
            if len(trees):
                state, records = resume.refitted(problem, state, data.edges, trees, model.kept_rounds)
                history.append(jax.tree.map(on_host, records.losses))
                steps = on_host(records.steps)[..., : trees.cover.shape[-1]]
                values = steps if trees.shape[1:] else steps.swapaxes(1, 2).reshape(trees.values.shape)
                trees = dataclasses.replace(trees, values=values)
        _raise_if_failed(state, loss, data, None)
        return collect.model_of(loss, problem, state, trees, joined(history), model.kept_rounds, model)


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
    history = [_first_losses(state)]
    if run.init_model is not None and run.old_trees is not None:
        state, losses = resume.resume(problem, state, run.data.edges, run.init_model, run.old_trees)
        history.append(jax.tree.map(on_host, losses))
    _raise_if_failed(state, run.loss, run.data, run.valid)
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
        _raise_if_failed(state, run.loss, run.data, run.valid)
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


def _for_user(problem: Problem, state: State) -> State:
    """Made of true arrays, and knowing which offsets its scores include."""
    state = jax.tree.map(_true_array, state)
    offsets = problem.train.offset, None if problem.valid is None else problem.valid.offset
    return state._replace(scores=state.scores._replace(offsets=offsets))


def _true_array(leaf: Array | Part) -> Array:
    if isinstance(leaf, Part):
        return np.asarray(leaf)
    if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array):
        return leaf
    # The results of a program that was read from disk have an unpickled layout, which `lax.scan` takes for another.
    shards = [shard.data for shard in leaf.addressable_shards]
    return jax.make_array_from_single_device_arrays(leaf.shape, leaf.sharding, shards)


def _hides_bar(progress: bool | None) -> bool | None:
    """As tqdm takes it: None hides the bar except on a terminal."""
    if progress is not None:
        return not progress
    return False if "ipykernel" in sys.modules else None


def _first_losses(state: State) -> dict[str, Array]:
    return {name: on_host(loss)[None] for name, loss in state.losses.items()}


def _problem(loss: Loss | Callable | str, data: Dataset, config: Config, valid: Dataset | None) -> Problem:
    data, valid = _checked(data, valid)
    with _precision(data, may_switch=False):
        return prepare(as_loss(loss), data, config, valid)


def _checked(data: Dataset, valid: Dataset | None) -> tuple[Dataset, Dataset | None]:
    data = checked(data)
    hosts_of(data.mesh).require_same(**{"use of valid": valid is not None})
    return data, None if valid is None else checked(valid)


def _precision(data: Dataset, *, may_switch: bool) -> contextlib.AbstractContextManager:
    """float64, for this thread and this fit alone, if the data gain by it. A transform refuses those that need it."""
    bounds = (2.0**10, 2.0**30) if may_switch else (2.0**16, 2.0**50)
    if jax.dtypes.canonicalize_dtype(float) == np.float64 or not strains_float32(data, *bounds):
        return contextlib.nullcontext()
    if not may_switch:
        raise ValueError(
            "float32 cannot tell these targets, offsets or extra columns apart. A plain `fit` changes to float64 by "
            "itself; around a transform, `init` or `step`, use `with jax.enable_x64(True):`, or centre and scale them."
        )
    return jax.enable_x64(True)


def _raise_if_failed(state: State, loss: Loss, data: Dataset, valid: Dataset | None) -> None:
    if isinstance(state.fault.status, jax.core.Tracer):
        return
    status, slot, in_valid = map(read, state.fault)
    if status == Status.OK:
        return
    where = ""
    if slot >= 0:
        where = _row_at(slot, valid, "validation") if in_valid and valid else _row_at(slot, data, "training")
    if status == Status.BAD_TARGET and loss.domain:
        raise ValueError(f"{where}the loss needs {loss.domain.description}.")
    raise_for(status, where)


def _row_at(slot: int, data: Dataset, name: str) -> str:
    """The start of a message about a padded row, in the user's own numbering."""
    row = data.shards.local_slot(slot) if data.shards else slot
    if row is not None and data.order is not None:
        row = int(data.order[row])
    rows = hosts_of(data.mesh).gather(row)
    process = next(process for process, row in enumerate(rows) if row is not None)
    prefix = f"Process {process}: " if len(rows) > 1 else ""
    return f"{prefix}Row {rows[process]} of the {name} data: "
