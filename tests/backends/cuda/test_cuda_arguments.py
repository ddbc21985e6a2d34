"""Kernel arguments by name. None of this needs a GPU or a compiler."""

import ast
import ctypes
import inspect
import pkgutil
from types import SimpleNamespace

import pytest
from dry_cuda import DryStream, dry_backend, dry_run

import xnpy
from xnpy import conformance
from xnpy.backends import cuda
from xnpy.backends.cuda import cublas_lt, declarations, launch, timing
from xnpy.backends.cuda.arguments import Struct
from xnpy.backends.cuda.generated import program_templates
from xnpy.backends.cuda.launch import Template, grid_of
from xnpy.backends.cuda.sources import sources

MADE_UP = b"""
constexpr int FIRST = 1, WIDE = 12, DERIVED = 2 * WIDE;
struct Pair {
    int64 low, high;  // a comment; with (brackets) and {braces}
};
struct Plan {
    const void* mask;
    INLINE int64 twice(int64 x) const { if (x) { return 2 * x; } return 0; }
    float64 scale;
    Pair pairs[3];
};
template <typename T> __global__ void __launch_bounds__(BLOCK, sizeof(T) < 8 ? 5 : 3)
    good(Either<true, T, bool>* dst, uint64 seed, Scalar<T> value, Plan plan) {}
template <typename T> __global__ void narrow(T* dst, int count) {}
template <typename T> __global__ void unnamed(T* dst, int64) {}
template <typename T> __global__ void reserved(T* from) {}
template <typename T> __global__ void struct_first(Pair pair, T* dst) {}
template <typename T> __global__ void no_struct(T* dst, Missing plan) {}
struct Long {
    int64 sizes[128];
};
template <typename T> __global__ void too_long(T* dst, Long plan) {}
struct Mixed {
    int64* pointer, number;
};
template <typename T> __global__ void mixed(Mixed plan) {}
"""


class NotingStream(DryStream):
    def __init__(self):
        super().__init__()
        self.launches = []

    def launch(self, function, arguments, grid):
        super().launch(function, arguments, grid)
        layout = getattr(function.pack_into, "__self__", None)
        self.launches.append((function.kernel.instance, layout and layout.format, arguments))


@pytest.fixture
def made_up(monkeypatch):
    """Gives a kernel of MADE_UP by name."""
    monkeypatch.setitem(sources(), "made_up.cu", MADE_UP)
    monkeypatch.setattr(launch, "templates", [])
    return lambda name: Template("made_up.cu", name, [("float16",), ("int32",)])


def test_arguments_are_laid_out_as_declared_in_whatever_order_they_come(made_up):
    stream, good, pair = NotingStream(), made_up("good"), Struct("made_up.cu", "Pair").of(high=7, low=6)
    plan = Struct("made_up.cu", "Plan").of(pairs=[pair], scale=0.5, mask=4)
    for dtype in ("float16", "int32"):
        good.launch(stream, (dtype,), grid_of(1), plan=plan, value=3, seed=2**64 - 1, dst=1)
    slots = (1, 2**64 - 1, 3, 4, 0.5, 6, 7, 0, 0, 0, 0)
    assert stream.launches == [("good<float16>", "qQdqdqqqqqq", slots), ("good<int32>", "qQqqdqqqqqq", slots)]


def test_a_wrong_name_or_instance_is_an_error(made_up):
    good, call = made_up("good"), (DryStream(), ("int32",), grid_of(1))
    with pytest.raises(TypeError, match=r"good\(\) missing .* 'plan'"):
        good.launch(*call, dst=1, seed=2, value=3)
    with pytest.raises(TypeError, match=r"good\(\) got an unexpected keyword argument 'sead'"):
        good.launch(*call, dst=1, sead=2, value=3, plan=())
    with pytest.raises(TypeError, match=r"Pair\(\) takes 0 positional"):
        Struct("made_up.cu", "Pair").of(1, 2)
    with pytest.raises(xnpy.DriverError, match=r"good has no instance for \('bool',\)"):
        good.launch(DryStream(), ("bool",), grid_of(1), dst=1, seed=2, value=3, plan=())


@pytest.mark.parametrize(
    ("kernel", "complaint"),
    [
        ("absent", "the kernel absent is not declared"),
        ("narrow", "count must be a pointer, int64, uint64, float64 or struct, got int"),
        ("unnamed", "cannot read the declaration 'int64'"),
        ("reserved", "'from' is a keyword"),
        ("struct_first", "only as its last parameter"),
        ("no_struct", "the struct Missing is not declared"),
        ("too_long", "take 129 slots"),
        ("mixed", r"cannot read the declaration 'int64\* pointer, number'"),
    ],
)
def test_a_declaration_that_cannot_be_laid_out_is_an_error(made_up, kernel, complaint):
    with pytest.raises(xnpy.DriverError, match=f"made_up.cu: .*{complaint}"):
        made_up(kernel).function(DryStream().device, ("int32",))


def test_only_a_literal_constant_can_be_read(made_up):
    assert [declarations.constant("made_up.cu", name) for name in ("FIRST", "WIDE")] == [1, 12]
    with pytest.raises(xnpy.DriverError, match="the constant DERIVED"):
        declarations.constant("made_up.cu", "DERIVED")


def test_calls_of_a_named_kernel_or_struct_give_the_declared_names():
    """This reads the source, so it also sees the branches that no case takes."""
    checked = 0
    for found in pkgutil.iter_modules(cuda.__path__):
        module = pkgutil.resolve_name(f"{cuda.__name__}.{found.name}")
        for call in ast.walk(ast.parse(inspect.getsource(module))):
            match call:
                case ast.Call(ast.Attribute(ast.Name(name), "launch" | "of"), _, keywords):
                    target, given = getattr(module, name, None), {each.arg for each in keywords}
                case _:
                    continue
            if isinstance(target, Template | Struct) and None not in given:
                is_struct, place = isinstance(target, Struct), (target.file, target.name)
                fields = declarations.members(*place) if is_struct else declarations.signature(*place).parameters
                assert given == {field.name for field in fields}, f"{found.name}.py:{call.lineno}"
                checked += 1
    assert checked > 30


def test_the_conformance_cases_pack_the_arguments_of_every_kernel(monkeypatch):
    """This sees the calls whose kernel is chosen at run time, and values of the wrong type."""
    monkeypatch.setattr(cublas_lt, "product_for", lambda *_: SimpleNamespace(run=None))
    stream = NotingStream()
    backend = dry_backend(stream)
    for case in conformance.select_cases():
        dry_run(backend, case)
    older = dry_backend(stream := NotingStream())
    stream.device.capability, stream.device.architecture, stream.launches = (8, 0), "sm_80", backend._stream.launches
    for case in (*conformance.select_cases("attention/bfloat16"), *conformance.select_cases("expert_gemm/bfloat16")):
        dry_run(older, case)
    launched = {instance.partition("<")[0] for instance, _, _ in stream.launches}
    # Only a graph and a profile launch those.
    assert {x.name for x in (*launch.templates, *program_templates)} - launched == {"forward_fault", "hold_stream"}


def test_the_stream_is_held_until_a_timed_launch_and_its_events_are_queued(monkeypatch):
    stream, word, seen = NotingStream(), ctypes.c_int64(7), []
    stream.timers, stream.handle = {}, 0
    stream.device.call = lambda name, *_: seen.append((name, word.value)) or ctypes.addressof(word)
    monkeypatch.setattr(timing, "Event", lambda *_, **__: SimpleNamespace(handle=0, seconds_since=lambda _: 2.0))
    seconds = timing.time_launches(stream, lambda: stream.timers.popitem()[1](lambda: seen.append("work")))
    assert seen[1:] == [("cuEventRecord", 0), "work", ("cuEventRecord", 0)] and seconds() == 2 and not stream.timers
    assert stream.launches == [("hold_stream<4000000>", "qq", (ctypes.addressof(word), word.value))] and word.value
