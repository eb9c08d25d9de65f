"""Columns that a fit was given, and that nothing in it reads."""

import inspect
from collections.abc import Callable, Collection, Mapping

from jaxboost.data.arrays import Array
from jaxboost.data.dataset import Dataset
from jaxboost.data.messages import warn
from jaxboost.losses.formula import taken_names
from jaxboost.losses.links import named_arguments
from jaxboost.losses.loss import Loss
from jaxboost.losses.supplied import supplied_names


def warn_if_unread(
    loss: Loss, data: Dataset, *, read_elsewhere: Collection[str] = (), splits_groups: bool = False
) -> None:
    """Warn if a `checked` data set's `extra` or `groups` can have no effect.

    Spare columns beside one that is read are fine, unless the loss falls back on a default: then one may be misspelled.

    Args:
        loss: The loss of the fit.
        data: Its training data.
        read_elsewhere: The extra columns that something other than the loss reads.
        splits_groups: Whether the fit makes folds of whole groups.
    """
    read = read_names(loss, data.extra).union(read_elsewhere)
    unread = [name for name in data.extra if name not in read]
    defaulted = _optional_names(loss.fn) - {*data.extra, *(loss.params or ()), "where", "weight", *supplied_names(loss)}
    if unread and (defaulted or len(unread) == len(data.extra)):
        hint = f"It also takes {sorted(defaulted)}. " if defaulted else ""
        warn(
            f"The loss takes none of the extra columns {unread}, so they have no effect. A column reaches the loss's "
            f"argument of the same name. {hint}An exposure belongs in the offset, as its logarithm."
        )
    if data.groups is not None and loss.over != "group" and data.mesh is None and not splits_groups:
        warn(
            f"groups has no effect, because the loss is over={loss.over!r}. To give the loss one group at a time, use "
            "a ranking loss or Loss(fn, over='group'). Otherwise leave groups out."
        )


def read_names(loss: Loss, extra: Mapping[str, Array]) -> set[str]:
    """The extra columns that the loss, its curvature, its domain or its inverse link takes."""
    if not extra:
        return set()
    names = set(taken_names(loss.fn, 2, extra))
    names.update(named_arguments(loss.inverse_link).keys() & extra.keys())
    if loss.curvature is not None:
        names.update(taken_names(loss.curvature, 2, extra))
    if loss.domain is not None:
        names.update(taken_names(loss.domain.holds, 1, extra))
    return names


def _optional_names(fn: Callable) -> set[str]:
    """The parameters after `raw` and `y` that have defaults."""
    parameters = list(inspect.signature(fn).parameters.values())[2:]
    return {parameter.name for parameter in parameters if parameter.default is not parameter.empty}
