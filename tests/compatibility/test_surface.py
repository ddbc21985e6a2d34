import ast

import pytest
import surface


def test_nothing_that_was_promised_is_broken():
    assert surface.breaks(surface.recorded(), surface.current()) == []


def test_every_addition_is_recorded():
    assert surface.current() == surface.recorded(), "run python tests/helpers/surface.py"


@pytest.mark.parametrize(
    ("old", "new", "is_break"),
    [
        ("f(x, /, a=1)", "f(y, /, a=1, b=2, *, c=3)", False), ("f(x, /, a=1)", "f(x, /, b=1)", True),
        ("f(x, /, a=1)", "f(x, /, a=2)", True), ("f(x, a=1)", "f(x, *, a=1)", True), ("f(x)", "f(x, *, a)", True),
        ("f(x)", "g(x)", True), ("f(*x)", "f()", True), ("xnpy.Backend.f(x)", "xnpy.Backend.f(x, a=1)", True),
        ("$ xnpy -k", "$ xnpy -k\n$ xnpy -j", False), ("$ xnpy -k", "$ xnpy -k\n$ xnpy -j required", True),
    ],
)  # fmt: skip
def test_what_counts_as_a_break(old, new, is_break):
    assert bool(surface.breaks([old], new.splitlines())) == is_break


def test_the_examples_import_only_public_names():
    public = {line.partition("(")[0] for line in surface.recorded()} | set(surface.MODULES)
    used = set()
    for path in (surface.ROOT / "examples").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                used |= {f"{getattr(node, 'module', '')}.{each.name}".lstrip(".") for each in node.names}
    assert {name for name in used if name.split(".")[0] == "xnpy"} - public == set()
