"""From nodes to the tables of the CPU predictor. `kernels/cpu/predict/tables.py` describes them and their terms."""

from typing import NamedTuple

import numpy as np

from jaxboost.kernels.cpu.edge_search import edge_grid
from jaxboost.kernels.cpu.predict import tables, top_levels
from jaxboost.kernels.cpu.predict.tables import BYTE_BIAS, STRIDE, TOP_LEVELS, Forest
from jaxboost.model.nodes import Nodes, unpack_sets

_LIST_LENGTH = 255  # the counts of thresholds below a value then fill a byte
_STRIP_BITS = 7  # categorical splits in a bit strip; the eighth bit is the sign
_BUCKETS_PER_THRESHOLD = 32  # thresholds crowd where splits gain most, and few should share a bucket
_MOST_TREE_NODES = 2**23  # a jump holds a node and a byte in 31 bits
# For each cut, the set of the counts above it. These sets come first, so that a walk treats all splits alike.
_ABOVE = np.packbits(np.arange(256)[None] > np.arange(256)[:, None], -1, "little").view("<u4")


class _Numbering(NamedTuple):
    """The nodes, tree after tree.

    Attributes:
        order: (nodes,) their indices in `Nodes`.
        first: (trees + 1,) where each tree starts in that order.
        local: (nodes,) each node's number within its tree.
        left: (nodes,) that of its left child, or a leaf's own.
    """

    order: np.ndarray
    first: np.ndarray
    local: np.ndarray
    left: np.ndarray


class _Lists(NamedTuple):
    """The lists of thresholds, with the feature of each; and each node's test of them.

    Attributes:
        edges, starts: `Forest.edges` and `Forest.list_starts`.
        strip: (nodes,) the strip that it reads.
        cut: (nodes,) the highest count that goes left. At a node that is no numeric split, all counts do.
    """

    edges: np.ndarray
    starts: np.ndarray
    features: np.ndarray
    strip: np.ndarray
    cut: np.ndarray


class _Sets(NamedTuple):
    """The categorical splits, and the distinct tests that they make.

    Attributes:
        nodes: (splits,) their indices in `Nodes`.
        test: (splits,) the test of each.
        features: Those that they use.
        counts: The categories of each of those.
        feature_index: (tests,) an index into the last two.
        right: (tests, words) the bits of the codes that go right. The code after the last category is a missing value.
    """

    nodes: np.ndarray
    test: np.ndarray
    features: np.ndarray
    counts: np.ndarray
    feature_index: np.ndarray
    right: np.ndarray


class _BitStrips(NamedTuple):
    """`Forest.bit_strips` and `Forest.outcomes`; the categorical nodes of the top levels, and the bit of each."""

    table: np.ndarray
    outcomes: np.ndarray
    nodes: np.ndarray
    bit: np.ndarray


def pack(nodes: Nodes) -> Forest:
    numbering = _number(nodes)
    lists = _list_thresholds(nodes)
    sets = _categorical_splits(nodes)
    list_strips = 2 * len(lists.features)
    most_strips = list_strips + len(sets.features) + len(sets.right) // _STRIP_BITS
    largest_index = max(most_strips * STRIDE, sets.right.size, len(nodes.tree))
    if numbering.local.max(initial=0) >= _MOST_TREE_NODES or largest_index > np.iinfo(np.int32).max:
        raise ValueError("The model is too large to predict with on the host. Pass X as a JAX array.")

    # A count above the cut carries into the node's number.
    jump = (numbering.left << 8) + BYTE_BIAS + (_LIST_LENGTH - lists.cut)
    steps = (jump << 32) | (lists.strip * STRIDE)
    set_steps, set_words = _set_steps(numbering, lists, sets)
    bit_strips = _bit_strips(nodes, sets, list_strips)
    roots, subtrees = _subtrees(nodes, numbering, lists, bit_strips)

    trees = np.zeros((len(numbering.first), tables.TREE_FIELDS), np.int64)
    trees[:, tables.FIRST_NODE] = numbering.first
    trees[:, tables.FIRST_SUBTREE] = np.searchsorted(nodes.tree[roots], np.arange(len(trees)))
    trees[:-1, tables.DEPTH] = nodes.depth[numbering.order[numbering.first[1:] - 1]]
    trees[:-1, tables.FIRST_OUTPUT] = nodes.output
    lengths = np.diff(lists.starts)
    return Forest(
        edges=lists.edges,
        list_starts=lists.starts,
        thresholds=edge_grid(lists.edges, lengths, _BUCKETS_PER_THRESHOLD * lengths),
        features=np.concatenate([lists.features, sets.features], dtype=np.int64),
        category_counts=sets.counts,
        bit_strips=bit_strips.table,
        outcomes=bit_strips.outcomes,
        trees=trees,
        subtrees=subtrees,
        steps=steps[numbering.order],
        set_steps=set_steps,
        sets=set_words,
        values=np.ascontiguousarray(nodes.values.take(numbering.order, 0).T),
        leaf=nodes.leaf[numbering.order].astype(np.int32),
    )


def _number(nodes: Nodes) -> _Numbering:
    order = np.argsort(nodes.tree, kind="stable")
    first = np.searchsorted(nodes.tree[order], np.arange(len(nodes.output) + 1))
    local = np.empty(len(order), np.int64)
    local[order] = np.arange(len(order)) - np.repeat(first[:-1], np.diff(first))
    left = np.where(nodes.feature >= 0, local[nodes.children[:, 0]], local)
    return _Numbering(order, first, local, left)


def _list_thresholds(nodes: Nodes) -> _Lists:
    splits = np.flatnonzero((nodes.feature >= 0) & ~nodes.categorical)
    # An edge is a distinct pair of a feature and a threshold, and edges are sorted by both.
    distinct, rank = np.unique(nodes.threshold[splits], return_inverse=True)
    pairs, edge_of_split = np.unique(nodes.feature[splits] * len(distinct) + rank, return_inverse=True)
    feature = pairs // len(distinct)
    edges = distinct[pairs % len(distinct)]
    place_in_list = (np.arange(len(edges)) - np.searchsorted(feature, feature)) % _LIST_LENGTH
    list_of_edge = np.cumsum(place_in_list == 0) - 1
    starts = np.flatnonzero(place_in_list == 0)

    strip = np.zeros(len(nodes.tree), np.int64)
    strip[splits] = 2 * list_of_edge[edge_of_split] + ~nodes.missing_left[splits]
    cut = np.full(len(nodes.tree), _LIST_LENGTH)
    cut[splits] = place_in_list[edge_of_split]
    return _Lists(edges, np.append(starts, len(edges)), feature[starts], strip, cut)


def _categorical_splits(nodes: Nodes) -> _Sets:
    splits, test = nodes.category_tests()
    features, feature_index = np.unique(nodes.feature[splits], return_inverse=True)
    counts = np.array([len(nodes.columns[feature].categories) for feature in features], np.int64)
    right = np.zeros((len(splits), counts.max(initial=0) // 32 + 1), np.uint32)
    words = min(right.shape[1], nodes.sets.shape[1])
    right[:, :words] = ~nodes.sets[nodes.left_set[splits], :words]
    missing_code = counts[feature_index]
    word = np.arange(len(splits)), missing_code // 32
    bit = (1 << missing_code % 32).astype(np.uint32)
    right[word] = np.where(nodes.missing_left[splits], right[word] & ~bit, right[word] | bit)
    return _Sets(np.flatnonzero(nodes.categorical), test, features, counts, feature_index, right)


def _set_steps(numbering: _Numbering, lists: _Lists, sets: _Sets) -> tuple[np.ndarray, np.ndarray]:
    """`Forest.set_steps` and `Forest.sets`."""
    # A leaf reads the first strip against the last of `_ABOVE`, which is empty. That strip may hold any category.
    above = np.pad(_ABOVE.ravel(), (0, sets.right.shape[1]))
    words = np.concatenate([above, sets.right.ravel()])
    if not len(sets.nodes):
        return np.empty((0, 3), np.uint32), words
    steps = np.empty((len(numbering.order), 3), np.uint32)
    steps[:, tables.LEFT_CHILD] = numbering.left
    steps[:, tables.WIDE_STRIP] = lists.strip * STRIDE
    steps[:, tables.FIRST_SET_WORD] = lists.cut * _ABOVE.shape[1]
    steps[sets.nodes, tables.WIDE_STRIP] = (2 * len(lists.features) + sets.feature_index[sets.test]) * STRIDE
    steps[sets.nodes, tables.FIRST_SET_WORD] = above.size + sets.test * sets.right.shape[1]
    return steps.take(numbering.order, 0), words


def _bit_strips(nodes: Nodes, sets: _Sets, list_strips: int) -> _BitStrips:
    """Each test that the top levels make has a bit. Bits are counted through all bit strips."""
    is_in_top = nodes.depth[sets.nodes] < TOP_LEVELS
    top_tests = np.unique(sets.test[is_in_top])
    bit_of_test = np.zeros(len(sets.right), np.int64)
    table: list[tuple[int, int]] = []
    outcomes = [np.empty(0, np.int8)]
    first_outcome = 0
    for index in np.unique(sets.feature_index[top_tests]):
        codes = sets.counts[index] + 1
        tests = top_tests[sets.feature_index[top_tests] == index]
        bit_of_test[tests] = _STRIP_BITS * len(table) + np.arange(len(tests))
        strips = np.zeros((-(-len(tests) // _STRIP_BITS), codes), np.int8)
        for bit in range(_STRIP_BITS):
            goes_right = unpack_sets(sets.right[tests[bit::_STRIP_BITS]], codes)
            strips[: len(goes_right)] |= goes_right * np.int8(1 << bit)
        outcomes.append(strips.ravel())
        for _ in strips:
            table.append(((list_strips + index) * STRIDE, first_outcome))
            first_outcome += codes
    top_bits = bit_of_test[sets.test[is_in_top]]
    strip_table = np.array(table, np.int64).reshape(-1, 2)
    return _BitStrips(strip_table, np.concatenate(outcomes), sets.nodes[is_in_top], top_bits)


def _subtrees(nodes: Nodes, numbering: _Numbering, lists: _Lists, bits: _BitStrips) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the subtrees' roots in `Nodes`, and `Forest.subtrees`."""
    strip = lists.strip.copy()
    mask = np.full(len(strip), -1)
    cut = lists.cut - BYTE_BIAS
    strip[bits.nodes] = 2 * len(lists.features) + bits.bit // _STRIP_BITS
    mask[bits.nodes] = 1 << bits.bit % _STRIP_BITS
    cut[bits.nodes] = 0

    is_split = nodes.feature >= 0
    is_root = is_split & (nodes.depth < TOP_LEVELS) & (nodes.depth % top_levels.LEVELS == 0)
    roots = numbering.order[is_root[numbering.order]]
    children = np.where(is_split[:, None], nodes.children, np.arange(len(strip))[:, None])
    levels = [roots[:, None]]
    for level in range(1, top_levels.LEVELS):
        levels.append(children[levels[-1]].reshape(-1, 2**level))
    tested = np.hstack(levels)
    tests = np.stack([strip[tested] * STRIDE, mask[tested], cut[tested], numbering.left[tested]], -1)
    fields = tests.reshape(-1, top_levels.TEST_FIELDS * top_levels.TESTS)
    return roots, np.column_stack([numbering.local[roots], fields]).astype(np.int32, order="C")
