"""How binned rows and their histograms lie in memory.

A *code* is a row's bin in one feature. Code 0 is a missing value; a feature with `size` bins (or categories) uses
codes 1 to `size`. A *cell* is one entry of a node's histogram. Features take as many cells as they need:

- A numeric feature has `size` cells, and cell t sums the rows with codes 1 to t + 1: the left side of a split that
  sends missing values right. If it has missing values, `size` more cells follow, which add code 0 to the same sums.
- A categorical feature has `size + 1` cells, and cell t sums the rows with code t alone.

All numeric cells come before all categorical ones.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

GROUP = 32  # features whose codes are adjacent in `Binned.by_row`
BLOCK = 256  # rows are padded to a multiple of this


def padded(size: int, smallest: int = BLOCK, steps: int = 8) -> int:
    """The next of a few sizes, `steps` to a doubling, so that similar inputs share one compiled program."""
    step = max(smallest, (1 << max(size - 1, 1).bit_length()) // (2 * steps))
    return max(1, -(-size // step)) * step


def row_shape(features: int) -> tuple[int, int]:
    """The groups and the width of `Binned.by_row`. The width is a power of two, so no row straddles cache lines."""
    return -(-features // GROUP), min(GROUP, max(4, 1 << (features - 1).bit_length()))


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
    def of(cls, size: Any, has_missing: Any, categorical: tuple[bool, ...], max_size: int) -> "Layout":
        """Lay out features of the given sizes. Traced sizes get room for `max_size` bins and missing values each."""
        xp = size.__array_namespace__()
        is_category = np.array(categorical)

        def cells_of(size: Any, has_missing: Any) -> tuple[Any, Any]:
            return size * (1 + has_missing) * ~is_category, (size + 1) * is_category

        known: tuple = (np.full(len(categorical), max_size), True)
        if not isinstance(size, jax.core.Tracer):
            known = (np.asarray(size), np.asarray(has_missing))
        numeric_room, category_room = (int(cells.sum()) for cells in cells_of(*known))
        numeric_room = numeric_room and padded(numeric_room, 1024, 4)
        category_room = category_room and padded(category_room, 128, 4)
        most_categories = int((known[0] * is_category).max())
        words = most_categories and padded(-(-most_categories // 32), 1, 2)
        numeric, category = cells_of(size, has_missing)
        end = xp.where(is_category, numeric_room + xp.cumsum(category), xp.cumsum(numeric))
        start, size, cells = (a.astype(np.int32) for a in (end - numeric - category, size, numeric + category))
        return cls(start, size, cells, categorical, numeric_room, category_room, words)

    @property
    def total_cells(self) -> int:
        return self.numeric_cells + self.category_cells


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Binned:
    """The codes of all rows, twice: sums read whole rows, and splits read single columns.

    Codes are uint8, or uint16 if any feature has more than 255 bins. Rows are padded to `padded(rows)`.
    Padding, of rows and of features, is code 0.

    Attributes:
        by_row: (groups, rows, width), as `row_shape` gives them. Feature f is at `[f // GROUP, :, f % GROUP]`.
        by_column: (features, rows).
        layout: The cells of a histogram of these rows.
        bundled: (1,) whether few-valued features share columns of `by_row` instead, as `bundles.py` arranges them.
            None for rows that are meant for an accelerator, whose program must know without looking.
    """

    by_row: Any
    by_column: Any
    layout: Layout
    bundled: Any = None
