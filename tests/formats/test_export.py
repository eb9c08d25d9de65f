import dataclasses
import datetime
import functools
import json
import os

import numpy as np
import onnx
import pandas as pd
import pytest
import treelite
import xgboost

from jaxboost.data.schema import Column
from jaxboost.explain import importances, shap_values
from jaxboost.formats import export, xgboost_json
from jaxboost.model.model import Model
from jaxboost.model.tree import Tree
from tests import forests
from tests.explain import random_models
from tests.explain.random_models import random_rows

LAYOUTS = ("scalar", "vector", "each")
leaf, split = Tree.leaf, Tree.split


@functools.cache
def random_model(layout):
    return random_models.random_model(5, layout, rounds=4 if layout == "each" else 10)[0]


def booster(model, folder):
    export.to_xgboost(model, folder / "model.json")
    return xgboost.Booster({"nthread": 1}, model_file=folder / "model.json")


def in_xgboost(model, X, folder):
    return booster(model, folder).inplace_predict(X)


def in_treelite(model, X, folder):
    export.to_xgboost(model, folder / "model.json", recode=False)
    loaded = treelite.frontend.load_xgboost_model(folder / "model.json")
    found = treelite.gtil.predict(loaded, X.astype(np.float32), nthread=1)
    return found.reshape(len(X), *np.shape(model.intercept))


def in_onnxruntime(model, X, folder, output="prediction"):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it would call home on import
    import onnxruntime

    export.to_onnx(model, folder / "model.onnx")
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    return onnxruntime.InferenceSession(folder / "model.onnx").run([output], {"X": X})[0]


RUNTIMES = pytest.mark.parametrize("run", [in_xgboost, in_treelite, in_onnxruntime])
WRITERS = pytest.mark.parametrize("write", [export.to_xgboost, export.to_onnx])


def assert_same(run, model, X, folder):
    tolerance = 1e-12 if run is in_onnxruntime else 1e-5
    found, wanted = run(model, export.inputs(model, X), folder), model.predict(X)
    assert found.shape == wanted.shape
    np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance)


@RUNTIMES
@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_at_thresholds_missing_values_and_unseen_categories(run, layout, tmp_path):
    model, X = random_model(layout), random_rows(0, 2000)
    np.testing.assert_allclose(run(model, X, tmp_path), model.predict(X), atol=1e-5)


@RUNTIMES
@pytest.mark.parametrize(
    ("layout", "link"),
    [("scalar", "exp"), ("scalar", "sigmoid"), ("vector", "exp"), ("each", "sigmoid"), ("vector", "softmax")],
)
def test_links_are_carried_over(run, layout, link, tmp_path):
    assert_same(run, dataclasses.replace(random_model(layout), inverse_link=link), random_rows(1, 50), tmp_path)


@pytest.mark.parametrize("link", ["softplus", "sort", "expm1"])
def test_links_that_only_onnx_has(link, tmp_path):
    model = Model.from_trees([split(0, 0, [700, -40, 0.3, 1e-12], [-800, 40, -17, -25])], inverse_link=link)
    X = np.array([[0.0], [1.0]])
    np.testing.assert_allclose(in_onnxruntime(model, X, tmp_path), model.predict(X), rtol=1e-7)
    np.testing.assert_array_equal(in_onnxruntime(model, X, tmp_path, "raw"), model.predict_raw(X))
    with pytest.raises(ValueError, match=f'{link}.*to_onnx.*inverse_link="identity"'):
        export.to_xgboost(model, tmp_path / "model.json")


@RUNTIMES
@pytest.mark.parametrize("rounds", [0, 1, 3])
def test_single_leaves_and_stopped_models(run, rounds, tmp_path):
    trees = [leaf([1, 2]), split(0, 0, [3, 4], [5, 6]), leaf([7, 8]), split(1, 0, [9, 9], [1, 1])]
    model = dataclasses.replace(Model.from_trees(trees, [0.5, -20]), kept_rounds=np.array(rounds))
    assert_same(run, model, np.array([[0.0, 0], [1, 1]]), tmp_path)


@RUNTIMES
@pytest.mark.parametrize("missing_left", [False, True])
def test_every_set_of_a_few_categories(run, missing_left, tmp_path):
    sets = [{code for code in range(3) if bits >> code & 1} for bits in range(1, 8)]
    trees = [split(0, a, 1, split(0, b, 1, 2**i, missing_left), True) for i, a in enumerate(sets) for b in sets[::2]]
    model, X = Model.from_trees(trees), np.array([[0, 1, 2, 3, 31, 32, 64, 1e6, -1, np.nan]]).T
    np.testing.assert_array_equal(run(model, X, tmp_path), model.predict(X))


@RUNTIMES
def test_large_sets(run, tmp_path):
    rng, columns = np.random.default_rng(0), forests.columns_of(300, 0, 5, 140)
    model, X = forests.random_model(rng, columns, (8,), outputs=(2,)), forests.random_rows(rng, columns, 500)
    X[:4, 0] = -1, 301, 1e6, 0
    np.testing.assert_allclose(run(model, X, tmp_path), model.predict(X), atol=1e-5)


def test_a_set_that_recurs_is_stored_once_or_refused(tmp_path, monkeypatch):
    model = Model.from_trees([split(0, set(range(5000)), 1, 2)] * 100)
    export.to_onnx(model, tmp_path / "many")
    export.to_onnx(model[:1], tmp_path / "one")
    assert (tmp_path / "many").stat().st_size < 1.1 * (tmp_path / "one").stat().st_size
    monkeypatch.setattr(xgboost_json, "_MOST_LISTED", 499_999)
    with pytest.raises(ValueError, match=r"500000.*to_onnx"):
        export.to_xgboost(model, tmp_path / "model.json")


@RUNTIMES
def test_a_tree_of_depth_32(run, tmp_path):
    tree = functools.reduce(lambda below, step: split(0, step, below, step + 1.0), range(32), leaf(0))
    assert_same(run, Model.from_trees([tree]), np.arange(34.0)[:, None], tmp_path)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_xgboost_finds_the_same_contributions(layout, tmp_path):
    model, X = random_model(layout), random_rows(2, 200)
    loaded = booster(model, tmp_path)
    found = loaded.predict(xgboost.DMatrix(X, nthread=1), pred_contribs=True)
    np.testing.assert_allclose(found, shap_values(model, X), atol=1e-4)
    copies = 3 if layout == "vector" else 1
    assert [*loaded.get_score().values()] == (copies * importances(model, "count")).tolist()


@pytest.fixture(scope="module")
def named():
    trees = [
        split('größe "$x$"\\', 0.1, 1, split("pet", {"cat", "émeu"}, 2, 3, missing_left=True)),
        split("pet", {"ant", "dog"}, 10, split("floor", {2, 7}, 20, split("new", {True}, 30, 40))),
    ]
    X = pd.DataFrame({"pet": ["émeu", "dog", "cat", "cat", None], "floor": [2, 7, 3, 3, 7], 'größe "$x$"\\': 1.0})
    return Model.from_trees(trees), X.assign(new=[True, True, True, False, False])


@RUNTIMES
def test_inputs_turns_a_frame_into_codes(run, named, tmp_path):
    model, X = named
    assert_same(run, model, X.replace({"dog": "unseen"}), tmp_path)


def test_codes_are_published(named, tmp_path):
    codes = {"pet": {"cat": 0, "émeu": 1, "ant": 2, "dog": 3}, "floor": {2: 2, 7: 7}, "new": {True: 1}}
    assert export.category_codes(named[0]) == codes
    export.to_onnx(named[0], tmp_path / "model.onnx")
    columns = json.loads(onnx.load(tmp_path / "model.onnx").metadata_props[0].value)
    assert {c["name"]: dict(zip(c["categories"], c["codes"], strict=True)) for c in columns[1:]} == codes


def test_xgboost_recodes_a_frame(named, tmp_path):
    model, X = named
    X = X[[column.name for column in model.columns]].replace({"émeu": "ant"})
    frame = X.astype({"new": int}).astype({"pet": "category", "floor": "category", "new": "category"})
    np.testing.assert_array_equal(in_xgboost(model, frame, tmp_path), model.predict(X))


def test_treelite_reads_an_array_model_as_it_is_written_by_default(tmp_path):
    export.to_xgboost(random_model("scalar"), tmp_path / "model.json")
    assert treelite.frontend.load_xgboost_model(tmp_path / "model.json").num_tree == 10


@RUNTIMES
def test_numbers_that_cannot_be_their_own_codes_warn(run, tmp_path):
    model = Model.from_trees([split(0, {-1, 2.5}, 1, split(0, {10**9}, 2, 3))])
    with pytest.warns(UserWarning, match=r"'x0'.*export\.inputs"):
        assert_same(run, model, np.array([[-1, 2.5, 1e9, 0]]).T, tmp_path)


def test_only_onnx_takes_a_column_that_needs_float64(tmp_path):
    columns = [Column("idle", "datetime", fits_float32=False), Column("time", fits_float32=False)]
    model = Model.from_trees([split("time", 1700000000.5, 0, 1)], 1e9 + 0.1, columns=columns)
    X = np.array([[0, 1700000000.5], [0, np.nextafter(1700000000.5, np.inf)], [0, np.inf], [0, -np.inf]])
    assert in_onnxruntime(model, X, tmp_path).tolist() == [1e9 + 0.1, 1e9 + 1.1, 1e9 + 1.1, 1e9 + 0.1]
    with pytest.raises(ValueError, match=r"float32.*'time'.*to_onnx"):
        export.to_xgboost(model, tmp_path / "model.json")


@WRITERS
@pytest.mark.parametrize(
    ("tree", "link", "message"),
    [
        (split(0, 0, 0, 1), lambda raw: raw**2, "custom inverse link"),
        (split("day", datetime.date(2024, 1, 1), 0, 1), "identity", "'day', a datetime"),
        (dataclasses.replace(split(0, 0, 0, 1), columns=(Column(origin=2**60),)), "identity", "Subtract a constant"),
    ],
)
def test_what_a_format_cannot_hold_writes_nothing(write, tree, link, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        write(Model.from_trees([tree], inverse_link=link), tmp_path / "model")
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("tree", "message"), [(split(0, 0, 0, 1e39), "rescale the target"), (split("a\b", 0, 0, 1), "Rename that column")]
)
def test_what_only_xgboost_cannot_hold(tree, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        export.to_xgboost(Model.from_trees([tree]), tmp_path / "model.json")
