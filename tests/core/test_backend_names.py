"""A backend's name, and the names that a plugin may use for itself."""

import xnpy
from xnpy.backends.numpy import NumpyBackend


def test_a_device_equals_its_name(device):
    class Numbered(NumpyBackend):
        name = "card:0"

    assert xnpy.ones(1, device=device).device == device.name and device != "card" and device in {device}
    assert [Numbered() == name for name in ("card", "card:0", "card:1", "cpu")] == [True, True, False, False]


def test_a_plugins_own_names_may_have_a_prefix():
    class Prefixed(NumpyBackend):
        cl_quantized_formats = my_unary_kinds = frozenset({"mine"})

        def cl_apply_causality_mask(self, dst, /, *, batch, queries, keys, offset=0):
            raise AssertionError

    assert xnpy.ones(1, device=Prefixed()).item() == 1
