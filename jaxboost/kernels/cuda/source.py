"""The kernels, in CUDA Python. After a change, `.ci/ptx FOLDER --write` compiles them to `ptx/`; no GPU is needed.

Arguments are raw pointers, so one PTX serves all shapes, and indices are 64-bit. A name with a leading underscore is
an operand whose memory a result has taken over. All arithmetic is on integers, so no result depends on the order in
which threads run. `growth.py` launches the kernels, and gives the shapes.

A block keeps the first `held` leaves or slots in shared memory, and goes straight to global memory for the rest.
"""

from jaxboost.kernels.cuda.device import Ints, Longs, Shorts, atomic_add, atomic_max, cuda, i32, i64, u32
from jaxboost.kernels.cuda.geometry import ACCUMULATE_THREADS, DIGIT_BITS, PLANE, RANGE_THREADS, THREADS, TILE

_ROWS_EACH = TILE // THREADS


def count(dims: Longs, leaf: Ints, _zeros: Ints, counts: Ints) -> None:
    """The rows in each leaf."""
    local = cuda.shared.array(0, i32)
    t, n, held = cuda.threadIdx.x, dims[0], dims[1]
    for s in range(t, held, THREADS):
        local[s] = 0
    cuda.syncthreads()
    for j in range(_ROWS_EACH):
        row = cuda.blockIdx.x * TILE + j * THREADS + t
        if row < n:
            own = leaf[row]
            if own < held:
                cuda.atomic.add(local, own, 1)
            else:
                atomic_add(counts, own, 1)
    cuda.syncthreads()
    for s in range(t, held, THREADS):
        if local[s]:
            atomic_add(counts, s, local[s])


def bucket(dims: Longs, leaf: Ints, slot_of_leaf: Ints, _starts: Ints, cursor: Ints, order: Ints) -> None:
    """List the rows slot by slot, in any order within a slot. Slot -1 is left out."""
    local = cuda.shared.array(0, i32)
    mine = cuda.local.array(_ROWS_EACH, i32)
    rank = cuda.local.array(_ROWS_EACH, i32)
    t, n, held = cuda.threadIdx.x, dims[0], dims[1]
    first = cuda.blockIdx.x * TILE + t
    for s in range(t, held, THREADS):
        local[s] = 0
    cuda.syncthreads()
    for j in range(_ROWS_EACH):
        mine[j] = slot_of_leaf[leaf[first + j * THREADS]] if first + j * THREADS < n else -1
    for j in range(_ROWS_EACH):
        if mine[j] >= held:
            rank[j] = atomic_add(cursor, mine[j], 1)
        elif mine[j] >= 0:
            rank[j] = cuda.atomic.add(local, u32(mine[j]), 1)
    cuda.syncthreads()
    for s in range(t, held, THREADS):
        if local[s]:
            local[s] = atomic_add(cursor, s, local[s])
    cuda.syncthreads()
    for j in range(_ROWS_EACH):
        if mine[j] >= 0:
            order[rank[j] + (local[u32(mine[j])] if mine[j] < held else 0)] = first + j * THREADS


def accumulate(
    dims: Longs, by_row: Ints, stats: Ints, order: Ints, offsets: Ints, zero: Ints, _zeros: Ints, by_code: Ints
) -> None:
    """Sum a share of the listed rows by uint8 code, for one group (y) and channel (z).

    A lane reads four codes of a row. Each lane of a warp updates its own column of a plane, and so its own bank,
    however skewed the codes are. Rows narrower than 32 codes fill the columns with copies of their features.
    """
    local = cuda.shared.array(0, i32)
    rows = cuda.local.array(4, i32)
    words = cuda.local.array(4, i32)
    hs = cuda.local.array(4, i32)
    gs = cuda.local.array(4, i32)
    t, group, channel, channels = cuda.threadIdx.x, cuda.blockIdx.y, cuda.blockIdx.z, cuda.gridDim.z
    n, features, codes, slots, width_bits = dims[0], dims[1], dims[2], dims[3], dims[4]
    total = offsets[slots]
    share = max((total + cuda.gridDim.x - 1) // cuda.gridDim.x, 512)
    lo = cuda.blockIdx.x * share
    hi = min(lo + share, total)
    if lo >= hi:
        return
    for k in range(t, 2 * PLANE, ACCUMULATE_THREADS):
        local[k] = 0
    cuda.syncthreads()
    word_bits = width_bits - 2
    word, step = t & ((1 << word_bits) - 1), ACCUMULATE_THREADS >> word_bits
    for s in range(slots):
        a, b = max(lo, offsets[s]), min(hi, offsets[s + 1])
        if a >= b:
            continue
        p = a + (t >> word_bits)
        while p < b:
            for u in range(4):
                rows[u] = order[p + u * step] if p + u * step < b else -1
            for u in range(4):
                r = max(rows[u], 0)
                words[u] = by_row[((group * n + r) << word_bits) + word]
                hs[u] = stats[2 * (r * channels + channel)]
                gs[u] = stats[2 * (r * channels + channel) + 1]
            for u in range(4):
                if rows[u] >= 0:
                    for j in range(4):
                        byte = (j + (t >> 3)) & 3
                        cell = u32(((words[u] >> (8 * byte)) & 255) * 32 + (t & 7) * 4 + byte)
                        cuda.atomic.add(local, cell, hs[u])
                        cuda.atomic.add(local, u32(cell + PLANE), gs[u])
            p += 4 * step
        cuda.syncthreads()
        # Eight lanes take adjacent codes of one column, so that their global adds share a sector.
        column = (t >> 3) & 31
        feature = group * 32 + (column & ((1 << width_bits) - 1))
        for k in range(t, 2 * PLANE, ACCUMULATE_THREADS):
            stat, code = k >> 13, (k >> 5 & 248) + (k & 7)
            cell = u32(stat * PLANE + code * 32 + column)
            if local[cell] != 0 and feature < features:
                atomic_add(by_code, ((s * channels + channel) * 2 + stat) * codes + zero[feature] + code, local[cell])
            local[cell] = 0
        cuda.syncthreads()


def accumulate_wide(
    dims: Longs, by_row: Shorts, stats: Ints, leaf: Ints, slot_of_leaf: Ints, zero: Ints, _zeros: Ints, by_code: Ints
) -> None:
    """Sum a tile of rows by uint16 code, for one group (y) and channel (z). These do not fit in shared memory."""
    t, group, channel, channels = cuda.threadIdx.x, cuda.blockIdx.y, cuda.blockIdx.z, cuda.gridDim.z
    n, features, codes, width_bits = dims[0], dims[1], dims[2], dims[4]
    column = t & ((1 << width_bits) - 1)
    if group * 32 + column >= features:
        return
    row, end = cuda.blockIdx.x * TILE + (t >> width_bits), min((cuda.blockIdx.x + 1) * TILE, n)
    while row < end:
        slot = slot_of_leaf[leaf[row]]
        if slot >= 0:
            code = zero[group * 32 + column] + i64(by_row[((group * n + row) << width_bits) + column])
            for stat in range(2):
                value = stats[2 * (row * channels + channel) + stat]
                atomic_add(by_code, ((slot * channels + channel) * 2 + stat) * codes + code, value)
        row += THREADS >> width_bits


def cumulate(dims: Longs, by_code: Ints, ranges: Ints, pairs: Ints, real: Ints, _sums: Ints, sums: Ints) -> None:
    """Write the cells of one feature (x) and plane (y) for the built sibling, and for the other by subtraction.

    A feature's `ranges` are its code 0 in `by_code`, and its start, size and cells. A pair is three slots: the built
    sibling's, the other's and the parent's.
    """
    local = cuda.shared.array(0, i32)
    t, feature, plane, planes = cuda.threadIdx.x, cuda.blockIdx.x, cuda.blockIdx.y, cuda.gridDim.y
    codes, total_cells, numeric_cells = dims[0], dims[1], dims[2]
    zero, start, cells = ranges[4 * feature], ranges[4 * feature + 1], ranges[4 * feature + 3]
    is_numeric = start < numeric_cells
    size = ranges[4 * feature + 2] if is_numeric else cells
    pair = i64(cuda.blockIdx.z)
    while pair < real[0]:
        source = (pair * planes + plane) * codes + zero
        built, other, parent = pairs[3 * pair], pairs[3 * pair + 1], pairs[3 * pair + 2]
        carry = 0
        for first in range(0, size, THREADS):
            place = first + t
            value = i64(by_code[source + place + (1 if is_numeric else 0)] if place < size else 0)
            if is_numeric:
                local[t] = value
                cuda.syncthreads()
                for k in range(t & ~15, t if place < size else 0):
                    value += local[k]
                if t & 15 == 15:
                    local[THREADS + (t >> 4)] = value
                cuda.syncthreads()
                for k in range(t >> 4 if place < size else 0):
                    value += local[THREADS + k]
                value += carry
                if t == THREADS - 1:
                    local[THREADS + 16] = value
                cuda.syncthreads()
                carry = local[THREADS + 16] if first + THREADS < size else 0
            cell = place if place < size else cells
            while cell < cells:
                at = plane * total_cells + start + cell
                sums[built * (planes * total_cells) + at] = value
                if parent >= 0:
                    sums[other * (planes * total_cells) + at] = sums[parent * (planes * total_cells) + at] - value
                value += by_code[source]
                cell += size
        pair += cuda.gridDim.z


def best_cells(dims: Longs, gain: Ints, start: Ints, cells: Ints, best: Ints, best_cell: Ints) -> None:
    """The best cell of one feature (x) in a node (y). Floats that are not negative are in the order of their bits."""
    local = cuda.shared.array(0, i32)
    t, feature, node = cuda.threadIdx.x, cuda.blockIdx.x, i64(cuda.blockIdx.y)
    low, end = start[feature], start[feature] + cells[feature]
    while node < dims[0]:
        base = node * dims[1]
        if t == 0:
            local[0], local[1], local[2] = 0, end, end
        cuda.syncthreads()
        highest, where = -1, end
        for cell in range(low + t, end, RANGE_THREADS):
            bits = gain[base + cell] & 0x7FFFFFFF
            if bits > highest:
                highest, where = bits, cell
        cuda.atomic.max(local, 0, i32(highest))
        cuda.syncthreads()
        if highest == local[0]:
            cuda.atomic.min(local, 1, i32(where))
        cuda.syncthreads()
        for cell in range(local[1] + t, end, RANGE_THREADS):
            if gain[base + cell] != local[0]:
                cuda.atomic.min(local, 2, i32(cell))
                break
        cuda.syncthreads()
        if t == 0:
            best[node * cuda.gridDim.x + feature] = local[0]
            best_cell[node * cuda.gridDim.x + feature] = (local[1] + local[2] - 1) >> 1 if local[0] else low
        node += cuda.gridDim.y


def leaf_exponents(dims: Longs, values: Ints, leaf: Ints, _zeros: Ints, exponents: Ints) -> None:
    """The highest exponent field in each leaf, of one column (y) of floats of one or two words."""
    local = cuda.shared.array(0, i32)
    t, column = cuda.threadIdx.x, cuda.blockIdx.y
    n, leaves, held, words, fraction_bits = dims[0], dims[1], dims[2], dims[3], dims[4]
    for s in range(t, held, THREADS):
        local[s] = 0
    cuda.syncthreads()
    for j in range(_ROWS_EACH):
        row = cuda.blockIdx.x * TILE + j * THREADS + t
        if row < n:
            own = leaf[row]
            exponent = i32((values[(column * n + row + 1) * words - 1] & 0x7FFFFFFF) >> (fraction_bits & 31))
            if 0 <= own < held:
                if exponent > local[own]:
                    cuda.atomic.max(local, own, exponent)
            elif held <= own < leaves:
                atomic_max(exponents, column * leaves + own, exponent)
    cuda.syncthreads()
    for s in range(t, held, THREADS):
        if local[s]:
            atomic_max(exponents, column * leaves + s, local[s])


def leaf_digits(dims: Longs, values: Ints, leaf: Ints, exponents: Ints, _zeros: Longs, sums: Longs) -> None:
    """Cut one column's (y) floats into digits under their leaf's exponent, and sum those. Subnormals count as 0.

    Lanes take turns among copies of the shared sums, so that few leaves do not mean long queues.
    """
    local = cuda.shared.array(0, i32)
    t, column = cuda.threadIdx.x, cuda.blockIdx.y
    n, leaves, held, words, fraction_bits = dims[0], dims[1], dims[2], dims[3], dims[4]
    digits, copies = dims[5], dims[6]
    for k in range(t, held * digits * copies, THREADS):
        local[k] = 0
    cuda.syncthreads()
    for j in range(_ROWS_EACH):
        row = cuda.blockIdx.x * TILE + j * THREADS + t
        own = leaf[row] if row < n else -1
        if not 0 <= own < leaves:
            continue
        last = (column * n + row + 1) * words - 1
        sign, bits = -1 if values[last] < 0 else 1, i64(values[last] & 0x7FFFFFFF)
        if words == 2:
            bits = bits << 32 | values[last - 1] & 0xFFFFFFFF
        exponent = bits >> fraction_bits
        significand = bits & ((1 << fraction_bits) - 1) | 1 << fraction_bits if exponent else 0
        shift = exponent - exponents[column * leaves + own] - fraction_bits - 1
        for d in range(digits):
            shift += DIGIT_BITS
            digit = (significand << min(max(shift, 0), DIGIT_BITS) >> min(max(-shift, 0), 63)) & ((1 << DIGIT_BITS) - 1)
            if digit != 0 and own < held:
                cuda.atomic.add(local, u32((own * digits + d) * copies + (t & (copies - 1))), i32(sign * digit))
            elif digit != 0:
                atomic_add(sums, (column * leaves + own) * digits + d, sign * digit)
    cuda.syncthreads()
    for k in range(t, held * digits, THREADS):
        total = 0
        for copy in range(copies):
            total += local[k * copies + copy]
        if total:
            atomic_add(sums, column * leaves * digits + k, total)


KERNELS = count, bucket, accumulate, accumulate_wide, cumulate, best_cells, leaf_exponents, leaf_digits
