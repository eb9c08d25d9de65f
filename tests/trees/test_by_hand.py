import dataclasses
import datetime

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxboost.data.schema import Column
from jaxboost.data.words import to_words
from jaxboost.model.model import Model
from jaxboost.model.nodes import nodes
from jaxboost.model.tree import Tree
from tests.forests import columns_of, random_model, random_rows

AGE = Tree.split("age", 14, Tree.split("sex", {"male"}, 2, 0.1), -1)
COMPUTER = Tree.split("computer", {"daily"}, 0.9, -0.9)


def test_two_trees_add_up():
    people = pd.DataFrame({"computer": ["daily", "never"], "sex": ["male", "male"], "age": [10, 70]})
    assert_allclose(Model.from_trees([AGE, COMPUTER]).predict(people), [2.9, -1.9])


def test_subtrees_on_both_sides_keep_their_leaves():
    def halves(low, high):
        middle = (2 * low + high + 1) // 3
        return low if low == high else Tree.split(0, middle, halves(low, middle), halves(middle + 1, high))

    x = np.arange(14.0)
    assert_array_equal(Model.from_trees([halves(0, 13), 0.5], intercept=1).predict(x[:, None]), x + 1.5)


def test_categories_of_one_column_are_merged_and_positions_meet_names():
    trees = [Tree.split("c", {"b", "a"}, 1, 0), Tree.split(1, {"z", "b"}, 10, 0, missing_left=True)]
    model = Model.from_trees(trees, columns=["n", "c"])
    assert model.predict(pd.DataFrame({"n": 0, "c": ["a", "b", "z", None, "new"]})).tolist() == [1, 11, 10, 10, 10]


def test_several_outputs():
    X, expected = np.array([[0.0], [1.0]]), [[1, 13], [2, 14]]
    assert_array_equal(Model.from_trees([Tree.split(0, 0, [1, 3], [2, 4])], [0, 10]).predict(X), expected)
    assert_array_equal(
        Model.from_trees([[Tree.split(0, 0, 1, 2), Tree.split(0, 0, 3, 4)]], [0, 10]).predict(X), expected
    )


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_a_model_can_be_rebuilt_from_its_trees(shape):
    rng, columns = np.random.default_rng(0), columns_of(0, 40, 0)
    model, X = random_model(rng, columns, shape), random_rows(rng, columns, 100)
    assert_array_equal(Model.from_trees(model.trees, model.intercept).predict(X), model.predict(X))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Tree.leaf(np.nan), "finite"),
        (lambda: Tree.leaf(1, cover=-1), "cover"),
        (lambda: Tree.split(-1, 0, 1, 2), "name or its position"),
        (lambda: Tree.split(0, np.nan, 1, 2), "NaN"),
        (lambda: Tree.split(0, "a", 1, 2), "set of categories"),
        (lambda: Tree.split(0, 0, 1, [1, 2]), "same number of outputs"),
        (lambda: Tree.split("sex", 0, AGE, 1), "both as a number and as a category"),
        (lambda: Model.from_trees([]), "at least one round"),
        (lambda: Model.from_trees([AGE, Tree.split(0, 0, 1, 2)]), "by name and by position"),
        (lambda: Model.from_trees([AGE], columns=["age"]), "'sex'"),
        (lambda: Model.from_trees([AGE], intercept=[1, 2]), "intercept"),
        (lambda: Model.from_trees([AGE], inverse_link="logit"), "inverse_link"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_flat_view():
    flat = Model.from_trees([AGE, 5]).nodes()
    assert flat.tree.tolist() == [0, 1, 0, 0, 0, 0]
    assert flat.children.tolist() == [[2, 3], [-1, -1], [4, 5], [-1, -1], [-1, -1], [-1, -1]]
    assert flat.values[:, 0].tolist() == [0, 5, 0, -1, 2, 0.1]
    assert flat.cover.tolist() == [3, 1, 2, 1, 1, 1]
    assert flat.left_categories(2).tolist() == [0]


@pytest.mark.parametrize(
    ("depth", "field", "array", "message"),
    [
        (0, "feature", [2], "not one of the 2 columns"),
        (1, "feature", [-1], "not one of the 2 columns"),
        (0, "feature", [0.0], "signed integers"),
        (0, "children", [[1, ~2]], "level 1 node past the 1"),
        (0, "children", [[0, 0]], "level 1 node by two paths"),
        (0, "children", [[0, ~3]], "leaf past the 3"),
        (0, "children", [[0, ~0]], "leaf by two paths"),
        (1, "children", [[0, ~1]], "last level"),
        (0, "threshold_words", to_words([np.nan]), "NaN"),
        (0, "categories", np.zeros((1, 0), np.uint32), "categories of level 0"),
        (1, "gain", [0.0, 0.0], "gain of level 1"),
    ],
)
def test_malformed_trees_are_refused(depth, field, array, message):
    levels = list(AGE.levels)
    levels[depth] = dataclasses.replace(levels[depth], **{field: np.asarray(array)})
    with pytest.raises(ValueError, match=message):
        nodes(dataclasses.replace(AGE, levels=tuple(levels)))


def test_rules():
    assert str(AGE).splitlines() == [
        "age <= 14:",
        "    sex in {'male'}: 2",
        "    sex not in {'male'} or missing: 0.1",
        "age > 14 or missing: -1",
    ]
    assert str(Tree.leaf([1, 2.5])) == "always: [1, 2.5]"


@pytest.mark.parametrize(
    ("feature", "threshold", "text"),
    [
        (2, 1700000000.5, "x2 <= 1700000000.5"),
        ("a\n\x1b[0mé", np.inf, r"a\n\x1b[0mé <= inf"),
        ("c", {"\n"}, r"c in {'\n'}"),
        ("day", datetime.date(2020, 2, 29), "day <= 2020-02-29"),
        ("at", np.datetime64("1969-12-31T10:00:00.25"), "at <= 1969-12-31 10:00:00.25"),
        ("wait", datetime.timedelta(minutes=90), "wait <= 1:30:00"),
    ],
)
def test_conditions(feature, threshold, text):
    assert str(Tree.split(feature, threshold, 1, 2, missing_left=True)).startswith(f"{text} or missing: 1\n")


def test_the_origin_is_added_back():
    tree = dataclasses.replace(Tree.split(0, 1.5, 1, 2), columns=(Column("id", origin=2**60),))
    assert str(tree).startswith(f"id <= {2**60 + 1}.5:")


def test_an_origin_survives_in_any_order_of_trees():
    near = dataclasses.replace(Tree.split(0, 1.5, 1, 2), columns=(Column("id", origin=2**60),))
    for trees in [near, Tree.split("id", 0, 0, 0)], [Tree.split("id", 0, 0, 0), near]:
        assert Model.from_trees(trees).predict({"id": 2**60 + np.arange(1, 3)}).tolist() == [1, 2]


def test_a_time_equal_to_the_threshold_goes_left():
    for time in np.datetime64("2020-01-01", "ms") + np.arange(1, 30):
        model = Model.from_trees([Tree.split("at", time.item(), 1, 2)])
        assert model.predict({"at": time + np.arange(2)}).tolist() == [1, 2]
    zoned = datetime.datetime(2020, 1, 1, 2, tzinfo=datetime.timezone(datetime.timedelta(hours=2)))
    assert str(Tree.split("at", zoned, 1, 2)).startswith("at <= 2020-01-01:")


def test_summaries_never_raise():
    model = Model.from_trees([AGE, COMPUTER])
    assert str(model.trees) == "Tree(shape=(2,), leaves=3, levels=2, features=3)"
    assert "n_rounds=2" in repr(model)
    assert "failed" in repr(dataclasses.replace(model, status=np.int32(99)))
    texts = [repr(jax.tree.map(change, model)) for change in (lambda a: np.stack([a, a]), lambda a: None, str)]
    jax.eval_shape(lambda model: texts.extend([repr(model), f"Model({model.trees[0]})"]), model)
    assert [text[:6] for text in texts] == ["Model("] * 5
