"""PyTorch as the peer, on the same device and the same values."""

import sys

import torch
from turns import seconds_each

import xnpy
from xnpy import Tensor


def to_torch(x: Tensor, device: str) -> torch.Tensor:
    wide = torch.from_numpy(xnpy.astype(x, x.dtype.compute, copy=False).numpy())
    return wide.to(device).to(getattr(torch, x.dtype.name))


def copy_rate(device: str, rounds: int) -> float:
    """The bytes that PyTorch's copy reads and writes in a second."""
    source = torch.randn(1 << 25 if device == "cpu" else 1 << 28, device=device)
    target, wait = torch.empty_like(source), torch.get_device_module(device).synchronize
    return float(2 * source.nbytes / seconds_each([lambda: target.copy_(source)], wait, rounds)[0])


class Peers:
    """A device, and PyTorch set up to run on it with the same threads and precision."""

    def __init__(self, backend: str, dtype: str) -> None:
        try:
            self.device, self.dtype = xnpy.backend(backend), xnpy.DType[dtype]
        except xnpy.XnpyError as error:
            sys.exit(str(error))
        self.gpu = self.device.name.startswith("cuda")
        self.peer = self.device.name if self.gpu else "cpu"
        torch.backends.cudnn.allow_tf32 = False
        torch.set_num_threads(getattr(self.device, "threads", torch.get_num_threads()))

    def wait(self) -> None:
        self.device.synchronize()
        if self.gpu:
            torch.cuda.synchronize(self.peer)
