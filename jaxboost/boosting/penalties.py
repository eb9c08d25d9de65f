"""From a Config's penalties and one round's derivatives to what the grower takes.

The defaults have no units, and follow the data in two ways.

- They are counted in average rows: few when trees explain nearly all of the loss, and many when most of it is noise.
- A row is too small a unit when events are rare. A leaf's value has variance `noise / H`, which should be below the
  squared distance over which the loss changes shape. For log loss that asks for H ≥ 1, as XGBoost does.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting.problem import AUTOMATIC, CHANNELS, Settings
from jaxboost.boosting.rules import finite, ratio
from jaxboost.kernels.dispatch import GradientSums
from jaxboost.trees import random_numbers
from jaxboost.trees.split import Penalties

# Defaults in average rows: without noise, and how much more when all is noise.
_L2_ROWS = 0.7, 10.0
_LEAF_ROWS = 1.5, 32.0
_CHANCE_ROWS = 4.0  # a leaf that was searched for fits this many rows' noise


def least_curvature(first: GradientSums, now: GradientSums, bend: jax.Array) -> jax.Array:
    """(outputs,) the H that a leaf needs for rare events not to be chased. `first` is at the intercept.

    The noise at the intercept includes all signal, so it is only a ceiling. The noise now falls with overfitting, so
    curvature that saturation has taken away since is added back.
    """
    ceiling, current = (ratio(moments.squares, moments.h) * bend * bend for moments in (first, now))
    lost = jnp.maximum(ratio(first.h, first.rows) - ratio(now.h, now.rows), 0)
    return jnp.minimum(jnp.minimum(ceiling, first.h / 8), finite(current) + 4 * lost)


def l2_rows(noise: jax.Array) -> jax.Array:
    """The default λ in average rows, for this share of noise."""
    return _L2_ROWS[0] + _L2_ROWS[1] * noise


def resolve(settings: Settings, moments: GradientSums, least: jax.Array, noise: jax.Array, row_cost: Any) -> Penalties:
    """Each output's penalties, given `least_curvature`, the share of noise, and how many rows tell as much as one."""
    row, one = ratio(moments.h, moments.rows), jnp.ones_like(least)
    leaf_rows = jnp.minimum(_LEAF_ROWS[0] + _LEAF_ROWS[1] * noise * row_cost, moments.rows / 16)
    l2, min_weight = jnp.maximum(l2_rows(noise) * row, least), jnp.maximum(leaf_rows * row, least)
    min_weight = jnp.where(settings.min_child_weight == AUTOMATIC, min_weight, settings.min_child_weight)
    rounding = 1e-6 + jnp.minimum(moments.rows * 2.0**-29, 0.01)  # of the sums, to fixed point
    return Penalties(
        l2=jnp.where(settings.reg_lambda == AUTOMATIC, l2, settings.reg_lambda),
        l1=settings.reg_alpha * one,
        min_weight=min_weight * (1 - rounding),
        per_leaf=settings.leaf_penalty * one,
        noise=finite(ratio(moments.squares, moments.h)),
        output_weight=one,
    )


def estimate_noise(
    moments: GradientSums, G: jax.Array, H: jax.Array, fall: jax.Array, overfit: jax.Array, rate: jax.Array
) -> dict[str, jax.Array]:
    """The shares of the first loss that are noise, and that are noise which trees have fitted all the same.

    Earlier trees removed `fall`. Of the loss that is left, `rows · Σg²/2Σh`, a full step of the latest tree would
    remove `ΣG²/2H`, and by chance a few rows' worth for each leaf. The share of noise takes few values, so that it is
    constant under differentiation.
    """
    left, gain = moments.rows * ratio(moments.squares, moments.h) / 2, (G * ratio(G, H)).sum(1) / 2
    by_chance = jnp.minimum(ratio(_CHANCE_ROWS * (H > 0).sum(1), moments.rows), 0.8)
    noise, first = jnp.maximum(left - gain, 0) / (1 - by_chance), left.mean() + jnp.maximum(fall, 0)
    share = jnp.minimum(finite(ratio(noise.mean(), first)) + overfit, 1)
    fitted = jnp.minimum(rate, 1) * finite(ratio(jnp.minimum(gain, by_chance * noise).mean(), first))
    return {"noise": jnp.round(16 * share) / 16, "overfit": overfit + fitted}


def balance(penalties: Penalties) -> Penalties:
    """Weigh each output's gain against its own noise, so that outputs on any scales all count."""
    return penalties._replace(output_weight=ratio(penalties.noise.mean(), penalties.noise))


def sketch(
    key: jax.Array, g: jax.Array, h: jax.Array, sum_h: jax.Array, penalties: Penalties
) -> tuple[jax.Array, jax.Array, Penalties]:
    """Mix many outputs into `CHANNELS`, afresh each round: each joins one channel, with a random sign.

    Unlike a dense projection this leaves a channel's curvature on the rows that its gradient is on.
    """
    outputs, one = jnp.arange(len(g)), jnp.ones(CHANNELS, g.dtype)
    member = jnp.argsort(random_numbers.uniform(key, outputs))[None] % CHANNELS == jnp.arange(CHANNELS)[:, None]
    sign = jnp.where(random_numbers.uniform(random_numbers.fold(key, 0), outputs) < 0.5, -1, 1)
    to_h, to_g = (ratio(jnp.ones_like(sum_h), x) for x in (sum_h, jnp.sqrt(penalties.noise * sum_h)))

    def mix(factor: jax.Array, values: jax.Array) -> jax.Array:
        return jnp.matmul(member * factor[None], values, precision="highest")

    mixed = Penalties(
        l2=mix(to_h, penalties.l2),
        l1=mix(to_g, penalties.l1) / np.sqrt(len(g) / CHANNELS).item(),
        min_weight=mix(to_h, penalties.min_weight),
        per_leaf=penalties.per_leaf[:CHANNELS],
        noise=one,
        output_weight=one * penalties.noise.mean(),
    )
    return mix(sign * to_g, g), mix(to_h, h), mixed
