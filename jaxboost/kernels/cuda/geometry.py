"""The sizes that the kernels are compiled for, and that their launches must keep to."""

THREADS = 256  # in a block, unless a kernel says otherwise
TILE = 4096  # rows that one block routes, buckets or sums by leaf
ROWS_EACH = TILE // THREADS
ACCUMULATE_THREADS = 512
PLANE = 256 * 32  # codes × features of one group. Two planes fill the 64 KB of shared memory that Turing has
RANGE_THREADS = 64
SCAN_WORDS = THREADS + 16 + 1  # a value for each thread, a total for each run of 16, and a carry
DIGIT_BITS = 16  # so that a tile's sum of digits fits an int32
