"""Making a `Loss` from a function, a `Loss` or a name, given a table of built-ins.

`multi_target` is a built-in that itself takes a name, so this lies below `vector.py`. `catalog.py` has the whole table.
"""

import dataclasses
import difflib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from jaxboost.losses import binary, counts, distributions, ranking, regression, survival
from jaxboost.losses.loss import Loss, LossLike

BuiltIns = dict[str, Callable[..., Loss]]

# The public functions of every family but `vector.py`.
BUILT_INS: BuiltIns = {
    name: function
    for family in (regression, counts, binary, survival, ranking, distributions)
    for name, function in inspect.getmembers(family, inspect.isfunction)
    if function.__module__ == family.__name__ and not name.startswith("_")
}
# Other libraries' names whose spelling is far from ours, or closest to the wrong one.
_KNOWN_AS = {
    "squared": ("mse", "rmse", "l2", "regression", "squarederror", "squared_error"),
    "absolute": ("mae", "l1", "regression_l1"),
    "logistic": ("binary", "logloss", "log_loss", "cross_entropy"),
    "softmax": ("multiclass", "softprob"),
    "lambdarank": ("ndcg", "map"),
    "quantile": ("pinball",),
}
_LEAST_SIMILARITY = 0.7  # of a suggestion, as difflib measures it


def find(built_ins: BuiltIns, loss: LossLike) -> Callable[..., Loss] | None:
    """The function that makes the built-in, if `loss` is that function or its name."""
    if not isinstance(loss, str):
        return next((function for function in built_ins.values() if function is loss), None)
    if loss not in built_ins:
        raise ValueError(f"There is no built-in loss named {loss!r}. {_suggestion(built_ins, loss)}")
    return built_ins[loss]


def resolve(built_ins: BuiltIns, loss: LossLike, params: Mapping[str, Any], sizes: Mapping[str, int]) -> Loss:
    """The `Loss` that `loss` stands for. `catalog.as_loss` describes the arguments."""
    make = find(built_ins, loss)
    if make is not None:
        return _call_built_in(make, params, sizes)
    if not isinstance(loss, Loss):
        loss = Loss(loss)  # type: ignore[arg-type]  # `find` has dealt with every name
    if not params:
        return loss
    return dataclasses.replace(loss, params={**(loss.params or {}), **params})


def _call_built_in(make: Callable[..., Loss], params: Mapping[str, Any], sizes: Mapping[str, int]) -> Loss:
    signature = inspect.signature(make)
    arguments = {name: size for name, size in sizes.items() if name in signature.parameters}
    arguments.update(params)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        call = f"jaxboost.losses.{make.__name__}({', '.join(signature.parameters)})"
        raise TypeError(f"This built-in needs arguments that fit {call}: {error}.") from None
    return make(**arguments)


def _suggestion(built_ins: BuiltIns, name: str) -> str:
    our_name = {ours: ours for ours in built_ins}
    for ours, others in _KNOWN_AS.items():
        our_name.update(dict.fromkeys(others, ours))
    without_task = name.lower().rpartition(":")[2]  # XGBoost's names are "task:loss"
    closest = difflib.get_close_matches(without_task, our_name, n=1, cutoff=_LEAST_SIMILARITY)
    if closest:
        return f"Did you mean {our_name[closest[0]]!r}?"
    return f"There are: {', '.join(sorted(built_ins))}."
