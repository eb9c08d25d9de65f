"""An ONNX graph in float64: a `TreeEnsemble` (ai.onnx.ml, opset 5), plus the intercept, through the link."""

import json
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from jaxboost.data.schema import labels
from jaxboost.formats.onnx_sets import constant, look_up_large_sets
from jaxboost.formats.portable import codes, link_error, listed_codes
from jaxboost.model.model import Model
from jaxboost.model.nodes import Nodes

# The modes of `TreeEnsemble`'s nodes.
_BRANCH_LEQ = 0
_BRANCH_LT = 1
_BRANCH_MEMBER = 6
# The versions of ONNX 1.16, which brought `TreeEnsemble`.
_IR_VERSION = 10
_OPSET = 21
_ML_OPSET = 5


class _Tests(NamedTuple):
    """ONNX's test at each node. A row takes the true branch if it passes.

    Attributes:
        mode: (nodes,) one of the `_BRANCH` modes.
        threshold: (nodes,).
        swapped: (nodes,) bool, whether the true branch is our right child.
        members: The codes of each `_BRANCH_MEMBER` node in turn, each set ending in NaN.
    """

    mode: np.ndarray
    threshold: np.ndarray
    swapped: np.ndarray
    members: list[np.ndarray]


def serialize(model: Model, nodes: Nodes) -> bytes:
    shape = np.shape(model.intercept)
    looked_up = look_up_large_sets(nodes)
    trees = [*looked_up.steps, _ensemble(looked_up.nodes)] if (nodes.feature >= 0).any() else _zeros()
    steps = [
        *trees,
        constant("intercept", _constant_part(model, nodes)),
        constant("shape", np.array([0, *shape], np.int64)),  # 0 keeps the number of rows
        helper.make_node("Add", ["trees", "intercept"], ["scores"]),
        helper.make_node("Reshape", ["scores", "shape"], ["raw"]),
        *_link(model, nodes.n_outputs),
    ]
    graph = helper.make_graph(
        steps,
        "jaxboost",
        [helper.make_tensor_value_info("X", TensorProto.DOUBLE, ["rows", len(model.columns)])],
        [helper.make_tensor_value_info(name, TensorProto.DOUBLE, ["rows", *shape]) for name in ("prediction", "raw")],
    )
    opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid("ai.onnx.ml", _ML_OPSET)]
    proto = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="jaxboost")
    columns = [
        {"name": name, "categories": column.categories, "codes": codes(column).tolist()}
        for name, column in zip(labels(model.columns), model.columns, strict=True)
    ]
    helper.set_model_props(proto, {"columns": json.dumps(columns)})
    return proto.SerializeToString()


def _constant_part(model: Model, nodes: Nodes) -> np.ndarray:
    """(outputs,) the intercept plus the trees that are one leaf, which onnxruntime does not always read rightly."""
    total = np.array(model.intercept, np.float64, ndmin=1)
    np.add.at(total, nodes.output[:, None] + np.arange(nodes.values.shape[1]), nodes.values[nodes.roots])
    return total


def _zeros() -> list[NodeProto]:
    """(rows, 1) zeros, in place of an ensemble, which must have a split."""
    return [
        helper.make_node("Shape", ["X"], ["row_count"], end=1),
        constant("width", np.ones(1, np.int64)),
        helper.make_node("Concat", ["row_count", "width"], ["column"], axis=0),
        helper.make_node("ConstantOfShape", ["column"], ["trees"], value=numpy_helper.from_array(np.zeros(1))),
    ]


def _tests(nodes: Nodes) -> _Tests:
    mode = np.where(nodes.categorical, _BRANCH_MEMBER, _BRANCH_LEQ)
    threshold = nodes.threshold.copy()
    members = []
    for node, listed in sorted(listed_codes(nodes).items()):
        if len(listed):
            members.append(np.append(listed, np.nan))
        else:  # a set may not be empty, and `x < -inf` is never true either
            mode[node] = _BRANCH_LT
            threshold[node] = -np.inf
    return _Tests(mode, threshold, swapped=nodes.categorical & nodes.missing_left, members=members)


def _ensemble(nodes: Nodes) -> NodeProto:
    """A leaf adds to one output, so a tree with vector leaves is written once for each."""
    copies = nodes.values.shape[1]
    is_leaf = nodes.feature < 0
    splits = np.flatnonzero(~is_leaf)
    leaves = np.flatnonzero(is_leaf)
    tests = _tests(nodes)
    if_true, if_false = np.where(tests.swapped[:, None], nodes.children[:, ::-1], nodes.children)[splits].T

    # Splits and leaves are numbered apart, one copy after another: (copies, nodes).
    rank = np.where(is_leaf, np.cumsum(is_leaf), np.cumsum(~is_leaf)) - 1
    index = rank + np.arange(copies)[:, None] * np.where(is_leaf, len(leaves), len(splits))
    tensors = {
        "nodes_modes": np.tile(tests.mode[splits].astype(np.uint8), copies),
        "nodes_splits": np.tile(tests.threshold[splits], copies),
        "leaf_weights": nodes.values[leaves].T.ravel(),
    }
    if tests.members:
        tensors["membership_values"] = np.concatenate(tests.members * copies)
    integers = {
        "tree_roots": index[:, nodes.roots[~is_leaf[nodes.roots]]],
        "nodes_featureids": np.tile(nodes.feature[splits], copies),
        "nodes_missing_value_tracks_true": np.tile((nodes.missing_left & ~tests.swapped)[splits], copies),
        "nodes_truenodeids": index[:, if_true],
        "nodes_falsenodeids": index[:, if_false],
        "nodes_trueleafs": np.tile(is_leaf[if_true], copies),
        "nodes_falseleafs": np.tile(is_leaf[if_false], copies),
        "leaf_targetids": nodes.output[nodes.tree[leaves]] + np.arange(copies)[:, None],
    }
    attributes: dict = {name: numpy_helper.from_array(array) for name, array in tensors.items()}
    attributes |= {name: array.astype(int).ravel().tolist() for name, array in integers.items()}
    attributes["n_targets"] = nodes.n_outputs
    return helper.make_node("TreeEnsemble", ["features"], ["trees"], domain="ai.onnx.ml", **attributes)


def _link(model: Model, outputs: int) -> list[NodeProto]:
    """The steps from "raw" to "prediction". `TreeEnsemble`'s own transforms lack most links, and the intercept."""
    match model.inverse_link:
        case "identity" | "exp" | "sigmoid" | "softmax" as link:
            return [helper.make_node(link.capitalize(), ["raw"], ["prediction"])]
        case "sort":
            count = constant("count", np.array([outputs], np.int64))
            return [count, helper.make_node("TopK", ["raw", "count"], ["prediction", "order"], largest=0)]
        case "softplus":
            return _softplus()
        case "expm1":
            return _expm1()
    raise link_error(model, "ONNX")


def _expm1() -> list[NodeProto]:
    """`tanh(raw / 2) (exp(raw) + 1)`. ONNX has no expm1, and `exp(raw) - 1` would lose the digits of a small score."""
    return [
        constant("one", np.ones(())),
        constant("half", np.array(0.5)),
        helper.make_node("Mul", ["raw", "half"], ["half_raw"]),
        helper.make_node("Tanh", ["half_raw"], ["tanh"]),
        helper.make_node("Exp", ["raw"], ["exp"]),
        helper.make_node("Add", ["exp", "one"], ["exp_plus_one"]),
        helper.make_node("Mul", ["tanh", "exp_plus_one"], ["prediction"]),
    ]


def _softplus() -> list[NodeProto]:
    """`max(raw, 0) + log(1 + e)` with `e = exp(-|raw|)`, as onnxruntime has no Softplus in float64.

    Nor has ONNX a log1p, so the logarithm is kept between its bounds e / (1 + e) and e, which take over as 1 + e rounds
    to 1.
    """
    return [
        constant("one", np.ones(())),
        helper.make_node("Abs", ["raw"], ["size"]),
        helper.make_node("Neg", ["size"], ["minus_size"]),
        helper.make_node("Exp", ["minus_size"], ["e"]),
        helper.make_node("Add", ["one", "e"], ["one_plus_e"]),
        helper.make_node("Log", ["one_plus_e"], ["log"]),
        helper.make_node("Div", ["e", "one_plus_e"], ["lower"]),
        helper.make_node("Max", ["log", "lower"], ["raised"]),
        helper.make_node("Min", ["raised", "e"], ["log1p"]),
        helper.make_node("Relu", ["raw"], ["positive"]),
        helper.make_node("Add", ["positive", "log1p"], ["prediction"]),
    ]
