"""Going on from a fitted model."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.boosting import rules
from jaxboost.boosting.leaves import Leaves
from jaxboost.boosting.problem import Examples, Problem
from jaxboost.boosting.sharding import sharded
from jaxboost.boosting.start import State, mean_loss, refreshed
from jaxboost.boosting.step import advance
from jaxboost.boosting.transforms import compiled
from jaxboost.config import MAX_DEPTH
from jaxboost.data.dataset import Dataset
from jaxboost.losses.loss import Loss
from jaxboost.model.assemble import route_tree
from jaxboost.model.model import RULES, Model
from jaxboost.model.recode import with_columns
from jaxboost.model.status import Status
from jaxboost.model.tree import Tree


def kept_trees(model: Model, loss: Loss, data: Dataset) -> Tree:
    """The rounds that `model` predicts with, once it is known to suit this loss and these columns."""
    if not isinstance(model, Model):
        raise TypeError(
            f"Expected a Model to start from, not a {type(model).__name__}. An estimator's is its `model_`."
        )
    model.check()
    trees = with_columns(model.trees, data.columns)
    if np.shape(model.intercept) != (() if loss.n_outputs is None else (loss.n_outputs,)):
        raise ValueError(
            f"The model's scores have shape {np.shape(model.intercept)}, but the loss has n_outputs={loss.n_outputs}."
        )
    return trees if isinstance(model.n_rounds, jax.core.Tracer) else trees[: model.n_rounds]


def leaves_of(problem: Problem, examples: Examples, edges: jax.Array, trees: Tree) -> tuple[Leaves, jax.Array]:
    """The rows in one round's trees, and whether the bins could tell."""
    stack = trees if trees.shape else jax.tree.map(lambda array: array[None], trees)
    leaf, fits = lax.map(lambda tree: route_tree(tree, examples.binned, edges), stack)
    return Leaves(problem.plan.kernels, examples.objective, leaf, trees.cover.shape[-1]), fits.all()


def values_of(trees: Tree) -> jax.Array:
    """(outputs, leaves) of one round."""
    return trees.values if trees.shape else trees.values.reshape(len(trees.values), -1).T


def resume(problem: Problem, state: State, edges: Any, model: Model, trees: Tree) -> tuple[State, dict[str, jax.Array]]:
    """The state after the model's trees, and the losses of these data after each of them."""
    memory = {name: model.resume.get(name, np.zeros(x.shape)).astype(x.dtype) for name, x in state.memory.items()}
    known = model.rule == RULES.index("secant"), memory, model.status
    return _add_trees(problem, state, edges, dataclasses.replace(trees, columns=()), *known)


@compiled
@sharded
def _add_trees(
    problem: Problem, state: State, edges: jax.Array, trees: Tree, uses_secants: Any, memory: Any, status: Any
) -> tuple:
    sets = {"train": problem.train} | ({"valid": problem.valid} if problem.valid else {})

    def add(raws: dict[str, jax.Array], trees: Any) -> tuple[dict[str, jax.Array], Any]:
        losses = {}
        for name, examples in sets.items():
            leaves, fits = leaves_of(problem, examples, edges, trees)
            raws = raws | {name: raws[name] + leaves.spread(values_of(trees).astype(state.raw.dtype))}
            losses[name] = mean_loss(problem.plan.kernels, examples, raws[name])
        return raws, (losses, fits)

    raws, (losses, fits) = lax.scan(add, dict(zip(sets, (state.raw, state.valid_raw), strict=False)), trees)
    history = {name: jnp.append(state.losses[name], losses[name]) for name in sets}
    # Early stopping looks back as far as it would have in one long fit.
    watched, rounds = rules.finite(lax.stop_gradient(history.get("valid", history["train"])), np.inf), len(trees)
    best = (
        jnp.where(rounds - jnp.arange(rounds + 1) < problem.settings.patience, watched, np.inf)
        .argmin()
        .astype(np.int32)
    )
    problems = jnp.array(
        [
            status,
            state.status,
            jnp.where(fits.all(), 0, Status.OTHER_BINS),
            jnp.where(jnp.isfinite(history["train"][-1]), 0, Status.NAN_VALUE),
        ]
    )
    state = state._replace(
        raw=raws["train"],
        valid_raw=raws.get("valid"),
        losses={name: history[name][-1] for name in sets},
        round=jnp.int32(rounds),
        best_round=best,
        best_loss=watched[best],
        uses_secants=state.uses_secants | (uses_secants & (problem.plan.method == "auto")),
        memory=memory,
        status=problems[(problems != 0).argmax()].astype(np.int32),
    )
    return refreshed(problem, state), losses


@compiled
@sharded
def refitted(
    problem: Problem, state: State, edges: jax.Array, trees: Tree, rounds: jax.Array
) -> tuple[State, jax.Array, jax.Array]:
    """The last state, the trees' new values, and the loss after each round."""
    leaves = trees.cover.shape[-1]
    limits = dataclasses.replace(problem.plan.limits, depth=MAX_DEPTH, max_leaves=leaves, rows=leaves)
    problem = dataclasses.replace(problem, plan=dataclasses.replace(problem.plan, limits=limits))

    def one_round(state: State, trees: Tree) -> tuple[State, Any]:
        rows, fits = leaves_of(problem, problem.train, edges, trees)
        status = jnp.where(fits | (state.round >= rounds), state.status, Status.OTHER_BINS).astype(np.int32)
        state, grown = advance(problem, state._replace(status=status), rows.of_row)
        values = grown.values[:, 0] if trees.shape else grown.values[0].T.reshape(trees.values.shape)
        return state, (values, state.losses["train"])

    state, (values, losses) = lax.scan(one_round, state, trees)
    return state, values, losses
