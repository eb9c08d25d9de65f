"""`best_splits` on CPU. A task scores one node's cells while they are in cache, and keeps only each feature's best.

Gains are never negative, so they are kept and compared as the bits of their float32 values.
"""

import dataclasses
import functools
import types
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from llvmlite import ir

from jaxboost.kernels.cpu.cell_ranges import CellRanges, cell_ranges
from jaxboost.kernels.cpu.runtime.ffi import address, call
from jaxboost.kernels.cpu.runtime.language import INT, Array, Task, compiled, empty, flat, intrinsic
from jaxboost.kernels.cpu.runtime.launch import Kernel, Plan, result
from jaxboost.kernels.cpu.runtime.pool import NANOSECONDS, TASKS, emitted_function, state_of
from jaxboost.kernels.cpu.splits.categories import CELL_MASK, RADIX, cumulate, sorted_items
from jaxboost.kernels.cpu.splits.formulas import LANES, PyTree, Request, Vector, emit_formula
from jaxboost.kernels.layout import Layout
from jaxboost.kernels.ops import BestSplits, Scoring

_GAIN, _FIRST_ORDER = range(2)  # the emitted functions: the gain, and then each channel's order of categories
# Rough measured costs, which only decide how many threads to wake.
_CELLS_PER_NANOSECOND = 2
_CATEGORY_CELL_COST = 8  # more, in numeric cells
_NODE_NANOSECONDS = 500
_REMEMBERED_FORMULAS = 16  # a program that unrolls its levels asks for the same ones at each
_NO_CELL = 2**31 - 1


class _Buffers(NamedTuple):
    """Most are the fields of `Scoring`, with its pytrees as int32 words.

    `cardinality_penalty` is None without categorical features, and Numba then leaves their code out.
    """

    histograms: jax.Array
    first_slot: jax.Array
    count: jax.Array  # type: ignore[assignment]
    ranges: CellRanges
    shared: jax.Array
    own: jax.Array
    signs: jax.Array | np.ndarray
    weights: Array
    cardinality_penalty: jax.Array | None
    best: BestSplits


@dataclasses.dataclass(frozen=True)
class _Formulas:
    text: str
    may_be_stored: bool

    def llvm(self) -> str:
        return self.text


def best_splits(
    threads: int, layout: Layout, histograms: jax.Array, first_slot: jax.Array, count: jax.Array, scoring: Scoring
) -> BestSplits:
    nodes = scoring.nodes
    channels = histograms.shape[1]
    has_categories = layout.category_cells > 0
    buffers = _Buffers(
        histograms,
        first_slot,
        count,
        cell_ranges(layout),
        shared=_as_words(scoring.shared, 1),
        own=_as_words(scoring.own, nodes),
        signs=np.zeros(len(layout.categorical), np.float32) if scoring.signs is None else scoring.signs,
        weights=scoring.weights,
        cardinality_penalty=scoring.cardinality_penalty if has_categories else None,
        best=BestSplits(
            gain=result((nodes,), np.float32),
            left=result((nodes, channels, 2), np.int32),
            known=result((nodes, channels, 2), np.int32),
            feature=result((nodes,), np.int32),
            last_left=result((nodes,), np.int32),
            missing_left=result((nodes,), bool),
            categories=result((nodes, layout.category_words), np.uint32),
        ),
    )
    node_cells = (layout.total_cells + _CATEGORY_CELL_COST * layout.category_cells) * channels
    plan = Plan(threads, tasks=nodes, nanoseconds=node_cells // _CELLS_PER_NANOSECOND + _NODE_NANOSECONDS)
    kernel = Kernel(_search_node, before=_count_nodes, emitted=_formulas(scoring, channels, has_categories))
    return kernel.launch(plan, buffers).best


def _as_words(tree: PyTree, rows: int) -> jax.Array:
    return jnp.concatenate([lax.bitcast_convert_type(x, np.int32).reshape(rows, -1) for x in jax.tree.leaves(tree)], 1)


def _formulas(scoring: Scoring, channels: int, has_categories: bool) -> _Formulas:
    shared = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), scoring.shared)
    one_node = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), scoring.own)
    leaves, structure = jax.tree.flatten((shared, one_node))
    return _emit(scoring.gain, scoring.order if has_categories else None, channels, structure, tuple(leaves))


@functools.lru_cache(_REMEMBERED_FORMULAS)
def _emit(
    gain: Callable, order: Callable | None, channels: int, structure: Hashable, leaves: tuple[jax.ShapeDtypeStruct, ...]
) -> _Formulas:
    """The structure and the leaves are those of the formulas' first two arguments."""
    shared, own = jax.tree.unflatten(structure, leaves)
    module = ir.Module()
    emit_formula(module, _GAIN, lambda *args: [gain(*args)], shared, own, channels)
    if order is None:
        return _Formulas(str(module), may_be_stored=_is_built_in(gain))
    for channel in range(channels):
        emit_formula(module, _FIRST_ORDER + channel, _in_channel(order, channel), shared, own, channels)
    return _Formulas(str(module), may_be_stored=_is_built_in(gain) and _is_built_in(order))


def _in_channel(order: Callable, channel: int) -> Callable[..., tuple[Vector, Vector]]:
    return lambda shared, own, sign, sums: order(shared, own, sums)[channel]


def _is_built_in(formula: Callable) -> bool:
    """A closure, a partial or another object of this package may hold a function of the user's."""
    if not isinstance(formula, types.FunctionType) or formula.__closure__ or formula.__defaults__:
        return False
    return formula.__globals__.get("__name__", "").startswith("jaxboost.")


class _Workspace(NamedTuple):
    """A task's node, and room for scoring any one feature. The last four serve only categorical ones.

    Attributes:
        histogram: (channels, 2, cells), the node's.
        results: (2, room), the lines that a formula writes, with `LANES` spare entries at either end.
        gains: The first of those lines.
        keys: The second.
        ordered: (channels, 2, room) the left sums of the candidates, in the order of their keys.
        items: (2, room) for sorting the keys.
        counts: (`RADIX`,) likewise.
    """

    node: int
    histogram: Array
    results: Array
    gains: Array
    keys: Array
    ordered: Array
    items: Array
    counts: Array


@intrinsic(np.float32)
def _as_float(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    return builder.bitcast(builder.trunc(bits, INT), ir.FloatType())


@compiled
def _count_nodes(buffers: _Buffers, task: Task) -> None:
    """The plan has a task for every node that there is room for, and the time of one."""
    state = state_of(task.job)
    state[TASKS] = min(state[TASKS], int(buffers.count))
    state[NANOSECONDS] *= state[TASKS]
    _clear(buffers.best, 0)


@compiled
def _clear(best: BestSplits, node: int) -> None:
    best.gain[node] = 0
    best.feature[node] = 0
    best.last_left[node] = 0
    best.missing_left[node] = False
    for channel in range(best.left.shape[1]):
        for half in range(2):
            best.left[node, channel, half] = 0
            best.known[node, channel, half] = 0
    for word in range(best.categories.shape[1]):
        best.categories[node, word] = 0


@compiled
def _search_node(buffers: _Buffers, task: Task) -> None:
    work = _workspace(buffers, task)
    weights = buffers.weights[work.node % len(buffers.weights)]
    winner = -1
    best_score = np.float32(0)
    for feature in range(len(weights)):
        if weights[feature] > 0:
            score = weights[feature] * _net_gain(buffers, task, work, feature, buffers.cardinality_penalty)
            if score > best_score:
                winner = feature
                best_score = score
    _clear(buffers.best, work.node)
    if winner >= 0:
        buffers.best.feature[work.node] = winner
        _write_split(buffers, task, work, winner, buffers.cardinality_penalty)


@compiled
def _workspace(buffers: _Buffers, task: Task) -> _Workspace:
    cells = buffers.ranges.cells
    most_cells = 0
    for feature in range(len(cells)):
        most_cells = max(most_cells, cells[feature])
    room = (most_cells // LANES + 1) * LANES
    histogram = buffers.histograms[buffers.first_slot + task.number]
    results = empty(task, (2, room + 2 * LANES), np.int32)
    return _Workspace(
        node=task.number,
        histogram=histogram,
        results=results,
        gains=results[0][LANES:],
        keys=results[1][LANES:],
        ordered=empty(task, (len(histogram), 2, room), np.int32),
        items=empty(task, (2, room), np.int64),
        counts=empty(task, RADIX, np.uint32),
    )


@compiled
def _evaluate(
    buffers: _Buffers, task: Task, work: _Workspace, formula: int, feature: int, sums: Array, start: int, stop: int
) -> int:
    """Run a formula on a range of the cells of (channels, 2, cells) sums. Returns the highest of its first results."""
    request = Request(
        shared=address(buffers.shared),
        own=address(buffers.own[work.node]),
        sign=address(buffers.signs[feature:]),
        sums=address(sums),
        sums_stride=sums.shape[2],
        start=start,
        stop=stop,
        results=address(work.gains),
        results_stride=work.results.shape[1],
    )
    return call(emitted_function(task, formula), request)


@compiled
def _net_gain(buffers: _Buffers, task: Task, work: _Workspace, feature: int, penalty: Array | None) -> np.float32:
    """A feature's best gain, less its cardinality penalty."""
    start = buffers.ranges.start[feature]
    if penalty is not None and start >= buffers.ranges.numeric_cells:
        items = _order_categories(buffers, task, work, feature)
        gain = _evaluate(buffers, task, work, _GAIN, feature, work.ordered, 0, len(items))
        return _as_float(gain) - penalty[len(items) - 1]
    stop = start + buffers.ranges.cells[feature]
    return _as_float(_evaluate(buffers, task, work, _GAIN, feature, work.histogram, start, stop))


@compiled
def _order_categories(buffers: _Buffers, task: Task, work: _Workspace, feature: int) -> Array:
    """Fill in a feature's keys and ordered sums, by the channel where a category stands out most. Returns its items."""
    start = buffers.ranges.start[feature]
    stop = start + buffers.ranges.cells[feature]
    channels = len(work.histogram)
    chosen = 0
    widest = -1
    for channel in range(channels):
        deviation = _evaluate(buffers, task, work, _FIRST_ORDER + channel, feature, work.histogram, start, stop)
        if deviation > widest:
            chosen = channel
            widest = deviation
    if chosen < channels - 1:  # its keys have been overwritten
        _evaluate(buffers, task, work, _FIRST_ORDER + chosen, feature, work.histogram, start, stop)
    keys = work.keys[: stop - start]
    items = sorted_items(keys, work.items, work.counts)
    for channel in range(channels):
        for half in range(2):
            cumulate(work.histogram[channel, half][start:], keys, items, work.ordered[channel, half])
    return items


@compiled
def _write_split(buffers: _Buffers, task: Task, work: _Workspace, feature: int, penalty: Array | None) -> None:
    """The winner is scored again, which costs less than keeping the gains of every feature that leads for a time."""
    if penalty is not None and buffers.ranges.start[feature] >= buffers.ranges.numeric_cells:
        _write_categorical_split(buffers, task, work, feature)
    else:
        _write_numeric_split(buffers, task, work, feature)


@compiled
def _write_numeric_split(buffers: _Buffers, task: Task, work: _Workspace, feature: int) -> None:
    start = buffers.ranges.start[feature]
    bins = buffers.ranges.size[feature]
    cells = buffers.ranges.cells[feature]
    gain = _evaluate(buffers, task, work, _GAIN, feature, work.histogram, start, start + cells)
    cell = _middle_of_best(work.gains[:cells], gain)
    best = buffers.best
    best.gain[work.node] = _as_float(gain)
    best.last_left[work.node] = cell % bins + 1
    best.missing_left[work.node] = cell >= bins
    for channel in range(len(work.histogram)):
        for half in range(2):
            best.left[work.node, channel, half] = work.histogram[channel, half, start + cell]
            best.known[work.node, channel, half] = work.histogram[channel, half, start + bins - 1]


@compiled
def _write_categorical_split(buffers: _Buffers, task: Task, work: _Workspace, feature: int) -> None:
    items = _order_categories(buffers, task, work, feature)
    gain = _evaluate(buffers, task, work, _GAIN, feature, work.ordered, 0, len(items))

    # Ties are settled in the order of cells, so each cell takes its item's gain.
    cells = buffers.ranges.cells[feature]
    item_of = empty(task, cells + 1, np.int32)
    gain_of = empty(task, cells, np.int32)
    for cell in range(cells):
        item_of[cell] = -1
    for at in range(len(items)):
        item_of[items[at] & CELL_MASK] = at
    item_of_zeros = item_of[cells]
    for cell in range(cells):
        item = item_of[cell]
        item_of[cell] = item if item >= 0 else item_of_zeros
        gain_of[cell] = work.gains[item_of[cell]]
    chosen = _middle_of_best(gain_of, gain)

    keys = flat(work.keys, np.float32)
    best = buffers.best
    best.gain[work.node] = _as_float(gain)
    best.last_left[work.node] = -1
    best.missing_left[work.node] = keys[0] <= keys[chosen]
    for channel in range(len(work.histogram)):
        for half in range(2):
            best.left[work.node, channel, half] = work.ordered[channel, half, item_of[chosen]]
    _write_set(keys[1:cells], keys[chosen], best.categories[work.node])


@compiled
def _write_set(keys: Array, highest: float, words: Array) -> None:
    """Set the bit of each category whose key is at most the highest."""
    for first in range(0, len(keys), 32):
        bits = np.uint32(0)
        for bit in range(min(32, len(keys) - first)):
            bits = np.uint32(bits | np.uint32(keys[first + bit] <= highest) << np.uint32(bit))
        words[first // 32] = bits


@compiled
def _middle_of_best(gains: Array, best: int) -> int:
    """The middle of the first run of cells that have this gain."""
    first = np.int32(len(gains) - 1)
    for cell in range(len(gains)):  # a minimum vectorises, and an early exit does not
        first = min(first, np.int32(cell if gains[cell] == np.int32(best) else _NO_CELL))
    last = np.int64(first)
    while last + 1 < len(gains) and gains[last + 1] == best:
        last += 1
    return (first + last) // 2
