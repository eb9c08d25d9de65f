"""A tree as text that a person can follow."""

import datetime
import decimal
import math

from jaxboost.data.schema import Column, labels
from jaxboost.model.arrays import TreeArrays
from jaxboost.model.nodes import Nodes, nodes

_EPOCH = datetime.datetime(1970, 1, 1)
_NANOSECONDS_PER_SECOND = 10**9
_INDENT = "    "
_DECIMAL_DIGITS = 60  # of an origin plus a threshold: a 64-bit integer has 20, which leaves 40 for the fraction
_ROUNDED_BELOW = 1e6  # larger thresholds, such as timestamps, read better in full


def rules(tree: TreeArrays) -> str:
    """One line for each branch, indented by depth, that ends in the leaf's value if it leads to one."""
    flat = nodes(tree)
    if flat.leaf[0] >= 0:
        return f"always: {_value(flat, 0)}"
    names = [printable(label) for label in labels(tree.columns)]
    return "\n".join(_branches(flat, names, 0))


def _branches(flat: Nodes, names: list[str], node: int) -> list[str]:
    """The lines of a split's two branches, and of all that lies below them."""
    indent = _INDENT * flat.depth[node]
    name = names[flat.feature[node]]
    lines = []
    for is_left, child in zip((True, False), flat.children[node], strict=True):
        missing = " or missing" if flat.missing_left[node] == is_left else ""
        line = f"{indent}{name} {condition(flat, node, is_left)}{missing}:"
        if flat.leaf[child] >= 0:
            lines.append(f"{line} {_value(flat, child)}")
        else:
            lines.append(line)
            lines.extend(_branches(flat, names, child))
    return lines


def condition(flat: Nodes, node: int, is_left: bool = True, *, most_categories: int = 20, rounded: bool = False) -> str:
    """What a split asks of its feature on one side, such as "<= 15" or "not in {'a', 'b'}"."""
    column = flat.columns[flat.feature[node]]
    if not flat.categorical[node]:
        operator = "<=" if is_left else ">"
        return f"{operator} {_threshold(column, float(flat.threshold[node]), rounded)}"
    codes = flat.left_categories(node)
    shown = [repr(column.categories[code]) for code in codes[:most_categories]]
    if len(codes) > most_categories:
        shown.append(f"and {len(codes) - most_categories} more")
    operator = "in" if is_left else "not in"
    return operator + " {" + ", ".join(shown) + "}"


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
        return time_text(column.kind, column.origin + math.floor(threshold))
    if column.origin:
        total = decimal.Context(prec=_DECIMAL_DIGITS).add(decimal.Decimal(threshold), column.origin)
        return format(total, "f")
    if rounded and abs(threshold) < _ROUNDED_BELOW:
        return f"{threshold:.7g}"  # hides the noise of a float32's midpoint
    return repr(threshold).removesuffix(".0")


def time_text(kind: str, nanoseconds: int) -> str:
    """A "datetime" or a "duration" to the nanosecond, or the bare count if Python's types cannot hold it."""
    count = nanoseconds if kind == "datetime" else abs(nanoseconds)
    seconds, fraction = divmod(count, _NANOSECONDS_PER_SECOND)
    digits = f".{fraction:09}".rstrip(".0")
    try:
        span = datetime.timedelta(seconds=seconds)
        if kind == "duration":
            return f"-({span}{digits})" if nanoseconds < 0 else f"{span}{digits}"
        return f"{_EPOCH + span}{digits}".removesuffix(" 00:00:00")
    except OverflowError:
        return f"{nanoseconds} ns"
