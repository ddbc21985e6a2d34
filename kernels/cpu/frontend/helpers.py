"""Helpers, as functions of the kernel's module."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Final

from xnpy.kernels.cpu.frontend.source import Source
from xnpy.kernels.cpu.frontend.statements import Body, result_type
from xnpy.kernels.cpu.frontend.values import Type, Value, parts_of, type_of
from xnpy.kernels.cpu.language import ir

_SMALL: Final = 120
"""A helper with no more instructions than this is copied into each caller. A larger one only if it has one call."""


@dataclass
class _Instance:
    """A helper for one set of argument types."""

    symbol: str
    body: ir.Function
    arguments: Value
    result: Value
    """A value of the type that it returns."""
    calls: int = 0


class Helpers:
    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._instances: dict[tuple[FunctionType, Type], _Instance] = {}
        self._unfinished: list[FunctionType] = []

    def call(self, function: FunctionType, arguments: Sequence[Value]) -> Value:
        """Emit a call, and translate the helper if this is the first call with these types."""
        if function in self._unfinished:
            raise SyntaxError(f"a kernel cannot use recursion, and `{function.__name__}` calls itself")
        values = tuple(arguments)
        key = function, type_of(values)
        if key not in self._instances:
            self._instances[key] = self._translate(*key)
        instance = self._instances[key]
        instance.calls += 1
        type = result_type(instance.result)
        structure = ir.call(type, instance.symbol, parts_of(values))
        parts = (ir.compute(f"extractvalue {type} {structure}, {position}") for position in itertools.count())
        return type_of(instance.result).build(parts)

    def _translate(self, function: FunctionType, argument_types: Type) -> _Instance:
        self._unfinished.append(function)
        with ir.writing(self._module) as body:
            arguments = argument_types.build(iter(body.new_name, None))
            result = Body(Source(function), self.call).translate(arguments)
        self._unfinished.pop()
        return _Instance(f'@"{function.__name__}.{len(self._instances)}"', body, arguments, result)

    def define(self) -> None:
        """Add the helpers to the module, once all their calls are known."""
        for instance in self._instances.values():
            parameters = ", ".join(part.typed for part in parts_of(instance.arguments))
            is_inlined = instance.calls == 1 or instance.body.size() <= _SMALL
            attribute = " alwaysinline" if is_inlined else ""
            instance.body.define(f"internal {result_type(instance.result)} {instance.symbol}({parameters}){attribute}")
