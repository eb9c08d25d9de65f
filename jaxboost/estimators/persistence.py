"""Estimators in pickles, which keep the user's functions, and in model files, which hold no code."""

import inspect
import numbers

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from jaxboost.choice import Choice
from jaxboost.config import Config
from jaxboost.estimators.side_columns import SideColumns
from jaxboost.formats.saved import Contents
from jaxboost.formats.values import Codec
from jaxboost.model.model import Model
from jaxboost.model.pickling import ByValue, Unsaved, unwrapped

_CODEC = Codec([Config, Choice, SideColumns])
_PICKLED_AS_THEY_ARE = (type(None), str, numbers.Number, np.ndarray, Model)


class Persistent(BaseEstimator):
    """An estimator whose pickle opens and predicts in a process that lacks the functions it was given."""

    def __getstate__(self) -> dict[str, object]:
        state = super().__getstate__()
        return {name: x if isinstance(x, _PICKLED_AS_THEY_ARE) else ByValue(x) for name, x in state.items()}

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__({name: unwrapped(entry) for name, entry in state.items()})


def contents_of(estimator: BaseEstimator) -> Contents:
    """What a model file holds of a fitted estimator. A setting that is code becomes an `Unsaved`."""
    kind = type(estimator)
    if _estimators().get(kind.__name__) is not kind:
        raise TypeError(
            f"save takes only jaxboost's own estimators, but got a {kind.__name__}, which a file without code cannot "
            "hold. Pickle it, or save the estimator or the model_ inside it."
        )
    check_is_fitted(estimator)
    settings = estimator.get_params(deep=False)
    fitted = {name: _CODEC.encode(value) for name, value in vars(estimator).items() if name not in settings}
    description = {
        "class": kind.__name__,
        "settings": {name: _CODEC.encode(value) for name, value in settings.items()},
        # That leaves out `model_`, and the objects that scikit-learn attaches.
        "fitted": {name: entry for name, entry in fitted.items() if not isinstance(_CODEC.decode(entry), Unsaved)},
    }
    return Contents(estimator.model_, description)


def restored(contents: Contents) -> BaseEstimator:
    """The inverse of `contents_of`."""
    model, description = contents
    assert description is not None
    estimator = _estimators()[description["class"]]()
    for name, entry in (description["settings"] | description["fitted"]).items():
        if inspect.isroutine(inspect.getattr_static(estimator, name, None)):
            raise ValueError(f"{name!r} is no setting or fitted attribute.")
        setattr(estimator, name, _CODEC.decode(entry))
    estimator.model_ = model
    return estimator


def _estimators() -> dict[str, type[BaseEstimator]]:
    """This package's estimators by name. Importing this module has imported them all."""
    found: dict[str, type[BaseEstimator]] = {}
    kinds = [Persistent]
    for kind in kinds:  # the list grows as it is read
        kinds += kind.__subclasses__()
        if kind.__module__.startswith(f"{__package__}."):
            found[kind.__name__] = kind
    return found
