"""What fixes the shapes of a tree."""

import dataclasses

_LEAST_CAPACITY = 64
_LARGEST_SHARED_CAPACITY = 1024


@dataclasses.dataclass(frozen=True)
class Limits:
    depth: int
    max_leaves: int | None
    rows: int

    @property
    def leaves(self) -> int:
        return min(2**self.depth, self.max_leaves or self.rows, self.rows)

    @property
    def capacity(self) -> int:
        """The length of arrays by leaf. It takes few values, so that trees of many sizes share compiled stages."""
        capacity = _LEAST_CAPACITY
        while capacity < self.leaves:
            capacity *= 4 if capacity < _LARGEST_SHARED_CAPACITY else 2
        return capacity

    @property
    def prunes(self) -> bool:
        return self.leaves < min(2**self.depth, self.rows)

    @property
    def grown_leaves(self) -> int:
        """The most leaves before pruning."""
        splits = sum(min(2**level, self.leaves - 1) for level in range(self.depth))
        return min(self.rows, 1 + splits)

    @property
    def width(self) -> int:
        """The most nodes searched in one level, as a power of two."""
        nodes = min(2 ** (self.depth - 1), 2 * (self.leaves - 1), self.rows)
        return max(2, 1 << (nodes - 1).bit_length())
