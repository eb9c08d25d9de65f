"""One round of boosting: derivatives, a tree, its leaves, and the check that the loss fell."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.boosting import leaves as solve
from jaxboost.boosting import penalties as penalty
from jaxboost.boosting import rules
from jaxboost.boosting.leaves import Leaves
from jaxboost.boosting.problem import AUTOMATIC, CHANNELS, Problem
from jaxboost.boosting.start import State, mean_loss, total_weight
from jaxboost.boosting.transforms import searching, with_derivatives
from jaxboost.kernels.dispatch import Kernels, Moments
from jaxboost.kernels.ops import Splits
from jaxboost.losses.objective import Objective
from jaxboost.trees import chance, fixed_point, levels
from jaxboost.trees.constraints import make_monotone
from jaxboost.trees.grow import grow
from jaxboost.trees.split import Penalties

_ROWS, _ROUNDING, _FEATURES, _SKETCH = range(4)  # what random numbers are for


class Found(NamedTuple):
    """What a round's searches found, which differentiation holds fixed. Trees lie along the first axis.

    Attributes:
        leaf: (trees, rows)
        searched: (outputs, leaves) the minima of a line search, or the steps taken where `has_minimum` is false.
        share: (1, leaves) how much of each step the guard kept.
        weights: (outputs, leaves) the summed h.
    """

    splits: Splits
    leaf: jax.Array
    searched: jax.Array
    has_minimum: jax.Array
    share: jax.Array
    weights: jax.Array
    window: jax.Array


def advance(problem: Problem, state: State, leaf: jax.Array | None = None) -> tuple[State, levels.Grown]:
    """The next state and this round's trees. A fit that has failed or stopped early gets leaves of 0.

    Given each row's (trees, rows) `leaf`, nothing is grown and only the leaves' values are found.
    """
    kernels, valid = problem.plan.kernels, problem.valid
    found, grown, known, valid_leaf, uses_secants = searching(_search, problem, state, leaf)
    values, raw, loss = with_derivatives(_differentiable, known, problem, state, found)
    is_on = is_running(problem, state)
    state = state._replace(
        raw=raw, losses={"train": loss}, round=state.round + is_on, uses_secants=uses_secants, window=found.window
    )
    if valid:
        valid_raw = state.valid_raw + Leaves(kernels, valid.objective, valid_leaf, values.shape[1]).spread(values)
        loss = mean_loss(kernels, valid, valid_raw)
        state = state._replace(valid_raw=valid_raw, losses={**state.losses, "valid": loss})
    is_best = is_on & (loss < state.best_loss)
    best_round, best_loss = jnp.where(is_best, state.round, state.best_round), jnp.where(is_best, loss, state.best_loss)
    grown = grown._replace(values=values.reshape(len(found.leaf), -1, values.shape[1]))
    return state._replace(best_round=best_round, best_loss=lax.stop_gradient(best_loss)), grown


def is_running(problem: Problem, state: State) -> jax.Array:
    return (state.status == 0) & (state.round - state.best_round < problem.settings.patience)


def _key(problem: Problem, state: State, purpose: int) -> jax.Array:
    return chance.fold(chance.fold(chance.fold(problem.settings.seed, 0), state.round), purpose)


def _sampled(problem: Problem, state: State) -> Objective:
    objective = problem.train.objective
    draws = chance.uniform(_key(problem, state, _ROWS), problem.plan.kernels.row_index(len(objective.y)))
    return dataclasses.replace(objective, sample=(draws < problem.settings.subsample).astype(state.raw.dtype))


def _by_rule(problem: Problem, state: State, **rule: Callable[[], Any]) -> Any:
    if problem.plan.rule is None:
        return lax.cond(state.uses_secants, rule["secant"], rule["newton"])
    return rule[problem.plan.rule]()


def _for_trees(function: Callable[..., Any], *stacked: Any) -> Any:
    """Map over a round's trees, without a loop if there is one."""
    if len(jax.tree.leaves(stacked)[0]) > 1:
        return lax.map(lambda args: function(*args), stacked)
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], stacked)))


def _search(problem: Problem, state: State, leaf: jax.Array | None) -> tuple:
    plan, settings, objective, raw = problem.plan, problem.settings, _sampled(problem, state), state.raw
    kernels = plan.kernels

    def secants() -> tuple[jax.Array, ...]:
        window = rules.adapt_window(kernels, objective, raw, state.window, state.spread)
        return *rules.secant(kernels, objective, raw, window), window

    g, h, window = _by_rule(
        problem,
        state,
        newton=lambda: (*rules.exact(objective, raw), state.window),
        gradient=lambda: (rules.finite(objective.gradient(raw)), rules.weights(objective), state.window),
        secant=secants,
    )
    moments = kernels.moments(h, g)
    penalties = penalty.resolve(settings, moments, state.bend * (plan.method != "gradient"))
    # A line search takes the default λ by rows, in `_shrunk`. By curvature it would hide rows far from their kinks.
    lighter = penalties._replace(l2=penalties.l2 * jnp.where(settings.reg_lambda == AUTOMATIC, rules._T("SL", 0.05), 1))
    penalties = _by_rule(problem, state, newton=lambda: penalties, gradient=lambda: penalties, secant=lambda: lighter)
    splits, gain, leaf = _grow_trees(problem, state, g, h, moments, penalties) if leaf is None else (None, None, leaf)
    leaves = Leaves(kernels, objective, leaf, plan.limits.leaves)
    G, H = leaves.sums(g), leaves.sums(h)
    searched, has_minimum = _by_rule(
        problem,
        state,
        newton=lambda: (_newton_values(problem, state, leaves, G, H, penalties), H < 0),
        gradient=lambda: _line_search(problem, state, leaves, G, H, penalties, "gradient"),
        secant=lambda: _line_search(problem, state, leaves, G, H, penalties, "secant"),
    )
    found = Found(splits, leaf, searched, has_minimum, searched[:1], H, window)
    values = _shrunk(problem, state, leaves, found, searched)
    together = leaves.interact or bool(plan.limits.constraints.signs)
    share, raw, loss, too_long = solve.guard(leaves, raw, values, together=together, descend=plan.method == "auto")
    loss /= total_weight(kernels, problem.train)

    # Newton steps are given up for good when rows pull without curvature, or when most of a tree overshoots.
    overshot = (too_long[None] * H).sum() > H.sum() / 2
    is_unsuited = (moments.unmet > 4 * rules.unmet_share(objective) * moments.size).any() | (
        overshot & (not together) & (settings.learning_rate <= 1)
    )
    uses_secants = state.uses_secants | (is_unsuited & is_running(problem, state) & (plan.method == "auto"))

    cover = leaves.sums(objective.weight[None])
    grown = _for_trees(levels.finish, splits, gain, cover) if splits else levels.Grown(*[None] * 5, cover)
    valid_leaf = problem.valid and _for_trees(
        lambda tree: kernels.on_platform(
            lambda here, *args: levels.route(here, *args, leaves.count), problem.valid.binned, tree
        ),
        splits,
    )
    return found._replace(share=share), grown, (share * values, raw, loss), valid_leaf, uses_secants


def _grow_trees(
    problem: Problem, state: State, g: jax.Array, h: jax.Array, moments: Moments, penalties: Penalties
) -> tuple[Splits, jax.Array, jax.Array]:
    plan, settings, binned = problem.plan, problem.settings, problem.train.binned
    kernels, limits = plan.kernels, plan.limits
    if len(g) > 1 and not plan.tree_per_output:
        penalties = penalty.balance(penalties)
        if len(g) > CHANNELS:
            g, h, penalties = penalty.sketch(_key(problem, state, _SKETCH), g, h, moments.h, penalties)
            moments = kernels.moments(h, g)
            limits = dataclasses.replace(limits, constraints=dataclasses.replace(limits.constraints, signs=()))
    rounding = _key(problem, state, _ROUNDING), kernels.row_index(g.shape[1])

    def one_tree(
        index: jax.Array, g: jax.Array, h: jax.Array, moments: Moments, penalties: Penalties
    ) -> tuple[Splits, jax.Array, jax.Array]:
        key, shares = (
            chance.fold(_key(problem, state, _FEATURES), index),
            (settings.colsample_bytree, settings.colsample_bylevel),
        )
        features = chance.sample_features(key, len(binned.by_column), limits.depth, *shares)
        h_unit, g_unit = fixed_point.unit_for(jnp.stack([moments.h, moments.size]))
        penalties, unit = penalties._replace(per_leaf=settings.leaf_penalty).in_units(h_unit, g_unit)
        stats = fixed_point.quantize(h, h_unit, *rounding), fixed_point.quantize(g, g_unit, *rounding)

        def grow_here(here: Kernels, *args: Any) -> Any:
            return grow(here, limits, *args)

        splits, gain, leaf = kernels.on_platform(grow_here, binned, *stats, penalties, features)
        return splits, gain * unit, leaf

    trees = len(g) if plan.tree_per_output else 1
    by_tree = jax.tree.map(
        lambda x: x.reshape(trees, -1, *x.shape[1:]), (g, h, moments, penalties._replace(per_leaf=None))
    )
    return _for_trees(one_tree, jnp.arange(trees), *by_tree)


def _newton_values(
    problem: Problem, state: State, leaves: Leaves, G: jax.Array, H: jax.Array, penalties: Penalties
) -> jax.Array:
    values = solve.newton(leaves, state.raw, G, H, penalties.l2[:, None], problem.settings.reg_alpha)
    return solve.temper(values, state.bend) if problem.plan.method == "auto" else values


def _given_l2(problem: Problem, state: State) -> jax.Array:
    """(outputs, 1) the λ of a line search. The default acts in `_shrunk` instead, as a kink has no curvature to scale it."""
    return jnp.maximum(problem.settings.reg_lambda, 0) * jnp.ones_like(state.bend)[:, None]


def _line_search(
    problem: Problem, state: State, leaves: Leaves, G: jax.Array, H: jax.Array, penalties: Penalties, rule: str
) -> tuple[jax.Array, jax.Array]:
    """Each leaf's minimum, or a bounded step where it has none; and which it is."""
    settings, l2, dtype = problem.settings, _given_l2(problem, state), state.raw.dtype
    guess = rules.ratio(-G, H + penalties.l2[:, None])
    # Shrinkage leaves most of a step untaken, so a rough minimum serves. float64 asks for precision.
    is_rough = rule == "secant" and dtype == np.float32
    tolerance = 8 * np.finfo(dtype).eps + is_rough * rules._T("TOL", 0.08) * jnp.maximum(
        0, 1 - 2 * settings.learning_rate
    )
    if rule == "gradient":
        newton = _plain_newton(problem, state, leaves)
        guess = jnp.where(newton != 0, newton, guess)
    values, has_minimum = solve.search(leaves, state.raw, guess, l2, settings.reg_alpha, tolerance)
    bounded = jnp.clip(values, -2 * abs(guess), 2 * abs(guess))
    if rule == "gradient":
        bounded = jnp.where(newton != 0, newton, bounded)
    return jnp.where(has_minimum, values, bounded), has_minimum


def _plain_newton(problem: Problem, state: State, leaves: Leaves) -> jax.Array:
    G, H = map(leaves.sums, rules.exact(leaves.objective, state.raw))
    return jnp.where(H > 0, rules.ratio(-G, H + _given_l2(problem, state)), 0)


def _shrunk(problem: Problem, state: State, leaves: Leaves, found: Found, values: jax.Array) -> jax.Array:
    """From the leaves' best values to the steps that the guard is offered."""

    def by_default_l2() -> jax.Array:
        weight = rules.weights(leaves.objective)[:1]
        cover, row = leaves.sums(weight), rules.ratio(*leaves.kernels.total(weight[0], jnp.sign(weight[0])))
        return values * jnp.where(
            problem.settings.reg_lambda == AUTOMATIC, rules.ratio(cover, cover + penalty.L2_ROWS * row), 1
        )

    values = _by_rule(problem, state, newton=lambda: values, gradient=by_default_l2, secant=by_default_l2)
    values = jnp.where(is_running(problem, state), problem.settings.learning_rate * rules.finite(values), 0)
    if signs := problem.plan.limits.constraints.signs:
        by_tree = (x.reshape(len(found.leaf), -1, leaves.count) for x in (values, found.weights))
        values = _for_trees(lambda *tree: make_monotone(*tree, signs), *by_tree, found.splits).reshape(values.shape)
    return values


def _differentiable(problem: Problem, state: State, found: Found) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The round's leaf values, new scores and loss, as a smooth function of all but `found`."""
    kernels, objective = problem.plan.kernels, _sampled(problem, state)
    leaves = Leaves(kernels, objective, found.leaf, problem.plan.limits.leaves)

    def newton() -> tuple[jax.Array, jax.Array]:
        g, h = rules.exact(objective, state.raw)
        penalties = penalty.resolve(problem.settings, kernels.moments(h, g), state.bend)
        return _newton_values(problem, state, leaves, leaves.sums(g), (H := leaves.sums(h)), penalties), H

    def searched() -> tuple[jax.Array, jax.Array]:
        window = (
            found.window
            if problem.plan.method == "auto"
            else rules.adapt_window(kernels, *lax.stop_gradient((objective, state.raw)), found.window, state.spread)
        )
        minimum = solve.implicit(
            leaves, state.raw, found.searched, _given_l2(problem, state), problem.settings.reg_alpha, window
        )
        otherwise = _plain_newton(problem, state, leaves) if problem.plan.method == "gradient" else 0 * minimum
        return jnp.where(
            found.has_minimum, minimum, found.searched + otherwise - lax.stop_gradient(otherwise)
        ), found.weights

    values, weights = _by_rule(problem, state, newton=newton, gradient=searched, secant=searched)
    values = found.share * _shrunk(problem, state, leaves, found._replace(weights=weights), values)
    raw = state.raw + leaves.spread(values)
    return values, raw, mean_loss(kernels, problem.train, raw)
