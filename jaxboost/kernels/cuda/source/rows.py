"""Moving rows to their leaves, and listing those of the smaller siblings. A row's leaf takes one byte or four."""

from jaxboost.kernels.cuda.device import Bytes, Ints, Longs, Shorts, atomic_add, cuda, i32, u32, view
from jaxboost.kernels.cuda.geometry import ROWS_EACH, THREADS, TILE

# The columns of the table of splits. The words of a set of categories come last.
_LEFT, _RIGHT, _FEATURE, _LAST_LEFT, _MISSING_LEFT, _CATEGORIES = range(6)


def route(
    dims: Longs,
    by_column: Bytes,
    splits: Ints,
    split_of_leaf: Ints,
    _leaf: Bytes,
    _sizes: Ints,
    leaf: Bytes,
    sizes: Ints,
) -> None:
    """Move a tile's rows to the right sides' leaves, and keep the number of rows in each leaf up to date.

    A split that is not real has the left leaf -1. `split_of_leaf` is read only if there are more leaves than are held.
    """
    local = cuda.shared.array(0, i32)  # the split of each leaf, and then the rows that each split has moved
    split = cuda.local.array(ROWS_EACH, i32)
    code = cuda.local.array(ROWS_EACH, i32)
    t, n, leaf_bytes, code_bytes = cuda.threadIdx.x, dims[0], dims[1], dims[2]
    leaves, held, n_splits, columns = dims[3], dims[4], dims[5], dims[6]
    first = cuda.blockIdx.x * TILE + t
    for s in range(t, held, THREADS):
        local[s] = split_of_leaf[s] if leaves > held else -1
        local[held + s] = 0
    cuda.syncthreads()
    for s in range(t, 0 if leaves > held else n_splits, THREADS):
        if splits[s * columns + _LEFT] >= 0:
            local[splits[s * columns + _LEFT]] = s
    cuda.syncthreads()
    # Each kind of load has a loop of its own, so that a thread waits once for all its rows.
    for j in range(ROWS_EACH):
        row = first + j * THREADS
        split[j] = -1
        if row < n:
            split[j] = leaf[row] if leaf_bytes == 1 else view(leaf, Ints)[row]
    for j in range(ROWS_EACH):
        if split[j] >= 0:
            split[j] = local[u32(split[j])] if split[j] < held else split_of_leaf[split[j]]
    for j in range(ROWS_EACH):
        at = splits[split[j] * columns + _FEATURE] * n + first + j * THREADS if split[j] >= 0 else 0
        code[j] = by_column[at] if code_bytes == 1 else view(by_column, Shorts)[at]
    for j in range(ROWS_EACH):
        if split[j] < 0:
            continue
        own = split[j] * columns
        if code[j] == 0:
            goes_left = splits[own + _MISSING_LEFT] != 0
        elif splits[own + _LAST_LEFT] < 0:
            goes_left = splits[own + _CATEGORIES + ((code[j] - 1) >> 5)] >> ((code[j] - 1) & 31) & 1 != 0
        else:
            goes_left = code[j] <= splits[own + _LAST_LEFT]
        if goes_left:
            continue
        if leaf_bytes == 1:
            leaf[first + j * THREADS] = splits[own + _RIGHT]
        else:
            view(leaf, Ints)[first + j * THREADS] = splits[own + _RIGHT]
        if split[j] < held:
            cuda.atomic.add(local, u32(held + split[j]), 1)
        else:
            atomic_add(sizes, splits[own + _LEFT], -1)
            atomic_add(sizes, splits[own + _RIGHT], 1)
    cuda.syncthreads()
    for s in range(t, held, THREADS):
        if local[held + s]:
            atomic_add(sizes, splits[s * columns + _LEFT], -local[held + s])
            atomic_add(sizes, splits[s * columns + _RIGHT], local[held + s])


def smaller_siblings(
    dims: Longs, sizes: Ints, siblings: Ints, slot_of_leaf: Ints, offsets: Ints, cursor: Ints, pairs: Ints
) -> None:
    """In one block: choose which leaf of each pair is built from its rows, and make room for those.

    `siblings` has each pair's two leaves, its parent's slot and its own first slot; a pair that is not real has leaves
    of -1. The built leaf of pair j gets the slot j among the sums by code, and the places from `offsets[j]` in the
    list of rows. `cursor` starts there too. `pairs` is as `cumulate` takes it.
    """
    local = cuda.shared.array(0, i32)
    t, n_leaves, n_pairs = cuda.threadIdx.x, dims[0], dims[1]
    for own in range(t, n_leaves, THREADS):
        slot_of_leaf[own] = -1
    cuda.syncthreads()
    each = (n_pairs + THREADS - 1) // THREADS
    end = min((t + 1) * each, n_pairs)
    rows = 0
    for pair in range(t * each, end):
        cursor[pair] = rows
        pairs[3 * pair] = -1
        left, right = siblings[4 * pair], siblings[4 * pair + 1]
        parent_slot, first_slot = siblings[4 * pair + 2], siblings[4 * pair + 3]
        if left >= 0:
            side = 1 if parent_slot >= 0 and sizes[right] < sizes[left] else 0
            built = right if side else left
            slot_of_leaf[built] = pair
            rows += sizes[built]
            pairs[3 * pair] = first_slot + side
            pairs[3 * pair + 1] = first_slot + 1 - side
            pairs[3 * pair + 2] = parent_slot
    local[t] = rows
    cuda.syncthreads()
    rows_before = 0
    for earlier in range(t if t * each < n_pairs else 0):
        rows_before += local[earlier]
    for pair in range(t * each, end):
        cursor[pair] += rows_before
        offsets[pair] = cursor[pair]
        if pair == n_pairs - 1:
            offsets[n_pairs] = rows_before + rows


def bucket(
    dims: Longs, leaf: Bytes, slot_of_leaf: Ints, offsets: Ints, _starts: Ints, cursor: Ints, order: Ints, zeros: Ints
) -> None:
    """List a tile's rows slot by slot, in any order within a slot. Slot -1 is left out.

    If the first slot has all rows, as the root does, nothing is listed. It also fills `zeros`, which saves a launch.
    """
    local = cuda.shared.array(0, i32)
    mine = cuda.local.array(ROWS_EACH, i32)
    rank = cuda.local.array(ROWS_EACH, i32)
    t, n, leaf_bytes, held, n_zeros = cuda.threadIdx.x, dims[0], dims[1], dims[2], dims[3]
    k = cuda.blockIdx.x * THREADS + t
    while k < n_zeros:
        zeros[k] = 0
        k += cuda.gridDim.x * THREADS
    if offsets[1] == n:
        return
    first = cuda.blockIdx.x * TILE + t
    for s in range(t, held, THREADS):
        local[s] = 0
    cuda.syncthreads()
    for j in range(ROWS_EACH):
        row = min(first + j * THREADS, n - 1)
        mine[j] = leaf[row] if leaf_bytes == 1 else view(leaf, Ints)[row]
    for j in range(ROWS_EACH):
        mine[j] = slot_of_leaf[mine[j]] if first + j * THREADS < n else -1
    for j in range(ROWS_EACH):
        if mine[j] >= held:
            rank[j] = atomic_add(cursor, mine[j], 1)
        elif mine[j] >= 0:
            rank[j] = cuda.atomic.add(local, u32(mine[j]), 1)
    cuda.syncthreads()
    for s in range(t, held, THREADS):
        if local[s]:
            local[s] = atomic_add(cursor, s, local[s])
    cuda.syncthreads()
    for j in range(ROWS_EACH):
        if mine[j] >= 0:
            order[rank[j] + (local[u32(mine[j])] if mine[j] < held else 0)] = first + j * THREADS


KERNELS = route, smaller_siblings, bucket
