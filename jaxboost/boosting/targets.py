"""Where the targets lie, by measures that a few rows cannot move.

Quantiles come from a histogram of the targets' distances from a centre, on a logarithmic scale. That takes one pass
over the rows, in any order and on any number of devices. Each further pass centres on the median of the one before.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting.arithmetic import finite, ratio, scaled
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.stage import scratch, stage, zeros
from jaxboost.kernels.dispatch import Kernels

SHARES = np.array([0.02, 0.1, 0.25, 0.4, 0.6, 0.75, 0.9, 0.98], np.float32)
_MEDIAN = np.array([0.5], np.float32)
_BINS_PER_DOUBLING = 2
_SIDE = 126 * _BINS_PER_DOUBLING  # bins on each side of the centre, for all ratios of distances that float32 holds
_OFF_THE_EDGE = 0.382  # of a bin, so that simple ratios of distances do not lie where rounding picks the bin
_MOST_PASSES = 8


class Targets(NamedTuple):
    """Of the first column of y, by weight.

    Attributes:
        median: It is within about a tenth of the spread of the exact one.
        spread: The median distance from it, of the targets that differ from it. Never 0.
        quantiles: At `SHARES`.
    """

    median: jax.Array
    spread: jax.Array
    quantiles: jax.Array


def locate(kernels: Kernels, y: jax.Array, weight: jax.Array, clipping: jax.Array | None) -> Targets:
    def refine(carry: tuple[jax.Array, jax.Array]) -> tuple[tuple[jax.Array, jax.Array], Targets, jax.Array]:
        centre, passes = carry
        weights, distances = _histogram(y, weight, clipping, centre, kernels=kernels)
        targets, passes, again = _read(weights, distances, centre, passes)
        return (targets.median, passes), targets, again

    zero = zeros((), weight.dtype)
    return flow.repeat(refine, (zero, zero))[1]


@stage
def _histogram(
    y: jax.Array, weight: jax.Array, clipping: jax.Array | None, centre: jax.Array, *, kernels: Kernels
) -> list[jax.Array]:
    """(1, bins) the summed weights, and the weighted sums of signed distances."""
    distance = finite(y.reshape(len(y), -1)[:, 0].astype(weight.dtype) - centre)
    distance = jnp.where(weight > 0, distance, 0)
    # Bins are counted from the farthest target, so that scaling all targets moves none to another bin.
    doublings = jnp.log2(ratio(abs(distance), kernels.highest(abs(distance).max())))
    size = jnp.clip(jnp.floor(_BINS_PER_DOUBLING * doublings + _OFF_THE_EDGE) + _SIDE, 1, _SIDE)
    bin_of_row = (_SIDE + jnp.sign(distance) * size).astype(np.int32)
    counted = scaled(weight[None], clipping)
    return kernels.leaf_sums([counted, scratch(counted * distance[None])], scratch(bin_of_row), 2 * _SIDE + 1)


@stage
def _read(
    weights: jax.Array, distances: jax.Array, centre: jax.Array, passes: jax.Array
) -> tuple[Targets, jax.Array, jax.Array]:
    """The targets, the passes made, and whether the median is so far from the centre that another is needed."""
    weights = weights[0]
    distances = distances[0]
    shift = _quantiles(weights, distances, _MEDIAN)[0]
    below = slice(_SIDE - 1, None, -1)
    above = slice(_SIDE + 1, None)
    spread = _quantiles(weights[above] + weights[below], distances[above] - distances[below], _MEDIAN)[0]
    again = (abs(shift) > spread / 2) & (passes + 1 < _MOST_PASSES)
    median = centre + shift
    spread = jnp.where(spread > 0, spread, jnp.where(median != 0, abs(median), 1))
    return Targets(median, spread, centre + _quantiles(weights, distances, SHARES)), passes + 1, again


def _quantiles(weights: jax.Array, sums: jax.Array, shares: np.ndarray) -> jax.Array:
    """The mean of the bin in which each share of the weight is reached."""
    running = jnp.cumsum(weights)
    reached = (running[None] >= shares[:, None] * running[-1]).argmax(1)
    return ratio(sums[reached], weights[reached])
