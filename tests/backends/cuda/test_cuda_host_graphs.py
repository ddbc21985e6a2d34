"""The CUDA backend while the host program captures a CUDA graph of its own. These need a GPU."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xnpy
from xnpy import nn
from xnpy.backends.cuda import CudaBackend, CudaKernel, channels_last, generated, programs


@contextlib.contextmanager
def host_capture(torch, stream=None):
    """Afterwards the graph must hold the host's two steps."""
    count, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        count.add_(1)
        yield
        count.add_(1)
    graph.replay()
    assert count.item() == 2


def used_backend(torch):
    backend = CudaBackend(stream=torch.cuda.Stream())
    x = xnpy.ones((1, 8, 64, 64), device=backend)
    return x @ x, nn.conv2d(x, x[..., :3, :3] * xnpy.ones(1, device="cuda")), xnpy.capture(lambda y: y @ y, x)


def convolved(backend):
    """With enough channels for cuDNN."""
    x = xnpy.ones((64, 64, 9, 9), dtype=xnpy.bfloat16, device=backend)
    return nn.conv2d(x, x[..., :3, :3])


def exported(torch, x):
    torch.from_dlpack(x)
    return x


def launched_kernel(cuda):
    kernel = CudaKernel("__global__ void nothing() {}", "nothing", [])
    kernel.launch(cuda, blocks=1, threads=1)
    return kernel


def compiled_function(cuda):
    """It alone keeps its generated kernels loaded."""
    x, weight = (xnpy.ones(shape, dtype=xnpy.bfloat16, device=cuda) for shape in ((2, 128, 9, 9), (128, 128, 3, 3)))
    fast = xnpy.compile(lambda: nn.softmax(nn.conv2d(nn.relu(nn.conv2d(x, weight[..., :1, :1])), weight) * 0.5))
    for _ in range(3):
        fast()
    for cache in (programs._prepared, programs._laid_out, channels_last._prepared, generated._function_for):
        cache.cache_clear()
    return fast


THINGS = {
    "a tensor": lambda torch, cuda: xnpy.ones(1 << 20, device=cuda),
    "an export": lambda torch, cuda: exported(torch, xnpy.ones(1 << 27, device=cuda)),
    "an import": lambda torch, cuda: xnpy.from_dlpack(torch.ones(9, device="cuda")),
    "an exported import": lambda torch, cuda: exported(torch, xnpy.from_dlpack(torch.ones(9, device="cuda"))),
    "a backend": lambda torch, cuda: used_backend(torch),
    "cuDNN's handle and plans": lambda torch, cuda: convolved(CudaBackend(stream=torch.cuda.Stream())),
    "an event": lambda torch, cuda: cuda.record_event(),
    "a kernel": lambda torch, cuda: launched_kernel(cuda),
    "a compiled function": lambda torch, cuda: compiled_function(cuda),
}


@pytest.mark.parametrize("name", THINGS)
def test_anything_may_be_dropped(cuda, torch, name):
    held = [THINGS[name](torch, cuda)]
    # One of PyTorch's own graphs may be among the garbage of earlier tests, and dropping that ends a capture.
    gc.collect()
    with host_capture(torch):
        held.clear()
        gc.collect()
        assert xnpy.ones(1 << 19, device=cuda)[0].item() == 1


def test_another_thread_may_do_anything(cuda, torch):
    def work():
        x = xnpy.asarray(np.ones((1500, 1500), np.float32), device=cuda)
        with pytest.raises(IndexError):
            xnpy.take(x, xnpy.asarray([1500], device=cuda), axis=0).numpy()
        results = x @ x, nn.conv2d(x[None, None], x[None, None, :2, :2]), xnpy.capture(lambda y: y @ y + 1, x)(x)
        launched_kernel(cuda), cuda.release_memory(), cuda.memory_stats(), cuda.record_event().synchronize()
        return [each.numpy().max() for each in results]

    exported(torch, xnpy.ones(9, device=cuda))
    with host_capture(torch):
        for _ in range(2):
            with ThreadPoolExecutor(1) as thread:
                assert thread.submit(work).result() == [1500, 4, 1501]


def test_ops_on_the_captured_stream_are_refused_and_others_keep_out_of_it(cuda, torch):
    stream = torch.cuda.Stream()
    backend, ours = CudaBackend(stream=stream), xnpy.ones((8, 8), device=cuda)
    x, large = xnpy.ones((8, 8), device=backend) * ours, [xnpy.empty(1 << 20, device=backend)]
    step = xnpy.capture(lambda: x.__iadd__(1).ndim)
    with host_capture(torch, stream):
        large.clear()
        for use in (
            lambda: x.__iadd__(1),
            lambda: x @ x,
            lambda: xnpy.empty(1 << 20, device=backend),
            lambda: xnpy.asarray([1], device=backend),
            lambda: torch.from_dlpack(ours),
            step,
            x.numpy,
        ):
            with pytest.raises(xnpy.CaptureError, match="another library"):
                use()
        cuda.release_memory()
        assert xnpy.sum(ours + x).item() == 128
    assert xnpy.sum(x).item() == 64


def test_an_import_from_within_the_capture_is_refused(cuda, torch):
    theirs, refusals = torch.ones(4, device="cuda"), []
    # The producer has tied our stream to its graph by then, so ending that capture may fail too.
    with contextlib.suppress(RuntimeError), torch.cuda.stream(torch.cuda.Stream()), host_capture(torch):
        try:
            xnpy.from_dlpack(theirs)
        except xnpy.CaptureError as error:
            refusals.append(error)
    assert refusals and (xnpy.from_dlpack(theirs) + 1).tolist() == [2] * 4
