"""The local variables of one kernel or helper."""

import ast
import collections
from typing import NamedTuple

from xnpy.kernels.cpu.frontend.values import Value, describe, parts_of, require_immutable, type_of
from xnpy.kernels.cpu.language import ir


class _Slots(NamedTuple):
    first_value: Value
    """Every later value must have the same type."""
    names: list[str]


class Variables:
    """A variable that is assigned in one place stands for that value, so a constant stays one.

    The others live in stack slots, which LLVM turns into registers.
    """

    def __init__(self, tree: ast.FunctionDef) -> None:
        self._assignments = collections.Counter(_assigned_names(tree))
        self._values: dict[str, Value] = {}
        self._slots: dict[str, _Slots] = {}
        self.assigned: frozenset[str] = frozenset()
        """The variables that have a value on every path to the statement that is being translated."""

    def __contains__(self, name: str) -> bool:
        return name in self._assignments

    def read(self, name: str) -> Value:
        if name == "_":
            raise NameError("`_` discards its value, so it cannot be read")
        if name not in self.assigned:
            raise NameError(f"`{name}` may be used before it is assigned")
        if name in self._values:
            return self._values[name]
        model, slots = self._slots[name]
        loads = (ir.compute(f"load {part.type}, ptr {slot}") for part, slot in zip(parts_of(model), slots, strict=True))
        return type_of(model).build(loads)

    def write(self, name: str, value: Value) -> None:
        if name == "_":
            return
        require_immutable(value)
        self.assigned |= {name}
        if self._assignments[name] == 1:
            self._values[name] = value
            return
        parts = parts_of(value)
        if name not in self._slots:
            self._slots[name] = _Slots(value, [ir.current().new_slot(part.type) for part in parts])
        model, slots = self._slots[name]
        if type_of(value) != type_of(model):
            raise TypeError(f"`{name}` cannot change its type from {describe(model)} to {describe(value)}")
        for part, slot in zip(parts, slots, strict=True):
            ir.emit(f"store {part.typed}, ptr {slot}")


def _assigned_names(tree: ast.FunctionDef) -> list[str]:
    """Each name once for every place that assigns it. A parameter counts as one."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            names.append(node.arg)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.append(node.id)
    return names
