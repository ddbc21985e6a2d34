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
        ("f :: int; a: str -> int", "f :: int; b: S; a: str -> int", False), ("f :: -> int", "f :: a: S -> int", False),
        ("f :: a: str -> int", "f :: a: bytes -> int", True), ("f :: a: str -> int", "f :: a: str -> Any", True),
        ("f :: S -> S", "f :: U -> U\nf :: S -> S", False), ("T.x :: int", "T.x :: float", True),
    ],
)  # fmt: skip
def test_what_counts_as_a_break(old, new, is_break):
    assert bool(surface.breaks([old], new.splitlines())) == is_break


def test_the_snapshot_has_the_annotations_that_a_type_checker_reads():
    lines = surface.current()
    assert {
        "xnpy.Backend :: Generic[S]",
        "xnpy.Backend.copy :: S; S; count: int -> None",
        "xnpy.Tensor.__add__ :: other: Tensor[S] | float -> Tensor[S]",
        "xnpy.Tensor.storage :: S",
        "xnpy.astype :: Tensor[S]; DType; copy: bool; device: Backend[U] | str -> Tensor[U]",
        "xnpy.backend :: Backend[Any] | str -> Backend[Any]",
        "xnpy.plugin.Shape :: tuple[int, ...]",
    } <= set(lines)
    typed = {line.partition(surface.TYPED)[0] for line in lines if surface.TYPED in line}
    functions = {line.partition("(")[0] for line in lines if "(" in line and surface.TYPED not in line}
    assert {
        name for name in functions - typed if not name.rpartition(".")[2][0].isupper() and "__" not in name
    } == set()


def test_the_examples_import_only_public_names():
    public = {line.partition("(")[0] for line in surface.recorded()} | set(surface.MODULES)
    used = set()
    for path in (surface.ROOT / "examples").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                used |= {f"{getattr(node, 'module', '')}.{each.name}".lstrip(".") for each in node.names}
    assert {name for name in used if name.split(".")[0] == "xnpy"} - public == set()
