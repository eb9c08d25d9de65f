"""Every kernel against plain JAX, on small tables."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.kernels.cuda.geometry import TILE
from jaxboost.kernels.cuda.growth import Cuda
from jaxboost.kernels.cuda.launch import HELD
from jaxboost.kernels.layout import BLOCK, Binned, Layout
from jaxboost.kernels.ops import GradientPairs, Siblings, Splits
from jaxboost.kernels.xla.growth import Xla

_ROWS = TILE + BLOCK  # a whole tile and part of another


def _table(rng: np.random.Generator, sizes: list[int], dtype: type) -> Binned:
    """Four features: one with missing values, two without, and a categorical one."""
    size = np.array(sizes)
    has_missing = np.array([True, False, False, True])
    lowest_code = np.where(has_missing, 0, 1)
    codes: np.ndarray = rng.integers(lowest_code[:, None], size[:, None] + 1, (len(size), _ROWS)).astype(dtype)
    layout = Layout.of(size, has_missing, categorical=(False, False, False, True), max_size=max(sizes))
    return Binned(codes.T[None], codes, layout)


def _grow(backend: Xla, binned: Binned, stats: GradientPairs, last_leaf: int) -> tuple[jax.Array, jax.Array]:
    """The leaves and the histograms of a tree of two levels. Some left sides are the smaller, and some right ones."""
    layout = binned.layout
    categories = jnp.full((2, layout.category_words), 0b101, np.uint32)

    def splits(count: int, leaves: list[list[int]], feature: list[int], last_left: list[int]) -> Splits:
        fields = jnp.int32(count), jnp.int32(leaves), jnp.int32(feature), jnp.int32(last_left)
        return Splits(*fields, missing_left=jnp.array([True, False]), categories=categories)

    first = splits(1, [[0, last_leaf], [0, 0]], feature=[2, 0], last_left=[7, 0])
    second = splits(2, [[0, 1], [last_leaf, 2]], feature=[0, 3], last_left=[200, -1])
    root = Siblings(jnp.int32(1), jnp.int32([[0, 0]]), jnp.int32([-1]), jnp.int32(0), layout.size > 0)

    rows, _ = backend.start(binned, stats, last_leaf + 1)
    sums = backend.build_histograms(binned, rows, jnp.zeros((8, 1, 2, layout.total_cells), np.int32), root)
    for level, parent_slots, first_slot in (first, [0, 0], 4), (second, [4, 5], 0):
        rows = backend.split(binned, rows, level)
        siblings = Siblings(level.count, level.leaves, jnp.int32(parent_slots), jnp.int32(first_slot), root.features)
        sums = backend.build_histograms(binned, rows, sums, siblings)
    cell = jnp.arange(layout.total_cells)[:, None]
    is_used = ((cell >= layout.start[None]) & (cell < (layout.start + layout.cells)[None])).any(1)
    return backend.leaf_of_row(rows, jnp.int32(last_leaf + 1)), jnp.where(is_used[None, None, None], sums[:4], 0)


def _results(backend: Xla, tables: list[Binned], stats: GradientPairs, gain: jax.Array) -> dict[str, jax.Array]:
    results = {}
    # The second tree has a leaf beyond a byte and beyond shared memory.
    for binned, last_leaf, dtype in zip(tables, (3, HELD), ("float64", "float32"), strict=True):
        leaf, histograms = _grow(backend, binned, stats, last_leaf)
        results[f"leaves of {binned.by_row.dtype} codes"] = leaf
        results[f"sums of {binned.by_row.dtype} codes"] = histograms
        values = [stats.h.astype(dtype) / 4096, stats.g.astype(dtype)]
        results[f"{dtype} sums by leaf"] = backend.leaf_sums(values, leaf, last_leaf + 1)[0]
    results["best gains"], results["best cells"] = backend.best_cells(gain, jnp.array([0, 9]), jnp.array([9, 247]))
    return results


def check() -> None:
    """Raise unless the kernels and plain JAX agree on the default device."""
    rng = np.random.default_rng(0)
    tables = [_table(rng, [255, 1, 40, 6], np.uint8), _table(rng, [300, 2, 17, 6], np.uint16)]
    h = rng.integers(0, 2**17, (1, _ROWS)).astype(np.float32)
    g = rng.integers(-(2**17), 2**17, (1, _ROWS)).astype(np.float32)
    stats = GradientPairs(*jax.device_put((h, g, np.ones((2, 1), np.float32), np.int32(0))))
    gain = np.repeat(rng.integers(0, 30, (2, 64)), 4, 1).astype(np.float32)  # with runs of equal gains
    with jax.enable_x64(True):
        actual = jax.jit(functools.partial(_results, Cuda()))(tables, stats, gain)
        expected = jax.jit(functools.partial(_results, Xla()))(tables, stats, gain)
    for name in expected:
        if not np.array_equal(actual[name], expected[name]):
            raise RuntimeError(f"their {name} differ from those of plain JAX.")
