"""Looking into a fitted model."""

from jaxboost.explain.shap import shap_values
from jaxboost.explain.summaries import importances, trees_table

__all__ = ["importances", "shap_values", "trees_table"]
