"""What a tree is grown on: a gradient g and a curvature h for each output and row, under each rule.

- "newton" takes the loss's own.
- "gradient" takes the gradient and the row weights.
- "secant" averages g over a window and takes h from secants of g, which works at kinks and under negative curvature.

Nothing here has units of its own: lengths come from the loss, so scaling a loss or its scores scales every result.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.kernels.dispatch import GradientSums, Kernels
from jaxboost.losses.objective import Objective, entry

_WINDOW = 1.1  # the change of g across the window, as a multiple of its size: about half the rows change sign
_FLOOR = 0.2  # of the mean curvature: a row far from its kink still counts towards a leaf's size
_FEW_OUTPUTS = 8
_SURVEYED_ROWS = 1000  # for each of more outputs than that


def ratio(above: jax.Array, below: jax.Array) -> jax.Array:
    """A quotient that is 0, with finite derivatives, where there is nothing to divide by."""
    return jnp.where(below > 0, above / jnp.where(below > 0, below, 1), 0)


def finite(values: jax.Array, otherwise: Any = 0) -> jax.Array:
    return jnp.where(jnp.isfinite(values), values, otherwise)


def weights(objective: Objective) -> jax.Array:
    """(outputs, rows) the weights of the sampled rows."""
    weight = objective.weight if objective.sample is None else objective.weight * objective.sample
    return jnp.broadcast_to(weight, (objective.outputs, len(weight)))


def exact(objective: Objective, raw: jax.Array) -> tuple[jax.Array, jax.Array]:
    """g and the Hessian's diagonal, made finite and not negative."""
    h = objective.diagonal(raw)
    return finite(objective.gradient(raw)), jnp.where((h >= 0) & (h < np.inf), h, 0)


def survey(
    kernels: Kernels, objective: Objective, raw: jax.Array, g: jax.Array, h: jax.Array, moments: GradientSums
) -> tuple[jax.Array, jax.Array]:
    """Whether Newton steps suit the loss here, and by what log-factor its curvature changes over a Newton length."""
    rows = kernels.total(jnp.sign(objective.weight))[0]
    signs, sum_h, length = objective.signs(), moments.h, ratio(moments.size, moments.h)

    def probe(k: Any, add_up: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """Seven sums, for one output or for each row's own."""

        def curvature_at(last: jax.Array, lengths: jax.Array) -> tuple[jax.Array, tuple]:
            moved = raw + objective.along(k, lengths * length[k] * signs)
            found = jnp.maximum(finite(objective.curvature(moved, k), own_h), 0)
            return found, (add_up(found), add_up(abs(found - last)))

        own_g, own_h = entry(g, k), entry(h, k)
        totals, changes = lax.scan(curvature_at, own_h, jnp.array([-0.5, 0.5, -4, 4], raw.dtype))[1]
        downhill = entry(objective.gradient(raw - objective.along(k, 16 * length[k] * jnp.sign(own_g))), k)
        # Rows that pull, have next to no curvature, and would still pull after a long way.
        unmet = (own_h <= sum_h[k] / rows / 20) & ((downhill * jnp.sign(own_g) > 0.75 * abs(own_g)) | (own_h == 0))
        here = map(add_up, (unmet * abs(own_g), abs(own_g), own_h))
        return jnp.stack([changes[1], totals[0] + totals[1], *here, totals[2], totals[3]])

    def probe_in_turn(turn: jax.Array, sums: jax.Array) -> jax.Array:
        k = (kernels.row_index(len(signs)) + turn) % len(g)
        return sums + probe(k, lambda terms: kernels.leaf_sums([terms[None]], k, len(g))[0][0])

    if len(g) <= _FEW_OUTPUTS or objective.couples_rows:
        sums = objective.for_outputs(lambda k: probe(k, lambda terms: kernels.total(terms)[0])).T
    else:  # a pass for each output would cost as much as dozens of rounds
        turns = jnp.clip(jnp.ceil(len(g) * _SURVEYED_ROWS / rows), 1, len(g)).astype(np.int32)
        sums = lax.fori_loop(0, turns, probe_in_turn, jnp.zeros((7, len(g)), g.dtype))
    near_change, near, unmet, size, here = sums[:5]
    suits = (near_change <= 0.85 * near) & (unmet <= unmet_share(objective) * size) & (sum_h > 0)
    change = abs(jnp.log(jnp.clip(ratio(sums[5:], here[None]), 1e-12, 1e12))).min(0) / 4
    # Rounded to a few values, so that it is constant under differentiation.
    change = jnp.where((change > 2**-6) & (here > 0), 2 ** (jnp.round(4 * jnp.log2(change)) / 4), 0)
    return suits.all(), 0 * change if objective.couples_rows else change


def unmet_share(objective: Objective) -> float:
    """The share of the gradient that may lie on rows without curvature. Probing makes some such in coupled losses."""
    return 0.3 if objective.couples_rows else 0.005


def lopsidedness(kernels: Kernels, objective: Objective, raw: jax.Array, spread: jax.Array) -> jax.Array:
    """(outputs,) 1/4p(1 − p), if a share p of the rows pull up: the rows that tell as much as one does of a median.

    Rows within rounding of a kink are shared out between its sides so that all pulls balance, as if none were tied.
    """
    nudge = 16 * np.finfo(raw.dtype).eps * (abs(raw) + spread)

    def pulls(way: jax.Array) -> jax.Array:
        g = finite(objective.gradient(raw + way * nudge))
        return kernels.total(g, (g < 0).astype(g.dtype), (g > 0).astype(g.dtype))

    below, above = lax.map(pulls, jnp.array([-1, 1], raw.dtype))
    _, up, down = below + jnp.clip(ratio(-below[0], above[0] - below[0]), 0, 1)[None] * (above - below)
    return 1 / jnp.maximum(ratio(4 * up * down, (up + down) ** 2), 1 / 25)


def adapt_window(
    kernels: Kernels,
    objective: Objective,
    raw: jax.Array,
    window: jax.Array,
    start: jax.Array,
    lopsided: jax.Array,
    is_due: Any,
) -> jax.Array:
    """(outputs,) half-widths over which g changes by about its size.

    A window of 0 is found afresh from `start`. Another takes one step, if that is due.
    Rows that already sit at a kink are left out, or a fitted majority would shrink the window to nothing.
    A lopsided loss gets a narrower window, or the common side would drown the rare one.
    """
    g, signs = finite(objective.gradient(raw)), objective.signs()
    target = _WINDOW / lopsided**0.8

    def one_output(k: Any) -> jax.Array:
        def refine(_: Any, width: jax.Array) -> jax.Array:
            def change(reach: jax.Array) -> jax.Array:
                shift = objective.along(k, reach * signs)
                ahead, behind = (objective.defined_gradient(raw + way * shift)[k] for way in (1, -1))
                return jnp.minimum(finite(abs(ahead - behind), np.inf), 8 * abs(g[k]))

            near = change(width / 32)
            counts = near < abs(g[k])
            changed, size = kernels.total(jnp.where(counts, change(width), 0), jnp.where(counts, abs(g[k]), 0))
            factor = jnp.where(size > 0, jnp.clip(target[k] * size / changed, 1 / 4, 4) ** 0.7, 1 / 4)
            return jnp.clip(width * factor, 1e-30, 1e30)

        is_new = window[k] == 0
        return lax.fori_loop(0, jnp.where(is_new, 24, is_due), refine, jnp.where(is_new, start, window[k]))

    return objective.for_outputs(one_output)


def secant(kernels: Kernels, objective: Objective, raw: jax.Array, window: jax.Array) -> tuple[jax.Array, jax.Array]:
    """g averaged over (outputs,) windows, and a positive h. Outside the loss's domain, g is taken as unchanged."""
    centre, signs = finite(objective.gradient(raw)), objective.signs()

    def one_output(k: Any) -> tuple[jax.Array, jax.Array]:
        def gradient_at(widths: jax.Array) -> jax.Array:
            return finite(objective.defined_gradient(raw + objective.along(k, widths * window[k]))[k], centre[k])

        samples = [gradient_at(widths * signs) for widths in (-1.5, -0.5, 0.5, 1.5)]
        g, h = sum(samples[1:], samples[0]) / 4, abs(samples[3] - samples[0]) / 3
        for widths in 3, 9, 27:  # longer secants downhill: about |g| / |residual| for a row far from its kink
            h = jnp.maximum(h, 0.75 / widths * abs(gradient_at(-widths * jnp.sign(g)) - g))
        return g, h / window[k]

    g, h = objective.for_outputs(one_output)
    weight = weights(objective)
    sums, sum_weight = kernels.gradient_sums(h, g), kernels.total(weight[0])
    return g, h + weight * (_FLOOR * ratio(jnp.maximum(sums.h, sums.size / window / 100), sum_weight))[:, None]
