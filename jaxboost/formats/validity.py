"""What a model from a file must pass before anything uses it, and a model before it is saved."""

import typing
from collections.abc import Hashable, Sequence

import numpy as np

from jaxboost.choice import RULES
from jaxboost.data.schema import Kind, Schema
from jaxboost.model.model import Model, check_link

# What code that reads a document raises when the document's entries are not what it expects.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
_ORIGIN_LIMIT = 2**127


def check_model(model: Model) -> None:
    """Raise ValueError unless this model of NumPy arrays is sound."""
    model.nodes()
    if not (np.isfinite(model.trees.values).all() and np.isfinite(model.intercept_terms).all()):
        raise ValueError("The model's leaf values or intercept are not finite.")
    if model.rule.shape or model.rule.dtype.kind not in "iu" or not 0 <= model.rule < len(RULES):
        raise ValueError(f"The model's rule must be a position in {RULES}, but is {model.rule}.")
    if not all(isinstance(name, str) for name in (*model.history, *model.resume, *model.params)):
        raise ValueError("The names in the model's history, resume and params must be strings.")
    if model.inverse_link is not None:
        check_link(model.inverse_link)
    _check_columns(model.columns)
    if model.classes is not None and not (len(model.classes) > 1 and _are_labels(model.classes)):
        raise ValueError("The model's classes must be two or more distinct strings or numbers.")


def _check_columns(columns: Schema) -> None:
    for index, column in enumerate(columns):
        valid = (
            isinstance(column.name, str | int | None)
            and column.kind in typing.get_args(Kind)
            and isinstance(column.origin, int)
            and isinstance(column.fits_float32, bool)
            and abs(column.origin) < _ORIGIN_LIMIT
            and (column.kind == "category" or not column.categories)
            and (column.kind == "ordered") == bool(column.order)
            and _are_labels(column.categories)
            and _are_labels(column.order)
            and (column.unseen_share is None or 0 <= column.unseen_share <= 1)
        )
        if not valid:
            raise ValueError(f"Column {index} has an invalid name, kind, origin, flag, share or list of categories.")
    names = [column.name for column in columns if column.name is not None]
    if not columns or len(set(names)) < len(names):
        raise ValueError("A model must have columns, and their names must be distinct.")


def _are_labels(values: Sequence[Hashable]) -> bool:
    are_plain = all(isinstance(value, str | int | float) and value == value for value in values)
    return are_plain and len(set(values)) == len(values)
