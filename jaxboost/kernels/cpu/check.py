"""Every kernel of a fit against NumPy, on a small table. Plain JAX would take longer to compile.

The buffers have the types that a usual fit gives them, so the check compiles nothing that such a fit would not.
"""

import functools

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np

from jaxboost.kernels.cpu.runtime import machine_code
from jaxboost.kernels.layout import BLOCK, Binned, Layout
from jaxboost.kernels.ops import COARSE, Backend, GradientPairs, Scoring, Siblings, Splits

_ROWS = 2 * BLOCK
_FEATURES = 4
_BINS = 6
_CELLS = _FEATURES * _BINS
_SPLIT_FEATURE = 1
_LAST_LEFT = 2


def check(backend: Backend) -> None:
    """Raise unless all kernels are right. A pass is kept on disk beside the machine code; a failure never is."""

    def verdict() -> bytes:
        compare(backend)
        return b"passed"

    machine_code.from_cache(f"check under JAX {jax.__version__}, jaxlib {jaxlib.__version__}", verdict)


def compare(backend: Backend) -> None:
    """Raise an error that names the first kernel whose results differ from NumPy's."""
    rng = np.random.default_rng(0)
    codes = rng.integers(1, _BINS + 1, (_FEATURES, _ROWS), np.uint8)
    # Fixed point leaves multiples of `COARSE` as they are, and float32 adds these exactly in any order.
    h = COARSE * rng.integers(0, 4, (1, _ROWS)).astype(np.float32)
    g = COARSE * rng.integers(-8, 9, (1, _ROWS)).astype(np.float32)
    with jax.enable_x64(False):
        found = jax.jit(functools.partial(_run_kernels, backend))(codes, h, g)
    for kernel, wanted in _run_numpy(codes, h, g).items():
        if not np.array_equal(found[kernel], wanted):
            raise RuntimeError(f"the results of {kernel} differ from NumPy's.")


def _gain(shared: jax.Array, own: jax.Array, sign: jax.Array, left: jax.Array) -> jax.Array:
    return abs(left[0, 1].astype(np.float32)) * shared[0] + own[0]


def _no_order(*_: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
    return []


def _run_kernels(backend: Backend, codes: jax.Array, h: jax.Array, g: jax.Array) -> dict[str, jax.Array]:
    """Sum the root, split it, and sum and search its children."""
    layout = Layout.of(np.full(_FEATURES, _BINS), np.zeros(_FEATURES, bool), (False,) * _FEATURES, _BINS)
    binned = Binned(codes.T[None], codes, layout)
    zero, one, two = map(jnp.int32, range(3))
    leaves = jnp.array([[0, 1]])
    features = jnp.ones(_FEATURES, bool)
    splits = Splits(
        count=one,
        leaves=leaves,
        feature=jnp.array([_SPLIT_FEATURE]),
        last_left=jnp.array([_LAST_LEFT]),
        missing_left=jnp.array([False]),
        categories=jnp.zeros((1, 0), np.uint32),
    )
    scoring = Scoring(
        _gain,
        _no_order,
        shared=jnp.array([2.0]),
        own=jnp.array([[1.0], [3.0]]),
        signs=None,
        weights=jnp.ones((1, _FEATURES)),
        cardinality_penalty=jnp.zeros(2),
    )

    rows, totals = backend.start(binned, GradientPairs(h, g, jnp.ones((2, 1)), seed=one), 2)
    root_leaf = backend.leaf_of_row(rows, one)
    histograms = backend.empty(jax.ShapeDtypeStruct((4, 1, 2, layout.total_cells), np.int32), totals)
    histograms = backend.build_histograms(binned, rows, histograms, Siblings(one, leaves, -one[None], zero, features))
    rows = backend.split(binned, rows, splits)
    leaf = backend.leaf_of_row(rows, two)
    histograms = backend.build_histograms(binned, rows, histograms, Siblings(one, leaves, zero[None], two, features))
    best = backend.best_splits(layout, histograms, two, two, scoring)
    return {
        "start": totals,
        "leaf_of_row": root_leaf,
        "split": leaf,
        "build_histograms": histograms[2:, 0, :, :_CELLS],
        "best_splits": jnp.stack([best.gain, best.feature, best.last_left, *best.left[:, 0].T], dtype=np.float32),
        "leaf_sums": backend.leaf_sums([h, g], leaf, 2)[0],
        "gradient_sums": backend.gradient_sums(h, g),
    }


def _run_numpy(codes: np.ndarray, h: np.ndarray, g: np.ndarray) -> dict[str, np.ndarray]:
    """The same results, in an order in which each depends only on kernels that come before it."""
    pairs = np.concatenate([h, g])
    leaf = codes[_SPLIT_FEATURE] > _LAST_LEFT
    in_leaf = np.stack([~leaf, leaf])
    goes_left = (codes[:, None] <= np.arange(1, _BINS + 1)[:, None]).reshape(_CELLS, _ROWS)
    histograms = (in_leaf[:, None] * pairs) @ goes_left.T
    gains = abs(histograms[:, 1]) * 2 + [[1], [3]]
    cell = gains.argmax(1)
    terms = np.stack([h, abs(g), g * g, abs(g) * (h == 0), h > 0])
    return {
        "start": pairs.sum(1)[None],
        "leaf_of_row": np.zeros(_ROWS),
        "split": leaf,
        "build_histograms": histograms,
        "best_splits": np.stack([gains.max(1), cell // _BINS, cell % _BINS + 1, *histograms[[0, 1], :, cell].T]),
        "leaf_sums": pairs @ in_leaf.T,
        "gradient_sums": terms.reshape(len(terms), 1, -1, BLOCK).sum(-1),
    }
