"""SHAP values in the form that the `shap` package plots."""

from typing import TYPE_CHECKING

import numpy as np

from jaxboost.data import records
from jaxboost.data.arrays import TableLike
from jaxboost.data.schema import Column, labels
from jaxboost.explain.shap import shap_values
from jaxboost.model.model import Model, as_model
from jaxboost.model.text import printable, time_text

if TYPE_CHECKING:
    import shap


def shap_explanation(
    model: Model, X: TableLike, *, n_rounds: int | None = None, n_jobs: int | None = None
) -> "shap.Explanation":
    """`shap_values` as a `shap.Explanation`, which every plot of the `shap` package takes. Needs that package.

    With several outputs, the last axis has them: plot `explanation[:, :, k]`. Its `data` are numbers, with each
    category as its position, and its `display_data` has the categories and dates as text.
    """
    import shap

    model = as_model(model)
    table = records.read(X, model.columns)
    values = shap_values(model, table, n_rounds=n_rounds, n_jobs=n_jobs)
    data = np.array(table.block(0, table.n_rows), np.float64)
    shown = None
    if any(column.kind != "number" or column.origin for column in model.columns):
        shown = np.stack([_shown(column, seen) for column, seen in zip(model.columns, data.T, strict=True)], 1)
    output_names = None
    if values.ndim == 3:
        has_classes = model.classes is not None and len(model.classes) == values.shape[1]
        output_names = [str(name) for name in (has_classes and model.classes) or range(values.shape[1])]
    # One dollar sign is harmless, and a name must be left as it is for `explanation[:, name]` to find it.
    names = [_verbatim(name) if name.count("$") > 1 else name for name in labels(model.columns)]
    return shap.Explanation(
        values=np.moveaxis(values[..., :-1], -1, 1),
        base_values=values[..., -1],
        data=data,
        display_data=shown,
        feature_names=names,
        output_names=output_names,
    )


def _shown(column: Column, seen: np.ndarray) -> np.ndarray:
    """(rows,) objects: what to write for the values that trees see."""
    if column.kind == "number":
        return (seen + column.origin).astype(object)
    distinct, index = np.unique(seen, return_inverse=True)
    texts = []
    for value in distinct.tolist():
        if np.isnan(value):
            texts.append("missing")
        elif column.is_categorical:
            texts.append(_verbatim(str((column.order or column.categories)[int(value)])))
        else:
            texts.append(time_text(column.kind, column.origin + int(value)))
    return np.array(texts, object)[index]


def _verbatim(text: str) -> str:
    """matplotlib reads what lies between two dollar signs as a formula."""
    return printable(text).replace("$", r"\$")
