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

_NOT_TRACEABLE = (
    "The loss cannot be traced by JAX. Write it with jax.numpy instead of numpy or math, and with "
    "jnp.where(condition, a, b), jnp.maximum or jnp.abs instead of `if`, max or boolean indexing."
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

        try:
            closed = jax.make_jaxpr(call)(args, {name: offered[name] for name in names})
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise TypeError(_NOT_TRACEABLE) from error
        # Nothing that is kept may refer to the constants as traced: while JAX's float32 copy of a NumPy array lives,
        # JAX hands it out again, even after the array has been written to.
        constants = [np.array(c) if isinstance(c, np.ndarray) else c for c in closed.consts]
        jaxpr = closed.jaxpr
        if constants:
            jaxpr = jax.make_jaxpr(functools.partial(_evaluate, jaxpr))(constants, *closed.in_avals).jaxpr
        fingerprint = _fingerprint(jaxpr)
        if differentiated and _has_custom_rule(fingerprint):  # a custom derivative is not part of the value's jaxpr
            slope = jax.make_jaxpr(jax.grad(lambda *flat: _evaluate(jaxpr, *flat).sum(), 1))(
                constants, *closed.in_avals
            )
            fingerprint = fingerprint, _fingerprint([slope.jaxpr, slope.consts])
        return cls(constants, _shared_code(_Traced(fingerprint, jaxpr)), names, closed.out_avals[0].shape)

    def __call__(self, *args: Any, named: Mapping[str, Any]) -> jax.Array:
        flat = jax.tree.leaves((self.constants, args, {name: named[name] for name in self.names}))
        return jnp.asarray(jax.core.eval_jaxpr(self.code.jaxpr, [], *flat)[0])


def _evaluate(jaxpr: Any, constants: list[Any], *flat: Any) -> jax.Array:
    given = len(jaxpr.constvars)
    return jnp.asarray(jax.core.eval_jaxpr(jaxpr, constants[:given], *constants[given:], *flat)[0])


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
