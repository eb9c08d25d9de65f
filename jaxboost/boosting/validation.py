"""Following a fit on the validation rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting.arithmetic import finite
from jaxboost.boosting.faults import first_of, first_row
from jaxboost.boosting.growing import for_trees
from jaxboost.boosting.leaves import of_rows
from jaxboost.boosting.problem import Examples, Plan
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.stage import loss_stage, stage
from jaxboost.boosting.state import Fault, Watched
from jaxboost.kernels.dispatch import Kernels
from jaxboost.kernels.layout import Binned
from jaxboost.kernels.ops import Splits
from jaxboost.losses.objective import Objective
from jaxboost.model.status import Status
from jaxboost.trees import levels


class Validation(NamedTuple):
    """The validation rows after a round.

    Attributes:
        loss: As `Model.history` has it.
        is_best: Whether it is lower than in any round before.
        fault: The fit's, which is now NAN_VALIDATION if a term is NaN.
    """

    watched: Watched
    loss: jax.Array
    is_best: jax.Array
    fault: Fault


@stage
def route(binned: Binned, splits: Splits, *, kernels: Kernels, leaves: int) -> jax.Array:
    """(trees, rows) the leaves of other rows than the trees grew on."""

    def route_here(here: Kernels, binned: Binned, splits: Splits) -> jax.Array:
        return levels.route(here, leaves, binned, splits)

    return for_trees(lambda tree: kernels.on_platform(route_here, binned, tree), splits)


@loss_stage
def values_after(
    objective: Objective, raw: jax.Array, steps: jax.Array, leaf: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The scores after these steps, and the (1, terms) terms of the loss there."""
    raw = raw + of_rows(steps, leaf)
    return raw, objective.values(raw)[None]


@stage
def reported_loss(terms: jax.Array, weight: jax.Array, *, kernels: Kernels, reports_sum: bool) -> jax.Array:
    total = kernels.exact_total(terms[0])
    return total if reports_sum else total / kernels.total(weight)[0]


def validate(
    valid: Examples,
    plan: Plan,
    old: Watched,
    steps: jax.Array,
    leaf: jax.Array,
    fault: Fault,
    forgets: flow.Scalar = np.False_,
) -> Validation:
    """After these steps. A round that `forgets` the earlier ones is the best whatever its loss."""
    raw, terms = values_after(valid.objective, old.raw, steps, leaf)
    by_row = not valid.objective.couples_rows
    loss = reported_loss(terms, valid.objective.weight, kernels=plan.kernels, reports_sum=plan.reports_sum)
    is_best, has_nan = _compare(terms, old.best_terms, forgets, kernels=plan.kernels)
    fault = flow.cond(has_nan, lambda: _nan_fault(fault, terms, kernels=plan.kernels, by_row=by_row), lambda: fault)
    return Validation(Watched(raw, flow.cond(is_best, lambda: terms, lambda: old.best_terms)), loss, is_best, fault)


@stage
def _compare(
    terms: jax.Array, best: jax.Array, forgets: flow.Scalar, *, kernels: Kernels
) -> tuple[jax.Array, jax.Array]:
    """Whether the loss is lower than the best, and whether it is NaN.

    Terms are subtracted one by one, so that a huge one does not drown the others. Fewer infinite ones come first.
    """
    parts = jnp.concatenate([finite(terms - best), 1.0 * jnp.isfinite(best) - jnp.isfinite(terms), jnp.isnan(terms)])
    change, more_infinite, nans = kernels.total(parts)[0]
    return forgets | (more_infinite < 0) | ((more_infinite == 0) & (change < 0)), nans > 0


@stage
def _nan_fault(earlier: Fault, terms: jax.Array, *, kernels: Kernels, by_row: bool) -> Fault:
    row = first_row(kernels, jnp.isnan(terms[0])) if by_row else -1
    return first_of([earlier, Fault(Status.NAN_VALIDATION, row, True)])  # type: ignore[arg-type]
