"""From a Config's penalties and one round's derivatives to what the grower takes."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting.problem import AUTOMATIC, CHANNELS, Settings
from jaxboost.boosting.rules import _T, ratio
from jaxboost.kernels.dispatch import Moments
from jaxboost.trees import chance
from jaxboost.trees.split import Penalties

L2_ROWS = _T("L2", 1.0)  # the default λ, in average rows
LEAF_ROWS = _T("MCW", 3.0)  # the default min_child_weight, likewise


def resolve(settings: Settings, moments: Moments, bend: jax.Array) -> Penalties:
    """Each output's penalties, with defaults that have no units.

    A row is too small a unit when events are rare. A leaf's value has variance `noise / H`, which should be less than
    1/bend², the square of the distance over which the loss changes shape. For log loss that asks for H ≥ 1.
    """
    sum_h, squares, rows = moments.h, moments.squares, moments.rows
    row, noise = ratio(sum_h, rows), ratio(squares, sum_h)
    certain = jnp.minimum(noise * bend * bend, sum_h / 8)
    least = jnp.minimum(jnp.maximum(LEAF_ROWS * row, _T("CM", 1.0) * certain), sum_h / 16)
    least = jnp.where(settings.min_child_weight == AUTOMATIC, least, settings.min_child_weight)
    return Penalties(
        l2=jnp.where(
            settings.reg_lambda == AUTOMATIC, jnp.maximum(L2_ROWS * row, _T("CL", 1.0) * certain), settings.reg_lambda
        ),
        l1=settings.reg_alpha * jnp.ones_like(row),
        min_weight=least * (1 - 1e-6 - jnp.minimum(rows * 2.0**-29, 0.01)),  # slack for the rounding to fixed point
        per_leaf=settings.leaf_penalty,
        noise=noise,
        emphasis=jnp.ones_like(row),
    )


def balance(penalties: Penalties) -> Penalties:
    """Weigh each output's gain against its own noise, so that outputs on any scales all count."""
    return penalties._replace(emphasis=ratio(penalties.noise.mean(), penalties.noise))


def sketch(
    key: jax.Array, g: jax.Array, h: jax.Array, sum_h: jax.Array, penalties: Penalties
) -> tuple[jax.Array, jax.Array, Penalties]:
    """Mix many outputs into `CHANNELS`, afresh each round: each joins one channel, with a random sign.

    Unlike a dense projection this leaves a channel's curvature on the rows that its gradient is on.
    """
    outputs = jnp.arange(len(g))
    member = jnp.argsort(chance.uniform(key, outputs))[None] % CHANNELS == jnp.arange(CHANNELS)[:, None]
    sign = jnp.where(chance.uniform(chance.fold(key, 0), outputs) < 0.5, -1, 1)
    to_h, to_g = ratio(jnp.ones_like(sum_h), sum_h), ratio(jnp.ones_like(sum_h), jnp.sqrt(penalties.noise * sum_h))

    def mix(factor: jax.Array, values: jax.Array) -> jax.Array:
        return jnp.matmul(member * factor[None], values, precision="highest")

    one = jnp.ones(CHANNELS, g.dtype)
    l1 = mix(to_g, penalties.l1) / np.sqrt(len(g) / CHANNELS).item()
    mixed = mix(to_h, penalties.l2), l1, mix(to_h, penalties.min_weight), penalties.per_leaf
    return mix(sign * to_g, g), mix(to_h, h), Penalties(*mixed, one, one * penalties.noise.mean())
