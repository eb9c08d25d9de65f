"""Runs the CUDA kernels' Python source on the CPU, from the very call that XLA would get.

A thread is a generator that yields at each barrier. Blocks, and threads between barriers, run in a random order;
memory starts as noise; and every index is checked. So a missing barrier or a stray access shows.
"""

import functools
import pathlib
import random
import re
import threading
import types

import jax
import numpy as np
from jax.extend.mlir import ir

from jaxboost.kernels import cuda as package
from jaxboost.kernels.cuda.launch import TARGET

NOISE = 0x5A5A5A5A
_ffi_call = jax.ffi.ffi_call
_one_at_a_time = threading.Lock()  # XLA runs independent callbacks at once, and they share `cuda`


def wrap(value, bits=32):
    return (value + (1 << bits - 1) & (1 << bits) - 1) - (1 << bits - 1)


class Pointer:
    def __init__(self, array):
        self.view, self.bits, self.is_signed = memoryview(array), 8 * array.itemsize, array.dtype.kind == "i"

    def __getitem__(self, index):
        assert index >= 0
        return self.view[index]

    def __setitem__(self, index, value):
        assert index >= 0
        self.view[index] = wrap(value, self.bits) if self.is_signed else value


def view(pointer, kind):
    return Pointer(np.asarray(pointer.view).view(kind))


def atomic(combine):
    def apply(pointer, index, value):
        old = pointer[index]
        pointer[index] = combine(old, value)
        return old

    return apply


atomics = types.SimpleNamespace(add=atomic(int.__add__), min=atomic(min), max=atomic(max))
cuda = types.SimpleNamespace(atomic=atomics, local=types.SimpleNamespace(array=lambda size, _: [NOISE] * size))


def load_kernels():
    kernels = []
    for path in pathlib.Path(package.__file__).parent.glob("source/[a-z]*.py"):
        source = re.sub(r"from jaxboost.kernels.cuda.device import .*", "", path.read_text())
        names = {"cuda": cuda, "atomic_add": atomics.add, "view": view}
        names |= {"i32": wrap, "u32": lambda value: value & 0xFFFFFFFF, "i64": int}
        names |= {"Bytes": np.uint8, "Shorts": np.uint16, "Ints": np.int32, "Longs": np.int64}
        exec(compile(source.replace("cuda.syncthreads()", "yield"), path, "exec"), names)
        kernels += names["KERNELS"]
    return {f"jaxboost_{kernel.__name__}": kernel for kernel in kernels}


KERNELS = load_kernels()


def parse(config):
    """A call's fields, read by MLIR's parser, as XLA reads them."""
    with ir.Context():
        fields = {field.name: field.attr for field in ir.DictAttr(ir.Attribute.parse(config))}
        indices = [entry.value for entry in fields.pop("output_indices")]
        return {"output_indices": indices} | {name: field.value for name, field in fields.items()}


def index(x, y=0, z=0):
    return types.SimpleNamespace(x=x, y=y, z=z)


def run(call, buffers):
    kernel, grid, shuffle = KERNELS[call["name"]], [call[f"grid_{axis}"] for axis in "xyz"], random.Random(0).shuffle
    kinds = [kind for name, kind in kernel.__annotations__.items() if name != "return"]
    pointers = [Pointer(buffer.reshape(-1).view(kind)) for buffer, kind in zip(buffers, kinds, strict=True)]
    blocks, ids = list(np.ndindex(*grid)), [index(t) for t in range(call["block_x"])]
    shuffle(blocks)
    for block in blocks:
        shared = Pointer(np.full(call["shared_mem_bytes"] // 4, NOISE, np.int32))
        cuda.gridDim, cuda.blockIdx = index(*grid), index(*block)
        cuda.shared = types.SimpleNamespace(array=lambda *_, shared=shared: shared)
        shuffle(ids)
        threads = [(own, thread(kernel, pointers)) for own in ids]
        while True:
            barriers = set()
            for cuda.threadIdx, steps in threads:
                barriers.add(next(steps, None))
            assert len(barriers) == 1, "the threads of a block must all reach the same barrier"
            if barriers == {None}:
                break
            threads.reverse()


def thread(kernel, pointers):
    """Yields the line of each barrier."""
    steps = kernel(*pointers)
    for _ in steps or ():
        yield steps.gi_frame.f_lineno


def execute(call, results, aliases, *operands):
    buffers = [np.array(operand, order="C") for operand in operands]
    outputs = [np.full(result.shape, NOISE, np.int32).astype(result.dtype) for result in results]
    for operand, result in aliases.items():
        outputs[result] = buffers[operand]
    for position, output in zip(call["output_indices"], outputs, strict=True):
        buffers.insert(position, output)
    with _one_at_a_time:
        run(call, buffers)
    return outputs


def ffi_call(target, results, **options):
    """Stands in for `jax.ffi.ffi_call`."""
    if target != TARGET:
        return _ffi_call(target, results, **options)
    call = parse(options["legacy_backend_config"])
    # A callback may run on a thread that is not in x64 mode, where JAX would narrow a float64.
    as_words = [jax.eval_shape(in_words, result) for result in results]
    callback = functools.partial(execute, call, as_words, options["input_output_aliases"])

    def launch(*operands):
        outputs = jax.pure_callback(callback, as_words, *map(in_words, operands), vmap_method=options["vmap_method"])
        return [output.view(result.dtype) for output, result in zip(outputs, results, strict=True)]

    return launch


def in_words(array):
    return array.view(np.int32) if array.dtype == np.float64 else array
