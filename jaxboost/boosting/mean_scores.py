"""The scores and the losses of the mean of several fits to the same rows."""

import jax

from jaxboost.boosting.placement import part_of_fit
from jaxboost.boosting.problem import Problem
from jaxboost.boosting.run.stage import stage
from jaxboost.boosting.state import State
from jaxboost.boosting.validation import reported_loss
from jaxboost.boosting.varying import terms_at


def mean_state(problem: Problem, states: list[State]) -> State:
    """The first of them, with the mean of their raw scores and the losses there. No round can start from it."""
    scores = states[0].scores
    train, valid = _mean([(state.raw, state.scores.valid and state.scores.valid.raw) for state in states])
    scores = scores._replace(
        train=scores.train._replace(raw=train), valid=scores.valid and scores.valid._replace(raw=valid)
    )
    state, losses = _losses(problem, states[0]._replace(scores=scores))
    return state._replace(losses=losses)


@stage
def _mean(scores: list[tuple[jax.Array, jax.Array | None]]) -> tuple[jax.Array, jax.Array]:
    return jax.tree.map(lambda *raw: sum(raw) / len(raw), *scores)


@part_of_fit
def _losses(problem: Problem, state: State) -> tuple[State, dict[str, jax.Array]]:
    plan = problem.plan
    scored = {"train": (problem.train.objective, state.raw)}
    if problem.valid is not None and state.scores.valid is not None:
        scored["valid"] = problem.valid.objective, state.scores.valid.raw
    losses = {
        name: reported_loss(
            terms_at(objective, raw), objective.weight, kernels=plan.kernels, reports_sum=plan.reports_sum
        )
        for name, (objective, raw) in scored.items()
    }
    return state, losses
