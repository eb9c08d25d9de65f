"""A `Layout` as a kernel's buffers."""

from typing import NamedTuple

import numpy as np

from jaxboost.kernels.cpu.runtime.language import Array
from jaxboost.kernels.layout import Layout


class CellRanges(NamedTuple):
    """The fields of `Layout` that have these names. A feature is numeric if it starts before `numeric_cells`."""

    start: Array
    size: Array
    cells: Array
    numeric_cells: np.int32


def cell_ranges(layout: Layout) -> CellRanges:
    return CellRanges(layout.start, layout.size, layout.cells, np.int32(layout.numeric_cells))
