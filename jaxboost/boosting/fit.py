"""`fit`, and the pure `init` and `step` that it is made of."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting import chunks, resume
from jaxboost.boosting.problem import Problem, is_traced, prepare
from jaxboost.boosting.sharding import sharded
from jaxboost.boosting.start import State, refreshed, start
from jaxboost.boosting.step import advance
from jaxboost.boosting.transforms import compiled
from jaxboost.config import Config
from jaxboost.data.dataset import Dataset, checked
from jaxboost.data.precision import strains_float32
from jaxboost.data.shards import hosts_of
from jaxboost.losses.catalog import as_loss
from jaxboost.losses.loss import Loss
from jaxboost.losses.unread import warn_if_unread
from jaxboost.model import assemble
from jaxboost.model.model import RULES, Model, require_same_link, split_intercept
from jaxboost.model.status import Status, raise_for
from jaxboost.model.tree import Tree
from jaxboost.trees import levels

_DEFAULTS = Config()
_CALLBACK_ROUNDS = 10


def fit(
    loss: Loss | Callable | str,
    data: Dataset,
    config: Config = _DEFAULTS,
    *,
    valid: Dataset | None = None,
    init_model: Model | None = None,
    callback: Callable[[Model], Any] | None = None,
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
    loss, (data, valid) = as_loss(loss), _checked(data, valid)
    traced = is_traced(loss, data, config, valid, init_model)
    with _precision(data, traced):
        with hosts_of(data.mesh).together():
            old_trees = None if init_model is None else resume.kept_trees(init_model, loss, data)
        if init_model is not None:
            require_same_link(init_model, loss.inverse_link)
            config = dataclasses.replace(config, intercept=init_model.intercept)
        problem = prepare(loss, data, config, valid)
        warn_if_unread(loss, data)
        if not traced and data.mesh is None:
            problem = jax.device_put(problem)  # once, or each chunk would copy the targets again
        if old_trees is not None and (len(old_trees.shape) > 1) != problem.plan.tree_per_output:
            raise ValueError("init_model was fitted with another multi_strategy than this Config has.")
        state = start(problem)
        history = [jax.tree.map(lambda value: _on_host(value)[None], state.losses)]
        if init_model is not None and old_trees is not None:
            state, losses = resume.resume(problem, state, data.edges, init_model, old_trees)
            history.append(jax.tree.map(_on_host, losses))
        _raise_if_failed(state, loss, data, valid)

        def model_of(state: State, rounds: list[chunks.Rounds], *, keep_best: bool = False) -> Model:
            trees = _trees(problem, data, _concatenated([grown for grown, _ in rounds]), old_trees)
            losses = _concatenated(history + [losses for _, losses in rounds])
            model = _model(loss, problem, state, trees, losses, state.best_round if keep_best else state.round)
            return model if init_model is None else dataclasses.replace(model, classes=init_model.classes)

        keep_best = bool(config.early_stopping_rounds)
        if is_traced(problem, state):  # under `grad` alone, a rate is traced and the start is not
            if callback is not None:
                raise TypeError(
                    "A callback cannot run under a JAX transform. Use `init` and `step` in a scan of your own."
                )
            state, found = chunks.in_one_scan(problem, state, np.zeros((config.n_estimators, 0), bool))
            return model_of(state, [found], keep_best=keep_best)
        return model_of(*_run(problem, state, config.n_estimators, model_of, callback, progress), keep_best=keep_best)


def init(
    loss: Loss | Callable | str, data: Dataset, config: Config = _DEFAULTS, *, valid: Dataset | None = None
) -> State:
    """The state before the first round: the intercept, and the scores it gives."""
    state = start(_problem(loss, data, config, valid))
    _raise_if_failed(state, as_loss(loss), data, valid)
    return state


def step(
    loss: Loss | Callable | str, data: Dataset, config: Config, state: State, *, valid: Dataset | None = None
) -> tuple[State, tuple[Tree, dict[str, jax.Array]]]:
    """One round, as the body of a `lax.scan`: the next state, the round's tree, and the mean losses after it."""
    problem = _problem(loss, data, config, valid)
    wanted = problem.train.objective.outputs, len(problem.train.objective.y)
    if state.raw.shape != wanted or (state.valid_raw is None) != (valid is None):
        raise ValueError(
            "This state belongs to other data, another loss, or another validation set. Make one with `init`."
        )
    state, grown = _advance(problem, state)
    return state, (_trees(problem, data, grown), state.losses)


@compiled
@sharded
def _advance(problem: Problem, state: State) -> tuple[State, levels.Grown]:
    return advance(problem, refreshed(problem, state))  # the loss and the weights may differ from step to step


def refit(loss: Loss | Callable | str, model: Model, data: Dataset, config: Config = _DEFAULTS) -> Model:
    """`model`'s splits, with the intercept and leaves that boosting finds on `data`, which is made with `like=model`.

    Gains and covers stay those of the first fit. A leaf that no row reaches gets 0.
    """
    loss, data = as_loss(loss), checked(data)
    if config.monotone_constraints:
        raise ValueError("refit cannot keep monotone_constraints. Use fit.")
    with _precision(data, is_traced(loss, data, config, model)):
        with hosts_of(data.mesh).together():
            trees = resume.kept_trees(model, loss, data)
        problem = prepare(loss, data, dataclasses.replace(config, early_stopping_rounds=None), None)
        warn_if_unread(loss, data)
        first = start(problem)
        state, values, losses = resume.refitted(
            problem, first, data.edges, dataclasses.replace(trees, columns=()), model.kept_rounds
        )
        _raise_if_failed(state, loss, data, None)
        history = {"train": _on_host(jnp.append(first.losses["train"], losses))}
        refitted = _model(
            loss, problem, state, dataclasses.replace(trees, values=_on_host(values)), history, model.kept_rounds
        )
        return dataclasses.replace(refitted, classes=model.classes)


def _problem(loss: Any, data: Dataset, config: Config, valid: Dataset | None) -> Problem:
    data, valid = _checked(data, valid)
    with _precision(data, traced=True):
        return prepare(as_loss(loss), data, config, valid)


def _checked(data: Dataset, valid: Dataset | None) -> tuple[Dataset, Dataset | None]:
    data = checked(data)
    hosts_of(data.mesh).require_same(**{"use of valid": valid is not None})
    return data, valid and checked(valid)


def _precision(data: Dataset, traced: bool) -> contextlib.AbstractContextManager:
    """float64, for this thread and this fit alone, if the data gain by it. A transform refuses those that need it."""
    bounds = (2.0**16, 2.0**50) if traced else (2.0**10, 2.0**30)
    if jax.dtypes.canonicalize_dtype(float) == np.float64 or not strains_float32(data, *bounds):
        return contextlib.nullcontext()
    if traced:
        raise ValueError(
            "float32 cannot tell these targets, offsets or extra columns apart. A plain `fit` changes to float64 by "
            "itself; around a transform, `init` or `step`, use `with jax.enable_x64(True):`, or centre and scale them."
        )
    return jax.enable_x64(True)


def _run(
    problem: Problem, state: State, n_rounds: int, model_of: Callable, callback: Any, progress: bool | None
) -> tuple[State, list]:
    from tqdm import tqdm

    done: tuple[State, list] = state, []  # replaced whole, so that Ctrl-C never finds it half updated
    hosts = hosts_of(problem.plan.mesh)
    hidden = not progress if progress is not None else False if "ipykernel" in sys.modules else None
    try:
        with tqdm(total=n_rounds, unit="round", disable=hidden, leave=bool(progress)) as bar:
            for now, found in chunks.in_chunks(problem, state, n_rounds, _CALLBACK_ROUNDS if callback else n_rounds):
                done = now, [*done[1], found]
                bar.set_postfix({name: losses[-1] for name, losses in found[1].items() if len(losses)}, refresh=False)
                bar.update(len(found[1]["train"]))
                with hosts.together():
                    stops = callback is not None and bool(callback(model_of(*done)))
                if any(hosts.gather(stops)):
                    break
    except KeyboardInterrupt as interrupt:
        interrupt.model = model_of(*done) if done[1] else None  # type: ignore[attr-defined]
        raise
    return done


def _raise_if_failed(state: State, loss: Loss, data: Dataset, valid: Dataset | None) -> None:
    if isinstance(state.status, jax.core.Tracer) or not state.status:
        return
    status, (slot, in_valid) = int(state.status), map(int, state.fault)
    name, rows = ("validation", valid) if in_valid and valid else ("training", data)
    where = _row_at(slot, rows, name) if slot >= 0 else ""
    if status == Status.BAD_TARGET and loss.domain:
        raise ValueError(f"{where}the loss needs {loss.domain.description}.")
    raise_for(status, where)


def _row_at(slot: int, data: Dataset, name: str) -> str:
    """The start of a message about a padded row, in the user's own numbering."""
    row = data.shards.local_slot(slot) if data.shards else slot
    rows = hosts_of(data.mesh).gather(row if row is None or data.order is None else int(data.order[row]))
    process = next(process for process, row in enumerate(rows) if row is not None)
    return f"Process {process}: " * (len(rows) > 1) + f"Row {rows[process]} of the {name} data: "


def _on_host(array: Any) -> Any:
    return array if isinstance(array, jax.core.Tracer) else np.asarray(array)


def _concatenated(parts: list) -> Any:
    def join(*arrays: Any) -> Any:
        return (np if all(isinstance(array, np.ndarray) for array in arrays) else jnp).concatenate(arrays)

    return jax.tree.map(join, *parts)


def _trees(problem: Problem, data: Dataset, grown: levels.Grown, before: Tree | None = None) -> Tree:
    plan, grown = problem.plan, jax.tree.map(_on_host, grown)
    if not plan.tree_per_output:
        axis = grown.gain.ndim - 3
        grown = jax.tree.map(lambda array: array.squeeze(axis), grown)
    vector_leaves = problem.train.objective.n_outputs is not None and not plan.tree_per_output
    trees = assemble.to_tree(grown, data.edges, data.columns, vector_leaves=vector_leaves)
    return trees if before is None else assemble.concatenate(before, trees)


def _model(loss: Loss, problem: Problem, state: State, trees: Tree, history: dict[str, Any], kept: Any) -> Model:
    constant, status, kept, uses_secants, memory = jax.tree.map(
        _on_host, (state.intercept, state.status, kept, state.uses_secants, state.memory)
    )
    if isinstance(kept, jax.core.Tracer):
        is_kept = (jnp.arange(len(trees)) < kept).reshape(-1, *[1] * (trees.values.ndim - 1))
        trees = dataclasses.replace(trees, values=jnp.where(is_kept, trees.values, 0))
        history = jax.tree.map(lambda losses: losses * jnp.where(status == 0, 1, np.nan), history)
    else:
        trees = trees[: int(kept)]
    rule = (
        uses_secants.astype(np.int32)
        if problem.plan.method == "auto"
        else np.array(RULES.index(problem.plan.method), np.int32)
    )
    terms = split_intercept(constant[0] if loss.n_outputs is None else constant)
    return Model(trees, terms, history, status, kept, rule, memory, loss.inverse_link)
