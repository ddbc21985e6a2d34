"""What the conformance suite cannot see of the CUDA backend. These need a GPU."""

import ctypes
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import kernel_cases, output_of

import xnpy
from xnpy import conformance, nn
from xnpy.backends.cuda import (
    CudaBackend,
    convolution,
    convolution_ways,
    cublas_lt,
    cudnn,
    driver,
    gathered,
    graphs,
    im2col,
    scaled,
)
from xnpy.backends.cuda.cudnn import binding, engines


@pytest.fixture
def own(cuda):
    """An instance whose settings a test may change."""
    return CudaBackend()


@pytest.fixture
def with_cudnn(own):
    if cudnn.library() is None:
        pytest.skip(f"cuDNN is missing: {cudnn.HINT}")
    return own


def failures(backend, keyword):
    results = [conformance.run_case(backend, case) for case in kernel_cases(keyword)]
    assert results
    return [f"{result.id}: {result.detail}" for result in results if result.outcome != "passed"]


def test_ordinals(cuda):
    count = driver.start()
    assert xnpy.backend("cuda:0") is cuda and CudaBackend.is_available()
    for ordinal in range(count):
        x = xnpy.ones((2, 2), device=cuda).to_device(f"cuda:{ordinal}")
        assert (x.device.name, (x @ x + x).tolist()) == (f"cuda:{ordinal}", [[3, 3]] * 2)
    with pytest.raises(xnpy.BackendUnavailableError, match=f"there is no cuda:{count}"):
        xnpy.backend(f"cuda:{count}")


@pytest.mark.parametrize(
    ("dtype", "switch", "compute"), [(xnpy.float32, "f32", 77), (xnpy.float16, "f16", 64), (xnpy.bfloat16, "bf16", 68)]
)
def test_each_switch_reaches_cublas_and_only_for_its_dtype_and_instance(cuda, own, monkeypatch, dtype, switch, compute):
    x, cublas, seen = xnpy.ones((64, 64), dtype=dtype, device=own), own._stream.cublas, []
    x @ x
    gemm = cublas._gemm

    def watched(*arguments):
        mode = ctypes.c_int()
        cublas._library.cublasGetMathMode(cublas._handle, ctypes.byref(mode))
        seen.append((arguments[-2], mode.value))
        return gemm(*arguments)

    monkeypatch.setattr(cublas, "_gemm", watched)
    for name in ("f32", "f16", "bf16"):
        setattr(own, f"reduced_precision_{name}", name != switch)
    x @ x
    setattr(own, f"reduced_precision_{switch}", True)
    assert (x @ x)[0, 0].item() == 64
    x.to_device(cuda) @ x
    full = 69 if dtype is xnpy.float32 else 68, 16
    assert seen == [full, (compute, 0), full]


def test_the_switches_change_results(own):
    fine, ones = xnpy.full((512, 512), 1 + 2**-12, device=own), xnpy.ones((512, 512), device=own)
    # Each term is too small to move a float16 sum once that has grown.
    terms = xnpy.concat([ones * 4, xnpy.full((512, 4096), 2.0**-6, device=own)], axis=1)
    terms, columns = xnpy.astype(terms, xnpy.float16), xnpy.ones((4608, 512), dtype=xnpy.float16, device=own)
    assert ((fine @ ones)[0, 0].item(), (terms @ columns)[0, 0].item()) == (512.125, 2112)
    own.reduced_precision_f32 = own.reduced_precision_f16 = True
    assert (fine @ ones)[0, 0].item() == 512 and (terms @ columns)[0, 0].item() < 2112


@pytest.fixture
def choose_tiling(own, monkeypatch):
    """Takes a function from a plan and the gathering kernels' tilings to one of those, or to None."""
    own.conv_algorithm = "own"
    monkeypatch.setattr(convolution, "ways_of", convolution.ways_of.__wrapped__)

    def choose(pick):
        def best_for(device, plan, dtype, most_microseconds):
            tiling = pick(plan, gathered.tilings(device, dtype)) if gathered.fits(plan, dtype) else None
            return tiling and gathered.prepare(plan, tiling)

        monkeypatch.setattr(gathered, "best_for", best_for)

    return choose


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_convolutions_conform_with_every_tiling(own, choose_tiling, dtype):
    numbers, tried = {}, set()

    def in_turn(plan, tilings):
        tried.add(tiling := tilings[(numbers.setdefault(plan, len(numbers)) + shift) % len(tilings)])
        return tiling

    choose_tiling(in_turn)
    for shift in (0, 7, 13):  # noqa: B007 (in_turn reads it)
        assert failures(own, f"conv1d/{dtype}") + failures(own, f"conv2d/{dtype}") == []
    assert tried == set(gathered.tilings(own._stream.device, xnpy.DType[dtype]))


def test_own_convolutions_conform_when_cut_into_many_pieces(own, choose_tiling, monkeypatch):
    choose_tiling(lambda plan, tilings: None)
    monkeypatch.setattr(convolution_ways, "_FEW_TERMS", 0)
    monkeypatch.setattr(im2col, "SCRATCH_BYTES", 40_000)
    for op in ("conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d"):
        assert failures(own, f"{op}/bfloat16") == []


@pytest.mark.parametrize(("dtype", "scratch"), [("bfloat16", 40_000), ("float32", im2col.SCRATCH_BYTES)])
def test_transposed_convolutions_conform_when_their_input_is_unfolded(own, choose_tiling, monkeypatch, dtype, scratch):
    monkeypatch.setattr(convolution_ways, "_FEW_TERMS", 0)
    monkeypatch.setattr(im2col, "SCRATCH_BYTES", scratch)
    monkeypatch.setattr(im2col, "LEAST_SAVING", -math.inf)
    assert failures(own, f"conv_transpose1d/{dtype}") + failures(own, f"conv_transpose2d/{dtype}") == []


def test_attention_does_not_expand_a_repeated_misaligned_cache(cuda):
    q = xnpy.randn((512, 1, 16, 64), seed=0, dtype=xnpy.bfloat16, device=cuda)
    cache = xnpy.randn((4096, 65), seed=1, dtype=xnpy.bfloat16, device=cuda)[:, 1:]
    shared = xnpy.broadcast_to(cache, (512, 1, 4096, 64))
    cuda.release_memory()
    before = cuda.memory_stats().reserved
    got = nn.attention(q, shared, shared)
    assert cuda.memory_stats().reserved - before < shared.size // 2
    aligned = xnpy.broadcast_to(cache.copy(), shared.shape)
    np.testing.assert_array_equal(got.numpy(), nn.attention(q, aligned, aligned).numpy())


@pytest.mark.parametrize("lacking", [{"rows", "squares"}, {"rows", "squares", "none"}], ids=["scales", "bytes"])
def test_rounded_products_conform_where_the_library_lacks(own, monkeypatch, lacking):
    product_for = cublas_lt.product_for

    def declining(device, problem):
        return None if problem.scaling.name in lacking else product_for(device, problem)

    monkeypatch.setattr(cublas_lt, "product_for", declining)
    monkeypatch.setattr(scaled, "_in_bytes", scaled._in_bytes.__wrapped__)
    monkeypatch.setattr(scaled, "_PANEL_BYTES", 1)
    assert failures(own, "scaled_gemm/float16") == []


def test_cudnn_conforms_on_few_channels_too(with_cudnn):
    with_cudnn.conv_algorithm = "cudnn"
    assert failures(with_cudnn, "conv") == []


def test_cudnn_takes_strided_input_and_keeps_its_choice_and_a_handle_for_each_thread(with_cudnn, monkeypatch):
    calls, call, with_cudnn.conv_algorithm = [], binding.call, "cudnn"
    for module in (binding, engines):
        monkeypatch.setattr(module, "call", lambda *arguments: calls.append(arguments) or call(*arguments))
    x, w = xnpy.ones((1, 8, 13, 20), device=with_cudnn)[..., :11], xnpy.ones((9, 8, 3, 3), device=with_cudnn)
    together = threading.Barrier(2)

    def convolve(_):
        value = nn.conv2d(x, w)[0, 0, 0, 0].item()
        together.wait(60)
        return value

    nn.conv2d(x, w)
    assert [2080, 260, 20, 1] in [list(each[-1]) for each in calls if isinstance(each[-1], ctypes.Array)]
    calls.clear()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(convolve, range(2))) == [72, 72]
        names = [each[0] for each in calls]
    assert [names.count(name) for name in ("cudnnBackendExecute", "cudnnCreate", "cudnnBackendGetAttribute")] == [
        2,
        2,
        0,
    ]


def test_an_algorithm_can_be_named(with_cudnn):
    x, w = xnpy.randn((2, 8, 16, 16), seed=0, device=with_cudnn), xnpy.randn((8, 8, 3, 3), seed=1, device=with_cudnn)
    wanted = nn.conv2d(x, w).numpy()
    for with_cudnn.conv_algorithm in ("own", "implicit_gemm", "gemm", "fft", "winograd_nonfused"):
        np.testing.assert_allclose(nn.conv2d(x, w).numpy(), wanted, atol=1e-3)
    with pytest.raises(xnpy.UnsupportedError, match="winograd_nonfused"):
        nn.conv2d(x, w, stride=2)
    with pytest.raises(ValueError, match="conv_algorithm must be one of"):
        with_cudnn.conv_algorithm = "fastest"


@pytest.mark.whole_gpu
def test_running_out_of_memory_is_survivable(cuda):
    size, held = cuda._stream.device.memory // 3, []
    with pytest.raises(MemoryError, match=f"no room for {size + 15 & -16} bytes"):
        for _ in range(4):
            held.append(xnpy.empty(size, dtype=xnpy.uint8, device=cuda))
    held.clear()
    assert xnpy.sum(xnpy.ones(2 * size, dtype=xnpy.uint8, device=cuda)).item() == 2 * size
    with pytest.raises(MemoryError):
        # This also gives the pool's memory back, for the tests that run in other processes.
        held = [xnpy.empty(cuda._stream.device.memory - 64, dtype=xnpy.uint8, device=cuda)]


def test_the_hosts_context_is_left_alone_and_a_fork_gets_an_error(cuda):
    code = """
        import os, xnpy
        from xnpy.backends.cuda import CudaBackend, driver
        def in_child(work):
            if os.fork() == 0:
                try:
                    print(work(), flush=True)
                except xnpy.XnpyError as error:
                    print("forked" in str(error), flush=True)
                os._exit(0)
            os.wait()
        assert CudaBackend.is_available()
        in_child(lambda: xnpy.ones(1, device="cuda").item())
        x = xnpy.ones((2, 2), device="cuda")
        print((x @ x + x).tolist(), int(driver.call("cuCtxGetCurrent")), flush=True)
        in_child(lambda: x + x)
    """
    assert output_of(code, "-Wignore::DeprecationWarning").splitlines() == ["1.0", "[[3.0, 3.0], [3.0, 3.0]] 0", "True"]


@pytest.mark.parametrize("format", [None, "q8_0"])
def test_a_graph_loads_a_weight_early_only_if_it_did_not_write_it(cuda, monkeypatch, format):
    answers, is_settled = [], graphs.RecordingStream.is_settled
    monkeypatch.setattr(graphs.RecordingStream, "is_settled", lambda *a: answers.append(is_settled(*a)) or answers[-1])
    x, long, source = xnpy.ones((1, 64), device=cuda), xnpy.ones(1 << 26, device=cuda), xnpy.ones((8, 64), device=cuda)
    fixed, changing = (xnpy.quantize(source * 127, format) if format else source * 127 for _ in range(2))

    def step():
        fresh = source * xnpy.max(long)
        (changing.packed if format else changing)[...] = xnpy.quantize(fresh, format).packed if format else fresh
        # An op that writes a result would be called directly, outside the graph.
        return xnpy.stack([nn.linear(x, changing), nn.linear(x, fixed)])

    replay = xnpy.capture(step)
    assert answers == [False, True]
    for scale in (2, 4, 8):
        long[-1] = 127 * scale
        np.testing.assert_allclose(replay().numpy(), np.full((2, 1, 8), 127 * 64) * [[[scale]], [[1]]], 1e-5)
