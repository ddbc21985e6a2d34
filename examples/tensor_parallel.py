"""Generate text with a Llama whose layers are split over MPI ranks.

mpiexec -n 3 python examples/tensor_parallel.py --chat --prompt "Why is the sky blue?"
"""

# ruff: noqa: E402
import argparse
import contextlib
import io
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mpi4py import MPI

WORLD = MPI.COMM_WORLD
CORES = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
RANKS_ON_THESE_CORES = sum(bool(CORES & theirs) for theirs in WORLD.Split_type(MPI.COMM_TYPE_SHARED).allgather(CORES))
# BLAS reads this once, when NumPy is imported.
os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(CORES) // RANKS_ON_THESE_CORES)))

import llama

import xnpy
from parts import program
from parts.checkpoint import Checkpoint
from parts.llama_config import Config
from parts.llama_model import Llama
from parts.program import ExampleError
from parts.sampling import Sampler
from xnpy import QuantizedTensor, Tensor, nn
from xnpy.backends.cpu import CpuBackend

BLOCK = 32
"""A quantized row can be cut only between its blocks. Those that --quantize writes have this many values."""


def exchanged(x: Tensor, collective: Callable[[Any], None]) -> Tensor:
    """Run an in-place collective on a contiguous x. A device's x goes through the host, as MPI may not reach it."""
    if isinstance(x.device, CpuBackend):
        collective(x)
        return x
    staged = x.numpy()
    collective(staged)
    return xnpy.asarray(staged, device=x.device)


@dataclass(frozen=True, eq=False)
class SummedLinear(nn.Linear):
    """A layer of which each rank has some inputs, and so some terms of every output."""

    def __call__(self, x: Tensor) -> Tensor:
        # MPI has no half types.
        terms = xnpy.astype(nn.linear(x, self.weight), x.dtype.compute, copy=False)
        total = xnpy.astype(exchanged(terms, lambda each: WORLD.Allreduce(MPI.IN_PLACE, each)), x.dtype, copy=False)
        return total if self.bias is None else total + self.bias


class FirstRankSampler(Sampler):
    """All ranks take rank 0's token. If rounding made them choose differently, one could wait for ever.

    NO_TOKEN is shared like any id, so that all ranks stop at the same step.
    """

    def __call__(self, logits: Tensor, step: int | Tensor, seeds: Tensor | None = None) -> Tensor:
        return exchanged(super().__call__(logits, step, seeds), WORLD.Bcast)


def share(total: int, units: int) -> slice:
    """This rank's part of `total` entries, which are dealt out in `units` equal runs."""
    return slice(*(units * rank // WORLD.size * (total // units) for rank in (WORLD.rank, WORLD.rank + 1)))


def cut(weight: nn.Weight, rows: slice, columns: slice) -> nn.Weight:
    """A copy of part of a weight. A view would keep the whole weight alive."""
    if isinstance(weight, Tensor):
        return weight[rows, columns].copy()
    block = weight.block_values
    if columns.start % block or columns.stop % block:
        raise ExampleError(f"quantized weights cannot be split among {WORLD.size} ranks in whole blocks of {block}")
    block_bytes = weight.packed.shape[1] * block // weight.shape[1]
    start, stop = (column // block * block_bytes for column in (columns.start, columns.stop))
    return QuantizedTensor(weight.packed[rows, start:stop].copy(), weight.format)


class Shard(Checkpoint):
    """Hands out this rank's part of each layer: whole key heads with their query heads, and columns of the MLP."""

    def __init__(self, config: Config, whole: Checkpoint) -> None:
        if config.experts:
            raise ExampleError("this program does not split a mixture of experts; llama.py runs it in one process")
        super().__init__(whole.left, whole.dtype, whole.quantize)
        whole.left.clear()
        self.key_heads = config.kv_heads
        downs = [weight for name, weight in self.left.items() if "down_proj" in name and not self.quantize]
        block = max((weight.block_values for weight in downs if isinstance(weight, QuantizedTensor)), default=BLOCK)
        self.mlp_units = config.hidden if config.hidden % block else config.hidden // block
        if WORLD.size > (most := min(self.key_heads, self.mlp_units)):
            raise ExampleError(
                f"this model, with {config.kv_heads} key heads and {config.hidden} MLP columns, "
                f"splits over {most} ranks at most, not {WORLD.size}"
            )

    def linear(self, name: str, outputs: int, inputs: int, *, bias: bool) -> nn.Linear:
        whole = super().linear(name, outputs, inputs, bias=bias)
        units = self.mlp_units if ".mlp." in name else self.key_heads
        if name.endswith(("o_proj", "down_proj")):
            return SummedLinear(cut(whole.weight, slice(0, outputs), share(inputs, units)), whole.bias)
        rows = share(outputs, units)
        return nn.Linear(cut(whole.weight, rows, slice(0, inputs)), None if whole.bias is None else whole.bias[rows])


def main(options: argparse.Namespace) -> None:
    failure = None
    try:
        if isinstance(device := xnpy.backend(options.backend), CpuBackend) and "XNPY_NUM_THREADS" not in os.environ:
            device.threads = max(1, device.threads // RANKS_ON_THESE_CORES)
        prepared = llama.prepare(options, lambda config, whole: Llama(config, Shard(config, whole)))
    except program.FAILURES as error:
        failure = program.explain(error)
    # If one rank cannot start, all must hear of it, or the others would wait for it.
    if failures := [each for each in WORLD.allgather(failure) if each is not None]:
        raise ExampleError(failures[0])
    with contextlib.ExitStack() as silence:
        if WORLD.rank:
            silence.enter_context(contextlib.redirect_stdout(io.StringIO()))
            silence.enter_context(contextlib.redirect_stderr(io.StringIO()))
        # A replay cannot hold the collectives.
        llama.complete(options, *prepared, FirstRankSampler, compile=False)


def main_or_abort(options: argparse.Namespace) -> None:
    """Abort all ranks on a failure that only this one sees, since the others would wait in a collective for ever."""
    try:
        main(options)
    except ExampleError:
        raise
    except program.FAILURES as error:
        print(program.printable(f"rank {WORLD.rank}: {program.explain(error)}"), file=sys.stderr, flush=True)
        WORLD.Abort(2)
    except BaseException:
        print(program.printable(traceback.format_exc()), file=sys.stderr, flush=True)
        WORLD.Abort(1)


if __name__ == "__main__":
    program.run(main_or_abort, llama.arguments(__doc__))
