"""Prediction on the CPU, one block of rows at a time. `tables.py` defines the terms.

The top levels of a tree are run by `top_levels.py`. Below them, all rows step down a level at a time, so none waits for
another's loads. Every row adds its leaves in the order of the trees, so a result depends on neither the batch nor the
threads.
"""

from typing import NamedTuple

import numpy as np

from jaxboost.kernels.cpu.edge_search import count_below
from jaxboost.kernels.cpu.predict.tables import (
    BLOCK,
    BYTE_BIAS,
    DEPTH,
    FIRST_NODE,
    FIRST_OUTCOME,
    FIRST_OUTPUT,
    FIRST_SET_WORD,
    FIRST_SUBTREE,
    LEFT_CHILD,
    SOURCE_STRIP,
    STRIDE,
    TOP_LEVELS,
    WIDE_STRIP,
    Forest,
)
from jaxboost.kernels.cpu.predict.top_levels import LANES, run_masked_subtree, run_subtree
from jaxboost.kernels.cpu.runtime.host import HostKernel
from jaxboost.kernels.cpu.runtime.language import Array, Task, compiled, empty, zeros

_FEWEST_VECTOR_ROWS = 24  # a subtree costs as much for one row as for a vector of them, so fewer rows walk
_COLUMNS_PER_READ = 16  # a cache line of float32, so that a wide table's lines are fetched once
_ROWS_PER_READ = 4  # whose loads and stores overlap
_TREES_PER_PASS = 4  # whose leaves are added to a row's sum while it is in a register
_SHORT_LIST = 20  # thresholds: comparing vectors of rows with so many is quicker than searching for each row
_NO_SCORES = np.empty((0, 0))
_NO_LEAVES = np.empty((0, 0), np.int32)


class _Buffers(NamedTuple):
    """One of `scores` and `leaves` is empty."""

    forest: Forest
    trees: int
    X: np.ndarray
    scores: np.ndarray
    leaves: np.ndarray


class Entries(NamedTuple):
    """Rows whose other values are 0, in the CSR format. No row has a feature twice.

    Attributes:
        starts: (rows + 1,) int64, where each row's entries start.
        features: (entries,) int64.
        values: (entries,) float64.
    """

    starts: np.ndarray
    features: np.ndarray
    values: np.ndarray


class _SparseBuffers(NamedTuple):
    """`dense.X` has no columns. `first_lists` has, for each entry, the first list that may be of its feature."""

    dense: _Buffers
    entries: Entries
    first_lists: np.ndarray


class _Block(NamedTuple):
    """Some rows, and the room to work on them.

    Attributes:
        top_nodes: (`BLOCK`,) int8, each row's node within the top of one tree.
        nodes: (`_TREES_PER_PASS`, `BLOCK`) uint32, each row's node in some trees.
        sums: (outputs, `BLOCK`) float64.
    """

    first_row: int
    rows: int
    strips: Array
    wide_strips: Array
    top_nodes: Array
    nodes: Array
    sums: Array


def sum_leaves(forest: Forest, n_trees: int, X: np.ndarray | Entries, scores: np.ndarray) -> None:
    """Write the summed leaves of the first trees into `scores` (rows, outputs).

    X is (rows, features) and C-ordered. For a forest without categorical splits, it may be `Entries`.
    """
    _run(forest, n_trees, X, scores, _NO_LEAVES)


def find_leaves(forest: Forest, X: np.ndarray | Entries, leaves: np.ndarray) -> None:
    """Write the leaf of each row in each tree into `leaves` (rows, trees)."""
    _run(forest, leaves.shape[1], X, _NO_SCORES, leaves)


def _run(forest: Forest, n_trees: int, X: np.ndarray | Entries, scores: np.ndarray, leaves: np.ndarray) -> None:
    if isinstance(X, Entries):
        dense = _Buffers(forest, n_trees, np.empty((len(X.starts) - 1, 0)), scores, leaves)
        _predict_sparse(_SparseBuffers(dense, X, np.searchsorted(forest.features, X.features)))
    else:
        _predict(_Buffers(forest, n_trees, X, scores, leaves))


@HostKernel
def _predict(buffers: _Buffers, task: Task) -> None:
    room = _new_block(buffers, task)
    columns = empty(task, (_COLUMNS_PER_READ, BLOCK + _COLUMNS_PER_READ), buffers.X.dtype)
    for first_row in range(0, len(buffers.X), BLOCK):
        block = _block_at(room, first_row, len(buffers.X))
        _code_block(buffers, block, columns)
        _predict_block(buffers, block)


@HostKernel
def _predict_sparse(buffers: _SparseBuffers, task: Task) -> None:
    """The strips hold the codes of 0. Each block writes its entries into them, and afterwards takes them back."""
    dense = buffers.dense
    room = _new_block(dense, task)
    zero = zeros(task, 1, np.float64)
    zero_codes = empty(task, len(dense.forest.features), np.int8)
    for index in range(len(zero_codes)):
        count_below(dense.forest.thresholds, index, zero, room.nodes[0])
        zero_codes[index] = room.nodes[0, 0] - BYTE_BIAS
        for strip in range(2 * index, 2 * index + 2):
            for row in range(min(BLOCK, len(dense.X))):
                room.strips[strip * STRIDE + row] = zero_codes[index]
    for first_row in range(0, len(dense.X), BLOCK):
        block = _block_at(room, first_row, len(dense.X))
        _write_entries(buffers, block, zero_codes, False)
        _predict_block(dense, block)
        _write_entries(buffers, block, zero_codes, True)


@compiled
def _write_entries(buffers: _SparseBuffers, block: _Block, zero_codes: Array, as_zeros: bool) -> None:
    forest = buffers.dense.forest
    entries = buffers.entries
    for row in range(block.rows):
        for entry in range(entries.starts[block.first_row + row], entries.starts[block.first_row + row + 1]):
            index = buffers.first_lists[entry]
            while index < len(forest.features) and forest.features[index] == entries.features[entry]:
                strips = block.strips[2 * index * STRIDE + row :]
                if as_zeros:
                    strips[0] = zero_codes[index]
                    strips[STRIDE] = zero_codes[index]
                else:
                    value = entries.values[entry : entry + 1]
                    count_below(forest.thresholds, index, value, block.nodes[0])
                    _write_list_strips(value, block.nodes[0], strips)
                index += 1


@compiled
def _new_block(buffers: _Buffers, task: Task) -> _Block:
    """The room for a block, as yet of no rows."""
    forest = buffers.forest
    list_strips = 2 * len(forest.thresholds.places)
    categorical = len(forest.category_counts)
    # A leaf reads the first strip, so there is always one.
    strips = empty(task, max(1, list_strips + len(forest.bit_strips)) * STRIDE, np.int8)
    wide_strips = empty(task, (list_strips + categorical) * STRIDE if categorical else 0, np.uint16)
    top_nodes = empty(task, BLOCK, np.int8)
    nodes = empty(task, (_TREES_PER_PASS, BLOCK), np.uint32)
    sums = empty(task, (buffers.scores.shape[1], BLOCK), np.float64)
    return _Block(0, 0, strips, wide_strips, top_nodes, nodes, sums)


@compiled
def _block_at(room: _Block, first_row: int, n_rows: int) -> _Block:
    rows = min(BLOCK, n_rows - first_row)
    return _Block(first_row, rows, room.strips, room.wide_strips, room.top_nodes, room.nodes, room.sums)


@compiled
def _predict_block(buffers: _Buffers, block: _Block) -> None:
    """Write the results of rows whose strips are filled."""
    sums = block.sums
    for output in range(len(sums)):
        for row in range(block.rows):
            sums[output, row] = 0
    _run_trees(buffers, block)
    for output in range(len(sums)):
        for row in range(block.rows):
            buffers.scores[block.first_row + row, output] = sums[output, row]


@compiled
def _code_block(buffers: _Buffers, block: _Block, columns: Array) -> None:
    """Fill the strips. `columns` is room for the values of some features."""
    forest = buffers.forest
    lists = len(forest.thresholds.places)
    for first in range(0, len(forest.features), _COLUMNS_PER_READ):
        features = forest.features[first : min(first + _COLUMNS_PER_READ, len(forest.features))]
        _read_columns(buffers.X[block.first_row :][: block.rows], features, columns)
        for index in range(first, first + len(features)):
            values = columns[index - first][: block.rows]
            if index < lists:
                counts = block.nodes[0]  # they are not in use yet
                edges = forest.edges[forest.list_starts[index] : forest.list_starts[index + 1]]
                if len(edges) <= _SHORT_LIST and len(values) >= _FEWEST_VECTOR_ROWS:
                    _count_by_comparing(edges, values, counts)
                else:
                    count_below(forest.thresholds, index, values, counts)
                _write_list_strips(values, counts, block.strips[2 * index * STRIDE :])
            else:
                wide_strip = block.wide_strips[(lists + index) * STRIDE :]
                _write_categories(values, forest.category_counts[index - lists], wide_strip)
    if len(forest.category_counts) > 0:
        _complete_strips(forest, block)


@compiled
def _read_columns(X: Array, features: Array, columns: Array) -> None:
    reads = len(X) // _ROWS_PER_READ
    for read in range(reads):
        for index in range(len(features)):
            feature = features[index]
            for offset in range(_ROWS_PER_READ):
                row = read * _ROWS_PER_READ + offset
                columns[index, row] = X[row, feature]
    for row in range(reads * _ROWS_PER_READ, len(X)):
        for index in range(len(features)):
            columns[index, row] = X[row, features[index]]


@compiled
def _count_by_comparing(edges: Array, values: Array, counts: Array) -> None:
    """As `count_below`. Edges are rounded to the type of the values, so that a vector holds as many as it can."""
    for row in range(len(values)):
        counts[row] = 0
    for index in range(len(edges)):
        rounded = values.dtype.type(edges[index])
        if rounded > edges[index]:
            for row in range(len(values)):
                counts[row] += rounded <= values[row]
        else:
            for row in range(len(values)):
                counts[row] += rounded < values[row]


@compiled
def _write_list_strips(values: Array, counts: Array, strips: Array) -> None:
    for row in range(len(values)):
        code = np.int8(counts[row] - BYTE_BIAS)  # no threshold is below NaN, so it is lowest already
        is_present = values[row] == values[row]
        strips[row] = code
        strips[STRIDE + row] = code if is_present else np.int8(BYTE_BIAS - 1)


@compiled
def _write_categories(values: Array, count: int, wide_strip: Array) -> None:
    for row in range(len(values)):
        value = values[row]
        wide_strip[row] = np.int32(value if (value >= 0) & (value < count) else count)


@compiled
def _complete_strips(forest: Forest, block: _Block) -> None:
    """Give the walk the numbers as wide strips, and the subtrees the categories as bit strips."""
    list_strips = 2 * len(forest.thresholds.places)
    strips = block.strips
    wide_strips = block.wide_strips
    for index in range(list_strips):
        for row in range(block.rows):
            wide_strips[index * STRIDE + row] = strips[index * STRIDE + row] + BYTE_BIAS
    if block.rows < _FEWEST_VECTOR_ROWS:
        return
    for index in range(len(forest.bit_strips)):
        bit_strip = strips[(list_strips + index) * STRIDE :]
        codes = wide_strips[forest.bit_strips[index, SOURCE_STRIP] :]
        outcomes = forest.outcomes[forest.bit_strips[index, FIRST_OUTCOME] :]
        for row in range(block.rows):
            bit_strip[row] = outcomes[codes[row]]


@compiled
def _run_trees(buffers: _Buffers, block: _Block) -> None:
    forest = buffers.forest
    trees = forest.trees
    leaves = buffers.leaves
    tree = 0
    while tree < buffers.trees:
        # Trees either all start at one output, or take the outputs in turn.
        first_output = trees[tree, FIRST_OUTPUT]
        is_full_pass = tree + _TREES_PER_PASS <= buffers.trees and trees[tree + 1, FIRST_OUTPUT] == first_output
        count = _TREES_PER_PASS if is_full_pass else 1
        for index in range(count):
            nodes = block.nodes[index][: block.rows]
            _find_nodes(forest, tree + index, block, nodes)
            if len(leaves) > 0:
                for row in range(len(nodes)):
                    leaves[block.first_row + row, tree + index] = forest.leaf[nodes[row]]
        if len(block.sums) > 0:
            for output in range(len(forest.values)):
                sums = block.sums[first_output + output][: block.rows]
                _add_leaves(forest.values[output], block.nodes, is_full_pass, sums)
        tree += count


@compiled
def _add_leaves(values: Array, nodes: Array, is_full_pass: bool, sums: Array) -> None:
    if is_full_pass:
        for row in range(len(sums)):
            total = sums[row]
            for index in range(_TREES_PER_PASS):
                total += values[nodes[index, row]]
            sums[row] = total
    else:
        for row in range(len(sums)):
            sums[row] += values[nodes[0, row]]


@compiled
def _find_nodes(forest: Forest, tree: int, block: _Block, nodes: Array) -> None:
    """Write each row's leaf in this tree, as a node of the whole forest."""
    first_node = forest.trees[tree, FIRST_NODE]
    levels = forest.trees[tree, DEPTH]
    # Rows past the end of a short block read stale bytes. That is harmless: any byte leads to a node.
    top_nodes = block.top_nodes[: (len(nodes) + LANES - 1) // LANES * LANES]
    for row in range(len(top_nodes)):
        top_nodes[row] = 0
    if len(nodes) >= _FEWEST_VECTOR_ROWS:
        levels -= TOP_LEVELS
        for subtree in range(forest.trees[tree, FIRST_SUBTREE], forest.trees[tree + 1, FIRST_SUBTREE]):
            if len(forest.bit_strips) > 0:
                run_masked_subtree(forest.subtrees[subtree], block.strips, top_nodes)
            else:
                run_subtree(forest.subtrees[subtree], block.strips, top_nodes)
    if levels <= 0:
        for row in range(len(nodes)):
            nodes[row] = first_node + top_nodes[row]
        return
    for row in range(len(nodes)):
        nodes[row] = top_nodes[row]
    for _ in range(levels):
        if len(forest.set_steps) > 0:
            _step_by_sets(forest.set_steps[first_node:], forest.sets, block.wide_strips, nodes)
        else:
            _step(forest.steps[first_node:], block.strips, nodes)
    for row in range(len(nodes)):
        nodes[row] += first_node


@compiled
def _step(steps: Array, strips: Array, nodes: Array) -> None:
    for row in range(len(nodes)):
        step = steps[nodes[row]]
        jump = step >> 32
        nodes[row] = (jump + strips[np.uint32(step) + row]) >> 8


@compiled
def _step_by_sets(steps: Array, sets: Array, wide_strips: Array, nodes: Array) -> None:
    for row in range(len(nodes)):
        node = nodes[row]
        code = wide_strips[steps[node, WIDE_STRIP] + row]
        goes_right = (sets[steps[node, FIRST_SET_WORD] + (code >> 5)] >> (code & 31)) & 1
        nodes[row] = steps[node, LEFT_CHILD] + goes_right
