"""The default penalties, and the estimate of the noise that they follow.

The defaults have no units, and follow the data in two ways.

- They are counted in average rows: few when trees explain nearly all of the loss, and many when most of it is noise.
- A row is too small a unit when events are rare. A leaf's value has variance `noise / H`, which should be below the
  squared distance over which the loss changes shape. For log loss that asks for H ≥ 1, as XGBoost does.

The counts of rows were chosen on the tables of benchmarks/accuracy.py.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxboost.boosting.arithmetic import finite, ratio
from jaxboost.boosting.settings import AUTOMATIC, GivenPenalties
from jaxboost.boosting.survey import Survey
from jaxboost.kernels.dispatch import GradientSums
from jaxboost.trees.penalties import Penalties

_L2_ROWS = 0.7
_L2_ROWS_OF_NOISE = 10.0  # how many more when all is noise
_LEAF_ROWS = 1.5
_LEAF_ROWS_OF_NOISE = 32.0
_FEWEST_LEAVES = 16  # that the default least size of a leaf leaves room for
_FEWEST_RARE_LEAVES = 8  # likewise, of its floor for rare events
_CHANCE_ROWS = 4.0  # a leaf that was searched for fits this many rows' noise
_MOST_BY_CHANCE = 0.8
_SATURATED_ROWS = 4  # whose lost curvature is added back
_NOISE_STEPS = 16  # the share of noise takes few values, so that it is constant under differentiation


class Noise(NamedTuple):
    """Shares of the first loss: what seems to be noise, and the part of that which trees have fitted all the same."""

    share: jax.Array
    overfit: jax.Array


def l2_rows(noise: jax.Array) -> jax.Array:
    """The default λ in average rows, for this share of noise."""
    return _L2_ROWS + _L2_ROWS_OF_NOISE * noise


def least_curvature(survey: Survey, sums: GradientSums) -> jax.Array:
    """(outputs,) the H that a leaf needs for rare events not to be chased.

    The noise at the intercept includes all signal, so it is only a ceiling. The noise now falls with overfitting, so
    curvature that saturation has taken away since is added back.
    """
    first = survey.sums
    rate = survey.curvature_rate
    ceiling = jnp.minimum(ratio(first.squares, first.h) * rate * rate, first.h / _FEWEST_RARE_LEAVES)
    current = finite(ratio(sums.squares, sums.h) * rate * rate)
    lost = jnp.maximum(ratio(first.h, first.rows) - ratio(sums.h, sums.rows), 0)
    return jnp.minimum(ceiling, current + _SATURATED_ROWS * lost)


def penalties(
    given: GivenPenalties, sums: GradientSums, noise: jax.Array, least: jax.Array | float, row_cost: jax.Array | float
) -> Penalties:
    """Each output's penalties: those that were given, and defaults for the others.

    Args:
        given: From the Config.
        sums: Of the g and h that the tree is grown on.
        noise: `Noise.share`.
        least: The `least_curvature`, or 0.
        row_cost: How many rows tell as much as one does of a mean.
    """
    row = ratio(sums.h, sums.rows)
    ones = jnp.ones_like(row)
    leaf_rows = jnp.minimum(_LEAF_ROWS + _LEAF_ROWS_OF_NOISE * noise * row_cost, sums.rows / _FEWEST_LEAVES)
    l2 = _given_or(given.reg_lambda, jnp.maximum(l2_rows(noise) * row, least))
    min_weight = _given_or(given.min_child_weight, jnp.maximum(leaf_rows * row, least))
    min_weight *= 1 - _fixed_point_error(sums.rows)
    # Categories are placed whatever the noise. Were they left out, what they explain would count as noise for good.
    return Penalties(
        l2=l2,
        l1=given.reg_alpha * ones,
        min_weight=min_weight,
        per_leaf=given.leaf_penalty * ones,
        noise=finite(ratio(sums.squares, sums.h)),
        output_weight=ones,
        min_category_weight=jnp.minimum(min_weight, jnp.maximum(_LEAF_ROWS * row, least)),
    )


def estimate_noise(
    noise: Noise, sums: GradientSums, G: jax.Array, H: jax.Array, fall: jax.Array, rate: jax.Array
) -> Noise:
    """The noise after a tree with these (outputs, leaves) sums, where earlier trees have lowered the loss by `fall`.

    Of the loss that is left, `rows · Σg²/2Σh`, a full step of the tree would remove `ΣG²/2H`, and by chance a few
    rows' worth for each leaf.
    """
    remaining = sums.rows * ratio(sums.squares, sums.h) / 2
    gain = (G * ratio(G, H)).sum(1) / 2
    by_chance = jnp.minimum(ratio(_CHANCE_ROWS * (H > 0).sum(1), sums.rows), _MOST_BY_CHANCE)
    unexplained = jnp.maximum(remaining - gain, 0) / (1 - by_chance)
    first_loss = remaining.mean() + jnp.maximum(fall, 0)
    share = jnp.minimum(finite(ratio(unexplained.mean(), first_loss)) + noise.overfit, 1)
    fitted = jnp.minimum(rate, 1) * finite(ratio(jnp.minimum(gain, by_chance * unexplained).mean(), first_loss))
    return Noise(jnp.round(_NOISE_STEPS * share) / _NOISE_STEPS, noise.overfit + fitted)


def _given_or(given: jax.Array, default: jax.Array) -> jax.Array:
    return jnp.where(given == AUTOMATIC, default, given)


def _fixed_point_error(rows: jax.Array) -> jax.Array:
    """The share by which rounding may lower a sum of h: a leaf of exactly the least weight must pass."""
    return 1e-6 + jnp.minimum(rows * 2.0**-29, 0.01)
