"""examples/serve.py beside transformers' batched generation: greedy, with the same random weights and prompts.

python benchmarks/serving.py
python benchmarks/serving.py --backend cpu --model tiny --dtype float32 --prompts 16 --longest 64 --max-tokens 8

A rate is the new tokens over the time for all prompts, prefill included. `generate` gets padded batches of prompts
that are sorted by length, and `generate_batch` is transformers' continuous batching. Each way is given by its best run.
"""

import argparse
import functools
import gc
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parent.parent / "examples"))

import numpy as np
import serve
import torch
import transformers
from llama_sizes import MODELS
from turns import rate

import xnpy
from parts import llama_config
from parts.checkpoint import Checkpoint
from parts.llama_model import Llama
from parts.paged_model import PagedModel
from parts.sampling import Sampler

Tokens = list[list[int]]

WAYS = "xnpy", "generate", "generate_batch"


def their_model(options: argparse.Namespace) -> Any:
    config = transformers.LlamaConfig(
        **MODELS[options.model].settings(), max_position_embeddings=8192, eos_token_id=None
    )
    torch.manual_seed(0)
    with torch.device(options.backend):
        dtype = getattr(torch, options.dtype)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()  # type: ignore[no-untyped-call]


def check(theirs: Any, prompt: list[int], new: list[int]) -> None:
    """Rounding decides between close logits, so each of our tokens need only be about as good as transformers' best."""
    with torch.inference_mode():
        logits = theirs(torch.tensor([prompt + new[:-1]], device=theirs.device)).logits[0, -len(new) :].float()
    gap = float(((logits.max(1).values - logits[range(len(new)), new]) / logits.std(1)).max())
    # An arbitrary token lies about four standard deviations under the best.
    if not gap < 1:
        raise SystemExit(f"a token's logit is {gap:.2f} standard deviations under the best, so the times do not count")


def time_ours(options: argparse.Namespace, theirs: Any, prompts: Tokens) -> list[float]:
    weights = {name: xnpy.from_dlpack(value.detach()) for name, value in theirs.named_parameters()}
    config = llama_config.from_transformers(theirs.config.to_dict())
    model = Llama(config, Checkpoint(weights, xnpy.DType[options.dtype]))
    limits = serve.limits_for(options, model, prompts)
    paged, results = PagedModel(model, limits, Sampler(), replay=serve.is_gpu(model)), {}
    print(limits)

    def work() -> Tokens:
        for _, ended in serve.generate(paged, prompts, [0] * len(prompts), options.max_tokens, ()):
            results.update(ended)
        return list(results.values())

    # The first run compiles kernels and records the steps.
    rates = timed("xnpy", options, work, options.rounds + 1)
    for index in 0, len(prompts) // 2, len(prompts) - 1:
        check(theirs, prompts[index], results[index])
    if options.profile:
        with xnpy.profile() as profile:
            work()
        print(profile.table(rows=40))
    return rates


def in_padded_batches(theirs: Any, prompts: Tokens, max_tokens: int, size: int) -> Tokens:
    ordered, results = sorted(prompts, key=len, reverse=True), []
    for start in range(0, len(ordered), size):
        batch = ordered[start : start + size]
        ids = torch.tensor([[0] * (len(batch[0]) - len(each)) + each for each in batch], device=theirs.device)
        whole = theirs.generate(
            ids, attention_mask=ids != 0, max_new_tokens=max_tokens, do_sample=False, pad_token_id=0
        )
        results += whole[:, ids.shape[1] :].tolist()
    return results


def continuously(theirs: Any, prompts: Tokens, max_tokens: int) -> Tokens:
    settings: dict[str, Any] = {"max_new_tokens": max_tokens, "do_sample": False, "eos_token_id": -1, "pad_token_id": 0}
    config = transformers.GenerationConfig(**settings)  # type: ignore[no-untyped-call]
    # A manager that persists keeps its cache and its CUDA graphs for the next run, as ours does.
    results = theirs.generate_batch(prompts, config, progress_bar=False, persistent_manager=True)
    return [each.generated_tokens for each in results.values()]


def timed(name: str, options: argparse.Namespace, work: Callable[[], Tokens], runs: int) -> list[float]:
    def complete() -> None:
        if [len(each) for each in work()] != [options.max_tokens] * options.prompts:
            raise RuntimeError("some tokens are missing")

    rates = [rate(options.prompts * options.max_tokens, complete) for _ in range(runs)]
    print(f"{name}: {', '.join(f'{each:.0f}' for each in rates)} tokens/s", flush=True)
    return rates


def time_theirs(options: argparse.Namespace, theirs: Any, prompts: Tokens) -> dict[str, float]:
    ways, best = {}, {}
    if "generate" in options.ways:
        # cuDNN's attention makes a plan for each length of the keys, which takes longer than the step that it serves.
        torch.backends.cuda.enable_cudnn_sdp(False)
        in_padded_batches(theirs, prompts[:4], 4, 4)
        for size in options.sizes:
            work = functools.partial(in_padded_batches, theirs, prompts, options.max_tokens, size)
            ways[f"generate, {size} at once"] = work, options.rounds
    if "generate_batch" in options.ways:
        ways["generate_batch"] = (
            functools.partial(continuously, theirs, prompts, options.max_tokens),
            options.rounds + 1,
        )
    for name, (work, runs) in ways.items():
        torch.cuda.empty_cache()
        try:
            best[name] = max(timed(name, options, work, runs))
        except Exception as error:  # A large batch may not fit, and continuous batching does not run everywhere.
            print(f"{name} failed: {type(error).__name__}: {str(error)[:300]}", flush=True)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="Llama-3.1-8B", help="whose shapes to use")
    parser.add_argument("--backend", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--prompts", type=int, default=256)
    parser.add_argument("--shortest", type=int, default=32)
    parser.add_argument("--longest", type=int, default=1024)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--sizes", type=int, nargs="+", default=(64, 128, 256), help="of the batches for generate")
    parser.add_argument("--rounds", type=int, default=1, help="runs of each way, after any that warms up")
    parser.add_argument("--profile", action="store_true", help="show where xnpy's time goes")
    serve.add_limits(parser)
    options = parser.parse_args()
    device, theirs, random = xnpy.backend(options.backend), their_model(options), np.random.default_rng(0)
    sizes = random.integers(options.shortest, options.longest + 1, options.prompts)
    prompts = [random.integers(1, theirs.config.vocab_size, size).tolist() for size in sizes]
    print(f"{device.description}; torch {torch.__version__}; transformers {transformers.__version__}")
    print(f"{options.model}: {len(prompts)} prompts of {sizes.sum()} tokens in all, {options.max_tokens} new for each")
    ours = time_ours(options, theirs, prompts) if "xnpy" in options.ways else []
    gc.collect()
    device.release_memory()
    rates = time_theirs(options, theirs, prompts)
    if ours and rates:
        name, best = max(rates.items(), key=lambda each: each[1])
        print(f"{max(ours) / best:.2f}x the best of transformers ({name}); {ours[0] / best:.2f}x in the first run")


if __name__ == "__main__":
    main()
