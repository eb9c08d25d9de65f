"""Gradient boosting in JAX: write the loss, and nothing else."""

import importlib
from typing import TYPE_CHECKING

from jaxboost.formats.pickles import register_old_modules as _register_old_modules

# Type checkers and documentation tools read this block and `__all__`. A running program uses the table below.
if TYPE_CHECKING:
    from jaxboost import losses
    from jaxboost.boosting import rules
    from jaxboost.boosting.by_hand import finish, grow, init, step
    from jaxboost.boosting.refit import refit
    from jaxboost.boosting.rule import Rule
    from jaxboost.choice import Choice
    from jaxboost.config import Config
    from jaxboost.data.batches import dataset_from_batches
    from jaxboost.data.dataset import Dataset, dataset
    from jaxboost.estimators import JaxBoostClassifier, JaxBoostDistributionRegressor, JaxBoostRanker, JaxBoostRegressor
    from jaxboost.explain import importances, plot, shap_explanation, shap_interactions, shap_values, trees_table
    from jaxboost.formats import export
    from jaxboost.formats.from_lightgbm import from_lightgbm
    from jaxboost.formats.from_xgboost import from_xgboost
    from jaxboost.losses import Domain, Loss, derivatives
    from jaxboost.model.model import Model
    from jaxboost.model.tree import Level, Tree
    from jaxboost.saving import load, save
    from jaxboost.selection.cross_validation import cv
    from jaxboost.selection.fit import fit
    from jaxboost.selection.metrics import Metric

_NAMES_BY_MODULE = {
    "boosting.by_hand": ("init", "step", "finish", "grow"),
    "boosting.refit": ("refit",),
    "boosting.rule": ("Rule",),
    "choice": ("Choice",),
    "config": ("Config",),
    "data.batches": ("dataset_from_batches",),
    "data.dataset": ("Dataset", "dataset"),
    "estimators": ("JaxBoostClassifier", "JaxBoostDistributionRegressor", "JaxBoostRanker", "JaxBoostRegressor"),
    "explain": ("importances", "shap_explanation", "shap_interactions", "shap_values", "trees_table"),
    "formats.from_lightgbm": ("from_lightgbm",),
    "formats.from_xgboost": ("from_xgboost",),
    "losses": ("Domain", "Loss", "derivatives"),
    "model.model": ("Model",),
    "model.tree": ("Level", "Tree"),
    "saving": ("load", "save"),
    "selection.cross_validation": ("cv",),
    "selection.fit": ("fit",),
    "selection.metrics": ("Metric",),
}
_MODULES = {"export": "formats.export", "losses": "losses", "plot": "explain.plot", "rules": "boosting.rules"}
_HOMES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

__all__ = [
    "Choice",
    "Config",
    "Dataset",
    "Domain",
    "JaxBoostClassifier",
    "JaxBoostDistributionRegressor",
    "JaxBoostRanker",
    "JaxBoostRegressor",
    "Level",
    "Loss",
    "Metric",
    "Model",
    "Rule",
    "Tree",
    "cv",
    "dataset",
    "dataset_from_batches",
    "derivatives",
    "export",
    "finish",
    "fit",
    "from_lightgbm",
    "from_xgboost",
    "grow",
    "importances",
    "init",
    "load",
    "losses",
    "plot",
    "refit",
    "rules",
    "save",
    "shap_explanation",
    "shap_interactions",
    "shap_values",
    "step",
    "trees_table",
]

_register_old_modules()


def __getattr__(name: str) -> object:
    """A name loads its module on first use, so that a program pays only for what it calls."""
    if name in _MODULES:
        return importlib.import_module(f"jaxboost.{_MODULES[name]}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"jaxboost.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'jaxboost' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
