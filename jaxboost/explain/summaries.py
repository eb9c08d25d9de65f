"""A model's trees, summed up by feature or listed node by node."""

from typing import Any, Literal

import numpy as np

from jaxboost.data.schema import labels
from jaxboost.model.model import Model, as_model
from jaxboost.model.nodes import Nodes
from jaxboost.model.text import condition

Kind = Literal["gain", "cover", "count"]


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
    nodes, names = model.nodes(), labels(model.columns)
    order = np.argsort(nodes.tree, kind="stable")
    number = np.empty_like(order)
    number[order] = np.arange(len(order)) - np.searchsorted(nodes.tree[order], nodes.tree[order])
    is_vector = nodes.values.shape[1] > 1
    trees_in_round = 1 if is_vector else nodes.n_outputs

    def describe(node: int) -> dict[str, Any]:
        tree, feature = int(nodes.tree[node]), nodes.feature[node]
        row: dict[str, Any] = {"round": tree // trees_in_round, "output": None if is_vector else tree % trees_in_round}
        row.update(node=int(number[node]), depth=int(nodes.depth[node]), cover=float(nodes.cover[node]))
        if feature < 0:
            return row | {"value": nodes.values[node].tolist() if is_vector else nodes.values[node].item()}
        row["left"], row["right"] = number[nodes.children[node]].tolist()
        row.update(feature=names[feature], condition=f"{names[feature]} {brief_condition(nodes, node)}")
        row.update(missing="left" if nodes.missing_left[node] else "right", gain=float(nodes.gain[node]))
        if nodes.categorical[node]:
            return row | {"categories": _left_labels(nodes, node)}
        return row | {"threshold": float(nodes.threshold[node]) + model.columns[feature].origin}

    rows = [describe(node) for node in order.tolist()]
    return {name: [row.get(name) for row in rows] for name in _TABLE_COLUMNS}


_TABLE_COLUMNS = (
    *("round", "output", "node", "depth", "left", "right"),
    *("feature", "condition", "threshold", "categories", "missing", "gain", "cover", "value"),
)


def brief_condition(nodes: Nodes, node: int, most_categories: int = 8) -> str:
    """What sends a row left at a split, as the words that follow the feature's name."""
    if nodes.threshold[node] == np.inf and not nodes.missing_left[node]:
        return "is not missing"
    return condition(nodes, node, most_categories=most_categories, rounded=True)


def _left_labels(nodes: Nodes, node: int) -> list[str]:
    categories = nodes.columns[nodes.feature[node]].categories
    return [str(categories[code]) for code in nodes.left_categories(node).tolist()]
