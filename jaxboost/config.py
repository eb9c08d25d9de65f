"""The settings of a fit, and the library's size limits."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, cast, runtime_checkable

import jax
import numpy as np

from jaxboost.choice import Choice

MAX_ROWS = 2**30 - 2**16  # every row may round one fixed-point unit up, on top of 2^30 units in all
MAX_FEATURES = 2**20
MAX_CELLS = 2**36  # rows times features on one host, of a dense table, whose codes take up to two bytes for each
MAX_BINS = 2**16 - 1  # bins or categories of one column; one more code stands for a missing value
MAX_OUTPUTS = 2**12
MAX_SCORES = 2**31  # rows times outputs
MAX_DEPTH = 32
MAX_LEAVES = 2**20
MAX_MODEL_BYTES = 2**33
MAX_HISTOGRAM_BYTES = 2**34

Number = float | jax.Array
Feature = int | str
Schedule = Callable[[jax.Array], Number]

_CHOICES = {
    "multi_strategy": ("auto", "multi_output_tree", "one_output_per_tree"),
    "backend": ("auto", "xla", "cpu", "cuda"),
}
_METHODS = ("auto", "newton", "gradient")
_MAX_ROUNDS = 2**31 - 1
_SEEDS = 2**32
_COUNTS = {
    "max_depth": (1, MAX_DEPTH),
    "max_leaves": (2, MAX_LEAVES),
    "early_stopping_rounds": (1, _MAX_ROUNDS),
    "random_state": (0, _SEEDS - 1),
}
_FRACTIONS = ("subsample", "colsample_bytree", "colsample_bylevel")
_PENALTIES = ("reg_lambda", "reg_alpha", "leaf_penalty", "min_child_weight", "feature_reuse_penalty")
# What None means in a plain fit. An automatic one chooses these.
PLAIN = {"learning_rate": 0.1, "max_depth": 6, **dict.fromkeys(_FRACTIONS, 1.0), "target_statistics": False}
_PLAIN_ROUNDS = 100
_CHOSEN = "best_"
_OPTIONAL = ("max_leaves", "early_stopping_rounds", "reg_lambda", "min_child_weight", "feature_reuse_penalty", *PLAIN)
TRACED = ("learning_rate", *_PENALTIES, *_FRACTIONS, "intercept", "random_state")


@runtime_checkable
class _NamedRule(Protocol):
    """Enough of `jaxboost.Rule` to tell one."""

    def gradients(self, *args: Any, **kwargs: Any) -> Any: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """How to boost. A pytree: rates, penalties, the intercept and the seed are traced; sizes and choices are static.

    A tree with T leaves of values w minimises `Σ weight·loss + γT + ½λΣw² + αΣ|w|`.

    Attributes:
        n_estimators: Rounds to run; with `init_model`, rounds to add. "auto" chooses the rounds on held-out rows, and
            with them the rate, depth, sampling and target statistics, where those are None.
        learning_rate: Every leaf is multiplied by this: a number, or a function of the round. None is 0.1.
        max_depth: Levels of splits in a tree. None is 6.
        max_leaves: Keep only the splits of highest gain.
        reg_lambda: λ. None chooses it from the loss's own curvature, so that it has no units.
        reg_alpha: α.
        leaf_penalty: γ, the gain that a split must exceed. XGBoost's `gamma` is twice this.
        min_child_weight: The least summed curvature of a leaf. None chooses it as for `reg_lambda`.
        feature_reuse_penalty: How strongly a feature is discounted at the depths where recent trees used it. 0 makes
            every split the greedy one. None is 1.5 under `method="auto"`, and 0 under "newton" and "gradient".
        subsample: The chance of a row to take part in a round. None is 1, here and for the next two.
        colsample_bytree: The share of features that a tree may use.
        colsample_bylevel: The share of the tree's features that a level may use.
        target_statistics: Whether categories may also be split by their mean gradient and their count. None is False.
        monotone_constraints: -1, 0 or 1 for each feature, or a mapping from names or positions to those.
        interaction_constraints: Sets of features. The features on a path from the root all lie in one set.
        early_stopping_rounds: Stop after so many rounds without a lower validation loss, and keep the best round.
        intercept: The starting raw score. None finds the constant that minimises the loss.
        multi_strategy: With several outputs, one tree with vector leaves or one tree for each output.
        method: "newton", "gradient" (Friedman's, with a line search), or "auto", which trains any loss. A
            `Model.choice` repeats what "auto" chose. A `Rule` of your own is used as it is.
        gain: `fn(G_left, H_left, G_right, H_right)`, the worth of a split. None is the fall in the penalised loss.
        backend: The kernels that grow trees. "auto" takes the tuned ones for the device.
        n_jobs: Threads of the CPU kernels. None or -1 uses every core.
        random_state: The seed of sampling and rounding.
    """

    n_estimators: int | Literal["auto"] = _PLAIN_ROUNDS
    learning_rate: Number | Schedule | None = None
    max_depth: int | None = None
    max_leaves: int | None = None
    reg_lambda: Number | None = None
    reg_alpha: Number = 0.0
    leaf_penalty: Number = 0.0
    min_child_weight: Number | None = None
    feature_reuse_penalty: Number | None = None
    subsample: Number | None = None
    colsample_bytree: Number | None = None
    colsample_bylevel: Number | None = None
    target_statistics: bool | None = None
    monotone_constraints: Sequence[int] | Mapping[Feature, int] | None = None
    interaction_constraints: Sequence[Sequence[Feature]] | None = None
    early_stopping_rounds: int | None = None
    intercept: Any = None
    multi_strategy: Literal["auto", "multi_output_tree", "one_output_per_tree"] = "auto"
    method: Literal["auto", "newton", "gradient"] | Choice | _NamedRule = "auto"
    gain: Callable[..., jax.Array] | None = None
    backend: Literal["auto", "xla", "cpu", "cuda"] = "auto"
    n_jobs: int | None = None
    random_state: int | jax.Array = 0

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            self._require(name, getattr(self, name) in choices, f"one of {', '.join(map(repr, choices))}")
        is_method = (
            self.method in _METHODS if isinstance(self.method, str) else isinstance(self.method, Choice | _NamedRule)
        )
        self._require("method", is_method, f"one of {', '.join(map(repr, _METHODS))}, a model's choice or a Rule")
        self._require("gain", self.gain is None or callable(self.gain), "None or a function")
        self._require("target_statistics", self.target_statistics in (None, True, False), "None, True or False")
        if not self.is_automatic:
            self._require_numbers(
                "n_estimators", "iu", 0, _MAX_ROUNDS, f"'auto' or a whole number from 0 to {_MAX_ROUNDS}"
            )
        for name, (low, high) in _COUNTS.items():
            self._require_numbers(name, "iu", low, high, f"a whole number from {low} to {high}")
        for name in _FRACTIONS:
            self._require_numbers(name, "iuf", math.ulp(0), 1, "above 0 and at most 1")
        for name in _PENALTIES:
            self._require_numbers(name, "iuf", 0, np.finfo(float).max, "finite and not negative")
        if not callable(self.learning_rate):
            self._require_numbers("learning_rate", "iuf", math.ulp(0), np.finfo(float).max, "finite and above 0")
        jobs = self.n_jobs
        self._require("n_jobs", jobs is None or (isinstance(jobs, numbers.Integral) and jobs != 0), "None or a count")
        if self.intercept is not None and not isinstance(self.intercept, jax.core.Tracer):
            self._require("intercept", bool(np.isfinite(np.asarray(self.intercept, float)).all()), "finite")
        object.__setattr__(self, "monotone_constraints", _frozen_signs(self.monotone_constraints))
        object.__setattr__(self, "interaction_constraints", _frozen_sets(self.interaction_constraints))

    @property
    def is_automatic(self) -> bool:
        return isinstance(self.n_estimators, str) and self.n_estimators == "auto"

    def plain(self) -> "PlainConfig":
        """With the values that a plain fit takes for "auto" and None."""
        filled: dict[str, Any] = {name: value for name, value in PLAIN.items() if getattr(self, name) is None}
        if self.is_automatic:
            filled["n_estimators"] = _PLAIN_ROUNDS
        return cast(PlainConfig, dataclasses.replace(self, **filled) if filled else self)

    def reseeded(self, index: int) -> "Config":
        """For one of several fits that should not sample alike."""
        return dataclasses.replace(self, random_state=(int(self.random_state) + index) % _SEEDS)

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ValueError(f"{name} must be {wanted}, but is {getattr(self, name)!r}.")

    def _require_numbers(self, name: str, kinds: str, low: float, high: float, wanted: str) -> None:
        value = getattr(self, name)
        if isinstance(value, jax.core.Tracer):
            if name not in TRACED:
                raise TypeError(f"{name} sets the size of the program, so it cannot be traced. Pass a Python int.")
        elif value is not None or name not in _OPTIONAL:
            # A traced field may hold an array: a batch of settings for `jax.vmap`.
            array = np.asarray(value)
            is_number = array.dtype.kind in kinds and (name in TRACED or not array.ndim)
            self._require(name, is_number and all(low <= v <= high for v in array.ravel().tolist()), wanted)


class PlainConfig(Config):
    """The type of a Config in which nothing is left to choose."""

    n_estimators: int
    learning_rate: Number | Schedule
    max_depth: int
    subsample: Number
    colsample_bytree: Number
    colsample_bylevel: Number
    target_statistics: bool


def recorded_params(chosen: Mapping[str, float]) -> dict[str, np.ndarray]:
    """What an automatic fit chose, as entries of `Model.resume`."""
    return {_CHOSEN + name: np.asarray(value, np.float32) for name, value in chosen.items()}


def read_params(resume: Mapping[str, Any]) -> dict[str, int | float | bool]:
    """The inverse of `recorded_params`. Chosen numbers have few digits, so float32 holds them exactly enough."""
    kinds = {"n_estimators": int, "max_leaves": int, **{name: type(value) for name, value in PLAIN.items()}}
    stored = {name: resume[_CHOSEN + name] for name in kinds if _CHOSEN + name in resume}
    return {name: kinds[name](round(float(value), 6)) for name, value in stored.items()}


def checked_config(config: object) -> Config:
    if not isinstance(config, Config):
        raise TypeError(f"config must be a jaxboost.Config, not {type(config).__name__}.")
    return config


class _Signs(dict):
    """A mapping that can be part of a pytree's static data."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def _frozen_signs(signs: Any) -> Any:
    if signs is None:
        return None
    frozen = _Signs(signs) if isinstance(signs, Mapping) else tuple(np.ravel(signs).tolist())
    if any(sign not in (-1, 0, 1) for sign in (frozen.values() if isinstance(frozen, dict) else frozen)):
        raise ValueError(f"monotone_constraints must hold only -1, 0 and 1, but is {signs!r}.")
    return frozen


def _frozen_sets(sets: Any) -> Any:
    if sets is None:
        return None
    if any(isinstance(features, str | numbers.Number) for features in sets):
        raise ValueError(f"interaction_constraints must be lists of features, as in [[0, 1], [2]], but is {sets!r}.")
    return tuple(map(tuple, sets))


_STATIC = tuple(field.name for field in dataclasses.fields(Config) if field.name not in TRACED)


def _flatten(config: Config) -> tuple[list, tuple]:
    """A schedule is no array, so it travels with the static fields."""
    static = {name: getattr(config, name) for name in _STATIC}
    traced = {name: getattr(config, name) for name in TRACED}
    if callable(config.learning_rate):
        static["learning_rate"] = config.learning_rate
        traced["learning_rate"] = None
    return list(traced.values()), tuple(static.items())


def _unflatten(static: tuple, traced: Any) -> Config:
    # JAX rebuilds pytrees around placeholders and gradients, which are no valid settings: skip the checks.
    config = object.__new__(Config)
    vars(config).update(zip(TRACED, traced, strict=True))
    vars(config).update(static)
    return config


jax.tree_util.register_pytree_node(Config, _flatten, _unflatten)
