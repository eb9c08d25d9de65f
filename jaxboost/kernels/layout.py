"""How binned rows and their histograms lie in memory.

A *code* is a row's bin in one feature. Code 0 is a missing value; a feature with `size` bins (or categories) uses
codes 1 to `size`. A *cell* is one entry of a node's histogram. Features take as many cells as they need:

- A numeric feature has `size` cells, and cell t sums the rows with codes 1 to t + 1: the left side of a split that
  sends missing values right. If it has missing values, `size` more cells follow, which add code 0 to the same sums.
- A categorical feature has `size + 1` cells, and cell t sums the rows with code t alone.

All numeric cells come before all categorical ones.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import DTypeLike

Array = jax.Array | np.ndarray

WORD_BITS = 32  # a set of categories is a bit for each, in uint32 words
GROUP = 32  # features whose codes are adjacent in `Binned.by_row`
WIDEST_GROUP = 2 * GROUP
BLOCK = 256  # rows are padded to a multiple of this

PLACE_GROUP, PLACE_COLUMN, PLACE_UNIT = range(3)  # the columns of `Binned.places`

_ALIGNMENT = 64  # bytes, as XLA wants of its buffers on a CPU
_LEAST_WIDTH = 4  # of `Binned.by_row`: kernels read four codes as one word
# The parts of a histogram are padded to multiples of these, so that similar tables share one compiled program.
_NUMERIC_CELLS_STEP = 1024
_CATEGORY_CELLS_STEP = 128
_LONGEST_STEP = 2**17  # more padding would cost a large fit more time and memory than compiling does


def padded(size: int, smallest: int = BLOCK, steps: int = 8) -> int:
    """The next of a few sizes, `steps` to a doubling, so that similar inputs share one compiled program."""
    step = max(smallest, min(_LONGEST_STEP, _next_power_of_two(max(size, 2)) // (2 * steps)))
    return max(1, math.ceil(size / step)) * step


def _padded_unless_zero(size: int, smallest: int, steps: int) -> int:
    return padded(size, smallest, steps) if size else 0


def _next_power_of_two(size: int) -> int:
    """The least one that is at least `size`."""
    return 1 << (size - 1).bit_length()


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Zeros that `jax.device_put` adopts without a copy."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def row_shape(features: int, *, is_only_copy: bool = False) -> tuple[int, int]:
    """The groups and the width of `Binned.by_row`.

    The width is a power of two, so that no row straddles cache lines. Where memory counts for more, up to
    `WIDEST_GROUP` features make one group that is no wider than it must be.
    """
    if is_only_copy and features <= WIDEST_GROUP:
        return 1, math.ceil(features / _LEAST_WIDTH) * _LEAST_WIDTH
    groups = math.ceil(features / GROUP)
    width = min(GROUP, max(_LEAST_WIDTH, _next_power_of_two(features)))
    return groups, width


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each feature's cells are.

    Attributes:
        start: (features,) int32, the first cell.
        size: (features,) int32, the number of bins or categories, at least 1.
        cells: (features,) int32, the number of cells.
        categorical: Whether each feature is categorical.
        numeric_cells: The padded length of the numeric part of a histogram.
        category_cells: The padded length of the categorical part.
        category_words: The uint32 words in a set of categories; 0 without categorical features.
    """

    start: Any
    size: Any
    cells: Any
    categorical: tuple[bool, ...] = dataclasses.field(metadata={"static": True})
    numeric_cells: int = dataclasses.field(metadata={"static": True})
    category_cells: int = dataclasses.field(metadata={"static": True})
    category_words: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, size: Array, has_missing: Array, categorical: tuple[bool, ...], max_size: int) -> "Layout":
        """Lay out features of the given sizes. Traced sizes get room for `max_size` bins and missing values each."""
        xp = size.__array_namespace__()
        is_category = np.array(categorical)

        # The padded lengths are static, so they come from sizes that can be read.
        if isinstance(size, jax.core.Tracer):
            most_size = np.full(len(categorical), max_size)
            may_have_missing = np.ones(len(categorical), bool)
        else:
            most_size = np.asarray(size)
            may_have_missing = np.asarray(has_missing)
        most_cells = _cell_counts(most_size, may_have_missing, is_category)
        numeric_cells = _padded_unless_zero(int(most_cells[~is_category].sum()), _NUMERIC_CELLS_STEP, steps=4)
        category_cells = _padded_unless_zero(int(most_cells[is_category].sum()), _CATEGORY_CELLS_STEP, steps=4)
        most_categories = int(most_size[is_category].max(initial=0))
        category_words = _padded_unless_zero(math.ceil(most_categories / WORD_BITS), smallest=1, steps=2)

        cells = _cell_counts(size, has_missing, is_category)
        numeric_end = xp.cumsum(xp.where(is_category, 0, cells))
        category_end = numeric_cells + xp.cumsum(xp.where(is_category, cells, 0))
        start = xp.where(is_category, category_end, numeric_end) - cells
        return cls(
            start=start.astype(np.int32),
            size=size.astype(np.int32),
            cells=cells.astype(np.int32),
            categorical=categorical,
            numeric_cells=numeric_cells,
            category_cells=category_cells,
            category_words=category_words,
        )

    @property
    def total_cells(self) -> int:
        return self.numeric_cells + self.category_cells


def _cell_counts(size: Array, has_missing: Array, is_category: np.ndarray) -> Array:
    xp = size.__array_namespace__()
    numeric = xp.where(has_missing, 2 * size, size)
    return xp.where(is_category, size + 1, numeric)


class Entries(NamedTuple):
    """The codes of a table that is mostly zeros, as compressed sparse rows. All arrays are int32.

    An entry's *key* is its code plus its feature's `first_key`. On a mesh, each device has an equal stretch of the
    keys, from whose start its rows count.

    Attributes:
        row_ranges: (2, rows) where each row's keys start and stop. The rows follow each other without gaps.
        row_keys: (1, entries), ascending within a row, and padded after the last.
        first_key: (features,) the count of all earlier features' codes.
        absent_code: (features,) the code of a row that has no entry in the feature.
    """

    row_ranges: Any
    row_keys: Any
    first_key: Any
    absent_code: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Binned:
    """The codes of all rows, in one of three forms. `data/storage.py` chooses among them.

    - Usually they are held twice, since sums read whole rows and splits read single columns.
    - A large table in a CPU's memory has only `by_row`, and `places` to find a feature in it.
    - A large table that is mostly zeros has only `entries`.

    Dense codes are uint8, or uint16 if any feature has more than 255 bins. Rows are padded to `padded(rows)`.
    Padding, of rows and of features, is code 0, or has no entries.

    Attributes:
        by_row: (groups, rows, width), as `row_shape` gives them. Feature f is at `[f // GROUP, :, f % GROUP]`.
        by_column: (features, rows).
        layout: The cells of a histogram of these rows.
        bundled: (1,) whether few-valued features share columns of `by_row` instead, as `bundles.py` arranges them.
            None for rows that are meant for an accelerator, whose program must know without looking.
        places: (features, 3) int32 group, column and unit. A code is `by_row[group, :, column] // unit % (size + 1)`.
        entries: The sparse form.
    """

    by_row: Any
    by_column: Any
    layout: Layout
    bundled: Any = None
    places: Any = None
    entries: Entries | None = None

    @property
    def padded_rows(self) -> int:
        if self.entries is not None:
            return self.entries.row_ranges.shape[1]
        return (self.by_row if self.by_column is None else self.by_column).shape[1]

    @property
    def n_features(self) -> int:
        return len(self.layout.categorical)
