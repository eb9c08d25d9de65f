"""Python values as JSON, with their types and without any code. docs/format.md gives the notation."""

import dataclasses
import datetime
import functools
import inspect
from collections.abc import Iterable, Mapping

import numpy as np

from jaxboost.losses.catalog import BUILT_INS, built_in
from jaxboost.losses.loss import Loss
from jaxboost.model.pickling import Unsaved, described

_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_TIMES = {kind.__name__: kind for kind in (datetime.date, datetime.time, datetime.datetime)}
_ARRAY_KINDS = "biufUSOmM"


class Codec:
    """Encodes plain values, arrays, built-in losses and some dataclasses. Anything else comes back as an `Unsaved`."""

    def __init__(self, records: Iterable[type]) -> None:
        self._records = {kind.__name__: kind for kind in (*records, Unsaved)}

    def encode(self, value: object) -> object:
        if isinstance(value, np.generic):
            return {"scalar": self.encode(np.asarray(value))}
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, float):
            return {"float": value.hex()}
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, list | range):
            return [self.encode(item) for item in value]
        for name, kind in _COLLECTIONS.items():
            if isinstance(value, kind):
                return {name: self.encode(list(value))}
        if isinstance(value, Mapping):
            return {"dict": [self.encode([key, item]) for key, item in value.items()]}
        if type(value) in _TIMES.values():
            return {type(value).__name__: str(value)}
        if isinstance(value, np.dtype):
            return {"dtype": value.str}
        if hasattr(type(value), "__array__") and (array := np.asarray(value)).dtype.kind in _ARRAY_KINDS:
            items = array.astype(np.int64) if array.dtype.kind in "mM" else array
            return {"array": self.encode([array.dtype, array.shape, items.ravel().tolist()])}
        return self._encode_object(value)

    def _encode_object(self, value: object) -> object:
        for name, kind in self._records.items():
            if isinstance(value, kind):
                fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
                return {"record": self.encode([name, fields])}
        if callable(value) and (make := built_in(value)) is not None:
            return {"built_in": make.__name__}
        if isinstance(value, Loss) and (call := _call_that_makes(value)) is not None:
            return {"built_in": self.encode(list(call))}
        return self.encode(Unsaved(f"{described(value)}, since a model file holds no code"))

    def decode(self, entry: object) -> object:
        """Raises one of `validity.MALFORMED` if `encode` cannot have written the entry."""
        if isinstance(entry, list):
            return [self.decode(item) for item in entry]
        if not isinstance(entry, dict):
            return entry
        ((tag, content),) = entry.items()
        match tag, self.decode(content):
            case "float", str(text):
                return float.fromhex(text)
            case "bytes", str(text):
                return bytes.fromhex(text)
            case "dict", list(pairs):
                return dict(pairs)
            case "dtype", str(text) if np.dtype(text).kind in _ARRAY_KINDS:
                return np.dtype(text)
            case "scalar", np.ndarray() as array:
                return array[()]
            case "array", [np.dtype() as dtype, tuple(shape), list(items)]:
                return np.array(items, dtype).reshape(shape)
            case "record", [str(name), dict(fields)]:
                return _record(self._records[name], fields)
            case "built_in", str(name):
                return BUILT_INS[name]
            case "built_in", [str(name), dict(arguments)]:
                return BUILT_INS[name](**arguments)
            case _, str(text):
                return _TIMES[tag].fromisoformat(text)
            case _, list(items):
                return _COLLECTIONS[tag](items)
        raise ValueError(f"A value tagged {tag!r} is malformed.")


def _record(kind: type, fields: dict[str, object]) -> object:
    """Made as pickle would, without the checks of `__init__`, which an `Unsaved` field would fail."""
    record: object = object.__new__(kind)
    vars(record).update(fields)
    return record


def _call_that_makes(loss: Loss) -> tuple[str, dict[str, object]] | None:
    """The name and arguments of a built-in, if they give this very loss."""
    sizes = dict.fromkeys(("n", "n_classes"), loss.n_outputs)
    for name, make in BUILT_INS.items():
        parameters = inspect.signature(make).parameters
        arguments = {key: size for key, size in sizes.items() if key in parameters} | dict(loss.params or {})
        try:
            made = make(**arguments)
        except (TypeError, ValueError):
            continue
        if all(_parts(part) == _parts(vars(loss)[field]) for field, part in vars(made).items() if field != "params"):
            return name, arguments
    return None


def _parts(value: object) -> object:
    """What to compare a field of a `Loss` by, since a partial function is equal only to itself."""
    if isinstance(value, functools.partial):
        return _parts((value.func, *value.args)), value.keywords
    return tuple(map(_parts, value)) if isinstance(value, tuple) else value
