"""The `cuda` backend as far as a CPU can test it. `test_gpu.py` has the rest."""

import re
from fractions import Fraction
from importlib import resources

import jax
import jax.numpy as jnp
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
    ("rows", "features", "pairs", "outputs", "dtype"),
    [(2**30, 28, 2**19, 2, np.uint8), (256, 2**20, 1, 70_000, np.uint16)],
)
def test_the_largest_shapes_can_be_launched(launches, rows, features, pairs, outputs, dtype):
    def ints(*shape, dtype=np.int32):
        return jax.ShapeDtypeStruct(shape, dtype)

    def level(binned, stats, sums, siblings, gain, values):
        backend = growth.Cuda()
        state, _ = backend.start(binned, GradientPairs(stats, stats, stats[:2, :8], np.int32(0)), 2 * pairs)
        backend.build_histograms(binned, state, sums, siblings)
        backend.best_cells(gain, binned.layout.start, binned.layout.cells)
        backend.leaf_sums([values], state.leaf, 2 * pairs)

    (groups, width), layout = row_shape(features), Layout(*[ints(features)] * 3, (False,) * features, features, 0, 0)
    binned = Binned(ints(groups, rows, width, dtype=dtype), ints(features, rows, dtype=dtype), layout)
    inputs = (
        binned,
        ints(8, rows, dtype=np.float32),
        ints(4 * pairs, 8, 2, features),
        Siblings(ints(), ints(pairs, 2), ints(pairs), ints(), None),
    )
    with jax.enable_x64(True):
        jax.eval_shape(level, *inputs, ints(2 * pairs, features, dtype=np.float32), ints(outputs, rows, dtype=float))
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
    monkeypatch.setattr(growth, "HELD", 1)
    monkeypatch.setattr(growth, "MAX_GRID", 1)
    test_growth.test_splits_and_sums_match_numpy(growth.Cuda(), 500, 3, 5, 1, filled=1)
    test_growth.test_best_splits_match_numpy(growth.Cuda(), 6, 1)


def test_only_codes_above_255_are_added_in_global_memory(monkeypatch, simulated):
    rng, rows = np.random.default_rng(0), 1024
    size = np.array([300] + [2] * 31)
    codes = rng.integers(1, size[:, None] + 1, (len(size), rows)).astype(np.uint16)
    binned = Binned(codes.T[None], codes, Layout.of(size, size < 0, (False,) * len(size), 300))
    adds = []
    names = simulator.KERNELS["jaxboost_accumulate_wide"].__globals__
    monkeypatch.setitem(names, "atomic_add", lambda *args: adds.append(simulator.atomics.add(*args)))

    @jax.jit
    def root(binned, stats):
        state, _ = growth.Cuda().start(binned, stats, 2)
        sums = jnp.zeros((2, 1, 2, binned.layout.total_cells), np.int32)
        return growth.Cuda().build_histograms(binned, state, sums, Siblings(*map(jnp.int32, (1, [[0, 0]], [-1], 0, 0))))

    sums = np.asarray(root(binned, test_growth.whole_numbers(np.full((1, 2, rows), 256))))
    np.testing.assert_array_equal(sums[0, 0][:, binned.layout.start + size - 1], 256 * rows)
    shared_cells = sum(len(np.unique(column[column <= 255])) for column in codes)  # each is written out once
    assert len(adds) == 2 * (np.count_nonzero(codes > 255) + shared_cells)


def nearest(exact, dtype):
    """The float nearest to a fraction, with ties to even."""
    info = np.finfo(dtype)
    unit = Fraction(float(info.smallest_subnormal))
    unit *= 2 ** max(0, int(abs(exact) / unit).bit_length() - info.nmant - 1)
    return round(exact / unit) * unit


@pytest.mark.parametrize("backend", ["simulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_leaf_sums_are_exact_over_the_whole_range_of_floats(backend, dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    half, most = info.eps / 2, info.max
    ties = [[1, half], [1 + info.eps, half], [1, half, info.tiny], [-1, -half, info.tiny], [2 - info.eps, half]]
    extremes = [[most, most, -most], [most, info.tiny, -most], [info.smallest_subnormal] * 3, [0.1, -0.1], []]
    centers = rng.integers(info.minexp, info.maxexp - 40, 40)
    drawn = [np.ldexp(rng.uniform(-1, 1, 9), center + rng.integers(-30, 30, 9)) for center in centers]
    by_leaf = [np.array(values, dtype) for values in [*ties, *extremes, *drawn, [most, most], [np.inf, 1]]]
    leaf = np.repeat(np.arange(len(by_leaf), dtype=np.int32), list(map(len, by_leaf)))
    with jax.enable_x64(dtype == np.float64):
        sums = jax.jit(backend.leaf_sums, static_argnums=2)([np.concatenate(by_leaf)[None]], leaf, len(by_leaf))
    rounded, rest = np.asarray(sums)[:, 0].tolist()
    np.testing.assert_array_equal(rounded[-2:], [np.inf, np.nan])
    for number, values in enumerate(by_leaf[:-2]):
        exact = sum(map(Fraction, values.tolist()))
        assert rounded[number] == nearest(exact, dtype)
        assert rest[number] == nearest(exact - nearest(exact, dtype), dtype)
