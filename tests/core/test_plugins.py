"""The seam between xnpy and a plugin: finding it, checking its class, and guarding its code."""

import functools
import inspect
import re
import sys

import numpy as np
import pytest
from support import output_of
from typing_extensions import override

import xnpy
from xnpy import Backend, plugin
from xnpy.backends.numpy import NumpyBackend
from xnpy.cli import info, main
from xnpy.core import registry
from xnpy.core.rules import OPS

WORKING = """
import xnpy
from xnpy.backends.numpy import NumpyBackend

class Device(NumpyBackend):
    name = "device"
"""

# The source of a plugin whose entry point names `Device`, and a part of the error that it must get.
BROKEN = {
    "missing_driver": ("import a_driver_that_is_missing", "No module named 'a_driver_that_is_missing'"),
    "bad_syntax": ("def", "SyntaxError"),
    "exits": ("raise SystemExit('no licence')", "SystemExit: no licence"),
    "no_class": ("", "has no attribute 'Device'"),
    "no_backend": ("class Device: pass", "must name a subclass of Backend"),
    "incomplete": ("import xnpy\nclass Device(xnpy.Backend): pass", "alloc_uninit"),
    "misspelt": (WORKING + "    def softmx(self, dst, src, /, *, rows, cols): pass", "did you mean softmax?"),
    "bad_constructor": (WORKING + "    def __init__(self): raise OSError('bus error')", "OSError: bus error"),
    "gives_reason": (WORKING + "    def __init__(self): raise xnpy.BackendUnavailableError('no card')", "no card"),
    "unavailable": (WORKING + "    is_available = classmethod(lambda cls: False)", "not available on this machine"),
    "bad_name": (WORKING + "    name = property(lambda self: 1 / 0)", "ZeroDivisionError"),
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a plugin in a temporary folder look like the only kind that is installed."""
    import importlib.metadata

    def entry_points(group):
        found = importlib.metadata.distributions(path=[str(tmp_path)])
        return [entry for distribution in found for entry in distribution.entry_points.select(group=group)]

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(importlib.metadata, "entry_points", entry_points)
    monkeypatch.setattr(registry, "_by_name", {})
    modules = []

    def install(name, source, target="{}:Device"):
        module = f"plugin_{len(modules)}"
        modules.append(module)
        (tmp_path / f"{module}.py").write_text(source)
        metadata = tmp_path / f"{module}-1.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(f"[xnpy.backends]\n{name} = {target.format(module)}\n")
        importlib.invalidate_caches()
        return module

    yield install
    for module in modules:
        sys.modules.pop(module, None)


def listed(capsys):
    assert main(["info"]) == 0
    return dict(re.findall(r"^(\S+)  +(.*)$", capsys.readouterr().out, re.MULTILINE))


@pytest.mark.parametrize("target", ["{}:Device", "{} : Device [extra]", "{}:Outer.Inner"])
def test_an_entry_point_names_a_backend(install, target):
    module = install("good", WORKING + "class Outer: Inner = Device", target)
    assert xnpy.backend_names() == ["cpu", "cuda", "numpy", "good"]
    assert module not in sys.modules
    assert xnpy.backend("good") is xnpy.backend("good") is xnpy.backend(f"{module}:Device")
    assert (xnpy.ones(2, device="good") + 1).tolist() == [2, 2]


def test_an_ordinal_goes_to_the_constructor(install):
    install("many", WORKING + "    def __init__(self, ordinal=0): self.name = f'many:{ordinal}'")
    install("single", WORKING)
    assert xnpy.backend("many:1").name == "many:1"
    assert xnpy.backend("many") is xnpy.backend("many:0")
    with pytest.raises(xnpy.BackendUnavailableError, match="takes no ordinal"):
        xnpy.backend("single:1")


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_plugin_raises_one_error_and_harms_no_other(install, name):
    source, message = BROKEN[name]
    install(name, source)
    install("good", WORKING)
    with pytest.raises(xnpy.BackendUnavailableError, match=re.escape(message)):
        xnpy.backend(name)
    assert xnpy.ones(1, device="good").item() == xnpy.ones(1, device="numpy").item() == 1


def test_info_lists_each_broken_plugin_with_its_error(install, capsys):
    broken = {
        **BROKEN,
        "dies": ("import os; os._exit(3)", "crashed as it loaded: exit status 3"),
        "bad_description": (WORKING + "    description = property(lambda self: 1 / 0)", "division by zero"),
    }
    for name, (source, _) in broken.items():
        install(name, source)
    install("working", WORKING + "print('a banner')")
    statuses = listed(capsys)
    for name, (_, message) in broken.items():
        assert statuses[name].startswith("not available: ")
        assert message in statuses[name]
    assert statuses["working"] == "available: Device"
    assert statuses["numpy"].startswith("available")


def test_info_outlasts_a_plugin_that_hangs(install, capsys, monkeypatch):
    monkeypatch.setattr(info, "_LOAD_SECONDS", 0.5)
    install("hangs", "import time; time.sleep(60)")
    assert "did not load within 0.5 s" in listed(capsys)["hangs"]


def test_an_entry_point_must_name_a_class(install):
    install("module_only", WORKING, "{}")
    with pytest.raises(xnpy.BackendUnavailableError, match="must name a class as module:Class"):
        xnpy.backend("module_only")


def test_a_name_that_two_plugins_claim_is_refused(install):
    first, second = install("twice", WORKING), install("twice", WORKING)
    with pytest.raises(xnpy.BackendUnavailableError, match=f"claimed by {first}:Device and {second}:Device"):
        xnpy.backend("twice")
    assert type(xnpy.backend(f"{second}:Device")).__module__ == second


def test_a_plugin_cannot_take_a_built_in_name(install, capsys):
    module = install("numpy", WORKING)
    assert type(xnpy.backend("numpy")) is NumpyBackend
    assert main(["info"]) == 0
    assert f"{module}:Device is ignored" in capsys.readouterr().out


def softmax_like():
    return lambda self, dst, src, /, *, rows, cols: None


async def asynchronous(self, dst, src, /, *, rows, cols):
    pass


def generator(self, dst, src, /, *, rows, cols):
    yield


@pytest.mark.parametrize("in_mixin", [False, True])
@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"soft_max": softmax_like()}, "soft_max overrides nothing in Backend; did you mean softmax?"),
        ({"rmsnorm": override(lambda self: None)}, "did you mean rms_norm?"),
        ({"zzz": override(lambda self: None)}, "zzz overrides nothing in Backend."),
        ({"unary_kind": frozenset({"exp"})}, "did you mean unary_kinds?"),
        ({"softmax": lambda self, dst, src, n, d: None}, "(self, dst, src, /, *, rows, cols), got (self, dst, src, n"),
        ({"softmax": lambda self, dst, src, *, rows, cols, axis: None}, "got (self, dst, src, *, rows, cols, axis)"),
        ({"softmax": staticmethod(softmax_like())}, "got a staticmethod"),
        ({"softmax": None}, "got a NoneType"),
        ({"softmax": asynchronous}, "got an async function"),
        ({"softmax": generator}, "got a generator function"),
        ({"synchronize": lambda self, stream: None}, "synchronize must be a plain method that takes (self)"),
        ({"name": lambda self: "device"}, "name must be a property"),
        ({"is_available": lambda self: True}, "is_available must be a classmethod"),
        ({"dtypes": {xnpy.float32}}, "dtypes must not lack bool, uint8 or int64"),
        ({"dtypes": {"float32"}}, "dtypes must be a set drawn from xnpy.bool"),
        ({"unary_kinds": ("cos",)}, "unary_kinds must be a set, got a tuple"),
        ({"unary_kinds": {"gelu"}}, "unary_kinds must be a set drawn from 'cos'"),
        ({"quantized_formats": ["q4_0"]}, "quantized_formats must be a set"),
    ],
)
def test_a_wrong_member_fails_at_class_creation(members, message, in_mixin):
    bases, members = ((type("Mixin", (), members), NumpyBackend), {}) if in_mixin else ((NumpyBackend,), members)
    with pytest.raises(xnpy.BackendDefinitionError, match=re.escape(message)):
        type("Device", bases, members)


def test_a_mixin_that_the_defaults_would_hide_is_refused():
    mixin = type("Kernels", (), {"softmax": softmax_like()})
    with pytest.raises(xnpy.BackendDefinitionError, match="put Kernels before Backend"):
        type("Device", (NumpyBackend, mixin), {})


def test_helpers_and_freer_signatures_are_allowed():
    class Device(NumpyBackend):
        def _softmax(self, dst, src, /, *, rows, cols):
            self.fill(dst, value=7, count=rows * cols)

        def softmax_kernel_source(self):
            return ""

        def softmax(self, out, x, block=256, **sizes):
            self._softmax(out, x, **sizes)

    assert xnpy.nn.softmax(xnpy.ones(2, device=Device())).tolist() == [7, 7]


class Recorder:
    def softmax(self, dst, src, /, *, rows, cols):
        self.calls.append((rows, cols))


class Direct(NumpyBackend):
    softmax = Recorder.softmax


class Mixed(Recorder, NumpyBackend):
    pass


class Inherited(Mixed):
    pass


class Decorated(NumpyBackend):
    @functools.wraps(Backend.softmax)
    def softmax(self, dst, src, /, *, rows, cols):
        self.calls.append((rows, cols))


@pytest.mark.parametrize("cls", [Direct, Mixed, Inherited, Decorated])
def test_the_rule_runs_before_a_plugins_code(cls):
    device = cls()
    device.calls = []
    x = device.alloc_uninit(xnpy.float32, count=8)
    for error, src, rows in [
        (xnpy.ArgumentError, x, 5),
        (xnpy.ArgumentError, x, -1),
        (xnpy.ArgumentError, device.slice(x, offset=1, count=7), 2),
        (xnpy.DTypeError, device.alloc_uninit(xnpy.int64, count=8), 2),
        (xnpy.DeviceMismatchError, NumpyBackend().alloc_uninit(xnpy.float32, count=8), 2),
    ]:
        with pytest.raises(error, match=r"^softmax: "):
            device.softmax(x, src, rows=rows, cols=2)
    device.softmax(x, x, rows=0, cols=2)
    assert device.calls == []
    device.softmax(x, x, rows=np.int32(4), cols=2)
    assert device.calls == [(4, 2)]
    assert type(device.calls[0][0]) is int


def test_rules_and_class_checks_hold_without_asserts():
    code = f"""
{WORKING}
    def fill(self, dst, /, *, value, count): print("reached")

device = Device()
for mistake in (
    lambda: device.fill(device.alloc_uninit(xnpy.float32, count=1), value=0, count=2),
    lambda: type("Wrong", (Device,), dict(fill=lambda self: None)),
):
    try:
        mistake()
    except xnpy.XnpyError as error:
        print(type(error).__name__)
"""
    assert output_of(code, "-O").split() == ["ArgumentError", "BackendDefinitionError"]


def test_every_op_of_the_protocol_has_a_rule():
    methods = {name: member for name, member in vars(Backend).items() if inspect.isfunction(member)}
    takes_buffers = {name for name, method in methods.items() if "S" in method.__annotations__.values()}
    assert "softmax" in takes_buffers
    hooks_for_sharing = {"adopt", "borrow", "lend"}
    assert {name for name in takes_buffers if not name.startswith("_")} - OPS.keys() == hooks_for_sharing


class Narrow(NumpyBackend):
    dtypes = Backend.dtypes
    unary_kinds = plugin.PRIMITIVE_UNARY_KINDS - {"erf"}
    quantized_formats = frozenset({"q8_0"})

    def __init__(self):
        self.seen = []

    def unary(self, dst, src, /, *, kind, count, parameter=0.0):
        self.seen.append(kind)
        super().unary(dst, src, kind=kind, count=count, parameter=parameter)

    def quantize(self, dst, src, /, *, format, count):
        self.seen.append(format)
        super().quantize(dst, src, format=format, count=count)


def test_an_undeclared_dtype_is_unsupported():
    device = Narrow()
    with pytest.raises(xnpy.UnsupportedError, match="must be bool, uint8, int64 or float32, got float16"):
        xnpy.astype(xnpy.ones(2, device=device), xnpy.float16)
    with pytest.raises(xnpy.UnsupportedError, match="got float64"):
        device.from_numpy(np.ones(2))


def test_an_undeclared_kind_is_composed_or_unsupported():
    device = Narrow()
    x = xnpy.zeros(1, device=device)
    assert xnpy.nn.sigmoid(x).item() == 0.5
    with pytest.raises(xnpy.UnsupportedError, match="got erf"):
        xnpy.erf(x)
    assert device.seen == ["exp"]


def test_an_undeclared_format_goes_to_the_default():
    device = Narrow()
    x = xnpy.arange(-16, 16, dtype=xnpy.float32, device=device)
    weight = xnpy.reshape(x, (1, 32))
    assert xnpy.quantize(weight, "q4_0").tobytes().hex() == "0040809191a2a2b3b3c4c4d5d5e6e6f7f7f8"
    xnpy.quantize(weight, "q8_0")
    assert device.seen == ["q8_0"]


def test_the_numpy_backend_writes_the_abstract_members_and_no_others():
    assert len(Backend.__abstractmethods__) <= 18
    overridden = {name for name in vars(NumpyBackend) if not name.startswith("_") and hasattr(Backend, name)}
    assert overridden - {"dtypes"} == Backend.__abstractmethods__


def test_a_missing_member_is_named_on_construction():
    members = {name: vars(NumpyBackend)[name] for name in Backend.__abstractmethods__ - {"gemm"}}
    with pytest.raises(TypeError, match=r"abstract method '?gemm"):
        type("Device", (Backend,), members)()


def test_only_a_subclass_is_a_backend_by_any_test():
    members = {name: getattr(NumpyBackend, name) for name in dir(NumpyBackend) if not name.startswith("_")}
    duck = type("Duck", (), members)
    registered = Backend.register(type("Registered", (), members))
    for cls in (duck, registered):
        assert not issubclass(cls, Backend) and not isinstance(cls(), Backend)
        with pytest.raises(xnpy.DTypeError, match="Backend subclass"):
            xnpy.backend(cls())
    assert isinstance(ours := NumpyBackend(), Backend) and xnpy.backend(ours) is ours
