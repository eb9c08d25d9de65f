"""Running a user's traced function on a formula's vectors, so that it may be written with `jax.numpy`.

An array of the jaxpr becomes a NumPy array of `Vector`s. Numbers of every type are float32.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.extend import core

from jaxboost.kernels.cpu.splits import elementary
from jaxboost.kernels.cpu.splits.formulas import PyTree, Vector
from jaxboost.kernels.jaxpr_types import type_of


def _larger(a: Vector, b: Vector) -> Vector:
    """NaN if either is."""
    return ((a > b) | ~a.equals(a)).choose(a, b)


def _smaller(a: Vector, b: Vector) -> Vector:
    return -_larger(-a, -b)


def _select(which: Vector, if_false: Vector, if_true: Vector) -> Vector:
    return which.choose(if_true, if_false)


_ELEMENTWISE: dict[str, Callable[..., Vector]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": operator.abs,
    "sign": lambda x: (x > 0).choose(1, (x < 0).choose(-1, x)),
    "max": _larger,
    "min": _smaller,
    "gt": operator.gt,
    "ge": operator.ge,
    "lt": operator.lt,
    "le": operator.le,
    "eq": Vector.equals,
    "ne": lambda a, b: ~a.equals(b),
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "is_finite": lambda x: abs(x) < math.inf,
    "select_n": _select,
    "square": lambda x: x * x,
    "sqrt": Vector.sqrt,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "cbrt": lambda x: (x < 0).choose(x.full(-1), 1) * elementary.power(abs(x), x.full(1 / 3)),
    "pow": elementary.power,
    "exp": elementary.exp,
    "exp2": lambda x: elementary.exp(x * math.log(2)),
    "expm1": elementary.expm1,
    "log": elementary.log,
    "log2": lambda x: elementary.log(x) / math.log(2),
    "log1p": elementary.log1p,
    "logistic": elementary.logistic,
    "tanh": elementary.tanh,
}
_REDUCTIONS = {f"reduce_{name}": _ELEMENTWISE[name] for name in ("max", "min", "and", "or")}
_REDUCTIONS |= {"reduce_sum": operator.add, "reduce_prod": operator.mul}
_MOVES = {"slice", "squeeze", "reshape", "broadcast_in_dim", "transpose", "rev", "copy", "stop_gradient"}
_MOVES |= {"concatenate", "split", "stack", "unstack"}
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}  # and the parameter that holds what they call


def run(jaxpr: core.Jaxpr, arguments: Sequence[PyTree], like: Vector) -> Vector:
    """The scalar result. Each argument is a vector or a sequence of them, from the same formula as `like`."""
    arrays = [
        _converted(np.array(argument, object).reshape(kind.shape), np.dtype(np.float32), kind.dtype)
        for argument, kind in zip(arguments, map(type_of, jaxpr.invars), strict=True)
    ]
    return _evaluate(jaxpr, [], arrays, like)[0].item()


def _evaluate(jaxpr: core.Jaxpr, constants: Sequence, arguments: list[np.ndarray], like: Vector) -> list[np.ndarray]:
    def constant(value: object) -> np.ndarray:
        return _converted(_each(like.full, np.asarray(value, float)), np.dtype(float), np.asarray(value).dtype)

    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(constant, constants), *arguments], strict=True))

    def read(atoms: Sequence[core.Var | core.Literal]) -> list[np.ndarray]:
        return [constant(atom.val) if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    for step in jaxpr.eqns:
        operands = read(step.invars)
        if (parameter := _CALLS.get(step.primitive.name)) is not None:
            called = step.params[parameter]
            results = _evaluate(called.jaxpr, called.consts, operands, like)
        elif step.primitive.name in _MOVES:
            results = _moved(step, operands)
        else:
            results = [_apply(step, operands)]
        values.update(zip(step.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _apply(step: core.JaxprEqn, operands: list[np.ndarray]) -> np.ndarray:
    name = step.primitive.name
    old = type_of(step.invars[0]).dtype if step.invars else None
    new = type_of(step.outvars[0]).dtype
    needs_integers = new.kind in "iu" and (name in ("div", "and", "or", "not") or (old is not None and old.kind == "f"))
    if not needs_integers:
        if name in _ELEMENTWISE:
            return _each(_ELEMENTWISE[name], *operands)
        if name in _REDUCTIONS:
            return _reduced(_REDUCTIONS[name], operands[0], step.params["axes"])
        if name == "integer_pow":
            return _each(functools.partial(elementary.integer_power, y=step.params["y"]), *operands)
        if name == "convert_element_type" and old is not None:
            return _converted(operands[0], old, new)
        if name == "dot_general" and not step.params["dimension_numbers"][1][0]:
            return np.array(np.tensordot(operands[0], operands[1], step.params["dimension_numbers"][0]), object)
    raise TypeError(
        f"The gain uses the operation {name!r}, which the CPU kernels lack. They have arithmetic, comparisons, where, "
        "maximum, minimum, abs, sign, logarithms, exponentials, roots, powers, tanh, sigmoid, sums and constant "
        "indices. Write it with those, or use the slower Config(backend='xla')."
    )


def _each(function: Callable[..., Vector], *arrays: np.ndarray) -> np.ndarray:
    broadcast = np.broadcast(*arrays)
    return np.array([function(*entries) for entries in broadcast], object).reshape(broadcast.shape)


def _converted(array: np.ndarray, old: np.dtype, new: np.dtype) -> np.ndarray:
    if (old.kind == "b") == (new.kind == "b"):
        return array
    return _each((lambda x: ~x.equals(0)) if new.kind == "b" else (lambda x: x.choose(x.full(1), 0)), array)


def _reduced(combine: Callable[..., Vector], array: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    leading = np.moveaxis(array, axes, range(len(axes)))
    terms = leading.reshape(-1, *leading.shape[len(axes) :])
    return functools.reduce(functools.partial(_each, combine), (terms[index, ...] for index in range(len(terms))))


def _moved(step: core.JaxprEqn, operands: list[np.ndarray]) -> list[np.ndarray]:
    """An operation that only moves entries is run on their positions."""
    entries = np.concatenate([operand.ravel() for operand in operands])
    ends = np.cumsum([operand.size for operand in operands])
    positions = [
        np.arange(end - operand.size, end, dtype=np.int32).reshape(operand.shape)
        for operand, end in zip(operands, ends, strict=True)
    ]
    with jax.core.eval_context():
        moved = step.primitive.bind(*positions, **step.params)
    return [np.array(entries[np.asarray(at)], object) for at in (moved if step.primitive.multiple_results else [moved])]
