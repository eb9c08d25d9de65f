"""Several targets, of which some are missing in a row. The loss sees a mask, and never a NaN."""

import inspect

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.data.arrays import is_tracer
from jaxboost.data.dataset import Dataset
from jaxboost.data.rows import require_rows
from jaxboost.data.shards import hosts_of
from jaxboost.kernels.layout import Array
from jaxboost.losses.loss import Loss
from jaxboost.losses.supplied import OBSERVED, supplied_names

_NEEDS_MASK = (
    "This loss cannot leave out missing targets. jaxboost.losses.multi_target can, and so can a function that takes "
    "the mask `observed`, as in jnp.sum((raw - y) ** 2, where=observed). For any other, y must be finite"
)
_FILLER = 1  # for a column without any target: it is in the domain of most losses


def with_mask(loss: Loss, data: Dataset, y: Array, *, is_training: bool) -> tuple[Array, Array | None]:
    """The targets as the loss is to see them, and which are observed, or None if it is given no mask."""
    may_lack = y.ndim == 2 and y.shape[1] > 1 and y.dtype.kind == "f"
    is_known = not is_tracer(y) and not is_tracer(data.weight)
    if OBSERVED not in supplied_names(loss, data.extra):
        if may_lack and is_known:
            require_rows(~np.isnan(np.asarray(y)), np.asarray(y), data.weight, _NEEDS_MASK)
        return y, None
    parameter = inspect.signature(loss.fn).parameters.get(OBSERVED)
    is_optional = parameter is not None and parameter.default is None
    if not may_lack:
        return y, None if is_optional else np.ones(y.shape, bool)
    xp = np if is_known else jnp
    y = xp.asarray(y)
    observed = ~xp.isnan(y)
    is_alone = hosts_of(data.mesh).count == 1  # several processes must all trace the same loss
    if is_known and is_alone and is_optional and observed.all():
        return y, None
    is_usable = observed if data.weight is None else observed & (xp.asarray(data.weight) > 0)[:, None]
    if is_known and is_alone and is_training and not is_usable.any(0).all():
        raise ValueError(f"Column {is_usable.any(0).argmin()} of y is missing in every training row. Drop the column.")
    return xp.where(observed, y, _from_other_rows(y, is_usable)), observed


def _from_other_rows(y: Array, is_usable: Array) -> Array:
    """Each column's latest usable target. Real ones keep the loss finite, and the targets' spread as it is."""
    xp = np if isinstance(y, np.ndarray) else jnp
    row = xp.where(is_usable, xp.arange(len(y))[:, None], is_usable.argmax(0)[None])
    latest = np.maximum.accumulate(row) if xp is np else lax.cummax(row)
    return xp.where(is_usable.any(0)[None], xp.take_along_axis(y, latest, 0), _FILLER)
