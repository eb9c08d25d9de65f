"""Looking into a fitted model."""

from jaxboost.explain.explanation import shap_explanation
from jaxboost.explain.shap import shap_interactions, shap_values
from jaxboost.explain.summaries import importances, trees_table

__all__ = ["importances", "shap_explanation", "shap_interactions", "shap_values", "trees_table"]
