"""Running a formula on vectors of cells inside a kernel.

A *formula* is plain arithmetic on scalars, with `where` from its arguments' array namespace. JAX runs it on arrays.
Here it runs once on `Vector`, whose operators emit LLVM instructions, so the kernel has no copy of it to keep in step.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from llvmlite import ir

from jaxboost.kernels.cpu.runtime.compiler import inner
from jaxboost.kernels.cpu.runtime.emit import WORD, Function, broadcast
from jaxboost.kernels.cpu.runtime.ffi import call

WIDTH = 16
_INT, _FLOAT = ir.IntType(32), ir.FloatType()
_INTS, _FLOATS = ir.VectorType(_INT, WIDTH), ir.VectorType(_FLOAT, WIDTH)
SHARED, OWN, FEATURE, _CELLS, _STRIDE, _LOW, _HIGH, OUT, OUT_STRIDE, REQUEST = range(10)


def _operator(of_floats: str, of_ints: str = "", *condition: str, swap: bool = False) -> Callable[..., "Vector"]:
    def apply(self: "Vector", other: Any) -> "Vector":
        name = of_floats if self.value.type == _FLOATS else of_ints
        return self.emit(name, *condition, operands=(other, self) if swap else (self, other))

    return apply


@dataclasses.dataclass(frozen=True, eq=False)
class Vector:
    """float32, int32 or bool values of `WIDTH` cells. What is the same for all cells is emitted before their loop."""

    value: Any
    varies: bool
    builders: tuple[Any, Any]

    __add__, __radd__ = _operator("fadd", "add"), _operator("fadd", "add", swap=True)
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", swap=True)
    __mul__, __rmul__ = _operator("fmul", "mul"), _operator("fmul", "mul", swap=True)
    __truediv__, __rtruediv__ = _operator("fdiv"), _operator("fdiv", swap=True)
    __gt__, __lt__ = _operator("fcmp_ordered", "icmp_signed", ">"), _operator("fcmp_ordered", "icmp_signed", "<")
    __ge__ = _operator("fcmp_ordered", "icmp_signed", ">=")
    __and__ = _operator("", "and_")

    def emit(self, instruction: str, *settings: Any, operands: Sequence[Any]) -> "Vector":
        """Plain numbers among the operands take this one's type."""
        varies = any(isinstance(x, Vector) and x.varies for x in operands)
        values = [x.value if isinstance(x, Vector) else self.value.type([x] * WIDTH) for x in operands]
        return Vector(getattr(self.builders[varies], instruction)(*settings, *values), varies, self.builders)

    def __neg__(self) -> "Vector":
        return self.emit("fneg", operands=[self])

    def __abs__(self) -> "Vector":
        return self.where(self < 0, -self, self)

    def astype(self, _: type[np.float32]) -> "Vector":
        return dataclasses.replace(self, value=self.builders[self.varies].sitofp(self.value, _FLOATS))

    def __array_namespace__(self) -> type["Vector"]:
        return Vector

    @staticmethod
    def where(condition: "Vector", chosen: Any, other: Any) -> "Vector":
        return (chosen if isinstance(chosen, Vector) else other).emit("select", operands=(condition, chosen, other))


def add_formula(module: Any, formula: Callable[..., Sequence[Any]], shared: Any, own: Any, channels: int) -> Any:
    """Emit `formula(shared, own, feature, sums)` as a function for `evaluate`.

    `shared` and `own` are pytrees with the shapes and 32-bit types of what lies at those addresses, leaf after leaf.
    `feature` is one float32, `sums` is (channels, 2) int32 of one cell, and the results are float32.
    """
    function = Function(module, REQUEST)
    before, request = function.builder, function.request
    loop, after = (ir.IRBuilder(before.append_basic_block()) for _ in range(2))

    def array(items: list, shape: tuple[int, ...], *, varies: bool) -> Any:
        return np.array([Vector(item, varies, (before, loop)) for item in items], object).reshape(shape)[()]

    def numbers(field: int, tree: Any) -> Any:
        leaves, structure = jax.tree.flatten(tree)
        found, first = [], 0
        for leaf in leaves:
            kind, indices = _FLOAT if leaf.dtype == np.float32 else _INT, range(first, first := first + leaf.size)
            items = [broadcast(before, before.load(function.place(field, WORD(k), kind)), WIDTH) for k in indices]
            found.append(array(items, leaf.shape, varies=False))
        return jax.tree.unflatten(structure, found)

    first, cell = before.and_(request[_LOW], WORD(-WIDTH)), loop.phi(WORD)

    def line(field: int, stride: int, index: int, at: Any, kind: Any) -> Any:
        offset = loop.add(before.mul(request[stride], WORD(index)), at)
        return loop.bitcast(function.place(field, offset, kind.element, loop), kind.as_pointer())

    sums = [loop.load(line(_CELLS, _STRIDE, k, cell, _INTS), align=4) for k in range(2 * channels)]
    trees = zip((SHARED, OWN, FEATURE), (shared, own, np.float32(0)), strict=True)
    results = formula(*(numbers(k, tree) for k, tree in trees), array(sums, (channels, 2), varies=True))
    offset = loop.sub(cell, request[_LOW])
    for index, result in enumerate(results):
        loop.store(result.value, line(OUT, OUT_STRIDE, index, offset, _FLOATS), align=4)

    # Floats that are not negative order as their bits do.
    lanes = loop.add(broadcast(loop, loop.trunc(offset, _INT), WIDTH), _INTS(list(range(WIDTH))))
    count = broadcast(before, before.trunc(before.sub(request[_HIGH], request[_LOW]), _INT), WIDTH)
    bits = loop.select(loop.icmp_unsigned("<", lanes, count), loop.bitcast(results[0].value, _INTS), _INTS(None))
    with loop.goto_block(loop.block):
        loop.position_at_start(loop.block)
        earlier = loop.phi(_INTS)
    highest = loop.select(loop.icmp_signed(">", bits, earlier), bits, earlier)
    following = loop.add(cell, WORD(WIDTH))
    for phi, initial, later in (cell, first, following), (earlier, _INTS(None), highest):
        phi.add_incoming(initial, before.block)
        phi.add_incoming(later, loop.block)
    before.branch(loop.block)
    loop.cbranch(loop.icmp_signed("<", following, request[_HIGH]), loop.block, after.block)
    reduce = module.declare_intrinsic(f"llvm.vector.reduce.smax.v{WIDTH}i32", (), ir.FunctionType(_INT, [_INTS]))
    after.ret(after.zext(after.call(reduce, [highest]), WORD))
    return before.function


@inner
def evaluate(function: int, request: Any, sums: Any, stride: int, low: int, high: int) -> int:
    """Write a formula's results for cells `low` to `high` of flat (channels, 2, stride) sums, as lines at `OUT`.

    Returns the bits of the first result's maximum, or 0 if that is higher. Whole vectors are read and written:
    `stride` is a multiple of `WIDTH`, and each line of results has so much room on either side.
    """
    request[_CELLS], request[_STRIDE], request[_LOW], request[_HIGH] = sums.ctypes.data, stride, low, high
    return call(function, (request.ctypes.data,))
