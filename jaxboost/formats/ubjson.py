"""A reader of Universal Binary JSON (ubjson.org), the format in which XGBoost saves models by default."""

import numpy as np

_NUMBERS = {b"i": ">i1", b"U": ">u1", b"I": ">i2", b"l": ">i4", b"L": ">i8", b"d": ">f4", b"D": ">f8"}
_CONSTANTS = {b"Z": None, b"T": True, b"F": False}


def loads(data: bytes) -> dict:
    """What `json.loads` would give for the same object. Raises ValueError or KeyError if it is malformed."""
    reader = _Reader(data)
    document = reader.value(reader.take(1))
    if not isinstance(document, dict):
        raise ValueError("The document is no object.")
    return document


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._position = 0

    def take(self, size: int) -> bytes:
        start = self._position
        self._position += size
        if size < 0 or self._position > len(self._data):
            raise ValueError("The document is cut short.")
        return self._data[start : self._position]

    def value(self, marker: bytes) -> object:
        if marker in _CONSTANTS:
            return _CONSTANTS[marker]
        if marker in _NUMBERS:
            return self._numbers(marker, 1)[0]
        if marker == b"S":
            return self._text()
        if marker == b"[":
            return self._array()
        if marker == b"{":
            return self._object()
        raise ValueError(f"Byte {self._position - 1} is {marker!r}, which starts no value.")

    def _skips(self, marker: bytes) -> bool:
        """Whether this marker comes next. If so, it is read."""
        is_next = self._data.startswith(marker, self._position)
        self._position += is_next
        return is_next

    def _numbers(self, marker: bytes, count: int) -> list:
        dtype = np.dtype(_NUMBERS[marker])
        return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()

    def _count(self) -> int:
        return int(self._numbers(self.take(1), 1)[0])

    def _text(self) -> str:
        return self.take(self._count()).decode()

    def _array(self) -> list:
        marker = self.take(1) if self._skips(b"$") else None
        if self._skips(b"#"):
            count = self._count()
            return self._numbers(marker, count) if marker else [self.value(self.take(1)) for _ in range(count)]
        items = []
        while not self._skips(b"]"):
            items.append(self.value(self.take(1)))
        return items

    def _object(self) -> dict[str, object]:
        entries = {}
        while not self._skips(b"}"):
            key = self._text()
            entries[key] = self.value(self.take(1))
        return entries
