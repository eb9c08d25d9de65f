"""Exact sums of floats by leaf, in a long accumulator (Kulisch's): an integer that spans the floats' whole range.

Its unit is the least subnormal float. It is kept as signed 64-bit sums of `DIGIT_BITS`-bit digits, lowest first, so
adding needs no carries. One more entry after them counts the values that are not finite. A float takes one word or two.
"""

from jaxboost.kernels.cuda.device import Ints, Longs, atomic_add, cuda, i32, i64, u32
from jaxboost.kernels.cuda.geometry import DIGIT_BITS, ROWS_EACH, THREADS, TILE

_DIGIT_MASK = (1 << DIGIT_BITS) - 1
_MAGNITUDE = 0x7FFFFFFF  # of a float's high word


def leaf_digits(dims: Longs, first: Ints, second: Ints, third: Ints, leaf: Ints, _zeros: Longs, sums: Longs) -> None:
    """Add a tile of one column to its leaves' accumulators. The columns are those of three arrays, in turn.

    Shared memory holds a `window` of digits that ends with those of the tile's largest value. Lanes take turns among
    copies of it, so that few leaves do not mean long queues. With one leaf, `leaf` is not read.
    """
    local = cuda.shared.array(0, i32)
    t, n, leaves, held, copies = cuda.threadIdx.x, dims[0], dims[1], dims[2], dims[3]
    words, fraction_bits, digits, value_digits, window = dims[4], dims[5], dims[6], dims[7], dims[8]
    second_column, third_column, columns = dims[9], dims[10], dims[11]
    # The blocks of a tile follow each other, so that they find its leaves in the cache.
    tile = i64(u32(cuda.blockIdx.x) // u32(columns))
    column = cuda.blockIdx.x - tile * columns
    values, start = first, column * n
    if column >= third_column:
        values, start = third, (column - third_column) * n
    elif column >= second_column:
        values, start = second, (column - second_column) * n
    largest = held * window * copies  # where the tile's largest high word is kept
    for k in range(t, largest + 1, THREADS):
        local[k] = 0
    cuda.syncthreads()
    high_word = 0
    for j in range(ROWS_EACH):
        row = min(tile * TILE + j * THREADS + t, n - 1)
        high_word = max(high_word, values[(start + row + 1) * words - 1] & _MAGNITUDE)
    cuda.atomic.max(local, largest, i32(high_word))
    cuda.syncthreads()
    highest_digit = max((local[largest] >> (fraction_bits & 31)) - 1, 0) // DIGIT_BITS + value_digits - 1
    window_start = max(highest_digit + 1 - window, 0)

    for row in range(tile * TILE + t, min((tile + 1) * TILE, n), THREADS):
        own = leaf[row] if leaves > 1 else 0
        if not 0 <= own < leaves:
            continue
        accumulator = (column * leaves + own) * (digits + 1)
        last = (start + row + 1) * words - 1
        sign = -1 if values[last] < 0 else 1
        bits = i64(values[last] & _MAGNITUDE)
        if words == 2:
            bits = bits << 32 | values[last - 1] & 0xFFFFFFFF
        if bits >> fraction_bits == _MAGNITUDE >> (fraction_bits & 31):
            atomic_add(sums, accumulator + digits, 1)
            continue
        exponent = max((bits >> fraction_bits) - 1, 0)
        significand = bits - (exponent << fraction_bits)
        place, shift = exponent // DIGIT_BITS, exponent % DIGIT_BITS
        digit = (significand & _DIGIT_MASK) << shift & _DIGIT_MASK
        rest = significand >> (DIGIT_BITS - shift)
        while digit != 0 or rest != 0:
            if own < held and place >= window_start:
                shared = (own * window + place - window_start) * copies + (t & (copies - 1))
                cuda.atomic.add(local, u32(shared), i32(sign * digit))
            else:
                atomic_add(sums, accumulator + place, sign * digit)
            digit = rest & _DIGIT_MASK
            rest >>= DIGIT_BITS
            place += 1
    cuda.syncthreads()
    for k in range(t, held * window, THREADS):
        total = 0
        for copy in range(copies):
            total += local[k * copies + copy]
        if total:
            own = i64(u32(k) // u32(window))
            atomic_add(sums, (column * leaves + own) * (digits + 1) + window_start + k - own * window, total)


def round_sums(dims: Longs, _sums: Longs, sums: Longs, floats: Ints) -> None:
    """A thread takes the nearest float out of one accumulator, with ties to even, and then the nearest to the rest."""
    accumulators, words, fraction_bits, digits = dims[0], dims[1], dims[2], dims[3]
    own = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    if own >= accumulators:
        return
    first = own * (digits + 1)
    infinite_exponent = _MAGNITUDE >> (fraction_bits & 31)
    infinity = infinite_exponent << fraction_bits
    for part in range(2):
        carry = 0
        for place in range(digits):
            carry = (carry + sums[first + place]) >> DIGIT_BITS
        sign = -1 if carry < 0 else 1

        # The digits of the magnitude, and its length in bits.
        carry, top_place = 0, 0
        for place in range(digits):
            carry += sign * sums[first + place]
            sums[first + place] = carry & _DIGIT_MASK
            if carry & _DIGIT_MASK:
                top_place = place
            carry >>= DIGIT_BITS
        length = top_place * DIGIT_BITS
        while sums[first + top_place] >> (length - top_place * DIGIT_BITS):
            length += 1

        # The significand starts at bit `exponent`. The bits under it stay, and are compared with half of its unit.
        exponent = max(length - fraction_bits - 1, 0)
        significand, is_half, is_more = 0, False, False
        for place in range(top_place + 1):
            digit = sums[first + place]
            below = exponent - place * DIGIT_BITS
            rest = digit & ((1 << min(max(below, 0), DIGIT_BITS)) - 1)
            half = 1 << (below - 1) if 0 < below <= DIGIT_BITS else 0
            is_half |= rest & half != 0
            is_more |= rest & ~half != 0
            significand += digit >> min(max(below, 0), DIGIT_BITS) << max(-below, 0)
            sums[first + place] = sign * rest
        if is_half and (is_more or significand & 1 == 1):
            significand += 1
            sums[first + exponent // DIGIT_BITS] -= sign * (1 << exponent % DIGIT_BITS)

        bits = (exponent << fraction_bits) + significand if exponent < infinite_exponent - 1 else infinity
        if sums[first + digits]:
            bits = infinity | 1 << (fraction_bits - 1)  # NaN
        last = (part * accumulators + own + 1) * words - 1
        if words == 2:
            floats[last - 1] = bits & 0xFFFFFFFF
            bits >>= 32
        floats[last] = bits - (1 << 31) if sign < 0 else bits


KERNELS = leaf_digits, round_sums
