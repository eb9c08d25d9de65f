"""Keeping a handful of enormous weights from drowning all other rows.

Default penalties count in average rows, and all rows share the units of fixed point, so such weights would leave the
others without splits. A row that outweighs all ordinary rows together decides its leaf whatever its exact weight.
Splits and penalties therefore see it capped. Leaf values and losses use the true weight.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.config import Config
from jaxboost.data.dataset import Dataset
from jaxboost.data.hosts import Hosts
from jaxboost.data.shards import hosts_of

_HANDFUL = 16  # and at most one row in so many


def damping(weight: Any, ceiling: float, hosts: Hosts) -> Any:
    """(rows,) factors that cap weights at `ceiling` times the sum of all but the heaviest few; None if all are 1."""
    if isinstance(weight, jax.Array):
        weight = lax.stop_gradient(weight)
        ordinary = lax.top_k(weight, _HANDFUL + 1)[0][jnp.minimum(_HANDFUL, (weight > 0).sum() // _HANDFUL)]
        return jnp.minimum(ceiling * jnp.where(weight <= ordinary, weight, 0).sum() / weight, 1)
    tops = np.sort(np.concatenate(hosts.gather(np.partition(weight, -_HANDFUL - 1)[-_HANDFUL - 1 :])))[::-1]
    ordinary = tops[min(_HANDFUL, sum(hosts.gather(np.count_nonzero(weight))) // _HANDFUL)]
    cap = ceiling * sum(hosts.gather((weight * (weight <= ordinary)).sum(dtype=float)))
    return None if tops[0] <= cap else (cap / np.maximum(weight, cap)).astype(weight.dtype)


def clipping_of(weight: Any, data: Dataset, config: Config) -> Any:
    if (shards := data.shards) and not isinstance(weight, jax.core.Tracer):
        weight = np.concatenate([part.data for part in weight.addressable_shards])
    ceiling = 1 if config.reg_lambda is None or config.min_child_weight is None else 256
    factors = damping(weight, ceiling, hosts_of(data.mesh))
    return shards.place(factors) if shards and factors is not None else factors
