"""XGBoost's JSON model.

XGBoost casts its input to float32, and goes left when `x < threshold` or when a category is not listed. Its parameters
are strings, a right child must follow its left sibling, and the `shap` package reads only scalar leaves.
"""

import json
import re
from typing import Any, NamedTuple

import numpy as np

from jaxboost.data.schema import Schema, labels
from jaxboost.formats.portable import codes, is_own_code, link_error, listed_codes, split_features
from jaxboost.model.model import Model
from jaxboost.model.nodes import Nodes
from jaxboost.model.tree import Tree

_LARGEST = np.finfo(np.float32).max
_NO_PARENT = 2**31 - 1
_INT64 = 15  # XGBoost's tag for the type of a column's categories
_VERSION = [3, 1, 0]  # of XGBoost: the first that stores the categories of a frame
_NEGLIGIBLE_SHARE = 1e-7  # of a parent's cover: about float32's precision
_MOST_LISTED = 2**26  # categories in all splits together: about 400 MB of text
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")  # all but tab and the line ends

_Json = dict[str, Any]


class _Splits(NamedTuple):
    """XGBoost's test at each node. Where it is `swapped`, XGBoost's left child is our right one."""

    threshold: np.ndarray
    default_left: np.ndarray
    swapped: np.ndarray
    listed: dict[int, np.ndarray]


class _Objective(NamedTuple):
    """An objective with the model's link, a base score, and the raw score that XGBoost makes of that."""

    settings: _Json
    base_score: float
    base_margin: float


def serialize(model: Model, nodes: Nodes, recode: bool) -> bytes:
    _check_float32(model, nodes)
    if not len(nodes.roots):  # the intercept needs a round to ride on
        nodes = Model.from_trees([Tree.leaf(np.zeros(nodes.n_outputs))], columns=model.columns).nodes()
    objective = _objective(model, nodes.n_outputs)
    # Versions of XGBoost disagree on a base score for each output, so the first round carries the intercept.
    booster = _booster(nodes, np.atleast_1d(model.intercept) - objective.base_margin)
    columns = model.columns
    has_names = any(column.name is not None for column in columns)
    has_categories = any(column.kind == "category" for column in columns)
    # A model of an array whose categories are their own codes has nothing to recode.
    if recode and has_categories and (has_names or not all(map(is_own_code, columns))):
        booster["cats"] = _recoder(columns)
    feature_types = ["c" if column.kind == "category" else "float" for column in columns]
    is_softmax = model.inverse_link == "softmax"
    learner = {
        "attributes": {},
        "feature_names": _names(columns) if has_names else [],
        "feature_types": feature_types if has_categories else [],
        "gradient_booster": {"name": "gbtree", "model": booster},
        "learner_model_param": {
            "base_score": f"[{np.float32(objective.base_score)!s}]",
            "boost_from_average": "0",
            "num_class": str(nodes.n_outputs if is_softmax else 0),
            "num_feature": str(len(columns)),
            "num_target": str(1 if is_softmax else nodes.n_outputs),
        },
        "objective": objective.settings,
    }
    document = {"learner": learner, "version": _VERSION}
    # XGBoost does not decode \u escapes.
    return json.dumps(document, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()


def _booster(nodes: Nodes, intercept: np.ndarray) -> _Json:
    trees = _trees(nodes, intercept)
    return {
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
        "iteration_indptr": list(range(0, len(trees) + 1, nodes.n_outputs)),
        "tree_info": [index % nodes.n_outputs for index in range(len(trees))],
        "trees": [tree | {"id": index} for index, tree in enumerate(trees)],
    }


def _check_float32(model: Model, nodes: Nodes) -> None:
    for feature in split_features(nodes):
        if not model.columns[feature].fits_float32:
            raise ValueError(
                f"XGBoost compares in float32, which would carry training values of column "
                f"{labels(model.columns)[feature]!r} across a threshold. Use export.to_onnx, which keeps float64; or "
                "subtract a constant from the column, or cast it to float32, and fit again."
            )
    if not np.abs(model.intercept).max() + np.abs(nodes.values).max(initial=0) < _LARGEST / 2:
        raise ValueError("The model's scores do not fit XGBoost's float32. Use export.to_onnx, or rescale the target.")


def _names(columns: Schema) -> list[str]:
    names = labels(columns)
    for name in names:
        if _CONTROL_CHARACTER.search(name):
            raise ValueError(f"XGBoost cannot read the control character in the name {name!r}. Rename that column.")
    return names


def _objective(model: Model, outputs: int) -> _Objective:
    unweighted = {"reg_loss_param": {"scale_pos_weight": "1"}}
    settings: _Json
    match model.inverse_link:
        case "identity":
            mean = float(np.float32(np.mean(model.intercept)))
            return _Objective({"name": "reg:squarederror", **unweighted}, base_score=mean, base_margin=mean)
        case "sigmoid":
            return _Objective({"name": "binary:logistic", **unweighted}, base_score=0.5, base_margin=0.0)
        case "exp":
            settings = {"name": "count:poisson", "poisson_regression_param": {"max_delta_step": "0.7"}}
            return _Objective(settings, base_score=1.0, base_margin=0.0)
        case "softmax" if outputs > 1:
            settings = {"name": "multi:softprob", "softmax_multiclass_param": {"num_class": str(outputs)}}
            return _Objective(settings, base_score=0.0, base_margin=0.0)
    raise link_error(model, "XGBoost's format")


def _splits(nodes: Nodes) -> _Splits:
    """`x <= threshold` becomes `x < the next float32`, and a set lists the codes that do not go the missing way."""
    with np.errstate(over="ignore"):
        above = np.nextafter(nodes.threshold.astype(np.float32), np.float32(np.inf))
    threshold = np.minimum(above, _LARGEST)
    # Thresholds must be finite and lists not empty. Such splits become `x < -largest`, which sends every number right.
    is_infinite = nodes.threshold == np.inf
    threshold[is_infinite] = -_LARGEST
    swapped = np.where(nodes.categorical, ~nodes.missing_left, is_infinite)
    listed = {}
    for node, members in listed_codes(nodes).items():
        if len(members):
            listed[node] = members
        else:
            threshold[node] = -_LARGEST
            swapped[node] = nodes.missing_left[node]
    return _Splits(threshold, default_left=nodes.missing_left != swapped, swapped=swapped, listed=listed)


def _trees(nodes: Nodes, intercept: np.ndarray) -> list[_Json]:
    """One tree with scalar leaves for each round and output. Those of the first round add the (outputs,) intercept."""
    splits = _splits(nodes)
    n_listed = sum(map(len, splits.listed.values())) * nodes.values.shape[1]
    if n_listed > _MOST_LISTED:
        raise ValueError(
            f"XGBoost's format lists the categories of every split, and this model's would come to {n_listed}, where "
            f"the limit is {_MOST_LISTED}. Use export.to_onnx, which stores each large set once."
        )
    trees: list[_Json] = []
    children = np.where(splits.swapped[:, None], nodes.children[:, ::-1], nodes.children).tolist()
    for root in nodes.roots.tolist():
        order = [root]
        for node in order:  # breadth first: the list grows as it is read
            order += [child for child in children[node] if child >= 0]
        structure = _structure(nodes, splits, order)
        is_leaf = nodes.feature[order] < 0
        for values in nodes.values[order].T:
            shift = intercept[len(trees)] if len(trees) < len(intercept) else 0
            weights = values + np.where(is_leaf, shift, 0)
            conditions = np.where(is_leaf, weights, splits.threshold[order])
            trees.append(structure | {"base_weights": _floats(weights), "split_conditions": _floats(conditions)})
    return trees


def _structure(nodes: Nodes, splits: _Splits, order: list[int]) -> _Json:
    """All of a tree but its thresholds and leaf values, given its nodes in XGBoost's breadth-first order."""
    is_split = nodes.feature[order] >= 0
    left = np.where(is_split, 2 * np.cumsum(is_split) - 1, -1)
    listed = {index: splits.listed[node].tolist() for index, node in enumerate(order) if node in splits.listed}
    sizes = [len(members) for members in listed.values()]
    return {
        "left_children": left.tolist(),
        "right_children": np.where(is_split, left + 1, -1).tolist(),
        "parents": [_NO_PARENT, *np.repeat(np.flatnonzero(is_split), 2).tolist()],
        "split_indices": np.maximum(nodes.feature[order], 0).tolist(),
        "split_type": [int(index in listed) for index in range(len(order))],
        "default_left": splits.default_left[order].astype(int).tolist(),
        "categories": [code for members in listed.values() for code in members],
        "categories_nodes": list(listed),
        "categories_segments": np.cumsum([0, *sizes])[:-1].tolist(),
        "categories_sizes": sizes,
        "loss_changes": _floats(2 * nodes.gain[order]),  # XGBoost leaves out the gain's ½
        "sum_hessian": _floats(_covers(nodes.cover[order], left)),
        "tree_param": {
            "num_deleted": "0",
            "num_feature": str(len(nodes.columns)),
            "num_nodes": str(len(order)),
            "size_leaf_vector": "1",
        },
    }


def _covers(cover: np.ndarray, left: np.ndarray) -> np.ndarray:
    """XGBoost's SHAP divides by covers. An empty branch gets a negligible one, which its own branches share equally."""
    if cover.all():
        return cover
    filled = cover.copy()
    filled[0] = cover[0] or 1
    for parent in np.flatnonzero(left >= 0):
        pair = slice(left[parent], left[parent] + 2)
        share = _NEGLIGIBLE_SHARE if cover[pair].any() else 0.5
        filled[pair] = np.where(cover[pair] > 0, cover[pair], filled[parent] * share)
    return filled


def _floats(values: np.ndarray) -> list[float]:
    return np.clip(values, -_LARGEST, _LARGEST).astype(np.float32).tolist()


def _recoder(columns: Schema) -> _Json:
    """The category of each code, with which XGBoost 3.1 and later recode the categorical columns of a frame."""
    encodings = []
    orders = []
    for column in columns:
        values: list[Any] = list(column.categories)
        if values and is_own_code(column):
            values = list(range(codes(column).max() + 1))
        if values and all(isinstance(value, int) and abs(value) < 2**63 for value in values):
            encodings.append({"type": _INT64, "values": values})
        else:
            values = [str(value).encode() for value in values]
            offsets = np.cumsum([0, *map(len, values)]).tolist() if values else []
            encodings.append({"offsets": offsets, "values": np.frombuffer(b"".join(values), np.int8).tolist()})
        orders.append(sorted(range(len(values)), key=values.__getitem__))
    segments = np.cumsum([0, *map(len, orders)]).tolist()
    return {"enc": encodings, "feature_segments": segments, "sorted_idx": [code for order in orders for code in order]}
