"""A fitted model: an intercept plus a sum of trees."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxboost.data.schema import Schema, Summarized
from jaxboost.losses.links import NAMES, apply_link
from jaxboost.model.build import stack
from jaxboost.model.nodes import Nodes, check_shapes, nodes
from jaxboost.model.predict import leaf_indices, raw_scores
from jaxboost.model.status import raise_for
from jaxboost.model.tree import Tree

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


def check_link(link: Any) -> None:
    if not callable(link) and link not in NAMES:
        raise ValueError(f"inverse_link must be a function or one of {', '.join(NAMES)}, but is {link!r}.")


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

    @staticmethod
    def from_trees(
        trees: Iterable[Any], intercept: Any = 0.0, inverse_link: str | Callable = "identity", columns: Any = None
    ) -> "Model":
        """A model whose raw score is `intercept` plus the sum of `trees`.

        Args:
            trees: One entry for each round: a `Tree`, or a list with one scalar tree for each output.
            intercept: A number, or one for each output.
            inverse_link: A name or a function, as in `Loss`.
            columns: The input's column names in order, their count, or another model's `columns`. By default, the
                features that the trees mention: by position, or by name in the order in which they first appear.
        """
        check_link(inverse_link)
        stacked = stack(trees, columns)
        shape, start = _score_shape(stacked), np.asarray(intercept, np.float64)
        if start.shape not in ((), shape) or not np.isfinite(start).all():
            raise ValueError(f"intercept must be finite and have the shape {shape} of a score, but is {intercept!r}.")
        terms, zero = split_intercept(np.broadcast_to(start, shape)), np.zeros((), np.int32)
        model = Model(stacked, terms, {}, zero, np.array(len(stacked), np.int32), zero, {}, inverse_link)
        model.nodes()
        return model

    @functools.cached_property
    def columns(self) -> Schema:
        return Summarized(self.trees.columns)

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

    def predict(self, X: Any, *, offset: Any = None, n_rounds: Any = None, temperature: Any = None) -> Any:
        """The inverse link of `predict_raw`, which describes the arguments."""
        if self.inverse_link is None:
            raise ValueError(
                "This model's inverse link was a function, and files hold no code. Pass the function again with "
                "load(path, inverse_link=...), or use predict_raw."
            )
        return apply_link(self.inverse_link, raw_scores(self, X, offset, n_rounds, temperature))

    def predict_raw(self, X: Any, *, offset: Any = None, n_rounds: Any = None, temperature: Any = None) -> Any:
        """Raw scores, (rows,) or (rows, outputs): NumPy float64, or a JAX array if X is one or anything is traced.

        Args:
            X: A table with the training columns.
            offset: Added to the scores: a number, or an array of their shape.
            n_rounds: Use only so many rounds.
            temperature: Smooth the numeric splits, so that scores have a derivative in X: the share
                `sigmoid((threshold - x) / temperature)` of a row goes left. One number or one for each feature, in
                the feature's units. 0 keeps a split hard.
        """
        return raw_scores(self, X, offset, n_rounds, temperature)

    def apply(self, X: Any) -> Any:
        """The leaf that each row reaches: int32 (rows, rounds), or (rows, rounds, outputs) with a tree per output.

        A traced model gives all its rounds, kept or not, and -1 if its fit failed.
        """
        return leaf_indices(self, X)

    @functools.cached_property
    def _is_traced(self) -> bool:
        return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(self))

    @functools.cached_property
    def _checked(self) -> bool:
        """True, once the model has passed the checks that its arrays allow: traced indices cannot be read."""
        if self._is_traced:
            self.check()
        else:
            self.nodes()
        return True

    @functools.cached_property
    def _forest(self) -> Any:
        """The tables of the CPU predictor."""
        from jaxboost.model.pack import pack

        # An array that was changed in place later would leave the tables stale, so the model takes frozen copies.
        object.__setattr__(self, "trees", jax.tree.map(_frozen, self.trees))
        return pack(self.nodes())

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __repr__(self) -> str:
        known = [f"trees={self.trees!r}", f"inverse_link={getattr(self.inverse_link, '__name__', self.inverse_link)!r}"]
        scalars = (self.status, self.kept_rounds, self.rule)
        if all(_is_known(scalar) for scalar in scalars):
            if self.status:
                return f"Model(failed with status {int(self.status)}; any use of it says why)"
            known[:0] = [f"n_rounds={self.n_rounds}", f"method={dict(enumerate(RULES)).get(int(self.rule))!r}"]
        return f"Model({', '.join(known)})"

    def nodes(self, n_rounds: int | None = None) -> Nodes:
        """The checked, flat view of the first `n_rounds` rounds, by default those kept. Raises if the fit failed."""
        self.check(n_rounds)
        return nodes(jax.tree.map(np.asarray, self.trees)[: self.n_rounds if n_rounds is None else n_rounds])

    def check(self, n_rounds: Any = None) -> None:
        """Raise unless this is one model, from a fit that succeeded, with `n_rounds` rounds. Traced values pass."""
        if np.ndim(self.status):
            raise ValueError(
                f"This is a batch of models of shape {np.shape(self.status)}. Use it under jax.vmap, or take one "
                "with jax.tree.map(lambda array: array[i], models)."
            )
        if not isinstance(self.status, jax.core.Tracer):
            raise_for(int(self.status), "The fit that made this model failed. ")
        check_shapes(self.trees)
        if not self.trees.shape or np.shape(self.intercept_terms) != (3, *_score_shape(self.trees)):
            raise ValueError("A model's trees must be stacked over rounds, and have the outputs of its intercept.")
        if self.intercept_terms.dtype.kind != "f":
            raise ValueError(f"A model's intercept_terms must be floats, but are {self.intercept_terms.dtype}.")
        most = len(self.trees)
        if not isinstance(self.kept_rounds, jax.core.Tracer):
            if not _is_known(self.kept_rounds) or not 0 <= self.n_rounds <= most:
                raise ValueError(f"The model keeps {self.kept_rounds} rounds, but has trees for {most}.")
            most = self.n_rounds
        if n_rounds is None:
            return
        count = n_rounds if isinstance(n_rounds, jax.core.Tracer) else np.asarray(n_rounds)
        if count.shape or count.dtype.kind not in "iu":
            raise TypeError(f"n_rounds must be a whole number, but is {n_rounds!r}.")
        if not isinstance(n_rounds, jax.core.Tracer) and not 0 <= n_rounds <= most:
            raise ValueError(f"n_rounds must be from 0 to the model's {most}, but is {n_rounds}.")


def as_model(given: Any) -> Model:
    """A model, or that of a fitted estimator."""
    model = getattr(given, "model_", given)
    if not isinstance(model, Model):
        raise TypeError(f"Expected a Model or a fitted jaxboost estimator, but got: {type(given).__name__}.")
    return model


def _score_shape(trees: Tree) -> tuple[int, ...]:
    """() or (outputs,)."""
    return trees.shape[1:] + trees.values.shape[len(trees.shape) + 1 :]


def _frozen(array: Any) -> Any:
    if isinstance(array, np.ndarray) and array.flags.writeable:
        array = array.copy()
        array.flags.writeable = False
    return array


def _is_known(scalar: Any) -> bool:
    """Whether this is one integer, rather than a tracer, a batch, or a placeholder that JAX put in a pytree."""
    is_number = isinstance(scalar, int | np.generic | np.ndarray | jax.Array) and not isinstance(
        scalar, jax.core.Tracer
    )
    return is_number and not np.ndim(scalar) and np.asarray(scalar).dtype.kind in "iu"
