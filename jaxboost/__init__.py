"""Gradient boosting in JAX: write the loss, and nothing else."""

import importlib
from typing import Any

from jaxboost import losses
from jaxboost.boosting.fit import fit, init, refit, step
from jaxboost.choice import Choice
from jaxboost.config import Config
from jaxboost.data.dataset import Dataset, dataset
from jaxboost.explain import importances, plot, shap_values, trees_table
from jaxboost.formats import export
from jaxboost.formats.pickles import register_old_modules as _register_old_modules
from jaxboost.formats.saved import load, save
from jaxboost.losses import Domain, Loss, derivatives
from jaxboost.model.model import Model
from jaxboost.model.tree import Level, Tree

_ESTIMATORS = ("JaxBoostClassifier", "JaxBoostDistributionRegressor", "JaxBoostRanker", "JaxBoostRegressor")

__all__ = [
    "Choice",
    "Config",
    "Dataset",
    "Domain",
    "Level",
    "Loss",
    "Model",
    "Tree",
    "dataset",
    "derivatives",
    "export",
    "fit",
    "importances",
    "init",
    "load",
    "losses",
    "plot",
    "refit",
    "save",
    "shap_values",
    "step",
    "trees_table",
]
__all__ += _ESTIMATORS

_register_old_modules()


def __getattr__(name: str) -> Any:
    """scikit-learn takes a second to import, so the estimators load on first use."""
    if name in _ESTIMATORS:
        return getattr(importlib.import_module("jaxboost.estimators"), name)
    raise AttributeError(f"module 'jaxboost' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
