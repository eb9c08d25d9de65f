"""Two real processes, with two devices and unequal numbers of rows each. In the end, one of them dies."""

import json
import pathlib
import re
import subprocess
import sys

import numpy as np
import pytest

import jaxboost as jb
from examples.many_hosts import free_port
from tests.boosting.mesh_tables import CONFIG, TRAIN, VALID, dataset, scaled, tall


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder, port, root = tmp_path_factory.mktemp("hosts"), str(free_port()), pathlib.Path(__file__).parents[2]
    with (folder / "log").open("w") as log:
        command = [sys.executable, "-m", "tests.boosting.host_worker"]
        workers = [subprocess.Popen([*command, rank, port, folder], cwd=root, stdout=log, stderr=log) for rank in "01"]
        try:
            codes = [workers[1].wait(300), workers[0].wait(90)][::-1]
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert codes[1] == 9, (folder / "log").read_text()
    return folder, codes


@pytest.fixture(scope="module")
def found(ran):
    first, second = (json.loads((ran[0] / f"found{rank}").read_text()) for rank in "01")
    assert first == second
    return first


def test_both_get_the_model_of_all_rows(ran):
    assert (ran[0] / "model0").read_bytes() == (ran[0] / "model1").read_bytes()
    train, model = dataset(TRAIN), jb.load(ran[0] / "model0")
    alone = jb.fit(scaled, train, jb.Config(**CONFIG), valid=dataset(VALID, like=train))
    assert model.columns == alone.columns
    np.testing.assert_allclose(model.predict(VALID), alone.predict(VALID), atol=1e-5)
    np.testing.assert_allclose(model.history["valid"], alone.history["valid"], rtol=1e-5)


def test_a_metric_and_an_automatic_fit_see_all_rows(found):
    train = dataset(TRAIN)
    valid = dataset(VALID, like=train)
    alone = jb.fit(scaled, train, jb.Config(**CONFIG), valid=valid, metrics="mae")
    np.testing.assert_allclose(found["metric"], alone.history["valid_mae"][-1], rtol=1e-5)
    assert found["automatic"] > 5


def test_edges_are_those_of_all_rows(ran, found):
    alone = jb.dataset(tall(), np.zeros(len(tall())))
    for rank in "01":
        np.testing.assert_array_equal(np.load(ran[0] / f"edges{rank}.npy"), alone.edges)
    assert found["fits_float32"] == [True, True, True, True, False]


def test_decisions_are_shared(found):
    assert 5 < found["stopped early"] < 100
    assert 1 <= found["stopped by one"] <= 10
    assert found["float64"]
    assert found["nulls"] == ["x"]
    assert found["learned"] == ["m", "a", "b"]
    assert found["buckets"] == [[8, 16]]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("bad X", "ValueError: Process 0: X must be a 2D table"),
        ("other kinds", "ValueError: Column 'x0' is a category in one process and a number in another"),
        ("other columns", "ValueError: All processes must have the same columns"),
        ("bad y", "ValueError: Process 1: y must be finite"),
        ("bad loss", "ValueError: Process 1: Row 600 of the training data"),
        ("other config", "ValueError: All processes must have the same Config"),
        ("bad callback", "RuntimeError: Process 0: division by zero"),
        ("traced", "TypeError: .*cannot be traced"),
    ],
)
def test_an_error_in_one_is_raised_in_both(found, case, message):
    assert re.match(message, found[case])


def test_when_one_dies_the_other_fails(ran):
    assert ran[1][0] != 0
