"""Which calls reach an override: those with options that it declares, and that it does not decline."""

import functools
import re

import numpy as np
import pytest

import xnpy
from xnpy import Backend, nn, plugin
from xnpy.backends.numpy import NumpyBackend
from xnpy.core.rules import OPS


class Noting(NumpyBackend):
    def __init__(self):
        self.seen = []

    def softmax(self, dst, src, /, *, rows, cols):
        self.seen.append("parent")
        super().softmax(dst, src, rows=rows, cols=cols)

    def conv2d(self, dst, src, weight, bias=None, /, *, plan):
        self.seen.append(plan.padding)
        super().conv2d(dst, src, weight, bias, plan=plan)


class ShortRows:
    @np.errstate(all="ignore")
    @plugin.accepts(when=lambda backend, dst, cols: cols <= backend.widest and dst.dtype is xnpy.float32)
    def softmax(self, dst, src, /, *, rows, cols):
        self.seen.append(cols)
        self.fill(dst, value=1 / cols, count=rows * cols)


class Declining(ShortRows, Noting):
    widest = 4

    @plugin.accepts(options=["far_flung"])
    def conv2d(self, dst, src, weight, bias=None, /, *, plan):
        self.seen.append("declared")
        super().conv2d(dst, src, weight, bias, plan=plan)


@pytest.mark.parametrize("is_captured", [False, True])
def test_a_declined_call_goes_to_the_code_that_was_overridden(is_captured):
    device = Declining()
    for x in (
        xnpy.ones(4, device=device),
        xnpy.ones(8, device=device),
        xnpy.ones(2, dtype=xnpy.float64, device=device),
    ):
        softmax = xnpy.capture(nn.softmax, x) if is_captured else nn.softmax
        assert softmax(x).tolist() == [1 / x.size] * x.size
    assert device.seen == [4, "parent", "parent"]


def padded_by(padding, device):
    x = xnpy.full((1, 1, 1, 1), 3.0, device=device)
    return nn.conv2d(x, x, padding=padding, stride=padding).tolist()


def test_an_option_reaches_only_an_override_that_declares_it():
    old, new, wanted = Noting(), Declining(), [[[[0, 0, 0], [0, 9, 0], [0, 0, 0]]]]
    assert padded_by(1, old) == padded_by(2**40, old) == padded_by(2**40, new) == wanted
    assert (old.seen, new.seen) == ([(1, 1)], ["declared"])


def test_a_later_option_passes_an_older_plugin_by(monkeypatch):
    monkeypatch.setitem(OPS, "softmax", OPS["softmax"]._replace(options={"wide": lambda cols: cols > 2}))

    class Older(NumpyBackend):
        def softmax(self, dst, src, /, *, rows, cols):
            self.fill(dst, value=7, count=rows * cols)

    assert [nn.softmax(xnpy.ones(n, device=Older())).tolist()[0] for n in (2, 4)] == [7, 0.25]


def test_a_wrapper_of_an_override_does_not_inherit_its_options():
    class Wrapped(Declining):
        @functools.wraps(Declining.conv2d)
        def conv2d(self, *arguments, **keywords):
            raise AssertionError("this override declares nothing")

    assert padded_by(2**40, device := Wrapped())[0][0][1] == [0, 9, 0] and device.seen == ["declared"]


@pytest.mark.parametrize(
    ("op", "declaration", "message"),
    [
        ("conv2d", {"options": ["far"]}, "Device.conv2d accepts 'far'; the op's options are: 'far_flung'"),
        ("softmax", {"options": "far_flung"}, "accepts 'far_flung'; the op's options are: none"),
        ("softmax", {"when": lambda columns: True}, "parameters are among backend, dst, src, rows, cols"),
        ("softmax", {"when": lambda *anything: True}, "must be a plain function"),
        ("softmax", {"when": True}, "must be a plain function"),
        ("gemm", {"when": lambda plan: True}, "Device.gemm cannot decline calls, as there is no default"),
    ],
)
def test_a_wrong_declaration_fails_at_class_creation(op, declaration, message):
    override = plugin.accepts(**declaration)(lambda self, *arguments, **keywords: None)
    with pytest.raises(xnpy.BackendDefinitionError, match=re.escape(message)):
        type("Device", (Backend,), {op: override})
