"""A model in one file: a JSON description, compressed arrays and a checksum. docs/format.md gives the layout."""

import contextlib
import dataclasses
import hashlib
import json
import math
import mmap
import os
import struct
import zlib
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxboost.config import MAX_MODEL_BYTES
from jaxboost.data.schema import Column
from jaxboost.formats.files import write_atomically
from jaxboost.formats.set_table import SetTable, tabulate
from jaxboost.formats.validity import MALFORMED, check_model
from jaxboost.model.model import Model
from jaxboost.model.tree import Level, Tree

VERSION = 2  # docs/format.md tells how version 1 differs
_MAGIC = b"JAXBOOST"
_PREFIX = struct.Struct("<8sIQ")  # magic, version, bytes of the header
_DIGEST = hashlib.sha256().digest_size
_ALIGN = 8
_COMPRESSION_LEVEL = 4  # zlib's higher levels take several times as long, for files a few percent smaller
_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_DTYPES = ("bool", "float16", "float32", "float64", *_INTEGERS)
_MOST_AXES = 8


class Contents(NamedTuple):
    """A model, and as JSON the estimator around it, if any."""

    model: Model
    estimator: dict | None = None


def write(contents: Contents, path: str | os.PathLike) -> None:
    model = contents.model
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(model)):
        raise TypeError("A traced model cannot be saved. Return it from the transformed function, and save it then.")
    model = jax.tree.map(np.asarray, model)
    check_model(model)
    header, chunks = _describe(model)
    header["estimator"] = contents.estimator
    text = json.dumps(header, separators=(",", ":"), allow_nan=False).encode()
    _check_size(len(text) + sum(map(len, chunks)) + sum(level.categories.nbytes for level in model.trees.levels))
    data = zlib.compress(b"".join(chunks), _COMPRESSION_LEVEL)
    content = b"".join([_PREFIX.pack(_MAGIC, VERSION, len(text)), text, data])
    write_atomically(path, content + hashlib.sha256(content).digest())


def read(path: str | os.PathLike) -> Contents:
    """Raises ValueError if the file is damaged, foreign or of a newer format."""
    version, text, data = _read(os.fspath(path))
    with reading(path):
        header = json.loads(text)
        model = _assemble(header, data if version == 1 else _decompressed(data))
        check_model(model)
        return Contents(model, header.get("estimator"))


@contextlib.contextmanager
def reading(path: str | os.PathLike) -> Iterator[None]:
    """Turns whatever a malformed file makes the code inside raise into one error."""
    try:
        yield
    except (*MALFORMED, zlib.error) as error:
        raise ValueError(f"{os.fspath(path)!r} does not hold a valid model: {error!r}") from error


def _check_size(size: int) -> None:
    if size > MAX_MODEL_BYTES:
        raise ValueError(f"A saved model may have {MAX_MODEL_BYTES} bytes at most, but this one has {size}.")


def _describe(model: Model) -> tuple[dict, list[bytes]]:
    """The header, and the bytes of each array."""
    chunks: list[bytes] = []
    end = 0

    def put(array: np.ndarray) -> dict:
        nonlocal end
        if array.dtype.name not in _DTYPES:
            raise TypeError(f"A model's arrays must be booleans, integers or floats, but one is {array.dtype}.")
        chunks.append(array.astype(array.dtype.newbyteorder("<")).tobytes() + bytes(-array.nbytes % _ALIGN))
        start = end
        end += len(chunks[-1])
        return {"dtype": array.dtype.name, "shape": array.shape, "start": start}

    def put_all(arrays: dict[str, np.ndarray]) -> dict[str, dict]:
        return {name: put(array) for name, array in arrays.items()}

    trees = model.trees
    sets, rows_of_sets = tabulate([np.asarray(level.categories) for level in trees.levels])
    levels = [vars(level) | {"categories": rows} for level, rows in zip(trees.levels, rows_of_sets, strict=True)]
    return {
        "columns": [_column_to_json(column) for column in trees.columns],
        "classes": None if model.classes is None else _labels_to_json(model.classes),
        "inverse_link": None if callable(model.inverse_link) else model.inverse_link,
        "levels": [put_all(dict(sorted(level.items()))) for level in levels],
        "sets": put_all(sets._asdict()),
        "values": put(trees.values),
        "cover": put(trees.cover),
        "intercept_terms": put(model.intercept_terms),
        "kept_rounds": put(model.kept_rounds),
        "rule": put(model.rule),
        "history": put_all(model.history),
        "resume": put_all(model.resume),
        "params": put_all(model.params),
    }, chunks


def _column_to_json(column: Column) -> dict:
    entry = {field.name: getattr(column, field.name) for field in dataclasses.fields(column)}
    return entry | {"categories": _labels_to_json(column.categories), "order": _labels_to_json(column.order)}


def _column_from_json(entry: dict) -> Column:
    categories = _labels_from_json(entry["categories"])
    order = _labels_from_json(entry.get("order", []))
    return dataclasses.replace(Column(**entry), categories=categories, order=order)


def _labels_to_json(labels: Sequence[Hashable]) -> list:
    """JSON has no infinity, and many readers cannot tell 1.0 from 1."""
    return [{"float": label.hex()} if isinstance(label, float) else label for label in labels]


def _labels_from_json(entries: list) -> tuple[Hashable, ...]:
    return tuple(float.fromhex(entry["float"]) if isinstance(entry, dict) else entry for entry in entries)


def _read(path: str) -> tuple[int, bytes, memoryview]:
    """The version, the header and the data, once the file has shown itself to be ours and whole."""
    with open(path, "rb") as file:
        prefix = file.read(_PREFIX.size)
        if len(prefix) < _PREFIX.size or not prefix.startswith(_MAGIC):
            raise ValueError(f"{path!r} is not a jaxboost model file. load reads only what jaxboost.save wrote.")
        _, version, length = _PREFIX.unpack(prefix)
        if not 1 <= version <= VERSION:
            advice = "Upgrade jaxboost to read it." if version > VERSION else "The file is damaged."
            raise ValueError(f"{path!r} has format version {version}, and this jaxboost reads 1 to {VERSION}. {advice}")
        _check_size(os.fstat(file.fileno()).st_size)
        rest = memoryview(file.read())
    content = rest[:-_DIGEST]
    digest = hashlib.sha256(prefix)
    digest.update(content)
    if digest.digest() != rest[-_DIGEST:] or length > len(content):
        raise ValueError(f"{path!r} is damaged or cut short: its checksum or its length is wrong.")
    return version, bytes(content[:length]), content[length:]


def _decompressed(data: memoryview) -> memoryview:
    stream = zlib.decompressobj()
    arrays = stream.decompress(data, MAX_MODEL_BYTES)
    if not stream.eof:
        raise ValueError(f"The arrays are cut short, or have more than {MAX_MODEL_BYTES} bytes.")
    return memoryview(arrays)


def _assemble(header: dict, data: memoryview) -> Model:
    unclaimed = len(data)

    def get(entry: dict) -> np.ndarray:
        nonlocal unclaimed
        shape = entry["shape"]
        start = entry["start"]
        if entry["dtype"] not in _DTYPES or not all(type(size) is int and size >= 0 for size in (*shape, start)):
            raise ValueError("An array has an invalid dtype, shape or start.")
        dtype = np.dtype(entry["dtype"])
        size = math.prod(shape[:_MOST_AXES]) * dtype.itemsize
        unclaimed -= size
        if unclaimed < 0 or start + size > len(data) or len(shape) > _MOST_AXES:
            raise ValueError("The arrays claim more bytes than the file has.")
        # Going through a byte makes any nonzero boolean a proper True.
        stored = np.uint8 if dtype.kind == "b" else dtype.newbyteorder("<")
        return np.frombuffer(data[start : start + size], stored).astype(dtype).reshape(shape)

    def get_all(entries: dict) -> dict[str, np.ndarray]:
        return {name: get(entry) for name, entry in dict(entries).items()}

    columns = tuple(map(_column_from_json, header["columns"]))
    classes = header.get("classes")
    levels = tuple(Level(**get_all(level)) for level in header["levels"])
    if "sets" in header:
        levels = _with_sets(levels, SetTable(**get_all(header["sets"])).sets())
    return Model(
        trees=Tree(levels, get(header["values"]), get(header["cover"]), columns),
        intercept_terms=get(header["intercept_terms"]),
        history=get_all(header["history"]),
        status=np.zeros((), np.int32),
        kept_rounds=get(header["kept_rounds"]),
        rule=get(header["rule"]),
        resume=get_all(header["resume"]),
        inverse_link=header["inverse_link"],
        classes=None if classes is None else _labels_from_json(classes),
        params=get_all(header.get("params", {})),
    )


def _with_sets(levels: tuple[Level, ...], sets: np.ndarray) -> tuple[Level, ...]:
    """The levels, with the sets themselves where their `categories` are rows of `sets`."""
    _check_size(sum(level.categories.size for level in levels) * sets[0].nbytes)
    is_filled = sets.any(1)
    filled = []
    for level in levels:
        rows = level.categories
        if rows.dtype != np.int32 or rows.min(initial=0) < 0:
            raise ValueError("A level's categories must be rows of the table of sets.")
        categories = _lazy_zeros((*rows.shape, sets.shape[1]), sets.dtype)
        is_written = is_filled[rows]
        categories[is_written] = sets[rows[is_written]]
        categories.flags.writeable = False  # so that predicting need not copy it
        filled.append(dataclasses.replace(level, categories=categories))
    return tuple(filled)


def _lazy_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that take memory only near what is written. `np.zeros` asks for huge pages, which one write fills."""
    size = math.prod(shape)
    pages = mmap.mmap(-1, max(1, size * dtype.itemsize), access=mmap.ACCESS_COPY)
    return np.frombuffer(pages, dtype, size).reshape(shape)
