"""Models for other libraries' runtimes. What a format cannot hold is an error, and then no file is written."""

import os
from collections.abc import Hashable
from typing import Any

import numpy as np

from jaxboost.data import records
from jaxboost.data.schema import labels
from jaxboost.formats import xgboost_json
from jaxboost.formats.files import write_atomically
from jaxboost.formats.portable import codes, portable_nodes
from jaxboost.model.model import Model, as_model
from jaxboost.model.recode import unordered

__all__ = ["category_codes", "inputs", "to_onnx", "to_xgboost"]


def to_xgboost(model: Model, path: str | os.PathLike, *, recode: bool = True) -> None:
    """Write XGBoost's JSON model, which XGBoost, treelite and the `shap` package read. Name the file *.json.

    The exported model computes in float32: a row goes left when `float32(x) <= float32(threshold)`. It carries the
    links "identity", "sigmoid", "exp" and "softmax".

    Args:
        model: A fitted model.
        path: The file to write.
        recode: Store the categories of a frame's columns, so that XGBoost takes frames. treelite refuses a file that
            has them. Without them XGBoost trusts a frame's own codes, so give it only what `inputs` returns.
    """
    model = unordered(as_model(model))
    if os.fspath(path).lower().endswith(".ubj"):
        raise ValueError("XGBoost would read a *.ubj file as binary JSON, but this writes text. Name the file *.json.")
    write_atomically(path, xgboost_json.serialize(model, portable_nodes(model), recode))


def to_onnx(model: Model, path: str | os.PathLike) -> None:
    """Write an ONNX model that computes in float64 and carries every named link. Needs the `onnx` package.

    Its input "X" is (rows, features) float64. Its outputs "prediction" and "raw" are those of `Model.predict` and
    `Model.predict_raw`. A model with categorical splits needs onnxruntime 1.23.2 or later.
    """
    from jaxboost.formats import onnx_graph

    model = unordered(as_model(model))
    write_atomically(path, onnx_graph.serialize(model, portable_nodes(model)))


def category_codes(model: Model) -> dict[str, dict[Hashable, int]]:
    """For each categorical column, the number that an exported model takes in place of each category.

    Small whole numbers stand for themselves. Other categories are numbered from 0.
    """
    model = unordered(as_model(model))
    return {
        name: dict(zip(column.categories, codes(column).tolist(), strict=True))
        for name, column in zip(labels(model.columns), model.columns, strict=True)
        if column.kind == "category"
    }


def inputs(model: Model, X: Any) -> np.ndarray:
    """(rows, features) float64: X as an exported model takes it.

    Columns come in the model's order, categories as their codes, and missing values and unseen categories as NaN.
    """
    model = unordered(as_model(model))
    table = records.read(X, model.columns)
    matrix = np.array(table.block(0, table.n_rows), np.float64)
    for values, column in zip(matrix.T, model.columns, strict=True):
        if column.kind == "category":
            is_present = ~np.isnan(values)
            values[is_present] = codes(column)[values[is_present].astype(int)]
    return matrix
