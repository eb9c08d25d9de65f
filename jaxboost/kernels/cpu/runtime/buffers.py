"""A kernel's buffers, by name.

Each kernel declares a `NamedTuple` of what it reads and writes. The caller fills it with arrays, and the kernel's steps
receive it with the same names. A field may hold:

- an array, which arrives as an `Array`, or as a number if it has no axes;
- None, or another such tuple;
- in the last place only, a list of arrays of one type and rank, of which the kernel is not told the length.

The machine code receives only a table of pointers, each to a structure that describes one array. The types here say
which entry belongs to which name.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np


class Descriptor(NamedTuple):
    """Where a structure that describes an array points to its elements and to its shape, in 64-bit words."""

    data: int
    dims: int


class BufferType(NamedTuple):
    """The array at this position of the table, or the list of arrays that starts there."""

    dtype: str
    rank: int
    position: int
    is_list: bool = False


class RecordType(NamedTuple):
    """The names and types of a tuple of buffers."""

    fields: tuple[tuple[str, "BufferType | RecordType | None"], ...]
    descriptor: Descriptor


def describe(buffers: tuple, positions: Iterator[int], descriptor: Descriptor) -> RecordType:
    """The type of a named tuple of buffers. `positions` gives the place of each array in the table, in order."""
    fields: list[tuple[str, BufferType | RecordType | None]] = []
    for name, value in buffers._asdict().items():  # type: ignore[attr-defined]
        if value is None:
            fields.append((name, None))
        elif isinstance(value, tuple):
            fields.append((name, describe(value, positions, descriptor)))
        else:
            is_list = isinstance(value, list)
            array = value[0] if is_list else value
            fields.append((name, BufferType(np.dtype(array.dtype).name, array.ndim, next(positions), is_list)))
    return RecordType(tuple(fields), descriptor)
