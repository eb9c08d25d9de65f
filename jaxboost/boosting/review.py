"""The bookkeeping after a round: the best round, early stopping, the noise, and whether the rule still suits."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting.arithmetic import epsilon, finite
from jaxboost.boosting.backtracking import Change, Trial
from jaxboost.boosting.defaults import Noise
from jaxboost.boosting.rules.auto import Auto, AutoState
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.stage import packed, packing_stage
from jaxboost.boosting.settings import ENDLESS_PATIENCE
from jaxboost.boosting.staged_rule import Outcome
from jaxboost.boosting.state import Progress, State
from jaxboost.choice import FIRST_TRIED
from jaxboost.kernels.dispatch import GradientSums
from jaxboost.kernels.layout import Array
from jaxboost.model.status import Status

Reviewed = tuple[Progress, AutoState, Noise]

_NEW_LOW = 0.01  # of the change that a round made: how far it must pass the lowest loss before it


class Evidence(NamedTuple):
    """What a round has shown. `Outcome`, `LeafValues` and `State` describe the fields."""

    sums: GradientSums
    G: jax.Array
    H: jax.Array
    steps: jax.Array
    trial: Trial
    change: Change
    must_descend: flow.Scalar
    is_downhill: flow.Scalar
    is_best_on_valid: jax.Array | None
    loss_before: jax.Array
    reason: jax.Array
    status: jax.Array


@packing_stage
def review(
    evidence: Evidence,
    before: Reviewed,
    settings: tuple[jax.Array, jax.Array, jax.Array],
    divisor: jax.Array | None,
    *,
    rule: Auto,
) -> tuple[Reviewed, jax.Array]:
    """The state after the round, and the training loss to report. A fit that has ended stays as it is."""
    old, rule_state, noise = before
    learning_rate, subsample, patience = settings
    progress = _progress(evidence, old, patience, ends_at_best=not rule.is_named)
    change = finite(evidence.change.of_all_rows.sum())
    outcome = Outcome(
        sums=evidence.sums,
        G=evidence.G,
        H=evidence.H,
        steps=evidence.steps,
        overshot=evidence.trial.overshot,
        is_lowest=old.excess + change < -_NEW_LOW * abs(change),
        is_troubled=(evidence.reason >= FIRST_TRIED) | ~progress.has_learned,
        change=evidence.change,
        fall=subsample * old.fall,
        learning_rate=learning_rate,
        noise=noise,
    )
    rule_state, noise, _ = rule.review(outcome, rule_state)
    after = jax.tree.map(functools.partial(jnp.where, old.is_running), (progress, rule_state, noise), before)
    return after, evidence.change.loss if divisor is None else evidence.change.loss / divisor


def as_after_a_round(state: State) -> State:
    """Packed as `review` packs it, so that a plain fit's first round compiles no stages of its own."""
    (progress, rule_state, noise), loss = packed(((state.progress, state.rule, state.noise), state.losses["train"]))
    return state._replace(progress=progress, rule=rule_state, noise=noise, losses=state.losses | {"train": loss})


def _progress(evidence: Evidence, old: Progress, patience: jax.Array, *, ends_at_best: bool) -> Progress:
    change = finite(evidence.change.of_all_rows.sum())
    was_defined = jnp.isfinite(evidence.loss_before)
    may_rise = ~jnp.asarray(evidence.must_descend) & ends_at_best
    excess = jnp.where(may_rise & was_defined, old.excess + change, 0)
    is_best = excess <= 0
    if evidence.is_best_on_valid is not None:
        is_best = jnp.where(patience < ENDLESS_PATIENCE, evidence.is_best_on_valid, is_best)
    number = old.round + 1
    best_round = jnp.where(is_best, number, old.best_round)

    is_misled = old.is_misled | evidence.is_downhill
    rounding = epsilon(change) * abs(evidence.change.loss)
    has_fallen = jnp.where(may_rise, excess, evidence.change.by_leaf.sum()) < -rounding
    # A step may be sound although the loss, which one huge term or a step function rounds, does not show it.
    took_full_step = ((evidence.trial.size == 1) & (evidence.steps != 0).any(0)).any() & ~may_rise & ~is_misled
    return Progress(
        round=number,
        best_round=best_round,
        excess=jnp.maximum(excess, 0),
        fall=old.fall - jnp.where(was_defined, change, 0),
        has_learned=old.has_learned | has_fallen | took_full_step | ~was_defined,
        is_misled=is_misled,
        is_running=(evidence.status == Status.OK) & (number - best_round < patience),
    )


def final_status(progress: Progress, loss: Array, fault_status: Array) -> Array:
    """The `Status` of a model that ends here. It runs on NumPy arrays too."""
    xp = np if all(isinstance(array, np.ndarray) for array in (*progress, loss, fault_status)) else jnp
    status = xp.where(progress.is_misled & ~progress.has_learned, Status.NO_PROGRESS, Status.OK)
    status = xp.where(xp.isfinite(loss) | (progress.round == 0), status, Status.NAN_VALUE)
    return xp.where(fault_status != Status.OK, fault_status, status).astype(xp.int32)
