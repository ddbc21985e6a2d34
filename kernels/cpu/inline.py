"""The bridge between Numba and `simd`.

Loops and branches are ordinary Numba code. Straight-line vector code is an `@inline` function: it runs once, as Python,
while the kernel compiles, and each operation on its `Vec` and `Pointer` arguments emits IR in place. A Python loop in
it unrolls, and an `if` on a dtype or a kind costs nothing at run time.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from xnpy.kernels.cpu.pipeline import lowered, optimised
from xnpy.kernels.cpu.simd import Pointer, Vec, as_vec, builders, llvm_type

F = TypeVar("F", bound=Callable[..., Any])


class VecType(types.Type):  # type: ignore[misc]
    def __init__(self, element: str, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"Vec({element}, {lanes})")


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, element: str) -> None:
        self.element = element
        super().__init__(f"Pointer({element})")


class KindType(types.Type):  # type: ignore[misc]
    """A string that is fixed when the kernel compiles."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        super().__init__(f"Kind({kind})")


register_model(VecType)(lambda manager, own: models.PrimitiveModel(manager, own, llvm_type(own.element, own.lanes)))
register_model(PointerType)(models.OpaqueModel)
register_model(KindType)(models.OpaqueModel)


def _wrap(numba_type: Any, value: Any) -> Any:
    if isinstance(numba_type, types.BaseTuple):
        return tuple(_wrap(each, builders[-1].extract_value(value, i)) for i, each in enumerate(numba_type))
    if isinstance(numba_type, KindType):
        return numba_type.kind
    if isinstance(numba_type, PointerType):
        return Pointer(value, numba_type.element)
    if isinstance(numba_type, VecType):
        return Vec(value, numba_type.element, numba_type.lanes)
    plain = types.unliteral(numba_type)
    return Vec(value, "mask" if plain == types.boolean else plain.name, 1)


def _type_of(result: Any) -> Any:
    if result is None:
        return types.none
    if isinstance(result, tuple):
        return types.BaseTuple.from_types([_type_of(each) for each in result])
    if isinstance(result, Pointer):
        return PointerType(result.dtype)
    vec = as_vec(result)
    if vec.lanes > 1:
        return VecType(vec.dtype, vec.lanes)
    return types.boolean if vec.dtype == "mask" else getattr(types, vec.dtype)


def _unwrap(context: Any, result: Any) -> Any:
    if result is None:
        return context.get_dummy_value()
    if isinstance(result, tuple):
        return context.make_tuple(builders[-1], _type_of(result), [_unwrap(context, each) for each in result])
    return (result if isinstance(result, Pointer) else as_vec(result)).value


def _declare(name: Callable[..., Any], arity: int, typed: Callable[..., Any]) -> None:
    def typer(*arguments: Any) -> Any:
        return typed(*arguments)

    positional = [inspect.Parameter(f"argument{i}", inspect.Parameter.POSITIONAL_OR_KEYWORD) for i in range(arity)]
    typer.__signature__ = inspect.Signature(positional)  # type: ignore[attr-defined]
    type_callable(name)(lambda _: typer)


def _register(name: Callable[..., Any], body: Callable[..., Any], arity: int, *patterns: Sequence[Any]) -> None:
    @functools.cache
    def result_type(*arguments: Any) -> Any:
        """Found by a dry run into a function that is thrown away."""
        if len(arguments) != arity or not any(all(map(isinstance, arguments, pattern)) for pattern in patterns):
            return None
        manager = numba.core.datamodel.default_manager
        signature = ir.FunctionType(ir.VoidType(), [manager[each].get_value_type() for each in arguments])
        function = ir.Function(ir.Module(), signature, "dry_run")
        builders.append(ir.IRBuilder(function.append_basic_block("entry")))
        try:
            return _type_of(body(*map(_wrap, arguments, function.args)))
        finally:
            builders.pop()

    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        builders.append(builder)
        try:
            return _unwrap(context, body(*map(_wrap, signature.args, values)))
        finally:
            builders.pop()

    _declare(name, arity, result_type)
    for pattern in patterns:
        lower_builtin(name, *pattern)(lower)


def inline(function: F) -> F:
    """Make straight-line `simd` code callable from kernels, with positional arguments."""
    arity = function.__code__.co_argcount
    _register(function, function, arity, [types.Type] * arity)
    return function


def helper(function: F) -> F:
    """Make a function with loops callable from kernels. It compiles once for each set of argument types."""

    def signature_for(*arguments: Any) -> Any:
        # Not again for each constant that a caller passes.
        return lowered(function, tuple(map(types.unliteral, arguments)), False).signature

    def lower(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        compiled = lowered(function, signature.args, False)
        context.add_linking_libs([compiled.library])
        return context.call_internal(builder, compiled.fndesc, signature, values)

    arity = function.__code__.co_argcount
    _declare(function, arity, signature_for)
    lower_builtin(function, *[types.Type] * arity)(lower)
    return function


for _name in ("add", "sub", "mul", "truediv", "lt", "le", "gt", "ge", "and_", "or_"):
    _operator = getattr(operator, _name)
    for _each in {_operator, getattr(operator, f"i{_name}", _operator)}:
        _register(_each, _operator, 2, (VecType, VecType), (VecType, types.Number), (types.Number, VecType))
for _each in (operator.add, operator.iadd):
    _register(_each, operator.add, 2, (PointerType, types.Integer))
_register(operator.getitem, operator.getitem, 2, (PointerType, types.Integer))
_register(operator.setitem, operator.setitem, 3, (PointerType, types.Integer, types.Number))


def compile_kernel(function: Callable[..., None], parameters: Sequence[tuple[str, str]], entry: str) -> tuple[str, str]:
    """The IR of a kernel, and of `void entry(block, start, stop, scratch)`, which unpacks the block and calls it.

    A parameter is ("pointer", dtype), ("scalar", dtype) or ("kind", text). Each but a kind takes 8 bytes of the block,
    in order. ("rest", dtype) is a pointer to what follows in the block.
    """
    makers: dict[str, Callable[[str], Any]] = {
        "pointer": PointerType,
        "rest": PointerType,
        "kind": KindType,
        "scalar": lambda name: getattr(types, name),
    }
    own = [makers[role](detail) for role, detail in parameters]
    compiled = lowered(function, (types.int64, types.int64, PointerType("uint8"), *own), True)

    module, word = ir.Module(), ir.IntType(64)
    signature = ir.FunctionType(ir.VoidType(), [word.as_pointer(), word, word, cgutils.voidptr_t])
    builder = ir.IRBuilder(ir.Function(module, signature, entry).append_basic_block())
    slot, *arguments = builder.function.args
    for role, detail in parameters:
        if role in ("kind", "rest"):
            arguments.append(builder.bitcast(slot, cgutils.voidptr_t))
        else:
            stored = cgutils.voidptr_t if role == "pointer" else llvm_type(detail)
            arguments.append(builder.load(builder.bitcast(slot, stored.as_pointer())))
            slot = builder.gep(slot, [word(1)])
    native = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(ir.Function(module, native, compiled.fndesc.llvm_cfunc_wrapper_name), arguments)
    builder.ret_void()
    return optimised(compiled), str(module)
