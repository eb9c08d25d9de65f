"""The built-ins whose rows depend on each other: ranking and Cox."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats
from sklearn.metrics import ndcg_score

import jaxboost as jb
from jaxboost import losses
from tests.common import assert_never_rises, table


def group(size, seed=0):
    """Scores, grades and weights."""
    rng = np.random.default_rng(seed)
    return rng.normal(size=size), rng.integers(4, size=size) * 1.0, rng.uniform(0.5, 2, size)


def padded_call(loss):
    """The value, gradient and a Hessian product of `loss`, among three rows of padding that must not count."""

    @jax.jit
    def call(raw, y, weight, columns):
        def value(raw):
            return loss.fn(raw, y, where=weight > 0, weight=weight, **loss.params, **columns)

        return value(raw), *jax.jvp(jax.grad(value), (raw,), (y,))

    def padded(raw, y, weight, **columns):
        raw, y, columns = jax.tree.map(lambda x: np.r_[x[:3], x], (raw, y, columns))
        value, g, bent = call(raw, y, np.r_[0, 0, 0, weight], columns)
        np.testing.assert_array_equal(g[:3], 0)
        assert np.isfinite([g, bent]).all()
        return float(value), g[3:]

    return padded


def pairs(y):
    return [(i, j) for i, j in itertools.permutations(range(len(y)), 2) if y[i] > y[j]]


@pytest.mark.parametrize("size", [9, 100])
def test_pairwise_is_the_log_loss_of_every_pair(size):
    (raw, y, weight), call = group(size), padded_call(losses.pairwise())
    total = sum(-(weight[i] + weight[j]) / 2 * special.log_expit(raw[i] - raw[j]) for i, j in pairs(y))
    assert call(raw, y, weight)[0] == pytest.approx(total / size, rel=1e-5)
    assert np.isfinite(call(1e6 * raw, y, weight)[0])
    assert call(raw, 0 * y, weight)[0] == 0


def test_listwise_is_a_cross_entropy_of_shares():
    (raw, y, weight), call = group(9), padded_call(losses.listwise())
    shares = (2**y - 1) / (2**y - 1).sum()
    expected = stats.entropy(shares) + stats.entropy(shares, special.softmax(raw))
    assert call(raw, y, np.full(9, 2.0))[0] == pytest.approx(2 * expected, rel=1e-5)
    assert np.isfinite(call(1e6 * raw, y, weight)[0])
    assert call(raw, 0 * y, weight)[0] == 0


@pytest.mark.parametrize("k", [None, 3])
def test_lambdarank_pulls_on_each_pair_by_what_a_swap_does_to_ndcg(k):
    (raw, y, weight), call, expected = group(9), padded_call(losses.lambdarank(k)), np.zeros(9)

    def ndcg(scores):
        return ndcg_score([2**y - 1], [scores], k=k)

    for i, j in pairs(y):
        swapped = raw.copy()
        swapped[[i, j]] = raw[[j, i]]
        pull = abs(ndcg(swapped) - ndcg(raw)) * special.expit(raw[j] - raw[i]) * (weight[i] + weight[j]) / 2
        expected[[i, j]] += np.array([-pull, pull]) / (0.01 + abs(raw[i] - raw[j]))
    np.testing.assert_allclose(call(raw, y, weight)[1], expected, 1e-4, 1e-6)
    for scale in 0, 1, 1e6:
        assert 1 - ndcg(scale * raw) <= call(scale * raw, y, np.ones(9))[0] / np.log(2) < np.inf
    assert call(raw, 0 * y, weight)[0] == 0


def test_pairs_of_a_large_group_are_not_all_in_memory():
    size, loss = 4096, losses.lambdarank()

    def bent(raw, y):
        return jax.jvp(jax.grad(lambda raw: loss.fn(raw, y, y >= 0, y + 1, **loss.params)), (raw,), (y,))

    assert jax.jit(bent).lower(*group(size)[:2]).compile().memory_analysis().temp_size_in_bytes < size**2


def test_cox_is_the_partial_likelihood_with_ties_and_weights():
    (raw, time, weight), event, call = group(30), np.arange(30) % 3 > 0, padded_call(losses.cox())
    at_risk = (time[None] >= time[:, None]) * weight * np.exp(raw)
    value, g = call(raw, time, weight, event=event)
    assert value == pytest.approx((weight * event * (np.log(at_risk.sum(1)) - raw)).sum(), rel=1e-5)
    np.testing.assert_allclose(g, (weight * event / at_risk.sum(1)) @ at_risk - weight * event, atol=1e-5)
    assert call(raw + 100, time, weight, event=event)[0] == pytest.approx(value, rel=1e-4)
    assert np.isfinite(call(1e3 * raw - 1e4 * time, time, 1e-9 * weight, event=event)[0])


@pytest.mark.parametrize("distinct_times", [1, 5, 1000])
def test_cox_has_the_derivatives_of_the_sum_over_all_pairs(distinct_times):
    (raw, _, weight), event = group(37), np.arange(37) % 3 > 0
    time = np.random.default_rng(0).integers(distinct_times, size=37) * 1.0

    def ours(raw, weight):
        return losses.cox().fn(raw, time, event, weight > 0, weight)

    def by_pairs(raw, weight):
        at_risk = (time[None] >= time[:, None]) @ (weight * jnp.exp(raw))
        return (weight * event * (jnp.log(at_risk) - raw)).sum()

    def derivatives(loss):
        return jax.jit(lambda *at: (jax.jacfwd(loss, (0, 1))(*at), jax.hessian(loss, (0, 1))(*at)))(raw, weight)

    for actual, expected in zip(*map(jax.tree.leaves, map(derivatives, (ours, by_pairs))), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_cox_and_its_derivatives_do_not_scatter():
    """A GPU adds scattered floats in an order that varies from run to run."""
    raw, time, weight = group(30)

    def cox(raw, time, weight):
        return losses.cox().fn(raw, time, time > 0, weight > 0, weight)

    def gather(raw, time, weight):
        return (raw[time.astype(int)] ** 2).sum()

    def scatters(loss):
        def with_derivatives(*at):
            return jax.jvp(jax.value_and_grad(loss, (0, 2)), at, at)

        return "stablehlo.scatter" in jax.jit(with_derivatives).lower(raw, time, weight).as_text()

    assert scatters(gather)
    assert not scatters(cox)


def test_cox_learns_a_hazard_ratio_from_censored_and_tied_times():
    (X, _), rng = table(rows=256), np.random.default_rng(0)
    X = np.sign(X)
    time, end = rng.exponential(np.exp(-X[:, 0])), rng.exponential(2, 256)
    data = jb.dataset(X, np.minimum(time, end).round(2), extra={"event": time <= end})
    model = jb.fit("cox", data)
    assert_never_rises(model)
    assert model.intercept == 0
    assert np.polyfit(X[:, 0], np.log(model.predict(X)), 1)[0] == pytest.approx(1, abs=0.2)
    with pytest.raises(ValueError, match=r"Row 0 .* y >= 0, and event 0 or 1"):
        jb.fit("cox", dataclasses.replace(data, y=-1 - data.y))
    with pytest.raises(TypeError, match="event"):
        jb.fit("cox", dataclasses.replace(data, extra={}))
