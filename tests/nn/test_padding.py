import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xnpy
from xnpy import nn
from xnpy.core import hooks

DATA = np.arange(2 * 4 * 5 * 6, dtype=np.int32).reshape(2, 4, 5, 6)


@pytest.mark.parametrize(
    ("mode", "in_numpy"), [("constant", "constant"), ("replicate", "edge"), ("reflect", "reflect")]
)
@pytest.mark.parametrize(
    "amounts", [(), (0, 0), (0, 3), (0, 0, 2, 1), (1, 2, 3, 0), (3, -1, -2, 2), (2, 1, 0, 0, 1, 3), (-2, -2, 1, 1)]
)
def test_any_axes_of_a_view_grow_or_shrink_at_once(device, mode, in_numpy, amounts):
    x = xnpy.flip(xnpy.asarray(DATA, device=device), axis=1).mT
    pairs = [(0, 0)] * (4 - len(amounts) // 2) + list(zip(amounts[-2::-2], amounts[::-2], strict=True))
    options = {"constant_values": 7} if mode == "constant" else {}
    grown = np.pad(x.numpy(), np.maximum(pairs, 0), in_numpy, **options)
    expected = grown[tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in pairs)]
    assert_array_equal(nn.pad(x, amounts, mode=mode, value=7).numpy(), expected, strict=True)


@pytest.mark.parametrize("mode", ["constant", "reflect"])
@pytest.mark.parametrize("amounts", [(2, 1), (1, 2, 3, 0)])
def test_channels_that_are_innermost_stay_so(device, mode, amounts):
    x = xnpy.permute_dims(xnpy.asarray(DATA, device=device), (0, 3, 1, 2))
    padded = nn.pad(x, amounts, mode=mode, value=7)
    assert xnpy.permute_dims(padded, (0, 2, 3, 1)).layout.is_contiguous
    assert_array_equal(padded.numpy(), nn.pad(x.copy(), amounts, mode=mode, value=7).numpy())


def test_an_empty_axis_gets_only_the_constant(device):
    assert nn.pad(xnpy.zeros((2, 0), device=device), (1, 1), value=3).tolist() == [[3, 3], [3, 3]]
    assert nn.pad(xnpy.zeros((0, 0), device=device), (1, 0, 0, 1), value=3).tolist() == [[3]]


def test_a_recording_gets_plain_copies_and_an_eager_call_is_one_op():
    x = xnpy.asarray(DATA, dtype=xnpy.float32, device="cpu")

    def framed(x):
        return xnpy.concat([nn.pad(x, (1, 1, 2, 2), mode="reflect")] * 5, axis=1)

    def ops_of(work):
        ops = []
        hooks.with_hook(lambda call: ops.append(call.method.op.name) or call.run(), work)
        return ops

    assert ops_of(lambda: framed(x)).count("assemble") == 2
    compiled = xnpy.compile(framed)
    for _ in range(3):
        assert_array_equal(compiled(x).numpy(), framed(x).numpy())
    assert "copy_strided" in compiled.explain() and "assemble" not in compiled.explain()
