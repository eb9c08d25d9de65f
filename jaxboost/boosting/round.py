"""One round of boosting."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting import validation
from jaxboost.boosting.arithmetic import finite
from jaxboost.boosting.backtracking import Step, Trial, backtrack, full_steps
from jaxboost.boosting.defaults import Noise
from jaxboost.boosting.faults import fault_if, first_of
from jaxboost.boosting.growing import Partition, for_trees, given_leaves, grow_trees
from jaxboost.boosting.problem import Problem
from jaxboost.boosting.review import Evidence, review
from jaxboost.boosting.rules.auto import Auto, AutoState
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.stage import packing_stage, stage, whole
from jaxboost.boosting.sampling import sample_rows
from jaxboost.boosting.settings import GivenPenalties
from jaxboost.boosting.staged_rule import LeafValues, Round, TreeSums
from jaxboost.boosting.state import Fault, State
from jaxboost.boosting.survey import Survey, gradient_sums
from jaxboost.boosting.weight_clipping import relaxed
from jaxboost.kernels.dispatch import GradientSums
from jaxboost.kernels.ops import Splits
from jaxboost.model.status import Status
from jaxboost.trees.constraints import make_monotone
from jaxboost.trees.penalties import Penalties


class Found(NamedTuple):
    """What a round found. Differentiation holds it fixed.

    Attributes:
        rule: The rule's state within the round.
        trial: The steps that were taken.
        valid_leaf: None, or the (trees, rows) leaves of the validation rows.
    """

    trees: Partition
    rule: AutoState
    values: LeafValues
    trial: Trial
    valid_leaf: jax.Array | None = None


def boost_round(problem: Problem, state: State, leaf: jax.Array | None = None) -> tuple[State, Found]:
    """Add a tree to the fit. Given each row's (trees, rows) `leaf`, nothing is grown, and only leaves are found."""
    rule = problem.plan.rule
    round_ = begin_round(problem, state)

    gradients, rule_state = rule.gradients(round_, state.rule)
    sums = gradient_sums(gradients.g, gradients.h, round_.clipping, kernels=round_.kernels)
    penalties = _penalties(problem.settings.penalties, sums, state.survey, state.noise, rule_state, rule=rule)
    if leaf is None:
        trees = grow_trees(problem, gradients, sums, penalties, state.usage, round_.clipping, round_.number)
    else:
        trees = given_leaves(round_, gradients, leaf, state.usage)

    leaves = round_.leaves(trees.leaf)
    values = rule.leaf_values(round_, leaves, TreeSums(sums, penalties, trees.sums), rule_state)  # −G / (H + λ)
    full = shrink(problem, trees, values.values, state.progress.is_running)
    together = leaves.interact or problem.constraints.signs is not None
    step = backtrack(leaves, round_.point.terms, full, values.must_descend, together=together)

    return _update(problem, state, Found(trees, rule_state, values, step.trial), sums, full, step)


def begin_round(problem: Problem, state: State) -> Round:
    """Sample the rows, and gather what a rule may read."""
    plan = problem.plan
    train = problem.train
    settings = problem.settings
    sample = None
    if plan.samples_rows:
        weight = train.objective.weight
        number = np.int32(0) if plan.keeps_sample else state.progress.round
        sample = sample_rows(weight, settings.subsample, settings.seed, number, kernels=plan.kernels)
    clipping = train.clipping
    if clipping is not None:
        clipping = relaxed(clipping, train.objective.weight, state.scores.train, state.survey)
    return Round(
        kernels=plan.kernels,
        objective=train.objective,
        point=state.scores.train,
        sample=sample,
        clipping=clipping,
        settings=settings,
        survey=state.survey,
        noise=state.noise,
        step=state.choice.step,
        number=state.progress.round,
        has_learned=state.progress.has_learned,
        trees=plan.trees,
        capacity=plan.limits.capacity,
        methods=problem.methods,
    )


def shrink(problem: Problem, trees: Partition, values: jax.Array, is_running: flow.Scalar) -> Trial:
    """The full steps of these leaf values: times the learning rate, and monotone if they must be."""
    signs = problem.constraints.signs
    monotone = None if signs is None else (signs, trees.sums.H, trees.splits)
    return _shrink(values, problem.settings.learning_rate, is_running, monotone)


@packing_stage
def _penalties(
    given: GivenPenalties, sums: GradientSums, survey: Survey, noise: Noise, state: AutoState, *, rule: Auto
) -> Penalties:
    return rule.penalties(given, sums, survey, noise, state)


@packing_stage
def _shrink(
    values: jax.Array,
    rate: jax.Array,
    is_running: flow.Scalar,
    monotone: tuple[jax.Array, jax.Array, Splits | None] | None,
) -> Trial:
    steps = jnp.where(is_running, rate * finite(values), 0)
    if monotone is not None:
        signs, H, splits = monotone
        by_tree = (part.reshape(len(jax.tree.leaves(splits)[0]), -1, steps.shape[1]) for part in (steps, H))
        steps = for_trees(lambda *tree: make_monotone(signs, *tree), *by_tree, splits).reshape(steps.shape)
    trial = full_steps(steps)
    return trial._replace(steps=whole(trial.steps))


@stage
def _or_unsound(fault: Fault, is_sound: jax.Array) -> Fault:
    return first_of([fault, fault_if(~is_sound, Status.NAN_RULE)])


def with_rule_in_use(problem: Problem, state: State) -> Problem:
    """So that a plain fit compiles only the rules that it uses."""
    if flow.is_tracing():
        return problem
    rule = problem.plan.rule.narrowed(state.rule)
    return problem if rule == problem.plan.rule else problem.with_rule(rule)


def _update(
    problem: Problem, state: State, found: Found, sums: GradientSums, full: Trial, step: Step
) -> tuple[State, Found]:
    plan = problem.plan
    scores = state.scores._replace(train=step.point)
    fault = state.fault if found.values.is_sound is None else _or_unsound(state.fault, found.values.is_sound)
    losses = {}
    is_best_on_valid = None
    if problem.valid is not None and scores.valid is not None:
        leaf = validation.route(
            problem.valid.binned, found.trees.splits, kernels=plan.kernels, leaves=plan.limits.leaves
        )
        watched, losses["valid"], is_best_on_valid, fault = validation.validate(
            problem.valid, plan, scores.valid, step.trial.steps, leaf, fault
        )
        scores = scores._replace(valid=watched)
        found = found._replace(valid_leaf=leaf)
    evidence = Evidence(
        sums=sums,
        G=found.trees.sums.G,
        H=found.trees.sums.H,
        steps=full.steps,
        trial=step.trial,
        change=step.change,
        must_descend=found.values.must_descend,
        is_downhill=found.values.is_downhill,
        is_best_on_valid=is_best_on_valid,
        loss_before=state.losses["train"],
        reason=state.choice.reason,
        status=fault.status,
    )
    settings = problem.settings
    (progress, rule_state, noise), losses["train"] = review(
        evidence,
        (state.progress, found.rule, state.noise),
        (settings.learning_rate, settings.subsample, settings.patience),
        None if plan.reports_sum else state.survey.total_weight,
        rule=plan.rule,
    )
    usage = found.trees.usage
    if flow.is_tracing():  # only a traced fit runs rounds after its end
        usage = jnp.where(state.progress.is_running, usage, state.usage)
    state = state._replace(scores=scores, losses=losses, progress=progress, usage=usage)
    return state._replace(noise=noise, rule=rule_state, fault=fault), found
