"""Steps on eight elements at a time, for loops that LLVM does not vectorise and whose stores limit their speed."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target

from jaxboost.kernels.cpu.runtime.compiler import intrinsic
from jaxboost.kernels.cpu.runtime.emit import WORD, broadcast, places

EIGHT = np.uint64(8)
# `partition_vector` takes AVX2's permutation. LLVM's portable forms of it are slower than a plain loop.
HAS_SIMD_PARTITION = "+avx2" in cpu_target.target_context.codegen().magic_tuple()[2]
_INT = ir.IntType(32)
_INTS, _WORDS = ir.VectorType(_INT, 8), ir.VectorType(WORD, 8)
# For each mask, the lanes whose bits are set, and then the others.
_SET_FIRST = np.argsort(~np.arange(256)[:, None] >> np.arange(8) & 1, kind="stable").astype(np.int32)


@intrinsic
def in_range(typing: Any, codes: Any, order: Any, at: Any, low: Any, high: Any) -> Any:
    """A mask of the rows from `order[at]` on whose codes are from `low` to `high`, which is no lower."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place, (at, low, high) = places(context, builder, signature, args), args[2:]
        code = ir.IntType(codes.dtype.bitwidth)
        found = ir.VectorType(code, 8)(ir.Undefined)
        for k in range(8):
            row = builder.zext(builder.load(place(1, builder.add(at, WORD(k)), _INT)), WORD)
            found = builder.insert_element(found, builder.load(place(0, row, code)), _INT(k))
        low, span = (broadcast(builder, builder.trunc(x, code), 8) for x in (low, builder.sub(high, low)))
        holds = builder.icmp_unsigned("<=", builder.sub(found, low), span)
        return builder.zext(builder.bitcast(holds, ir.IntType(8)), WORD)

    return types.uint64(codes, order, types.uint64, types.int64, types.int64), emit


@intrinsic
def partition_vector(typing: Any, order: Any, right: Any, at: Any, middle: Any, mask: Any) -> Any:
    """Of the rows from `order[at]` on, put those of the mask at `order[middle]` and the others at `right[at - middle]`.

    Whole vectors are written. Returns the count of the first.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place, (at, middle, mask), kind = places(context, builder, signature, args), args[2:], types.int32[:, ::1]
        table = context.make_array(kind)(context, builder, context.make_constant_array(builder, kind, _SET_FIRST)).data
        permute = builder.module.declare_intrinsic("llvm.x86.avx2.permd", (), ir.FunctionType(_INTS, [_INTS, _INTS]))
        rows = builder.load(place(0, at, _INTS), align=4)
        for side, index, own in (0, middle, mask), (1, builder.sub(at, middle), builder.xor(mask, WORD(255))):
            lanes = builder.load(builder.gep(builder.bitcast(table, _INTS.as_pointer()), [own]), align=4)
            builder.store(builder.call(permute, [rows, lanes]), place(side, index, _INTS), align=4)
        return builder.ctpop(mask)

    return types.uint64(order, right, types.uint64, types.uint64, types.uint64), emit


@intrinsic
def run_on(typing: Any, terms: Any, out: Any, at: Any, low: Any, high: Any, total: Any) -> Any:
    """Add int64 terms from `at` on to a total, and return it. The running totals' halves go to int32 `out`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place, (at, low, high, total) = places(context, builder, signature, args), args[2:]
        own = builder.load(place(0, at, _WORDS), align=8)
        for shift in 1, 2, 4:
            own = builder.add(own, builder.shuffle_vector(_WORDS(None), own, _INTS(list(range(8 - shift, 16 - shift)))))
        running = builder.add(own, broadcast(builder, total, 8))
        for index, half in (low, running), (high, builder.lshr(running, _WORDS([32] * 8))):
            builder.store(builder.trunc(half, _INTS), place(1, index, _INTS), align=4)
        return builder.add(total, builder.extract_element(own, _INT(7)))

    return types.int64(terms, out, types.uint64, types.uint64, types.uint64, types.int64), emit
