"""Giving a module's functions other code while it runs."""

import ast
import collections
import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

from planting.faults import Fault

T = TypeVar("T")

PURE = {"abs", "all", "any", "int", "isinstance", "len", "max", "min", "sum", "math.gcd", "math.prod"}


def _copied(node: Any, edit: Callable[[ast.AST, Any], ast.AST]) -> Any:
    """A copy of a tree, in which each node is `edit(original, copy)`."""
    if isinstance(node, list):
        return [_copied(each, edit) for each in node]
    if not isinstance(node, ast.AST):
        return node
    copy = type(node)(**{name: _copied(value, edit) for name, value in ast.iter_fields(node)})
    return edit(node, ast.copy_location(copy, node))


def _with(fault: Fault, tree: ast.AST) -> Any:
    return _copied(tree, lambda original, copy: fault.new if original is fault.old else copy)


def _running(module: ModuleType, definition: ast.FunctionDef) -> FunctionType:
    """The function that was made from a definition, under whatever wraps it."""
    first_line = min([definition.lineno, *(each.lineno for each in definition.decorator_list)])
    members = list(vars(module).values())
    members += [each for owner in members if isinstance(owner, type) for each in vars(owner).values()]
    for member in members:
        function = inspect.unwrap(member.fget if isinstance(member, property) and member.fget else member)
        is_here = isinstance(function, FunctionType) and function.__code__.co_filename == module.__file__
        if is_here and function.__code__.co_firstlineno == first_line:
            assert isinstance(function, FunctionType)
            return function
    raise LookupError(f"{module.__name__} has no function at line {first_line}")


def _compiled(definition: ast.FunctionDef, like: FunctionType) -> CodeType:
    # A method that calls super() must be compiled inside a class.
    holder = ast.parse("class Holder: pass")
    assert isinstance(holder.body[0], ast.ClassDef)
    holder.body[0].body = [definition]
    code = compile(ast.fix_missing_locations(holder), like.__code__.co_filename, "exec")
    for name in ("Holder", definition.name):
        code = next(each for each in code.co_consts if isinstance(each, CodeType) and each.co_name == name)
    return code


def plant(fault: Fault) -> None:
    """For the rest of this process."""
    function = _running(fault.module, fault.function)
    function.__code__ = _compiled(_with(fault, fault.function), function)


def _is_pure(node: ast.AST) -> bool:
    """Whether it is an expression that can be evaluated again, and compared."""
    is_value = isinstance(node, ast.expr) and not isinstance(node, ast.Starred | ast.Slice | ast.GeneratorExp)
    return is_value and not any(
        isinstance(each, ast.NamedExpr | ast.Yield | ast.Lambda | ast.Store)
        or (isinstance(each, ast.Call) and ast.unparse(each.func) not in PURE)
        for each in ast.walk(node)
    )


def _widest_pure(node: ast.AST, around: ast.expr) -> ast.AST | None:
    if not any(each is around for each in ast.walk(node)):
        return None
    if _is_pure(node):
        return node
    return next(filter(None, (_widest_pure(child, around) for child in ast.iter_child_nodes(node))), None)


class Probes:
    """Notes in `felt` the numbers of the faults that would have changed a value, and changes nothing itself.

    A fault in an expression that cannot be evaluated twice counts whenever that expression is reached.
    """

    def __init__(self, faults: Sequence[Fault]) -> None:
        self.faults, self.felt = faults, set[int]()

    def reach(self, *numbers: int) -> None:
        self.felt.update(numbers)

    def compare(self, right: T, *faulty: tuple[int, Callable[[], object]]) -> T:
        for number, evaluate in faulty:
            if number not in self.felt:
                with contextlib.suppress(Exception):
                    if type(value := evaluate()) is type(right) and value == right:
                        continue
                self.felt.add(number)
        return right

    def _probed(self, definition: ast.FunctionDef, numbers: list[int]) -> Any:
        compared, reached = collections.defaultdict(list), collections.defaultdict(list)
        for number in numbers:
            fault = self.faults[number]
            if whole := _widest_pure(definition, fault.old):
                compared[whole].append(f"({number}, lambda: ({ast.unparse(_with(fault, whole))}))")
            else:
                reached[id(fault.old)].append(number)

        def edit(original: ast.AST, copy: Any) -> Any:
            if original in compared:
                source = f"_probes.compare(({ast.unparse(copy)}), {', '.join(compared[original])})"
            elif id(original) in reached:
                source = f"_probes.reach(*{reached[id(original)]}) or ({ast.unparse(copy)})"
            else:
                return copy
            return ast.parse(source, mode="eval").body

        return _copied(definition, edit)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for definition, group in itertools.groupby(enumerate(self.faults), lambda each: each[1].function):
                numbers = [number for number, _ in group]
                function = _running(self.faults[numbers[0]].module, definition)
                undo.callback(setattr, function, "__code__", function.__code__)
                function.__globals__["_probes"] = self
                function.__code__ = _compiled(self._probed(definition, numbers), function)
            yield
