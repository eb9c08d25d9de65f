"""Prediction on the CPU, one block of rows at a time.

A block is first coded into *lanes*: one byte for each row, such that every split is a comparison of a lane with a
constant. The top levels of a tree then test all their splits on all rows, which is more work than a walk but takes 32
rows in an instruction. Below the top, all rows step down a level at a time, so none waits for another's loads.

Every row adds its leaves in the order of the trees, so a result depends on neither the batch nor the threads.
Indices are unsigned, which spares Numba's test for negative ones.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxboost.kernels.cpu.predict.top_levels import WIDTH, run_masked_subtree, run_subtree
from jaxboost.kernels.cpu.runtime.compiler import borrowing, kernel
from jaxboost.kernels.cpu.runtime.emit import prefetch

i8, i64, u64 = np.int8, np.int64, np.uint64

BLOCK = 512
STRIDE = BLOCK + 64  # from lane to lane; a power of two would crowd them into a few cache sets
TOP_LEVELS = 6
_FEW_ROWS = 24  # the top costs as much for one row as for a vector of them
_COLUMNS = 16  # read together, so that a wide table's cache lines are fetched once
_AHEAD = 16  # rows
_TREES = 4  # whose leaves are added in one pass


class Forest(NamedTuple):
    """The tables of a model. Nodes are numbered within their tree, and a leaf is a node that leads to itself.

    A *group* is up to 255 sorted thresholds of one feature. Group g fills lanes 2g and 2g + 1 with the count of its
    thresholds below the value, less 128. A missing value is lowest in the first lane, and highest in the second.
    After those come lanes that each hold the outcomes of seven categorical splits as bits.

    Attributes:
        groups: (groups, 5) int64: feature, start in `edges`, start in `grid`, last cell, first stride of the search.
        spans: (groups, 2) float64: a value x lies in cell `(x - spans[0]) * spans[1]`.
        edges: float64, the thresholds of each group, followed by as many infinities.
        grid: uint8, the count of a group's thresholds in the cells before each cell.
        factors: (categorical features, 2) int64: the feature, and its count of categories, which also codes a missing
            value. Their codes follow the groups' in the 16-bit copy of the lanes.
        packs: (lanes of bits, 2) int64: the start of the feature's codes, and the start in `outcomes`.
        outcomes: int8, a lane's bits for each code.
        trees: (trees + 1, 5) int64: first node, first subtree, depth, depth below the top, first output.
        subtrees: (subtrees, 29) int32: three levels of the top. A node, then lane start, mask, cut and left child for
            that node, its children and theirs. A row goes right if `lane & mask > cut`.
        steps: (nodes,) uint64: lane start, and in the high half a jump: the next node is `(jump + lane) >> 8`.
        set_steps: (nodes, 3) uint32: lane start, left child, start in `sets`. Empty without categorical splits.
        sets: uint32, the bits of the 16-bit codes that go right.
        values: (width, nodes) float64.
        leaf: (nodes,) int32.
    """

    groups: np.ndarray
    spans: np.ndarray
    edges: np.ndarray
    grid: np.ndarray
    factors: np.ndarray
    packs: np.ndarray
    outcomes: np.ndarray
    trees: np.ndarray
    subtrees: np.ndarray
    steps: np.ndarray
    set_steps: np.ndarray
    sets: np.ndarray
    values: np.ndarray
    leaf: np.ndarray


def sum_leaves(forest: Forest, n_trees: int, X: np.ndarray, scores: np.ndarray) -> None:
    """Write the summed leaves of the first trees into `scores` (rows, outputs). X is (rows, features), C-ordered."""
    _predict(forest, n_trees, _read_only(X), scores, np.empty((0, 0), np.int32))


def find_leaves(forest: Forest, X: np.ndarray, leaves: np.ndarray) -> None:
    """Write the leaf of each row in each tree into `leaves` (rows, trees)."""
    _predict(forest, leaves.shape[1], _read_only(X), np.empty((0, 0)), leaves)


def _read_only(X: np.ndarray) -> np.ndarray:
    # Numba would compile once for writable arrays and once for the others.
    view = X.view()
    view.flags.writeable = False
    return view


@kernel
def _predict(forest: Any, n_trees: int, X: Any, scores: Any, leaves: Any) -> None:
    numeric = 2 * len(forest.groups)
    lanes = np.empty((numeric + len(forest.packs) + 2) * STRIDE, np.int8)
    lanes = lanes[-np.int64(lanes.ctypes.data) % 64 :]
    codes = np.empty((numeric + len(forest.factors)) * STRIDE * min(1, len(forest.factors)), np.uint16)
    top, node = np.empty(BLOCK, np.int8), np.empty((_TREES, BLOCK), np.uint32)
    columns, sums = np.empty((_COLUMNS, BLOCK + 16), X.dtype), np.empty(scores.shape[1] * BLOCK, np.float64)
    for start in range(0, len(X), BLOCK):
        rows = u64(min(BLOCK, len(X) - start))
        for group in range(len(forest.groups)):
            if group % _COLUMNS == 0:
                _read_columns(X, start, rows, forest.groups[group : group + _COLUMNS], columns)
            _code_numbers(forest, group, columns[group % _COLUMNS], node[0], lanes, rows)
        for factor in range(len(forest.factors)):
            if factor % _COLUMNS == 0:
                _read_columns(X, start, rows, forest.factors[factor : factor + _COLUMNS], columns)
            lane = u64((numeric + factor) * STRIDE)
            _code_categories(columns[factor % _COLUMNS], forest.factors[factor, 1], codes, lane, rows)
        if len(forest.factors):
            _mix_lanes(forest.packs, forest.outcomes, numeric, lanes, codes, rows)
        for output in range(scores.shape[1]):
            for row in range(rows):
                sums[u64(output * BLOCK) + row] = 0
        _run_trees(forest, n_trees, lanes, codes, top, node, sums, leaves, start, rows)
        for row in range(rows):
            for output in range(scores.shape[1]):
                scores[u64(start) + row, u64(output)] = sums[u64(output * BLOCK) + row]


@borrowing
def _read_columns(X: Any, start: int, rows: Any, features: Any, columns: Any) -> None:
    """`features` is a table that starts with them. Rows go by fours, whose loads and stores overlap."""
    whole = rows & ~u64(3)
    for row in range(u64(0), whole, u64(4)):
        at = u64(start) + row
        for k in range(u64(len(features))):
            feature = u64(features[k, 0])
            prefetch(X, (at + u64(_AHEAD) + (k & u64(3))) * u64(X.shape[1]) + feature)
            for more in range(u64(4)):
                columns[k, row + more] = X[at + more, feature]
    for row in range(whole, rows):
        for k in range(u64(len(features))):
            columns[k, row] = X[u64(start) + row, u64(features[k, 0])]


@borrowing
def _code_numbers(forest: Any, group: int, column: Any, rank: Any, lanes: Any, rows: Any) -> None:
    """Look up each value's cell in a uniform grid, then bisect the few thresholds that share a cell."""
    groups, edges, grid = forest.groups, forest.edges, forest.grid
    first_edge, first_cell, last, half = groups[group, 1], u64(groups[group, 2]), groups[group, 3], groups[group, 4]
    low, scale = forest.spans[group, 0], forest.spans[group, 1]
    for row in range(rows):
        cell = (np.float64(column[row]) - low) * scale
        cell = cell if cell > 0 else 0.0  # also where it is NaN
        rank[row] = np.int32(cell if cell < last else last)
    for row in range(rows):
        before = u64(grid[first_cell + rank[row]])
        rank[row] = before + u64(half * (edges[u64(first_edge + half - 1) + before] < column[row]))
    half >>= 1
    while half:
        probe = u64(first_edge + half - 1)
        for row in range(rows):
            rank[row] += half * (edges[probe + rank[row]] < column[row])
        half >>= 1
    lane = u64(2 * group * STRIDE)
    for row in range(rows):
        code = i8(rank[row] - 128)  # NaN is above no threshold, so it is lowest already
        lanes[lane + row] = code
        lanes[lane + u64(STRIDE) + row] = code if column[row] == column[row] else i8(127)


@borrowing
def _code_categories(column: Any, count: int, codes: Any, lane: Any, rows: Any) -> None:
    for row in range(rows):
        value = column[row]
        codes[lane + row] = np.int32(value if (value >= 0) & (value < count) else count)


@borrowing
def _mix_lanes(packs: Any, outcomes: Any, numeric: int, lanes: Any, codes: Any, rows: Any) -> None:
    """Give the walk the numbers as 16-bit codes, and the top the categories as bits."""
    for index in range(numeric):
        lane = u64(index * STRIDE)
        for row in range(rows):
            codes[lane + row] = lanes[lane + row] + 128
    for pack in range(len(packs) if rows >= _FEW_ROWS else 0):
        lane, source, table = u64((numeric + pack) * STRIDE), u64(packs[pack, 0]), u64(packs[pack, 1])
        for row in range(rows):
            lanes[lane + row] = outcomes[table + codes[source + row]]


@borrowing
def _run_trees(
    forest: Any, count: int, lanes: Any, codes: Any, top: Any, node: Any, sums: Any, leaves: Any, start: int, rows: Any
) -> None:
    trees, values, leaf, tree = forest.trees, forest.values, forest.leaf, 0
    while tree < count:
        # Trees either all start at one output, or take the outputs in turn.
        together = _TREES if tree + _TREES <= count and trees[tree, 4] == trees[tree + 1, 4] else 1
        for k in range(together):
            _find_nodes(forest, tree + k, lanes, codes, top, node[k], rows)
            for row in range(rows if len(leaves) else u64(0)):
                leaves[u64(start) + row, u64(tree + k)] = leaf[node[k, row]]
        for output in range(len(values) if len(sums) else 0):
            own, value = sums[(trees[tree, 4] + output) * BLOCK :], values[output]
            for row in range(rows if together == 1 else u64(0)):
                own[row] += value[node[0, row]]
            for row in range(rows if together > 1 else u64(0)):
                total = own[row]
                for k in range(_TREES):
                    total += value[node[k, row]]
                own[row] = total
        tree += together


@borrowing
def _find_nodes(forest: Any, tree: int, lanes: Any, codes: Any, top: Any, node: Any, rows: Any) -> None:
    """Each row's leaf in this tree, as a node of the whole forest."""
    trees, subtrees = forest.trees, forest.subtrees
    first, depth = u64(trees[tree, 0]), trees[tree, 2]
    # Rows past the end of a short block read stale bytes. That is harmless: any byte leads to a node.
    top = top[: (rows + u64(WIDTH - 1)) & ~u64(WIDTH - 1)]
    for row in range(u64(len(top))):
        top[row] = 0
    if rows >= _FEW_ROWS:
        depth = trees[tree, 3]
        for subtree in range(u64(trees[tree, 1]), u64(trees[tree + 1, 1])):
            if len(forest.packs):
                run_masked_subtree(subtrees[subtree], lanes, top)
            else:
                run_subtree(subtrees[subtree], lanes, top)
    origin = np.uint32(0 if depth else first)
    for row in range(rows):
        node[row] = origin + np.uint8(top[row])
    if depth and len(codes):
        _walk_sets(forest.set_steps, forest.sets, first, depth, codes, node, rows)
    elif depth:
        _walk(forest.steps, first, depth, lanes, node, rows)
    for row in range(rows if depth else u64(0)):
        node[row] += np.uint32(first)


@borrowing
def _walk(steps: Any, first: Any, depth: int, lanes: Any, node: Any, rows: Any) -> None:
    tree = steps[first:]
    for _ in range(depth):
        for row in range(rows):
            step = tree[node[row]]
            node[row] = u64(i64(step >> u64(32)) + lanes[u64(np.uint32(step)) + row]) >> u64(8)


@borrowing
def _walk_sets(steps: Any, sets: Any, first: Any, depth: int, codes: Any, node: Any, rows: Any) -> None:
    for _ in range(depth):
        for row in range(rows):
            at = first + node[row]
            code = u64(codes[steps[at, 0] + row])
            node[row] = steps[at, 1] + (sets[steps[at, 2] + (code >> u64(5))] >> (code & u64(31)) & u64(1))
