"""The state of a fit before its first tree: the intercept, a survey of the loss there, and the first rule."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxboost.boosting import faults, intercept, learning, survey, targets
from jaxboost.boosting.defaults import Noise
from jaxboost.boosting.faults import NO_FAULT, fault_if
from jaxboost.boosting.intercept import Profile
from jaxboost.boosting.leaves import Point
from jaxboost.boosting.probes import Probe
from jaxboost.boosting.problem import Examples, Problem
from jaxboost.boosting.rules import custom
from jaxboost.boosting.run import flow
from jaxboost.boosting.run.stage import stage, zeros
from jaxboost.boosting.state import Chosen, Fault, Learned, Progress, Scores, State, Watched
from jaxboost.boosting.survey import Survey
from jaxboost.boosting.validation import reported_loss, values_after
from jaxboost.choice import AUTO_RULES, STARTS, Reason
from jaxboost.kernels.dispatch import Kernels
from jaxboost.model.status import Status
from jaxboost.trees import feature_reuse


class Findings(NamedTuple):
    """What the loss is like at a start.

    Attributes:
        is_convex: Whether it is plainly convex there.
        is_enclosed: Whether it rises on both sides of its best constant.
        has_gradient: Whether it has one at any constant that was tried.
        steepest: The level at which that is largest.
    """

    suits_newton: flow.Scalar
    is_convex: flow.Scalar
    is_enclosed: flow.Scalar
    is_unbounded: flow.Scalar
    has_gradient: flow.Scalar
    steepest: jax.Array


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
    """At the intercept that was given, or at the start that was chosen, or else at the best constant."""
    train = problem.train
    probe = probe_at_offsets(problem, train)
    located = targets.locate(problem.plan.kernels, train.objective.y, train.objective.weight, train.clipping)
    if problem.settings.intercept is not None:
        start = start_at(problem, probe, problem.settings.intercept, located.spread)
    elif problem.plan.start == "steepest":
        profile = intercept.empty_profile(located)
        profile = intercept.fill(probe.root, profile, np.int32(len(profile.levels)))
        start = start_at(problem, probe, intercept.steepest_level(profile), located.spread)
    else:
        start = _best_constant(problem, probe, located)
    return _with_learned_params(problem, start) if train.objective.learn else state_at(problem, probe, start)


def _with_learned_params(problem: Problem, start: Start) -> State:
    """The state at the same constant, once the parameters are fitted to it, so that a bad first guess does no harm."""
    most_steps = np.int32(learning.MOST_STEPS)
    params, runs_off = learning.learn(
        problem.train.objective, start.point.raw, most_steps, kernels=problem.plan.kernels
    )
    problem = problem.with_params(params)
    probe = probe_at_offsets(problem, problem.train)
    fitted = start_at(problem, probe, intercept.of_steps(start.steps), start.survey.spread)
    findings = start.findings._replace(suits_newton=fitted.findings.suits_newton, is_convex=fitted.findings.is_convex)
    state = state_at(problem, probe, fitted._replace(findings=findings))
    return state._replace(fault=_or_runaway(state.fault, runs_off))


@stage
def _or_runaway(fault: Fault, runs_off: jax.Array) -> Fault:
    """Parameters that have run off would cause other faults, so they come first."""
    return faults.first_of([fault_if(runs_off, Status.RUNAWAY_PARAMETER), fault])


def start_at(problem: Problem, probe: Probe, constant: jax.Array, spread: jax.Array) -> Start:
    """At one number, or at (outputs,)."""
    steps = intercept.as_steps(constant, outputs=problem.train.objective.outputs, capacity=probe.root.capacity)
    point = probe.root.point_after(steps)
    here = probe.moved_to(point.raw)
    surveyed, suits_newton = survey.survey(here, point, problem.train.clipping, spread)
    is_convex = survey.is_convex(here, point, surveyed)
    findings = Findings(suits_newton, is_convex, np.True_, np.False_, np.True_, zeros((), spread.dtype))
    return Start(steps, point, surveyed, findings)


def _best_constant(problem: Problem, probe: Probe, located: targets.Targets) -> Start:
    """Downhill from the lowest of two levels or, unless the loss then proves plainly convex, of many."""

    def search(old: _Search) -> tuple[_Search, Start, jax.Array]:
        profile = intercept.fill(probe.root, old.profile, old.levels)
        minimum = intercept.minimise(probe.root, intercept.lowest_level(profile), located.spread)
        start = start_at(problem, probe, intercept.of_steps(minimum.steps), located.spread)
        findings = start.findings._replace(is_enclosed=minimum.is_enclosed, is_unbounded=minimum.is_unbounded)
        new, findings, again = _after_search(old._replace(profile=profile), findings, start.survey)
        return new, start._replace(findings=findings), again

    first = _Search(intercept.empty_profile(located), np.int32(intercept.FEW_LEVELS), np.True_, np.True_)
    return flow.repeat(search, first)[1]


class _Search(NamedTuple):
    """How many levels to look at, and what searches so far have found. A later one may land on a plateau."""

    profile: Profile
    levels: flow.Scalar
    is_convex: flow.Scalar
    is_enclosed: flow.Scalar


@stage
def _after_search(old: _Search, findings: Findings, surveyed: Survey) -> tuple[_Search, Findings, jax.Array]:
    """The next search, the findings, and whether that search is needed."""
    profile = old.profile
    findings = findings._replace(
        is_convex=findings.is_convex & old.is_convex,
        is_enclosed=findings.is_enclosed & old.is_enclosed,
        has_gradient=(profile.steepness != 0).any(),
        steepest=intercept.steepest_level(profile),
    )
    is_regular = (profile.undefined.min() == 0) & (surveyed.sums.size > 0).any()
    is_plain = findings.is_convex & findings.is_enclosed & is_regular
    new = _Search(profile, jnp.int32(len(profile.levels)), findings.is_convex, findings.is_enclosed)
    return new, findings, ~is_plain & (old.levels < new.levels)


def state_at(problem: Problem, probe: Probe, start: Start) -> State:
    plan = problem.plan
    train = problem.train
    losses = {"train": _reported(problem, train, start.point.terms)}
    of_train, singularity = _diagnose_train(problem, probe, start)
    watched = None
    of_valid = NO_FAULT
    if (valid := problem.valid) is not None:
        root = probe_at_offsets(problem, valid).root
        raw, terms = values_after(valid.objective, root.raw, start.steps, root.of_row)
        watched = Watched(raw, terms, terms, best_raw=None if valid.objective.round is None else raw)
        losses["valid"] = _reported(problem, valid, watched.best_terms)
        of_valid = faults.diagnose(plan.kernels, valid.objective, valid.offset, watched.best_terms, None, in_valid=True)
    fault = _first_fault(
        problem.settings.in_range,
        of_train,
        of_valid,
        start.findings,
        singularity,
        start.survey,
        needs_curvature=plan.rule.needs_curvature,
    )
    choice, progress, noise = _begin(
        start.findings,
        singularity,
        start.survey,
        problem.settings.step,
        fault.status,
        start=plan.start,
        is_named=plan.rule.is_named,
        couples_rows=train.objective.couples_rows,
    )
    constant = intercept.of_steps(start.steps)
    rule_state = plan.rule.init(constant)._replace(position=choice.first_rule)
    if problem.methods is not None:
        own = custom.first_state(problem.methods, train.objective, start.point, progress.round, problem.settings.seed)
        rule_state = rule_state._replace(states=(own,))
    return State(
        scores=Scores(start.point, watched),
        intercept=constant,
        losses=losses,
        progress=progress,
        survey=start.survey,
        noise=noise,
        usage=zeros((plan.trees, feature_reuse.LEVELS, train.binned.n_features), np.float32),
        rule=rule_state,
        choice=choice,
        fault=fault,
        learned=Learned(train.objective.learned, train.objective.learned),
    )


def _reported(problem: Problem, examples: Examples, terms: jax.Array) -> jax.Array:
    plan = problem.plan
    return reported_loss(terms, examples.objective.weight, kernels=plan.kernels, reports_sum=plan.reports_sum)


class _Singularity(NamedTuple):
    """Whether the loss says nothing of the way down at the start, and whether it has a gradient a little way off."""

    is_singular: flow.Scalar
    has_gradient_nearby: flow.Scalar


def _diagnose_train(problem: Problem, probe: Probe, start: Start) -> tuple[Fault, _Singularity]:
    """A loss may be undefined at a constant, as a correlation is. That is no fault if it is defined nearby."""
    train = problem.train
    kernels = problem.plan.kernels
    terms = start.point.terms
    g = probe.root.gradient_after(start.steps)
    is_singular: flow.Scalar = np.False_
    if "trust_region" in [rule.name for rule in problem.plan.rule.rules]:
        is_singular = _is_singular(terms, g, start.survey, kernels=kernels)

    def nearby() -> tuple[jax.Array, jax.Array, flow.Scalar]:
        jittered = probe.moved_to(start.point.raw).jittered(start.survey.spread)
        near_terms = jittered.point_here().terms if train.objective.couples_rows else terms
        return _or_nearby(terms, g, near_terms, jittered.gradient_here(), kernels=kernels)

    terms, g, has_gradient = flow.cond(is_singular, nearby, lambda: (terms, g, np.False_))
    fault = faults.diagnose(kernels, train.objective, train.offset, terms, g, in_valid=False)
    return fault, _Singularity(is_singular, has_gradient)


@stage
def _is_singular(terms: jax.Array, g: jax.Array, surveyed: Survey, *, kernels: Kernels) -> jax.Array:
    return ~faults.are_finite(terms, g, kernels=kernels) | (surveyed.sums.size == 0).all()


@stage
def _or_nearby(
    terms: jax.Array, g: jax.Array, near_terms: jax.Array, near_g: jax.Array, *, kernels: Kernels
) -> tuple[jax.Array, jax.Array, jax.Array]:
    has_gradient = kernels.total((abs(near_g) > 0).astype(g.dtype)).sum() > 0
    return jnp.where(jnp.isfinite(terms), terms, near_terms), jnp.where(jnp.isfinite(g), g, near_g), has_gradient


@stage
def _first_fault(
    in_range: jax.Array,
    of_train: Fault,
    of_valid: Fault,
    findings: Findings,
    singularity: _Singularity,
    surveyed: Survey,
    *,
    needs_curvature: bool,
) -> Fault:
    def unless(is_excused: flow.Scalar, fault: Fault) -> Fault:
        return fault._replace(status=jnp.where(is_excused, Status.OK, fault.status))

    has_no_curvature = (surveyed.sums.h.sum() == 0) & (surveyed.sums.size.sum() > 0)
    has_no_gradient = ~jnp.logical_or(findings.has_gradient, singularity.has_gradient_nearby)
    # In order of precedence: a search that ran off to infinity makes every value NaN.
    return faults.first_of(
        [
            fault_if(~in_range, Status.BAD_SETTING),
            unless(of_train.status > Status.BAD_TARGET, of_train),
            fault_if(jnp.asarray(findings.is_unbounded), Status.UNBOUNDED),
            of_train,
            fault_if(has_no_gradient, Status.NO_GRADIENT),
            unless(singularity.is_singular & (of_valid.status == Status.NAN_VALUE), of_valid),
            fault_if(has_no_curvature & needs_curvature, Status.NO_CURVATURE),
        ]
    )


@stage
def _begin(
    findings: Findings,
    singularity: _Singularity,
    surveyed: Survey,
    step: jax.Array | None,
    status: jax.Array,
    *,
    start: str | None,
    is_named: bool,
    couples_rows: bool,
) -> tuple[Chosen, Progress, Noise]:
    """The choice as far as it is plain without trials, and the bookkeeping before the first round."""
    suits_newton = jnp.asarray(findings.suits_newton)
    reasons = {
        Reason.NAMED: is_named,
        Reason.SINGULAR: singularity.is_singular & singularity.has_gradient_nearby,
        Reason.NO_MINIMUM: ~jnp.asarray(findings.is_enclosed) | (surveyed.sums.size == 0).all(),
        Reason.NOT_CONVEX: ~jnp.asarray(findings.is_convex),
        Reason.COUPLED_KINK: ~suits_newton & couples_rows,
        Reason.KINKED: ~suits_newton,
    }
    choice = Chosen(
        reason=jnp.select(list(reasons.values()), list(reasons), Reason.SMOOTH).astype(np.int32),
        start=jnp.int32(STARTS.index(start or "best")),
        first_rule=jnp.where(suits_newton | (start is not None), 0, AUTO_RULES.index("secant")).astype(np.int32),
        step=jnp.full_like(surveyed.sums.h, surveyed.spread) if step is None else step,
        steepest=findings.steepest,
    )
    zero = jnp.zeros_like(surveyed.spread)
    no = jnp.array(False)
    progress = Progress(jnp.int32(0), jnp.int32(0), zero, zero, no, no, is_running=status == Status.OK)
    return choice, progress, Noise(zero, zero)


@stage
def _broadcast(offset: jax.Array, *, shape: tuple[int, int]) -> jax.Array:
    return jnp.broadcast_to(offset, shape)
