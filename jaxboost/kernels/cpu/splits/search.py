"""`best_splits` on CPU. A task scores one node's cells while they are in cache, and keeps only each feature's best."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxboost.kernels.cpu.runtime.compiler import inner
from jaxboost.kernels.cpu.runtime.ffi import flat, shape, words
from jaxboost.kernels.cpu.runtime.launch import Kernel
from jaxboost.kernels.cpu.runtime.pool import JOB, NANOSECONDS, TASKS, emitted
from jaxboost.kernels.cpu.splits import formulas as lanes
from jaxboost.kernels.cpu.splits.categories import CELL, cumulate, sorted_cells
from jaxboost.kernels.cpu.splits.formulas import WIDTH, evaluate
from jaxboost.kernels.layout import Layout
from jaxboost.kernels.ops import BestSplits, Scoring

u64 = np.uint64

# The buffers of the call.
_SUMS, _FIRST, _COUNT, _START, _SIZE, _CELLS, _NUMERIC, _SHARED, _OWN, _SIGNS, _WEIGHTS, _CARDINALITY_PENALTY = range(
    1, 13
)
_GAIN, _LEFT, _KNOWN, _FEATURE, _LAST_LEFT, _MISSING_LEFT, _CATEGORIES = range(13, 20)


def best_splits(threads: int, layout: Layout, sums: jax.Array, first: Any, count: Any, scoring: Scoring) -> BestSplits:
    shared, own, nodes, channels = scoring.shared, scoring.own, scoring.nodes, sums.shape[1]
    leaves, structure = jax.tree.flatten(jax.eval_shape(lambda: (shared, jax.tree.map(lambda x: x[0], own))))
    order, key_type = (scoring.order, np.dtype(np.float32)) if layout.category_cells else (None, None)
    formulas = _formulas, scoring.gain, order, channels, structure, tuple(leaves)
    plan = threads, nodes, (layout.total_cells + 8 * layout.category_cells) * channels // 2 + 500

    def by_node(dtype: type, *more: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((nodes, *more), dtype)

    sides, index, sets = by_node(np.int32, channels, 2), by_node(np.int32), by_node(np.uint32, layout.category_words)
    results = by_node(np.float32), sides, sides, index, index, by_node(bool), sets
    cells = layout.start, layout.size, layout.cells, np.int32(layout.numeric_cells)
    signs = np.zeros(len(layout.categorical), np.float32) if scoring.signs is None else scoring.signs
    numbers = _as_words(shared, 1), _as_words(own, nodes), signs, scoring.weights, scoring.cardinality_penalty
    kernel = Kernel(_search_node, key_type, _count_nodes, emitted=formulas)
    return BestSplits(*kernel.launch(plan, results, sums, first, count, *cells, *numbers))


def _formulas(module: Any, gain: Any, order: Any, channels: int, structure: Any, leaves: tuple) -> list[Any]:
    """The gain and, with categories, each channel's order."""
    shared, own = structure.unflatten(leaves)

    def in_channel(channel: int) -> Any:
        return lambda shared, own, _, sums: order(shared, own, sums)[channel]

    formulas = [lambda *args: [gain(*args)], *map(in_channel, range(channels if order else 0))]
    return [lanes.add_formula(module, formula, shared, own, channels) for formula in formulas]


def _as_words(tree: Any, rows: int) -> jax.Array:
    return jnp.concatenate([lax.bitcast_convert_type(x, np.int32).reshape(rows, -1) for x in jax.tree.leaves(tree)], 1)


@inner
def _order_categories(job: int, request: Any, sums: Any, total: int, low: int, high: int, work: Any) -> Any:
    """Fill `work`'s keys and ordered sums for one feature, and return its sorted entries."""
    _, keys, ordered, room = work
    lines, chosen, widest = len(sums) // total, 0, -1
    for channel in range(lines // 2):
        deviation = evaluate(emitted(job, 1 + channel), request, sums, total, low, high)
        chosen, widest = (channel, deviation) if deviation > widest else (chosen, widest)
    if chosen + 1 < lines // 2:
        evaluate(emitted(job, 1 + chosen), request, sums, total, low, high)
    entries = sorted_cells(keys[: high - low], room)
    for line in range(lines):
        cumulate(sums[line * total + low :], keys[: high - low], entries, ordered[line * len(keys) :])
    return entries


@inner
def _middle_of_best(gains: Any, best: int) -> int:
    first = np.int32(len(gains) - 1)
    for t in range(u64(len(gains))):
        first = min(first, np.int32(t) if gains[t] == best else np.int32(2**31 - 1))
    last = first
    while last + 1 < len(gains) and gains[last + 1] == best:
        last += 1
    return int(first + last) // 2


@inner
def _clear(frame: int, node: int) -> None:
    flat(frame, _MISSING_LEFT, np.bool_)[node] = False
    for buffer in _GAIN, _LEFT, _KNOWN, _FEATURE, _LAST_LEFT, _CATEGORIES:
        entries = flat(frame, buffer, np.int32)
        each = len(entries) // shape(frame, buffer)[0]
        for at in range(node * each, (node + 1) * each):
            entries[at] = 0


@inner
def _write_number(frame: int, node: int, feature: int, sums: Any, best: int, gains: Any) -> None:
    start, size = flat(frame, _START, np.int32)[feature], flat(frame, _SIZE, np.int32)[feature]
    cell = _middle_of_best(gains[: flat(frame, _CELLS, np.int32)[feature]], best)
    lines, total = 2 * shape(frame, _SUMS)[1], shape(frame, _SUMS)[3]
    for line in range(lines):
        flat(frame, _LEFT, np.int32)[node * lines + line] = sums[line * total + start + cell]
        flat(frame, _KNOWN, np.int32)[node * lines + line] = sums[line * total + start + size - 1]
    flat(frame, _LAST_LEFT, np.int32)[node] = cell % size + 1
    flat(frame, _MISSING_LEFT, np.bool_)[node] = cell >= size


@inner
def _write_categories(frame: int, node: int, cells: int, best: int, entries: Any, work: Any) -> None:
    gains, keys, ordered, _ = work
    lines, set_words = 2 * shape(frame, _SUMS)[1], shape(frame, _CATEGORIES)[1]
    # Ties are settled in the order of cells, so each cell takes its entry's gain.
    entry_of, by_cell = np.empty(cells + 1, np.int32), np.empty(cells, np.int32)
    for t in range(u64(cells)):
        entry_of[t] = -1
    for k in range(u64(len(entries))):
        entry_of[entries[k] & CELL] = k
    for t in range(u64(cells)):
        entry_of[t] = entry_of[t] if entry_of[t] >= 0 else entry_of[cells]
        by_cell[t] = gains[np.uint32(entry_of[t])]
    cell, key = _middle_of_best(by_cell, best), keys.view(np.float32)
    for line in range(lines):
        flat(frame, _LEFT, np.int32)[node * lines + line] = ordered[line * len(keys) + entry_of[cell]]
    members, highest = flat(frame, _CATEGORIES, np.uint32)[node * set_words :], key[cell]
    for at in range(-(-(cells - 1) // 32)):
        own, bits = key[1 + 32 * at : min(cells, 33 + 32 * at)], np.uint32(0)
        for t in range(u64(len(own))):
            bits |= np.uint32(own[t] <= highest) << np.uint32(t)
        members[at] = bits
    flat(frame, _LAST_LEFT, np.int32)[node] = -1
    flat(frame, _MISSING_LEFT, np.bool_)[node] = key[0] <= highest


@inner
def _room(frame: int, node: int) -> tuple[Any, Any]:
    """A request for the node's formulas, and the work of any one feature: gains, keys, ordered sums and entries."""
    most = 0
    for length in flat(frame, _CELLS, np.int32):
        most = max(most, (length // WIDTH + 1) * WIDTH)
    out, request = np.empty(2 * most + 4 * WIDTH, np.int32), np.empty(lanes.REQUEST, np.int64)
    request[lanes.SHARED] = flat(frame, _SHARED, np.int32).ctypes.data
    request[lanes.OWN] = flat(frame, _OWN, np.int32)[node * shape(frame, _OWN)[1] :].ctypes.data
    request[lanes.OUT], request[lanes.OUT_STRIDE] = out[WIDTH:].ctypes.data, most + 2 * WIDTH
    ordered, entries = np.empty(2 * shape(frame, _SUMS)[1] * most, np.int32), np.empty(2 * most, u64)
    return request, (out[WIDTH:], out[most + 3 * WIDTH : -WIDTH], ordered, entries)


def _search_node(frame: int, job: int, node: int, key_type: Any) -> bool:
    """Without a type of keys there are no categories, and Numba leaves their code out."""
    start, cells = flat(frame, _START, np.int32), flat(frame, _CELLS, np.int32)
    signs, cardinality_penalty = flat(frame, _SIGNS, np.float32), flat(frame, _CARDINALITY_PENALTY, np.float32)
    weights = flat(frame, _WEIGHTS, np.float32)[node % shape(frame, _WEIGHTS)[0] * len(start) :]
    slot, (_, channels, _, total) = flat(frame, _FIRST, np.int32)[0] + node, shape(frame, _SUMS)
    sums = flat(frame, _SUMS, np.int32)[slot * channels * 2 * total : (slot + 1) * channels * 2 * total]
    (request, work), border = _room(frame, node), flat(frame, _NUMERIC, np.int32)[0]
    winner, top, best, entries = -1, np.float32(0), 0, work[3]
    for turn in range(len(start) + 1):  # the last turn scores the winner again, for its cells
        feature = turn if turn < len(start) else winner
        if feature < 0 or not weights[feature] > 0:
            continue
        low, high, cost = start[feature], start[feature] + cells[feature], np.float32(0)
        request[lanes.FEATURE] = signs[feature:].ctypes.data
        if key_type is None or low < border:
            best = evaluate(emitted(job, 0), request, sums, total, low, high)
        else:
            entries = _order_categories(job, request, sums, total, low, high, work)
            best = evaluate(emitted(job, 0), request, work[2], len(work[1]), 0, len(entries))
            cost = cardinality_penalty[len(entries) - 1]
        score = np.float32(weights[feature] * (np.int32(best).view(np.float32) - cost))
        if score > top:
            winner, top = feature, score
    _clear(frame, node)
    if winner >= 0:
        flat(frame, _GAIN, np.int32)[node], flat(frame, _FEATURE, np.int32)[node] = best, winner
        if key_type is None or start[winner] < border:
            _write_number(frame, node, winner, sums, best, work[0])
        else:
            _write_categories(frame, node, cells[winner], best, entries, work)
    return True


def _count_nodes(frame: int, job: int, _: int, key_type: Any) -> bool:
    """The plan has room for all nodes, and the time of one."""
    record = words(job, JOB)
    record[TASKS] = min(record[TASKS], flat(frame, _COUNT, np.int32)[0])
    record[NANOSECONDS] *= record[TASKS]
    _clear(frame, 0)
    return True
