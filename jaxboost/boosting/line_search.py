"""Many one-dimensional minimisations at once, from slopes alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class _Bracket(NamedTuple):
    """Distances downhill. The function falls at `near`, and at `far` it does not, or is not defined."""

    near: jax.Array
    near_slope: jax.Array
    far: jax.Array
    far_slope: jax.Array
    trial: jax.Array
    rose: jax.Array
    passes: jax.Array


def line_search(
    slope: Callable[[jax.Array], jax.Array], guess: jax.Array, tolerance: jax.Array, finest: jax.Array, reach: float
) -> tuple[jax.Array, jax.Array]:
    """The nearest steps downhill at which each function stops falling, and whether it rises again there.

    Args:
        slope: From steps to the functions' slopes, NaN outside their domains. Kinks are welcome.
        guess: Positive sizes to try first.
        tolerance: The relative width to narrow down to.
        finest: The width that is narrow enough whatever the step.
        reach: How many guesses away to give up.
    """
    start = slope(jnp.zeros_like(guess))
    way, steepness = jnp.where(start > 0, -1, 1).astype(guess.dtype), abs(start)
    level = 64 * jnp.finfo(guess.dtype).eps * steepness  # on a flat stretch, rounding must not pick the way

    def is_open(b: _Bracket) -> jax.Array:
        wide = b.far - b.near > jnp.maximum(tolerance * b.near, finest)
        return wide & (b.near < reach * guess) & (steepness > 0)

    def crossing(b: _Bracket, aim: Any = 0) -> jax.Array:
        share = (b.near_slope - aim) / (b.near_slope - b.far_slope)
        return jnp.where(jnp.isfinite(b.far_slope), b.near + jnp.clip(share, 0, 1) * (b.far - b.near), b.near)

    def narrow(old: _Bracket) -> _Bracket:
        found = way * slope(way * old.trial)
        falls, stops = is_open(old) & (found < -level), is_open(old) & ~(found < -level)
        b = old._replace(
            near=jnp.where(falls, old.trial, old.near),
            near_slope=jnp.where(falls, found, old.near_slope),
            far=jnp.where(stops, old.trial, old.far),
            far_slope=jnp.where(stops, found, old.far_slope),
            rose=old.rose | (stops & (found > level)),
            passes=old.passes + 1,
        )
        # Interpolate while that halves the bracket, a little past the crossing so that it closes from both ends.
        aimed = crossing(b, -level)
        margin = jnp.minimum(jnp.maximum(tolerance * aimed, finest), b.far - b.near) / 2
        aimed = jnp.clip(aimed, b.near + margin, b.far - margin)
        growth = 2.0 ** jnp.minimum(b.passes, 3)
        halved = jnp.where(b.near > 0, (b.near + b.far) / 2, b.far / growth)
        aims = (b.far - b.near <= 0.55 * (old.far - old.near)) & (b.near > 0) & (b.far_slope < jnp.inf)
        return b._replace(trial=jnp.where(b.far < jnp.inf, jnp.where(aims, aimed, halved), growth * b.near))

    # The slope at 0 gives only the way: a row that sits on a kink has either sign there, as rounding falls.
    unknown = jnp.full_like(guess, jnp.inf)
    first = _Bracket(0 * guess, -steepness, unknown, unknown, guess, guess < 0, jnp.zeros((), guess.dtype))
    last = lax.while_loop(lambda b: is_open(b).any() & (b.passes < 256), narrow, first)
    return way * jnp.where(last.near > 0, crossing(last), 0), last.rose
