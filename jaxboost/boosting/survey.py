"""The curvature probe: what the loss is like around the intercept, over the length of a Newton step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting.arithmetic import epsilon, finite, ratio, scaled, totals
from jaxboost.boosting.leaves import Point
from jaxboost.boosting.probes import Probe
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.stage import packing_stage, scratch, stage, zeros
from jaxboost.kernels.dispatch import GradientSums, Kernels

# Distances, in Newton lengths Σ|g|/Σh.
_NEAR = 0.5
_FAR = 4.0
_LONG_WAY = 16.0

_ROWS_PER_OUTPUT = 1000  # a look at every output of every row would cost as much as dozens of rounds
_STEADY = 0.85  # of Σh on both sides, the most by which h may differ between them for Newton steps to suit
_FLAT = 1 / 20  # of the mean curvature: a row with less has next to none
_UNDIMINISHED = 0.75  # of its gradient, what a row keeps after a long way downhill if its minimum is far off
_CONSTANT_CURVATURE = 2.0**-6  # a smaller change of log h over a Newton length counts as none
_LARGEST_CHANGE = 1e12
_CONCAVE = 0.1  # the share of the rise uphill by which a loss may fall short of convexity, as clipped ones do
_ROUNDING = 16  # epsilons of a term


class Survey(NamedTuple):
    """The loss at the intercept.

    Attributes:
        sums: Of the exact g and h, with clipped weights.
        curvature_change: (outputs,) the change of log h over a Newton length. It takes few values, so that it is
            constant under differentiation.
        spread: That of the targets.
        total_weight: The summed weight of the training rows.
        mean_weight: Their mean clipped weight.
        rows: How many of them have any weight.
    """

    sums: GradientSums
    curvature_change: jax.Array
    spread: jax.Array
    total_weight: jax.Array
    mean_weight: jax.Array
    rows: jax.Array

    @property
    def curvature_rate(self) -> jax.Array:
        """(outputs,) the relative change of curvature for each unit of score."""
        return self.curvature_change * ratio(self.sums.h, self.sums.size)


class _Looks(NamedTuple):
    """(outputs,) sums over the rows that were moved in each output.

    Attributes:
        h, g: Of h and |g| where they are.
        near_h: Of h a little way off, on both sides.
        near_difference: Of how much h differs between those sides.
        behind_h, ahead_h: Of h far off.
        uncurved_g: Of |g| on rows with next to no curvature, whose gradient hardly shrinks a long way downhill.
    """

    h: jax.Array
    g: jax.Array
    near_h: jax.Array
    near_difference: jax.Array
    behind_h: jax.Array
    ahead_h: jax.Array
    uncurved_g: jax.Array


def uncurved_share(couples_rows: bool) -> float:
    """The share of the gradient that may lie on rows without curvature. Probing makes some such in coupled losses."""
    return 0.3 if couples_rows else 0.005


@packing_stage
def gradient_sums(g: jax.Array, h: jax.Array, clipping: jax.Array | None, *, kernels: Kernels) -> GradientSums:
    return kernels.gradient_sums(scaled(h, clipping), scaled(g, clipping))


@stage
def weigh(weight: jax.Array, clipping: jax.Array | None, *, kernels: Kernels) -> jax.Array:
    """The rows' summed weight, their summed clipped weight, and how many have any."""
    return kernels.total(weight, scaled(weight[None], clipping)[0], scratch(jnp.sign(weight)))


def survey(probe: Probe, point: Point, clipping: jax.Array | None, spread: jax.Array) -> tuple[Survey, jax.Array]:
    """Of `point`, where the probe is; and whether Newton steps suit the loss there."""
    kernels = probe.root.kernels
    objective = probe.root.objective
    sums = gradient_sums(point.g, point.h, clipping, kernels=kernels)
    weights = weigh(objective.weight, clipping, kernels=kernels)
    length, flat, turns = _plan(sums, weights)

    def look(turn: flow.Scalar, so_far: jax.Array) -> jax.Array:
        direction = probe.direction(turn, in_turn=True)

        def curvatures(multiple: float) -> jax.Array:
            behind = probe.point(direction, length, -multiple).h
            ahead = probe.point(direction, length, multiple).h
            return _compare_curvatures(behind, ahead, direction, clipping, kernels=kernels)

        downhill = probe.gradient(uphill(point.g, direction), length, -_LONG_WAY)
        here = _sum_uncurved(point.g, point.h, downhill, flat, direction, clipping, kernels=kernels)
        return _add_looks(so_far, here, curvatures(_NEAR), curvatures(_FAR))

    no_looks = zeros((len(_Looks._fields), objective.outputs), length.dtype)
    looks = flow.for_loop(1 if objective.outputs == 1 else turns, look, no_looks)
    return _conclude(looks, sums, spread, weights, couples_rows=objective.couples_rows)


def is_convex(probe: Probe, point: Point, survey: Survey) -> jax.Array:
    """Whether the loss is plainly convex: `_FAR` times as far uphill, each term has risen at least that much more.

    It judges by values alone, since a loss may define a gradient of its own.
    """
    direction = uphill(point.g, probe.direction(np.int32(0), in_turn=True))
    length = _convexity_length(survey)
    near = probe.point(direction, length, 1.0).terms
    far = probe.point(direction, length, _FAR).terms
    return _is_convex(point.terms, near, far, kernels=probe.root.kernels)


@stage
def uphill(g: jax.Array, direction: jax.Array) -> jax.Array:
    return jnp.sign(g) * abs(direction)


@stage
def _plan(sums: GradientSums, weights: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """(outputs,) Newton lengths, the curvatures that count as none, and the looks that show enough of each output."""
    rows = weights[2]
    outputs = len(sums.h)
    turns = jnp.clip(jnp.ceil(outputs * _ROWS_PER_OUTPUT / jnp.maximum(rows, 1)), 1, outputs).astype(np.int32)
    return ratio(sums.size, sums.h), _FLAT * sums.h / rows, turns


@stage
def _compare_curvatures(
    behind: jax.Array, ahead: jax.Array, direction: jax.Array, clipping: jax.Array | None, *, kernels: Kernels
) -> jax.Array:
    counted = scaled(abs(direction), clipping)
    return totals(kernels, behind * counted, ahead * counted, abs(ahead - behind) * counted)


@stage
def _sum_uncurved(
    g: jax.Array,
    h: jax.Array,
    downhill: jax.Array,
    flat: jax.Array,
    direction: jax.Array,
    clipping: jax.Array | None,
    *,
    kernels: Kernels,
) -> jax.Array:
    is_undiminished = downhill * jnp.sign(g) > _UNDIMINISHED * abs(g)
    is_uncurved = (scaled(h, clipping) <= flat[:, None]) & (is_undiminished | (h == 0))
    counted = scaled(abs(direction), clipping)
    return totals(kernels, h * counted, abs(g) * counted, is_uncurved * abs(g) * counted)


@stage
def _add_looks(so_far: jax.Array, here: jax.Array, near: jax.Array, far: jax.Array) -> jax.Array:
    h, g, uncurved_g = here
    near_behind, near_ahead, near_difference = near
    behind_h, ahead_h, _ = far
    return so_far + jnp.stack(_Looks(h, g, near_behind + near_ahead, near_difference, behind_h, ahead_h, uncurved_g))


@packing_stage
def _conclude(
    stacked: jax.Array, sums: GradientSums, spread: jax.Array, weights: jax.Array, *, couples_rows: bool
) -> tuple[Survey, jax.Array]:
    looks = _Looks(*stacked)
    is_steady = looks.near_difference <= _STEADY * looks.near_h
    is_curved = (looks.uncurved_g <= uncurved_share(couples_rows) * looks.g) & (looks.h > 0)
    factors = ratio(jnp.stack([looks.behind_h, looks.ahead_h]), looks.h[None])
    change = abs(jnp.log(jnp.clip(factors, 1 / _LARGEST_CHANGE, _LARGEST_CHANGE))).min(0) / _FAR
    in_quarter_doublings = 2 ** (jnp.round(4 * jnp.log2(change)) / 4)
    changes = (change > _CONSTANT_CURVATURE) & (looks.h > 0) & (not couples_rows)
    weight, clipped_weight, rows = weights
    surveyed = Survey(sums, jnp.where(changes, in_quarter_doublings, 0), spread, weight, clipped_weight / rows, rows)
    return surveyed, (is_steady & is_curved).all()


@stage
def _convexity_length(survey: Survey) -> jax.Array:
    """A Newton length or, without the curvature for one, a long way on both the targets' scale and that of log-odds."""
    longest = _FAR * jnp.maximum(survey.spread, 1)
    return jnp.minimum(finite(survey.sums.size / survey.sums.h, np.inf), longest)


@stage
def _is_convex(here: jax.Array, near: jax.Array, far: jax.Array, *, kernels: Kernels) -> jax.Array:
    least_rise = _FAR * (near - here)
    rounding = _ROUNDING * epsilon(here) * abs(here)
    shortfall = jnp.maximum(least_rise - (far - here) - rounding, 0)
    # A few terms may hold most of the shortfall, or many may each fall short of a rise that is small.
    rises = finite(abs(least_rise)) > rounding
    shares = jnp.minimum(ratio(shortfall, abs(least_rise)), 1) * rises
    sums = totals(kernels, finite(shortfall), finite(abs(least_rise)), finite(shares), rises)
    shortfall, rise, short_terms, rising_terms = sums[:, 0]
    return (shortfall <= _CONCAVE * rise) & (short_terms <= _CONCAVE * rising_terms)
