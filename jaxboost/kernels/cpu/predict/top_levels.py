"""Three levels of a tree for a block of rows, as vector instructions. Numba would first test its arrays for overlap."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from jaxboost.kernels.cpu.runtime.compiler import intrinsic
from jaxboost.kernels.cpu.runtime.emit import broadcast

LEVELS = 3
TESTS = 2**LEVELS - 1
WIDTH = 32
_BYTE, _INT, _WORD = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_BYTES = ir.VectorType(_BYTE, WIDTH)
LANE, MASK, CUT, LEFT = range(4)


def _gate(*, masked: bool) -> Any:
    @intrinsic
    def run(typing: Any, subtree: Any, lanes: Any, top: Any) -> Any:
        """Move the rows that `top` has at the subtree's node. Its length is a multiple of `WIDTH`."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            subtree, lanes, top = (
                context.make_array(kind)(context, builder, a) for kind, a in zip(signature.args, args, strict=True)
            )

            def entry(index: int, kind: Any = _BYTE) -> Any:
                return builder.trunc(builder.load(builder.gep(subtree.data, [_WORD(index)])), kind)

            def vector(start: Any, index: Any) -> Any:
                return builder.gep(builder.bitcast(start, _BYTES.as_pointer()), [index])

            starts = [builder.gep(lanes.data, [entry(1 + 4 * k + LANE, _INT)]) for k in range(TESTS)]
            here, *fields = (broadcast(builder, entry(index), WIDTH) for index in range(1 + 4 * TESTS))
            masks, cuts, lefts = (fields[field::4] for field in (MASK, CUT, LEFT))
            with cgutils.for_range(builder, builder.udiv(top.nitems, _WORD(WIDTH))) as loop:

                def below(k: int) -> Any:
                    codes = builder.load(vector(starts[k], loop.index), align=1)
                    right = builder.icmp_signed(">", builder.and_(codes, masks[k]) if masked else codes, cuts[k])
                    if 2 * k + 1 < TESTS:
                        return builder.select(right, below(2 * k + 2), below(2 * k + 1))
                    return builder.add(lefts[k], builder.zext(right, _BYTES))

                was = builder.load(place := vector(top.data, loop.index), align=1)
                builder.store(builder.select(builder.icmp_signed("==", was, here), below(0), was), place, align=1)

        return types.void(subtree, lanes, top), emit

    return run


run_subtree, run_masked_subtree = _gate(masked=False), _gate(masked=True)
