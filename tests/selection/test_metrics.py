import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics as sk

import jaxboost as jb
from jaxboost.selection import measures
from jaxboost.selection.metrics import best_round
from tests.common import log_loss, squared, table

LOGISTIC = jb.Loss(log_loss, inverse_link="sigmoid")


def pair(binary=False, **valid):
    (X, y), (X_val, y_val) = table(0), table(1)
    if binary:
        y, y_val = 1.0 * (y > 0), 1.0 * (y_val > 0)
    train = jb.dataset(X, y)
    return train, jb.dataset(X_val, y_val, like=train, **valid), X_val, y_val


@pytest.mark.parametrize("seed", range(3))
def test_built_ins_agree_with_scikit_learn_under_ties_and_weights(seed):
    rng = np.random.default_rng(seed)
    w = rng.uniform(0.1, 3, 60)
    y, p = rng.integers(2, size=60), rng.integers(1, 9, 60) / 10 + 0.01
    classes, P = np.arange(60) % 3, rng.dirichlet(np.ones(3), 12)[rng.integers(12, size=60)]
    expected = [
        (measures.auc, p, y, sk.roc_auc_score(y, p, sample_weight=w)),
        (measures.aucpr, p, y, sk.average_precision_score(y, p, sample_weight=w)),
        (measures.logloss, p, y, sk.log_loss(y, p, sample_weight=w)),
        (measures.error, p, y, 1 - sk.accuracy_score(y, p > 0.5, sample_weight=w)),
        (measures.rmse, P, P[::-1], sk.root_mean_squared_error(P[::-1], P, sample_weight=w)),
        (measures.mae, p, y, sk.mean_absolute_error(y, p, sample_weight=w)),
        (measures.auc, P, classes, sk.roc_auc_score(classes, P, sample_weight=w, multi_class="ovr")),
        (measures.aucpr, P, classes, sk.average_precision_score(classes, P, sample_weight=w)),
        (measures.logloss, P, classes, sk.log_loss(classes, P, sample_weight=w)),
        (measures.error, P, classes, 1 - sk.accuracy_score(classes, P.argmax(1), sample_weight=w)),
    ]
    for measure, prediction, target, value in expected:
        assert_allclose(measure(prediction, 1.0 * target, w), value)
    group = np.arange(60) % 6
    by_group = [np.reshape(column, (10, 6)).T for column in (2.0 ** classes[::-1] - 1 + 4 * y, p)]
    relevance = np.log2(by_group[0].T.ravel() + 1)
    assert_allclose(measures.ndcg(p, relevance, w[group], group, 3), sk.ndcg_score(*by_group, k=3, sample_weight=w[:6]))


def test_ranked_metrics_give_the_same_when_traced():
    rng = np.random.default_rng(0)
    arrays = rng.integers(9, size=40) / 10, 1.0 * rng.integers(2, size=40), rng.uniform(1, 2, 40), np.arange(40) % 4

    def all_three(p, y, w, groups):
        return measures.auc(p, y, w), measures.aucpr(p, y, w), measures.ndcg(p, y, w, groups)

    assert_allclose(jax.jit(all_three)(*arrays), all_three(*arrays), rtol=1e-5)


def test_every_round_is_recorded_with_weights_groups_and_extra():
    weight, cost = np.arange(200) % 3, np.arange(200.0)
    train, valid, X, y = pair(True, weight=weight, extra={"cost": cost}, groups=np.arange(200) // 10)

    def priced(prediction, y, cost, groups):
        return (cost * abs(prediction - y)).sum() / len(np.unique(groups))

    model = jb.fit(LOGISTIC, train, jb.Config(n_estimators=5), valid=valid, metrics=["auc", sk.log_loss, priced])
    for rounds in range(6):
        p = model[:rounds].predict(X)
        recorded = [model.history[f"valid_{name}"][rounds] for name in ("auc", "log_loss", "priced")]
        expected = sk.roc_auc_score(y, p, sample_weight=weight), model.history["valid"][rounds]
        assert_allclose(recorded, [*expected, (cost * abs(p - y))[weight > 0].sum() / 20], rtol=1e-5)
    assert "train_auc" in jb.fit(LOGISTIC, train, jb.Config(n_estimators=1), metrics="auc").history


def test_early_stopping_watches_the_first_metric_in_its_direction():
    train, valid, *_ = pair(True)
    config = jb.Config(n_estimators=200, learning_rate=0.5, early_stopping_rounds=4)
    for metric, name in ("auc", "auc"), (sk.roc_auc_score, "roc_auc_score"):
        model = jb.fit(LOGISTIC, train, config, valid=valid, metrics=[metric, "error"])
        history = model.history[f"valid_{name}"]
        assert 0 < model.n_rounds == history.argmax() == len(history) - 5
    more = jb.fit(LOGISTIC, train, config, valid=valid, metrics="auc", init_model=model[:2])
    assert len(more.history["valid_auc"]) == len(more.history["valid"])
    assert more.n_rounds == np.nanargmax(more.history["valid_auc"])


def test_a_traced_fit_stops_where_a_plain_one_does():
    train, valid, X, _ = pair()
    config = jb.Config(n_estimators=30, max_depth=2, early_stopping_rounds=2, method="newton")
    metrics = {"worst": lambda p, y: jnp.max(abs(p - y))}

    def fit(rate):
        return jb.fit(squared, train, dataclasses.replace(config, learning_rate=rate), valid=valid, metrics=metrics)

    plain, traced = fit(0.9), jax.jit(fit)(0.9)
    assert plain.n_rounds == traced.n_rounds < 28
    assert_allclose(traced.predict(X), plain.predict(X), atol=1e-5)


def test_the_best_round_is_that_of_a_loop():
    for values in np.random.default_rng(0).integers(6, size=(50, 12)).astype(float):
        best = 0
        for number, value in enumerate(values):
            best = number if value < values[best] else best
            if number - best >= 3:
                break
        assert best_round(values, 3) == best


def test_a_callback_sees_every_round_and_may_raise():
    train, valid, X, _ = pair()
    seen = []

    class Pruned(Exception):
        pass

    def callback(model):
        seen.append(model)
        if len(model.history["valid_rmse"]) > 70:
            raise Pruned

    with pytest.raises(Pruned):
        jb.fit(squared, train, valid=valid, metrics="rmse", callback=callback)
    assert [model.n_rounds for model in seen] == list(range(1, 71))
    assert_array_equal(seen[2].predict(X), jb.fit(squared, train)[:3].predict(X))


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ("accuracy", "one of auc"),
        ("auc", "targets of 0 and 1"),
        ("logloss", "inverse_link='sigmoid'"),
        ("ndcg", "groups"),
        (lambda p, y: p - y, "one number"),
        ([lambda p, y: 0, lambda p, y: 1], "as a dict"),
        (lambda p, y: np.nan, "NaN in every round"),
    ],
)
def test_mistakes_are_named(metrics, message):
    train, valid, *_ = pair()
    with pytest.raises((ValueError, TypeError), match=message):
        jb.fit(squared, train, jb.Config(early_stopping_rounds=2), valid=valid, metrics=metrics)
