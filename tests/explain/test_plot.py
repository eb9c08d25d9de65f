import dataclasses
import datetime
import io

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

from jaxboost.explain import plot
from jaxboost.losses import Loss
from jaxboost.model.model import Model
from jaxboost.model.tree import Tree

NAME, LABEL = r"_$\nope{$ <b>", r"$\bad$"
split = Tree.split


@pytest.fixture(scope="module")
def model():
    return Model.from_trees([split(NAME, 1.5, 0, split("pet", {LABEL}, 2, 6, True)), split("pet", {"dog"}, 1, 0)])


@pytest.fixture
def ax():
    return Figure(figsize=(3, 2)).subplots()


def texts(ax):
    """What the picture says. Drawing fails if a name is parsed as mathematics."""
    ax.figure.savefig(io.BytesIO(), format="raw")
    return [text.get_text() for text in (*ax.texts, *ax.get_xticklabels(), *ax.get_yticklabels(), ax.xaxis.label)]


def test_learning_curves_mark_the_kept_round(model, ax):
    with pytest.raises(ValueError, match="no history"):
        plot.learning_curves(model, ax=ax)
    history = {"train": np.array([4.0, 3, 2, 1]), "valid": np.array([4.0, 3, 2, 5]), "valid_my_auc": np.ones(4)}
    assert plot.learning_curves(dataclasses.replace(model, history=history), ax=ax) is ax
    assert [line.get_label() for line in ax.lines] == ["train", "valid", "kept: round 2"]
    assert ax.lines[1].get_ydata().tolist() == [4, 3, 2, 5]
    plot.learning_curves(dataclasses.replace(model, history=history), "my_auc", ax=ax)
    assert ax.lines[3].get_ydata().tolist() == [1, 1, 1, 1]


def test_importances_put_the_largest_on_top(model, ax):
    plot.importances(model, "count", ax=ax)
    assert [bar.get_width() for bar in ax.patches] == [1, 2]
    assert texts(ax)[-3:] == [NAME, "pet", "splits"]


def test_a_figure_is_made_when_none_is_given(model):
    pyplot.switch_backend("agg")
    ax = plot.importances(model, max_features=1)
    assert (len(ax.patches), pyplot.gca()) == (1, ax)
    pyplot.close(ax.figure)


def test_partial_dependence_keeps_float64_after_a_category(ax):
    model = Model.from_trees([split("pet", {"dog"}, 0, split("time", 1700000000.5, 1, 2))], columns=["pet", "time"])
    plot.partial_dependence(model, {"pet": ["cat", "cat"], "time": [1700000000.0, 1700000001.0]}, "time", ax=ax)
    assert ax.lines[0].get_xydata().tolist() == [[1700000000, 1], [1700000001, 2]]


def test_tree_shows_splits_sides_and_leaves(model, ax):
    shown = texts(plot.tree(model, ax=ax))
    assert {f"{NAME}\n<= 1.5", f"pet\nin {{{LABEL!r}}}", "6\ncover 1", "yes or missing", "no or missing"} <= set(shown)
    ax.clear()
    assert "more splits\ncover 2" in texts(plot.tree(model, max_depth=1, ax=ax))
    with pytest.raises(ValueError, match="no tree for round 2"):
        plot.tree(model, 2, ax=ax)


def test_tree_picks_its_output(ax):
    model = Model.from_trees([[Tree.leaf(1), Tree.leaf(2)], [Tree.leaf(3), Tree.leaf(4)]], columns=1)
    assert plot.tree(model, 1, output=1, ax=ax).texts[0].get_text() == "4\ncover 1"


def test_partial_dependence_averages_over_the_rows(model, ax):
    X = pd.DataFrame({"pet": [LABEL, "dog", "dog", "unseen"], NAME: [1, 2, 2, np.nan]})
    plot.partial_dependence(model, X, NAME, ax=ax)
    assert ax.lines[0].get_xydata().tolist() == [[1, 0.5], [2, 4.5]]
    assert NAME in texts(ax)
    ax.clear()
    plot.partial_dependence(model, X, "pet", ax=ax)
    assert ax.lines[0].get_ydata().tolist() == [1.5, 5.5]
    assert texts(ax)[:2] == [LABEL, "dog"]
    with pytest.raises(ValueError, match="no known, finite value"):
        plot.partial_dependence(model, X[3:], "pet", ax=ax)


@pytest.mark.parametrize("copies", [1, 1000])
def test_partial_dependence_weighs_the_rows(model, ax, copies):
    X = {"pet": [LABEL, "dog", "dog"] * copies, NAME: [1, 2, 3] * copies}
    plot.partial_dependence(model, X, NAME, weight=[3, 1, 0] * copies, ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[1, 0.25], [2, 3.25]], atol=0.2 if copies > 1 else 0)


def test_partial_dependence_on_two_features(model, ax):
    X = {"pet": [LABEL, "dog", "dog"], NAME: [1, 2, 2]}
    plot.partial_dependence(model, X, (NAME, "pet"), ax=ax)
    np.testing.assert_allclose(ax.collections[0].get_array(), [[0, 2], [1, 7]], atol=1e-12)
    assert {NAME, LABEL, "dog"} <= set(texts(ax))
    with pytest.raises(ValueError, match="two different ones"):
        plot.partial_dependence(model, X, ["pet", "pet"], ax=ax)


@pytest.mark.parametrize("rows", [10, 1000])
@pytest.mark.parametrize("outlier", [-999, 1e12])
def test_one_outlier_does_not_stretch_the_axis(model, ax, rows, outlier):
    X = {"pet": ["dog"] * (rows + 1), NAME: [*np.linspace(0, 3, rows), outlier]}
    assert plot.partial_dependence(model, X, NAME, ax=ax).lines[0].get_xdata()[[0, -1]].tolist() == [0, 3]


def test_partial_dependence_on_dates_with_several_outputs(ax):
    model = Model.from_trees([split("day", datetime.date(2024, 1, 2), [0, 0], [np.log(3), 0])], inverse_link="softmax")
    days = np.array(["2024-01-01", "2024-01-03"], "datetime64[ns]")
    plot.partial_dependence(model, pd.DataFrame({"day": days}), "day", ax=ax)
    np.testing.assert_array_equal(ax.lines[0].get_xdata(), days)
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], [[0.5, 0.75], [0.5, 0.25]])


def curves(ax):
    return {line.get_label(): np.asarray(line.get_ydata()) for line in ax.lines}


def test_a_kinked_loss_has_no_curvature_but_the_one_used(ax):
    raw = np.linspace(-1, 3, 256)
    drawn = curves(plot.loss(lambda raw, y, scale: scale * jnp.abs(raw - y), 1, raw, scale=2.0, ax=ax))
    np.testing.assert_allclose(drawn["loss"], 2 * abs(raw - 1), atol=1e-6)
    np.testing.assert_array_equal(drawn["g"], 2 * np.sign(raw - 1))
    assert not drawn["h"].any()
    assert drawn["h used (secant)"].min() > 0


def test_a_smooth_loss_is_used_as_it_is_along_the_chosen_output(ax):
    loss = Loss(lambda raw, y: jnp.sum(jnp.array([1, 3]) * (raw - y) ** 2), n_outputs=2)
    drawn = curves(plot.loss(loss, [5, 1], output=1, ax=ax))
    np.testing.assert_allclose(drawn["loss"], 3 * np.linspace(-4, 4, 256) ** 2, atol=1e-4)
    np.testing.assert_allclose([drawn["h"], drawn["h used (newton)"]], 6, rtol=1e-5)
    np.testing.assert_allclose(drawn["g used (newton)"], drawn["g"], atol=1e-5)
    with pytest.raises(ValueError, match="output must be from 0 to 1"):
        plot.loss(loss, [5, 1], output=2, ax=ax)
    with pytest.raises(ValueError, match="over a dataset"):
        plot.loss(Loss(lambda raw, y, where: raw.sum(), over="dataset"), 0, ax=ax)
