"""Tensor declares some methods for type checkers only, and they are bound afterwards. The two must agree."""

import ast
import inspect
import operator

import pytest

import xnpy
from xnpy import Tensor


def test_exactly_the_declared_methods_exist():
    nodes = ast.walk(ast.parse(inspect.getsource(Tensor)))
    declared = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    members = vars(Tensor).items()
    assert {name for name, each in members if inspect.isfunction(each) or isinstance(each, property)} == declared


@pytest.mark.parametrize(
    ("name", "lhs", "rhs"),
    [
        *((name, 7.0, 2.0) for name in ("add", "sub", "mul", "truediv")),
        *((name, -7, 2) for name in ("floordiv", "mod")),
        *((name, True, rhs) for name in ("and", "or", "xor") for rhs in (False, True)),
    ],
)
def test_each_form_of_an_operator_gives_pythons_result(name, lhs, rhs):
    plain, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")
    x, y = (xnpy.asarray(each, device="numpy") for each in (lhs, rhs))
    assert plain(x, y).item() == plain(x, rhs).item() == plain(lhs, y).item() == plain(lhs, rhs)
    assert in_place(x, y) is x and x.item() == plain(lhs, rhs)


@pytest.mark.parametrize("compare", [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne])
def test_each_comparison_gives_pythons_result(compare):
    assert compare(xnpy.arange(3, device="numpy"), 1).tolist() == [compare(each, 1) for each in range(3)]


def test_a_tensor_is_no_key():
    with pytest.raises(TypeError, match="unhashable"):
        hash(xnpy.ones(1, device="numpy"))
