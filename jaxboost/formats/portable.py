"""What both exports share: the numbers that stand for categories, and the columns that no export can split on."""

import warnings

import numpy as np

from jaxboost.data.schema import Column, labels
from jaxboost.model.arrays import unpack_sets
from jaxboost.model.model import Model
from jaxboost.model.nodes import Nodes

MAX_OWN_CODE = 2**17  # XGBoost keeps, in each split, a bit for every code up to the largest


def is_own_code(column: Column) -> bool:
    """Whether the categories are whole numbers that an exported model can take as they are."""
    return all(
        isinstance(value, int | float) and 0 <= value < MAX_OWN_CODE and value == int(value)
        for value in column.categories
    )


def codes(column: Column) -> np.ndarray:
    """(categories,) the number that an exported model takes for each category."""
    return np.array(column.categories, np.int64) if is_own_code(column) else np.arange(len(column.categories))


def split_features(nodes: Nodes) -> list[int]:
    return np.unique(nodes.feature[nodes.feature >= 0]).tolist()


def portable_nodes(model: Model) -> Nodes:
    """The model's nodes, once it is certain that a matrix of floats can drive them."""
    nodes = model.nodes()
    names = labels(model.columns)
    for feature in split_features(nodes):
        column = model.columns[feature]
        name = names[feature]
        if column.kind in ("datetime", "duration"):
            raise ValueError(
                f"The model splits on column {name!r}, a {column.kind}, but an exported model takes only floats. "
                "Turn the column into a number, such as days since a start date, and fit again."
            )
        if column.origin:
            raise ValueError(
                f"The model splits on column {name!r}, whose integers are too large for the floats that an exported "
                f"model takes. Subtract a constant such as {column.origin} from the column, and fit again."
            )
        if not is_own_code(column) and not all(isinstance(value, str) for value in column.categories):
            warnings.warn(
                f"The categories of column {name!r} are not all whole numbers from 0 to {MAX_OWN_CODE - 1}, so the "
                "exported model takes codes in their place. Make its input with export.inputs(model, X).",
                stacklevel=3,
            )
    return nodes


def listed_codes(nodes: Nodes) -> dict[int, np.ndarray]:
    """For each categorical split, the ascending codes that do not go the way of a missing value.

    Both formats send a code that a split does not list to one fixed side. Making that the missing side takes care of
    unseen categories. Splits that make the same test share one array.
    """
    splits, test = nodes.category_tests()
    codes_of = {feature: codes(nodes.columns[feature]) for feature in np.unique(nodes.feature[splits]).tolist()}
    listed = []
    for node in splits.tolist():
        code = codes_of[nodes.feature[node]]
        goes_left = unpack_sets(nodes.sets[nodes.left_set[node]], len(code))
        listed.append(np.sort(code[goes_left != nodes.missing_left[node]]))
    return dict(zip(np.flatnonzero(nodes.categorical).tolist(), map(listed.__getitem__, test), strict=True))


def link_error(model: Model, target: str) -> ValueError:
    link = model.inverse_link
    described = f"the inverse link {link!r}" if isinstance(link, str) else "a custom inverse link"
    other_format = "export.to_onnx carries it. Or export" if isinstance(link, str) else "Export"
    return ValueError(
        f"{target} cannot hold {described}. {other_format} the raw scores, with "
        'dataclasses.replace(model, inverse_link="identity"), and apply the link to them.'
    )
