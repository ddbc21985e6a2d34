"""The small faults that a module's functions could have. Each replaces one expression."""

import ast
import inspect
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from types import ModuleType

COMPARISONS: dict[type[ast.cmpop], tuple[ast.cmpop, ...]] = {
    ast.Lt: (ast.LtE(), ast.GtE()),
    ast.LtE: (ast.Lt(), ast.Gt()),
    ast.Gt: (ast.GtE(), ast.LtE()),
    ast.GtE: (ast.Gt(), ast.Lt()),
    ast.Eq: (ast.NotEq(), ast.LtE(), ast.GtE()),
    ast.NotEq: (ast.Eq(), ast.Lt(), ast.Gt()),
    ast.Is: (ast.IsNot(),),
    ast.IsNot: (ast.Is(),),
    ast.In: (ast.NotIn(),),
    ast.NotIn: (ast.In(),),
}
OPERATORS: dict[type[ast.operator], ast.operator] = {ast.Add: ast.Sub(), ast.Sub: ast.Add(), ast.Mult: ast.Add()}
_PAIRS = (
    "min max", "any all", "src dst", "lhs rhs", "down across", "height width", "rows columns", "m n", "outer inner",
    "inputs outputs", "stride dilation", "src_stride dst_stride", "table picked", "heads kv_heads", "dim value_dim",
    "queries keys", "vertical sideways", "usual most", "_reduces_down _reduces_across",
)  # fmt: skip
TWINS = {name: twin for pair in map(str.split, _PAIRS) for name, twin in (pair, pair[::-1])}
"""Names that are easily mixed up, and often equal in a test."""


@dataclass(frozen=True, eq=False)
class Fault:
    module: ModuleType
    function: ast.FunctionDef
    old: ast.expr
    new: ast.expr

    def __str__(self) -> str:
        file = inspect.getfile(self.module).rpartition("backends/")[2]
        return f"{file}:{self.old.lineno}:{self.old.col_offset + 1}  {_short(self.old)}  ->  {_short(self.new)}"


def _short(node: ast.expr) -> str:
    text = ast.unparse(node)
    return text if len(text) <= 160 else text[:157] + "..."


def _others(node: ast.expr, names: Set[str], limits: Set[str]) -> Iterator[ast.expr]:
    """What might have been written instead, given the function's `names` and the module's integer constants."""
    match node:
        case ast.Compare(left, operators, operands):
            for i, operator in enumerate(operators):
                for other in COMPARISONS[type(operator)]:
                    yield ast.Compare(left, [*operators[:i], other, *operators[i + 1 :]], operands)
        case ast.BoolOp(connective, conditions):
            yield ast.BoolOp(ast.Or() if isinstance(connective, ast.And) else ast.And(), conditions)
            for dropped in conditions:
                rest = [each for each in conditions if each is not dropped]
                yield ast.BoolOp(connective, rest) if len(rest) > 1 else rest[0]
        case ast.UnaryOp(_, operand) | ast.Call(ast.Name("abs"), [operand]):
            yield operand
        case ast.BinOp(left, arithmetic, right):
            yield from (left, right) if isinstance(arithmetic, ast.Add | ast.Mult) else (left,)
            if type(arithmetic) in OPERATORS:
                yield ast.BinOp(left, OPERATORS[type(arithmetic)], right)
        case ast.IfExp(_, if_true, if_false):
            yield from (if_true, if_false)
        case ast.Call(ast.Name("min" | "max"), [first, second]):
            yield from (first, second)
        case ast.Constant(bool(flag)):
            yield ast.Constant(not flag)
        case ast.Constant(int(number)):
            yield from (ast.Constant(number + 1), ast.Constant(number - 1))
        case ast.Name(name, ast.Load()) if name in limits:
            yield from (ast.BinOp(node, ast.Add(), ast.Constant(1)), ast.BinOp(node, ast.Mult(), ast.Constant(2)))
        case ast.Name(name, ast.Load()) if TWINS.get(name) in {*names, "min", "max", "any", "all"}:
            yield ast.Name(TWINS[name], ast.Load())
        case ast.Attribute(owner, name, ast.Load()) if name in TWINS:
            yield ast.Attribute(owner, TWINS[name], ast.Load())


def _left_alone(node: ast.AST) -> list[ast.AST]:
    """Its annotations, and its estimates of cycles: those decide only how many threads share the work."""
    match node:
        case ast.FunctionDef(name="_cycles"):
            return list(ast.iter_child_nodes(node))
        case ast.FunctionDef(args=parameters, decorator_list=decorators, returns=returns):
            return [parameters, *decorators, *([returns] if returns else [])]
        case ast.AnnAssign(annotation=annotation):
            return [annotation]
        case ast.Call(ast.Attribute(attr="run" | "prepare"), [_, cycles]):
            return [cycles]
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            return [value for target, value in zip(targets, values, strict=True) if ast.unparse(target) == "cycles"]
        case ast.Assign([target], value) | ast.AugAssign(target, _, value):
            return [value] if ast.unparse(target) in ("cycles", "self.cycles") else []
    return []


def _expressions(node: ast.AST, skipped: Sequence[ast.AST] = ()) -> Iterator[ast.expr]:
    if isinstance(node, ast.expr):
        yield node
    skipped = [*skipped, *_left_alone(node)]
    for child in ast.iter_child_nodes(node):
        if child not in skipped:
            yield from _expressions(child, skipped)


def faults_of(module: ModuleType) -> Iterator[Fault]:
    """In the order of the source. A constant is changed where it is used, so that two uses can disagree."""
    limits = {name for name, value in vars(module).items() if type(value) is int}
    for statement in ast.parse(inspect.getsource(module)).body:
        for function in statement.body if isinstance(statement, ast.ClassDef) else [statement]:
            if isinstance(function, ast.FunctionDef):
                names = {each.id for each in ast.walk(function) if isinstance(each, ast.Name)}
                for old in _expressions(function):
                    distinct = {ast.dump(new): new for new in _others(old, names, limits)}
                    yield from (Fault(module, function, old, new) for new in distinct.values())
