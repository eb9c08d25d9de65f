"""Every backend against NumPy, on the same inputs."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxboost.kernels.dispatch import load
from jaxboost.kernels.layout import GROUP, Binned, Layout, row_shape
from jaxboost.kernels.ops import Siblings, Splits


@pytest.fixture(params=["xla", "cpu", "tpu", "simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    """The TPU's formulation runs on the CPU, and so does the source of the CUDA kernels."""
    if request.param == "simulated":
        request.getfixturevalue("simulated")
    name, platform = {"tpu": ("xla", "tpu"), "simulated": ("cuda", "cuda")}.get(request.param, (request.param, "cpu"))
    with jax.default_device(jax.devices("cuda" if request.param == "cuda" else "cpu")[0]):
        yield load(name, platform)


def random_table(rng, rows, features, most):
    size = rng.integers(1, most + 1, features)
    has_missing, categorical = rng.random((2, features)) < 0.4
    codes = rng.integers((~(has_missing | categorical))[:, None], size[:, None] + 1, (features, rows))
    codes = codes.astype(np.uint8 if most <= 255 else np.uint16)
    groups, width = row_shape(features)
    by_row = np.zeros((groups, rows, width), codes.dtype)
    for f in range(features):
        by_row[f // GROUP, :, f % GROUP] = codes[f]
    return Binned(by_row, codes, Layout.of(size, has_missing, tuple(categorical.tolist()), most))


def naive_sums(binned, stats, chosen):
    """Each feature's (channels, 2, cells)."""
    layout = binned.layout
    for f, codes in enumerate(binned.by_column):
        by_code = np.zeros((layout.size[f] + 1, *stats.shape[:2]), np.int64)
        np.add.at(by_code, codes[chosen], np.moveaxis(stats[..., chosen], -1, 0))
        left = by_code[1:].cumsum(0)
        cells = by_code if layout.categorical[f] else np.concatenate([left, left + by_code[0]])[: layout.cells[f]]
        yield np.moveaxis(cells, 0, -1)


ONE, NARROW, WIDE_CODES = (1, 1, 3, 1), (4099, 7, 9, 1), (300, 13, 400, 2)
ONE_GROUP, TWO_GROUPS = (2081, 17, 255, 1), (600, 39, 12, 2)
LARGE = (8193, 37, 20, 3), (40_000, 5, 700, 1), (20_000, 30, 300, 6)
SHAPES = {
    "xla": [ONE, *LARGE[:2]],
    "cpu": [ONE, ONE_GROUP, *LARGE],
    "tpu": [(16_385, 3, 255, 1), WIDE_CODES],
    "simulated": [ONE, TWO_GROUPS, NARROW, WIDE_CODES],
    "cuda": [ONE, ONE_GROUP, TWO_GROUPS, NARROW, WIDE_CODES, *LARGE, (300_001, 13, 255, 1)],
}


@pytest.mark.parametrize(
    ("backend", "rows", "features", "most", "channels"),
    [
        pytest.param(name, *shape, marks=[pytest.mark.gpu] if name == "cuda" else [])
        for name, shapes in SHAPES.items()
        for shape in shapes
    ],
    indirect=["backend"],
)
def test_splits_and_sums_match_numpy(backend, rows, features, most, channels):
    rng = np.random.default_rng(rows)
    binned = random_table(rng, rows, features, most)
    layout, top = binned.layout, 2**30 // rows
    stats = np.stack([rng.integers(0, top, (channels, rows)), rng.integers(-top, top, (channels, rows))], 1)
    stats = (stats * (rng.random(rows) < 0.8)).astype(np.int32)
    leaf, levels = np.zeros(rows, int), []
    for pairs in [[0, 1]], [[1, 2], [0, 3]]:
        pairs, feature = np.array([*pairs, [0, 0]][:2], np.int32), rng.integers(0, features, 2, np.int32)
        last_left = np.where(np.array(layout.categorical)[feature], -1, layout.size[feature] // 2).astype(np.int32)
        sets = rng.integers(0, 2**32, (2, layout.category_words), np.uint32)
        levels.append(Splits(np.int32(len(levels) + 1), pairs, feature, last_left, rng.random(2) < 0.5, sets))
        for j in range(len(levels)):
            code = binned.by_column[feature[j]].astype(int)
            left = code <= last_left[j] if last_left[j] >= 0 else sets[j, (code - 1) // 32] >> (code - 1) % 32 & 1
            leaf[(leaf == pairs[j, 0]) & (np.where(code == 0, levels[-1].missing_left[j], left) == 0)] = pairs[j, 1]

    @jax.jit
    def run(binned, stats, levels, wanted):
        state = backend.start(binned, stats[:, 0], stats[:, 1], 4)
        sums = backend.empty_sums((8, channels, 2, layout.total_cells), stats)
        sums = backend.left_sums(binned, state, sums, Siblings(*map(jnp.int32, (1, [[0, 0]], [-1], 0)), wanted))
        for splits, parents, first in zip(levels, ([0, 0], [5, 4]), (4, 0), strict=True):
            state = backend.split(binned, state, splits)
            sums = backend.left_sums(
                binned, state, sums, Siblings(splits.count, splits.leaves, jnp.int32(parents), jnp.int32(first), wanted)
            )
        return sums, backend.leaf_of_row(state, jnp.int32(4))

    for share in 1, 0.5:
        wanted = rng.random(features) < share
        sums, found = map(np.asarray, run(binned, stats, levels, wanted))
        np.testing.assert_array_equal(found, leaf)
        for slot, number in enumerate([1, 2, 0, 3]):
            for f, cells in enumerate(naive_sums(binned, stats, leaf == number)):
                if wanted[f]:
                    np.testing.assert_array_equal(sums[slot, ..., layout.start[f] :][..., : cells.shape[-1]], cells)


START, CELLS = np.array([0, 1, 10, 200], np.int32), np.array([1, 9, 190, 40], np.int32)


def test_ordered_sums_match_numpy(backend):
    rng = np.random.default_rng(0)
    sums = rng.integers(-1000, 1000, (3, 2, 2, 256), np.int32)
    key = (rng.normal(size=(3, 256)).round(1) * (rng.random((3, 256)) < 0.7)).astype(np.float32)
    ordered, keys = jax.jit(backend.ordered_sums)(sums, key, START, CELLS)
    for f, cells in enumerate(map(slice, START, START + CELLS)):
        at_most = key[:, cells, None] <= key[:, None, cells]
        np.testing.assert_array_equal(ordered[..., cells], np.einsum("ncsi,nij->ncsj", sums[..., cells], at_most))
        np.testing.assert_array_equal(keys[:, f], np.count_nonzero(key[:, cells], 1))


def test_best_cells_take_the_middle_of_the_first_best_run(backend):
    gain = np.random.default_rng(0).random((2, 256), np.float32)
    gain[0, 20:25] = gain[0, 90] = gain[0, 238:250] = 2
    gain[0, 1:10] = 0
    best, cell = jax.jit(backend.best_cells)(gain, START, CELLS)
    np.testing.assert_array_equal(cell[0], [0, 1, 22, 238])
    np.testing.assert_array_equal(cell[1], [a + gain[1, a : a + n].argmax() for a, n in zip(START, CELLS, strict=True)])
    np.testing.assert_array_equal(best, np.take_along_axis(gain, np.asarray(cell), 1))


def test_leaf_sums_are_rounded_once_and_keep_a_nan_in_its_leaf(backend):
    rows = 16_385
    rng = np.random.default_rng(rows)
    leaf = rng.integers(0, 7, rows, np.int32)
    values = (rng.normal(size=(2, rows)) * 10.0 ** (3 * leaf - 9)).astype(np.float32)
    values[1, 0] = np.nan
    found = jax.jit(backend.leaf_sums, static_argnums=2)(values, leaf, 8)
    np.testing.assert_array_equal(found[0], np.float32([np.bincount(leaf, column, 8) for column in values]))


@pytest.mark.parametrize(("dtype", "leaves"), [(np.float32, 1), (np.float64, 5000)])
def test_leaf_sums_keep_what_rounding_leaves_out(backend, dtype, leaves):
    rng = np.random.default_rng(leaves)
    leaf = rng.choice([0, leaves // 3, leaves - 1], 5000).astype(np.int32)
    values = (rng.normal(size=(1, 5000)) * 10 ** rng.uniform(-3, 3, 5000)).astype(dtype)
    with jax.enable_x64(dtype == np.float64):
        found = np.asarray(jax.jit(backend.leaf_sums, static_argnums=2)(values, leaf, leaves))[:, 0]
    assert np.count_nonzero(found[0]) == len(np.unique(leaf))
    for number in np.unique(leaf):
        error = math.fsum([*values[0, leaf == number], *-found[:, number]])
        assert abs(error) <= 1e-14 * abs(values).sum()
