"""The pieces of a round, as small functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxboost as jb
from jaxboost.boosting import loop, targets, window
from jaxboost.boosting.backtracking import backtrack, full_steps
from jaxboost.boosting.line_search import Lines, line_search
from jaxboost.boosting.placement import placed
from jaxboost.boosting.prepare import prepare
from jaxboost.boosting.round import begin_round
from jaxboost.boosting.rules.gradient import Gradient
from jaxboost.boosting.rules.newton import Newton
from jaxboost.boosting.rules.secant import Secant
from jaxboost.boosting.rules.trust_region import TrustRegion
from jaxboost.boosting.staged_rule import LeafSums, TreeSums
from jaxboost.boosting.survey import gradient_sums
from tests.common import absolute, squared, table

X, Y = table()
SIDE = np.pad(X[:, 0] > 0, (0, 56)).astype(np.int32)[None]  # a tree of two leaves, on the padded rows


def minima(slope, guess, tolerance=1e-6):
    guess = jnp.float32([guess])
    zero = jnp.float32(0)
    lines = Lines(0 * guess, 1 + 0 * guess, zero, zero, guess, zero + tolerance, 1e-9 * guess, 1e7 * guess, zero > 0)
    with placed(problem_of(squared)):
        found = line_search(lambda steps: np.float32(slope(np.asarray(steps))), lines)
    return np.asarray(found.length)[0], np.asarray(found.rises)[0]


def problem_of(loss, y=Y):
    config = jb.Config(intercept=0.0, reg_lambda=0.0, learning_rate=1.0, method=jb.Choice("best", "trust_region", 0.5))
    return prepare(jb.Loss(loss), jb.dataset(X, y), config, None)


def leaf_values(rule, loss):
    with placed(problem_of(loss)) as problem:
        state = loop.start(problem)
        round_ = begin_round(problem, state)
        gradients, own = rule.gradients(round_, rule.init(state.intercept))
        sums = gradient_sums(*gradients, None, kernels=round_.kernels)
        arguments = jax.tree.map(np.asarray, (problem.settings.penalties, sums, state.survey, state.noise, own))
        leaves = round_.leaves(SIDE)
        by_leaf = LeafSums(*leaves.sums(*gradients, np.asarray(round_.objective.weight)[None]))
        values = rule.leaf_values(round_, leaves, TreeSums(sums, rule.penalties(*arguments), by_leaf), own).values
    return np.asarray(values)[0, :2]


def of_sides(statistic):
    return np.array([statistic(Y[X[:, 0] <= 0]), statistic(Y[X[:, 0] > 0])])


def test_a_line_search_finds_smooth_minima_and_kinks_on_either_side_from_poor_guesses():
    wanted = np.array([3, -0.02, 700, -5])
    is_kink = np.array([False, False, True, True])
    guesses = [1e-3, 10, 1, 1e3]
    with np.errstate(over="ignore"):
        lengths, rises = minima(lambda x: np.where(is_kink, np.sign(x - wanted), np.sinh(x - wanted)), guesses)
    np.testing.assert_allclose(lengths, wanted, rtol=1e-4)
    assert rises.all()


def test_a_line_search_stays_inside_the_domain_and_knows_where_there_is_no_minimum():
    lengths, rises = minima(lambda x: np.where([True, False], np.where(x < 2, -1, np.nan), -1), [1.5, 1])
    assert lengths[0] == pytest.approx(2, rel=1e-5) and lengths[0] < 2
    assert lengths[1] >= 1e7
    assert not rises.any()


def test_newton_leaves_are_means_under_squared_loss():
    np.testing.assert_allclose(leaf_values(Newton(), squared), of_sides(np.mean), rtol=1e-5)


@pytest.mark.parametrize("rule", [Gradient(), Secant()])
def test_searched_leaves_are_medians_under_absolute_loss(rule):
    values = leaf_values(rule, absolute)
    assert (of_sides(lambda y: np.quantile(y, 0.5, method="lower")) - 1e-5 <= values).all()
    assert (values <= of_sides(lambda y: np.quantile(y, 0.5, method="higher")) + 1e-5).all()


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_trust_region_leaves_are_the_step_times_the_normalised_mean_gradient(scale):
    values = leaf_values(TrustRegion(couples_rows=False), lambda raw, y: scale * squared(raw, y))
    np.testing.assert_allclose(values, 0.5 * of_sides(np.mean) / abs(Y).mean(), rtol=1e-5)


def test_backtracking_shortens_only_the_leaf_that_raises_the_loss():
    steps = np.pad(np.float32([of_sides(np.mean) * [1, 3]]), ((0, 0), (0, 62)))
    with placed(problem_of(squared)) as problem:
        round_ = begin_round(problem, loop.start(problem))
        step = backtrack(round_.leaves(SIDE), round_.point.terms, full_steps(steps), np.True_, together=False)
    np.testing.assert_array_equal(np.asarray(step.trial.size)[:2], [1, 0.5])


@pytest.mark.parametrize("outlier", [5, 1e9, -1e30])
def test_no_few_targets_move_the_median_the_spread_or_the_window(outlier):
    y = np.r_[outlier, outlier, 500 + Y[2:]]
    with placed(problem_of(absolute, y)) as problem:
        objective = problem.train.objective
        found = targets.locate(problem.plan.kernels, objective.y, objective.weight, None)
        probe = begin_round(problem, loop.start(problem)).probe()
        probe = probe.moved_to(np.full((1, 256), np.median(y), np.float32))
        width = window.measure(probe, probe.point_here().g, None, found.spread)
    spread = np.median(abs(y - np.median(y)))
    assert float(found.median) == pytest.approx(np.median(y), abs=0.15 * spread)
    assert float(found.spread) == pytest.approx(spread, rel=0.3)
    assert float(width[0]) == pytest.approx(spread, rel=0.3)
