"""Kernels and helpers as functions of a module. LLVM decides which calls to inline."""

import itertools
from collections.abc import Sequence
from types import FunctionType
from typing import NamedTuple

from xnpy.kernels.cpu.frontend.source import Source
from xnpy.kernels.cpu.frontend.statements import Body, result_type
from xnpy.kernels.cpu.frontend.values import Type, Value, parts_of, type_of
from xnpy.kernels.cpu.language import ir


class _Instance(NamedTuple):
    symbol: str
    result: Value
    """A value of the type that it returns."""


class Functions:
    """A module's functions: one for each kernel or helper, and each set of argument types that it is called with."""

    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._instances: dict[tuple[FunctionType, Type], _Instance] = {}
        self._unfinished: list[FunctionType] = []

    def call(self, function: FunctionType, arguments: Sequence[Value]) -> Value:
        """Emit a call, and the function itself if this is the first call with these types."""
        if function in self._unfinished:
            raise SyntaxError(f"a kernel cannot use recursion, and `{function.__name__}` calls itself")
        values = tuple(arguments)
        key = function, type_of(values)
        if key not in self._instances:
            self._instances[key] = self._define(*key)
        symbol, result = self._instances[key]
        type = result_type(result)
        structure = ir.call(type, symbol, parts_of(values))
        parts = (ir.compute(f"extractvalue {type} {structure}, {position}") for position in itertools.count())
        return type_of(result).build(parts)

    def _define(self, function: FunctionType, argument_types: Type) -> _Instance:
        self._unfinished.append(function)
        with ir.writing(self._module) as written:
            arguments = argument_types.build(iter(written.new_name, None))
            result = Body(Source(function), self.call).translate(arguments)
        self._unfinished.pop()
        symbol = f'@"{function.__name__}.{len(self._instances)}"'
        parameters = ", ".join(part.typed for part in parts_of(arguments))
        written.define(f"internal {result_type(result)} {symbol}({parameters})")
        return _Instance(symbol, result)
