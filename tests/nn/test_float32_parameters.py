"""Half activations with float32 norm weights, tables and masks."""

import numpy as np
import pytest

import xnpy
from xnpy import nn
from xnpy.backends.numpy import NumpyBackend

HALVES = pytest.mark.parametrize("dtype", [xnpy.float16, xnpy.bfloat16])


def cached(x, p):
    caches = xnpy.zeros_like(x), xnpy.zeros_like(x)
    return xnpy.concat([nn.rope_and_cache(x, x, x, p(5, 4), p(5, 4), *caches), *caches])


CALLS = {
    "rms_norm": lambda x, p: nn.rms_norm(x, p(8)),
    "layer_norm": lambda x, p: nn.layer_norm(x, p(8), p(8)),
    "layer_norm without a bias": lambda x, p: nn.layer_norm(x, p(8)),
    "layer_norm without a weight": lambda x, p: nn.layer_norm(x, None, p(8)),
    "layer_norm with a half bias": lambda x, p: nn.layer_norm(x, p(8), x[0, 0, 0]),
    "add_rms_norm": lambda x, p: nn.add_rms_norm(x, x, p(8))[0],
    "group_norm": lambda x, p: nn.group_norm(x, 2, p(4), p(4)),
    "batch_norm": lambda x, p: nn.batch_norm(x, p(4), abs(p(4)), p(4), p(4)),
    "rope": lambda x, p: nn.rope(x, p(5, 4), p(5, 4)),
    "rope_i": lambda x, p: nn.rope(x, p(5, 4), p(5, 4), interleaved=True),
    "rope_and_cache": cached,
    "attention": lambda x, p: nn.attention(x, x, x, p(5, 5) - 70_000),
}


def result_of(name, device, dtype, parameters=xnpy.float32):
    random = np.random.default_rng(0)
    x = xnpy.asarray(random.integers(-64, 64, (2, 4, 5, 8)) / 64, dtype=dtype, device=device)
    return CALLS[name](x, lambda *shape: xnpy.asarray(random.normal(size=shape), dtype=parameters, device=device))


@HALVES
@pytest.mark.parametrize("name", CALLS)
def test_the_result_is_that_of_float32_in_the_activations_dtype(device, dtype, name):
    result, wanted = result_of(name, device, dtype), result_of(name, device, xnpy.float32).numpy()
    assert result.dtype is dtype
    # Attention may round its probabilities, and a score beside -70,000 keeps seven bits after the point.
    error = 0.02 if name == "attention" else 1e-6
    np.testing.assert_allclose(result.numpy().astype(np.float32), wanted, rtol=2.0**-dtype.precision, atol=error)


@pytest.mark.parametrize(("dtype", "parameters"), [(xnpy.float16, xnpy.bfloat16), (xnpy.float32, xnpy.float16)])
@pytest.mark.parametrize("name", CALLS)
def test_other_mixes_are_refused(name, dtype, parameters):
    with pytest.raises(xnpy.DTypeError, match="astype converts"):
        result_of(name, "numpy", dtype, parameters)


@pytest.mark.parametrize("op", ["rms_norm", "layer_norm", "rope", "rope_i", "attention"])
def test_an_override_that_does_not_declare_the_mix_gets_it_in_float32(op):
    seen = []

    def noting(self, *buffers, **options):
        seen.append({each.dtype for each in buffers if each is not None})
        getattr(NumpyBackend, op)(self, *buffers, **options)

    result = result_of(op, type("Released", (NumpyBackend,), {op: noting})(), xnpy.float16)
    assert seen == [{xnpy.float32}]
    assert result.tolist() == result_of(op, "numpy", xnpy.float16).tolist()
