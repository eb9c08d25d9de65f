"""The state of a fit before its first tree: the intercept, a survey of the loss there, and the first rule."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting import faults, intercept, survey, targets
from jaxboost.boosting.defaults import Noise
from jaxboost.boosting.faults import NO_FAULT, fault_if
from jaxboost.boosting.intercept import Profile
from jaxboost.boosting.leaves import Point
from jaxboost.boosting.probes import Probe
from jaxboost.boosting.problem import Examples, Problem
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.stage import stage, zeros
from jaxboost.boosting.state import Fault, Progress, Scores, State, Watched
from jaxboost.boosting.survey import Survey
from jaxboost.boosting.validation import reported_loss, values_after
from jaxboost.model.status import Status
from jaxboost.trees import feature_reuse


class Findings(NamedTuple):
    """What the loss is like at a start. All are booleans.

    Attributes:
        is_convex: Whether it is plainly convex there.
        is_enclosed: Whether it rises on both sides of its best constant.
        has_gradient: Whether it has one at any constant that was tried.
    """

    suits_newton: flow.Scalar
    is_convex: flow.Scalar
    is_enclosed: flow.Scalar
    is_unbounded: flow.Scalar
    has_gradient: flow.Scalar


class Start(NamedTuple):
    """A constant, as the (outputs, capacity) steps from the offsets, and the loss there."""

    steps: jax.Array
    point: Point
    survey: Survey
    findings: Findings


def probe_at_offsets(problem: Problem, examples: Examples) -> Probe:
    objective = examples.objective
    shape = objective.outputs, len(objective.weight)
    if examples.offset is None:
        raw = zeros(shape, objective.weight.dtype)
    else:
        raw = examples.offset if examples.offset.shape == shape else _broadcast(examples.offset, shape=shape)
    return Probe.at(problem.plan.kernels, objective, raw, problem.plan.trees, problem.plan.limits.capacity)


def first_state(problem: Problem) -> State:
    train = problem.train
    probe = probe_at_offsets(problem, train)
    located = targets.locate(problem.plan.kernels, train.objective.y, train.objective.weight, train.clipping)
    if problem.settings.intercept is None:
        start, _ = _best_constant(problem, probe, located)
    else:
        start = start_at(problem, probe, problem.settings.intercept, located.spread)
    position = _first_rule(start.findings.suits_newton, rules=len(problem.plan.rule.rules))
    return state_at(problem, probe, start, position)


def start_at(problem: Problem, probe: Probe, constant: jax.Array, spread: jax.Array) -> Start:
    """At one number, or at (outputs,)."""
    steps = intercept.as_steps(constant, outputs=problem.train.objective.outputs, capacity=probe.root.capacity)
    point = probe.root.point_after(steps)
    here = probe.moved_to(point.raw)
    surveyed, suits_newton = survey.survey(here, point, problem.train.clipping, spread)
    is_convex = survey.is_convex(here, point, surveyed)
    return Start(steps, point, surveyed, Findings(suits_newton, is_convex, np.True_, np.False_, np.True_))


def _best_constant(problem: Problem, probe: Probe, located: targets.Targets) -> tuple[Start, Profile]:
    """Downhill from the lowest of two levels or, unless the loss then proves plainly convex, of many."""

    def search(carry: tuple[Profile, flow.Scalar]) -> tuple[tuple[Profile, flow.Scalar], Start, jax.Array]:
        profile, count = carry
        profile = intercept.fill(probe.root, profile, count)
        minimum = intercept.minimise(probe.root, intercept.lowest_level(profile), located.spread)
        start = start_at(problem, probe, intercept.of_steps(minimum.steps), located.spread)
        findings = start.findings._replace(is_enclosed=minimum.is_enclosed, is_unbounded=minimum.is_unbounded)
        findings, count, again = _needs_more_levels(findings, profile, count, start.survey)
        return (profile, count), start._replace(findings=findings), again

    (profile, _), start = flow.repeat(search, (intercept.empty_profile(located), np.int32(intercept.FEW_LEVELS)))
    return start, profile


@stage
def _needs_more_levels(
    findings: Findings, profile: Profile, count: flow.Scalar, surveyed: Survey
) -> tuple[Findings, jax.Array, jax.Array]:
    is_sound = (
        findings.is_convex & findings.is_enclosed & (profile.undefined.min() == 0) & (surveyed.sums.size > 0).any()
    )
    levels = jnp.int32(len(profile.levels))
    return findings._replace(has_gradient=(profile.steepness != 0).any()), levels, ~is_sound & (count < levels)


@stage
def _first_rule(suits_newton: flow.Scalar, *, rules: int) -> jax.Array:
    return jnp.where(suits_newton, 0, min(1, rules - 1)).astype(np.int32)


def state_at(problem: Problem, probe: Probe, start: Start, position: jax.Array) -> State:
    plan = problem.plan
    train = problem.train
    point = start.point

    def report(terms: jax.Array, examples: Examples) -> jax.Array:
        return reported_loss(terms, examples.objective.weight, kernels=plan.kernels, reports_sum=plan.reports_sum)

    losses = {"train": report(point.terms, train)}
    g = probe.root.gradient_after(start.steps)
    of_train = faults.diagnose(plan.kernels, train.objective, train.offset, point.terms, g, in_valid=False)
    watched = None
    of_valid = NO_FAULT
    if (valid := problem.valid) is not None:
        root = probe_at_offsets(problem, valid).root
        watched = Watched(*values_after(valid.objective, root.raw, start.steps, root.of_row))
        losses["valid"] = report(watched.best_terms, valid)
        of_valid = faults.diagnose(plan.kernels, valid.objective, valid.offset, watched.best_terms, None, in_valid=True)
    fault, progress, noise = _begin(
        problem.settings.in_range,
        of_train,
        of_valid,
        start.findings,
        start.survey,
        couples_rows=train.objective.couples_rows,
        needs_curvature=plan.rule.needs_curvature,
    )
    constant = intercept.of_steps(start.steps)
    usage = zeros((plan.trees, feature_reuse.LEVELS, len(train.binned.by_column)), np.float32)
    rule_state = plan.rule.init(constant)._replace(position=position)
    return State(Scores(point, watched), constant, losses, progress, start.survey, noise, usage, rule_state, fault)


@stage
def _begin(
    in_range: jax.Array,
    of_train: Fault,
    of_valid: Fault,
    findings: Findings,
    surveyed: Survey,
    *,
    couples_rows: bool,
    needs_curvature: bool,
) -> tuple[Fault, Progress, Noise]:
    is_data_bad = of_train.status <= Status.BAD_TARGET
    has_no_curvature = (surveyed.sums.h.sum() == 0) & (surveyed.sums.size.sum() > 0)
    # In order of precedence: a search that ran off to infinity makes every value NaN.
    fault = faults.first_of(
        [
            fault_if(~in_range, Status.BAD_SETTING),
            of_train._replace(status=jnp.where(is_data_bad, of_train.status, Status.OK)),
            fault_if(findings.is_unbounded, Status.UNBOUNDED),  # type: ignore[arg-type]
            of_train,
            fault_if(~findings.has_gradient & (not couples_rows), Status.NO_GRADIENT),  # type: ignore[arg-type]
            of_valid,
            fault_if(has_no_curvature & needs_curvature, Status.NO_CURVATURE),
        ]
    )
    zero = jnp.zeros_like(surveyed.spread)
    return fault, Progress(jnp.int32(0), jnp.int32(0), zero, zero, fault.status == Status.OK), Noise(zero, zero)


@stage
def _broadcast(offset: jax.Array, *, shape: tuple[int, int]) -> jax.Array:
    return jnp.broadcast_to(offset, shape)
