"""Running a formula on vectors of cells inside a kernel.

A *formula* is plain arithmetic on scalars, with `where` from its arguments' array namespace. JAX runs it on arrays.
Here it runs once on `Vector`s, whose operators emit LLVM instructions, so the kernel has no copy of it to keep in step.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from llvmlite import ir

from jaxboost.kernels.cpu.runtime.emit import Function, broadcast, element
from jaxboost.kernels.cpu.runtime.language import INT, WORD

PyTree = Any

LANES = 16  # cells that are scored at once: two vectors of 256 bits, so that one's divisions overlap the other's
_FLOAT = ir.FloatType()
_INTS = ir.VectorType(INT, LANES)
_FLOATS = ir.VectorType(_FLOAT, LANES)


class Request(NamedTuple):
    """Write the results of `formula(shared, own, sign, sums of a cell)` for the cells from `start` to `stop`.

    The function returns the bits of the first result's maximum, or 0 if that is higher. It reads and writes whole
    vectors, so each line of results needs room for `LANES` more on either side.

    Attributes:
        shared: The address of that pytree's 32-bit numbers, leaf after leaf.
        own: Likewise.
        sign: The address of one float32.
        sums: The address of (channels, 2, `sums_stride`) int32, where the stride is a multiple of `LANES`.
        results: The address of (results, `results_stride`) float32. The first of a line belongs to cell `start`.
    """

    shared: int
    own: int
    sign: int
    sums: int
    sums_stride: int
    start: int
    stop: int
    results: int
    results_stride: int


class _Builders(NamedTuple):
    before_loop: ir.IRBuilder
    in_loop: ir.IRBuilder


def _operator(of_floats: str, of_ints: str = "", *condition: str, swap: bool = False) -> Callable[..., "Vector"]:
    """The method of `Vector` that emits one of these two instructions."""

    def apply(self: "Vector", other: "Vector | float") -> "Vector":
        instruction = of_floats if self.value.type == _FLOATS else of_ints
        return self.emit(instruction, *condition, operands=(other, self) if swap else (self, other))

    return apply


@dataclasses.dataclass(frozen=True, eq=False)
class Vector:
    """float32, int32 or bool values of `LANES` cells. What is the same for all cells is emitted before their loop."""

    value: ir.Value
    varies: bool
    builders: _Builders

    __add__ = _operator("fadd", "add")
    __radd__ = _operator("fadd", "add", swap=True)
    __sub__ = _operator("fsub", "sub")
    __rsub__ = _operator("fsub", "sub", swap=True)
    __mul__ = _operator("fmul", "mul")
    __rmul__ = _operator("fmul", "mul", swap=True)
    __truediv__ = _operator("fdiv")
    __rtruediv__ = _operator("fdiv", swap=True)
    __gt__ = _operator("fcmp_ordered", "icmp_signed", ">")
    __lt__ = _operator("fcmp_ordered", "icmp_signed", "<")
    __ge__ = _operator("fcmp_ordered", "icmp_signed", ">=")
    __le__ = _operator("fcmp_ordered", "icmp_signed", "<=")
    __and__ = _operator("", "and_")
    __or__ = _operator("", "or_")
    __lshift__ = _operator("", "shl")
    __rshift__ = _operator("", "ashr")
    equals = _operator("fcmp_ordered", "icmp_signed", "==")

    def emit(self, instruction: str, *settings: str, operands: Sequence["Vector | float"]) -> "Vector":
        """Plain numbers among the operands take this one's type."""
        varies = any(isinstance(x, Vector) and x.varies for x in operands)
        values = [x.value if isinstance(x, Vector) else self.value.type([x] * LANES) for x in operands]
        builder = self.builders.in_loop if varies else self.builders.before_loop
        return Vector(getattr(builder, instruction)(*settings, *values), varies, self.builders)

    def __neg__(self) -> "Vector":
        return self.emit("fneg", operands=[self])

    def __abs__(self) -> "Vector":
        return self.where(self < 0, -self, self)

    def astype(self, _: type[np.float32]) -> "Vector":
        return self._converted("sitofp", _FLOATS)

    def __invert__(self) -> "Vector":
        return self.emit("not_", operands=[self])

    def truncated(self) -> "Vector":
        """As int32, which it must fit."""
        return self._converted("fptosi", _INTS)

    def bitcast(self) -> "Vector":
        """The bits of a float32 as an int32, or the other way."""
        return self._converted("bitcast", _INTS if self.value.type == _FLOATS else _FLOATS)

    def sqrt(self) -> "Vector":
        kind = ir.FunctionType(_FLOATS, [_FLOATS])
        root = self._builder.module.declare_intrinsic(f"llvm.sqrt.v{LANES}f32", (), kind)
        return dataclasses.replace(self, value=self._builder.call(root, [self.value]))

    def full(self, number: float) -> "Vector":
        """A float32 constant for the same formula."""
        return Vector(_FLOATS([float(np.float32(number))] * LANES), False, self.builders)

    def choose(self, chosen: "Vector | float", other: "Vector | float") -> "Vector":
        """`where` this condition holds."""
        return self.where(self, chosen, other)

    @property
    def _builder(self) -> ir.IRBuilder:
        return self.builders.in_loop if self.varies else self.builders.before_loop

    def _converted(self, instruction: str, kind: ir.VectorType) -> "Vector":
        return dataclasses.replace(self, value=getattr(self._builder, instruction)(self.value, kind))

    def __array_namespace__(self) -> type["Vector"]:
        return Vector

    @staticmethod
    def where(condition: "Vector", chosen: "Vector | float", other: "Vector | float") -> "Vector":
        typed = next(x for x in (chosen, other) if isinstance(x, Vector))
        return typed.emit("select", operands=(condition, chosen, other))


def emit_formula(
    module: ir.Module, index: int, formula: Callable[..., Sequence[Vector]], shared: PyTree, own: PyTree, channels: int
) -> None:
    """Add a function of a `Request` to a module. Of `shared` and `own`, only the shapes and types are used."""
    function = Function(module, index, Request)
    request = function.request
    before = function.builder
    loop = ir.IRBuilder(before.append_basic_block())
    after = ir.IRBuilder(before.append_basic_block())
    builders = _Builders(before, loop)
    cell = loop.phi(WORD)
    highest = loop.phi(_INTS)

    def line(address: ir.Value, stride: ir.Value, number: int, at: ir.Value, kind: ir.VectorType) -> ir.Value:
        offset = loop.add(before.mul(stride, WORD(number)), at)
        return loop.bitcast(element(loop, address, offset, kind.element), kind.as_pointer())

    sums = [loop.load(line(request.sums, request.sums_stride, k, cell, _INTS), align=4) for k in range(2 * channels)]
    results = formula(
        _load_tree(builders, request.shared, shared),
        _load_tree(builders, request.own, own),
        _load_tree(builders, request.sign, np.float32(0)),
        _as_array([Vector(value, True, builders) for value in sums], (channels, 2)),
    )
    offset = loop.sub(cell, request.start)
    for number, result in enumerate(results):
        loop.store(result.value, line(request.results, request.results_stride, number, offset, _FLOATS), align=4)

    # Floats that are not negative order as their bits do.
    offsets = loop.add(broadcast(loop, loop.trunc(offset, INT), LANES), _INTS(list(range(LANES))))
    count = broadcast(before, before.trunc(before.sub(request.stop, request.start), INT), LANES)
    is_wanted = loop.icmp_unsigned("<", offsets, count)
    bits = loop.select(is_wanted, loop.bitcast(results[0].value, _INTS), _INTS(None))
    next_highest = loop.select(loop.icmp_signed(">", bits, highest), bits, highest)
    next_cell = loop.add(cell, WORD(LANES))

    cell.add_incoming(before.and_(request.start, WORD(-LANES)), before.block)
    cell.add_incoming(next_cell, loop.block)
    highest.add_incoming(_INTS(None), before.block)
    highest.add_incoming(next_highest, loop.block)
    before.branch(loop.block)
    loop.cbranch(loop.icmp_signed("<", next_cell, request.stop), loop.block, after.block)
    maximum = module.declare_intrinsic(f"llvm.vector.reduce.smax.v{LANES}i32", (), ir.FunctionType(INT, [_INTS]))
    after.ret(after.zext(after.call(maximum, [next_highest]), WORD))


def _load_tree(builders: _Builders, address: ir.Value, like: PyTree) -> PyTree:
    """A pytree of arrays of `Vector`s, each with one of the numbers at an address in all its lanes."""
    builder = builders.before_loop
    leaves, structure = jax.tree.flatten(like)
    arrays = []
    first = 0
    for leaf in leaves:
        kind = _FLOAT if leaf.dtype == np.float32 else INT
        numbers = [builder.load(element(builder, address, WORD(first + k), kind)) for k in range(leaf.size)]
        vectors = [Vector(broadcast(builder, number, LANES), False, builders) for number in numbers]
        arrays.append(_as_array(vectors, leaf.shape))
        first += leaf.size
    return jax.tree.unflatten(structure, arrays)


def _as_array(vectors: list[Vector], shape: tuple[int, ...]) -> np.ndarray | Vector:
    return np.array(vectors, object).reshape(shape)[()]
