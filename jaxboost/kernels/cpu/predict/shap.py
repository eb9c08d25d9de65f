"""Path-dependent TreeSHAP by quadrature, on blocks of rows.

Take a leaf of value v. For each feature j on its path, let z_j be the share of cover that passes the splits on j, and
o_j be 1 if the row passes them, else 0. Shapley's weights are Beta integrals, so the leaf gives feature i

    v ∫ (o_i − z_i) / f_i(t) · Π_j f_j(t) dt   over 0 < t < 1,   where f_j(t) = z_j (1 − t) + o_j t.

The integrand is a polynomial, which Gauss-Legendre points integrate exactly. One walk of the tree serves all leaves:
the product grows on the way down, and its sum over the leaves below an edge is credited on the way up. An edge that
meets a feature again replaces the factor and the credit of the earlier edge.

Every row visits every node, so the innermost loops run over rows, without branches, and compile to SIMD.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxboost.config import MAX_DEPTH
from jaxboost.kernels.cpu.runtime.compiler import inner, kernel

BLOCK = 256  # rows that walk a tree together; their stacks stay in the processor's cache


class Forest(NamedTuple):
    """Nodes of trees with scalar leaves. Every array has one entry for each node.

    Attributes:
        feature: A column of the rows to explain; negative at a leaf.
        categorical: Whether a split uses `categories`, not `threshold`.
        threshold: A value goes left if it is at most this.
        categories: (nodes, words) uint32, the bits of the categories that go left.
        missing_left: The side of NaN.
        children: (nodes, 2), left and right.
        share: The part of its parent's cover that a node has.
        value: Of a leaf.
    """

    feature: np.ndarray
    categorical: np.ndarray
    threshold: np.ndarray
    categories: np.ndarray
    missing_left: np.ndarray
    children: np.ndarray
    share: np.ndarray
    value: np.ndarray


class _Path(NamedTuple):
    """The stacks of a walk. Entry d describes the node at depth d, and the edge into it."""

    node: np.ndarray
    earlier: np.ndarray  # the depth of the last edge above on the same feature; the root's entry stands for none
    z: np.ndarray
    o: np.ndarray  # (depths, rows)
    left: np.ndarray  # (depths, rows), 1 where the node sends the row left
    product: np.ndarray  # (depths, points, rows) Π f_j so far
    below: np.ndarray  # (depths, points, rows) Σ v·Π f_j over the finished leaves below


def quadrature(features_on_a_path: int) -> tuple[np.ndarray, np.ndarray]:
    """The points and weights on (0, 1) that are exact for paths with so many distinct features."""
    points, weights = np.polynomial.legendre.leggauss(max(1, (features_on_a_path + 1) // 2))
    return (points + 1) / 2, weights / 2


@kernel
def add_contributions(x: Any, forest: Forest, roots: Any, points: Any, weights: Any, out: Any) -> None:
    """Add the SHAP values of the trees at `roots` for one block: x and out are (features, rows)."""
    depths, rows = MAX_DEPTH + 1, x.shape[1]
    path = _Path(
        np.empty(depths, np.int64),
        np.empty(depths, np.int64),
        np.empty(depths),
        np.empty((depths, rows)),
        np.empty((depths, rows)),
        np.empty((depths, len(points), rows)),
        np.empty((depths, len(points), rows)),
    )
    next_side = np.empty(depths, np.int64)
    path.z[0] = 1.0
    for row in range(rows):
        path.o[0, row] = 1.0
        for point in range(len(points)):
            path.product[0, point, row] = 1.0
    for root in roots:
        depth, path.node[0], next_side[0] = 0, root, 0
        while True:
            node, side = path.node[depth], next_side[depth]
            if forest.feature[node] >= 0 and side < 2:
                if side == 0:
                    _route(x, forest, node, path.left, depth)
                next_side[depth] += 1
                depth += 1
                next_side[depth] = 0
                _descend(forest, path, depth, side, points)
            elif depth > 0:
                _ascend(forest, path, depth, next_side[depth - 1] == 1, points, weights, out)
                depth -= 1
            else:
                break


@inner
def _route(x: Any, forest: Forest, node: int, left: Any, depth: int) -> None:
    feature, threshold, missing = forest.feature[node], forest.threshold[node], 1.0 * forest.missing_left[node]
    if forest.categorical[node]:
        for row in range(x.shape[1]):
            left[depth, row] = missing
            if x[feature, row] >= 0:
                code = int(x[feature, row])
                left[depth, row] = (forest.categories[node, code >> 5] >> (code & 31)) & 1
    else:
        for row in range(x.shape[1]):
            value = x[feature, row]
            left[depth, row] = missing if np.isnan(value) else 1.0 if value <= threshold else 0.0


@inner
def _descend(forest: Forest, path: _Path, depth: int, side: int, points: Any) -> None:
    """Step to a child, and multiply the product by its edge's f over the earlier edge's."""
    o, product, parent = path.o, path.product, path.node[depth - 1]
    node, earlier = forest.children[parent, side], depth - 1
    while earlier > 0 and forest.feature[path.node[earlier - 1]] != forest.feature[parent]:
        earlier -= 1
    share, z_earlier = forest.share[node], path.z[earlier]
    z = z_earlier * share
    path.node[depth], path.earlier[depth], path.z[depth] = node, earlier, z
    for row in range(o.shape[1]):
        o[depth, row] = o[earlier, row] * abs(path.left[depth - 1, row] - side)
    for point in range(len(points)):
        t = points[point]
        scale = 1 / (z_earlier * (1 - t) + t)
        if_passes, if_fails = (z * (1 - t) + t) * scale, z * (1 - t) * scale
        for row in range(o.shape[1]):
            factor = if_fails if o[earlier, row] else share
            product[depth, point, row] = product[depth - 1, point, row] * (if_passes if o[depth, row] else factor)


@inner
def _ascend(forest: Forest, path: _Path, depth: int, is_first: bool, points: Any, weights: Any, out: Any) -> None:
    """Credit the edge into a finished node, and hand the node's sum to its parent."""
    o, below, node, earlier = path.o, path.below, path.node[depth], path.earlier[depth]
    feature, z, z_earlier = forest.feature[path.node[depth - 1]], path.z[depth], path.z[earlier]
    sums, value = (path.product, forest.value[node]) if forest.feature[node] < 0 else (below, 1.0)
    for point in range(len(points)):
        t, weight = points[point], weights[point]
        credited = (1 - z_earlier) / (z_earlier * (1 - t) + t)
        if_passes, if_fails = weight * ((1 - z) / (z * (1 - t) + t) - credited), weight * (-1 / (1 - t) - credited)
        for row in range(o.shape[1]):
            total = value * sums[depth, point, row]
            credit = if_fails * o[earlier, row]
            out[feature, row] += total * (if_passes if o[depth, row] else credit)
            below[depth - 1, point, row] = total if is_first else total + below[depth - 1, point, row]
