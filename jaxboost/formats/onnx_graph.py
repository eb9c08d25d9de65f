"""An ONNX graph in float64: a `TreeEnsemble` (ai.onnx.ml, opset 5), plus the intercept, through the link."""

import json

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from jaxboost.data.schema import labels
from jaxboost.formats.portable import codes, link_error, listed_codes
from jaxboost.model.model import Model
from jaxboost.model.nodes import Nodes

_AT_MOST, _BELOW, _MEMBER = 0, 1, 6  # TreeEnsemble's BRANCH_LEQ, BRANCH_LT and BRANCH_MEMBER


def serialize(model: Model, nodes: Nodes) -> bytes:
    shape = np.shape(model.intercept)
    steps = [
        *([_ensemble(nodes)] if (nodes.feature >= 0).any() else _zeros()),
        _constant("intercept", _constant_part(model, nodes)),
        _constant("shape", np.array([0, *shape], np.int64)),  # 0 keeps the number of rows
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
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 5)]
    proto = helper.make_model(graph, opset_imports=opsets, ir_version=10, producer_name="jaxboost")
    columns = [
        {"name": name, "categories": column.categories, "codes": codes(column).tolist()}
        for name, column in zip(labels(model.columns), model.columns, strict=True)
    ]
    helper.set_model_props(proto, {"columns": json.dumps(columns)})
    return proto.SerializeToString()


def _constant(name: str, value: np.ndarray) -> NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))


def _constant_part(model: Model, nodes: Nodes) -> np.ndarray:
    """(outputs,) the intercept plus the trees that are one leaf, which onnxruntime does not always read rightly."""
    total = np.array(model.intercept, np.float64, ndmin=1)
    np.add.at(total, nodes.output[:, None] + np.arange(nodes.values.shape[1]), nodes.values[nodes.roots])
    return total


def _zeros() -> list[NodeProto]:
    """(rows, 1) zeros, in place of an ensemble, which must have a split."""
    return [
        helper.make_node("Shape", ["X"], ["row_count"], end=1),
        _constant("width", np.ones(1, np.int64)),
        helper.make_node("Concat", ["row_count", "width"], ["column"], axis=0),
        helper.make_node("ConstantOfShape", ["column"], ["trees"], value=numpy_helper.from_array(np.zeros(1))),
    ]


def _ensemble(nodes: Nodes) -> NodeProto:
    """A leaf adds to one output, so a tree with vector leaves is written once for each."""
    is_leaf, width = nodes.feature < 0, nodes.values.shape[1]
    splits, leaves = np.flatnonzero(~is_leaf), np.flatnonzero(is_leaf)
    listed = listed_codes(nodes)
    mode, threshold = np.where(nodes.categorical, _MEMBER, _AT_MOST), nodes.threshold.copy()
    unlisted = [node for node, members in listed.items() if not len(members)]
    mode[unlisted], threshold[unlisted] = _BELOW, -np.inf  # a set may not be empty, and this is never true either
    swapped = nodes.categorical & nodes.missing_left
    branches = np.where(swapped[:, None], nodes.children[:, ::-1], nodes.children)[splits].T

    # Splits and leaves are numbered apart, one copy after another: (copies, nodes).
    rank = np.where(is_leaf, np.cumsum(is_leaf), np.cumsum(~is_leaf)) - 1
    index = rank + np.arange(width)[:, None] * np.where(is_leaf, len(leaves), len(splits))
    tensors = {
        "nodes_modes": np.tile(mode[splits].astype(np.uint8), width),
        "nodes_splits": np.tile(threshold[splits], width),
        "leaf_weights": nodes.values[leaves].T.ravel(),
    }
    if sets := [np.append(listed[node], np.nan) for node in np.flatnonzero(mode == _MEMBER).tolist()]:
        tensors["membership_values"] = np.concatenate(sets * width)
    integers = {
        "tree_roots": index[:, nodes.roots[~is_leaf[nodes.roots]]],
        "nodes_featureids": np.tile(nodes.feature[splits], width),
        "nodes_missing_value_tracks_true": np.tile((nodes.missing_left & ~swapped)[splits], width),
        "nodes_truenodeids": index[:, branches[0]],
        "nodes_falsenodeids": index[:, branches[1]],
        "nodes_trueleafs": np.tile(is_leaf[branches[0]], width),
        "nodes_falseleafs": np.tile(is_leaf[branches[1]], width),
        "leaf_targetids": nodes.output[nodes.tree[leaves]] + np.arange(width)[:, None],
    }
    attributes: dict = {name: numpy_helper.from_array(array) for name, array in tensors.items()}
    attributes |= {name: array.astype(int).ravel().tolist() for name, array in integers.items()}
    attributes["n_targets"] = nodes.n_outputs
    return helper.make_node("TreeEnsemble", ["X"], ["trees"], domain="ai.onnx.ml", **attributes)


def _link(model: Model, outputs: int) -> list[NodeProto]:
    """The steps from "raw" to "prediction". `TreeEnsemble`'s own transforms lack most links, and the intercept."""
    match model.inverse_link:
        case "identity" | "exp" | "sigmoid" | "softmax" as link:
            return [helper.make_node(link.capitalize(), ["raw"], ["prediction"])]
        case "sort":
            count = _constant("count", np.array([outputs], np.int64))
            return [count, helper.make_node("TopK", ["raw", "count"], ["prediction", "order"], largest=0)]
        case "softplus":
            steps = (helper.make_node(operator, inputs, [output]) for output, operator, *inputs in _SOFTPLUS)
            return [_constant("one", np.ones(())), *steps]
    raise link_error(model, "ONNX")


# onnxruntime has no Softplus in float64, and ONNX no log1p. This is max(raw, 0) + log(1 + e) with e = exp(-|raw|),
# where the logarithm is kept between its bounds e / (1 + e) and e, which take over as 1 + e rounds to 1.
_SOFTPLUS = (
    ("size", "Abs", "raw"),
    ("minus_size", "Neg", "size"),
    ("e", "Exp", "minus_size"),
    ("one_plus_e", "Add", "one", "e"),
    ("log", "Log", "one_plus_e"),
    ("lower", "Div", "e", "one_plus_e"),
    ("raised", "Max", "log", "lower"),
    ("log1p", "Min", "raised", "e"),
    ("positive", "Relu", "raw"),
    ("prediction", "Add", "positive", "log1p"),
)
