"""Large sets of categories in an ONNX graph.

`TreeEnsemble` lists a set's members at every split that uses it, and onnxruntime compares a value with one after
another. So the graph looks each large set up once in a table of bits, and the trees split on the 0 or 1 that it finds.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from jaxboost.formats.portable import codes, listed_codes
from jaxboost.model.nodes import Nodes

_MOST_LISTED = 64  # members of a set that a split lists itself


class LookedUp(NamedTuple):
    """Nodes whose splits on large sets are on numbers, and the steps that make their "features" from "X"."""

    nodes: Nodes
    steps: list[NodeProto]


def constant(name: str, value: np.ndarray) -> NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))


def look_up_large_sets(nodes: Nodes) -> LookedUp:
    listed = listed_codes(nodes)
    examples, test_of_split = nodes.category_tests()
    is_large = np.array([len(listed[node]) > _MOST_LISTED for node in examples.tolist()], bool)
    steps = []
    parts = ["X"]
    for feature in np.unique(nodes.feature[examples[is_large]]).tolist():
        own = examples[is_large & (nodes.feature[examples] == feature)]
        table = np.zeros((len(own), codes(nodes.columns[feature]).max() + 2), bool)  # the last code is any other
        for goes_right, node in zip(table, own.tolist(), strict=True):
            goes_right[listed[node]] = True
            goes_right ^= ~nodes.missing_left[node]
        parts.append(f"sets_of_{feature}")
        steps += _table_row(parts[-1], feature, table.shape[1] - 1)
        steps += _bits(parts[-1], table)
    steps.append(helper.make_node("Concat", parts, ["features"], axis=1))

    is_moved = is_large[test_of_split]
    moved = np.flatnonzero(nodes.categorical)[is_moved]
    feature = nodes.feature.copy()
    categorical = nodes.categorical.copy()
    feature[moved] = len(nodes.columns) + np.cumsum(is_large)[test_of_split[is_moved]] - 1
    categorical[moved] = False  # their threshold is 0 already
    return LookedUp(dataclasses.replace(nodes, feature=feature, categorical=categorical), steps)


def _table_row(name: str, feature: int, n_codes: int) -> list[NodeProto]:
    """`name`/row: (rows,) int64, the feature's value if that is a whole number below `n_codes`, and else `n_codes`."""
    return [
        constant(f"{name}/feature", np.array(feature, np.int64)),
        constant(f"{name}/zero", np.zeros(())),
        constant(f"{name}/other", np.array(n_codes, np.float64)),
        helper.make_node("Gather", ["X", f"{name}/feature"], [f"{name}/value"], axis=1),
        helper.make_node("Floor", [f"{name}/value"], [f"{name}/floor"]),
        helper.make_node("Clip", [f"{name}/floor", f"{name}/zero", f"{name}/other"], [f"{name}/nearest"]),
        helper.make_node("Equal", [f"{name}/value", f"{name}/nearest"], [f"{name}/is_code"]),
        helper.make_node("Where", [f"{name}/is_code", f"{name}/value", f"{name}/other"], [f"{name}/code"]),
        helper.make_node("Cast", [f"{name}/code"], [f"{name}/row"], to=TensorProto.INT64),
    ]


def _bits(name: str, table: np.ndarray) -> list[NodeProto]:
    """`name`: (rows, sets) float64, which is above 0 where the (sets, codes) table is true for the row's code."""
    byte, bit = np.divmod(np.arange(len(table), dtype=np.int64), 8)
    return [
        constant(f"{name}/table", np.packbits(table, 0, "little").T),
        constant(f"{name}/byte", byte),
        constant(f"{name}/mask", (1 << bit).astype(np.uint8)),
        helper.make_node("Gather", [f"{name}/table", f"{name}/row"], [f"{name}/packed"], axis=0),
        helper.make_node("Gather", [f"{name}/packed", f"{name}/byte"], [f"{name}/bytes"], axis=1),
        helper.make_node("BitwiseAnd", [f"{name}/bytes", f"{name}/mask"], [f"{name}/bits"]),
        helper.make_node("Cast", [f"{name}/bits"], [name], to=TensorProto.DOUBLE),
    ]
