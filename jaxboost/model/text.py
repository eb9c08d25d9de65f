"""A tree as text that a person can follow."""

import datetime
import decimal
import math

from jaxboost.data.schema import Column, labels
from jaxboost.model.nodes import Nodes, nodes
from jaxboost.model.tree import Tree

_EPOCH = datetime.datetime(1970, 1, 1)


def rules(tree: Tree) -> str:
    """One line for each branch, indented by depth, that ends in the leaf's value if it leads to one."""
    flat, names = nodes(tree), [printable(label) for label in labels(tree.columns)]

    def branches(node: int) -> list[str]:
        lines = []
        for is_left, child in zip((True, False), flat.children[node], strict=True):
            missing = " or missing" if flat.missing_left[node] == is_left else ""
            line = f"{'    ' * flat.depth[node]}{names[flat.feature[node]]} {condition(flat, node, is_left)}{missing}:"
            lines += [line, *branches(child)] if flat.leaf[child] < 0 else [f"{line} {_value(flat, child)}"]
        return lines

    return "\n".join(branches(0)) if flat.leaf[0] < 0 else f"always: {_value(flat, 0)}"


def condition(flat: Nodes, node: int, is_left: bool = True, *, most_categories: int = 20, rounded: bool = False) -> str:
    """What a split asks of its feature on one side, such as "<= 15" or "not in {'a', 'b'}"."""
    column = flat.columns[flat.feature[node]]
    if not flat.categorical[node]:
        return f"{'<=' if is_left else '>'} {_threshold(column, float(flat.threshold[node]), rounded)}"
    codes = flat.left_categories(node)
    shown = [repr(column.categories[code]) for code in codes[:most_categories]]
    if len(codes) > most_categories:
        shown.append(f"and {len(codes) - most_categories} more")
    return f"{'in' if is_left else 'not in'} {{{', '.join(shown)}}}"


def printable(text: str) -> str:
    """The text with control characters escaped, so that a name cannot break a line or drive a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _value(flat: Nodes, leaf: int) -> str:
    text = ", ".join(f"{value:.6g}" for value in flat.values[leaf])
    return text if flat.n_outputs == 1 else f"[{text}]"


def _threshold(column: Column, threshold: float, rounded: bool) -> str:
    """Unless `rounded`, with every digit that is needed to tell which way a value goes."""
    if not math.isfinite(threshold):
        return repr(threshold)
    if column.kind == "ordered" and threshold >= 0:
        return repr(column.order[min(math.floor(threshold), len(column.order) - 1)])
    if column.kind in ("datetime", "duration"):
        return _time(column.kind, column.origin + math.floor(threshold))
    if column.origin:
        return format(decimal.Context(prec=60).add(decimal.Decimal(threshold), column.origin), "f")
    if rounded and abs(threshold) < 1e6:  # large values, such as timestamps, read better in full
        return f"{threshold:.7g}"  # hides the noise of a float32's midpoint
    return repr(threshold).removesuffix(".0")


def _time(kind: str, nanoseconds: int) -> str:
    seconds, fraction = divmod(nanoseconds if kind == "datetime" else abs(nanoseconds), 10**9)
    digits = f".{fraction:09}".rstrip(".0")
    try:
        span = datetime.timedelta(seconds=seconds)
        if kind == "duration":
            return f"-({span}{digits})" if nanoseconds < 0 else f"{span}{digits}"
        return f"{_EPOCH + span}{digits}".removesuffix(" 00:00:00")
    except OverflowError:
        return f"{nanoseconds} ns"
