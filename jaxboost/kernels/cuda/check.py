"""Every kernel against plain JAX, on small tables."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.kernels.cuda.geometry import TILE
from jaxboost.kernels.cuda.growth import Cuda
from jaxboost.kernels.layout import BLOCK, Binned, Layout
from jaxboost.kernels.ops import Siblings
from jaxboost.kernels.xla.growth import Rows, Xla

_ROWS = TILE + BLOCK  # a whole tile and part of another
_LEAVES = np.array([0, 1, 2, 2100], np.int32)  # the last is beyond shared memory


def _table(rng: np.random.Generator, sizes: list[int], dtype: type) -> Binned:
    """Four features: one with missing values, two without, and a categorical one."""
    size = np.array(sizes)
    has_missing = np.array([True, False, False, True])
    lowest_code = np.where(has_missing, 0, 1)
    codes: np.ndarray = rng.integers(lowest_code[:, None], size[:, None] + 1, (len(size), _ROWS)).astype(dtype)
    layout = Layout.of(size, has_missing, categorical=(False, False, False, True), max_size=max(sizes))
    return Binned(codes.T[None], codes, layout)


def _build_histograms(backend: Xla, binned: Binned, rows: Rows) -> jax.Array:
    """Two parents, each summed as a root is, and then their children: the left is the smaller, and then the right."""
    layout = binned.layout
    pairs = _LEAVES.reshape(2, 2)

    def siblings(parent_slots: list[int], first_slot: int) -> Siblings:
        return Siblings(jnp.int32(2), jnp.int32(pairs), jnp.int32(parent_slots), jnp.int32(first_slot), layout.size > 0)

    in_parents = rows._replace(leaf=jnp.where(rows.leaf < 2, pairs[0, 0], pairs[1, 0]))
    sums = jnp.zeros((8, 1, 2, layout.total_cells), np.int32)
    sums = backend.build_histograms(binned, in_parents, sums, siblings(parent_slots=[-1, -1], first_slot=4))
    sums = backend.build_histograms(binned, rows, sums, siblings(parent_slots=[4, 6], first_slot=0))
    cell = jnp.arange(layout.total_cells)[:, None]
    is_used = ((cell >= layout.start[None]) & (cell < (layout.start + layout.cells)[None])).any(1)
    return jnp.where(is_used[None, None, None], sums[:4], 0)


def _results(backend: Xla, tables: list[Binned], rows: Rows, gain: jax.Array) -> dict[str, jax.Array]:
    results = {f"sums of {binned.by_row.dtype} codes": _build_histograms(backend, binned, rows) for binned in tables}
    results["best gains"], results["best cells"] = backend.best_cells(gain, jnp.array([0, 9]), jnp.array([9, 247]))
    for dtype in "float32", "float64":
        values = rows.stats[:, 0].T.astype(dtype) / 8
        results[f"{dtype} sums by leaf"] = backend.sum_by_leaf(values, rows.leaf, len(rows.unused))[0]
    return results


def check() -> None:
    """Raise unless the kernels and plain JAX agree on the default device."""
    rng = np.random.default_rng(0)
    tables = [_table(rng, [255, 1, 40, 6], np.uint8), _table(rng, [300, 2, 17, 6], np.uint16)]
    stats = rng.integers([0, -(2**17)], 2**17, (_ROWS, 1, 2), np.int32)
    leaf = rng.choice(_LEAVES, _ROWS, p=[0.1, 0.2, 0.4, 0.3])
    rows = Rows(*jax.device_put((leaf, stats, np.full(_LEAVES[-1] + 1, -1, np.int32))))
    gain = np.repeat(rng.integers(0, 30, (2, 64)), 4, 1).astype(np.float32)  # with runs of equal gains
    with jax.enable_x64(True):
        actual = jax.jit(functools.partial(_results, Cuda()))(tables, rows, gain)
        expected = jax.jit(functools.partial(_results, Xla()))(tables, rows, gain)
    for name in expected:
        if not np.array_equal(actual[name], expected[name]):
            raise RuntimeError(f"their {name} differ from those of plain JAX.")
