"""Dealing eight rows at a time to the two sides of a split, with two stores where a plain loop makes sixteen.

It takes AVX2's permutation, for which LLVM has no portable form that is as quick as the plain loop.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from jaxboost.kernels.cpu.compiler import intrinsic

HAND = 8
CAN_DEAL = "+avx2" in cpu_target.target_context.codegen().magic_tuple()[2]
_INT = ir.IntType(32)
_ROWS, _BITS = ir.VectorType(_INT, HAND), ir.IntType(HAND)
# For each mask, the lanes whose bits are set, and then the others.
_SET_FIRST = np.argsort(~np.arange(2**HAND)[:, None] >> np.arange(HAND) & 1, kind="stable").astype(np.int32)


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any, span: int = 1) -> Any:
    array = context.make_array(kind)(context, builder, array)
    if context.enable_boundscheck:
        cgutils.do_boundscheck(context, builder, builder.add(index, index.type(span - 1)), array.nitems)
    return builder.gep(array.data, [index])


@intrinsic
def in_range(typing: Any, codes: Any, order: Any, at: Any, low: Any, high: Any) -> Any:
    """A mask of the rows from `order[at]` on whose codes are from `low` to `high`, which is no lower."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = _address(context, builder, order, args[1], args[2], HAND)
        vector = ir.VectorType(ir.IntType(codes.dtype.bitwidth), HAND)
        found = vector(ir.Undefined)
        for k in range(HAND):
            row = builder.zext(builder.load(builder.gep(first, [_INT(k)])), args[2].type)
            code = builder.load(_address(context, builder, codes, args[0], row))
            found = builder.insert_element(found, code, _INT(k))

        def spread(value: Any) -> Any:
            one = builder.insert_element(vector(None), builder.trunc(value, vector.element), _INT(0))
            return builder.shuffle_vector(one, one, _ROWS(None))

        holds = builder.icmp_unsigned("<=", builder.sub(found, spread(args[3])), spread(builder.sub(args[4], args[3])))
        return builder.zext(builder.bitcast(holds, _BITS), args[2].type)

    return types.uint64(codes, order, types.uint64, types.int64, types.int64), emit


@intrinsic
def deal(typing: Any, order: Any, at: Any, middle: Any, right: Any, mask: Any) -> Any:
    """Of the rows from `order[at]` on, put those of the mask at `order[middle]` and the others at `right[at - middle]`.

    Whole vectors are written. Returns the count of the first.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def vector(kind: Any, array: Any, index: Any) -> Any:
            return builder.bitcast(_address(context, builder, kind, array, index, HAND), _ROWS.as_pointer())

        table = types.Array(types.int32, 2, "C")
        picks = context.make_array(table)(context, builder, context.make_constant_array(builder, table, _SET_FIRST))
        rows, others = builder.load(vector(order, args[0], args[1]), align=4), builder.sub(args[1], args[2])
        sides = vector(order, args[0], args[2]), vector(right, args[3], others)
        permute = builder.module.declare_intrinsic("llvm.x86.avx2.permd", (), ir.FunctionType(_ROWS, [_ROWS, _ROWS]))
        for place, mask in zip(sides, (args[4], builder.xor(args[4], args[4].type(2**HAND - 1))), strict=True):
            lanes = builder.load(builder.gep(builder.bitcast(picks.data, _ROWS.as_pointer()), [mask]), align=4)
            builder.store(builder.call(permute, [rows, lanes]), place, align=4)
        return builder.ctpop(args[4])

    return types.uint64(order, types.uint64, types.uint64, right, types.uint64), emit
