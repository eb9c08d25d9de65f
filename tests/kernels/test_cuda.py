"""The `cuda` backend as far as a CPU can test it. `test_gpu.py` has the rest."""

import re
from importlib import resources

import jax
import numpy as np
import pytest

from jaxboost.kernels import dispatch
from jaxboost.kernels.cuda import check, growth
from jaxboost.kernels.cuda.launch import MAX_GRID, TARGET
from jaxboost.kernels.dispatch import Kernels
from jaxboost.kernels.layout import Binned, Layout, row_shape
from jaxboost.kernels.ops import GradientPairs, Siblings
from tests.kernels import simulator, test_growth
from tests.kernels.lowering import custom_calls, lower_fit


@pytest.fixture
def launches(monkeypatch):
    """The calls that are traced, each checked against the shipped PTX and against what a Turing GPU allows."""
    calls, ffi_call = [], jax.ffi.ffi_call

    def record(target, results, **options):
        if target == TARGET:
            call = simulator.parse(options["legacy_backend_config"])
            file = call["name"].removeprefix("jaxboost_") + ".ptx"
            ptx = resources.files("jaxboost.kernels.cuda").joinpath("ptx", file).read_text()
            assert (call["kernel_type"], call["kernel_data"]) == ("ptx", ptx)
            assert f".entry {call['name']}(" in ptx
            assert len(re.findall(r"^\.param ", ptx, re.MULTILINE)) == call["output_indices"][-1] + 1
            assert 0 < call["grid_x"] < 2**31 and 0 < call["grid_y"] <= MAX_GRID and 0 < call["grid_z"] <= MAX_GRID
            assert call["block_x"] <= 1024 and call["shared_mem_bytes"] <= 2**16
            calls.append(call["name"])
        return ffi_call(target, results, **options)

    monkeypatch.setattr(jax.ffi, "ffi_call", record)
    return calls


def test_a_fit_lowers_to_the_kernels(monkeypatch, launches):
    choose = Kernels.choose
    monkeypatch.setattr(dispatch, "_works", lambda platform: True)
    monkeypatch.setattr(Kernels, "choose", lambda name, _, *args, **more: choose(name, "cuda", *args, **more))
    assert custom_calls(lower_fit("cuda")) == {TARGET}
    assert set(launches) == set(simulator.KERNELS) - {"jaxboost_accumulate_wide"}


@pytest.mark.parametrize(
    ("rows", "features", "pairs", "dtype"), [(2**30, 28, 2**19, np.uint8), (256, 2**20, 1, np.uint16)]
)
def test_the_largest_shapes_can_be_launched(launches, rows, features, pairs, dtype):
    def ints(*shape, dtype=np.int32):
        return jax.ShapeDtypeStruct(shape, dtype)

    def level(binned, stats, sums, siblings, gain, values):
        backend = growth.Cuda()
        state, _ = backend.start(binned, GradientPairs(stats, stats, stats[:2, :8], np.int32(0)), 2 * pairs)
        backend.build_histograms(binned, state, sums, siblings)
        backend.best_cells(gain, binned.layout.start, binned.layout.cells)
        backend.leaf_sums([values], state.leaf, 2 * pairs)

    (groups, width), layout = row_shape(features), Layout(*[ints(features)] * 3, (), features, 0, 0)
    binned = Binned(ints(groups, rows, width, dtype=dtype), ints(features, rows, dtype=dtype), layout)
    inputs = (
        binned,
        ints(8, rows, dtype=np.float32),
        ints(4 * pairs, 8, 2, features),
        Siblings(ints(), ints(pairs, 2), ints(pairs), ints(), None),
    )
    with jax.enable_x64(True):
        jax.eval_shape(level, *inputs, ints(2 * pairs, features, dtype=np.float32), ints(70_000, rows, dtype=float))
    assert {"jaxboost_cumulate", "jaxboost_best_cells", "jaxboost_leaf_digits"} <= set(launches)


def test_the_check_launches_every_kernel_and_passes(simulated, launches):
    check.check()
    assert set(launches) == set(simulator.KERNELS)


def test_the_check_names_what_differs(monkeypatch):
    monkeypatch.setattr(check, "_results", lambda backend, *_: {"best cells": isinstance(backend, growth.Cuda)})
    with pytest.raises(RuntimeError, match="their best cells differ"):
        check.check()


def test_leaf_sums_and_moments_can_be_batched_and_differentiated(simulated):
    kernels, rng = Kernels(growth.Cuda(), "cpu"), np.random.default_rng(0)
    values, leaf = rng.integers(-9, 9, (3, 1, 256)).astype(np.float32), rng.integers(0, 2, 256, np.int32)

    def total(values):
        return kernels.leaf_sums([values], leaf, 2)[0][0, 1] + kernels.gradient_sums(values**2, values).h[0]

    found, slopes = jax.jit(jax.vmap(jax.value_and_grad(total)))(values)
    np.testing.assert_array_equal(found, (values * leaf + values**2).sum((1, 2)))
    np.testing.assert_array_equal(slopes, leaf + 2 * values)


def test_more_slots_than_shared_memory_or_a_grid_holds(monkeypatch, simulated):
    monkeypatch.setattr(growth, "_HELD", 1)
    monkeypatch.setattr(growth, "MAX_GRID", 1)
    test_growth.test_splits_and_sums_match_numpy(growth.Cuda(), 500, 3, 5, 1, filled=1)
    test_growth.test_best_splits_match_numpy(growth.Cuda(), 6, 1)
