"""What to write instead of XGBoost's and LightGBM's argument names. They are explained, and never accepted."""

import functools
from collections.abc import Callable, Iterable
from typing import TypeVar, cast

Method = TypeVar("Method", bound=Callable)

_INSTEAD = {
    "objective": "loss",
    "eta": "learning_rate",
    "num_boost_round num_iterations": "n_estimators",
    "num_leaves": "max_leaves, and raise max_depth",
    "max_bin": "max_bins",
    "gamma min_split_loss min_split_gain": "leaf_penalty, at half the value",
    "min_child_samples min_data_in_leaf": "min_child_weight, which sums curvature and does not count rows",
    "scale_pos_weight is_unbalance": "the classifier's class_weight, as in {1: 5.0} or 'balanced'",
    "base_score": "intercept, which is a raw score",
    "enable_categorical categorical_feature": "the estimator's categorical; text and category columns need nothing",
    "base_margin init_score": "offset, or the estimator's offset_column",
    "eval_set": "X_val and y_val",
    "eval_metric metric feval": "the estimator's eval_metric",
    "qid group": "groups, an id for each row",
    "xgb_model": "init_model",
}
_HINTS = {name: instead for names, instead in _INSTEAD.items() for name in names.split()}


def refuse_foreign(unknown: Iterable[str], error: type[Exception] = TypeError) -> None:
    """Raise if any of these unknown arguments has a counterpart. Others are left to the usual error."""
    if hints := [f"Instead of {name}, use {_HINTS[name]}." for name in sorted(unknown) if name in _HINTS]:
        raise error(" ".join(["jaxboost does not take XGBoost's or LightGBM's names.", *hints]))


def explains_foreign(method: Method) -> Method:
    """`method` with those hints. It keeps its signature, from which scikit-learn learns what to route."""

    @functools.wraps(method)
    def checked(*args: object, **named: object) -> object:
        refuse_foreign(named)
        return method(*args, **named)

    return cast(Method, checked)
