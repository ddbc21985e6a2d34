"""Run examples/llama.py beside llama.cpp, on the same GGUF files and as many threads. Perplexity is checked first.

CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python
PYTHONPATH=examples python benchmarks/against_llama_cpp.py
"""

import argparse
import functools
import itertools
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, TypeAlias

import llama
import llama_cpp
import numpy as np
import numpy.typing as npt
from to_gguf import convert, seeded
from turns import medians, rate

import xnpy
from parts import program
from parts.sampling import Sampler
from xnpy.backends.cpu import CpuBackend

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEEDED = {
    "seeded-768": {"layers": 12, "width": 768, "hidden": 2048, "kv_heads": 4},
    "seeded-2048": {"layers": 6, "width": 2048, "hidden": 8192, "kv_heads": 8},
}
"""SmolLM2's width of 576 is no whole number of 256-value blocks, so its mixes fall back to other formats.

These widths are. The second has the layers of Llama-3.2-1B.
"""
MODELS = ("SmolLM2", *SEEDED)
KINDS = ("BF16", "Q8_0", "Q6_K", "Q4_K_M", "Q4_0")
TEXT = " ".join(topics["objects"].split() + topics["execmodel"].split())
"""From Python's language reference."""
PREFILL, DECODE, SHORT_PROMPT = 512, 128, 8

Generate: TypeAlias = Callable[[list[int], int], Iterator[int]]

# A child's peak starts at its parent's, so the parent must be small.
_PRINT_PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def peak_memory(arguments: list[str]) -> int:
    """The most bytes that the example holds in a process of its own."""
    command = [sys.executable, "-c", _PRINT_PEAK, sys.executable, str(llama.__file__), "--json", *arguments]
    return int(subprocess.check_output(command)) * (1 if sys.platform == "darwin" else 1024)


def perplexity(logits: npt.NDArray[Any], ids: list[int]) -> float:
    rows = (row.astype(np.float64) for row in logits[: len(ids) - 1])
    losses = [
        np.log(np.exp(row - row.max()).sum()) + row.max() - row[id] for row, id in zip(rows, ids[1:], strict=True)
    ]
    return math.exp(np.mean(losses))


def gguf_file(folder: Path, model: str, kind: str) -> Path:
    """Written once. A quantized one is what llama.cpp's own quantizer makes of the bfloat16 one."""
    path = folder / f"{model}-{kind}.gguf"
    if path.exists():
        return path
    part = path.with_suffix(".part")
    if kind != "BF16":
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if llama_cpp.llama_model_quantize(bytes(gguf_file(folder, model, "BF16")), bytes(part), settings):
            raise SystemExit(f"llama.cpp could not write {path}")
    elif model in SEEDED:
        seeded(program.locate(MODEL), part, kind, **SEEDED[model])
    else:
        convert(program.locate(MODEL), part, kind)
    return part.rename(path)


def open_peer(path: Path, threads: int, **options: bool) -> Any:
    sizes = {"n_ctx": PREFILL + DECODE, "n_batch": PREFILL, "n_ubatch": PREFILL}
    return llama_cpp.Llama(str(path), n_threads=threads, n_threads_batch=threads, verbose=False, **sizes, **options)


def peer_generate(peer: Any, prompt: list[int], count: int) -> Iterator[int]:
    """Greedy, without the bindings' sampler, so that only llama.cpp's own work is timed."""
    peer.reset()
    for _ in range(count):
        peer.eval(prompt)
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(peer.ctx, -1), (peer.n_vocab(),))
        prompt = [int(logits.argmax())]
        yield prompt[0]


def prefill_rate(generate: Generate, ids: list[int]) -> float:
    return rate(PREFILL, lambda: next(generate(ids, 1)))


def decode_rate(generate: Generate, ids: list[int]) -> float:
    tokens = generate(ids[:SHORT_PROMPT], DECODE + 1)
    next(tokens)
    return rate(DECODE, lambda: list(tokens))


def measure(path: Path, kind: str, threads: int, rounds: int) -> dict[str, Any]:
    dtype = "bfloat16" if kind == "BF16" else "float32"
    arguments = ["--backend", "cpu", "--model", str(path), "--dtype", dtype, "--ignore-eos"]
    model, text, _ = llama.prepare(llama.arguments().parse_args(arguments))
    ids = text.encode(TEXT, chat=False)[:PREFILL]
    logits = model.logits(model.hidden(xnpy.asarray([ids]), model.start(PREFILL)))
    scorer = open_peer(path, threads, logits_all=True)
    scorer.eval(ids)
    ours, theirs = perplexity(xnpy.astype(logits[0], xnpy.float32).numpy(), ids), perplexity(scorer.scores, ids)
    if not abs(ours / theirs - 1) < 0.02:
        raise SystemExit(f"{path.stem}: the perplexity is {ours:.2f}, and llama.cpp's {theirs:.2f}; nothing was timed")
    result: dict[str, Any] = {"file": path.stem, "perplexity": {"xnpy": ours, "llama.cpp": theirs}}
    # Which of llama.cpp's two attentions is faster depends on the work, so the better one counts.
    generators: list[Generate] = [
        lambda prompt, count: llama.generate(model, prompt, count, Sampler(), ()),
        *(functools.partial(peer_generate, open_peer(path, threads, flash_attn=flash)) for flash in (False, True)),
    ]
    for name, trial in (("decode", decode_rate), ("prefill", prefill_rate)):
        ours, *peers = medians([functools.partial(trial, generate, ids) for generate in generators], rounds)
        result[name] = {"xnpy": ours, "llama.cpp": max(peers)}
    # The first run may compile kernels, which takes memory of its own.
    peak = [peak_memory([*arguments, "--max-tokens", str(count)]) for count in (4, DECODE)][-1]
    return {**result, "file_bytes": path.stat().st_size, "peak_bytes": peak}


def line(result: dict[str, Any]) -> str:
    pairs = ((result[name]["xnpy"], result[name]["llama.cpp"]) for name in ("decode", "prefill", "perplexity"))
    cells = "".join(f"{ours:8.1f} {theirs:7.1f} {ours / theirs:6.3f}x" for ours, theirs in pairs)
    return f"{result['file']:19}{cells}{(result['peak_bytes'] - result['file_bytes']) / 1e6:14.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", action="append", choices=MODELS, help="only this model; may repeat")
    parser.add_argument(
        "--kind", action="append", help=f"a mix of llama.cpp's; may repeat (default: {' '.join(KINDS)})"
    )
    parser.add_argument("--files", type=Path, metavar="FOLDER", help="keep the GGUF files here, and reuse them")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, metavar="FILE")
    options, cpu, results = parser.parse_args(), CpuBackend(), []
    print(f"{cpu.description}; llama-cpp-python {llama_cpp.__version__}; xnpy, llama.cpp and their ratio")
    print(f"{'':19}{'decode, tokens/s':>24}{'prefill, tokens/s':>24}{'perplexity':>24}{'peak over file':>17}")
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.files or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        for model, kind in itertools.product(options.model or MODELS, options.kind or KINDS):
            results.append(measure(gguf_file(folder, model, kind), kind, cpu.threads, options.rounds))
            print(line(results[-1]), flush=True)
    if options.json:
        header = {"device": cpu.description, "llama-cpp-python": llama_cpp.__version__}
        options.json.write_text(json.dumps({**header, "results": results}, indent=1))


if __name__ == "__main__":
    main()
