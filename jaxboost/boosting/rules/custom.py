"""Running a user's `Rule`, whose methods are traced once for a fit and then called as stages.

The user sees rows first and without padding. A fit keeps them last and padded.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting import defaults
from jaxboost.boosting.arithmetic import finite, scaled
from jaxboost.boosting.defaults import Noise
from jaxboost.boosting.leaves import Leaves, Point, of_rows, sum_by_leaf
from jaxboost.boosting.rule import Rows, Rule, State, TreeLeaves
from jaxboost.boosting.rules.newton import noise_after
from jaxboost.boosting.run.stage import loss_stage, tracing, zeros
from jaxboost.boosting.settings import GivenPenalties
from jaxboost.boosting.staged_rule import Gradients, LeafSums, LeafValues, Methods, Outcome, Round, TreeSums
from jaxboost.boosting.survey import Survey, gradient_sums
from jaxboost.kernels.dispatch import GradientSums, Kernels
from jaxboost.losses.formula import Function
from jaxboost.losses.objective import Objective
from jaxboost.losses.supplied import Draw
from jaxboost.trees.penalties import Penalties

_NO_ROW = np.int32(2**31 - 1)  # so that the rule's key is none of those that the loss gets


class CustomState(NamedTuple):
    """The user's state, and 1 if the round's gradients were not all finite with h ≥ 0."""

    custom: State
    is_unsound: jax.Array


class _RowInputs(NamedTuple):
    objective: Objective
    point: Point
    sample: jax.Array | None
    draw: Draw

    @classmethod
    def of(cls, round_: Round) -> "_RowInputs":
        return cls(round_.objective, round_.point, round_.sample, Draw(round_.settings.seed, round_.number))


class _LeafInputs(NamedTuple):
    of_row: jax.Array
    G: jax.Array
    H: jax.Array
    l2: jax.Array
    l1: jax.Array


@dataclasses.dataclass(frozen=True)
class Custom:
    """It holds nothing of the user's, since stages on disk are looked up by it. The methods come with the round."""

    must_descend: bool
    name = "custom"

    def init(self, like: jax.Array) -> CustomState:
        """`first_state` fills it in."""
        return CustomState({}, zeros((), like.dtype))

    def gradients(self, round_: Round, state: CustomState) -> tuple[Gradients, CustomState]:
        return _gradients(_methods_of(round_), _RowInputs.of(round_), state.custom, updates=True)

    def penalties(
        self, given: GivenPenalties, sums: GradientSums, survey: Survey, noise: Noise, state: CustomState
    ) -> Penalties:
        return defaults.penalties(given, sums, noise.share, defaults.least_curvature(survey, sums), row_cost=1.0)

    def leaf_values(self, round_: Round, leaves: Leaves, tree: TreeSums, state: CustomState) -> LeafValues:
        G, H, cover = tree.by_leaf
        by_leaf = _LeafInputs(leaves.of_row, G, H, tree.penalties.l2, tree.penalties.l1)
        values, is_sound = _leaf_values(_methods_of(round_), _RowInputs.of(round_), by_leaf, cover, state)
        return LeafValues(values, values, np.zeros(values.shape, bool), np.bool_(self.must_descend), is_sound=is_sound)

    def differentiable_values(self, round_: Round, leaves: Leaves, found: LeafValues, state: CustomState) -> jax.Array:
        """The rule's state is held fixed."""
        (g, h), _ = _gradients(_methods_of(round_), _RowInputs.of(round_), state.custom, updates=False)
        sums = gradient_sums(g, h, round_.clipping, kernels=round_.kernels)
        penalties = self.penalties(round_.settings.penalties, sums, round_.survey, round_.noise, state)
        by_leaf = LeafSums(*dataclasses.replace(leaves, sample=None).sums(g, h, round_.objective.weight[None]))
        return self.leaf_values(round_, leaves, TreeSums(sums, penalties, by_leaf), state).values

    def review(self, outcome: Outcome, state: CustomState) -> tuple[CustomState, Noise, jax.Array]:
        return state, noise_after(outcome), jnp.array(False)


def _methods_of(round_: Round) -> Methods:
    assert round_.methods is not None  # `prepare` traces them whenever it chooses this rule
    return round_.methods


@loss_stage
def first_state(
    methods: Methods, objective: Objective, point: Point, number: jax.Array, seed: jax.Array
) -> CustomState:
    own = methods.init(_RowInputs(objective, point, None, Draw(seed, number)))
    return CustomState(own, jnp.zeros((), point.raw.dtype))


@loss_stage
def _gradients(methods: Methods, rows: _RowInputs, own: State, *, updates: bool) -> tuple[Gradients, CustomState]:
    if updates:
        own = methods.update(rows, own)
    takes_part = scaled(rows.objective.weight[None], rows.sample) > 0
    g, h = (jnp.where(takes_part, part, 0) for part in methods.gradients(rows, own))
    is_sound = (jnp.isfinite(g) & (h >= 0) & (h < np.inf)).all()
    return Gradients(finite(g), jnp.maximum(finite(h), 0)), CustomState(own, 1 - is_sound.astype(g.dtype))


@loss_stage
def _leaf_values(
    methods: Methods, rows: _RowInputs, leaves: _LeafInputs, cover: jax.Array, state: CustomState
) -> tuple[jax.Array, jax.Array]:
    """The values, and whether they and the gradients are sound."""
    values = methods.leaf_values(rows, leaves, state.custom)
    is_sound = (jnp.isfinite(values) | (leaves.H == 0)).all() & (state.is_unsound == 0)
    return jnp.where(cover > 0, finite(values), 0), is_sound


@dataclasses.dataclass(frozen=True)
class Adapter:
    """The methods of a user's rule, as functions of a fit's own arrays.

    Attributes:
        n_rows: The real rows, which come first.
        is_scalar: Whether scores have no axis for outputs.
    """

    rule: Rule
    kernels: Kernels
    n_rows: int
    is_scalar: bool

    def trace(self, objective: Objective, *, samples_rows: bool, trees: int, capacity: int) -> Methods:
        """For a round that grows so many trees."""

        def like(*shape: int, dtype: type | np.dtype = objective.weight.dtype) -> jax.Array:
            return jax.ShapeDtypeStruct(shape, dtype)  # type: ignore[return-value]

        def method(name: str, *args: object) -> Function:
            with tracing():
                return Function.trace(f"The rule's {name}", getattr(self, name), *args)

        slots = len(objective.weight)
        scores = like(objective.outputs, slots)
        point = Point(
            scores, jax.eval_shape(lambda bound, raw: bound.values(raw)[None], objective, scores), scores, scores
        )
        first = _RowInputs(objective, point, None, Draw(like(dtype=np.uint32), like(dtype=np.int32)))
        rows = first._replace(sample=like(slots) if samples_rows else None)
        sums = like(objective.outputs, capacity)
        penalty = like(objective.outputs)
        leaves = _LeafInputs(like(trees, slots, dtype=np.int32), sums, sums, penalty, penalty)
        init = method("init", first)
        own = jax.eval_shape(lambda *args: args[0](args[1]), init, first)
        return Methods(
            init, method("update", rows, own), method("gradients", rows, own), method("leaf_values", rows, leaves, own)
        )

    def init(self, rows: _RowInputs) -> State:
        own = self.rule.init(self._rows(rows, {}))
        if not isinstance(own, Mapping) or not all(isinstance(name, str) for name in own):
            raise TypeError(f"A rule's init must return a dict of arrays by name, not a {type(own).__name__}.")
        return {name: jnp.asarray(value, rows.point.raw.dtype) for name, value in own.items()}

    def update(self, rows: _RowInputs, own: State) -> State:
        new = self.rule.update(self._rows(rows, own))
        wanted = {name: value.shape for name, value in own.items()}
        found = {name: jnp.shape(value) for name, value in new.items()} if isinstance(new, Mapping) else type(new)
        if found != wanted:
            raise ValueError(f"A rule's update must return the names and shapes of its init, {wanted}, not {found}.")
        return {name: jnp.asarray(value, rows.point.raw.dtype) for name, value in new.items()}

    def gradients(self, rows: _RowInputs, own: State) -> Gradients:
        pair = self.rule.gradients(self._rows(rows, own))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError("A rule's gradients must return two arrays, as in `return g, h`.")
        raw = rows.point.raw
        return Gradients(*(self._from_user(part, raw, self.n_rows, "each of g and h") for part in pair))

    def leaf_values(self, rows: _RowInputs, leaves: _LeafInputs, own: State) -> jax.Array:
        raw = rows.point.raw
        capacity = leaves.G.shape[1]

        def sum_of(values: jax.Array) -> jax.Array:
            by_row = self._from_user(values, raw, self.n_rows, "the argument of leaves.sum")
            (sums,) = sum_by_leaf((by_row,), leaves.of_row, None, kernels=self.kernels, capacity=capacity)
            return self._to_user(sums)

        def spread(values: jax.Array) -> jax.Array:
            by_leaf = self._from_user(values, leaves.G, capacity, "the argument of leaves.spread")
            return self._to_user(of_rows(by_leaf, leaves.of_row))[: self.n_rows]

        l2, l1 = (self._to_user(penalty[:, None]) for penalty in (leaves.l2, leaves.l1))
        given = TreeLeaves(self._to_user(leaves.G), self._to_user(leaves.H), l2, l1, sum_of, spread)
        return self._from_user(self.rule.leaf_values(self._rows(rows, own), given), leaves.G, capacity, "leaf values")

    def _rows(self, inputs: _RowInputs, own: State) -> Rows:
        point = inputs.point
        objective = inputs.objective
        weight = scaled(objective.weight[None], inputs.sample)[0]
        in_sample = dataclasses.replace(objective, weight=weight)

        def by_row(array: jax.Array) -> jax.Array:
            return self._to_user(array)[: self.n_rows]

        def as_scores(raw: jax.Array) -> jax.Array:
            is_real = jnp.arange(len(weight))[None] < self.n_rows
            return jnp.where(is_real, self._from_user(raw, point.raw, self.n_rows, "scores"), point.raw)

        return Rows(
            raw=by_row(point.raw),
            y=objective.y[: self.n_rows],
            weight=weight[: self.n_rows],
            g=by_row(scaled(point.g, inputs.sample)),
            h=by_row(scaled(point.h, inputs.sample)),
            gradient=lambda raw: by_row(scaled(objective.gradient(as_scores(raw)), inputs.sample)),
            loss=lambda raw: in_sample.values(as_scores(raw)).sum(),
            round=inputs.draw.number,
            key=inputs.draw.key_for(jnp.asarray(_NO_ROW)),
            state=own,
        )

    def _to_user(self, by_output: jax.Array) -> jax.Array:
        return by_output[0] if self.is_scalar else by_output.T

    def _from_user(self, given: jax.Array, like: jax.Array, count: int, what: str) -> jax.Array:
        """`count` rows or leaves, padded with 0 to the shape of `like`."""
        wanted = (count,) if self.is_scalar else (count, len(like))
        if jnp.shape(given) != wanted:
            raise ValueError(f"In a rule, {what} must have shape {wanted}, not {jnp.shape(given)}.")
        by_output = jnp.asarray(given, like.dtype).reshape(count, -1).T
        return jnp.pad(by_output, ((0, 0), (0, like.shape[1] - count)))
