"""A `Model` from XGBoost's own. `xgboost_json.py` describes the format's conventions."""

import itertools
import json
import os
import pathlib
from collections.abc import Hashable
from typing import TypeAlias

import numpy as np

from jaxboost.config import MAX_BINS, MAX_FEATURES, MAX_OUTPUTS
from jaxboost.data.messages import warn
from jaxboost.data.schema import Column, Schema
from jaxboost.formats import ubjson
from jaxboost.formats.foreign import (
    LEAF,
    NodeList,
    Unsupported,
    assemble,
    reading,
    require_few_categories,
    with_classes,
)
from jaxboost.model.model import Model

_Json: TypeAlias = dict

_OBJECTIVES_BY_LINK = {
    "identity": (
        *("reg:squarederror", "reg:linear", "reg:squaredlogerror", "reg:pseudohubererror", "reg:absoluteerror"),
        *("reg:quantileerror", "binary:logitraw", "rank:pairwise", "rank:ndcg", "rank:map"),
    ),
    "sigmoid": ("binary:logistic", "reg:logistic"),
    "exp": ("count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "survival:aft"),
    "softmax": ("multi:softprob", "multi:softmax"),
}
_LINKS = {objective: link for link, objectives in _OBJECTIVES_BY_LINK.items() for objective in objectives}
# The versions of XGBoost from which it
_FIRST_WITH_CATEGORIES = [3, 1]  # stores the categories of a frame,
_FIRST_WITH_UNICODE = [3, 4]  # stores those outside ASCII whole,
_FIRST_WITH_SORTING = [3, 4]  # and sorts the predictions of several quantiles.
_LEAST_CODES = 1024  # of a categorical column whose categories the model does not hold


def from_xgboost(source: str | os.PathLike | object) -> Model:
    """A model that predicts what one of XGBoost's does. Reading a file does not need XGBoost.

    Args:
        source: A file that `save_model` wrote, as JSON or UBJSON; a `Booster`; or a fitted estimator such as
            `XGBRegressor`. As in XGBoost, only an estimator stops at the best round of early stopping.

    Raises:
        ValueError: If the file is damaged, or the model has something that cannot be represented.
    """
    if isinstance(source, str | os.PathLike):
        content = pathlib.Path(source).read_bytes()
        with reading(f"{os.fspath(source)!r}, read as an XGBoost model in JSON or UBJSON,"):
            is_text = content.lstrip(b"{ \t\r\n").startswith(b'"')
            return _model(json.loads(content, strict=False) if is_text else ubjson.loads(content))
    booster = source
    if hasattr(source, "get_booster"):
        missing = getattr(source, "missing", None)
        if missing is not None and not np.isnan(missing):
            raise Unsupported(f"missing={missing!r}", "Pass get_booster(), and replace that value with NaN in X.")
        booster = source.get_booster()
        if (best := booster.attr("best_iteration")) is not None:
            booster = booster[: int(best) + 1]
    if not hasattr(booster, "save_raw"):
        raise TypeError(f"from_xgboost takes a path, a Booster or an XGBoost estimator, not a {type(source).__name__}.")
    return with_classes(_model(ubjson.loads(bytes(booster.save_raw("ubj")))), source)


def _model(document: _Json) -> Model:
    learner = document["learner"]
    booster = learner["gradient_booster"]
    if booster["name"] == "gblinear":
        raise Unsupported("the booster 'gblinear'", "Only trees can be imported.")
    objective = learner["objective"]["name"]
    if objective not in _LINKS:
        raise Unsupported(
            f"the objective {objective!r}",
            "To import its raw scores, call booster.set_param('objective', 'reg:squarederror') first.",
        )
    forest = booster.get("gbtree", booster)["model"]  # DART wraps it, up to version 3.2
    weights = booster.get("weight_drop") or forest.get("weight_drop") or [1] * len(forest["trees"])
    trees = [_tree(tree, weight) for tree, weight in zip(forest["trees"], weights, strict=True)]

    settings = learner["learner_model_param"]
    n_outputs = max(1, int(settings["num_class"]), int(settings.get("num_target", 1)))
    if n_outputs > MAX_OUTPUTS or int(settings["num_feature"]) > MAX_FEATURES:
        raise Unsupported(f"over {MAX_OUTPUTS} outputs or {MAX_FEATURES} features", "Train a smaller one.")
    trees_in_round = 1 if any(tree.values.ndim > 1 for tree in trees) else n_outputs
    # With `num_parallel_tree`, a round has several trees for each output. Here each is a round of its own.
    by_output: list[list[NodeList]] = [[] for _ in range(trees_in_round)]
    for tree, output in zip(trees, forest["tree_info"], strict=True):
        by_output[output].append(tree)
    in_order = list(itertools.chain.from_iterable(zip(*by_output, strict=True)))
    link = _LINKS[objective]
    intercept = np.broadcast_to(_base_margin(settings["base_score"], link), n_outputs).squeeze()
    if objective == "reg:quantileerror" and n_outputs > 1 and document["version"] >= _FIRST_WITH_SORTING:
        link = "sort"
    return assemble(in_order, trees_in_round, intercept, link, _columns(document, forest, trees))


def _base_margin(base_score: str, link: str) -> np.ndarray:
    """The base score is a prediction, except for softmax. It is one number or, from version 3.1, a list."""
    score = np.array(base_score.strip("[]").split(","), np.float32).astype(np.float64)
    if link == "sigmoid":
        return np.log(score) - np.log1p(-score)
    return np.log(score) if link == "exp" else score


def _floats(values: list[float]) -> np.ndarray:
    return np.array(values, np.float32).astype(np.float64)


def _tree(tree: _Json, weight: float) -> NodeList:
    children = np.array([tree["left_children"], tree["right_children"]], np.int64).T
    is_leaf = children[:, 0] == LEAF
    conditions = _floats(tree["split_conditions"])
    values = conditions
    if (width := int(tree["tree_param"]["size_leaf_vector"])) > 1:
        if "leaf_weights" not in tree:
            raise Unsupported("vector leaves from before XGBoost 3.2", "They have no covers. Train it again.")
        values = _floats(tree["leaf_weights"]).reshape(-1, width)[np.where(is_leaf, children[:, 1], 0)]
    children[is_leaf] = LEAF
    missing_left = np.array(tree["default_left"], bool)
    listed = np.array(tree.get("categories", []), np.int64)
    spans = (tree.get(f"categories_{name}", []) for name in ("nodes", "segments", "sizes"))
    left_sets = {node: listed[start : start + size] for node, start, size in zip(*spans, strict=True)}
    # Listed categories go right in XGBoost, and left here.
    swapped = list(left_sets)
    children[swapped] = children[swapped, ::-1]
    missing_left[swapped] ^= True
    threshold = _highest_below(conditions)
    threshold[swapped] = 0
    return NodeList(
        children=children,
        feature=np.array(tree["split_indices"], np.int64),
        threshold=threshold,
        missing_left=missing_left,
        gain=_floats(tree["loss_changes"]) / 2,  # XGBoost leaves out the gain's ½
        cover=_floats(tree["sum_hessian"]),
        values=values * np.float32(weight),
        left_sets=left_sets,
    )


def _highest_below(conditions: np.ndarray) -> np.ndarray:
    """The highest float64 x for which XGBoost finds `float32(x) < condition`."""
    with np.errstate(over="ignore"):
        below = np.nextafter(conditions.astype(np.float32), np.float32(-np.inf))
        midpoint = (below + conditions) / 2
        return np.where(midpoint.astype(np.float32) < conditions, midpoint, np.nextafter(midpoint, -np.inf))


def _columns(document: _Json, forest: _Json, trees: list[NodeList]) -> Schema:
    learner = document["learner"]
    n_features = int(learner["learner_model_param"]["num_feature"])
    names = learner.get("feature_names") or [None] * n_features
    encodings = forest.get("cats", {}).get("enc") or [{"values": []}] * n_features
    highest_code = {feature: 0 for feature, kind in enumerate(learner.get("feature_types", [])) if kind == "c"}
    for tree in trees:
        for node, members in tree.left_sets.items():
            feature = int(tree.feature[node])
            highest_code[feature] = max(highest_code.get(feature, 0), int(members.max(initial=0)))
    if highest_code and names[0] is not None and document["version"] < _FIRST_WITH_CATEGORIES:
        warn(
            "Before version 3.1, XGBoost did not store the categories of a frame. Give the imported model their codes, "
            "as column.cat.codes had them in training, with NaN for a missing value."
        )
    columns = []
    for feature, (name, encoding) in enumerate(zip(names, encodings, strict=True)):
        if encoding["values"]:
            columns.append(Column(name, "category", _categories(encoding, document["version"])))
        elif feature in highest_code:
            columns.append(_column_of_codes(name, highest_code[feature]))
        else:
            columns.append(Column(name))
    return tuple(columns)


def _categories(encoding: _Json, version: list[int]) -> tuple[Hashable, ...]:
    """Numbers are listed. Text is UTF-8 bytes, and where each category starts in them."""
    categories = encoding["values"]
    if "offsets" in encoding:
        text = bytes(byte % 256 for byte in encoding["values"])
        if not text.isascii() and version < _FIRST_WITH_UNICODE:
            raise Unsupported("categories outside ASCII", "XGBoost cut them short before version 3.4. Train it again.")
        categories = [text[start:stop].decode() for start, stop in itertools.pairwise(encoding["offsets"])]
    require_few_categories(len(categories))
    return tuple(categories)


def _column_of_codes(name: str | None, highest_listed: int) -> Column:
    """The model does not tell how many codes there are, and one that no split lists is not a missing value there.

    So the column gets far more codes than the splits show, and warns if yet higher ones are common.
    """
    require_few_categories(highest_listed + 1)
    count = min(MAX_BINS, max(_LEAST_CODES, 2 * highest_listed))
    return Column(name, "category", tuple(range(count)), unseen_share=0.0)
