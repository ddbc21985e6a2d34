"""The kernels of a decoding step, which load some operands while the kernels before them still run."""

import copy

import numpy as np
import pytest
from dry_cuda import DryDevice
from support import kernel_cases

import xnpy
from xnpy import conformance, nn
from xnpy.backends.cuda import compiler, fused_matvec


def matvec_cases():
    cases = [case for case in kernel_cases("fused_product/") if not case.raises]
    return [case for case in cases if fused_matvec.as_matvec(DryDevice(), case.options["plan"])]


def close(found, wanted):
    found, wanted = (xnpy.astype(each, xnpy.float32).numpy() for each in (found, wanted))
    return np.linalg.norm(found - wanted) < 0.02 * np.linalg.norm(wanted)


@pytest.mark.parametrize("capability", [(7, 5), (8, 9)])
def test_cards_without_a_copy_engine_decline_the_fused_matvec(capability):
    device, cases = DryDevice(), matvec_cases()
    device.capability = capability
    assert cases and not any(fused_matvec.as_matvec(device, case.options["plan"]) for case in cases)


def test_the_fused_matvec_needs_no_help_from_the_driver_on_cards_without_multicast(nvrtc):
    plan = next(case.options["plan"] for case in matvec_cases() if "add-rms-norm" in case.id)
    instance = fused_matvec.instance_for(plan, fused_matvec.as_matvec(DryDevice(), plan), -1)
    file, name, source = fused_matvec._KERNEL.text_of(instance)
    assert b"__cuda_syscall" not in compiler.compile_instances(file, [name], "sm_120", source).cubin


def test_the_fused_matvec_conforms_when_one_small_sm_takes_all_rows(cuda, monkeypatch):
    """Rings then wrap around, and the rows take several rounds."""
    small, prepared = copy.copy(cuda._stream.device), fused_matvec._prepared
    small.processors, small.shared_memory = 1, min(small.shared_memory, 99 << 10)
    monkeypatch.setattr(fused_matvec, "_prepared", lambda _, *rest: prepared(small, *rest))
    results = [conformance.run_case(cuda, case) for case in matvec_cases()]
    assert len(results) > 40 and [each.id for each in results if each.outcome != "passed"] == []


@pytest.mark.parametrize("width", [576, 2048, 3584])
def test_a_chain_of_matvecs_is_right_and_repeatable_though_it_writes_one_matrix(cuda, width):
    def drawn(*shape):
        return xnpy.randn(shape, seed=sum(shape), dtype=xnpy.bfloat16, device=cuda) * shape[-1] ** -0.5

    first, second, x = drawn(8 * width, width), drawn(width, 4 * width), drawn(1, width)

    def layers():
        y = x
        for turn in range(4):
            both = nn.linear(nn.rms_norm(y), first)
            y = y + nn.linear(nn.silu(both[:, : 4 * width]) * both[:, 4 * width :], -second if turn % 2 else second)
        return y

    fast = xnpy.compile(layers)
    wanted, _, replayed, *again = (fast() for _ in range(8))
    assert close(replayed, wanted) and all(xnpy.all(each == replayed) for each in again)


@pytest.mark.parametrize("dim", [64, 128])
def test_attention_uses_lengths_and_positions_that_the_kernel_before_it_writes(cuda, dim):
    q, k, v, cos, sin, keys, values = (
        xnpy.randn(shape, seed=seed, dtype=xnpy.bfloat16, device=cuda)
        for seed, shape in enumerate([*[(1, 2, 1, dim)] * 3, *[(1500, dim // 2)] * 2, *[(1, 2, 1500, dim)] * 2])
    )
    wanted_position, position, end = (xnpy.zeros(1, dtype=xnpy.int64, device=cuda) for _ in range(3))
    slow = xnpy.zeros(1 << 22, dtype=xnpy.int64, device=cuda)

    def step():
        position[...] = wanted_position + xnpy.sum(slow)
        end[...] = position + 1
        return nn.attention(nn.rope_and_cache(q, k, v, cos, sin, keys, values, pos=position), keys, values, kv_len=end)

    replay = xnpy.capture(step)
    for at in (1499, 3, 700, 0, 31, 1100):
        wanted_position[...] = at
        assert xnpy.all(replay() == step())
