"""`nn.expert_linear`, against NumPy in float64."""

import numpy as np
import pytest
from compiled import no_warnings, replays, warmed
from drawn import assert_equal, without_the_host
from support import wide

import xnpy
from xnpy import nn

EXPERTS, OUT, IN = 5, 11, 64


def operands(device, shape, format=None):
    random = np.random.default_rng(0)
    x, weight = random.integers(-127, 128, shape), random.standard_normal((EXPERTS, OUT, IN))
    # Beside a quantized weight a backend may round each 32 values of x to int8, which leaves these as they are.
    x[..., ::32] = 127
    x, weight = (xnpy.asarray(np.float32(each), device=device) for each in (x / 64, weight))
    return x, xnpy.quantize(weight, format) if format else weight


def assert_product(found, x, weight, ids):
    plain = isinstance(weight, xnpy.Tensor)
    chosen = wide(weight if plain else weight.dequantize())[ids]
    expected = (chosen * wide(x[:, None, None] if x.ndim == 2 else x[:, :, None])).sum(-1)
    assert_equal(found, expected.astype(np.float32), 1e-4)


@pytest.mark.parametrize("format", [None, "q8_0", "mxfp4"])
@pytest.mark.parametrize("shared", [True, False], ids=["an input a token", "an input an expert"])
@pytest.mark.parametrize(("tokens", "dtype"), [(0, np.int64), (1, np.int64), (37, np.int32)])
def test_products(device, format, shared, tokens, dtype):
    x, weight = operands(device, (tokens, IN) if shared else (tokens, 3, IN), format)
    # One expert is idle, and some tokens name another twice.
    ids = np.random.default_rng(1).choice([0, 1, 3, 4], (tokens, 3)).astype(dtype)
    given = xnpy.asarray(ids, device=device)
    assert_product(without_the_host(device, lambda: nn.expert_linear(x, weight, given)), x, weight, ids)


def test_views(device):
    x, weight = operands(device, (6, OUT))
    x, weight, ids = x[::2], weight[1:].mT, np.array([[3, 0, 1], [2, 2, 0]])
    assert_product(nn.expert_linear(x, weight, xnpy.asarray(ids, device=device).T), x, weight, ids.T)


@no_warnings
def test_one_recording_serves_other_ids(device):
    (x, weight), ids = operands(device, (2, IN)), np.array([[4, 1], [2, 4]])
    fast = warmed(nn.expert_linear, x, weight, xnpy.asarray(ids * 0, device=device))
    assert_product(fast(x, weight, xnpy.asarray(ids, device=device)), x, weight, ids)
    assert replays(fast) == 2


@pytest.mark.parametrize("format", [None, "q8_0"])
@pytest.mark.parametrize("bad", [EXPERTS, -1, 2**32])
def test_a_bad_expert_is_reported(device, format, bad):
    (x, weight), ids = operands(device, (2, IN), format), np.array([[0, 1], [bad, 2]])
    with pytest.raises(xnpy.IndexRangeError, match=str(bad)):
        nn.expert_linear(x, weight, xnpy.asarray(ids, device=device)).numpy()
    ids[1, 0] = 4
    assert_product(nn.expert_linear(x, weight, xnpy.asarray(ids, device=device)), x, weight, ids)


def test_bad_arguments_are_refused(device):
    (x, weight), ids = operands(device, (2, 3, IN)), xnpy.zeros((2, 3), dtype=xnpy.int64, device=device)
    for error, name, *arguments in (
        (xnpy.ArgumentError, "x", x[..., :32], weight, ids),
        (xnpy.ArgumentError, "x", x, weight, ids[:, :2]),
        (xnpy.ArgumentError, "weight", x, weight[0], ids),
        (xnpy.ArgumentError, "ids", x, weight, ids[0]),
        (xnpy.DTypeError, "ids", x, weight, x[..., 0]),
    ):
        with pytest.raises(error, match=f"expert_linear: {name} must"):
            nn.expert_linear(*arguments)
