import datetime
import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import special

import jaxboost as jb
from jaxboost.estimators.binary_check import check_binary_loss
from tests.common import log_loss, plain_classifier, table

X, Y = table()
IS_HIGH, THIRD = Y > 1, np.digitize(Y, [-1, 1])


def start(y, weight=None, **settings):
    """The probabilities that a constant table gives."""
    constant = np.zeros((len(y), 4), np.float32)
    return plain_classifier(**settings).fit(constant, y, weight).predict_proba(constant)[0]


def test_a_custom_loss_gives_probabilities_and_labels():
    constant = np.zeros((4, 4), np.float32)
    fitted = plain_classifier(loss=log_loss).fit(constant, ["no", "no", "no", "yes"])
    np.testing.assert_allclose(fitted.predict_proba(constant), [[0.75, 0.25]] * 4, atol=1e-5)
    np.testing.assert_allclose(fitted.decision_function(constant), -np.log(3), atol=1e-5)
    assert fitted.predict(constant, offset=np.array([0, 1, 1.2, 5])).tolist() == ["no", "no", "yes", "yes"]


@pytest.mark.parametrize(
    "y",
    [
        IS_HIGH,
        np.where(IS_HIGH, 7.0, -1.0),
        np.where(IS_HIGH, 7, -1).astype(object),
        np.where(IS_HIGH, "sí", "no")[:, None],
        pd.Series(np.where(IS_HIGH, "b", "a"), dtype="category"),
        pa.array(np.where(IS_HIGH, "b", "a")),
    ],
)
def test_labels_of_any_type_come_back(y):
    fitted = plain_classifier().fit(X, y)
    expected = jb.fit(log_loss, jb.dataset(X, IS_HIGH)).predict_raw(X)
    np.testing.assert_array_equal(fitted.decision_function(X), expected)
    assert fitted.classes_.tolist() == sorted(set(np.ravel(y).tolist()))
    np.testing.assert_array_equal(fitted.predict(X), fitted.classes_[1 * (expected > 0)])


def test_class_weights_multiply_row_weights():
    y, weight = ["no", "no", "no", "yes"], [1, 1, 2, 3]
    assert start(y, weight, class_weight={"yes": 4})[1] == pytest.approx(12 / 16, abs=1e-5)
    assert start(y, weight, class_weight="balanced")[1] == pytest.approx(0.5, abs=1e-5)


def test_validation_labels_are_numbered_and_weighed_as_training_labels():
    y, rows = np.where(IS_HIGH, "b", "a"), np.flatnonzero(IS_HIGH)
    fitted = plain_classifier(n_estimators=5, class_weight={"b": 3})
    history = fitted.fit(X, y, X_val=X[::-1], y_val=y[::-1]).model_.history
    np.testing.assert_allclose(history["valid"], history["train"], 1e-5)
    history = fitted.fit(X, y, X_val=X[rows], y_val=y[rows]).model_.history
    assert history["valid"][-1] == pytest.approx(-np.log(fitted.predict_proba(X[rows])[:, 1]).mean(), 1e-5)
    with pytest.raises(ValueError, match="held-out label 'c'"):
        fitted.fit(X, y, X_val=X[:2], y_val=["a", "c"])


def test_a_link_of_its_own_is_respected():
    fitted = plain_classifier(loss=jb.Loss(log_loss, inverse_link=lambda raw: jax.nn.sigmoid(raw - 2)))
    chance = special.expit(fitted.fit(X, IS_HIGH).decision_function(X) - 2)
    np.testing.assert_allclose(fitted.predict_proba(X)[:, 1], chance)
    np.testing.assert_array_equal(fitted.predict(X), chance > 0.5)


def test_the_hinge_loss_gives_labels_but_no_probabilities():
    fitted = plain_classifier(loss="hinge", n_estimators=0, intercept=0.25).fit(X, IS_HIGH)
    assert fitted.predict(X).all()
    assert not hasattr(fitted, "predict_proba")


@pytest.mark.parametrize("loss", [None, lambda raw, y: jax.nn.logsumexp(raw) - raw[y]])
def test_several_classes_are_softmax_logits(loss):
    y = np.array(["low", "mid", "high"])[THIRD]
    fitted = plain_classifier(loss=loss).fit(X, y)
    assert fitted.score(X, y) > 0.97
    np.testing.assert_allclose(fitted.predict_proba(X), special.softmax(fitted.decision_function(X), 1))


def test_several_labels_have_a_probability_each():
    y = 1 * (X[:, :2] > 0.5)
    fitted = plain_classifier().fit(X, y)
    np.testing.assert_array_equal(fitted.predict(X), y, strict=True)
    np.testing.assert_allclose(fitted.predict_proba(X), special.expit(fitted.decision_function(X)))


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({}, ["a", "b", None, "a"], "missing label: row 2"),
        ({}, ["a", "b", np.nan, "a"], "missing label: row 2"),
        ({}, pa.array(["a", "b", None, "a"]).dictionary_encode(), "missing label: row 2"),
        ({}, [0, 1, 0.5, 1], "continuous: row 2"),
        ({}, [1, 1, 1, 1], "only one class"),
        ({}, [[0, 1], [2, 0], [1, 1], [0, 0]], "MultiOutputClassifier"),
        ({"class_weight": "balanced"}, np.eye(4), "multi-label"),
        ({"loss": "squared"}, [0, 1, 0, 1], "no loss of classes"),
        ({"loss": "squared"}, np.eye(4), "no loss of classes"),
        ({"loss": "focal"}, [0, 1, 2, 1], "3 classes"),
        ({"loss": jb.losses.softmax(4)}, [0, 1, 2, 1], "3 classes"),
        ({"loss": "ordinal"}, ["low", "mid", "high", "low"], "Use numbers"),
        ({"loss": lambda p, y: -(y * jnp.log(p) + (1 - y) * jnp.log(1 - p))}, [0, 1, 0, 1], "as a probability"),
        ({"loss": lambda p, y: -jnp.log(jnp.clip(jnp.where(y, p, 1 - p), 1e-7, 1))}, [0, 1, 0, 1], "as a probability"),
        ({"loss": lambda p, y: (p - y) ** 2}, [0, 1, 0, 1], "log-odds.*as a probability"),
        ({"loss": lambda raw, y: jnp.maximum(0, 1 - y * raw)}, [-1, 1, -1, 1], "y is 0 or 1.*as if y were -1 or 1"),
    ],
)
def test_targets_and_losses_that_do_not_fit_are_refused(settings, y, message):
    with pytest.raises(ValueError, match=message):
        plain_classifier(**settings).fit(X[:4], y)


@pytest.mark.parametrize(
    "fn",
    [
        lambda raw, y: jnp.maximum(0, 1 - (2 * y - 1) * raw),
        lambda raw, y: jnp.maximum(0, (1 - 2 * y) * raw),
        lambda raw, y: jnp.clip(1 - (2 * y - 1) * raw, 0, 2),
        lambda raw, y: (jax.nn.sigmoid(raw) - y) ** 2,
        lambda raw, y: 20 * (0.1 + 0.8 * y) * jax.nn.softplus(-raw) + (0.9 - 0.8 * y) * jax.nn.softplus(raw),
    ],
    ids=["hinge", "perceptron", "ramp", "brier", "lopsided"],
)
def test_a_sound_binary_loss_is_not_refused(fn):
    assert check_binary_loss(jb.Loss(fn, inverse_link="sigmoid"), {}) is None


def test_a_binary_loss_is_refused_only_if_no_row_makes_it_sound():
    def costly(raw, y, cost, scale):
        return jnp.where(y > 0, jnp.exp(-scale * raw), cost * jnp.exp(scale * raw))

    loss = jb.Loss(costly, {"scale": 0.5}, inverse_link="sigmoid")
    with pytest.raises(ValueError, match="does not depend on raw where y is 0"):
        check_binary_loss(loss, {"cost": np.zeros(200)})
    check_binary_loss(loss, {"cost": 1.0 * (np.arange(200) == 199)})


def test_the_check_of_a_binary_loss_sees_its_parameters_and_globals():
    def costly(raw, y, cost):
        return jnp.where(y > 0, jnp.exp(-raw), cost * factors[0] * jnp.exp(raw))

    factors = [1.0]
    check_binary_loss(jb.Loss(costly, {"cost": 1.0}, inverse_link="sigmoid"), {})
    with pytest.raises(ValueError, match="does not depend on raw"):
        check_binary_loss(jb.Loss(costly, {"cost": 0.0}, inverse_link="sigmoid"), {})
    factors[0] = 0.0
    with pytest.raises(ValueError, match="does not depend on raw"):
        check_binary_loss(jb.Loss(costly, {"cost": 1.0}, inverse_link="sigmoid"), {})


@pytest.mark.parametrize("labels", [[0, 0, 0, 1, 7], ["no", "no", "no", "yes", "junk"]])
def test_a_masked_label_is_missing(labels):
    y = np.ma.array(labels, mask=[0, 0, 0, 0, 1])
    weight, constant = [1, 1, 1, 1, 0], np.zeros((5, 4), np.float32)
    fitted = plain_classifier().fit(constant, y, weight, X_val=constant, y_val=y, sample_weight_val=weight)
    assert fitted.classes_.tolist() == labels[2:4]
    np.testing.assert_allclose(fitted.predict_proba(constant)[0], [0.75, 0.25], atol=1e-5)
    assert fitted.score(constant, y, weight) == 0.75
    for call in fitted.score, plain_classifier().fit:
        with pytest.raises(ValueError, match="missing label: row 4"):
            call(constant, y)


@pytest.mark.parametrize("class_weight", [None, "balanced", {"ash": 2}])
def test_going_on_matches_classes_by_label(class_weight, tmp_path):
    y = np.array(["ash", "beech", "cedar"])[THIRD]
    jb.save(plain_classifier(n_estimators=20).fit(X, y).model_, tmp_path / "model")
    model = jb.load(tmp_path / "model")
    assert model.classes == ("ash", "beech", "cedar")
    estimator = plain_classifier(n_estimators=3, class_weight=class_weight)
    for rows in THIRD > 0, THIRD == 2:
        estimator.fit(X[rows], y[rows], init_model=model)
        assert estimator.classes_.tolist() == ["ash", "beech", "cedar"]
        own = -np.log(model.predict(X[rows])[np.arange(rows.sum()), THIRD[rows]])
        weight = 1 / np.bincount(THIRD[rows])[THIRD[rows]] if class_weight == "balanced" else None
        history = estimator.model_.history["train"]
        assert history[-1] < history[20] == pytest.approx(np.average(own, weights=weight), 1e-4)
    with pytest.raises(ValueError, match=r"label 'elm'.*\['ash', 'beech', 'cedar'\]"):
        estimator.fit(X, np.array(["beech", "cedar", "elm"])[THIRD], init_model=model)


@pytest.mark.parametrize(
    "classes",
    [
        np.array([False, True]),
        np.array([-1.0, 7.0]),
        np.array(["a", "longer"], object),
        np.array([b"a", b"longer"]),
        np.array([datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)], "M8[D]"),
    ],
)
def test_an_absent_class_keeps_its_type(classes):
    seen = []
    first = plain_classifier(n_estimators=1).fit(X, classes[1 * IS_HIGH], callback=seen.append)
    further = plain_classifier(n_estimators=0).fit(X, classes[[0] * len(X)], init_model=seen[-1])
    np.testing.assert_array_equal(further.classes_, first.classes_, strict=True)
    assert jb.fit("logistic", jb.dataset(X, IS_HIGH), init_model=first.model_).classes == first.model_.classes


def test_a_pickle_of_the_first_release_predicts_and_goes_on():
    """The file is never written again. It names only jaxboost's classes and NumPy's arrays."""
    old = pickle.loads(pathlib.Path(__file__).with_name("classifier-0.1.0.pickle").read_bytes())
    rows = {"size": [0, 3, 1], "town": ["Ely", "ely ", "Ayr"]}
    np.testing.assert_allclose(old.predict_proba(rows)[:, 1], [0.80371857, 0.29830669, 0.23000398], 1e-6)
    assert old.score(rows, ["elm", "ash", "ash"]) == 1
    assert old.get_params()["offset_column"] is None
    further = old.fit(rows, ["elm"] * 3, init_model=old.model_)
    assert (further.classes_.tolist(), further.n_iter_) == (["ash", "elm"], 6)
    assert further.predict_proba(rows)[1, 1] > 0.3
