"""Every backend against NumPy, on the same inputs."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxboost.kernels.cpu.binning import DenseCodes, code_rows
from jaxboost.kernels.cpu.histogram import sparse
from jaxboost.kernels.dispatch import load
from jaxboost.kernels.layout import GROUP, Binned, Layout, row_shape
from jaxboost.kernels.ops import GradientPairs, Scoring, Siblings, Splits
from jaxboost.trees import grow
from jaxboost.trees.gain import Node
from jaxboost.trees.penalties import Penalties


def random_table(rng, rows, features, most, filled=1):
    """All but a share `filled` of a feature's rows have the code of its first row."""
    size = rng.integers(1, most + 1, features)
    has_missing, categorical = rng.random((2, features)) < 0.4
    codes = rng.integers((~(has_missing | categorical))[:, None], size[:, None] + 1, (features, rows))
    if filled < 1:
        codes = np.where(rng.random(codes.shape) < filled, codes, codes[:, :1])
    codes = codes.astype(np.uint8 if most <= 255 else np.uint16)
    groups, width = row_shape(features)
    by_row = np.zeros((groups, rows, width), codes.dtype)
    for f in range(features):
        by_row[f // GROUP, :, f % GROUP] = codes[f]
    return Binned(by_row, codes, Layout.of(size, has_missing, tuple(categorical.tolist()), most))


def bundled(binned):
    """The same rows, as they are binned for the CPU."""
    layout, (_, rows) = binned.layout, binned.by_column.shape
    place = np.arange(layout.size.max())
    edges = np.where(place < layout.size[:, None] - 1, place + 1.0, np.inf)
    X = np.where(binned.by_column.T == 0, np.nan, binned.by_column.T)
    codes = DenseCodes.blank(rows, len(edges), binned.by_row.dtype, bundled=True, by_column=True)
    code_rows(lambda a, b: X[a:b], range(rows), edges, layout.size, codes)
    return Binned(codes.by_row[:, :rows], binned.by_column, layout, np.array([True]))


def whole_numbers(stats):
    """(channels, 2, rows) multiples of 256, which fixed point leaves as they are."""
    h, g = stats[:, 0].astype(np.float32), stats[:, 1].astype(np.float32)
    return GradientPairs(h, g, np.ones((2, len(h)), np.float32), np.int32(1))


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
SPARSE = (20_000, 60, 255, 1, 0.1), (5000, 400, 3, 6, 0.01), (3000, 31, 300, 1, 0.05), (900, 32, 200, 1, 0)
SHAPES = {
    "xla": [ONE, *LARGE[:2]],
    "cpu": [ONE, ONE_GROUP, NARROW, TWO_GROUPS, *LARGE, (600_000, 23, 255, 1), (9000, 333, 3, 1), *SPARSE],
    "tpu": [(16_385, 3, 255, 1), WIDE_CODES],
    "simulated": [ONE, TWO_GROUPS, NARROW, WIDE_CODES],
    "cuda": [ONE, ONE_GROUP, TWO_GROUPS, NARROW, WIDE_CODES, *LARGE, (300_001, 13, 255, 1)],
}


@pytest.mark.parametrize(
    ("backend", "rows", "features", "most", "channels", "filled"),
    [
        pytest.param(name, *(*shape, 1)[:5], marks=[pytest.mark.gpu] if name == "cuda" else [])
        for name, shapes in SHAPES.items()
        for shape in shapes
    ],
    indirect=["backend"],
)
def test_splits_and_sums_match_numpy(backend, rows, features, most, channels, filled):
    rng = np.random.default_rng(rows)
    binned = random_table(rng, rows, features, most, filled)
    if type(backend).__name__ == "Cpu" or rows == NARROW[0]:
        binned = bundled(binned)
    layout, top = binned.layout, min(2**30 // rows // 256, 2**16)
    stats = np.stack([rng.integers(0, top, (channels, rows)), rng.integers(-top, top, (channels, rows))], 1)
    stats = (256 * stats * (rng.random(rows) < 0.8)).astype(np.int32)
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
        state, _ = backend.start(binned, whole_numbers(stats), 4)
        sums = backend.empty(jax.ShapeDtypeStruct((8, channels, 2, layout.total_cells), np.int32), stats)
        sums = backend.build_histograms(binned, state, sums, Siblings(*map(jnp.int32, (1, [[0, 0]], [-1], 0)), wanted))
        for splits, parents, first in zip(levels, ([0, 0], [5, 4]), (4, 0), strict=True):
            state = backend.split(binned, state, splits)
            sums = backend.build_histograms(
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


@pytest.mark.parametrize("filled", [0, 0.1, 0.6, 1])
def test_only_mostly_empty_columns_skip_their_common_code(filled):
    codes = random_table(np.random.default_rng(0), 4096, GROUP, 255, filled).by_row[0]
    common = np.zeros(GROUP, np.uint8)
    assert sparse.find_common(codes, GROUP, common, np.empty(GROUP, np.int8)) == (filled < 0.5)
    if filled < 0.5:
        np.testing.assert_array_equal(common, codes[0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fixed_point_rounds_large_values_to_the_nearest_and_small_ones_without_bias(backend, dtype):
    rng, rows = np.random.default_rng(0), 9000
    h = np.stack([np.full(rows, 0.05), rng.uniform(100, 200, rows)]).astype(dtype)
    g = np.stack([rng.normal(size=rows), np.full(rows, -0.01)]).astype(dtype)
    stats = GradientPairs(h, g, np.array([[4, 8], [64, 0.5]], dtype), np.int32(2**31 - 99))
    with jax.enable_x64(dtype == np.float64):
        found, plain = (jax.jit(lambda s, b=b: b.start(None, s, 2)[1])(stats) for b in (backend, load("xla", "cpu")))
    np.testing.assert_array_equal(found, plain)
    assert found[1, 0] == np.round(8 * h[1]).sum(dtype=float)
    np.testing.assert_allclose([found[0, 0], found[1, 1]], [0.2 * rows, -0.005 * rows], atol=5)


def closeness(shared, own, sign, left):
    """A gain with many ties, in whole numbers that every backend computes exactly."""
    gain = shared[0] + sign - abs((left[0, 1] - own[0]).astype(np.float32))
    return gain.__array_namespace__().where(gain > 0, gain, 0)


def by_gradient(shared, own, sums):
    return [(abs(g.astype(np.float32)), g.astype(np.float32)) for _, g in sums]


def naive_choice(layout, sums, scoring, node):
    """The gain, feature, left sums and left codes of one node."""
    top, best = 0, None
    for f, size in enumerate(layout.size):
        own = sums[..., layout.start[f] :][..., : layout.cells[f]]
        cell, code, cost = np.arange(own.shape[-1])[:, None], np.arange(size + 1), 0
        left, codes = own, np.where(code == 0, cell >= size, code <= cell % size + 1)
        if layout.categorical[f]:
            key = own[abs(own[:, 1]).max(1).argmax(), 1]
            codes, cost = key[None] <= key[:, None], scoring.cardinality_penalty[np.count_nonzero(key)]
            left = own @ codes.T
        gain = closeness(scoring.shared, scoring.own[node], scoring.signs[f], left)
        first = last = gain.argmax()
        while last + 1 < len(gain) and gain[last + 1] == gain[first]:
            last += 1
        if (merit := scoring.weights[node, f] * (gain[first] - cost)) > top:
            top, best = merit, (gain[first], f, left[..., (first + last) // 2], codes[(first + last) // 2])
    return best


@pytest.mark.parametrize(("most", "channels"), [(6, 1), (150, 3)])
def test_best_splits_match_numpy(backend, most, channels):
    rng, nodes = np.random.default_rng(most), 12
    layout = random_table(rng, 1, 7, most).layout
    sums = rng.integers(-40, 40, (nodes + 2, channels, 2, layout.total_cells), np.int32)
    sums = (sums * (rng.random((nodes + 2, 1, 1, layout.total_cells)) < 0.6)).astype(np.int32)
    signs = np.float32(rng.integers(-1, 2, 7) * ~np.array(layout.categorical))
    weights, cardinality_penalty = (
        rng.choice(np.float32([0, 0.5, 1]), (nodes, 7)),
        np.arange(most + 2, dtype=np.float32) // 40,
    )
    weights[3], weights[4], weights[5] = 0, layout.categorical, ~np.array(layout.categorical)
    numbers = np.float32([30]), rng.integers(-30, 10, (nodes, 1), np.int32), signs, weights, cardinality_penalty
    scoring = Scoring(closeness, by_gradient, *numbers)
    on_device = scoring._replace(cardinality_penalty=jnp.asarray(cardinality_penalty))
    choice = jax.jit(lambda layout, sums: backend.best_splits(layout, sums, np.int32(2), np.int32(11), on_device))
    choice, kinds = jax.device_get(choice(layout, sums)), set()
    for node in range(11):
        if (best := naive_choice(layout, sums[2 + node], scoring, node)) is None:
            assert choice.gain[node] == 0
            continue
        gain, feature, left, codes = best
        assert (choice.gain[node], choice.feature[node], choice.missing_left[node]) == (gain, feature, codes[0])
        np.testing.assert_array_equal(choice.left[node], left)
        found = np.arange(1, len(codes)) <= choice.last_left[node]
        if layout.categorical[feature]:
            found = np.unpackbits(choice.categories[node].view(np.uint8), bitorder="little")[: len(found)]
        np.testing.assert_array_equal(found, codes[1:])
        kinds.add(layout.categorical[feature])
    assert kinds == {False, True}


@pytest.mark.parametrize(("channels", "bounded"), [(1, False), (3, True)])
def test_the_cpu_kernel_scores_bit_for_bit_as_jax_does(channels, bounded):
    rng, nodes = np.random.default_rng(channels), 300
    layout = Layout.of(np.array([30, 30]), np.zeros(2, bool), (False, True), 30)
    sums = rng.integers([[0], [-(10**6)]], 10**6, (nodes, channels, 2, layout.total_cells), np.int32)
    sums[..., :30] = sums[..., layout.start[1] :][..., :30].cumsum(-1)
    totals = sums[..., layout.start[1] :][..., :31].sum(-1, np.int32)
    penalties = Penalties(*(rng.uniform(0, top, channels).astype("f4") for top in (1e5, 1e4, 3e5, 99, 99, 1, 3e5)))
    bounds = np.sort(rng.normal(0, 0.5, (nodes, channels, 2)).astype("f4")) if bounded else None

    def choose(name, layout, sums, penalties, totals, bounds):
        signs = jnp.float32([1, 0]) if bounded else None
        scoring = grow.scoring(layout, penalties, Node(totals, bounds), signs, jnp.float32([[4, 1]]))
        return load(name, "cpu").best_splits(layout, sums, np.int32(0), np.int32(nodes), scoring)

    cpu, xla = (jax.jit(choose, static_argnums=0)(n, layout, sums, penalties, totals, bounds) for n in ("cpu", "xla"))
    assert set(np.asarray(cpu.feature)[cpu.gain > 0]) == {0, 1}
    for found, wanted in zip(cpu, xla, strict=True):
        np.testing.assert_array_equal(found[xla.gain > 0], wanted[xla.gain > 0])


def test_leaf_sums_are_rounded_once_and_keep_a_nan_in_its_leaf(backend):
    rows = 16_385
    rng = np.random.default_rng(rows)
    leaf = rng.integers(0, 7, rows, np.int32)
    values = (rng.normal(size=(5, rows)) * 10.0 ** (3 * leaf - 9)).astype(np.float32)
    values[1, 0] = np.nan
    found = jax.jit(backend.leaf_sums, static_argnums=2)([values[:2], values[2:]], leaf, 8)
    np.testing.assert_array_equal(found[0], np.float32([np.bincount(leaf, column, 8) for column in values]))


@pytest.mark.parametrize(("dtype", "leaves"), [(np.float32, 1), (np.float64, 5000)])
def test_leaf_sums_keep_what_rounding_leaves_out(backend, dtype, leaves):
    rng = np.random.default_rng(leaves)
    leaf = rng.choice([0, leaves // 3, leaves - 1], 5000).astype(np.int32)
    values = (rng.normal(size=(1, 5000)) * 10 ** rng.uniform(-3, 3, 5000)).astype(dtype)
    with jax.enable_x64(dtype == np.float64):
        found = np.asarray(jax.jit(backend.leaf_sums, static_argnums=2)([values], leaf, leaves))[:, 0]
    assert np.count_nonzero(found[0]) == len(np.unique(leaf))
    for number in np.unique(leaf):
        error = math.fsum([*values[0, leaf == number], *-found[:, number]])
        assert abs(error) <= 1e-14 * abs(values).sum()
