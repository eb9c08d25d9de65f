"""Summing listed rows into histograms, and finding their best cells."""

from collections.abc import Callable

from jaxboost.kernels.cuda.device import Ints, Longs, atomic_add, cuda, i32, i64, u32
from jaxboost.kernels.cuda.geometry import ACCUMULATE_THREADS, PLANE, RANGE_THREADS, THREADS


def _accumulate_for(name: str, code_bits: int) -> Callable[..., None]:
    """The size of a code is compiled in, as this is the hot loop. Four codes make a word."""
    word_type = i32 if code_bits == 8 else i64
    code_mask = (1 << code_bits) - 1

    def accumulate(
        dims: Longs, by_row: Ints, stats: Ints, order: Ints, offsets: Ints, zero: Ints, _zeros: Ints, by_code: Ints
    ) -> None:
        """Sum a share of the listed rows by code, for one group (y) and channel (z).

        A lane reads four codes of a row. Each lane of a warp updates its own column of a plane, and so its own bank,
        however skewed the codes are. Rows narrower than 32 codes fill the columns with copies of their features.
        Codes above 255 do not fit in a plane, and they alone are added in global memory.
        """
        local = cuda.shared.array(0, i32)
        rows = cuda.local.array(4, i32)
        words = cuda.local.array(4, word_type)
        hs = cuda.local.array(4, i32)
        gs = cuda.local.array(4, i32)
        t, group, channel, channels = cuda.threadIdx.x, cuda.blockIdx.y, cuda.blockIdx.z, cuda.gridDim.z
        n, features, codes, slots, width_bits = dims[0], dims[1], dims[2], dims[3], dims[4]
        total = offsets[slots]
        is_listed = offsets[1] < n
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
            h_plane = (s * channels + channel) * 2 * codes
            p = a + (t >> word_bits)
            while p < b:
                for u in range(4):
                    rows[u] = p + u * step if p + u * step < b else -1
                    if is_listed and rows[u] >= 0:
                        rows[u] = order[rows[u]]
                for u in range(4):
                    r = max(rows[u], 0)
                    words[u] = by_row[((group * n + r) << word_bits) + word]
                    hs[u] = stats[2 * (r * channels + channel)]
                    gs[u] = stats[2 * (r * channels + channel) + 1]
                for u in range(4):
                    if rows[u] >= 0:
                        for j in range(4):
                            place = (j + (t >> 3)) & 3
                            code = (words[u] >> (code_bits * place)) & code_mask
                            if code <= 255:
                                cell = u32(code * 32 + (t & 7) * 4 + place)
                                cuda.atomic.add(local, cell, hs[u])
                                cuda.atomic.add(local, u32(cell + PLANE), gs[u])
                            else:
                                at = h_plane + zero[group * 32 + word * 4 + place] + code
                                atomic_add(by_code, at, hs[u])
                                atomic_add(by_code, at + codes, gs[u])
                p += 4 * step
            cuda.syncthreads()
            # Eight lanes take adjacent codes of one column, so that their global adds share a sector.
            column = (t >> 3) & 31
            feature = group * 32 + (column & ((1 << width_bits) - 1))
            for k in range(t, 2 * PLANE, ACCUMULATE_THREADS):
                stat, code = k >> 13, (k >> 5 & 248) + (k & 7)
                cell = u32(stat * PLANE + code * 32 + column)
                if local[cell] != 0 and feature < features:
                    atomic_add(by_code, h_plane + stat * codes + zero[feature] + code, local[cell])
                local[cell] = 0
            cuda.syncthreads()

    accumulate.__name__ = name
    accumulate.__annotations__["by_row"] = Ints if code_bits == 8 else Longs
    return accumulate


def cumulate(dims: Longs, by_code: Ints, ranges: Ints, pairs: Ints, _sums: Ints, sums: Ints) -> None:
    """Write the cells of one feature (x) and plane (y) for the built sibling, and for the other by subtraction.

    A feature's `ranges` are its code 0 in `by_code`, and its start, size and cells. A pair is three slots: the built
    sibling's, the other's and the parent's. The first is -1 after the last real pair.
    """
    local = cuda.shared.array(0, i32)
    t, feature, plane, planes = cuda.threadIdx.x, cuda.blockIdx.x, cuda.blockIdx.y, cuda.gridDim.y
    codes, total_cells, numeric_cells, n_pairs = dims[0], dims[1], dims[2], dims[3]
    zero, start, cells = ranges[4 * feature], ranges[4 * feature + 1], ranges[4 * feature + 3]
    is_numeric = start < numeric_cells
    size = ranges[4 * feature + 2] if is_numeric else cells
    pair = i64(cuda.blockIdx.z)
    while pair < n_pairs and pairs[3 * pair] >= 0:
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


KERNELS = _accumulate_for("accumulate", 8), _accumulate_for("accumulate_wide", 16), cumulate, best_cells
