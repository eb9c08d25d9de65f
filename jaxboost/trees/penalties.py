"""What holds a tree back."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_LARGEST = 1e30  # leaves room for a product in float32
_HALF_UNIT = 0.5  # a weight that any child with rows has, and no empty one


class Penalties(NamedTuple):
    """Each is (channels,).

    Attributes:
        l2: λ.
        l1: α.
        min_weight: The least curvature of a child, on average over channels.
        per_leaf: γ, the same in every channel.
        noise: Σg²/Σh, twice the gain that an arbitrary split gets by chance.
        output_weight: What each channel's gain is multiplied by.
        min_category_weight: The least curvature of a category that is placed by its own leaf value.
    """

    l2: jax.Array
    l1: jax.Array
    min_weight: jax.Array
    per_leaf: jax.Array
    noise: jax.Array
    output_weight: jax.Array
    min_category_weight: jax.Array

    def in_units(self, h_unit: jax.Array, g_unit: jax.Array) -> tuple["Penalties", jax.Array]:
        """The same penalties in float32, for sums in fixed point; and the true size of a gain of 1 in those terms."""
        channel_unit = g_unit * (g_unit / h_unit)
        gain_unit = (self.output_weight * channel_unit).max()
        scaled = Penalties(
            l2=self.l2 / h_unit,
            l1=self.l1 / g_unit,
            min_weight=jnp.maximum(self.min_weight / h_unit, _HALF_UNIT),
            per_leaf=self.per_leaf / gain_unit,
            noise=self.noise / channel_unit,
            output_weight=self.output_weight * channel_unit / gain_unit,
            min_category_weight=jnp.maximum(self.min_category_weight / h_unit, _HALF_UNIT),
        )
        return jax.tree.map(lambda penalty: jnp.minimum(penalty, _LARGEST).astype(np.float32), scaled), gain_unit
