"""The window of a loss with kinks: the half-width over which its gradient changes by about its own size."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting.arithmetic import epsilon, finite, ratio, scaled, totals
from jaxboost.boosting.probes import Probe
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.stage import stage, zeros
from jaxboost.kernels.dispatch import Kernels

MOST_REFINEMENTS = 48
_CHANGE = 1.1  # of g across the window, as a multiple of its size: about half the rows change sign
_LOPSIDED_POWER = 0.8
_AT_KINK = 1 / 32  # of the window: a row whose gradient changes by its size so near is left out
_LARGEST_CHANGE = 8  # times its gradient, that one row may count for
_LARGEST_FACTOR = 4
_RELAXATION = 0.7
_SETTLED = 0.01
_NARROWEST = 1e-30
_MOST_LOPSIDED = 25  # that of the 1% quantile
_TIE = 16  # epsilons of a score


class Window(NamedTuple):
    """Both are (outputs,), and 0 until they are measured.

    Attributes:
        window: The half-width.
        lopsidedness: 1/4p(1 − p), if a share p of the rows' gradients are negative: how many rows tell as much as
            one does of a median.
    """

    window: jax.Array
    lopsidedness: jax.Array


def measure_lopsidedness(probe: Probe, clipping: jax.Array | None, spread: jax.Array) -> jax.Array:
    """Rows within rounding of a kink are shared out between its sides so that g sums to 0, as if none were tied."""
    nudge, ones = _nudge(probe.root.raw, spread)
    kernels = probe.root.kernels
    below = _count_signs(probe.gradient(nudge, ones, -1.0), clipping, kernels=kernels)
    above = _count_signs(probe.gradient(nudge, ones, 1.0), clipping, kernels=kernels)
    return _lopsidedness(below, above)


def refine(
    probe: Probe, g: jax.Array, counted: tuple[jax.Array | None, ...], old: Window, spread: jax.Array, most: flow.Scalar
) -> jax.Array:
    """The window after at most so many steps towards the right width. One of 0 starts from the targets' spread.

    Rows that already sit at a kink are left out, or a fitted majority would shrink the window to nothing. A lopsided
    loss gets a narrower window, or the common side would drown the rare one. `counted` has factors for the rows.
    """

    def of_output(output: flow.Scalar, window: jax.Array) -> jax.Array:
        direction = probe.direction(output)

        def step(carry: tuple[jax.Array, jax.Array]) -> tuple[tuple[jax.Array, jax.Array], None, jax.Array]:
            window, done = carry
            around = [probe.gradient(direction, window, multiple) for multiple in (-_AT_KINK, _AT_KINK, -1.0, 1.0)]
            sums = _sum_changes(g, around, counted, output, kernels=probe.root.kernels)
            window, done, again = _rescale(window, old.lopsidedness, output, sums, done, most)
            return (window, done), None, again

        return flow.repeat(step, (window, zeros((), np.int32)))[0][0]

    return flow.for_loop(len(g), of_output, _or_spread(old.window, spread))


def measure(probe: Probe, g: jax.Array, clipping: jax.Array | None, spread: jax.Array) -> jax.Array:
    """The window, from nothing."""
    unknown = Window(zeros((len(g),), g.dtype), measure_lopsidedness(probe, clipping, spread))
    return refine(probe, g, (clipping,), unknown, spread, np.int32(MOST_REFINEMENTS))


@stage
def _or_spread(window: jax.Array, spread: jax.Array) -> jax.Array:
    return jnp.where(window > 0, window, spread)


@stage
def _sum_changes(
    g: jax.Array,
    around: list[jax.Array],
    counted: tuple[jax.Array | None, ...],
    output: flow.Scalar,
    *,
    kernels: Kernels,
) -> jax.Array:
    """How much one output's gradient changes across the window, and its size, over the rows that are at no kink."""
    here = g[output]

    def change(behind: jax.Array, ahead: jax.Array) -> jax.Array:
        # Each side counts by itself, since the gradient of a bounded loss may rise and fall again.
        both = abs(ahead[output] - here) + abs(here - behind[output])
        return jnp.minimum(finite(both, np.inf), _LARGEST_CHANGE * abs(here))

    counts = change(*around[:2]) < abs(here)
    terms = jnp.where(counts[None], jnp.stack([change(*around[2:]), abs(here)]), 0)
    return totals(kernels, scaled(terms, *counted))[0]


@stage
def _rescale(
    window: jax.Array, lopsidedness: jax.Array, output: flow.Scalar, sums: jax.Array, done: jax.Array, most: flow.Scalar
) -> tuple[jax.Array, jax.Array, jax.Array]:
    change, size = sums
    wanted = _CHANGE / lopsidedness[output] ** _LOPSIDED_POWER * size
    factor = jnp.clip(wanted / change, 1 / _LARGEST_FACTOR, _LARGEST_FACTOR) ** _RELAXATION
    factor = jnp.where(size > 0, factor, 1 / _LARGEST_FACTOR)
    width = jnp.clip(window[output] * factor, _NARROWEST, 1 / _NARROWEST)
    return window.at[output].set(width), done + 1, (abs(factor - 1) > _SETTLED) & (done + 1 < most)


@stage
def _nudge(raw: jax.Array, spread: jax.Array) -> tuple[jax.Array, jax.Array]:
    return _TIE * epsilon(raw) * (abs(raw) + spread), jnp.ones(len(raw), raw.dtype)


@stage
def _count_signs(g: jax.Array, clipping: jax.Array | None, *, kernels: Kernels) -> jax.Array:
    """(3, outputs) the sum of g, and how many rows have a negative and a positive one."""
    return totals(kernels, scaled(finite(g), clipping), g < 0, g > 0)


@stage
def _lopsidedness(below: jax.Array, above: jax.Array) -> jax.Array:
    share_above = jnp.clip(ratio(-below[0], above[0] - below[0]), 0, 1)
    _, negative, positive = below + share_above[None] * (above - below)
    return 1 / jnp.maximum(ratio(4 * negative * positive, (negative + positive) ** 2), 1 / _MOST_LOPSIDED)
