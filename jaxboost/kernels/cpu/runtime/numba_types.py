"""Teaching Numba the arrays of `language.py` and the named buffers of `buffers.py`."""

# Numba's annotations lack the attributes that it makes at run time.
# mypy: disable-error-code="attr-defined, override"

import functools
import hashlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, imputils, types
from numba.core.base import BaseContext
from numba.core.datamodel import models, register_default
from numba.core.typing import templates
from numba.core.typing.templates import Signature

from jaxboost.kernels.cpu.runtime import language
from jaxboost.kernels.cpu.runtime.buffers import BufferType, Descriptor, RecordType
from jaxboost.kernels.cpu.runtime.language import BYTE, CACHE_LINE, WORD, ArrayValue, Task, checks_bounds

Values = Sequence[ir.Value]
TASK = types.NamedUniTuple(types.int64, len(Task._fields), Task)


class ArrayType(types.Type):
    def __init__(self, dtype: types.Type, rank: int) -> None:
        self.dtype = dtype
        self.rank = rank
        super().__init__(f"Array({dtype}, {rank})")


class Record(types.Type):
    """Named buffers. The value is the address of the table, whatever part of it the names cover."""

    def __init__(self, record: RecordType) -> None:
        self.fields = dict(record.fields)
        self.descriptor = record.descriptor
        super().__init__(f"Record({hashlib.sha256(repr(record).encode()).hexdigest()[:16]})")


class BufferList(types.Type):
    """The value is the address of the list's part of the table."""

    def __init__(self, item: ArrayType, descriptor: Descriptor) -> None:
        self.item = item
        self.descriptor = descriptor
        super().__init__(f"BufferList({item}, {descriptor})")


@register_default(ArrayType)
class _ArrayModel(models.StructModel):
    def __init__(self, manager: Any, kind: ArrayType) -> None:
        members = [("data", types.CPointer(kind.dtype)), ("shape", types.UniTuple(types.int64, kind.rank))]
        super().__init__(manager, kind, members)


@register_default(Record)
@register_default(BufferList)
class _TableModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: types.Type) -> None:
        super().__init__(manager, kind, WORD)


def define(function: Callable, typer: Callable[..., Signature | None], lower: Callable[..., ir.Value]) -> None:
    """Let compiled code call a function. `typer` takes the types of the arguments, and `lower` emits the call."""

    class Template(templates.AbstractTemplate):
        key = function

        def generic(self, args: tuple[types.Type, ...], keywords: dict[str, types.Type]) -> Signature | None:
            return None if keywords else typer(*map(types.unliteral, args))

    templates.infer_global(function, types.Function(Template))
    imputils.lower_builtin(function, types.VarArg(types.Any))(lower)


def widened(kind: types.Type) -> types.Type:
    """int64 in place of any integer, also within a tuple."""
    if isinstance(kind, types.BaseTuple) and all(isinstance(part, types.Integer) for part in kind):
        return kind if isinstance(kind, types.NamedUniTuple) else types.UniTuple(types.int64, len(kind))
    return types.int64 if isinstance(kind, types.Integer) else kind


def array_value(context: BaseContext, builder: ir.IRBuilder, kind: ArrayType, array: ir.Value) -> ArrayValue:
    data, shape = _unpack(builder, kind, array)
    return ArrayValue(builder, data, _product(builder, shape), functools.partial(_require, context, builder))


def _pack(context: BaseContext, builder: ir.IRBuilder, kind: ArrayType, data: ir.Value, shape: Values) -> ir.Value:
    array = builder.insert_value(context.get_value_type(kind)(ir.Undefined), data, 0)
    for axis, length in enumerate(shape):
        array = builder.insert_value(array, length, [1, axis])
    return array


def _unpack(builder: ir.IRBuilder, kind: ArrayType, array: ir.Value) -> tuple[ir.Value, Values]:
    return builder.extract_value(array, 0), [builder.extract_value(array, [1, axis]) for axis in range(kind.rank)]


def _product(builder: ir.IRBuilder, factors: Values) -> ir.Value:
    return functools.reduce(builder.mul, factors) if factors else WORD(1)


def _as_list(builder: ir.IRBuilder, numbers: ir.Value) -> Values:
    """One int64, or a tuple of them."""
    return [numbers] if numbers.type == WORD else cgutils.unpack_tuple(builder, numbers)


def _pointer_type(context: BaseContext, kind: ArrayType) -> ir.Type:
    return context.get_data_type(kind.dtype).as_pointer()


def _itemsize(kind: ArrayType) -> int:
    return np.dtype(kind.dtype.name).itemsize


def _require(context: BaseContext, builder: ir.IRBuilder, condition: ir.Value) -> None:
    if checks_bounds():
        with cgutils.if_unlikely(builder, builder.not_(condition)):
            context.call_conv.return_user_exc(builder, IndexError)


# Indexing.


def _indexed(array: ArrayType, index: types.Type) -> types.Type:
    rank = array.rank - (len(index) if isinstance(index, types.BaseTuple) else 1)
    return ArrayType(array.dtype, rank) if rank else array.dtype


@templates.infer_global(operator.getitem)
class _GetItem(templates.AbstractTemplate):
    def generic(self, args: tuple[types.Type, ...], keywords: dict[str, types.Type]) -> Signature | None:
        owner, index = args
        if isinstance(owner, BufferList):
            return templates.signature(owner.item, owner, types.int64)
        if not isinstance(owner, ArrayType):
            return None
        if isinstance(index, types.SliceType):
            return None if index.has_step else templates.signature(owner, owner, types.slice2_type)
        return templates.signature(_indexed(owner, index), owner, widened(index))


@templates.infer_global(operator.setitem)
class _SetItem(templates.AbstractTemplate):
    def generic(self, args: tuple[types.Type, ...], keywords: dict[str, types.Type]) -> Signature | None:
        array, index, _ = args
        if isinstance(array, ArrayType) and _indexed(array, index) == array.dtype:
            return types.none(array, widened(index), array.dtype)
        return None


@templates.infer_global(len)
class _Length(templates.AbstractTemplate):
    def generic(self, args: tuple[types.Type, ...], keywords: dict[str, types.Type]) -> Signature | None:
        return types.int64(*args) if isinstance(args[0], ArrayType) else None


def _locate(context: BaseContext, builder: ir.IRBuilder, kind: ArrayType, args: Values) -> tuple[ir.Value, Values]:
    """The start and the shape of `array[indices]`."""
    data, shape = _unpack(builder, kind, args[0])
    indices = _as_list(builder, args[1])
    for axis, index in enumerate(indices):
        if checks_bounds():
            _require(context, builder, builder.icmp_unsigned("<", index, shape[axis]))
        data = builder.gep(data, [_product(builder, [*shape[axis + 1 :], index])], inbounds=True)
    return data, shape[len(indices) :]


@imputils.lower_builtin(operator.getitem, ArrayType, types.Integer)
@imputils.lower_builtin(operator.getitem, ArrayType, types.BaseTuple)
def _get(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
    data, shape = _locate(context, builder, signature.args[0], args)
    if shape:
        return _pack(context, builder, signature.return_type, data, shape)
    return context.unpack_value(builder, signature.return_type, data)


@imputils.lower_builtin(operator.setitem, ArrayType, types.Any, types.Any)
def _set(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
    data, _ = _locate(context, builder, signature.args[0], args)
    context.pack_value(builder, signature.args[2], args[2], data)
    return context.get_dummy_value()


@imputils.lower_builtin(operator.getitem, ArrayType, types.SliceType)
def _slice(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
    data, (length, *rest) = _unpack(builder, signature.args[0], args[0])
    start = builder.extract_value(args[1], 0)
    stop = builder.extract_value(args[1], 1)
    is_open = builder.icmp_signed("==", stop, WORD(types.int64.maxval))  # how Numba writes a stop of None
    stop = builder.select(is_open, length, stop)
    _require(context, builder, builder.icmp_unsigned("<=", start, stop))
    _require(context, builder, builder.icmp_unsigned("<=", stop, length))
    data = builder.gep(data, [_product(builder, [*rest, start])])
    return _pack(context, builder, signature.return_type, data, [builder.sub(stop, start), *rest])


@imputils.lower_builtin(len, ArrayType)
def _length(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
    return builder.extract_value(args[0], [1, 0])


@templates.infer_getattr
class _ArrayAttributes(templates.AttributeTemplate):
    key = ArrayType

    def generic_resolve(self, array: ArrayType, name: str) -> types.Type | None:
        shape = types.UniTuple(types.int64, array.rank)
        return {"shape": shape, "size": types.int64, "itemsize": types.int64, "dtype": types.DType(array.dtype)}.get(
            name
        )


@imputils.lower_getattr_generic(ArrayType)
def _attribute(context: BaseContext, builder: ir.IRBuilder, kind: ArrayType, array: ir.Value, name: str) -> ir.Value:
    if name == "shape":
        return builder.extract_value(array, 1)
    if name == "size":
        return array_value(context, builder, kind, array).size
    return WORD(_itemsize(kind)) if name == "itemsize" else context.get_dummy_value()


# Making arrays.


def _type_new_array(source: types.Type, shape: types.Type, dtype: types.DTypeSpec) -> Signature:
    rank = len(shape) if isinstance(shape, types.BaseTuple) else 1
    return templates.signature(ArrayType(dtype.dtype, rank), widened(source), widened(shape), dtype)


def _array_at(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
    data = builder.inttoptr(args[0], _pointer_type(context, signature.return_type))
    return _pack(context, builder, signature.return_type, data, _as_list(builder, args[1]))


def _allocate(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values, *, zeroed: bool
) -> ir.Value:
    """Each block of a task's scratch memory starts with the address of the block before it."""
    kind = signature.return_type
    shape = _as_list(builder, args[1])
    size = _product(builder, [*shape, WORD(_itemsize(kind))])
    malloc = cgutils.get_or_insert_function(builder.module, ir.FunctionType(BYTE.as_pointer(), [WORD]), "malloc")
    block = builder.call(malloc, [builder.add(size, WORD(CACHE_LINE))])
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, block)):
        context.call_conv.return_user_exc(builder, MemoryError)
    address = builder.ptrtoint(block, WORD)
    newest = builder.inttoptr(builder.extract_value(args[0], Task._fields.index("scratch")), WORD.as_pointer())
    builder.store(builder.load(newest), builder.bitcast(block, WORD.as_pointer()))
    builder.store(address, newest)
    # `malloc` aligns to a word at least, so the next cache line leaves room for that address.
    data = builder.gep(block, [builder.sub(WORD(CACHE_LINE), builder.urem(address, WORD(CACHE_LINE)))])
    if zeroed:
        cgutils.memset(builder, data, size, 0)
    return _pack(context, builder, kind, builder.bitcast(data, _pointer_type(context, kind)), shape)


def free_scratch(builder: ir.IRBuilder, newest: ir.Value) -> None:
    """Free a task's blocks, given a pointer to the address of the newest."""
    free = cgutils.get_or_insert_function(builder.module, ir.FunctionType(ir.VoidType(), [BYTE.as_pointer()]), "free")
    test = builder.append_basic_block()
    body = builder.append_basic_block()
    end = builder.append_basic_block()
    builder.branch(test)
    builder.position_at_end(test)
    block = builder.inttoptr(builder.load(newest), WORD.as_pointer())
    builder.cbranch(cgutils.is_null(builder, block), end, body)
    builder.position_at_end(body)
    builder.store(builder.load(block), newest)
    builder.call(free, [builder.bitcast(block, BYTE.as_pointer())])
    builder.branch(test)
    builder.position_at_end(end)


def _type_flat(array: ArrayType, dtype: types.DTypeSpec) -> Signature:
    return templates.signature(ArrayType(dtype.dtype, 1), array, dtype)


def _flat(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
    kind = signature.return_type
    source = array_value(context, builder, signature.args[0], args[0])
    size = builder.udiv(builder.mul(source.size, WORD(_itemsize(signature.args[0]))), WORD(_itemsize(kind)))
    return _pack(context, builder, kind, builder.bitcast(source.data, _pointer_type(context, kind)), [size])


define(language.array_at, _type_new_array, _array_at)
define(language.empty, _type_new_array, functools.partial(_allocate, zeroed=False))
define(language.zeros, _type_new_array, functools.partial(_allocate, zeroed=True))
define(language.flat, _type_flat, _flat)


# Named buffers.


def _field_type(record: Record, name: str) -> types.Type:
    field = record.fields[name]
    if field is None:
        return types.none
    if isinstance(field, RecordType):
        return Record(field)
    array = ArrayType(numba.from_dtype(np.dtype(field.dtype)), field.rank)
    if field.is_list:
        return BufferList(array, record.descriptor)
    return array if array.rank else array.dtype


@templates.infer_getattr
class _RecordFields(templates.AttributeTemplate):
    key = Record

    def generic_resolve(self, record: Record, name: str) -> types.Type | None:
        return _field_type(record, name) if name in record.fields else None


def _constant_word(builder: ir.IRBuilder, address: ir.Value, index: ir.Value) -> ir.Value:
    """The table and the descriptors never change in a call. Saying so lets LLVM keep their words in registers."""
    word = builder.load(builder.gep(builder.inttoptr(address, WORD.as_pointer()), [index]))
    word.set_metadata("invariant.load", builder.module.add_metadata([]))
    return word


def _read_buffer(
    context: BaseContext, builder: ir.IRBuilder, kind: types.Type, described_at: ir.Value, descriptor: Descriptor
) -> ir.Value:
    data = _constant_word(builder, described_at, WORD(descriptor.data))
    if not isinstance(kind, ArrayType):
        return context.unpack_value(builder, kind, builder.inttoptr(data, context.get_data_type(kind).as_pointer()))
    dims = _constant_word(builder, described_at, WORD(descriptor.dims))
    shape = [_constant_word(builder, dims, WORD(axis)) for axis in range(kind.rank)]
    return _pack(context, builder, kind, builder.inttoptr(data, _pointer_type(context, kind)), shape)


@imputils.lower_getattr_generic(Record)
def _field(context: BaseContext, builder: ir.IRBuilder, record: Record, table: ir.Value, name: str) -> ir.Value:
    field = record.fields[name]
    if not isinstance(field, BufferType):
        return context.get_dummy_value() if field is None else table
    if field.is_list:
        return builder.add(table, WORD(field.position * WORD.width // 8))
    described_at = _constant_word(builder, table, WORD(field.position))
    return _read_buffer(context, builder, _field_type(record, name), described_at, record.descriptor)


@imputils.lower_builtin(operator.getitem, BufferList, types.Integer)
def _list_item(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
    described_at = _constant_word(builder, *args)
    return _read_buffer(context, builder, signature.return_type, described_at, signature.args[0].descriptor)
