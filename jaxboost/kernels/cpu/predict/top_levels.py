"""The top levels of a tree for a block of rows, without branches and as vector instructions.

They are cut into *subtrees* of three levels. A subtree makes all its tests on all rows. That is more work than a walk,
but takes 32 rows in an instruction. In plain Python, LLVM would first test the arrays for overlap each time.

A subtree is a row of int32: its root, and then the four fields of each test, for the root, its children and theirs.
"""

from llvmlite import ir

from jaxboost.kernels.cpu.runtime.emit import broadcast, for_range
from jaxboost.kernels.cpu.runtime.language import BYTE, INT, WORD, ArrayValue, intrinsic

LEVELS = 3  # their cuts and children just fit in the vector registers
TESTS = 2**LEVELS - 1
LANES = 32  # the bytes in a vector of 256 bits
# The fields of a test. A row goes to the node after the left child if `its byte in the strip & mask > cut`.
_STRIP_START, _MASK, _CUT, _LEFT_CHILD, TEST_FIELDS = range(5)
_BYTES = ir.VectorType(BYTE, LANES)


@intrinsic(None)
def run_subtree(builder: ir.IRBuilder, subtree: ArrayValue, strips: ArrayValue, nodes: ArrayValue) -> None:
    """Move the rows that `nodes` has at the subtree's root down through it. Their count is a multiple of `LANES`."""
    _emit_subtree(builder, subtree, strips, nodes, masked=False)


@intrinsic(None)
def run_masked_subtree(builder: ir.IRBuilder, subtree: ArrayValue, strips: ArrayValue, nodes: ArrayValue) -> None:
    """As `run_subtree`, which ignores the masks. Only categorical splits need them."""
    _emit_subtree(builder, subtree, strips, nodes, masked=True)


def _emit_subtree(
    builder: ir.IRBuilder, subtree: ArrayValue, strips: ArrayValue, nodes: ArrayValue, *, masked: bool
) -> None:
    def entry(index: int) -> ir.Value:
        return builder.load(subtree.pointer(WORD(index), INT))

    def of_each_test(field: int) -> list[ir.Value]:
        return [entry(1 + TEST_FIELDS * test + field) for test in range(TESTS)]

    def in_all_lanes(number: ir.Value) -> ir.Value:
        return broadcast(builder, builder.trunc(number, BYTE), LANES)

    root = in_all_lanes(entry(0))
    strip_starts = [builder.zext(start, WORD) for start in of_each_test(_STRIP_START)]
    masks = list(map(in_all_lanes, of_each_test(_MASK)))
    cuts = list(map(in_all_lanes, of_each_test(_CUT)))
    left_children = list(map(in_all_lanes, of_each_test(_LEFT_CHILD)))

    def node_below(test: int, first_row: ir.Value) -> ir.Value:
        codes = builder.load(strips.pointer(builder.add(strip_starts[test], first_row), _BYTES), align=1)
        if masked:
            codes = builder.and_(codes, masks[test])
        goes_right = builder.icmp_signed(">", codes, cuts[test])
        left_test = 2 * test + 1
        if left_test < TESTS:
            return builder.select(goes_right, node_below(left_test + 1, first_row), node_below(left_test, first_row))
        return builder.add(left_children[test], builder.zext(goes_right, _BYTES))

    with for_range(builder, builder.udiv(nodes.size, WORD(LANES))) as index:
        first_row = builder.mul(index, WORD(LANES))
        pointer = nodes.pointer(first_row, _BYTES)
        current = builder.load(pointer, align=1)
        is_at_root = builder.icmp_signed("==", current, root)
        builder.store(builder.select(is_at_root, node_below(0, first_row), current), pointer, align=1)
