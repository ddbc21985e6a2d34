"""Statements: the body of one kernel or helper, as blocks of instructions."""

import ast
from collections.abc import Callable, Sequence
from typing import NamedTuple

from xnpy.kernels.cpu.frontend import operators
from xnpy.kernels.cpu.frontend.expressions import CallHelper, Expressions, unsupported
from xnpy.kernels.cpu.frontend.source import Source
from xnpy.kernels.cpu.frontend.values import Value, describe, parts_of, type_of
from xnpy.kernels.cpu.frontend.variables import Variables
from xnpy.kernels.cpu.language import ir
from xnpy.kernels.cpu.language.pointers import Pointer
from xnpy.kernels.cpu.language.vectors import Vec, as_vec, select


class _Loop(NamedTuple):
    next: ir.Block
    """Where `continue` goes."""
    after: ir.Block
    """Where `break` goes."""


def result_type(result: Value) -> str:
    """A function returns the parts of its result as one structure."""
    types = [part.type for part in parts_of(result)]
    return "{" + ", ".join(types) + "}" if types else "void"


class Body:
    """Each method that translates statements returns whether the next statement can be reached."""

    def __init__(self, source: Source, call_helper: CallHelper) -> None:
        self._source, self._variables = source, Variables(source.tree)
        self._expressions = Expressions(source, self._variables, call_helper)
        self._evaluate = self._expressions.evaluate
        self._loops: list[_Loop] = []
        self._results: list[Value] = []

    def translate(self, arguments: Sequence[Value]) -> Value:
        """Emit the whole body. Gives a value of the type that it returns."""
        tree = self._source.tree
        parameters = [*tree.args.posonlyargs, *tree.args.args, *tree.args.kwonlyargs]
        if tree.args.vararg or tree.args.kwarg:
            raise self._source.refusal("a kernel cannot use this syntax: * or ** parameters")
        for parameter, argument in zip(parameters, arguments, strict=True):
            self._variables.write(parameter.arg, argument)
        self._block([*tree.body, ast.Return(None, lineno=tree.body[-1].lineno)])
        return self._results[0]

    def _block(self, nodes: list[ast.stmt]) -> bool:
        for node in nodes:
            try:
                if not self._statement(node):
                    return False
            except Exception as error:
                located = self._source.locate(error, node)
                raise located from located.__cause__
        return True

    def _statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.Expr(expression):
                self._evaluate(expression)
            case ast.Assign(targets, expression):
                value = self._evaluate(expression)
                for target in targets:
                    self._assign(target, value)
            case ast.AnnAssign(target, _, ast.expr() as expression):
                self._assign(target, self._evaluate(expression))
            case ast.AugAssign(target, operator, expression):
                self._update(target, operator, expression)
            case ast.If():
                return self._if(node)
            case ast.While(ast.Constant()):
                raise SyntaxError("a kernel cannot use this syntax: `while` on a constant; give the loop a condition")
            case ast.While(test, body, orelse=[]):
                self._loop(lambda: self._expressions.condition(test), body)
            case ast.For(orelse=[]):
                self._for(node)
            case ast.Break():
                ir.jump(self._loops[-1].after)
                return False
            case ast.Continue():
                ir.jump(self._loops[-1].next)
                return False
            case ast.Return(result):
                self._return(result and self._evaluate(result))
                return False
            case ast.Pass():
                pass
            case ast.While() | ast.For():
                raise SyntaxError("a kernel cannot use this syntax: a loop's `else`")
            case _:
                raise unsupported(node)
        return True

    def _assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name(name):
                self._variables.write(name, value)
            case ast.Tuple(targets):
                if not isinstance(value, tuple) or len(value) != len(targets):
                    raise TypeError(f"cannot unpack {describe(value)} into {len(targets)} values")
                for each, item in zip(targets, value, strict=True):
                    self._assign(each, item)
            case ast.Subscript():
                self._element(target)[0] = value
            case _:
                raise unsupported(target)

    def _update(self, target: ast.expr, operator: ast.operator, operand: ast.expr) -> None:
        if isinstance(target, ast.Subscript):
            element = self._element(target)
            element[0] = operators.binary(operator, element[0], self._evaluate(operand))
        else:
            self._assign(target, operators.binary(operator, self._evaluate(target), self._evaluate(operand)))

    def _element(self, target: ast.Subscript) -> Pointer:
        pointer = self._evaluate(target.value)
        if not isinstance(pointer, Pointer):
            raise TypeError(f"only a pointer's elements can be assigned, got {describe(pointer)}")
        element: Pointer = pointer + self._evaluate(target.slice)
        return element

    def _if(self, node: ast.If) -> bool:
        condition = self._expressions.condition(node.test)
        if isinstance(condition, bool):
            return self._block(node.body if condition else node.orelse)
        on_true, on_false, after = ir.new_block(), ir.new_block(), ir.new_block()
        ir.branch(condition, on_true, on_false)
        assigned_before, assigned_after = self._variables.assigned, []
        for start, body in ((on_true, node.body), (on_false, node.orelse)):
            ir.continue_in(start)
            self._variables.assigned = assigned_before
            if self._block(body):
                ir.jump(after)
                assigned_after.append(self._variables.assigned)
        if not assigned_after:
            return False
        ir.continue_in(after)
        self._variables.assigned = frozenset.intersection(*assigned_after)
        return True

    def _for(self, node: ast.For) -> None:
        start, stop, step = self._range(node.iter)
        # The count is kept apart from the loop's variable, as the body may assign to that.
        counter = Pointer(ir.current().new_slot("i64"), "int64")
        counter.write(start)

        def goes_on() -> Vec:
            index = counter.read(1)
            if isinstance(step, int):
                return index < stop if step > 0 else index > stop
            return select(step > 0, index < stop, (step < 0) & (index > stop))

        self._loop(
            goes_on,
            node.body,
            begin=lambda: self._assign(node.target, counter.read(1)),
            advance=lambda: counter.write(operators.binary(ast.Add(), counter.read(1), step)),
        )

    def _range(self, node: ast.expr) -> tuple[Vec, Vec, Vec | int]:
        if not isinstance(node, ast.Call) or self._evaluate(node.func) is not range:
            raise SyntaxError("a kernel can loop only over a `range`")
        values = [self._evaluate(each) for each in node.args]
        if node.keywords or not 1 <= len(values) <= 3:
            raise TypeError("`range` takes one to three positional arguments")
        start, stop, step = (0, *values, 1) if len(values) == 1 else (*values, 1)[:3]
        if not isinstance(step, int):
            step = operators.as_index(step, "`range`")
        elif step == 0:
            raise ValueError("the step of a `range` must not be 0")
        return operators.as_index(start, "`range`"), operators.as_index(stop, "`range`"), step

    def _loop(
        self,
        goes_on: Callable[[], Vec | bool],
        body: list[ast.stmt],
        begin: Callable[[], None] = lambda: None,
        advance: Callable[[], None] = lambda: None,
    ) -> None:
        """`begin` comes before each round of the body, and `advance` after it.

        The test is emitted twice, before the loop and at its end, so that a round takes one jump.
        """
        first, loop = ir.new_block(), _Loop(ir.new_block(), ir.new_block())
        ir.branch(as_vec(goes_on()), first, loop.after)
        assigned_before = self._variables.assigned
        ir.continue_in(first)
        begin()
        self._loops.append(loop)
        if self._block(body):
            ir.jump(loop.next)
        self._loops.pop()
        # The body may have been left early, or not have run at all.
        self._variables.assigned = assigned_before
        ir.continue_in(loop.next)
        advance()
        ir.branch(as_vec(goes_on()), first, loop.after)
        ir.continue_in(loop.after)

    def _return(self, result: Value) -> None:
        self._results.append(result)
        if type_of(result) != type_of(self._results[0]):
            raise TypeError(f"this gives {describe(result)}, and an earlier `return` {describe(self._results[0])}")
        type, structure = result_type(result), "poison"
        for position, part in enumerate(parts_of(result)):
            structure = ir.compute(f"insertvalue {type} {structure}, {part.typed}, {position}")
        ir.emit("ret void" if type == "void" else f"ret {type} {structure}")
