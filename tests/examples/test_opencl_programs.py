import numpy as np
import pytest
from compiled import warmed
from plain_models import text, xnpy_library

import xnpy
from xnpy import nn


def origins(work):
    with xnpy.profile() as profile:
        work()
    return [call.origin for call in profile.calls if call.op == "run_program"]


def test_a_compiled_encoder_has_its_norms_softmax_and_gelu_in_programs(opencl):
    def encoder(device):
        return text.bert(xnpy_library(device, xnpy.float32), batch=2, tokens=5, depth=1, width=16, head_dim=8)

    (model, inputs), (reference, its_inputs) = encoder(opencl), encoder(xnpy.backend("numpy"))
    fast = warmed(model, *inputs)
    np.testing.assert_allclose(fast(*inputs).numpy(), reference(*its_inputs).numpy(), rtol=1e-4, atol=1e-5)
    with xnpy.profile() as profile:
        fast(*inputs)
    ops = {call.op for call in profile.calls}
    assert ops <= {"run_program", "gemm", "gather", "copy_strided", "broadcast_binary"}
    assert set(origins(lambda: fast(*inputs))) == {"own"}


@pytest.mark.parametrize(
    ("dtype", "function", "origin"),
    [
        (xnpy.float32, nn.log_softmax, "own"),
        (xnpy.float32, lambda x: xnpy.var(x, axis=1), "own"),
        (xnpy.float16, nn.log_softmax, "composed"),
        (xnpy.float32, lambda x: xnpy.var(x, axis=(0, 2)), "composed"),
        (xnpy.float32, lambda x: xnpy.clip(x[::2, ::2, ::2, ::2, ::2], 0, 1), "composed"),
    ],
)
def test_what_the_kernel_cannot_do_goes_to_the_default(opencl, dtype, function, origin):
    values = np.random.default_rng(0).standard_normal((3,) * 5).astype(dtype.numpy)
    x, wanted = xnpy.asarray(values, device=opencl), function(xnpy.asarray(values, device="numpy"))
    assert origins(lambda: function(x)) == [origin]
    np.testing.assert_allclose(function(x).numpy(), wanted.numpy(), rtol=1e-3 if dtype.is_half else 1e-5)


def test_one_kernel_serves_every_shape_and_number(opencl):
    from xnpy_opencl.programs import _kernel

    _kernel.cache_clear()
    for size in (1, 127, 128, 129, 1000):
        clipped = xnpy.clip(xnpy.arange(float(size), device=opencl), 0, size // 2)
        assert clipped.tolist() == [min(i, size // 2) for i in range(size)]
    assert _kernel.cache_info().misses == 1 and _kernel.cache_info().maxsize
