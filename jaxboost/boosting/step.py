"""One round of boosting: derivatives, a tree, its leaves, and the check that the loss fell."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.boosting import penalties as penalty
from jaxboost.boosting import rules
from jaxboost.boosting.guard import guard
from jaxboost.boosting.leaves import Leaves
from jaxboost.boosting.problem import AUTOMATIC, CHANNELS, Problem
from jaxboost.boosting.round import FEATURES, ROUNDING, SKETCH, Round
from jaxboost.boosting.start import State, mean_loss
from jaxboost.boosting.transforms import searching, with_derivatives
from jaxboost.kernels.dispatch import GradientSums, Kernels
from jaxboost.kernels.ops import GradientPairs
from jaxboost.trees import feature_reuse, fixed_point, levels, random_numbers
from jaxboost.trees.constraints import make_monotone
from jaxboost.trees.grow import grow
from jaxboost.trees.split import Penalties


class Found(NamedTuple):
    """What a round's searches found, which differentiation holds fixed.

    Attributes:
        splits: Stacked over the round's trees.
        leaf: (trees, rows)
        values: (outputs, leaves) before shrinkage; a line search's minima where `has_minimum`.
        weights: (outputs, leaves) the summed h.
        share: (1, leaves) how much of each step the guard kept.
    """

    splits: Any
    leaf: jax.Array
    values: jax.Array
    has_minimum: jax.Array
    weights: jax.Array
    share: Any = None


def advance(problem: Problem, state: State, leaf: jax.Array | None = None) -> tuple[State, levels.Grown]:
    """The next state and this round's trees. A fit that has failed or stopped early gets leaves of 0.

    Given each row's (trees, rows) `leaf`, nothing is grown and only the leaves' values are found.
    """
    kernels, is_on = problem.plan.kernels, is_running(problem, state)
    found, known, grown, valid_leaf, learned = searching(_search, problem, state, leaf)
    values, raw, loss = with_derivatives(_differentiable, known, problem, state, found)
    state = state._replace(raw=raw, losses={"train": loss}, round=state.round + is_on, **learned)
    if (valid := problem.valid) is not None:
        valid_raw = state.valid_raw + Leaves(kernels, valid.objective, valid_leaf, values.shape[1]).spread(values)
        loss = mean_loss(kernels, valid, valid_raw)
        state = state._replace(valid_raw=valid_raw, losses={**state.losses, "valid": loss})
    is_best = is_on & (loss < state.best_loss)
    state = state._replace(
        best_round=jnp.where(is_best, state.round, state.best_round),
        best_loss=jnp.where(is_best, lax.stop_gradient(loss), state.best_loss),
    )
    return state, grown._replace(values=values.reshape(len(found.leaf), -1, values.shape[1]))


def is_running(problem: Problem, state: State) -> jax.Array:
    return (state.status == 0) & (state.round - state.best_round < problem.settings.patience)


def _search(problem: Problem, state: State, leaf: jax.Array | None) -> tuple:
    """The round on plain values: what was found, its results, the trees, the validation rows' leaves, the lessons."""
    now, plan = Round.of(problem, state), problem.plan
    g, h, window = now.derivatives()
    moments = plan.kernels.gradient_sums(h, g)
    penalties = now.penalties(moments)
    splits, gain, leaf = _grow(now, g, h, moments, penalties) if leaf is None else (None, None, leaf)

    leaves = now.leaves(leaf)
    G, H, cover = leaves.all_sums(now.undamped(g), now.undamped(h), now.objective.weight[None])

    def searched() -> tuple[jax.Array, jax.Array]:
        return now.searched_values(leaves, rules.ratio(-G, H + penalties.l2[:, None]))

    values, has_minimum = now.by_rule(lambda: (now.newton_values(leaves, G, H, penalties), H < 0), searched, searched)
    found = Found(splits, leaf, values, has_minimum, H)
    values = _offered(now, found)
    together = leaves.interact or bool(plan.limits.constraints.signs)
    attempt, steps, terms, loss, following = guard(
        leaves, state.raw, state.terms[0], values, together=together, descend=plan.method == "auto", only=state.attempt
    )

    weight = state.scales.weight
    memory = {**state.memory, "window": window}
    if splits:
        usage = _for_trees(feature_reuse.record, memory["usage"], splits, gain)
        memory["usage"] = jnp.where(is_running(problem, state), usage, memory["usage"])
    if plan.method != "gradient":  # its h is no curvature, so its gains are not in the units of the loss
        fall = (state.scales.loss - state.losses["train"]) * weight * problem.settings.subsample
        memory |= penalty.estimate_noise(moments, G, H, fall, memory["overfit"], problem.settings.learning_rate)
    rounding = 64 * np.finfo(g.dtype).eps * (abs(loss) + abs(state.scales.loss) * weight)
    gives_up = _newton_fails(now, moments, -(G * values).sum(0), attempt.troubled & (not together), rounding)
    learned = {"uses_secants": state.uses_secants | gives_up, "memory": memory, "terms": terms[None]}
    learned["attempt"] = state.attempt and following

    grown = _for_trees(levels.finish, splits, gain, cover) if splits else levels.NO_TREE
    results = steps, state.raw + leaves.spread(steps), loss / weight
    return found._replace(share=attempt.share[None]), results, grown, _route_valid(problem, splits), learned


def _newton_fails(
    now: Round, moments: GradientSums, promised: jax.Array, too_long: jax.Array, rounding: Any
) -> jax.Array:
    """Whether rows pull without curvature, or the leaves that overshot had most of what the tree promised."""
    is_unmet = (moments.unmet > 4 * rules.unmet_share(now.objective) * moments.size).any()
    overshot = jnp.where(too_long, promised, 0).sum() > promised.sum() / 2 + rounding
    fails = is_unmet | (overshot & (now.problem.settings.learning_rate <= 1))
    return fails & is_running(now.problem, now.state) & (now.problem.plan.method == "auto")


def _differentiable(problem: Problem, state: State, found: Found) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The round's leaf values, new scores and loss, as a smooth function of all but `found`."""
    now, kernels = Round.of(problem, state), problem.plan.kernels
    leaves = now.leaves(found.leaf)

    def newton() -> Found:
        g, h = rules.exact(now.damped, state.raw)
        G, H = leaves.all_sums(now.undamped(g), now.undamped(h))
        return found._replace(
            values=now.newton_values(leaves, G, H, now.penalties(kernels.gradient_sums(h, g))), weights=H
        )

    def searched() -> Found:
        return found._replace(values=now.with_search_derivatives(leaves, found.values, found.has_minimum))

    values = found.share * _offered(now, now.by_rule(newton, searched, searched))
    raw = state.raw + leaves.spread(values)
    return values, raw, mean_loss(kernels, problem.train, raw)


def _offered(now: Round, found: Found) -> jax.Array:
    """(outputs, leaves) the steps that the guard is offered."""
    values = jnp.where(is_running(now.problem, now.state), now.shrunk(now.leaves(found.leaf), found.values), 0)
    if not (signs := now.problem.plan.limits.constraints.signs):
        return values
    by_tree = (x.reshape(len(found.leaf), -1, x.shape[1]) for x in (values, found.weights))
    return _for_trees(lambda *tree: make_monotone(signs, *tree), *by_tree, found.splits).reshape(values.shape)


def _grow(
    now: Round, g: jax.Array, h: jax.Array, moments: GradientSums, penalties: Penalties
) -> tuple[Any, Any, jax.Array]:
    """The splits, gains and rows' leaves of the round's trees."""
    plan, settings, binned = now.problem.plan, now.problem.settings, now.problem.train.binned
    kernels, limits = plan.kernels, plan.limits
    if len(g) > 1 and not plan.tree_per_output:
        penalties = penalty.balance(penalties)
        if len(g) > CHANNELS:  # a mixture has no direction to keep monotone; `_offered` still enforces it
            g, h, penalties = penalty.sketch(now.key(SKETCH), g, h, moments.h, penalties)
            moments = kernels.gradient_sums(h, g)
            limits = dataclasses.replace(limits, constraints=dataclasses.replace(limits.constraints, signs=()))
    seed = now.key(ROUNDING).astype(np.int32) + kernels.row_index(g.shape[1])[0]
    shares = settings.colsample_bytree, settings.colsample_bylevel
    by_default = (settings.reg_lambda == AUTOMATIC) & (settings.min_child_weight == AUTOMATIC)

    def grow_here(here: Kernels, *args: Any) -> Any:
        return grow(here, limits, *args)

    def sampled(index: jax.Array) -> jax.Array:
        key = random_numbers.fold(now.key(FEATURES), index)
        sample = functools.partial(random_numbers.sample_features, key, len(binned.by_column), limits.depth, *shares)
        return kernels.skipping(shares[0] * shares[1] == 1, sample)

    def one_tree(index: jax.Array, g: jax.Array, h: jax.Array, moments: GradientSums, penalties: Penalties) -> tuple:
        usage = jnp.where(by_default, now.state.memory["usage"][index], 0)
        features = (sampled(index) * feature_reuse.preferences(usage, limits.depth)).astype(np.float32)
        units = fixed_point.unit_for(jnp.stack([moments.h, moments.size]))
        (penalties, gain_unit), stats = penalties.in_units(*units), GradientPairs(h, g, 1 / units, seed)
        splits, gain, leaf = kernels.on_platform(grow_here, binned, stats, penalties, features)
        return splits, gain * gain_unit, leaf

    trees = len(g) if plan.tree_per_output else 1
    by_tree = jax.tree.map(lambda x: x.reshape(trees, -1, *x.shape[1:]), (g, h, moments, penalties))
    return _for_trees(one_tree, jnp.arange(trees), *by_tree)


def _route_valid(problem: Problem, splits: Any) -> jax.Array | None:
    if (valid := problem.valid) is None:
        return None

    def route(here: Kernels, *args: Any) -> jax.Array:
        return levels.route(here, problem.plan.limits.leaves, *args)

    return _for_trees(lambda tree: problem.plan.kernels.on_platform(route, valid.binned, tree), splits)


def _for_trees(function: Callable[..., Any], *stacked: Any) -> Any:
    """Map over a round's trees, without a loop if there is one."""
    if len(jax.tree.leaves(stacked)[0]) > 1:
        return lax.map(lambda args: function(*args), stacked)
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], stacked)))
