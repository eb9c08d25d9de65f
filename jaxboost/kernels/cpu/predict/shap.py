"""Path-dependent TreeSHAP by quadrature, on blocks of rows.

Take a leaf of value v. For each feature j on its path, let z_j be the share of cover that passes the splits on j, and
o_j be 1 if the row passes them, else 0. Shapley's weights are Beta integrals, so the leaf gives feature i

    v ∫ (o_i − z_i) / f_i(t) · Π_j f_j(t) dt   over 0 < t < 1,   where f_j(t) = z_j (1 − t) + o_j t.

The integrand is a polynomial, which Gauss-Legendre points integrate exactly. One walk of the tree serves all leaves:
the product grows on the way down, and its sum over the leaves below an edge is credited on the way up. An edge that
meets a feature again replaces the factor and the credit of the earlier edge.

The interaction of features i and j is half the same integral with both their credits, (o − z) / f, as factors. A
feature's credit is the sum of its changes along the path, so each edge is paired with every edge above it.

Every row visits every node, so the innermost loops run over rows, without branches, and compile to SIMD.
"""

from typing import NamedTuple

import numpy as np

from jaxboost.config import MAX_DEPTH
from jaxboost.kernels.cpu.runtime.host import HostKernel
from jaxboost.kernels.cpu.runtime.language import Array, Task, compiled, empty

BLOCK = 256  # rows that walk a tree together; their stacks stay in the processor's cache


class Forest(NamedTuple):
    """Nodes of trees with scalar leaves. Every array but `sets` has one entry for each node.

    Attributes:
        feature: A column of the rows to explain; negative at a leaf.
        categorical: Whether a split uses `left_set`, not `threshold`.
        threshold: A value goes left if it is at most this.
        left_set: The row of `sets` that has the categories that go left.
        sets: (sets, words) uint32, categories as bits.
        missing_left: The side of NaN.
        children: (nodes, 2), left and right.
        share: The part of its parent's cover that a node has.
        value: Of a leaf.
    """

    feature: np.ndarray
    categorical: np.ndarray
    threshold: np.ndarray
    left_set: np.ndarray
    sets: np.ndarray
    missing_left: np.ndarray
    children: np.ndarray
    share: np.ndarray
    value: np.ndarray


class _Buffers(NamedTuple):
    x: np.ndarray
    forest: Forest
    roots: np.ndarray
    points: np.ndarray
    weights: np.ndarray
    depths: int
    out: np.ndarray
    pairs: np.ndarray


class _Path(NamedTuple):
    """The stacks of a walk. Entry d describes the node at depth d, and the edge into it.

    Attributes:
        node: (depths,)
        earlier: (depths,) the depth of the last edge above on the same feature. The root's entry stands for none.
        z: (depths,)
        o: (depths, rows)
        left: (depths, rows) 1 where the node sends the row left.
        product: (depths, points, rows) Π f_j so far.
        below: (depths, points, rows) Σ v·Π f_j over the finished leaves below.
        change: (depths, points, rows) what the edge adds to its feature's credit. Only interactions use it.
    """

    node: Array
    earlier: Array
    z: Array
    o: Array
    left: Array
    product: Array
    below: Array
    change: Array


def quadrature(features_on_a_path: int) -> tuple[np.ndarray, np.ndarray]:
    """The points and weights on (0, 1) that are exact for paths with so many distinct features."""
    points, weights = np.polynomial.legendre.leggauss(max(1, (features_on_a_path + 1) // 2))
    return (points + 1) / 2, weights / 2


def add_contributions(
    x: np.ndarray,
    forest: Forest,
    roots: np.ndarray,
    rule: tuple[np.ndarray, np.ndarray],
    out: np.ndarray,
    pairs: np.ndarray,
) -> None:
    """Add the SHAP values of the trees at `roots` for one block, by a `quadrature` rule.

    x and out are (features, rows). `pairs` is empty, or (features, features, rows): then `pairs[i, j] + pairs[j, i]`
    gains the interaction of two different features.
    """
    forest = Forest(*map(np.ascontiguousarray, forest))
    _walk_trees(_Buffers(x, forest, roots, *rule, MAX_DEPTH + 1, out, pairs))


@HostKernel
def _walk_trees(buffers: _Buffers, task: Task) -> None:
    forest = buffers.forest
    path = _new_path(task, buffers.depths, len(buffers.points), buffers.x.shape[1])
    next_side = empty(task, buffers.depths, np.int64)
    for tree in range(len(buffers.roots)):
        depth = 0
        path.node[0] = buffers.roots[tree]
        next_side[0] = 0
        while True:
            node = path.node[depth]
            side = next_side[depth]
            if forest.feature[node] >= 0 and side < 2:
                if side == 0:
                    _route(forest, node, buffers.x[forest.feature[node]], path.left[depth])
                next_side[depth] += 1
                depth += 1
                next_side[depth] = 0
                _descend(buffers, path, depth, side)
                if len(buffers.pairs) > 0:
                    _note_change(buffers, path, depth)
            elif depth > 0:
                if len(buffers.pairs) > 0:
                    _credit_pairs(buffers, path, depth)
                _ascend(buffers, path, depth, next_side[depth - 1] == 1)
                depth -= 1
            else:
                break


@compiled
def _new_path(task: Task, depths: int, points: int, rows: int) -> _Path:
    path = _Path(
        node=empty(task, depths, np.int64),
        earlier=empty(task, depths, np.int64),
        z=empty(task, depths, np.float64),
        o=empty(task, (depths, rows), np.float64),
        left=empty(task, (depths, rows), np.float64),
        product=empty(task, (depths, points, rows), np.float64),
        below=empty(task, (depths, points, rows), np.float64),
        change=empty(task, (depths, points, rows), np.float64),
    )
    path.z[0] = 1.0
    for row in range(rows):
        path.o[0, row] = 1.0
        for point in range(points):
            path.product[0, point, row] = 1.0
    return path


@compiled
def _route(forest: Forest, node: int, values: Array, left: Array) -> None:
    """Write 1 for each of a feature's values that the node sends left, and 0 for the others."""
    if_missing = 1.0 if forest.missing_left[node] else 0.0
    if forest.categorical[node]:
        left_set = forest.sets[forest.left_set[node]]
        for row in range(len(values)):
            left[row] = if_missing
            if values[row] >= 0:
                category = np.int64(values[row])
                left[row] = (left_set[category >> 5] >> (category & 31)) & 1
    else:
        threshold = forest.threshold[node]
        for row in range(len(values)):
            value = values[row]
            if_present = 1.0 if value <= threshold else 0.0
            left[row] = if_present if value == value else if_missing


@compiled
def _descend(buffers: _Buffers, path: _Path, depth: int, side: int) -> None:
    """Step to a child, and multiply the product by its edge's f over the earlier edge's."""
    forest = buffers.forest
    parent = path.node[depth - 1]
    node = forest.children[parent, side]
    earlier = depth - 1
    while earlier > 0 and forest.feature[path.node[earlier - 1]] != forest.feature[parent]:
        earlier -= 1
    share = forest.share[node]
    z_earlier = path.z[earlier]
    z = z_earlier * share
    path.node[depth] = node
    path.earlier[depth] = earlier
    path.z[depth] = z

    o = path.o[depth]
    o_earlier = path.o[earlier]
    left = path.left[depth - 1]
    for row in range(len(o)):
        o[row] = o_earlier[row] * abs(left[row] - side)
    for point in range(len(buffers.points)):
        t = buffers.points[point]
        scale = 1 / (z_earlier * (1 - t) + t)
        if_passes = (z * (1 - t) + t) * scale
        if_fails = z * (1 - t) * scale
        product = path.product[depth, point]
        parent_product = path.product[depth - 1, point]
        for row in range(len(o)):
            factor = if_fails if o_earlier[row] else share
            product[row] = parent_product[row] * (if_passes if o[row] else factor)


@compiled
def _ascend(buffers: _Buffers, path: _Path, depth: int, is_first_child: bool) -> None:
    """Credit the edge into a finished node, and hand the node's sum to its parent."""
    forest = buffers.forest
    node = path.node[depth]
    is_leaf = forest.feature[node] < 0
    value = forest.value[node] if is_leaf else 1.0
    o = path.o[depth]
    o_earlier = path.o[path.earlier[depth]]
    out = buffers.out[forest.feature[path.node[depth - 1]]]
    for point in range(len(buffers.points)):
        t = buffers.points[point]
        if_passes = buffers.weights[point] * _change_if_passes(path, depth, t)
        if_fails = buffers.weights[point] * _change_if_fails(path, depth, t)
        sums = path.product[depth, point] if is_leaf else path.below[depth, point]
        parent_sums = path.below[depth - 1, point]
        for row in range(len(o)):
            total = value * sums[row]
            credit = if_fails * o_earlier[row]
            out[row] += total * (if_passes if o[row] else credit)
            parent_sums[row] = total if is_first_child else total + parent_sums[row]


@compiled
def _credit_if_passes(z: float, t: float) -> float:
    return (1 - z) / (z * (1 - t) + t)


@compiled
def _change_if_passes(path: _Path, depth: int, t: float) -> float:
    return _credit_if_passes(path.z[depth], t) - _credit_if_passes(path.z[path.earlier[depth]], t)


@compiled
def _change_if_fails(path: _Path, depth: int, t: float) -> float:
    """For a row that passed the earlier edge. The credit of one that failed there does not change."""
    return -1 / (1 - t) - _credit_if_passes(path.z[path.earlier[depth]], t)


@compiled
def _note_change(buffers: _Buffers, path: _Path, depth: int) -> None:
    o = path.o[depth]
    o_earlier = path.o[path.earlier[depth]]
    for point in range(len(buffers.points)):
        if_passes = _change_if_passes(path, depth, buffers.points[point])
        if_fails = _change_if_fails(path, depth, buffers.points[point])
        change = path.change[depth, point]
        for row in range(len(o)):
            failed = if_fails * o_earlier[row]
            change[row] = if_passes if o[row] else failed


@compiled
def _credit_pairs(buffers: _Buffers, path: _Path, depth: int) -> None:
    """Credit the edge into a finished node together with each edge above it on another feature."""
    forest = buffers.forest
    node = path.node[depth]
    is_leaf = forest.feature[node] < 0
    value = forest.value[node] if is_leaf else 1.0
    feature = forest.feature[path.node[depth - 1]]
    for point in range(len(buffers.points)):
        scale = value * buffers.weights[point] / 2
        sums = path.product[depth, point] if is_leaf else path.below[depth, point]
        own = path.change[depth, point]  # no later edge reads it, so it takes the other factors in place
        for row in range(len(own)):
            own[row] *= scale * sums[row]
        for above in range(1, depth):
            other = forest.feature[path.node[above - 1]]
            if other != feature:
                out = buffers.pairs[other, feature]
                change = path.change[above, point]
                for row in range(len(own)):
                    out[row] += own[row] * change[row]
