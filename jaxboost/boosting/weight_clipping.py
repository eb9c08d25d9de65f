"""Weight clipping, which keeps heavy rows from drowning all others.

Default penalties count in average rows, and all rows share the units of fixed point, so very uneven weights would
leave the light rows without splits. A heavy row decides its leaf whatever its exact weight. Splits and penalties
therefore see weights clipped, just enough for the effective number of rows, Kish's `(Σw)² / Σw²`, to be a fair share
of the real one. Leaf values and losses use the true weights.
"""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.boosting.arithmetic import ratio
from jaxboost.boosting.leaves import Point
from jaxboost.boosting.run.stage import stage
from jaxboost.boosting.survey import Survey
from jaxboost.config import Config
from jaxboost.data.dataset import Dataset
from jaxboost.data.hosts import Hosts
from jaxboost.data.shards import hosts_of
from jaxboost.kernels.layout import Array

_EFFECTIVE_SHARE = 1 / 4  # log-normal weights with a σ of up to 1.2 are left alone
_LOOSER = 2.0**14  # under penalties that were given, only the resolution of fixed point calls for a cap
_BISECTIONS = 7  # among caps that are powers of two, down to 2^-128 of the heaviest weight


def clipping_of(weight: Array, data: Dataset, config: Config) -> jax.Array | None:
    """(rows,) factors for a data set's padded weights, placed as they are. None if all would be 1."""
    is_placed = data.shards is not None and not isinstance(weight, jax.core.Tracer)
    if is_placed:
        weight = np.concatenate([part.data for part in weight.addressable_shards])  # type: ignore[union-attr]
    elif not isinstance(weight, jax.core.Tracer):
        weight = np.asarray(weight)
    are_penalties_given = config.reg_lambda is not None and config.min_child_weight is not None
    factors = clipping_factors(weight, _LOOSER if are_penalties_given else 1.0, hosts_of(data.mesh))
    return data.shards.place(factors) if is_placed and factors is not None else cast(jax.Array | None, factors)


def clipping_factors(weight: Array, slack: float, hosts: Hosts) -> Array | None:
    """Those that clip the weights of all processes at `slack` times the highest cap that leaves enough rows."""
    is_traced = isinstance(weight, jax.core.Tracer)
    xp = jnp if is_traced else np
    weight = lax.stop_gradient(weight) if is_traced else weight

    def over_hosts(value: Array, combine: np.ufunc = np.add) -> Array:
        return value if is_traced else combine.reduce(hosts.gather(value))

    heaviest = over_hosts(weight.max(), np.maximum)
    rows = over_hosts(xp.sign(weight).sum(dtype=float))

    def leaves_enough(cap: Array) -> Array:
        share = xp.minimum(weight, cap) / cap
        return over_hosts(share.sum()) ** 2 >= _EFFECTIVE_SHARE * rows * over_hosts((share * share).sum())

    if not is_traced and leaves_enough(heaviest):
        return None
    too_high = heaviest
    for doublings in 2.0 ** np.arange(_BISECTIONS)[::-1]:
        lower = xp.maximum(too_high * weight.dtype.type(2.0**-doublings), np.finfo(weight.dtype).tiny)
        too_high = xp.where(leaves_enough(lower), too_high, lower)
    cap = xp.minimum(slack * xp.where(leaves_enough(heaviest), heaviest, too_high / 2), heaviest)
    if not is_traced and cap == heaviest:
        return None
    return (cap / xp.maximum(weight, cap)).astype(weight.dtype)


@stage
def relaxed(clipping: jax.Array, weight: jax.Array, point: Point, survey: Survey) -> jax.Array:
    """The factors for one round. A row whose g and h have faded, as under log loss, is clipped that much less.

    Its true weight still drags its whole leaf along, so splits must go on setting it apart.
    """
    clipped_weight = survey.mean_weight * survey.rows
    of_g = ratio(abs(point.g), survey.sums.size[:, None] / clipped_weight)
    of_h = ratio(point.h, survey.sums.h[:, None] / clipped_weight)
    remaining = jnp.minimum(ratio(jnp.maximum(of_g, of_h).max(0), weight), 1)
    return lax.stop_gradient(jnp.where(remaining > clipping, ratio(clipping, remaining), 1))
