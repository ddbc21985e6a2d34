"""Complete a file of prompts, one on each line, with continuous batching over a paged cache.

python examples/serve.py --prompts prompts.txt --chat
"""

import argparse
import json
import sys
import time
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import llama
import numpy as np

import xnpy
from parts import program
from parts.lines import read_lines
from parts.llama_model import Llama
from parts.paged_model import PagedModel, page_bytes
from parts.program import ExampleError, in_range, printable
from parts.sampling import NO_TOKEN, Sampler
from parts.scheduler import Limits, Scheduler, pages_for
from parts.scores import not_finite

if TYPE_CHECKING:
    from parts.llama_text import Text

GIB = 2**30
STEPS_PER_READ = 8
"""A read-back leaves a GPU idle. Between two of them, the host schedules the next steps while the device works."""
SECONDS_PER_NOTE = 2.0


def is_gpu(model: Llama) -> bool:
    return model.device.name.startswith("cuda")


def can_allocate(device: xnpy.Backend, size: int) -> bool:
    try:
        xnpy.empty(size, dtype=xnpy.uint8, device=device)
    except MemoryError:
        return False
    finally:
        device.release_memory()
    return True


def limits_for(options: argparse.Namespace, model: Llama, prompts: Sequence[Sequence[int]]) -> Limits:
    """What the flags say, or else the device's defaults, but never more than these prompts can use."""
    batch, step_tokens, cache_bytes = (256, 2048, 32 * GIB) if is_gpu(model) else (32, 512, 2 * GIB)
    needs = sorted((pages_for(len(prompt), options.max_tokens, options.page_size) for prompt in prompts), reverse=True)
    step_tokens = min(options.step_tokens or step_tokens, sum(map(len, prompts)))
    batch, size = min(options.batch or batch, len(prompts), step_tokens), page_bytes(model, options.page_size)
    pages = min(options.pages or max(cache_bytes // size, needs[0]), sum(needs[:batch]))
    # Shrink the default cache until it fits, with 1 GiB left for a step's activations.
    while is_gpu(model) and not options.pages and pages > 1 and not can_allocate(model.device, pages * size + GIB):
        pages = pages * 7 // 8
    most_pages = max((need for need in needs if need <= pages), default=1)
    return Limits(pages, options.page_size, batch, step_tokens, most_pages)


def generate(
    paged: PagedModel, prompts: Sequence[Sequence[int]], seeds: Sequence[int], max_tokens: int, stop_ids: Container[int]
) -> Iterator[tuple[int, dict[int, list[int]]]]:
    """After each read-back, give the number of new tokens so far, and the tokens of the prompts that have just ended.

    A prompt's tokens include the one that ended it, which may be one of `stop_ids` or NO_TOKEN.
    """
    if not (prompts and max_tokens):
        yield 0, {request: [] for request in range(len(prompts))}
        return
    scheduler, seed_of, total = Scheduler(prompts, max_tokens, paged.limits), np.array(seeds, np.int64), 0
    unfinished: dict[int, list[int]] = {request: [] for request in range(len(prompts))}
    while scheduler.has_work:
        chosen: list[xnpy.Tensor] = []
        requests, ended = [], {}
        while scheduler.has_work and len(chosen) < (STEPS_PER_READ if paged.replay else 1):
            step = scheduler.next_step()
            requests += step.choosing.tolist()
            chosen.append(paged(step, seed_of[step.requests])[: len(step.choosing)])
        for request, token in zip(requests, xnpy.concat(chosen).tolist(), strict=True):
            # A request runs on until the host has seen its end, and those further tokens are dropped.
            if (tokens := unfinished.get(request)) is not None:
                tokens.append(token)
                total += 1
                if token == NO_TOKEN or token in stop_ids or len(tokens) == max_tokens:
                    ended[request] = unfinished.pop(request)
        scheduler.end(list(ended))
        yield total, ended


def note(message: str) -> None:
    if sys.stderr:
        print(printable(message), file=sys.stderr, flush=True)


class Results:
    """Prints in the file's order, each result as soon as those before it are there."""

    def __init__(self, lines: dict[int, str], options: argparse.Namespace) -> None:
        self.lines, self.options, self.unprinted = lines, options, sorted(lines, reverse=True)
        self.by_line: dict[int, dict[str, Any]] = {}

    def add(self, line: int, **result: object) -> None:
        self.by_line[line] = {"line": line, **result}
        if "error" in result:
            note(f"line {line}: {result['error']}")
        while not self.options.json and self.unprinted and self.unprinted[-1] in self.by_line:
            line = self.unprinted.pop()
            if (text := self.by_line[line].get("text")) is not None:
                print(printable(f"[line {line}]\n{'' if self.options.chat else self.lines[line]}{text}\n"), flush=True)


def prepare(
    options: argparse.Namespace, model: Llama, text: "Text", results: Results
) -> tuple[dict[int, list[int]], Limits]:
    """The prompts that can be completed, by line, and the limits for them. The others get an error as their result."""
    # Try the chat template once, so that a missing or broken one ends the program and does not fail each line.
    text.encode("a", chat=options.chat)
    prompts = {}
    for line, words in results.lines.items():
        try:
            prompts[line] = llama.encode(options, model.config, text, words)
        except ExampleError as error:
            results.add(line, error=str(error))
    limits = limits_for(options, model, list(prompts.values()) or [[0]])
    for line, prompt in list(prompts.items()):
        if (need := pages_for(len(prompt), options.max_tokens, limits.page_size)) > limits.pages:
            asked = f"the prompt's {len(prompts.pop(line))} tokens and --max-tokens {options.max_tokens}"
            results.add(line, error=f"{asked} need {need} pages, but the cache has {limits.pages} (see --pages)")
    return prompts, limits


def main(options: argparse.Namespace) -> None:
    results = Results(read_lines(options.prompts), options)
    model, text = llama.load(options)
    prompts, limits = prepare(options, model, text, results)
    mib = limits.pages * page_bytes(model, limits.page_size) / 2**20
    note(f"[{len(prompts)} prompts, up to {limits.batch} at once, in {limits.pages} pages of {mib:.0f} MiB in all]")
    sampler = Sampler(options.temperature, options.top_k, options.top_p, options.min_p)
    paged, lines = PagedModel(model, limits, sampler, replay=is_gpu(model)), list(prompts)
    seeds, stop_ids = [(options.seed + line - 1) % 2**63 for line in lines], () if options.ignore_eos else text.stop_ids
    start = noted = time.perf_counter()
    for total, ended in generate(paged, list(prompts.values()), seeds, options.max_tokens, stop_ids):
        for request, tokens in ended.items():
            line = lines[request]
            if NO_TOKEN in tokens:
                results.add(line, error=str(not_finite(f"the logits of new token {len(tokens)}", model.dtype)))
            else:
                results.add(line, text="".join(text.stream(prompts[line], tokens)), token_ids=tokens)
        now = time.perf_counter()
        rate, done = total / (now - start), len(results.by_line)
        if now - noted > SECONDS_PER_NOTE or done == len(results.lines):
            progress = f"{done} of {len(results.lines)} prompts, {total} new tokens"
            note(f"[{model.device.name}: {progress}, {rate:.1f} tokens/s]")
            noted = now
    if options.json:
        print(json.dumps({"results": [results.by_line[line] for line in results.lines], "tokens_per_s": rate}))
    if failed := sum("error" in result for result in results.by_line.values()):
        raise ExampleError(f"{failed} of {len(results.lines)} prompts could not be completed")


def page_size(text: str) -> int:
    if (size := int(text)) % 16 or not 16 <= size <= 4096:
        raise argparse.ArgumentTypeError("must be a multiple of 16, from 16 to 4096")
    return size


def add_limits(parser: argparse.ArgumentParser) -> None:
    count = in_range(int, 1)
    parser.add_argument("--batch", type=count, help="how many prompts run at once (default: 256 on a GPU, else 32)")
    parser.add_argument("--pages", type=count, help="of the cache (default: at most 32 GiB on a GPU, else 2 GiB)")
    parser.add_argument("--page-size", type=page_size, default=64, help="the tokens in a page (default: 64)")
    parser.add_argument("--step-tokens", type=count, help="the tokens in a step (default: 2048 on a GPU, else 512)")


def arguments() -> argparse.ArgumentParser:
    parser = llama.generation_arguments(__doc__)
    parser.add_argument("--prompts", type=Path, required=True, metavar="FILE", help="UTF-8, with a prompt on each line")
    add_limits(parser)
    return parser


if __name__ == "__main__":
    program.run(main, arguments())
