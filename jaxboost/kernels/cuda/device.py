"""What the kernels take from numba-cuda. The tests put a simulator in this module's place."""

from typing import Any

from numba import cuda as _cuda
from numba import types
from numba.cuda.extending import intrinsic

cuda: Any = _cuda
i32: Any = types.int32
u32: Any = types.uint32
i64: Any = types.int64
Bytes: Any = types.CPointer(types.uint8)
Shorts: Any = types.CPointer(types.uint16)
Ints: Any = types.CPointer(types.int32)
Longs: Any = types.CPointer(types.int64)


def _atomic_add(typing: Any, pointer: Any, index: Any, value: Any) -> Any:
    """`cuda.atomic` takes arrays only. This takes (pointer, index, value), and returns what the element held."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operand = context.cast(builder, args[2], value, pointer.dtype)
        return builder.atomic_rmw("add", builder.gep(args[0], [args[1]]), operand, "monotonic")

    return pointer.dtype(pointer, i64, value), emit


def _view(typing: Any, pointer: Any, kind: Any) -> Any:
    """The same address, as another kind of pointer."""
    result = kind.instance_type

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(result))

    return result(pointer, kind), emit


atomic_add: Any = intrinsic(_atomic_add)
view: Any = intrinsic(_view)
