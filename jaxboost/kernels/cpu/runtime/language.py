"""What kernels are written in: Python that Numba compiles, on arrays that are only a pointer and a shape.

NumPy's arrays, as Numba has them, bring strides, negative indices and reference counts, and most of the time to compile
went on those. An `Array` has none of them. Nothing here imports Numba, so a process that finds its kernels on disk
never does; `numba_types.py` gives these names their meaning.
"""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from llvmlite import ir
from numpy.typing import DTypeLike

_Function = TypeVar("_Function", bound=Callable[..., Any])

CACHE_LINE = 64  # bytes
BYTE = ir.IntType(8)
INT = ir.IntType(32)
WORD = ir.IntType(64)


@functools.cache
def checks_bounds() -> bool:
    return os.environ.get("NUMBA_BOUNDSCHECK", "0") not in ("", "0")


class Array(Protocol):
    """A C-ordered array. Kernels may also use its `size`, `itemsize` and `dtype`.

    It takes whole numbers for its first axes, or one slice without a step. They must lie within it, and never count
    from the end. That is checked only under `NUMBA_BOUNDSCHECK=1`. Within those limits it acts as NumPy's arrays do.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def size(self) -> int: ...

    @property
    def itemsize(self) -> int: ...

    @property
    def dtype(self) -> Any: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> Any: ...

    def __setitem__(self, index: Any, value: Any, /) -> None: ...


class Task(NamedTuple):
    """One run of a *step*, which is a compiled function of a kernel's named buffers and of this.

    Attributes:
        number: Which of its job's tasks this is.
        job: The address of the state that those share, which `pool.py` describes. 0 in a call from the host.
        scratch: The address of the list of memory that `empty` and `zeros` have given it.
    """

    number: int
    job: int
    scratch: int


@dataclasses.dataclass(frozen=True)
class ArrayValue:
    """An `Array` as an intrinsic sees it.

    Attributes:
        require: Emits a bounds check that a condition holds, if those are turned on.
    """

    builder: ir.IRBuilder
    data: ir.Value
    size: ir.Value
    require: Callable[[ir.Value], None]

    def pointer(self, index: ir.Value, kind: ir.Type) -> ir.Value:
        """A pointer to a number, or a vector of them, that starts at this index of the flat array."""
        count = kind.count if isinstance(kind, ir.VectorType) else 1
        self.require(self.builder.icmp_unsigned("<", self.builder.add(index, WORD(count - 1)), self.size))
        return self.builder.bitcast(self.builder.gep(self.data, [index]), kind.as_pointer())


COMPILED: dict[Callable, bool] = {}  # whether each may reorder its sums
INTRINSICS: dict[Callable, type | None] = {}  # the type of each one's result


def compiled(function: _Function) -> _Function:
    """Mark a function that kernels run. It takes its arguments by position, and those annotated `int` become int64."""
    COMPILED[function] = False
    return function


def compiled_with_reordered_sums(function: _Function) -> _Function:
    """As `compiled`, but floats may be added in any order, so that their sums vectorise."""
    COMPILED[function] = True
    return function


def intrinsic(result: type | None) -> Callable[[Callable[..., ir.Value | None]], Callable[..., Any]]:
    """Mark a function that emits LLVM instructions where a kernel calls it.

    It receives a builder and then the caller's arguments: integers as int64, tuples as lists, arrays as `ArrayValue`.
    """

    def mark(function: Callable[..., ir.Value | None]) -> Callable[..., Any]:
        INTRINSICS[function] = result
        return function

    return mark


def empty(task: Task, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
    """An array with any contents that starts at a cache line, and lives until the task ends."""
    raise NotImplementedError("Only compiled code can call this.")


def zeros(task: Task, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
    """As `empty`, filled with zeros."""
    raise NotImplementedError("Only compiled code can call this.")


def array_at(address: int, shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
    """The array that lies at an address. Nothing checks that it does."""
    raise NotImplementedError("Only compiled code can call this.")


def flat(array: Array, dtype: DTypeLike) -> Array:
    """The same memory in one dimension, read as this type."""
    raise NotImplementedError("Only compiled code can call this.")
