"""`fit`."""

from jaxboost.boosting.fit import fit

__all__ = ["fit"]
