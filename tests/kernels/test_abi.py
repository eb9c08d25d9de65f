"""The offsets and constants of `kernels/cpu/runtime/ffi.py` against the header that jaxlib ships."""

import ctypes
import functools
import pathlib
import re

import jax
import numpy as np
import pytest

from jaxboost.kernels.cpu.runtime import ffi

HEADER = re.sub(r"//.*", "", pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text())
BODIES = dict(re.findall(r"struct (XLA_FFI_\w+) \{(.*?)\}", HEADER, re.DOTALL))
SCALARS = {"size_t": ctypes.c_size_t, "int64_t": ctypes.c_int64, "int": ctypes.c_int}
SCALARS |= dict.fromkeys(re.findall(r"typedef enum \{[^}]*\} (\w+);", HEADER), ctypes.c_int)
SCALARS |= dict.fromkeys(re.findall(r"typedef uint32_t (\w+);", HEADER), ctypes.c_uint32)


@functools.cache
def structure(name):
    fields = []
    for line in re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\)", r"void* \1", BODIES[name]).split(";")[:-1]:
        *_, kind, field = line.split()
        fields.append((field, ctypes.c_void_p if "*" in line else SCALARS.get(kind) or structure(kind)))
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def word(name, field):
    return getattr(structure(f"XLA_FFI_{name}"), field).offset / 8


def constant(name):
    return int(re.search(rf"\bXLA_FFI_{name}\b[ =]+(\d+)", HEADER)[1])


@pytest.mark.parametrize(
    ("words", "name"), [(ffi.Frame, "CallFrame"), (ffi.Buffers, "Args"), (ffi.Buffer, "Buffer"), (ffi.Api, "Api")]
)
def test_fields_are_where_the_header_puts_them(words, name):
    assert {field.name: field.value for field in words} == {field.name: word(name, field.name) for field in words}


def test_results_lie_as_arguments_do():
    assert (word("Rets", "size"), word("Rets", "rets")) == (ffi.Buffers.size, ffi.Buffers.args)


def test_the_version_query():
    base = dict(structure("XLA_FFI_Metadata_Extension")._fields_)["extension_base"]
    assert base.type.offset == 8 * ffi.Extension.type
    assert word("Metadata_Extension", "metadata") == ffi.Extension.metadata
    version = word("Metadata", "api_version")
    assert version + word("Api_Version", "major_version") == ffi.Metadata.version
    assert version + word("Api_Version", "minor_version") == ffi.Metadata.version + 0.5
    assert word("Metadata", "traits") == ffi.Metadata.traits
    assert constant("Extension_Metadata") == ffi.METADATA_QUERY
    minor, major = divmod(ffi.API_VERSION, 2**32)
    assert major == constant("API_MAJOR") and minor <= constant("API_MINOR")


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("Error_Create", ["message", "errc"]),
        ("Error_Destroy", ["error"]),
        ("ThreadPool_Schedule", ["ctx", "task", "data"]),
    ],
)
def test_requests_have_the_fields_that_call_xla_fills(name, fields):
    assert [word(f"{name}_Args", field) for field in fields] == [2, 3, 4][: len(fields)]
    assert ctypes.sizeof(structure(f"XLA_FFI_{name}_Args")) <= ffi.REQUEST_BYTES


def test_constants():
    assert constant("Error_Code_INTERNAL") == ffi.INTERNAL_ERROR


def test_a_numpy_array_holds_its_data_and_shape_where_kernels_read_them():
    array = np.zeros((4, 5, 6))[1:]
    words = ctypes.cast(id(array), ctypes.POINTER(ctypes.c_size_t))
    assert words[ffi.NUMPY_ARRAY.data] == array.ctypes.data
    assert ctypes.cast(words[ffi.NUMPY_ARRAY.dims], ctypes.POINTER(ctypes.c_int64))[:3] == [3, 5, 6]
