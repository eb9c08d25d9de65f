"""What the kernels take from numba-cuda. The tests put a simulator in this module's place."""

from typing import Any

from numba import cuda as _cuda
from numba import types
from numba.cuda.extending import intrinsic

cuda: Any = _cuda
i32: Any = types.int32
u32: Any = types.uint32
i64: Any = types.int64
Shorts: Any = types.CPointer(types.uint16)
Ints: Any = types.CPointer(types.int32)
Longs: Any = types.CPointer(types.int64)


def _atomic(operation: str) -> Any:
    """`cuda.atomic` takes arrays only. This takes (pointer, index, value), and returns what the element held."""

    def apply(typing: Any, pointer: Any, index: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            operand = context.cast(builder, args[2], value, pointer.dtype)
            return builder.atomic_rmw(operation, builder.gep(args[0], [args[1]]), operand, "monotonic")

        return pointer.dtype(pointer, types.int64, value), emit

    return intrinsic(apply)


atomic_add, atomic_max = _atomic("add"), _atomic("max")
