"""A model as the CPU predictor reads it. `model/pack.py` makes these tables.

A block of rows is first coded into *strips*: one byte for each row, such that every split is a comparison of a strip
with a constant. The strips lie one after another, and the tables give each by where it starts.

- A *list* is up to 255 sorted thresholds of one feature. List k fills strips 2k and 2k + 1 with the count of its
  thresholds below the value, less 128. A missing value is lowest in the first strip, and highest in the second.
- After those come *bit strips*, which each hold the outcomes of seven categorical splits.

A model with categorical splits also has *wide strips* of 16 bits: a copy of the lists' strips, and then each
categorical feature's codes.
"""

from typing import NamedTuple

import numpy as np

from jaxboost.kernels.cpu.edge_search import EdgeGrid
from jaxboost.kernels.cpu.runtime.language import CACHE_LINE

BLOCK = 512  # rows, whose strips stay in the first-level cache for a usual table
STRIDE = BLOCK + CACHE_LINE  # from strip to strip; a power of two would crowd them into a few cache sets
TOP_LEVELS = 6  # that are run as subtrees. The numbers of their nodes fit in a signed byte
BYTE_BIAS = 128  # vectors compare signed bytes

FIRST_NODE, FIRST_SUBTREE, DEPTH, FIRST_OUTPUT, TREE_FIELDS = range(5)  # the columns of `Forest.trees`
SOURCE_STRIP, FIRST_OUTCOME = range(2)  # of `Forest.bit_strips`
WIDE_STRIP, LEFT_CHILD, FIRST_SET_WORD = range(3)  # of `Forest.set_steps`


class Forest(NamedTuple):
    """Nodes are numbered within their tree, and a leaf is a node that leads to itself.

    Attributes:
        edges: float64, the lists one after another.
        list_starts: (lists + 1,) int64, where each starts in `edges`.
        thresholds: The tables for searching them.
        features: int64, the feature of each list, and then the categorical features.
        category_counts: (categorical features,) int64. The count is also the code of a missing value.
        bit_strips: (bit strips, 2) int64: the wide strip of its feature, and where it starts in `outcomes`.
        outcomes: int8, a bit strip's byte for each code.
        trees: (trees + 1, 4) int64.
        subtrees: (subtrees, 29) int32, as `top_levels.py` describes them.
        steps: (nodes,) int64: the strip, and in the high half a jump. The next node is `(jump + byte) >> 8`.
        set_steps: (nodes, 3) uint32, which serve instead if there are categorical splits. Otherwise empty.
        sets: uint32, the bits of the wide codes that go right.
        values: (outputs of a tree, nodes) float64.
        leaf: (nodes,) int32.
    """

    edges: np.ndarray
    list_starts: np.ndarray
    thresholds: EdgeGrid
    features: np.ndarray
    category_counts: np.ndarray
    bit_strips: np.ndarray
    outcomes: np.ndarray
    trees: np.ndarray
    subtrees: np.ndarray
    steps: np.ndarray
    set_steps: np.ndarray
    sets: np.ndarray
    values: np.ndarray
    leaf: np.ndarray
