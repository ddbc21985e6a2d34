"""Expressions. Evaluating one emits its instructions, and gives its value."""

import ast
import builtins
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import TypeAlias

from xnpy.kernels.cpu.frontend import operators
from xnpy.kernels.cpu.frontend.source import Source
from xnpy.kernels.cpu.frontend.values import (
    Value,
    describe,
    is_constant,
    is_number,
    is_record,
    parts_of,
    tuple_like,
    type_of,
)
from xnpy.kernels.cpu.frontend.variables import Variables
from xnpy.kernels.cpu.language import ir
from xnpy.kernels.cpu.language.declarations import role_of
from xnpy.kernels.cpu.language.pointers import Pointer
from xnpy.kernels.cpu.language.vectors import Vec, as_vec

CallHelper: TypeAlias = Callable[[FunctionType, Sequence[Value]], Value]


def unsupported(node: ast.AST) -> SyntaxError:
    return SyntaxError(f"a kernel cannot use this syntax: {type(node).__name__}")


class Expressions:
    def __init__(self, source: Source, variables: Variables, call_helper: CallHelper) -> None:
        self._source, self._variables, self._call_helper = source, variables, call_helper

    def evaluate(self, node: ast.expr) -> Value:
        try:
            return self._evaluate(node)
        except Exception as error:
            located = self._source.locate(error, node)
        raise located

    def condition(self, node: ast.expr) -> Vec | bool:
        return operators.truth(self.evaluate(node))

    def _evaluate(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._variables.read(name) if name in self._variables else self._outer_name(name)
            case ast.Attribute(owner, name):
                return getattr(self.evaluate(owner), name)
            case ast.Tuple(items):
                return tuple(map(self.evaluate, items))
            case ast.Subscript(container, index):
                return _item(self.evaluate(container), self.evaluate(index))
            case ast.UnaryOp(operator, operand):
                return operators.unary(operator, self.evaluate(operand))
            case ast.BinOp(lhs, operator, rhs):
                return operators.binary(operator, self.evaluate(lhs), self.evaluate(rhs))
            case ast.Compare(first, comparisons, others):
                return self._compare(self.evaluate(first), comparisons, others)
            case ast.BoolOp(operator, operands):
                return self._short_circuit(operator, operands)
            case ast.IfExp(test, on_true, on_false):
                return _either(self.condition(test), lambda: self.evaluate(on_true), lambda: self.evaluate(on_false))
            case ast.Call():
                return self._call(node)
        raise unsupported(node)

    def _outer_name(self, name: str) -> Value:
        function = self._source.function
        if function.__closure__ and name in function.__code__.co_freevars:
            return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
        for names in (function.__globals__, vars(builtins)):
            if name in names:
                return names[name]
        raise NameError(f"`{name}` is not defined")

    def _compare(self, lhs: Value, comparisons: list[ast.cmpop], others: list[ast.expr]) -> Value:
        """`a < b < c` is `a < b and b < c`, with b evaluated once."""
        rhs = self.evaluate(others[0])
        holds = operators.binary(comparisons[0], lhs, rhs)
        if len(others) == 1:
            return holds
        return _either(operators.truth(holds), lambda: self._compare(rhs, comparisons[1:], others[1:]), lambda: False)

    def _short_circuit(self, operator: ast.boolop, operands: list[ast.expr]) -> Value:
        first = self.evaluate(operands[0])
        # In Python `2 or 3` is 2. With bools alone, the value is the same as its truth.
        if type_of(first) != type_of(True):
            raise TypeError(f"`and` and `or` need bools, got {describe(first)}")
        if len(operands) == 1:
            return first
        if isinstance(operator, ast.And):
            return _either(first, lambda: self._short_circuit(operator, operands[1:]), lambda: False)
        return _either(first, lambda: True, lambda: self._short_circuit(operator, operands[1:]))

    def _call(self, node: ast.Call) -> Value:
        function, arguments = self.evaluate(node.func), [self.evaluate(each) for each in node.args]
        keywords = {}
        for keyword in node.keywords:
            if keyword.arg is None:
                raise SyntaxError("a kernel cannot use this syntax: **")
            keywords[keyword.arg] = self.evaluate(keyword.value)
        if role_of(function) == "kernel":
            raise TypeError("a kernel cannot be called: move what it shares into a @helper")
        if role_of(function) == "helper":
            return self._call_helper(function.__wrapped__, _in_order(function.__wrapped__, arguments, keywords))
        if isinstance(function, FunctionType | MethodType) or is_record(function):
            return function(*arguments, **keywords)
        if function in operators.BUILTINS and not keywords:
            return function(*arguments) if is_constant(tuple(arguments)) else operators.BUILTINS[function](*arguments)
        raise TypeError(f"a kernel cannot call `{ast.unparse(node.func)}` in this way")


def _in_order(function: FunctionType, arguments: list[Value], keywords: dict[str, Value]) -> list[Value]:
    """A value for each of the function's parameters."""
    try:
        bound = inspect.signature(function).bind(*arguments, **keywords)
    except TypeError as error:
        raise TypeError(f"{function.__name__}(): {error}") from None
    bound.apply_defaults()
    return list(bound.arguments.values())


def _item(container: Value, index: Value) -> Value:
    if not isinstance(container, Pointer) and not is_constant(index):
        raise TypeError(f"only a pointer takes an index that is not known while compiling, got {describe(container)}")
    return container[index]


def _either(condition: Vec | bool, on_true: Callable[[], Value], on_false: Callable[[], Value]) -> Value:
    """The value of one of two branches. Only that branch runs."""
    if isinstance(condition, bool):
        return on_true() if condition else on_false()
    starts, after = (ir.new_block(), ir.new_block()), ir.new_block()
    ir.branch(condition, *starts)
    values, ends = [], []
    for start, branch in zip(starts, (on_true, on_false), strict=True):
        ir.continue_in(start)
        values.append(branch())
        ends.append(ir.current().block)
    # Each branch converts its own value, to a type that is known only now.
    promoted = []
    for end, own, other in zip(ends, values, reversed(values), strict=True):
        ir.continue_in(end)
        promoted.append(_promoted(own, other))
        ir.jump(after)
    first, second = promoted
    if type_of(first) != type_of(second):
        raise TypeError(f"one branch gives {describe(first)}, and the other {describe(second)}")
    ir.continue_in(after)
    pairs = zip(parts_of(first), parts_of(second), strict=True)
    return type_of(first).build(ir.merge(a.type, [(a.name, ends[0]), (b.name, ends[1])]) for a, b in pairs)


def _promoted(value: Value, other: Value) -> Value:
    """`value`, with each scalar in a dtype that also holds its counterpart in `other`."""
    if isinstance(value, tuple) and isinstance(other, tuple) and len(value) == len(other):
        return tuple_like(type(value), map(_promoted, value, other))
    if is_number(value) and is_number(other) and as_vec(value).lanes == as_vec(other).lanes == 1:
        return as_vec(value).to(operators.common_dtype(as_vec(value), as_vec(other)))
    return value
