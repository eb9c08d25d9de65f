"""Gradient boosting in JAX: write the loss, and nothing else."""

import importlib
from typing import Any

from jaxboost.formats.pickles import register_old_modules as _register_old_modules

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

__all__ = sorted([*_HOMES, *_MODULES])

_register_old_modules()


def __getattr__(name: str) -> Any:
    """A name loads its module on first use, so that a program pays only for what it calls."""
    if name in _MODULES:
        return importlib.import_module(f"jaxboost.{_MODULES[name]}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"jaxboost.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'jaxboost' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
