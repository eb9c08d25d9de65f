"""What `method="auto"` decided for a loss, and why."""

import dataclasses
import enum
from typing import Literal

import numpy as np

# Files hold a position in this, so a new rule goes last. "custom" is any `Rule` of the user's.
RULES = ("newton", "secant", "gradient", "trust_region", "custom")
AUTO_RULES = ("newton", "secant", "trust_region")  # in the order in which they hand over
STARTS = ("best", "steepest")


class Reason(enum.IntEnum):
    """Files hold these numbers."""

    NAMED = 0
    SMOOTH = 1
    KINKED = 2
    NOT_CONVEX = 3
    NO_MINIMUM = 4
    COUPLED_KINK = 5
    SINGULAR = 6


FIRST_TRIED = Reason.NOT_CONVEX  # from this reason on, the choice comes from trials

_TRIALS = " Short trials on a sample of the rows compared starts, rules and steps, and this one lowered the loss most."
_REASONS = {
    Reason.NAMED: "The Config named the method.",
    Reason.SMOOTH: "The loss is convex, and its curvature holds over the length of a step.",
    Reason.KINKED: "The loss is convex, but has kinks or too little curvature for Newton steps.",
    Reason.NOT_CONVEX: "The loss is not convex: it is bounded, or it flattens or turns away from its minimum."
    + _TRIALS,
    Reason.NO_MINIMUM: "The loss does not rise on both sides of its best constant, which lies on a plateau or at "
    "infinity." + _TRIALS,
    Reason.COUPLED_KINK: "The loss couples rows, and its curvature does not describe it." + _TRIALS,
    Reason.SINGULAR: "The loss or its gradient is undefined or 0 where all scores are equal." + _TRIALS,
}
_STARTS = {"best": "the constant with the lowest loss", "steepest": "the constant with the steepest gradient"}


@dataclasses.dataclass(frozen=True)
class Choice:
    """`Model.choice`. As `Config(method=choice)` it gives the same model, without trials or rules that were not used.

    Attributes:
        start: "best" is the constant with the lowest loss, and "steepest" that with the steepest gradient.
            `Config.intercept` overrides either.
        rule: That of the first round: "newton", "secant" or "trust_region".
        step: For "trust_region", how far a leaf of average gradient moves a score, before the learning rate: a number,
            or one for each output. Otherwise None.
        then: The rules that took over later, in order.
        reason: Why, in words.
    """

    start: Literal["best", "steepest"]
    rule: Literal["newton", "secant", "trust_region"]
    step: float | tuple[float, ...] | None = None
    then: tuple[str, ...] = ()
    reason: str = dataclasses.field(default="", compare=False)

    def __post_init__(self) -> None:
        if self.start not in STARTS:
            raise ValueError(f"start must be one of {STARTS}, but is {self.start!r}.")
        object.__setattr__(self, "then", tuple(self.then))
        if self.rules != tuple(rule for rule in AUTO_RULES if rule in self.rules):
            raise ValueError(f"rule and then must be among {AUTO_RULES}, in that order, but are {self.rules}.")
        if self.step is None:
            if "trust_region" in self.rules:
                raise ValueError("The trust_region rule needs a step.")
            return
        step = np.asarray(self.step, float)
        if step.ndim > 1 or not np.all((step > 0) & (step < np.inf)):
            raise ValueError(f"step must be a positive number, or one for each output, but is {self.step!r}.")
        object.__setattr__(self, "step", tuple(step.tolist()) if step.ndim else step.item())

    @property
    def rules(self) -> tuple[str, ...]:
        return self.rule, *self.then

    def __str__(self) -> str:
        step = "" if self.step is None else f", with a step of {np.array2string(np.array(self.step), precision=3)}"
        lines = [f"Start: {_STARTS[self.start]}.", f"Rule: {', then '.join(self.rules)}{step}.", self.reason]
        if self.then:
            lines.append("A later rule took over when the one before it overshot or stalled.")
        if self.step is not None:
            lines.append(
                "If the model overfits or underfits, fit with method=dataclasses.replace(model.choice, step=...) and a "
                "smaller or larger step."
            )
        return "\n".join(line for line in lines if line)


def recorded_choice(memory: dict[str, np.ndarray], last_rule: int) -> Choice | None:
    """From a model's `resume`. None if its method was named, or it does not say."""
    if "reason" not in memory or memory["reason"] == Reason.NAMED:
        return None
    used = [rule for rule, is_used in zip(AUTO_RULES, memory["rules"], strict=True) if is_used]
    step = memory["step"].squeeze().tolist() if RULES[last_rule] == "trust_region" else None
    reason = _REASONS[Reason(int(memory["reason"]))]
    return Choice(STARTS[int(memory["start"])], used[0], step, tuple(used[1:]), reason)  # type: ignore[arg-type]
