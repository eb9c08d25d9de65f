"""The rules, a file each; and the types that a rule of the user's is given."""

from jaxboost.boosting.rule import Rows, Rule, TreeLeaves

__all__ = ["Rows", "Rule", "TreeLeaves"]
