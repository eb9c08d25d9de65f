"""Saving and loading models and estimators. scikit-learn is imported only for an estimator."""

import dataclasses
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxboost.formats import saved
from jaxboost.model.model import Model, check_link

if TYPE_CHECKING:
    from jaxboost.estimators.base import JaxBoostEstimator


def save(model: "Model | JaxBoostEstimator", path: str | os.PathLike) -> None:
    """Write a model or a fitted estimator to one file, which holds no code. An existing file is replaced atomically.

    Functions of your own are therefore not stored. Predicting needs only an inverse link, which `load` takes again.
    """
    if isinstance(model, Model):
        saved.write(saved.Contents(model), path)
    elif hasattr(model, "get_params"):
        from jaxboost.estimators import persistence

        saved.write(persistence.contents_of(model), path)
    else:
        raise TypeError(f"save takes an estimator or a Model, then a path, but got a {type(model).__name__}.")


def load(path: str | os.PathLike, *, inverse_link: str | Callable | None = None) -> Any:
    """The `Model` or the estimator that `save` wrote.

    Args:
        path: The file.
        inverse_link: Replaces the stored one. A model whose link was a function needs it for `predict`.

    Raises:
        ValueError: If the file is damaged, foreign or of a newer format.
    """
    if inverse_link is not None:
        check_link(inverse_link)
    model, estimator = saved.read(path)
    if inverse_link is not None:
        model = dataclasses.replace(model, inverse_link=inverse_link)
    if estimator is None:
        return model
    from jaxboost.estimators import persistence

    with saved.reading(path):
        return persistence.restored(saved.Contents(model, estimator))
