"""Looking at the loss a little way off some scores, with the stages that rounds have compiled anyway."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting.arithmetic import epsilon
from jaxboost.boosting.leaves import Leaves, Point
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.stage import stage, zeros
from jaxboost.kernels import random_numbers
from jaxboost.kernels.dispatch import Kernels
from jaxboost.losses.objective import Objective, probe_signs

_JITTER = 0.01  # of the targets' spread, or of a log-odds if that is less
_LEAST_JITTER = 64  # epsilons of a score


@dataclasses.dataclass(frozen=True)
class Probe:
    """Scores to look around, and a tree of one leaf that takes no step.

    A look goes `multiple · length · direction` away: a number, times (outputs,), times (outputs, rows).
    """

    root: Leaves
    no_steps: jax.Array

    @classmethod
    def at(cls, kernels: Kernels, objective: Objective, raw: jax.Array, trees: int, capacity: int) -> "Probe":
        root = Leaves(kernels, objective, raw, zeros((trees, raw.shape[1]), np.int32), capacity)
        return cls(root, zeros((len(raw), capacity), raw.dtype))

    def moved_to(self, raw: jax.Array) -> "Probe":
        return Probe(dataclasses.replace(self.root, raw=raw), self.no_steps)

    def jittered(self, spread: jax.Array) -> "Probe":
        """With each score moved a little at random, off any kink or singularity that equal scores sit on."""
        return self.moved_to(_jittered(self.root.raw, spread, kernels=self.root.kernels))

    def point_here(self) -> Point:
        return self.root.point_after(self.no_steps)

    def gradient_here(self) -> jax.Array:
        """NaN for a row outside the loss's domain."""
        return self.root.gradient_after(self.no_steps)

    def direction(self, first_output: flow.Scalar, *, in_turn: bool = False) -> jax.Array:
        """Along one output; or `in_turn` along one for each row, so that a single look sees something of all."""
        objective = self.root.objective
        return _direction(
            objective.weight,
            first_output,
            kernels=self.root.kernels,
            outputs=objective.outputs,
            couples_rows=objective.couples_rows,
            in_turn=in_turn and objective.outputs > 1,
        )

    def point(self, direction: jax.Array, length: jax.Array, multiple: float) -> Point:
        return self._displaced(direction, length, multiple).point_here()

    def gradient(self, direction: jax.Array, length: jax.Array, multiple: float) -> jax.Array:
        return self._displaced(direction, length, multiple).gradient_here()

    def _displaced(self, direction: jax.Array, length: jax.Array, multiple: float) -> "Probe":
        return self.moved_to(_displaced(self.root.raw, direction, length, np.asarray(multiple, length.dtype)))


@stage
def _jittered(raw: jax.Array, spread: jax.Array, *, kernels: Kernels) -> jax.Array:
    keys = random_numbers.fold(np.uint32(0), jnp.arange(len(raw)))
    noise = 2 * random_numbers.uniform(keys[:, None], kernels.row_index(raw.shape[1])[None]) - 1
    return raw + noise * (_JITTER * jnp.minimum(spread, 1) + _LEAST_JITTER * epsilon(raw) * abs(raw))


@stage
def _displaced(raw: jax.Array, direction: jax.Array, length: jax.Array, multiple: np.ndarray) -> jax.Array:
    return raw + (multiple * length)[:, None] * direction


@stage
def _direction(
    weight: jax.Array, first_output: flow.Scalar, *, kernels: Kernels, outputs: int, couples_rows: bool, in_turn: bool
) -> jax.Array:
    output = (first_output + kernels.row_index(len(weight))[None]) % outputs if in_turn else first_output
    return jnp.where(jnp.arange(outputs)[:, None] == output, probe_signs(weight, couples_rows=couples_rows)[None], 0)
