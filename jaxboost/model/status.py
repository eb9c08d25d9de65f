"""How a fit ended. Under a JAX transform nothing can raise, so a failure travels as a number."""

import enum


class Status(enum.IntEnum):
    OK = 0
    BAD_DATA = 1
    BAD_SETTING = 2
    BAD_TARGET = 3
    NAN_VALUE = 4
    NAN_GRADIENT = 5
    NO_GRADIENT = 6
    UNBOUNDED = 7
    NO_CURVATURE = 8
    OTHER_BINS = 9
    NAN_VALIDATION = 10
    NO_PROGRESS = 11
    RUNAWAY_PARAMETER = 12
    NAN_RULE = 13


_CAUSES = {
    Status.BAD_DATA: "A target, weight or offset is not finite, a weight is negative, or all weights are 0.",
    Status.BAD_SETTING: "A rate, share or penalty in the Config is out of its range, or a schedule has left it.",
    Status.BAD_TARGET: "A target is outside the domain of the loss.",
    Status.NAN_VALUE: (
        "The loss is NaN or infinite at every constant score tried. Check that the row is in its domain, or start "
        "from a score where the loss is defined with Config(intercept=...)."
    ),
    Status.NAN_GRADIENT: (
        "The loss is finite but its gradient is not. jnp.where differentiates both branches, so the branch not "
        "taken must be finite too: write jnp.log(jnp.where(y > 0, y, 1)), not only jnp.where(y > 0, jnp.log(y), 0). "
        "jnp.sqrt and powers below 1 have an infinite slope at 0."
    ),
    Status.NO_GRADIENT: (
        "The loss has no gradient at any score tried, so no tree can lower it. Replace steps, comparisons and "
        "rounding of the score with something that has a slope, such as jax.nn.sigmoid."
    ),
    Status.UNBOUNDED: (
        "The loss is unbounded below, even for a constant model. A loss is minimised: check its sign, and pass a "
        "negative log-likelihood rather than a log-likelihood."
    ),
    Status.NO_CURVATURE: "The loss has no positive curvature, which method='newton' needs. Use method='auto'.",
    Status.OTHER_BINS: "The model splits between values that these bins merge. Use dataset(X, y, like=model).",
    Status.NO_PROGRESS: (
        "No tree lowered the loss, although its gradient says that one should. Newton or secant steps were tried, and "
        "then normalised gradient steps of ever smaller lengths. Check that the gradient belongs to the value: a "
        "custom derivative, stop_gradient or rounding can part them, and jaxboost.derivatives shows it. To follow the "
        "gradient whatever the value does, use method='newton' or method='gradient'."
    ),
    Status.RUNAWAY_PARAMETER: (
        "The loss has no minimum in the parameters that learn= names: it goes on falling as they run off. Keep the "
        "terms that depend on them alone, such as the log(scale) of a negative log-likelihood. Built-ins such as huber "
        "and negative_binomial have no such terms, so write the loss yourself."
    ),
    Status.NAN_RULE: (
        "The Rule returned a gradient, a curvature or a leaf value that is NaN or infinite, or a negative curvature. "
        "Guard its divisions and roots, and clip h with jnp.maximum(h, 0)."
    ),
    Status.NAN_VALIDATION: (
        "The validation loss has turned NaN, so rounds cannot be compared. The trees gave this row a score outside "
        "the loss's domain, which they never do for a training row. Use a link that has no such scores, as in "
        "jnp.exp(raw), or clip the score inside the loss."
    ),
}


def raise_for(status: int, where: str = "") -> None:
    """Raise the error that `status` stands for, if any."""
    if status:
        raise ValueError(where + _CAUSES[Status(status)])
