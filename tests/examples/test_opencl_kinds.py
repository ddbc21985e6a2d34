import pytest

import xnpy
from xnpy import plugin


def test_the_backend_declares_the_kinds_that_its_kernel_has(opencl):
    from xnpy_opencl.device import KINDS

    assert opencl.unary_kinds == KINDS["unary"] == plugin.PRIMITIVE_UNARY_KINDS


@pytest.mark.parametrize(("op", "kind"), [("unary", "relu"), ("broadcast_binary", "pow"), ("compare", "add")])
def test_a_kind_that_a_kernel_lacks_is_an_error(opencl, op, kind):
    from xnpy_opencl.device import Device

    with pytest.raises(xnpy.UnsupportedError, match=f"{op}: opencl has no function '{kind}'"):
        Device(0).launch(op, xnpy.float32, 1, kind)
