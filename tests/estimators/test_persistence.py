import copy
import dataclasses
import datetime
import json
import pickle
import subprocess
import sys
import types

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxboost as jb
from jaxboost.formats import saved
from jaxboost.formats.values import Codec
from jaxboost.losses.catalog import as_loss
from tests.common import squared, table

X, Y = table()
FRAME = pd.DataFrame(X, columns=list("abcd"))
DAYS = np.array(["2024-01-01", "2024-06-01"], "M8[D]")


def saved_and_loaded(estimator, folder, **options):
    jb.save(estimator, folder / "model")
    return jb.load(folder / "model", **options)


@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        (jb.JaxBoostRegressor(loss=jb.losses.squared, monotone_constraints={"a": 1}, learning_rate=0.3), Y),
        (jb.JaxBoostRegressor(offset_column="d"), Y),
        (jb.JaxBoostClassifier(class_weight={"no": 2.0, "yes": 1}), np.where(Y > 0, "yes", "no")),
        (jb.JaxBoostClassifier(), DAYS[(Y > 0).astype(int)]),
        (jb.JaxBoostClassifier(loss="hinge"), Y > 0),
    ],
)
def test_an_estimator_comes_back_from_a_file(estimator, y, tmp_path):
    fitted = clone(estimator).set_params(n_estimators=5).fit(FRAME, y)
    loaded = saved_and_loaded(fitted, tmp_path)
    assert type(loaded) is type(fitted)
    assert loaded.get_params() == fitted.get_params()
    assert vars(loaded).keys() == vars(fitted).keys()
    assert_array_equal(loaded.predict(FRAME), fitted.predict(FRAME), strict=True)
    assert loaded.score(FRAME, y) == fitted.score(FRAME, y)
    assert_array_equal(clone(loaded).fit(FRAME, y).predict(FRAME), fitted.predict(FRAME))


def test_a_file_holds_no_function(tmp_path):
    fitted = jb.JaxBoostRegressor(loss=jb.Loss(squared, inverse_link=jnp.exp), n_estimators=5).fit(X, Y)
    assert_array_equal(saved_and_loaded(fitted, tmp_path, inverse_link=jnp.exp).predict(X), fitted.predict(X))
    loaded = saved_and_loaded(fitted, tmp_path)
    with pytest.raises(ValueError, match=r"load\(path, inverse_link"):
        loaded.predict(X)
    with pytest.raises(ValueError, match=r"the function squared.*set_params"):
        loaded.fit(X, Y)
    assert_array_equal(loaded.set_params(loss=fitted.loss).fit(X, Y).predict(X), fitted.predict(X))


def test_values_keep_their_types():
    codec = Codec([jb.Config])
    arrays = [DAYS, np.array(["é", None, datetime.date(2024, 1, 1)], object), np.array([b"a"]), np.eye(2, dtype="f4")]
    scalars = [1, 1.0, True, -np.inf, "1", None, np.float32(0.1), np.dtype("i1"), datetime.datetime(2024, 1, 1, 3)]
    value = {(1, "a"): arrays, "scalars": scalars, 2: {3}, "config": jb.Config(max_depth=3), "loss": jb.losses.hinge}
    assert repr(codec.decode(json.loads(json.dumps(codec.encode(value), allow_nan=False)))) == repr(value)
    for loss in jb.losses.tweedie(1.3), jb.losses.hinge(), jb.losses.softmax(4), as_loss("quantile", {"alpha": 0.1}):
        assert pickle.dumps(codec.decode(codec.encode(loss))) == pickle.dumps(loss)
    for other in KFold(), dataclasses.replace(jb.losses.squared(), inverse_link="exp"), np.exp:
        assert "not restored" in repr(codec.decode(codec.encode(other)))


def test_what_is_not_saved_or_loaded(tmp_path):
    class Own(jb.JaxBoostRegressor):
        pass

    for other in Own(), make_pipeline(jb.JaxBoostRegressor()):
        with pytest.raises(TypeError, match="Pickle it"):
            jb.save(other, tmp_path / "model")
    with pytest.raises(NotFittedError):
        jb.save(jb.JaxBoostRegressor(), tmp_path / "model")
    sound = {"class": "JaxBoostRegressor", "settings": {}, "fitted": {}}
    for change in {"class": "KFold"}, {"fitted": {"predict": 1}}, {"settings": {"loss": {"built_in": "eval"}}}:
        saved.write(saved.Contents(jb.Model.from_trees([1.0]), sound | change), tmp_path / "model")
        with pytest.raises(ValueError, match="does not hold a valid model"):
            jb.load(tmp_path / "model")


def test_pickles_predict_in_a_process_without_their_functions(tmp_path, monkeypatch):
    notebook, module = {"__name__": "__main__", "jnp": jnp}, types.ModuleType("only_in_training")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for scope in notebook, vars(module):
        exec("def loss(raw, y): return (raw - y) ** 2 / 2\ndef link(raw): return jnp.exp(raw)", scope)
    losses = [lambda raw, y: (raw - y) ** 2 / 2, jb.Loss(notebook["loss"], inverse_link=notebook["link"]), module.loss]
    fitted = [make_pipeline(StandardScaler(), jb.JaxBoostRegressor(loss=x, n_estimators=5)).fit(X, Y) for x in losses]
    (tmp_path / "all").write_bytes(pickle.dumps((fitted, X, [pipeline.predict(X) for pipeline in fitted])))
    script = """
import pickle, sys
fitted, X, wanted = pickle.load(open(sys.argv[1], "rb"))
print([bool((pipeline.predict(X) == each).all()) for pipeline, each in zip(fitted, wanted)])
print(fitted[0][-1].loss(3, 1), fitted[2][-1].loss)
"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "all"], text=True)
    assert output.startswith("[True, True, True]\n2.0 <not restored: the function loss")
    for twin in copy.copy(fitted[0][-1]), copy.deepcopy(fitted[0][-1]):
        assert twin.loss is losses[0]
    assert copy.copy(fitted[1][-1].model_).inverse_link is notebook["link"]
