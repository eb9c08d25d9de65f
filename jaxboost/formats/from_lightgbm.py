"""A `Model` from LightGBM's text format.

The text is a header and a block for each tree, in lines of `key=values`. A tree numbers its splits and its leaves
apart, and a child is a split or `~leaf`. A row goes left if its value is at most the threshold, or if its category's
code is in a set. Other codes and missing ones go right.
"""

import json
import math
import os
import pathlib
import re
from typing import NamedTuple

import numpy as np

from jaxboost.data.cells import canonical
from jaxboost.data.messages import warn
from jaxboost.data.schema import Column, Schema, listed
from jaxboost.formats.foreign import (
    LEAF,
    NodeList,
    Unsupported,
    assemble,
    reading,
    require_few_categories,
    with_classes,
)
from jaxboost.kernels.layout import WORD_BITS
from jaxboost.model.arrays import unpack_sets
from jaxboost.model.model import Model

_OBJECTIVES_BY_LINK = {
    "identity": (
        "regression",
        "regression_l1",
        "huber",
        "fair",
        "quantile",
        "mape",
        "lambdarank",
        "rank_xendcg",
        "custom",
    ),
    "sigmoid": ("binary", "multiclassova", "cross_entropy"),
    "exp": ("poisson", "gamma", "tweedie"),
    "softmax": ("multiclass",),
    "softplus": ("cross_entropy_lambda",),
}
_LINKS = {objective: link for link, objectives in _OBJECTIVES_BY_LINK.items() for objective in objectives}
# The bits of a split's `decision_type`. Without either of the last two, NaN counts as 0.
_CATEGORICAL = 1
_DEFAULT_LEFT = 2
_ZERO_IS_MISSING = 4
_NAN_IS_MISSING = 8
_POINTS_OF_CATEGORICAL = 2
_FRAME_CATEGORIES = "\npandas_categorical:"


class _Feature(NamedTuple):
    """What the header tells of a feature's training values.

    Attributes:
        codes: Those of a categorical feature, without the rare ones. None for a number.
        highest: The highest value, if all may be codes; -1 for a constant; None if some value cannot be a code.
    """

    codes: list[int] | None
    highest: int | None


def from_lightgbm(source: str | os.PathLike | object) -> Model:
    """A model that predicts what one of LightGBM's does. Reading a file does not need LightGBM.

    Args:
        source: A file that `save_model` wrote, a `Booster`, or a fitted estimator such as `LGBMRegressor`.

    Raises:
        ValueError: If the file is damaged, or the model has something that cannot be represented.
    """
    if isinstance(source, str | os.PathLike):
        content = pathlib.Path(source).read_bytes()
        with reading(f"{os.fspath(source)!r}, read as a LightGBM model in text,"):
            return _model(content.decode().replace("\r\n", "\n"))
    booster = source.booster_ if hasattr(type(source), "booster_") else source  # type: ignore[attr-defined]
    if not hasattr(booster, "model_to_string"):
        raise TypeError(
            f"from_lightgbm takes a path, a Booster or a LightGBM estimator, not a {type(source).__name__}."
        )
    return with_classes(_model(booster.model_to_string()), source)


def _model(text: str) -> Model:
    forest, _, rest = text.partition("\nend of trees\n")
    if not text.startswith("tree\n") or "\nend of parameters\n" not in rest:
        raise ValueError("The text does not start with 'tree', or is cut short.")
    header, *blocks = map(_fields, re.split(r"\nTree=\d+\n", forest))
    if len(blocks) != len(header["tree_sizes"].split()):
        raise ValueError("The header counts another number of trees.")
    objective, *options = header.get("objective", "custom").split()
    if objective not in _LINKS or "sqrt" in options:
        raise Unsupported(f"the objective {header['objective']!r}", "Train it with another, and without reg_sqrt.")
    trees_in_round = int(header["num_tree_per_iteration"])
    scale = math.prod(float(option.removeprefix("sigmoid:")) for option in options if option.startswith("sigmoid:"))
    if "average_output" in header:  # a random forest
        scale *= trees_in_round / max(1, len(blocks))
    trees = [_tree(block, scale) for block in blocks]

    features = [_feature(info) for info in header["feature_infos"].split(" ")]
    _, has_line, frame_categories = rest.partition(_FRAME_CATEGORIES)
    categories_of = _match(features, json.loads(frame_categories if has_line else "null") or [])
    columns = _columns(header["feature_names"].split(" "), features, categories_of)
    # A frame's categories are in the order of their codes. In other columns, only some codes are categories.
    codes_of = {index: np.array(x.codes) for index, x in enumerate(features) if x.codes and index not in categories_of}
    trees = [_with_positions(tree, codes_of) for tree in trees]
    intercept = np.zeros(())  # the first round's leaves hold it
    return assemble(trees, trees_in_round, intercept, _LINKS[objective], columns)


def _fields(block: str) -> dict[str, str]:
    return {key: value for key, _, value in (line.partition("=") for line in block.split("\n"))}


def _tree(fields: dict[str, str], scale: float) -> NodeList:
    """The splits, and after them the leaves. Its sets hold codes."""
    if fields.get("is_linear", "0") != "0":
        raise Unsupported("linear trees", "Train it without linear_tree.")

    def numbers(key: str, dtype: type = np.float64) -> np.ndarray:
        return np.array(fields.get(key, "").split(), dtype)

    values = numbers("leaf_value") * scale
    n_splits = len(values) - 1
    children = np.stack([numbers("left_child", np.int64), numbers("right_child", np.int64)], 1)
    children = np.where(children < 0, n_splits + ~children, children)
    threshold = numbers("threshold")
    kind = numbers("decision_type", np.int64)
    is_categorical = (kind & _CATEGORICAL) > 0
    words = numbers("cat_threshold", np.uint32)
    boundaries = numbers("cat_boundaries", np.int64)
    left_sets = {}
    for node in np.flatnonzero(is_categorical).tolist():
        index = int(threshold[node])
        bits = words[boundaries[index] : boundaries[index + 1]]
        left_sets[node] = np.flatnonzero(unpack_sets(bits, WORD_BITS * len(bits)))

    def of_splits(array: np.ndarray) -> np.ndarray:
        return np.concatenate([array, np.zeros(len(values), array.dtype)])

    return NodeList(
        children=np.concatenate([children, np.full((len(values), 2), LEAF)]),
        feature=of_splits(numbers("split_feature", np.int64)),
        threshold=of_splits(np.where(is_categorical, 0, threshold)),
        missing_left=of_splits(_missing_left(kind, threshold) & ~is_categorical),
        gain=of_splits(numbers("split_gain") / 2),  # LightGBM leaves out the gain's ½
        cover=np.concatenate([numbers("internal_count"), numbers("leaf_count") if n_splits else np.ones(1)]),
        values=np.concatenate([np.zeros(n_splits), values]),
        left_sets=left_sets,
    )


def _missing_left(kind: np.ndarray, threshold: np.ndarray) -> np.ndarray:
    zero_left = threshold >= 0
    default_left = (kind & _DEFAULT_LEFT) > 0
    moves_zero = ((kind & (_ZERO_IS_MISSING | _CATEGORICAL)) == _ZERO_IS_MISSING) & (default_left != zero_left)
    if moves_zero.any():
        raise Unsupported("splits with zero_as_missing", "Replace the zeros with NaN, and train it without that.")
    return np.where(kind & _NAN_IS_MISSING, default_left, zero_left)


def _feature(info: str) -> _Feature:
    """From "none", "[lowest:highest]", or codes with colons between them, where -1 stands for the missing value."""
    if info == "none":
        return _Feature(None, -1)
    if not info.startswith("["):
        codes = sorted(code for code in map(int, info.split(":")) if code >= 0)
        return _Feature(codes, max(codes, default=-1))
    lowest, highest = map(float, info.strip("[]").split(":"))
    are_codes = lowest >= 0 and lowest.is_integer() and highest.is_integer()
    return _Feature(None, int(highest) if are_codes else None)


def _columns(names: list[str], features: list[_Feature], categories_of: dict[int, list]) -> Schema:
    has_names = names != [f"Column_{index}" for index in range(len(names))]
    columns = []
    for index, (name, feature) in enumerate(zip(names, features, strict=True)):
        own = tuple(map(canonical, categories_of.get(index, ())))
        require_few_categories(len(own or feature.codes or ()))
        if feature.codes is not None:
            column = Column(name if has_names else None, "category", own or tuple(feature.codes))
        else:
            column = Column(name if has_names else None, "ordered" if own else "number", order=own)
        columns.append(column)
    return tuple(columns)


def _with_positions(tree: NodeList, codes_of: dict[int, np.ndarray]) -> NodeList:
    """The tree, whose sets on these features hold positions among the ascending codes."""
    left_sets = dict(tree.left_sets)
    for node, members in tree.left_sets.items():
        if (codes := codes_of.get(int(tree.feature[node]))) is not None:
            left_sets[node] = np.flatnonzero(np.isin(codes, members))
    return tree._replace(left_sets=left_sets)


def _match(features: list[_Feature], frame_categories: list[list]) -> dict[int, list]:
    """The categories of the features that had pandas' category type.

    The text lists them in the columns' order, but does not say which columns those were: an ordered one is a number
    there, and a categorical feature may have been plain integers. So this finds the most plausible matches in order.
    """
    if not frame_categories:
        return {}
    highest = np.array([math.inf if feature.highest is None else feature.highest for feature in features])
    is_categorical = np.array([feature.codes is not None for feature in features])
    last_code = np.array([len(categories) - 1 for categories in frame_categories])[:, None]
    # (lists, features) points: most for a categorical feature, and one more if its values end at the last code.
    points = np.where(highest <= last_code, _POINTS_OF_CATEGORICAL * is_categorical + (highest == last_code), -math.inf)
    best_with = _points_before(points) + points + _points_before(points[::-1, ::-1])[::-1, ::-1]
    if best_with.max() == -math.inf:
        raise ValueError("The frame's categories fit none of the features.")
    matches = {}
    for categories, totals in zip(frame_categories, best_with, strict=True):
        candidates = np.flatnonzero(totals == totals.max()).tolist()
        if len(candidates) == 1:
            matches[candidates[0]] = categories
        else:
            warn(
                f"LightGBM does not record which column had the categories {listed(categories)}, and it could be any "
                f"at the positions {candidates}. Give the imported model that column's codes, column.cat.codes."
            )
    return matches


def _points_before(points: np.ndarray) -> np.ndarray:
    """(lists, features) the most points that the earlier lists can get from the earlier features."""
    before = np.full(points.shape, -math.inf)
    before[0] = 0
    for index in range(1, len(points)):
        before[index, 1:] = np.maximum.accumulate(before[index - 1] + points[index - 1])[:-1]
    return before
