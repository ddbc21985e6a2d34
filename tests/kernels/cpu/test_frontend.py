"""Small kernels give what Python gives for the same source."""

import ctypes
import itertools
import math
from typing import Annotated, NamedTuple

import llvmlite.binding as llvm
import numpy as np
import pytest

from xnpy.backends.cpu import arguments, codegen, targets
from xnpy.kernels.cpu.frontend import translate
from xnpy.kernels.cpu.language import Data, Int64s, Pointer, Rest, helper, kernel

Doubles = Annotated[Pointer, "float64"]


def compiled(function, **choices):
    """A function that runs the kernel once, with arrays for its pointers."""
    target = targets.native()
    ir, signature, _ = translate(function, choices, target, "entry")
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), codegen.target_machine(target))
    engine.add_object_file(llvm.ObjectFileRef.from_data(codegen.object_file(ir, target)))
    engine.finalize_object()
    entry = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
    pack = arguments.packer(function.__name__, signature)

    def run(**given):
        values = {name: each.ctypes.data if isinstance(each, np.ndarray) else each for name, each in given.items()}
        entry(engine.get_function_address("entry"))(pack(**values), 0, 1, None)

    return run


def assert_like_python(function, results, cases, dtype=np.int64):
    run = compiled(function)
    for case in cases:
        ours, pythons = np.zeros(results, dtype), [0] * results
        run(out=ours, **case)
        function(0, 1, None, out=pythons, **case)
        assert ours.tolist() == pythons, case


def grid(**axes):
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


@kernel
def divisions(start: int, stop: int, scratch: Pointer, out: Int64s, a: int, b: int):
    out[0], out[1] = a // b, a % b
    out[2], out[3] = divmod(a, b)
    out[4], out[5], out[6], out[7] = a // 8, a % 8, a // 3, a % 3
    out[8], out[9], out[10], out[11] = a // -4, a % -4, a // 1, -a % 16


def test_division_rounds_down():
    assert_like_python(divisions, 12, grid(a=[-(2**62), -17, -8, -1, 0, 1, 7, 24, 2**62], b=[-8, -3, -1, 1, 3, 8]))


@kernel
def arithmetic(start: int, stop: int, scratch: Pointer, out: Doubles, a: int, x: float, flag: bool):
    out[0], out[1], out[2] = a / 4, a + x, flag + flag + a
    out[3], out[4] = min(a, x, 2), max(a, 1)
    out[5], out[6], out[7] = abs(a), -x, math.sqrt(abs(a))
    out[8] = a if flag else x
    out[9] = (a << 3 | 1) ^ ~a & 12 >> 1
    out[9] += 2**3


def test_scalars_are_promoted_as_in_python():
    assert_like_python(arithmetic, 10, grid(a=[-9, 0, 3], x=[-0.1, 2.5], flag=[False, True]), np.float64)


@kernel
def narrow_scalars(start: int, stop: int, scratch: Pointer, out: Doubles, src: Data):
    out[0], out[1] = src[0] * src[1], src[0] * 0.1


@pytest.mark.parametrize(
    ("dtype", "value", "square"),
    [("uint8", 200, 40_000), ("int32", -(2**20), 2**40), ("float32", 1 + 2**-20, 1 + 2**-19)],
)
def test_integers_widen_and_two_float32_do_not(dtype, value, square):
    out = np.zeros(2)
    compiled(narrow_scalars, dtype=dtype)(out=out, src=np.full(2, value, dtype))
    assert out.tolist() == [square, value * 0.1]


@kernel
def edges(start: int, stop: int, scratch: Pointer, out: Doubles, src: Data, x: float):
    out[0], out[1], out[2] = abs(src[0]), x.to("uint32"), (x * 2**32).to("uint64")
    (out + 3).store(~src.viewed("uint8").load(2))


def test_values_at_the_edges_of_their_dtypes():
    out = np.zeros(5)
    compiled(edges, dtype="int8")(out=out, src=np.array([-128, 1], np.int8), x=3e9)
    assert out.tolist() == [128, 3e9, 3e9 * 2**32, 127, 254]


@helper
def noted(out, place, result):
    out[place] += 1
    return result


@helper
def first_divisor(number, least=2):
    for divisor in range(least, number):
        if number % divisor == 0:
            return divisor, True
    return number, False


@kernel
def control(start: int, stop: int, scratch: Pointer, out: Int64s, a: int, b: int, step: int):
    for i in range(a, b, step):
        if i == 4:
            continue
        if i == -5:
            break
        out[0] = out[0] * 3 + i
        i += 100
    for i in range(b, a, -2):
        out[1] += i
    low, high = a, b
    while low < high:
        low, high = high - 1, low
        out[2] += 1
    out[3] = (a < 0 and noted(out, 4, b > 0)) or not noted(out, 5, a == b)
    out[6] = a < noted(out, 7, b) <= noted(out, 8, 5)
    out[9], out[10] = first_divisor(b + 20)
    out[11] = first_divisor(least=3, number=b + 20)[0]


def test_branches_loops_and_calls():
    assert_like_python(control, 12, grid(a=[-7, 0, 9], b=[-7, 3, 9], step=[-2, 1, 3]))


@kernel
def rounds(start: int, stop: int, scratch: Pointer, out: Int64s, a: int, step: int):
    for _ in range(0, a, step):
        out[0] += 1
        break


@pytest.mark.parametrize("a", [-5, 5])
def test_a_range_with_a_step_of_0_is_empty(a):
    out = np.zeros(1, np.int64)
    compiled(rounds)(out=out, a=a, step=0)
    assert out.tolist() == [0]


try:
    raise ImportError
except ImportError:
    if not math.pi:
        pass
    else:

        @helper
        def plus(a, b=None):
            return a if b is None else a + b


@kernel
def optional(start: int, stop: int, scratch: Pointer, out: Int64s, a: int):
    out[0], out[1], out[2] = plus(a), plus(a, a), a is not None


def test_a_helper_may_be_defined_in_any_block_and_test_for_none():
    assert_like_python(optional, 3, grid(a=[0, 4]))


@kernel
def by_kind(start: int, stop: int, scratch: Pointer, kind: str, out: Int64s):
    if kind in ("good", "fine"):
        out[0] = 7
        return
    out[0] = [1, 2]


def test_a_branch_that_a_constant_rules_out_is_not_translated():
    out = np.zeros(1, np.int64)
    compiled(by_kind, kind="fine")(out=out)
    assert out.tolist() == [7]


class Window(NamedTuple):
    scale: float
    sizes: tuple[int, int]


@helper
def scaled_area(window):
    return window.scale * window.sizes[0] * window.sizes[1]


@kernel
def built(start: int, stop: int, scratch: Pointer, out: Doubles, a: int, x: float):
    window = Window(x, (a, 3))
    if a < 0:
        window = Window(sizes=(2, a), scale=0.5)
    out[0], out[1] = window.sizes[1], scaled_area(window)


def test_a_kernel_can_build_a_record():
    assert_like_python(built, 2, grid(a=[-4, 5], x=[1.5]), np.float64)


class Given(NamedTuple):
    sizes: tuple[int, int]
    unread: str
    scale: float


@kernel
def records(start: int, stop: int, scratch: Pointer, count: int, window: Window, out: Doubles, table: Rest):
    out[0], out[1], out[2], out[3] = window.scale, window.sizes[1], count, table[1]


def test_arguments_and_the_fields_of_records_are_packed_by_name():
    out, run = np.zeros(4), compiled(records)
    good = {"table": np.array([8, 9]).tobytes(), "out": out, "window": Given((3, 4), "", 0.5), "count": 6}
    run(**good)
    assert out.tolist() == [0.5, 4, 6, 9]
    with pytest.raises(TypeError, match=r"records\(\) missing 1 required keyword-only argument: 'count'"):
        run(**{name: value for name, value in good.items() if name != "count"})
    with pytest.raises(TypeError, match="unexpected keyword argument 'cuont'"):
        run(**good, cuont=1)
    with pytest.raises(AttributeError, match="scale"):
        run(**{**good, "window": (0.5, (3, 4))})
