import dataclasses
import hashlib
import json
import os
import pathlib
import pickle
import struct
import zlib

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import jaxboost as jb
from jaxboost.data.schema import Column
from jaxboost.formats import saved
from jaxboost.formats.files import write_atomically
from jaxboost.model.arrays import pack_sets
from jaxboost.model.model import Model
from jaxboost.model.tree import Tree
from jaxboost.saving import load, save
from tests.common import squared, table
from tests.forests import columns_of, random_model, random_rows

COLUMNS = columns_of(0, 5, 0)
X = random_rows(np.random.default_rng(0), COLUMNS, 100)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.jaxboost"


def a_model(shape=(3,), outputs=()):
    model = random_model(np.random.default_rng(1), COLUMNS, shape, 3, outputs=outputs)
    history = {"train": np.array([3, 2, 1, np.nan], np.float32), "valid": np.arange(4.0)}
    resume = {"a/b": np.ones((2, 0)), "shape": np.float32(2), "é": np.arange(3, dtype=np.int8)}
    model = dataclasses.replace(model, history=history, resume=resume, params={"scale": np.float32([1, 2])})
    return dataclasses.replace(model, rule=np.int32(2), kept_rounds=np.int32(2))


def sealed(content):
    return bytes(content) + hashlib.sha256(content).digest()


def opened(file):
    end = 20 + int.from_bytes(file[12:20], "little")
    return json.loads(file[20:end]), file[end:-32]


def closed(header, data):
    text = json.dumps(header).encode()
    return sealed(b"JAXBOOST" + struct.pack("<IQ", saved.VERSION, len(text)) + text + data)


@pytest.mark.parametrize("model", [a_model(), a_model((3, 2)), a_model(outputs=(2,))])
@pytest.mark.parametrize("convert", [lambda model: model, jax.device_put])
def test_everything_comes_back_bit_for_bit(model, convert, path):
    model = convert(model)
    save(model, path)
    loaded, first = load(str(path)), path.read_bytes()
    jax.tree.map(lambda a, b: assert_array_equal(a, np.asarray(b), strict=True), loaded, model)
    assert_array_equal(loaded.predict(X), model.predict(X))
    save(loaded, path)
    assert path.read_bytes() == first


def test_a_file_grows_with_its_distinct_sets_and_little_with_nested_ones(path):
    rng, columns = np.random.default_rng(0), columns_of(8000)
    model = random_model(rng, columns, (100,), 4, stop=0)
    nested = pack_sets(rng.random(8000)[None] < np.linspace(0, 1, 200)[:, None])
    levels = [dataclasses.replace(x, categories=rng.choice(nested, x.feature.shape)) for x in model.trees.levels]
    model = dataclasses.replace(model, trees=dataclasses.replace(model.trees, levels=tuple(levels)))
    save(model, path)
    jax.tree.map(assert_array_equal, load(path), model)
    _, data = opened(path.read_bytes())
    assert len(data) < nested.nbytes / 2  # the 1,500 splits' sets take seven times as many bytes as `nested`
    assert model._forest.sets.nbytes < 2.1 * nested.nbytes


def test_columns_keep_their_types(path):
    categories = ("1", 1, 2.0, 0.1, -np.inf, False, 2**70, "\0\ud800é")
    columns = (Column(7, "datetime", origin=2**62 + 1), Column("</", "category", categories), Column("", "duration"))
    save(Model.from_trees([1.0], columns=columns), path)
    assert repr(load(path).columns) == repr(columns)


def test_a_custom_link_must_be_given_again(path):
    save(Model.from_trees([Tree.split(0, 0, 2, 3)], inverse_link=lambda raw: raw**2), path)
    assert load(path).predict_raw([[1.0]]) == 3
    assert load(path, inverse_link=lambda raw: raw**2).predict([[1.0]]) == 9
    with pytest.raises(ValueError, match=r"load\(path, inverse_link="):
        load(path).predict([[1.0]])


def test_what_cannot_be_loaded_is_not_saved(path):
    with pytest.raises(ValueError, match="failed"):
        save(dataclasses.replace(a_model(), status=np.int32(1)), path)
    with pytest.raises(ValueError, match="batch"):
        save(jax.tree.map(lambda array: array[None], a_model()), path)
    with pytest.raises(TypeError, match="traced"):
        jax.eval_shape(lambda model: save(model, path), a_model())
    with pytest.raises(TypeError, match="Model, then a path"):
        save(path, a_model())
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: b"", "not a jaxboost model"),
        (lambda file: pickle.dumps(list(range(99))), "not a jaxboost model"),
        (lambda file: file[:8] + b"\3" + file[9:], "version 3.*Upgrade"),
        (lambda file: file[:30], "damaged"),
        (lambda file: file[:-1], "damaged"),
        (lambda file: file + b"\n", "damaged"),
        (lambda file: sealed(file[:12] + b"\xff" * 8 + file[20:-32]), "damaged"),
        (lambda file: sealed(file[:12] + struct.pack("<Q", 10**5) + b"[" * 10**5), "valid model"),
    ],
)
def test_foreign_newer_and_damaged_files(change, message, path):
    save(a_model(), path)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        load(path)


def test_oversized_claims_and_files_are_refused(path, monkeypatch):
    save(a_model(), path)
    header, data = opened(path.read_bytes())
    header["values"]["shape"] = [2**20, 2**20]
    path.write_bytes(closed(header, data))
    with pytest.raises(ValueError, match="claim more bytes"):
        load(path)
    monkeypatch.setattr(saved, "MAX_MODEL_BYTES", 100)
    with pytest.raises(ValueError, match="100 bytes at most"):
        load(path)


def is_refused(path, file):
    """A file that loads must also predict and print."""
    path.write_bytes(file)
    try:
        model = load(path)
    except ValueError:
        return True
    if [column.kind for column in model.columns] == [column.kind for column in COLUMNS]:
        assert model.apply(X).max(initial=0) < model.trees.cover.shape[-1]
    assert all(str(tree) for tree in model.trees[: model.n_rounds])
    return False


def test_changed_bytes(path):
    save(a_model(), path)
    rng, file, refused = np.random.default_rng(0), path.read_bytes(), []
    for place in rng.integers(len(file) - 32, size=400):
        changed = bytearray(file)
        changed[place] ^= 1 << rng.integers(8)
        assert is_refused(path, changed)
        refused.append(is_refused(path, sealed(changed[:-32])))
    header, data = opened(file)
    for place in rng.integers(len(zlib.decompress(data)), size=200):
        changed = bytearray(zlib.decompress(data))
        changed[place] ^= 1 << rng.integers(8)
        refused.append(is_refused(path, closed(header, zlib.compress(changed))))
    assert 0 < sum(refused) < len(refused)


def test_changed_header_entries(path):
    save(a_model(), path)
    rng, (header, data), refused = np.random.default_rng(0), opened(path.read_bytes()), []
    entries, layout = jax.tree.flatten(header, lambda entry: entry is None or entry == [])
    junk = [None, True, -1, 0, 1, 8, 2**63, 10**400, 0.5, "", "int8", "float32", "object", [], [0], [[]], {}, {"a": 1}]
    for place in rng.integers(len(entries), size=600):
        changed = [*entries[:place], junk[rng.integers(len(junk))], *entries[place + 1 :]]
        refused.append(is_refused(path, closed(layout.unflatten(changed), data)))
    assert 0 < sum(refused) < len(refused)


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def interrupt(descriptor):
        assert path.read_bytes() == b"old"
        raise KeyboardInterrupt

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_atomically(path, b"new")
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_permissions_and_links_are_kept(path):
    plain, link = path.with_name("plain"), path.with_name("link")
    plain.touch()
    write_atomically(path, b"first")
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    write_atomically(link, b"second")
    assert (link.is_symlink(), path.read_bytes(), path.stat().st_mode & 0o777) == (True, b"second", 0o640)
    with pytest.raises(ValueError, match="not a regular file"):
        write_atomically(path.parent, b"")


def test_a_file_of_version_1_still_loads():
    """The file is never written again: what it predicts is what users' old files must go on predicting."""
    model = load(pathlib.Path(__file__).with_name("version1.jaxboost"))
    rows = {
        "size": [-1, 0.3, np.nan, 2, 0.1, -0.4],
        "town": ["Ely", "Ayr", "Köln", None, "Lima", "Ely"],
        "day": np.array(["2024-01-05", "2024-03-30", "NaT", "2024-02-01", "2024-03-01", "2024-03-20"], "M8[D]"),
        "second": 1700000000 + np.array([0, 1, 1, 0, 0, 1]),
    }
    wanted = [0.049473638996, 0.411561003645, 0.496800946884, 0.993907926722, 0.019332251451, 0.844749786259]
    np.testing.assert_allclose(model.predict(rows), wanted, rtol=1e-6)
    assert [column.fits_float32 for column in model.columns] == [True, True, True, False]

    # It has no labels, so a classifier matches its classes by position. It goes on to learn a new town.
    assert model.classes is None
    labels = ["no", "no", "no", "yes", "yes", "yes"]
    same = jb.JaxBoostClassifier(n_estimators=0).fit(rows, labels, init_model=model)
    np.testing.assert_allclose(same.predict_proba(rows)[:, 1], wanted, rtol=1e-6)
    further = jb.JaxBoostClassifier(learning_rate=1.0, min_child_weight=0).fit(rows, labels, init_model=model)
    assert further.predict(rows).tolist() == labels
    assert further.model_.columns[1].categories == (*model.columns[1].categories, "Lima")


def test_a_cut_model_is_trained_further_as_if_the_later_rounds_had_never_been(path):
    data, config = jb.dataset(*table()), jb.Config(n_estimators=10)
    model = jb.fit(squared, data, config)
    again = jb.fit(squared, data, config, init_model=model[:0])
    assert_array_equal(again.trees.values, model.trees.values)
    save(model[:4], path)
    further = jb.fit(squared, data, config, init_model=load(path))
    assert further.n_rounds == 14
    np.testing.assert_allclose(further.history["train"][:5], model.history["train"][:5], rtol=1e-6)
    assert further.history["train"][10] == pytest.approx(model.history["train"][10], rel=0.2)


def test_a_file_of_version_2_still_loads():
    """Like that of version 1, the file is never written again."""
    model = load(pathlib.Path(__file__).with_name("version2.jaxboost"))
    assert model.classes == ("no", "yes")
    assert model.columns[0].order == ("low", "mid", "high")
    assert model.columns[1].unseen_share == 0.125
    rows = pd.DataFrame({"grade": ["low", "mid", "high", "high"], "town": ["Ely", "Ely", "Ayr", "Ely"]})
    assert_array_equal(model.predict_raw(rows), [-0.5, -0.5, 2.5, 3.5])


@pytest.mark.parametrize("classes", [("a", "é"), (False, True), (-1.0, 7.0), (3, 2**70)])
def test_classes_keep_their_types(classes, path):
    save(dataclasses.replace(a_model(), classes=classes), path)
    assert repr(load(path).classes) == repr(classes)
