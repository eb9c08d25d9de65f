"""A user's function, traced into a value that compiled programs can be looked up by.

Keying programs on the function itself would recompile for a lambda defined again, and would serve a stale program
after a global changes. A `Formula` is equal to another exactly when they compute the same thing.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.tree_util import PyTreeDef

_NOT_TRACEABLE = (
    "{what} cannot be traced by JAX. Write it with jax.numpy instead of numpy or math, and with "
    "jnp.where(condition, a, b), jnp.maximum or jnp.abs instead of `if`, max or boolean indexing. To index a list or "
    "a NumPy array by one of its arguments, first convert that with jnp.asarray."
)
_KEPT_CODES = 256


@dataclasses.dataclass(eq=False)
class Code:
    """A jaxpr. Those that compute the same thing share one `Code`, so every stage's call compares them by identity."""

    jaxpr: core.Jaxpr


@dataclasses.dataclass(frozen=True)
class _Traced:
    fingerprint: Hashable
    jaxpr: core.Jaxpr = dataclasses.field(compare=False)


@functools.lru_cache(_KEPT_CODES)
def _shared_code(traced: _Traced) -> Code:
    return Code(traced.jaxpr)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Formula:
    """`fn(*args, **named)` at fixed shapes. Arrays and tracers that it closes over are traced as `constants`."""

    constants: list[Any]
    code: Code = dataclasses.field(metadata={"static": True})
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def trace(cls, fn: Callable, args: tuple, offered: Mapping[str, Any], *, differentiated: bool = False) -> "Formula":
        """Trace `fn` for arguments of these shapes, passing those of `offered` that it names."""
        names = wanted_names(fn, len(args), offered)

        def call(args: tuple, named: dict[str, Any]) -> jax.Array:
            result = fn(*args, **named)
            if result is None or isinstance(result, tuple | list):
                raise TypeError(f"A loss returns its value alone, one scalar, not {type(result).__name__}.")
            return jnp.asarray(result).astype(args[0].dtype) if differentiated else jnp.asarray(result)

        closed, _ = _trace("The loss", call, args, {name: offered[name] for name in names})
        constants, jaxpr = _without_constants(closed)
        fingerprint = _fingerprint(jaxpr)
        if differentiated and _has_custom_rule(fingerprint):  # a custom derivative is not part of the value's jaxpr
            slope = jax.make_jaxpr(jax.grad(lambda *flat: _evaluate(jaxpr, *flat)[0].sum(), 1))(
                constants, *closed.in_avals
            )
            fingerprint = fingerprint, _fingerprint([slope.jaxpr, slope.consts])
        return cls(constants, _shared_code(_Traced(fingerprint, jaxpr)), names, closed.out_avals[0].shape)

    def __call__(self, *args: Any, named: Mapping[str, Any]) -> jax.Array:
        flat = jax.tree.leaves((self.constants, args, {name: named[name] for name in self.names}))
        return jnp.asarray(jax.core.eval_jaxpr(self.code.jaxpr, [], *flat)[0])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Function:
    """As a `Formula`, for a user's function of pytrees that is no loss: a schedule, a gain or a method of a rule."""

    constants: list[jax.Array]
    code: Code = dataclasses.field(metadata={"static": True})
    structure: PyTreeDef = dataclasses.field(metadata={"static": True})

    @classmethod
    def trace(cls, what: str, fn: Callable, *args: object) -> "Function":
        """For arguments shaped like these. Messages call the function `what`."""
        closed, structure = _trace(what, fn, *args)
        constants, jaxpr = _without_constants(closed)
        return cls(constants, _shared_code(_Traced(_fingerprint(jaxpr), jaxpr)), structure)

    def __call__(self, *args: object) -> Any:
        return self.structure.unflatten(_evaluate(self.code.jaxpr, self.constants, *jax.tree.leaves(args)))


def holds_code(structure: PyTreeDef) -> bool:
    """Whether a pytree of this structure has a function of the user's in it."""
    node = structure.node_data()
    return node is not None and (node[0] in (Formula, Function) or any(map(holds_code, structure.children())))


def _trace(what: str, fn: Callable, *args: object) -> tuple[core.ClosedJaxpr, PyTreeDef]:
    """The jaxpr, and the structure of its results. JAX would remember `fn`, so it is given a new function."""
    try:
        closed, results = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*args)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise TypeError(_NOT_TRACEABLE.format(what=what)) from error
    return closed, jax.tree.structure(results)


def _without_constants(closed: core.ClosedJaxpr) -> tuple[list[Any], core.Jaxpr]:
    """The constants, and a jaxpr that takes them as its first arguments."""
    # Nothing that is kept may refer to the constants as traced: while JAX's float32 copy of a NumPy array lives,
    # JAX hands it out again, even after the array has been written to.
    constants = [np.array(c) if isinstance(c, np.ndarray) else c for c in closed.consts]
    if not constants:
        return [], closed.jaxpr
    return constants, jax.make_jaxpr(functools.partial(_evaluate, closed.jaxpr))(constants, *closed.in_avals).jaxpr


def _evaluate(jaxpr: Any, constants: list[Any], *flat: Any) -> list[jax.Array]:
    given = len(jaxpr.constvars)
    results = jax.core.eval_jaxpr(jaxpr, constants[:given], *constants[given:], *flat)
    return [jnp.asarray(result) for result in results]


def taken_names(fn: Callable, positional: int, offered: Mapping[str, Any]) -> tuple[str, ...]:
    """The offered names that `fn` takes after its positional arguments."""
    parameters = list(inspect.signature(fn).parameters.values())
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    return tuple(sorted(name for name in offered if takes_all or name in [p.name for p in parameters[positional:]]))


def wanted_names(fn: Callable, positional: int, offered: Mapping[str, Any]) -> tuple[str, ...]:
    """`taken_names`, once it is known that `fn` needs no others."""
    names = taken_names(fn, positional, offered)
    try:
        inspect.signature(fn).bind(*[None] * positional, **dict.fromkeys(names))
    except TypeError as error:
        if "where" not in offered and "where" in inspect.signature(fn).parameters:
            raise TypeError(
                "The loss takes `where`, as one that sees many rows does, but it is given one row at a time. Write "
                "Loss(fn, over='dataset') or Loss(fn, over='group')."
            ) from None
        raise TypeError(
            f"The loss cannot be called as fn(raw, y, **named): {error}. Give constants as Loss(fn, params={{...}}) "
            "and per-row columns as dataset(..., extra={...}); in an estimator, as loss_params={...} and "
            f"fit(..., extra={{...}}). The names on offer are {sorted(offered)}."
        ) from None
    return names


def _has_custom_rule(fingerprint: Any) -> bool:
    if isinstance(fingerprint, tuple):
        return any(map(_has_custom_rule, fingerprint))
    return isinstance(fingerprint, str) and fingerprint.startswith("custom_")


def _fingerprint(part: Any) -> Hashable:
    """Every operation, type and constant of a jaxpr or of one of its parameters."""
    if isinstance(part, core.Jaxpr | core.ClosedJaxpr):
        jaxpr = part if isinstance(part, core.Jaxpr) else part.jaxpr
        made = [*jaxpr.constvars, *jaxpr.invars, *(var for step in jaxpr.eqns for var in step.outvars)]
        number = {var: index for index, var in enumerate(made)}

        def atoms(used: Any) -> tuple:
            return tuple(_fingerprint(np.asarray(a.val)) if isinstance(a, core.Literal) else number[a] for a in used)

        steps = tuple((s.primitive.name, atoms(s.invars), _fingerprint(_settings(s))) for s in jaxpr.eqns)
        return tuple(var.aval for var in made), steps, atoms(jaxpr.outvars)
    if isinstance(part, jax.core.Tracer):
        return object()
    if isinstance(part, np.ndarray | jax.Array):
        return part.shape, part.dtype.str, np.asarray(part).tobytes()
    if isinstance(part, tuple | list):
        return tuple(map(_fingerprint, part))
    return part if isinstance(part, Hashable) else repr(part)


def _settings(step: Any) -> list:
    """An operation's parameters and the constants of its inner jaxprs, less the closures of custom derivatives."""
    is_custom = step.primitive.name.startswith("custom_")
    kept = [value for name, value in sorted(step.params.items()) if not is_custom or name == "call_jaxpr"]
    inner = [item for value in kept for item in (value if isinstance(value, tuple) else (value,))]
    return [kept, [getattr(item, "consts", ()) for item in inner]]
