"""What the front end cannot take is an error that shows the line, and the calls that led to it."""

import linecache
import runpy
import textwrap

import pytest

from xnpy.backends.cpu import compiler, targets
from xnpy.kernels.cpu import elementwise
from xnpy.kernels.cpu.frontend import KernelError, translate

HEAD = """
from xnpy.kernels.cpu.language import *

@helper
def twice(n):
    return 2 * n

@helper
def ping(n):
    return pong(n)

@helper
def pong(n):
    return ping(n)

@helper
def sometimes(n):
    if n:
        return n
    return 0.5

@helper
def outer(x):
    return middle(x)

def middle(x):
    return inner(x)

def inner(x):
    return x.load(8) + x.load(16)

def branching(n):
    return 1 if n > 0 else 2

def endless(n):
    return endless(n)

def listed(n):
    return [n]

class Box:
    def __init__(self, n):
        self.n = n

def boxed(n):
    return Box(n)

TABLE = {"a": 1}

def adder(n):
    return lambda m: m + n

@helper
def made_adder(n):
    return adder(n)

@helper
def applied(function, n):
    return function(n)

def through(n):
    return twice(n)

def ratio(a, b):
    return a / b

def total(a, b):
    return a + b

def floats_only(n):
    assert n.is_float

@helper
def discarding(_):
    _ = 5
    return _

nameless = helper(lambda n: n)

"""
DECLARATION = "@kernel\ndef faulty(start: int, stop: int, scratch: Pointer, x: Data, n: int):\n"


def refusal(path, source, **choices):
    path.write_text(HEAD + source)
    with pytest.raises(KernelError) as caught:
        compiler.compile_kernel(runpy.run_path(str(path))["faulty"], choices, targets.native(), "entry")
    return caught.value


def shown_lines(error):
    """The source lines in the message, each checked against the file and line number above it."""
    lines = str(error).splitlines()[1:]
    for place, heading, text in zip(error.places, lines[::2], lines[1::2], strict=True):
        assert f'File "{place.file}", line {place.line}, in {place.function}' in heading
        assert text.strip() == linecache.getline(place.file, place.line).strip()
    return [text.strip() for text in lines[1::2]]


# In each body, the last line is the one at fault.
BODIES = {
    "a = [n]": "cannot use this syntax: List",
    "a = lambda: n": "cannot use this syntax: Lambda",
    "assert n": "cannot use this syntax: Assert",
    "a = twice(*(n,))": "cannot use this syntax: Starred",
    "for i in (1, 2): pass": "can loop only over a `range`",
    "for i in range(0, n, 0): pass": "must not be 0",
    "for i in range(0.5): pass": "`range` needs integers",
    "print(n)": "cannot call `print`",
    "faulty(start, stop, scratch, x, n)": "a kernel cannot be called",
    "x[0] = nn": "`nn` is not defined",
    "x.lode()": "no attribute 'lode'",
    "a = 0\na = 0.5": "`a` cannot change its type from int64 to float64",
    "a = x.load()\nfor i in range(n):\n    a = x.load(8)": "from 16 lanes of float32 to 8 lanes of float32",
    "x = scratch": "from a pointer to float32 to a pointer to uint8",
    "a = a + 1": "`a` may be used before it is assigned",
    "if n:\n    a = 1\nx[0] = a": "`a` may be used before it is assigned",
    "for i in range(n):\n    pass\nx[0] = i": "`i` may be used before it is assigned",
    "twice(n, n)": "twice(): too many positional arguments",
    "twice()": "twice(): missing a required argument: 'n'",
    "inner(x, n)": "inner() takes 1 positional argument but 2 were given",
    "a, b = n, n, n": "cannot unpack (int64, int64, int64) into 2 values",
    "a = x * 2": "`*` cannot take a pointer to float32 and int64",
    "a = x + 0.5": "an offset must be an integer, got float64",
    "a = x.load() & 1": "`&` needs integers, got 16 lanes of float32",
    "a = scratch.load() + x.load()": "do not match: 16 lanes of uint8 and 16 lanes of float32",
    "a = scratch.load() * 0.5": "0.5 is not a value of uint8",
    "a = x[0] // 2": "needs integers that fit in int64, got float32",
    "a = n // 0": "division by zero",
    "a = x if n else n": "one branch gives a pointer to float32, and the other int64",
    "a = n or 1": "`and` and `or` need bools, got int64",
    "if x.load() > 0: pass": "a condition must be a scalar, got 16 lanes of mask",
    "x[0] = x.load()": "an element cannot hold 16 lanes of float32",
    "a = (1, 2)[n]": "only a pointer takes an index that is not known while compiling",
    "a = n < 2**63": "9223372036854775808 is not a value of int64",
    "a = n > -2**63 - 1": "-9223372036854775809 is not a value of int64",
    "a = n % 2**64": "18446744073709551616 is not a value of int64",
    "a = x[0] / 2**64": "18446744073709551616 is not a value of int64",
    "a = scratch.load() < 256": "256 is not a value of uint8",
    "a = scratch.load() > -1": "-1 is not a value of uint8",
    "a = n >> 64": "int64 cannot be shifted by 64",
    "a = n << -1": "int64 cannot be shifted by -1",
    "a = scratch.load() << 8": "16 lanes of uint8 cannot be shifted by 8",
    "a = (x.load() > 0) + (x.load() > 1)": "`+` cannot take 16 lanes of mask",
    "a = listed(n)": "cannot keep or pass this list",
    "a = n, listed(0)": "cannot keep or pass this list",
    "twice(boxed(n))": "cannot keep or pass this Box",
    "twice(TABLE)": "cannot keep or pass this dict",
    "while True: break": "`while` on a constant",
    "libm('nosuch', x[0])": "got 'nosuch'",
    "libm('pow', x[0])": "pow takes 2 of float32 or float64, got 1 of float32",
    "libm('exp', n)": "got 1 of int64",
}


@pytest.mark.parametrize("body", BODIES)
def test_a_bad_line_is_shown(tmp_path, body):
    error = refusal(tmp_path / "kernel.py", DECLARATION + textwrap.indent(body, "    "), dtype="float32")
    assert BODIES[body] in error.problem
    assert shown_lines(error) == [body.splitlines()[-1].strip()]


@pytest.mark.parametrize(
    ("call", "problem", "chain"),
    [
        ("outer(x)", "do not match", ["return middle(x)", "return inner(x)", "return x.load(8) + x.load(16)"]),
        ("ping(n)", "recursion", ["return pong(n)", "return ping(n)"]),
        ("endless(n)", "recursion", ["return endless(n)"]),
        ("sometimes(n)", "this gives float64, and an earlier `return` int64", ["return 0.5"]),
        ("branching(n)", "cannot branch on a run-time value", ["return 1 if n > 0 else 2"]),
        ("applied(adder(n), n)", "value of another kernel", ["return function(n)", "return lambda m: m + n"]),
        ("applied(adder(start), n)", "value of another kernel", ["return function(n)", "return lambda m: m + n"]),
        ("made_adder(n)(n)", "value of another kernel", ["return lambda m: m + n"]),
        ("through(n)", "only a kernel or a @helper can call the helper `twice`", ["return twice(n)"]),
        ("ratio(n, 2)", "cannot divide integer scalars", ["return a / b"]),
        ("total(n > 0, n > 1)", "`+` cannot take mask", ["return a + b"]),
        ("total(n > 0, n)", "do not match: mask and int64", ["return a + b"]),
        ("total(scratch[0], n)", "do not match: uint8 and int64", ["return a + b"]),
        ("floats_only(n)", "AssertionError", ["assert n.is_float"]),
        ("discarding(n)", "`_` discards its value", ["return _"]),
        ("nameless(n)", "must be a `def`", ["nameless = helper(lambda n: n)"]),
    ],
)
def test_the_chain_of_calls_is_shown(tmp_path, call, problem, chain):
    error = refusal(tmp_path / "kernel.py", f"{DECLARATION}    {call}", dtype="float32")
    assert problem in error.problem
    assert shown_lines(error) == [call, *chain]


@pytest.mark.parametrize(
    ("parameters", "choices", "problem"),
    [
        ("x: Data", {}, "needs a choice of `dtype`"),
        ("x: Data", {"dtype": "float32", "dtpye": "int32"}, "no choice named `dtpye`"),
        ("x: Data", {"dtype": "float128"}, "'float128' is not a dtype"),
        ("n", {}, "`n` needs an annotation"),
        ("x: Pointer", {}, "`x` needs a dtype"),
        ("rest: Rest, n: int", {}, "must be the last parameter"),
        ("sizes: tuple[int, ...]", {}, "must be a number, or a fixed count of them"),
        ("sizes: list", {"sizes": [1]}, "cannot keep or pass this list"),
    ],
)
def test_a_bad_declaration_is_shown(tmp_path, parameters, choices, problem):
    line = f"def faulty(start: int, stop: int, scratch: Pointer, {parameters}):"
    error = refusal(tmp_path / "kernel.py", f"@kernel\n{line}\n    pass", **choices)
    assert problem in error.problem
    assert shown_lines(error) == [line]


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("x.atomic_add(0.5)", "must be an integer"),
        ("n.intrinsic('sqrt')", "llvm.sqrt.i64"),
        ("x[0] = x[0].intrinsic('sqr')", "no intrinsic llvm.sqr.f32"),
    ],
)
def test_what_llvm_refuses_is_shown_at_the_def(tmp_path, body, problem):
    error = refusal(tmp_path / "kernel.py", f"{DECLARATION}    {body}", dtype="float32")
    assert problem in error.problem
    assert str(error).endswith(DECLARATION.splitlines()[-1])


def test_a_kernel_without_its_source_says_so():
    names = {}
    exec(f"{HEAD}{DECLARATION}    pass", names)
    with pytest.raises(KernelError, match="compiled from its source file"):
        translate(names["faulty"], {"dtype": "float32"}, targets.native(), "entry")


def test_an_unknown_elementwise_function_is_refused():
    choices = {"kind": "cube", "result": "float32", "dtype": "float32", "scalar": "float64"}
    with pytest.raises(KernelError, match="no elementwise function 'cube'"):
        translate(elementwise.dense, choices, targets.native(), "entry")
