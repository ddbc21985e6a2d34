import pytest
from support import ROOT

import xnpy
from xnpy import plugin


@pytest.fixture
def device_module(monkeypatch):
    pytest.importorskip("pyopencl")
    monkeypatch.syspath_prepend(ROOT / "examples/opencl_backend/src")
    from xnpy_opencl import device

    return device


def test_the_backend_declares_the_kinds_that_its_kernel_has(device_module):
    from xnpy_opencl import OpenClBackend

    assert OpenClBackend.unary_kinds == device_module.KINDS["unary"] == plugin.PRIMITIVE_UNARY_KINDS


@pytest.mark.parametrize(("op", "kind"), [("unary", "relu"), ("broadcast_binary", "pow"), ("compare", "add")])
def test_a_kind_that_a_kernel_lacks_is_an_error(device_module, op, kind):
    if not device_module.usable_devices():
        pytest.skip("needs an OpenCL device")
    with pytest.raises(xnpy.UnsupportedError, match=f"{op}: opencl has no function '{kind}'"):
        device_module.Device(0).launch(op, xnpy.float32, 1, kind)
