"""A fitted model: an intercept plus a sum of trees."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxboost.choice import RULES, Choice, recorded_choice
from jaxboost.config import read_params
from jaxboost.data.alignment import require_aligned
from jaxboost.data.arrays import Array, ColumnLike, TableLike, is_tracer
from jaxboost.data.schema import Column, Schema, Summarized
from jaxboost.losses.links import NAMES, apply_link, named_arguments
from jaxboost.model.build import stack
from jaxboost.model.nodes import Nodes, check_shapes, nodes
from jaxboost.model.pickling import ByValue, Unsaved, unwrapped
from jaxboost.model.predict import leaf_indices, linked, raw_scores
from jaxboost.model.status import raise_for
from jaxboost.model.tree import Tree

if TYPE_CHECKING:
    from jaxboost.kernels.cpu.predict.tables import Forest

_INTERCEPT_TERMS = 3  # of 24 bits each, for the 53 of a float64
_PROBE_SCORES = np.array([0.7, -1.3, 2.9, 0.1, -0.4, 7.3, -6.1])  # in no order, so that "sort" shows
_OF_THE_WHOLE_FIT = ("reason", "start", "rules", "step")  # the part of `resume` that rounds do not change


def split_intercept(intercept: Array) -> Array:
    """(...) -> (3, ...) terms that each fit a float32's 24 bits, and whose sum is the float64 exactly."""
    if is_tracer(intercept):
        return jax.numpy.stack([intercept, 0 * intercept, 0 * intercept])
    rest = np.asarray(intercept, np.float64)
    terms = []
    for _ in range(_INTERCEPT_TERMS):
        fraction, exponent = np.frexp(rest)
        terms.append(np.ldexp(fraction.astype(np.float32).astype(np.float64), exponent))
        rest = rest - terms[-1]
    return np.stack(terms)


def check_link(link: str | Callable) -> None:
    if not callable(link) and link not in NAMES:
        raise ValueError(f"inverse_link must be a function or one of {', '.join(NAMES)}, but is {link!r}.")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Model:
    """What `fit` returns. A pytree, so it passes through `jax.jit`, `jax.vmap` and `jax.grad`.

    `model[:k]` is the model of the first k rounds. A fit under `jax.vmap` returns a batch of models, which has a `len`
    and is indexed like an array. Its predictions have the batch's axes first.

    Attributes:
        trees: Stacked over rounds. With one tree for each output the stack is (rounds, outputs), with scalar leaves.
            A fit under a transform keeps all `n_estimators` rounds, and those past `n_rounds` have leaves of 0.
        intercept_terms: (3,) or (3, outputs), which add up to `intercept` without losing float64 precision.
        history: "train" and, with a validation set, "valid": the weighted mean loss after each round that was run,
            or what a loss over the data set returns. Entry 0 is the intercept alone.
        status: 0, or the `Status` of a fit that failed under a transform.
        kept_rounds: `n_rounds`, as an int32 array.
        rule: The position of `method` in `RULES`, as an int32 array.
        resume: Named float arrays that let `init_model` go on exactly where this fit stopped.
        inverse_link: The name or function that turns raw scores into predictions. None if it was a function, and
            was not given to `load`.
        classes: The label of each class, if a classifier fitted the model. Otherwise None.
        params: The loss's parameters by name, as they were at the end of the fit. The inverse link may name them.
    """

    trees: Tree
    intercept_terms: Array
    history: dict[str, Array]
    status: Array
    kept_rounds: Array
    rule: Array
    resume: dict[str, Array]
    inverse_link: str | Callable | None = dataclasses.field(metadata={"static": True})
    classes: tuple[Hashable, ...] | None = dataclasses.field(default=None, metadata={"static": True})
    params: dict[str, Array] = dataclasses.field(default_factory=dict)

    @staticmethod
    def from_trees(
        trees: Iterable[Tree | float | Sequence],
        intercept: ArrayLike | Sequence[float] = 0.0,
        inverse_link: str | Callable = "identity",
        columns: int | Iterable[Column | str] | None = None,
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
        model = untrained_model(stack(trees, columns), intercept, inverse_link)
        model.nodes()
        return model

    @functools.cached_property
    def columns(self) -> Schema:
        return Summarized(self.trees.columns)

    @property
    def intercept(self) -> Array:
        """The raw score before any tree: a scalar, or (outputs,)."""
        terms = self.intercept_terms
        terms = terms if is_tracer(terms) else np.asarray(terms, np.float64)
        return terms.sum(np.ndim(self.status))

    @property
    def n_rounds(self) -> Array:
        """The rounds that predictions use. After early stopping, that is the best round."""
        rounds = self.kept_rounds
        return rounds if is_tracer(rounds) or np.ndim(rounds) else int(rounds)

    @property
    def method(self) -> str:
        """The rule of the last round: "newton", "secant", "trust_region" or "gradient"."""
        return RULES[int(self.rule)]

    @property
    def choice(self) -> Choice | None:
        """The start, rule and step that `method="auto"` took, and why. None under "newton" and "gradient"."""
        self.check()
        return recorded_choice(jax.device_get(self.resume), int(self.rule))

    @property
    def best_params(self) -> dict[str, int | float | bool]:
        """The settings that `n_estimators="auto"` chose, by their names in `Config`. Empty after a plain fit."""
        return read_params(self.resume)

    def predict(
        self,
        X: TableLike,
        *,
        offset: ColumnLike = None,
        extra: TableLike = None,
        n_rounds: Array | None = None,
        temperature: Array | None = None,
    ) -> Array:
        """The inverse link of `predict_raw`, which describes the other arguments.

        Args:
            extra: The columns that the inverse link names, as a dict or a frame. One number stands for all rows.
        """
        if self._is_batch:
            return self._of_each(
                lambda model: model.predict(X, offset=offset, extra=extra, n_rounds=n_rounds, temperature=temperature)
            )
        if self.inverse_link is None:
            raise ValueError(
                "This model's inverse link was a function, which was not restored. Pass it again with "
                "load(path, inverse_link=...) or dataclasses.replace(model, inverse_link=...), or use predict_raw."
            )
        if extra is not None:
            require_aligned(X=X, extra=extra)
        return linked(self.inverse_link, raw_scores(self, X, offset, n_rounds, temperature), self.params, extra)

    def predict_raw(
        self,
        X: TableLike,
        *,
        offset: ColumnLike = None,
        n_rounds: Array | None = None,
        temperature: Array | None = None,
    ) -> Array:
        """Raw scores, (rows,) or (rows, outputs): NumPy float64, or a JAX array if X is one or anything is traced.

        Args:
            X: A table with the training columns.
            offset: Added to the scores: a number, or an array of their shape.
            n_rounds: Use only so many rounds.
            temperature: Smooth the numeric splits, so that scores have a derivative in X: the share
                `sigmoid((threshold - x) / temperature)` of a row goes left. One number or one for each feature, in
                the feature's units. 0 keeps a split hard.
        """
        return self._of_each(lambda model: raw_scores(model, X, offset, n_rounds, temperature))

    def apply(self, X: TableLike) -> Array:
        """The leaf that each row reaches: int32 (rows, rounds), or (rows, rounds, outputs) with a tree per output.

        A traced model gives all its rounds, kept or not, and -1 if its fit failed.
        """
        return leaf_indices(self, X)

    def __getitem__(self, index: int | slice) -> "Model":
        """Of one model, `[:k]` keeps the first k rounds. Of a batch, an index or a slice chooses models."""
        if self._is_batch:
            range(len(self))[index]  # JAX clamps an index that is out of range, so iteration would never end
            return jax.tree.map(lambda array: array[index], self)
        if not isinstance(index, slice) or index.start not in (None, 0) or index.step not in (None, 1):
            raise TypeError(
                "A model can only be cut to its first k rounds, as model[:k]. For the trees of other rounds, index "
                "model.trees."
            )
        self.check()
        most = len(self.trees) if is_tracer(self.kept_rounds) else self.n_rounds
        rounds = len(range(most)[index])
        # What the later rounds learned of the data must not steer further training.
        resume = {name: array for name, array in self.resume.items() if rounds == most or name in _OF_THE_WHOLE_FIT}
        xp = jax.numpy if is_tracer(self.kept_rounds) else np
        return dataclasses.replace(
            self,
            trees=self.trees[:rounds],
            history={name: values[: rounds + 1] for name, values in self.history.items()},
            kept_rounds=xp.asarray(xp.minimum(self.n_rounds, rounds), np.int32),
            resume=resume,
        )

    def __len__(self) -> int:
        if not self._is_batch:
            raise TypeError("This is one model, not a batch of models. Its number of rounds is model.n_rounds.")
        return len(self.status)

    def __bool__(self) -> bool:
        return True

    @functools.cached_property
    def _is_batch(self) -> bool:
        return np.ndim(self.status) > 0

    @functools.cached_property
    def _members(self) -> "list[Model]":
        """The models of a batch, which keep their prepared tables from one prediction to the next."""
        on_host = jax.device_get(self)
        return [on_host[index] for index in range(len(self))]

    def _of_each(self, function: "Callable[[Model], Array]") -> Array:
        """The function of this model, or its results for the models of a batch, stacked."""
        if not self._is_batch:
            return function(self)
        of_member = operator.methodcaller("_of_each", function)
        if self._is_traced:
            return jax.vmap(of_member)(self)
        results = [of_member(model) for model in self._members]
        return results[0].__array_namespace__().stack(results)

    @functools.cached_property
    def _is_traced(self) -> bool:
        return any(map(is_tracer, jax.tree.leaves(self)))

    @functools.cached_property
    def _checked(self) -> bool:
        """True, once the model has passed the checks that its arrays allow: traced indices cannot be read."""
        if self._is_traced:
            self.check()
        else:
            self.nodes()
        return True

    @functools.cached_property
    def _forest(self) -> "Forest":
        """The tables of the CPU predictor."""
        from jaxboost.model.pack import pack

        # An array that was changed in place later would leave the tables stale, so the model takes frozen copies.
        object.__setattr__(self, "trees", jax.tree.map(_frozen, self.trees))
        return pack(self.nodes())

    def __getstate__(self) -> dict[str, object]:
        state = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return state | {"inverse_link": ByValue(self.inverse_link)} if callable(self.inverse_link) else state

    def __setstate__(self, state: dict[str, object]) -> None:
        link = unwrapped(state["inverse_link"])
        vars(self).update({"params": {}} | state)  # the pickles of version 0.1.0 have none
        vars(self)["inverse_link"] = None if isinstance(link, Unsaved) else link

    def __repr__(self) -> str:
        parts = []
        if all(map(_is_known, (self.status, self.kept_rounds, self.rule))):
            if self.status:
                return f"Model(failed with status {int(self.status)}; any use of it says why)"
            method = self.method if 0 <= self.rule < len(RULES) else None
            parts += [f"n_rounds={self.n_rounds}", f"method={method!r}"]
        parts += [f"trees={self.trees!r}", f"inverse_link={_link_name(self.inverse_link)!r}"]
        return f"Model({', '.join(parts)})"

    def nodes(self, n_rounds: int | None = None) -> Nodes:
        """The checked, flat view of the first `n_rounds` rounds, by default those kept. Raises if the fit failed."""
        self.check(n_rounds)
        return nodes(jax.tree.map(np.asarray, self.trees)[: self.n_rounds if n_rounds is None else n_rounds])

    def check(self, n_rounds: Array | None = None) -> None:
        """Raise unless this is one model, from a fit that succeeded, with `n_rounds` rounds. Traced values pass."""
        if np.ndim(self.status):
            raise ValueError(f"This is a batch of models of shape {np.shape(self.status)}. Take one with models[i].")
        if not is_tracer(self.status):
            raise_for(int(self.status), "The fit that made this model failed. ")
        check_shapes(self.trees)
        if not self.trees.shape or np.shape(self.intercept_terms) != (_INTERCEPT_TERMS, *_score_shape(self.trees)):
            raise ValueError("A model's trees must be stacked over rounds, and have the outputs of its intercept.")
        if self.intercept_terms.dtype.kind != "f":
            raise ValueError(f"A model's intercept_terms must be floats, but are {self.intercept_terms.dtype}.")
        most = len(self.trees)
        if not is_tracer(self.kept_rounds):
            if not _is_known(self.kept_rounds) or not 0 <= self.n_rounds <= most:
                raise ValueError(f"The model keeps {self.kept_rounds} rounds, but has trees for {most}.")
            most = self.n_rounds
        if n_rounds is None:
            return
        count = n_rounds if is_tracer(n_rounds) else np.asarray(n_rounds)
        if count.shape or count.dtype.kind not in "iu":
            raise TypeError(f"n_rounds must be a whole number, but is {n_rounds!r}.")
        if not is_tracer(n_rounds) and not 0 <= n_rounds <= most:
            raise ValueError(f"n_rounds must be from 0 to the model's {most}, but is {n_rounds}.")


def untrained_model(stacked: Tree, intercept: ArrayLike | Sequence[float], inverse_link: str | Callable) -> Model:
    """A model of trees that no fit of ours has grown, so that it has no history."""
    shape = _score_shape(stacked)
    start = np.asarray(intercept, np.float64)
    if start.shape not in ((), shape) or not np.isfinite(start).all():
        raise ValueError(f"intercept must be finite and have the shape {shape} of a score, but is {intercept!r}.")
    return Model(
        trees=stacked,
        intercept_terms=split_intercept(np.broadcast_to(start, shape)),
        history={},
        status=np.zeros((), np.int32),
        kept_rounds=np.array(len(stacked), np.int32),
        rule=np.zeros((), np.int32),
        resume={},
        inverse_link=inverse_link,
    )


def as_model(given: object) -> Model:
    """A model, or that of a fitted estimator."""
    model = getattr(given, "model_", given)
    if not isinstance(model, Model):
        raise TypeError(f"Expected a Model or a fitted jaxboost estimator, but got: {type(given).__name__}.")
    return model


def require_same_link(model: Model, link: str | Callable) -> None:
    """Refuse to add trees to scores that mean something else. Functions are compared by what they compute."""
    own = model.inverse_link
    if own == link or (own is None and callable(link)):
        return
    if own is None:
        raise ValueError("init_model's inverse link was a function. Give it again with load(path, inverse_link=...).")
    if (callable(own) or callable(link)) and _compute_the_same(own, link, np.shape(model.intercept)):
        return
    raise ValueError(
        f"init_model has the inverse link {_link_name(own)!r}, but the loss has "
        f"{_link_name(link)!r}, so their scores mean different things. Give the loss the model's link with "
        "Loss(fn, inverse_link=...), or start a new model with this one's scores as its offset."
    )


def _compute_the_same(first: str | Callable, second: str | Callable, score_shape: tuple[int, ...]) -> bool:
    """Links that need parameters or columns cannot be tried on scores alone, so only the names must agree."""
    needs = [{name for name, is_needed in named_arguments(link).items() if is_needed} for link in (first, second)]
    if any(needs):
        return needs[0] == needs[1]
    scores = np.resize(_PROBE_SCORES, (len(_PROBE_SCORES), *score_shape))
    ours = apply_link(first, scores)
    theirs = apply_link(second, scores)
    return ours.shape == theirs.shape and np.allclose(ours, theirs, equal_nan=True)


def _link_name(link: str | Callable | None) -> object:
    return getattr(link, "__name__", link)


def _score_shape(trees: Tree) -> tuple[int, ...]:
    """() or (outputs,)."""
    return trees.shape[1:] + trees.values.shape[len(trees.shape) + 1 :]


def _frozen(array: Array) -> Array:
    if isinstance(array, np.ndarray) and array.flags.writeable:
        array = array.copy()
        array.flags.writeable = False
    return array


def _is_known(scalar: Array) -> bool:
    """Whether this is one integer, rather than a tracer, a batch, or a placeholder that JAX put in a pytree."""
    if is_tracer(scalar) or not isinstance(scalar, int | np.generic | np.ndarray | jax.Array):
        return False
    return not np.ndim(scalar) and np.asarray(scalar).dtype.kind in "iu"
