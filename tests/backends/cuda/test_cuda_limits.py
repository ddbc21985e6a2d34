"""The CUDA backend at the limits of a card, and under settings that other hosts have. These need a GPU."""

import numpy as np
import pytest
from support import kernel_cases, output_of

import xnpy
from xnpy import conformance
from xnpy.backends.cuda import (
    CudaKernel,
    Writes,
    attention_ways,
    copies,
    gemm,
    hopper_attention,
    launch,
    reductions,
    rows,
    sorting,
)

BOTH_KINDS_OF_SHARED = """
__global__ void both(float* out, int last) {
    __shared__ volatile float fixed[4096];
    extern __shared__ volatile float more[];
    fixed[4095] = 1, more[last] = 2;
    *out += fixed[4095] + more[last];
}"""


def assert_conforms(cuda, *keywords):
    cases = [case for keyword in keywords for case in kernel_cases(keyword)]
    results = [conformance.run_case(cuda, case) for case in cases]
    assert len(cases) > 20 and [each.id for each in results if each.outcome is not conformance.Outcome.PASSED] == []


def test_a_hosts_kernel_gets_any_shared_memory_that_fits_in_any_order(cuda):
    kernel = CudaKernel(BOTH_KINDS_OF_SHARED, "both", [Writes(xnpy.float32), xnpy.int32])
    out, room = xnpy.zeros(1, device=cuda), cuda._stream.device.shared_memory - (16 << 10)

    def work(*sizes):
        for size in sizes:
            kernel.launch(cuda, out, size // 4 - 1, blocks=1, threads=1, shared_bytes=size)

    work(4, 40 << 10)
    step = xnpy.capture(lambda: work(room, 44 << 10))
    work(36 << 10), step()
    with pytest.raises(xnpy.ArgumentError, match=f"shared_bytes must be at most {room}"):
        work(room + 4)
    assert out.item() == 15


def test_work_that_needs_several_grids(cuda, monkeypatch):
    for module in (launch, gemm, copies):
        monkeypatch.setattr(module, "MOST_BLOCKS", 3)
    monkeypatch.setattr(gemm, "_as_matvec", gemm._as_matvec.__wrapped__)
    monkeypatch.setattr(reductions, "_grids", reductions._grids.__wrapped__)
    monkeypatch.setattr(sorting, "_steps", sorting._steps.__wrapped__)
    assert_conforms(cuda, *(f"{op}/float32" for op in ("reduce_max", "top_k", "attention", "gemm", "transpose")))
    assert_conforms(cuda, "attention/float16")


def test_attention_that_is_too_long_to_count_in_32_bits(cuda, monkeypatch):
    monkeypatch.setattr(hopper_attention, "_LONGEST", 200)
    monkeypatch.setattr(attention_ways, "choose", attention_ways.choose.__wrapped__)
    assert_conforms(cuda, "attention/bfloat16")


@pytest.mark.whole_gpu
def test_more_blocks_than_a_grid_holds(cuda):
    x = xnpy.ones((2**31 + 5, 2, 2), dtype=xnpy.uint8, device=cuda)
    x[-1, 1, 0] = 7
    largest = xnpy.max(x, axis=1)
    assert (xnpy.sum(largest).item(), largest[-1].tolist()) == (largest.size + 6, [7, 1])


@pytest.mark.parametrize("largest", [0, 1, 2, 7])
def test_rows_on_a_card_with_smaller_clusters(cuda, monkeypatch, largest):
    clusters, launch_with_options = set(), type(cuda._stream).launch_with_options

    def noting(stream, function, arguments, grid, starts_early):
        clusters.add(grid[-1])
        launch_with_options(stream, function, arguments, grid, starts_early)

    monkeypatch.setattr(type(cuda._stream), "launch_with_options", noting)
    monkeypatch.setattr(rows, "_largest_cluster", lambda *_: largest)
    assert_conforms(cuda, "softmax/float32", "layer_norm/bfloat16", "add_rms_norm/float32")
    assert max(clusters) <= max(largest, 1)


def test_float32_stays_float32_under_the_tf32_override(cuda):
    code = """
        import numpy as np, xnpy
        from xnpy import nn
        x = xnpy.randn((512, 512), seed=0, device="cuda")
        exact, results = x.numpy().astype(float) @ x.numpy(), [x @ x]
        for x.device.conv_algorithm in ("auto", "own"):
            results.append(nn.conv2d(xnpy.reshape(x, (1, 512, 16, 32)), x[..., None, None]))
        print(max(np.abs(each.numpy().reshape(512, 512) - exact).max() for each in results) / np.abs(exact).max())
    """
    assert float(output_of(code, NVIDIA_TF32_OVERRIDE=1)) < 1e-5


def test_auto_passes_over_a_card_that_nvrtc_does_not_know(cuda):
    code = """
        import pytest, xnpy
        from xnpy.backends.cuda import CudaBackend, compiler
        compiler.architectures = lambda: ["sm_70"]
        print(CudaBackend.is_available(), xnpy.backend("auto").name, CudaBackend.is_available())
        pytest.raises(xnpy.BackendUnavailableError, CudaBackend).match("newer NVRTC")
    """
    assert output_of(code) == "False cpu False"


def test_a_fork_is_told_that_another_library_has_used_cuda(cuda, torch):
    code = """
        import os, torch, xnpy
        torch.zeros(1, device="cuda")
        if os.fork() == 0:
            try:
                xnpy.ones(1, device="cuda")
            except xnpy.BackendUnavailableError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert "spawn" in output_of(code, "-Wignore::DeprecationWarning")


@pytest.mark.parametrize("blocks", [0, 1], ids=["idle", "busy"])
def test_an_array_may_change_as_soon_as_it_is_uploaded(cuda, blocks):
    busy = CudaKernel("__global__ void wait() { for (auto t = clock64(); clock64() - t < 1e8;); }", "wait", [])
    for count, uploads in ((1, 300), (4096, 5), (4097, 20), (2**20, 3)):
        array, tensors = np.empty(count, np.int32), []
        busy.launch(cuda, blocks=blocks, threads=1)
        for array[:] in range(uploads):
            tensors.append(xnpy.asarray(array, device=cuda))
        assert [np.unique(x.numpy()).tolist() for x in tensors] == [[i] for i in range(uploads)]
