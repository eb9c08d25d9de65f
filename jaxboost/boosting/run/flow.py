"""Loops and branches that are written once: they run in Python in a plain fit, and as `lax` operations when traced.

In a plain fit a condition is read back from the device. So that nothing is computed operation by operation, the
code around these helpers only passes arrays on, and each condition is the result of a stage.
"""

import contextlib
import contextvars
import operator
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import get_opaque_trace_state

from jaxboost.boosting.run import replay

Carry = TypeVar("Carry")
Entry = TypeVar("Entry")
Result = TypeVar("Result")
Scalar = jax.Array | np.bool_ | np.int32

_skipped: contextvars.ContextVar[list[Scalar] | None] = contextvars.ContextVar("skipped", default=None)
with jax.core.eval_context():
    _NOT_TRACING = get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether this thread is inside a JAX transform, such as `jit`, `vmap` or `grad`."""
    return get_opaque_trace_state() != _NOT_TRACING


def is_traced(*trees: object) -> bool:
    """Whether work on these must be traced: one of them is, or JAX is recording all operations, as under `jit`."""
    return is_tracing() and any(
        isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((trees, jax.device_put(0)))
    )


def read(scalar: Scalar) -> int:
    """A boolean or an integer on the host. Through NumPy it takes a third of the time of `int(scalar)`."""
    value = np.asarray(scalar).item()
    if (recorder := replay.recorder.get()) is not None:
        recorder.read(scalar, value)  # type: ignore[arg-type]
    return value


def cond(holds: Scalar, if_true: Callable[[], Result], if_false: Callable[[], Result]) -> Result:
    if is_tracing():
        return lax.cond(holds, if_true, if_false)
    return if_true() if read(holds) else if_false()


def while_loop(goes_on: Callable[[Carry], Scalar], body: Callable[[Carry], Carry], carry: Carry) -> Carry:
    if is_tracing():
        return lax.while_loop(goes_on, body, carry)
    while read(goes_on(carry)):
        carry = body(carry)
    return carry


@contextlib.contextmanager
def guessing() -> Iterator[list[Scalar]]:
    """In this block, loops that usually run once do so without asking. The list gets the conditions that they skip.

    What the block computes is right only if all of those turn out to be false.
    """
    skipped: list[Scalar] = []
    token = _skipped.set(skipped)
    try:
        yield skipped
    finally:
        _skipped.reset(token)


def repeat(
    body: Callable[[Carry], tuple[Carry, Result, Scalar]], carry: Carry, *, usually_once: bool = False
) -> tuple[Carry, Result]:
    """Run `body` at least once. It returns the next carry, a result, and whether to run again."""
    if is_tracing():
        shapes = jax.eval_shape(body, carry)[1]
        no_result = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
        first: tuple[Carry, Result, Scalar] = carry, no_result, np.True_
        return lax.while_loop(lambda last: last[2], lambda last: body(last[0]), first)[:2]
    while True:
        carry, result, again = body(carry)
        if usually_once and (skipped := _skipped.get()) is not None:
            skipped.append(again)
            return carry, result
        if not read(again):
            return carry, result
        del result  # so that the next run can use its memory


def replayed_loop(body: Callable[[Carry], tuple[Carry, Scalar]], *, records: bool) -> Callable[[Carry], Carry]:
    """A function that runs `body` from a carry for as long as it asks to, and in a plain fit replays it if it can."""
    replayed = replay.Replayed(body, records=records)

    def run(carry: Carry) -> Carry:
        if is_tracing():
            first: tuple[Carry, Scalar] = carry, np.True_
            return lax.while_loop(lambda last: last[1], lambda last: body(last[0]), first)[0]
        flat = replay.Flat.of(carry)
        while True:
            flat, again = replayed(flat)
            if not read(again.tree()):
                return flat.tree()

    return run


def for_loop(count: int | Scalar, body: Callable[[Scalar, Carry], Carry], carry: Carry) -> Carry:
    """`carry = body(index, carry)` for each int32 index below `count`. With a Python count it can be differentiated."""
    if isinstance(count, int) and count == 1:
        return body(np.int32(0), carry)
    if not is_tracing():
        for index in range(count if isinstance(count, int) else read(count)):
            carry = body(np.int32(index), carry)
        return carry
    if isinstance(count, int):
        return lax.scan(lambda carry, index: (body(index, carry), None), carry, jnp.arange(count, dtype=np.int32))[0]
    return lax.fori_loop(np.int32(0), count, body, carry)


def scan(body: Callable[[Carry, Entry], tuple[Carry, Result]], carry: Carry, stacked: Entry) -> tuple[Carry, Result]:
    """As `lax.scan`. In a plain fit, `stacked` has at least one entry, and it and the results are NumPy arrays."""
    if is_tracing():
        return lax.scan(body, carry, stacked)
    results = []
    for index in range(len(jax.tree.leaves(stacked)[0])):
        carry, result = body(carry, jax.tree.map(operator.itemgetter(index), stacked))
        results.append(result)
    return carry, stack(results)


def stack(entries: list[Result]) -> Result:
    """Pytrees of arrays as one of NumPy arrays, with a new first axis."""
    return jax.tree.map(lambda *arrays: np.stack([np.asarray(array) for array in arrays]), *entries)
