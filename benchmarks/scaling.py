"""The Llama example at several thread counts, alone and beside a busy process: SmolLM2-135M's shapes, random weights.

python benchmarks/scaling.py --threads 1 2
"""

import argparse
import contextlib
import functools
import itertools
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "examples"))

import llama
from llama_sizes import MODELS
from turns import medians, rate

import xnpy
from parts import llama_config
from parts.checkpoint import Checkpoint
from parts.llama_model import Llama
from parts.sampling import Sampler
from xnpy import Tensor, nn
from xnpy.backends.cpu import CpuBackend

PREFILL, DECODE = 512, 64
CONFIG = MODELS["SmolLM2-135M"].settings() | {"model_type": "llama", "tie_word_embeddings": True}


class RandomWeights(Checkpoint):
    seeds = itertools.count()

    def _take(self, name: str, shape: tuple[int, ...]) -> nn.Weight:
        values: Tensor = xnpy.randn(shape, mean=float(len(shape) == 1), std=0.02, seed=next(self.seeds))
        return values


@contextlib.contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def tokens_per_s(model: Llama, threads: int, prefill: bool) -> float:
    CpuBackend().threads = threads
    tokens = llama.generate(model, list(range(PREFILL if prefill else 8)), 1 if prefill else DECODE + 1, Sampler(), ())
    first = rate(PREFILL, lambda: next(tokens))
    return first if prefill else rate(DECODE, lambda: list(tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, 2, CpuBackend().threads}))
    parser.add_argument("--quantize", choices=["q4_0", "q8_0"], help="(default: bfloat16)")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    dtype = xnpy.float32 if options.quantize else xnpy.bfloat16
    model = Llama(llama_config.from_transformers(CONFIG), RandomWeights({}, dtype, options.quantize))
    print(f"{CpuBackend().description}; {options.quantize or dtype}; tokens/s on {options.threads} threads")
    for company, context in (("alone", contextlib.nullcontext), ("beside a busy process", busy_process)):
        for phase in ("decode", "prefill"):
            trials = [functools.partial(tokens_per_s, model, count, phase == "prefill") for count in options.threads]
            with context():
                rates = medians(trials, options.rounds)
            print(f"{phase + ', ' + company:31}" + "".join(f"{each:8.0f}" for each in rates), flush=True)


if __name__ == "__main__":
    main()
