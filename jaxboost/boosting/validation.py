"""Following a fit on the validation rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting.arithmetic import finite, totals
from jaxboost.boosting.faults import fault_if, first_of, first_row
from jaxboost.boosting.growing import for_trees
from jaxboost.boosting.leaves import of_rows
from jaxboost.boosting.problem import Examples, Plan
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.stage import loss_stage, packing_stage, stage, whole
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
def route(binned: Binned, splits: Splits | None, *, kernels: Kernels, leaves: int) -> jax.Array:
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
    best_terms, loss, is_best, fault = _compare(
        terms,
        old.best_terms,
        valid.objective.weight,
        fault,
        forgets,
        kernels=plan.kernels,
        by_row=not valid.objective.couples_rows,
        reports_sum=plan.reports_sum,
    )
    return Validation(old._replace(raw=raw, terms=terms, best_terms=best_terms), loss, is_best, fault)


@packing_stage
def _compare(
    terms: jax.Array,
    best: jax.Array,
    weight: jax.Array,
    fault: Fault,
    forgets: flow.Scalar,
    *,
    kernels: Kernels,
    by_row: bool,
    reports_sum: bool,
) -> tuple[jax.Array, jax.Array, jax.Array, Fault]:
    """The best terms, the loss, whether it is the best, and the fault.

    Terms are subtracted one by one, so that a huge one does not drown the others. Fewer infinite ones come first.
    """
    change, more_infinite = totals(
        kernels, finite(terms - best)[0], (1.0 * jnp.isfinite(best) - jnp.isfinite(terms))[0]
    )
    is_best = forgets | (more_infinite < 0) | ((more_infinite == 0) & (change < 0))
    row = first_row(kernels, jnp.isnan(terms[0]))
    fault = first_of([fault, fault_if(row >= 0, Status.NAN_VALIDATION, row if by_row else -1, in_valid=True)])
    loss = reported_loss(terms, weight, kernels=kernels, reports_sum=reports_sum)
    return whole(jnp.where(is_best, terms, best)), loss, is_best, fault
