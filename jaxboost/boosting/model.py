"""A fitted model: an intercept plus a sum of trees."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxboost.data.schema import Schema
from jaxboost.trees.tree import Tree

RULES = ("newton", "secant", "gradient")


def split_intercept(intercept: Any) -> Any:
    """(...) -> (3, ...) terms that each fit a float32's 24 bits, and whose sum is the float64 exactly."""
    if isinstance(intercept, jax.core.Tracer):
        return jax.numpy.stack([intercept, 0 * intercept, 0 * intercept])
    rest, terms = np.asarray(intercept, np.float64), []
    for _ in range(3):
        fraction, exponent = np.frexp(rest)
        terms.append(np.ldexp(fraction.astype(np.float32).astype(np.float64), exponent))
        rest = rest - terms[-1]
    return np.stack(terms)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Model:
    """What `fit` returns. A pytree, so it passes through `jax.jit`, `jax.vmap` and `jax.grad`.

    Attributes:
        trees: Stacked over rounds. With one tree for each output the stack is (rounds, outputs), with scalar leaves.
            A fit under a transform keeps all `n_estimators` rounds, and those past `n_rounds` have leaves of 0.
        intercept_terms: (3,) or (3, outputs), which add up to `intercept` without losing float64 precision.
        history: "train" and, with a validation set, "valid": the weighted mean loss after each round that was run.
            Entry 0 is the intercept alone.
        status: 0, or the `Status` of a fit that failed under a transform.
        kept_rounds: `n_rounds`, as an int32 array.
        rule: The position of `method` in `RULES`, as an int32 array.
        resume: Named float arrays that let `init_model` go on exactly where this fit stopped.
        inverse_link: The name or function that turns raw scores into predictions. None if it was a function, and
            was not given to `load`.
    """

    trees: Tree
    intercept_terms: Any
    history: dict[str, Any]
    status: Any
    kept_rounds: Any
    rule: Any
    resume: dict[str, Any]
    inverse_link: str | Callable | None = dataclasses.field(metadata={"static": True})

    @property
    def columns(self) -> Schema:
        return self.trees.columns

    @property
    def intercept(self) -> Any:
        """The raw score before any tree: a scalar, or (outputs,)."""
        terms = self.intercept_terms
        terms = terms if isinstance(terms, jax.core.Tracer) else np.asarray(terms, np.float64)
        return terms.sum(np.ndim(self.status))

    @property
    def n_rounds(self) -> Any:
        """The rounds that predictions use. After early stopping, that is the best round."""
        rounds = self.kept_rounds
        return rounds if isinstance(rounds, jax.core.Tracer) or np.ndim(rounds) else int(rounds)

    @property
    def method(self) -> str:
        """The rule of the last round: "newton", "secant" or "gradient"."""
        return RULES[int(self.rule)]
