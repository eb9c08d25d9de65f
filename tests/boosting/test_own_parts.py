"""A user's own rule, gain and loop."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.special import xlogy
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import jaxboost as jb
from tests.common import log_loss, squared, table

X, Y = table()
DATA = jb.dataset(X, Y)
SMALL = jb.Config(n_estimators=8, max_depth=2, method="newton")
BARE = jb.Config(max_depth=2, learning_rate=1.0, reg_lambda=0.0, min_child_weight=0.0)


@dataclasses.dataclass
class Momentum(jb.Rule):
    decay: float

    def init(self, rows):
        return {"velocity": jnp.zeros_like(rows.g)}

    def update(self, rows):
        return {"velocity": self.decay * rows.state["velocity"] + rows.g}

    def gradients(self, rows):
        return rows.state["velocity"], rows.h


def with_rule(rule, **settings):
    return dataclasses.replace(SMALL, method=rule, **settings)


def test_the_base_rule_is_newton_boosting():
    data = dataclasses.replace(DATA, y=Y > 0)
    own, newton = (jb.fit(log_loss, data, with_rule(rule, subsample=0.8)) for rule in (jb.Rule(), "newton"))
    np.testing.assert_allclose(own.predict(X), newton.predict(X), atol=1e-6)
    assert (own.method, own.choice) == ("custom", None)


def test_a_rule_with_a_state_equals_its_loop_and_continues_from_a_file(tmp_path):
    settings = {"reg_lambda": 1.0, "min_child_weight": 5.0}
    config = with_rule(Momentum(0.5), **settings)
    raw = np.full(200, Y.mean())
    velocity = 0
    for _ in range(8):
        velocity = 0.5 * velocity + raw - Y
        tree, leaf = jb.grow(DATA, velocity, 1.0, config)
        raw = raw + tree.values[leaf]
    half = dataclasses.replace(config, n_estimators=4)
    jb.save(jb.fit(squared, DATA, half), tmp_path / "model")
    model = jb.fit(squared, DATA, half, init_model=jb.load(tmp_path / "model"))
    np.testing.assert_allclose(model.predict(X), raw, atol=1e-5)
    np.testing.assert_allclose(jb.refit(squared, model, DATA, config).predict(X), raw, atol=1e-5)


def test_a_rule_and_a_gain_may_hold_traced_numbers():
    def fit(decay, power):
        def gain(G_left, H_left, G_right, H_right):
            return abs(G_left / H_left - G_right / H_right) ** power * jnp.minimum(H_left, H_right)

        return jb.fit(squared, DATA, with_rule(Momentum(decay), gain=gain)).predict(X)

    batch = jax.vmap(fit)(jnp.array([0.0, 0.5]), jnp.array([2.0, 1.5]))
    np.testing.assert_allclose(batch[1], fit(0.5, 1.5), atol=1e-5)
    assert abs(batch[0] - batch[1]).max() > 0.1


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"gradients": lambda self, rows: rows.g}, "return g, h"),
        ({"gradients": lambda self, rows: (rows.g, 1.0)}, r"must have shape \(200,\)"),
        ({"gradients": lambda self, rows: (jnp.sqrt(rows.g), rows.h)}, "The Rule returned"),
        ({"leaf_values": lambda self, rows, leaves: jnp.log(leaves.G)}, "The Rule returned"),
        ({"leaf_values": lambda self, rows, leaves: np.sign(leaves.G)}, "leaf_values cannot be traced"),
        ({"update": lambda self, rows: {"new": rows.g}}, "names and shapes of its init"),
    ],
)
def test_a_faulty_rule_is_told_why(methods, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.fit(squared, DATA, with_rule(type("Faulty", (jb.Rule,), methods)()))


def test_grow_is_a_regression_tree_and_applies_weights():
    weight = 1 + np.arange(200) % 3
    tree, leaf = jb.grow(dataclasses.replace(DATA, weight=weight), -Y, 1.0, BARE)
    wanted = DecisionTreeRegressor(max_depth=2).fit(X, Y, weight).predict(X)
    np.testing.assert_allclose(tree.values[leaf], wanted, atol=1e-5)
    np.testing.assert_allclose(jb.Model.from_trees([tree]).predict(X), wanted, atol=1e-5)
    with pytest.raises(ValueError, match="h must be finite and not negative, but row 1"):
        jb.grow(DATA, Y, -np.arange(200))


def information(G_left, H_left, G_right, H_right):
    def entropy(positives, rows):
        return -xlogy(positives, positives / rows) - xlogy(rows - positives, 1 - positives / rows)

    return entropy(-G_left - G_right, H_left + H_right) - entropy(-G_left, H_left) - entropy(-G_right, H_right)


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_information_gain_grows_the_entropy_tree_and_stays_off_the_disk(backend, monkeypatch, tmp_path):
    labels = 1.0 * (Y > 0)
    config = dataclasses.replace(BARE, backend=backend)
    jb.grow(DATA, -labels, 1.0, config)
    monkeypatch.setenv("JAXBOOST_CACHE_DIR", str(tmp_path))
    tree, leaf = jb.grow(DATA, -labels, 1.0, dataclasses.replace(config, gain=information))
    wanted = DecisionTreeClassifier(criterion="entropy", max_depth=2).fit(X, labels)
    np.testing.assert_allclose(tree.values[leaf], wanted.predict_proba(X)[:, 1], atol=1e-6)
    bits = wanted.tree_.impurity * wanted.tree_.n_node_samples
    in_nats = np.log(2) * (bits[0] - bits[1] - bits[wanted.tree_.children_right[0]])
    assert tree.levels[0].gain[0] == pytest.approx(in_nats, rel=1e-5)
    assert not list(tmp_path.iterdir())


def many_operations(G_left, H_left, G_right, H_right):
    x, y = G_left / H_left - G_right / H_right
    terms = [jnp.log(abs(x)), jnp.log1p(y**2), jnp.exp(-x), jnp.expm1(y / 9), jnp.sqrt(H_left[0]), abs(y) ** 0.3]
    terms += [y**3.0, x**-2, jnp.tanh(x), jax.nn.sigmoid(y), jnp.cbrt(y), jnp.log2(H_right).max(), G_left @ G_right]
    terms += [jnp.where((x > 0) & (y != 0), jnp.sign(y), x <= y), jnp.clip(x, -0.5, 0.5), jax.nn.softplus(x)]
    return jnp.log1p(abs(jnp.stack(terms))).sum()


@pytest.mark.parametrize("scale", [2.0**-6, 1.0, 8.0])
def test_the_cpu_kernel_computes_a_gain_as_jax_does(scale):
    side = X[:, 0] > 0
    g = scale * np.round(64 * X[:, 1:3] + np.outer(side, [40, -70])) / 64  # exact in fixed point
    config = dataclasses.replace(BARE, gain=many_operations, leaf_penalty=0.25)
    tree, _ = jb.grow(jb.dataset(side[:, None], Y), g, 1.0, config)
    sums = [jnp.asarray(part) for rows in (~side, side) for part in (g[rows].sum(0), np.full(2, 1.0 * rows.sum()))]
    assert tree.levels[0].gain[0] == pytest.approx(float(jax.jit(many_operations)(*sums)) - 0.25, rel=2e-6)


def test_a_gain_that_cannot_be_used_says_why():
    with pytest.raises(TypeError, match=r"'sin'.*backend='xla'"):
        jb.grow(DATA, Y, 1.0, dataclasses.replace(BARE, gain=lambda G, *_: jnp.sin(G)))
    with pytest.raises(ValueError, match=r"jnp\.sum"):
        jb.grow(DATA, X[:, :2], 1.0, dataclasses.replace(BARE, gain=lambda G, *_: G**2))


def test_finish_gives_the_model_of_fit_from_a_list_or_a_scan():
    valid = jb.dataset(*table(1), like=DATA)
    config = dataclasses.replace(SMALL, n_estimators=30, learning_rate=1.0, early_stopping_rounds=1)
    wanted = jb.fit(squared, DATA, config, valid=valid)

    def one_round(state, _=None):
        return jb.step(squared, DATA, config, state, valid=valid)

    state = first = jb.init(squared, DATA, config, valid=valid)
    rounds = []
    for _ in range(30):
        state, result = one_round(state)
        rounds.append(result)
    last, stacked = lax.scan(one_round, first, length=30)
    for parts in [(state, *zip(*rounds, strict=True)), (last, *stacked)]:
        model = jb.finish(squared, DATA, config, *parts)
        assert model.n_rounds == wanted.n_rounds < 28
        np.testing.assert_allclose(model.predict(X), wanted.predict(X), atol=1e-5)
        np.testing.assert_allclose(
            model.history["valid"][: len(wanted.history["valid"])], wanted.history["valid"], 1e-5
        )
    with pytest.raises(ValueError, match="the trees of all rounds"):
        jb.finish(squared, DATA, config, state, [rounds[0][0]])
