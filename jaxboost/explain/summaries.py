"""A model's trees, summed up by feature or listed node by node."""

from typing import Literal, NamedTuple

import numpy as np

from jaxboost.data.schema import labels
from jaxboost.model.model import Model, as_model
from jaxboost.model.nodes import Nodes
from jaxboost.model.text import condition

Kind = Literal["gain", "cover", "count"]


class _TableRow(NamedTuple):
    """One node, as `trees_table` describes it."""

    round: int
    output: int | None
    node: int
    depth: int
    left: int | None = None
    right: int | None = None
    feature: str | None = None
    condition: str | None = None
    threshold: float | None = None
    categories: list[str] | None = None
    missing: str | None = None
    gain: float | None = None
    cover: float | None = None
    value: float | list[float] | None = None


def importances(model: Model, kind: Kind = "gain") -> np.ndarray:
    """(features,) float64: the total gain, the total cover or the count of each feature's splits, over all outputs."""
    model = as_model(model)
    nodes = model.nodes()
    measures = {"gain": nodes.gain, "cover": nodes.cover, "count": np.ones_like(nodes.gain)}
    if kind not in measures:
        raise ValueError(f"kind must be 'gain', 'cover' or 'count', but is {kind!r}.")
    is_split = nodes.feature >= 0
    return np.bincount(nodes.feature[is_split], measures[kind][is_split], len(model.columns)).astype(np.float64)


def trees_table(model: Model) -> dict[str, list]:
    """Every node of the kept trees, as columns for `pandas.DataFrame` or `polars.DataFrame`.

    A cell that does not apply holds None. The columns are:

    - round, output: The tree. `output` is None for vector leaves.
    - node, depth, left, right: Nodes are numbered from 0 within a tree, level by level.
    - feature, condition: The feature's name, and as text the test that sends a row left.
    - threshold, categories: The same test as data: `x <= threshold`, or x is in the list of labels.
    - missing: "left" or "right".
    - gain, cover.
    - value: Of a leaf; a list for a vector leaf.
    """
    model = as_model(model)
    nodes = model.nodes()
    names = labels(model.columns)
    by_tree = np.argsort(nodes.tree, kind="stable")
    sorted_trees = nodes.tree[by_tree]
    number_in_tree = np.empty_like(by_tree)
    number_in_tree[by_tree] = np.arange(len(by_tree)) - np.searchsorted(sorted_trees, sorted_trees)
    rows = [_table_row(nodes, node, number_in_tree, names) for node in by_tree.tolist()]
    return {name: [getattr(row, name) for row in rows] for name in _TableRow._fields}


def _table_row(nodes: Nodes, node: int, number_in_tree: np.ndarray, names: list[str]) -> _TableRow:
    has_vector_leaves = nodes.values.shape[1] > 1
    trees_in_round = 1 if has_vector_leaves else nodes.n_outputs
    round_index, output = divmod(int(nodes.tree[node]), trees_in_round)
    row = _TableRow(
        round=round_index,
        output=None if has_vector_leaves else output,
        node=int(number_in_tree[node]),
        depth=int(nodes.depth[node]),
        cover=float(nodes.cover[node]),
    )
    feature = nodes.feature[node]
    if feature < 0:
        return row._replace(value=nodes.values[node].tolist() if has_vector_leaves else nodes.values[node].item())
    left, right = number_in_tree[nodes.children[node]].tolist()
    row = row._replace(
        left=left,
        right=right,
        feature=names[feature],
        condition=f"{names[feature]} {brief_condition(nodes, node)}",
        missing="left" if nodes.missing_left[node] else "right",
        gain=float(nodes.gain[node]),
    )
    if nodes.categorical[node]:
        return row._replace(categories=_left_labels(nodes, node))
    return row._replace(threshold=float(nodes.threshold[node]) + nodes.columns[feature].origin)


def brief_condition(nodes: Nodes, node: int, most_categories: int = 8) -> str:
    """What sends a row left at a split, as the words that follow the feature's name."""
    if nodes.threshold[node] == np.inf and not nodes.missing_left[node]:
        return "is not missing"
    return condition(nodes, node, most_categories=most_categories, rounded=True)


def _left_labels(nodes: Nodes, node: int) -> list[str]:
    categories = nodes.columns[nodes.feature[node]].categories
    return [str(categories[code]) for code in nodes.left_categories(node).tolist()]
