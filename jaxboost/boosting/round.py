"""What one round does under each rule: the derivatives that it grows a tree on, and the leaves that it gives it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.boosting import leaves as solve
from jaxboost.boosting import penalties as penalty
from jaxboost.boosting import rules
from jaxboost.boosting.leaves import Leaves
from jaxboost.boosting.problem import AUTOMATIC, Problem
from jaxboost.boosting.start import State
from jaxboost.kernels.dispatch import GradientSums
from jaxboost.losses.objective import Objective
from jaxboost.trees import random_numbers
from jaxboost.trees.split import Penalties

ROWS, ROUNDING, FEATURES, SKETCH = range(4)  # what random numbers are for


@dataclasses.dataclass(frozen=True)
class Round:
    """Leaf values here are (outputs, leaves), before the learning rate."""

    problem: Problem
    state: State
    objective: Objective  # of the sampled rows

    @classmethod
    def of(cls, problem: Problem, state: State) -> "Round":
        whole = cls(problem, state, problem.train.objective)
        kernels, share, rows = problem.plan.kernels, problem.settings.subsample, state.raw.shape[1]

        def draw() -> jax.Array:
            return random_numbers.uniform(whole.key(ROWS), kernels.row_index(rows)) < share

        sample = kernels.skipping(share == 1, draw)
        return cls(problem, state, dataclasses.replace(whole.objective, sample=sample))

    @property
    def damped(self) -> Objective:
        return self.problem.train.damped(self.objective)

    def undamped(self, by_row: jax.Array) -> jax.Array:
        """(outputs, rows) derivatives of `damped`, at their true weights."""
        damping = self.problem.train.damping
        return by_row if damping is None else by_row / damping[None]

    def key(self, purpose: int) -> jax.Array:
        return functools.reduce(random_numbers.fold, (0, self.state.round, purpose), self.problem.settings.seed)

    def by_rule(self, newton: Callable[[], Any], secant: Callable[[], Any], gradient: Callable[[], Any]) -> Any:
        if self.problem.plan.rule is None:
            return lax.cond(self.state.uses_secants, secant, newton)
        return {"newton": newton, "secant": secant, "gradient": gradient}[self.problem.plan.rule]()

    def leaves(self, of_row: jax.Array) -> Leaves:
        return Leaves(self.problem.plan.kernels, self.objective, of_row, self.problem.plan.limits.leaves)

    def window(self) -> jax.Array:
        """The last round's window, adapted whenever the rates add up to another third of a full step."""
        thirds = 3 * self.problem.settings.learning_rate
        is_due = (self.state.round * thirds) % 1 < thirds
        objective, state = lax.stop_gradient((self.damped, self.state))
        kernels, last, scales = self.problem.plan.kernels, state.memory["window"], state.scales
        return rules.adapt_window(kernels, objective, state.raw, last, scales.spread, scales.lopsidedness, is_due)

    def derivatives(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """(outputs, rows) damped g and h, and the window."""
        objective, raw, unchanged = self.damped, self.state.raw, self.state.memory["window"]

        def secant() -> tuple[jax.Array, jax.Array, jax.Array]:
            window = self.window()
            return *rules.secant(self.problem.plan.kernels, objective, raw, window), window

        return self.by_rule(
            newton=lambda: (*rules.exact(objective, raw), unchanged),
            secant=secant,
            gradient=lambda: (rules.finite(objective.gradient(raw)), rules.weights(objective), unchanged),
        )

    def penalties(self, moments: GradientSums) -> Penalties:
        settings, scales, noise = self.problem.settings, self.state.scales, self.state.memory["noise"]
        least = penalty.least_curvature(scales.moments, moments, scales.bend)

        def secant() -> Penalties:
            # A line search takes the default λ by rows. By curvature it would hide rows that are far from their kinks.
            found = penalty.resolve(settings, moments, least, noise, scales.lopsidedness**1.5)
            return found._replace(l2=jnp.where(settings.reg_lambda == AUTOMATIC, found.l2 / 20, found.l2))

        return self.by_rule(
            newton=lambda: penalty.resolve(settings, moments, least, noise, 1),
            secant=secant,
            gradient=lambda: penalty.resolve(settings, moments, jnp.zeros_like(least), noise, 1),
        )

    def newton_values(self, leaves: Leaves, G: jax.Array, H: jax.Array, penalties: Penalties) -> jax.Array:
        values = solve.newton(leaves, self.state.raw, G, H, penalties.l2[:, None], self.problem.settings.reg_alpha)
        return solve.temper(values, self.state.scales.bend) if self.problem.plan.method == "auto" else values

    def searched_values(self, leaves: Leaves, guess: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each leaf's minimum, or a bounded step where it has none; and which it is."""
        settings, dtype = self.problem.settings, guess.dtype
        tolerance, newton = jnp.asarray(8 * np.finfo(dtype).eps), self._step_without_minimum(leaves)
        if self.problem.plan.method == "auto" and dtype == np.float32:
            # Shrinkage leaves most of a step untaken, so a rough minimum serves: at a rate of 0.1, that is the
            # interpolation of a bracket whose ends differ by a factor of two. float64 asks for precision.
            tolerance += 1.3 * jnp.maximum(0, 1 - 2 * settings.learning_rate)
        guess = jnp.where(newton != 0, newton, guess)
        values, has_minimum = solve.search(leaves, self.state.raw, guess, self._l2, settings.reg_alpha, tolerance)
        bounded = jnp.where(newton != 0, newton, jnp.clip(values, -2 * abs(guess), 2 * abs(guess)))
        return jnp.where(has_minimum, values, bounded), has_minimum

    def with_search_derivatives(self, leaves: Leaves, values: jax.Array, has_minimum: jax.Array) -> jax.Array:
        """What `searched_values` found, as a differentiable function."""
        minimum = solve.implicit(
            leaves, self.state.raw, values, self._l2, self.problem.settings.reg_alpha, self.window()
        )
        newton = self._step_without_minimum(leaves)
        return jnp.where(has_minimum, minimum, values + (newton - lax.stop_gradient(newton)))

    def shrunk(self, leaves: Leaves, values: jax.Array) -> jax.Array:
        """Apply the learning rate, and to searched values the default λ: a kink has no curvature to scale it by."""
        settings = self.problem.settings

        def by_rows() -> jax.Array:
            weight = rules.weights(self.damped)[:1]
            cover, rows = leaves.all_sums(weight, jnp.sign(weight))
            l2 = rules.ratio(cover.sum(), rows.sum()) * penalty.l2_rows(self.state.memory["noise"]) / 2
            return values * jnp.where(settings.reg_lambda == AUTOMATIC, rules.ratio(cover, cover + l2), 1)

        return settings.learning_rate * rules.finite(self.by_rule(lambda: values, by_rows, by_rows))

    @property
    def _l2(self) -> jax.Array:
        """(outputs, 1) the λ that was given, if any."""
        return jnp.maximum(self.problem.settings.reg_lambda, 0) * jnp.ones_like(self.state.scales.bend)[:, None]

    def _step_without_minimum(self, leaves: Leaves) -> jax.Array:
        """Friedman's one Newton step under `method="gradient"`, where the loss has curvature; otherwise 0."""
        if self.problem.plan.method != "gradient":
            return jnp.zeros((len(self.state.raw), leaves.count), self.state.raw.dtype)
        G, H = leaves.all_sums(*rules.exact(self.objective, self.state.raw))
        return jnp.where(H > 0, rules.ratio(-G, H + self._l2), 0)
