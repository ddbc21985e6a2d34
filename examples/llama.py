"""Generate text with a Llama, Mistral, Mixtral, Qwen or Gemma 2, from a hub id, a transformers folder or a GGUF file.

python examples/llama.py --chat --prompt "Why is the sky blue?"
"""

import argparse
import itertools
import json
import sys
import time
from collections.abc import Callable, Container, Iterator
from typing import TYPE_CHECKING

import xnpy
from parts import llama_model, program
from parts.checkpoint import LARGEST_QUANTIZED, Checkpoint
from parts.llama_config import Config
from parts.llama_model import Llama
from parts.program import ExampleError, in_range, printable
from parts.sampling import NO_TOKEN, Sampler
from parts.scores import not_finite

if TYPE_CHECKING:
    from parts.llama_text import Text

PREFILL_STEPS = 512
"""A long prompt goes through the model in pieces, which bounds the memory for activations."""
WARM_UP_STEPS = 3
STEPS_PER_READ = 16
"""A GPU idles from a read-back until the next step arrives, so it is given several steps at a time."""


def replaying(step: Callable[[], None], device: xnpy.Backend) -> Callable[[], None]:
    """A function that replays `step`. Making it may run `step`, so reset the state afterwards."""
    if device.name == "cpu":
        # `compile` checks in each call that the model is unchanged. On the CPU that costs more than fusing saves.
        return xnpy.capture(step)
    fast = xnpy.compile(step)
    for _ in range(WARM_UP_STEPS):
        fast()
    return fast


def generate(
    model: Llama, prompt: list[int], max_tokens: int, sampler: Sampler, stop_ids: Container[int], compile: bool = True
) -> Iterator[int]:
    """Set up the cache and the replay now, and return an iterator over the new tokens. A stop token is the last."""
    end = len(prompt) + max_tokens
    state, ids = model.start(end), xnpy.asarray([prompt], device=model.device)
    places = xnpy.arange(end, device=model.device)
    chosen, token = xnpy.zeros_like(places), xnpy.zeros((1, 1), dtype=xnpy.int64, device=model.device)

    def choose(hidden: xnpy.Tensor) -> None:
        choice = sampler(model.logits(hidden[:, -1]), state.lengths)
        chosen[...] = xnpy.where(places == state.lengths, choice, chosen)
        # The next step may run before the host has seen a NO_TOKEN, so it needs a valid id.
        token[0] = xnpy.maximum(choice, 0)

    def advance() -> None:
        choose(model.hidden(token, state))

    step = replaying(advance, model.device) if compile and max_tokens > WARM_UP_STEPS else advance
    queued = STEPS_PER_READ if model.device.name.startswith("cuda") else 1
    state.lengths[...] = 0

    def tokens() -> Iterator[int]:
        for start in range(0, len(prompt), PREFILL_STEPS):
            hidden = model.hidden(ids[:, start : start + PREFILL_STEPS], state)
        for start, stop in itertools.pairwise([len(prompt), *range(len(prompt) + 1, end, queued), end]):
            for at in range(start, stop):
                step() if at > len(prompt) else choose(hidden)
            for count, each in enumerate(chosen[start:stop].tolist(), start - len(prompt) + 1):
                if each == NO_TOKEN:
                    raise not_finite(f"the logits of new token {count}", model.dtype)
                yield each
                if each in stop_ids:
                    return

    return tokens()


def load(options: argparse.Namespace, build: Callable[[Config, Checkpoint], Llama] = Llama) -> tuple[Llama, "Text"]:
    """The model and its tokenizer."""
    from parts import llama_text

    device, path = xnpy.backend(options.backend), program.locate(options.model)
    model, metadata = llama_model.load(path, device, xnpy.DType[options.dtype], options.quantize, build)
    return model, llama_text.from_transformers(path) if metadata is None else llama_text.from_gguf(metadata)


def encode(options: argparse.Namespace, config: Config, text: "Text", words: str) -> list[int]:
    """The tokens of a prompt, if the model can complete it."""
    prompt = text.encode(program.as_text(words, "the prompt"), chat=options.chat)
    if not prompt:
        raise ExampleError("the prompt is empty, and this model adds no first token of its own")
    if max(prompt) >= config.vocabulary:
        raise ExampleError(f"the tokenizer gives token {max(prompt)}, but the model has only {config.vocabulary}")
    if len(prompt) + options.max_tokens > config.context:
        raise ExampleError(
            f"the prompt's {len(prompt)} tokens and --max-tokens {options.max_tokens} "
            f"exceed the model's context of {config.context}"
        )
    return prompt


def prepare(
    options: argparse.Namespace, build: Callable[[Config, Checkpoint], Llama] = Llama
) -> tuple[Llama, "Text", list[int]]:
    """The model, its tokenizer and the encoded prompt."""
    model, text = load(options, build)
    return model, text, encode(options, model.config, text, options.prompt)


def shown(opening: str, pieces: Iterator[str]) -> Iterator[str]:
    """Print the pieces as they pass, after `opening`. The line is ended even if generating fails."""
    try:
        for piece in pieces:
            # The opening waits for the first piece, or messages about compiling would land within the text.
            print(printable(opening + piece), end="", flush=True)
            opening = ""
            yield piece
    finally:
        print(flush=True)


def complete(
    options: argparse.Namespace,
    model: Llama,
    text: "Text",
    prompt: list[int],
    sampling: type[Sampler] = Sampler,
    compile: bool = True,
) -> None:
    """Generate, and print the text and the rates."""
    sampler = sampling(options.temperature, options.top_k, options.top_p, options.min_p, options.seed)
    generated = generate(
        model, prompt, options.max_tokens, sampler, () if options.ignore_eos else text.stop_ids, compile
    )
    tokens: list[int] = []
    times = [time.perf_counter()]

    def timed() -> Iterator[int]:
        for token in generated:
            times.append(time.perf_counter())
            tokens.append(token)
            yield token

    pieces = text.stream(prompt, timed())
    whole = "".join(pieces if options.json else shown("" if options.chat else options.prompt, pieces))
    prefill = len(prompt) / (times[1] - times[0]) if tokens else 0.0
    decode = (len(tokens) - 1) / (times[-1] - times[1]) if len(tokens) > 1 else 0.0
    if options.json:
        rates = {"prefill_tokens_per_s": prefill, "decode_tokens_per_s": decode}
        print(json.dumps({"text": whole, "token_ids": tokens, **rates}))
    else:
        print(f"[{model.device.name}: prefill {prefill:.1f} tokens/s, decode {decode:.1f} tokens/s]", file=sys.stderr)


def main(options: argparse.Namespace) -> None:
    complete(options, *prepare(options))


def generation_arguments(description: str | None) -> argparse.ArgumentParser:
    """The flags that serve.py has too."""
    parser = program.parser_for(description, "HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chat", action="store_true", help="wrap the prompt in the model's chat template")
    parser.add_argument(
        "--max-tokens", type=in_range(int, 0), default=128, help="how many new tokens at most (default: 128)"
    )
    parser.add_argument("--ignore-eos", action="store_true", help="go on past the end-of-text token")
    parser.add_argument("--temperature", type=in_range(float, 0), default=0.0, help="0, the default, is greedy")
    parser.add_argument(
        "--top-k", type=in_range(int, 0), default=0, help="sample among this many tokens (default: all)"
    )
    parser.add_argument("--top-p", type=in_range(float, 0, 1), default=1.0, help="sample within this much probability")
    parser.add_argument(
        "--min-p",
        type=in_range(float, 0, 1),
        default=0.0,
        help="drop tokens under this share of the best one's probability",
    )
    parser.add_argument("--seed", type=in_range(int, 0), default=0, help="for sampling (default: 0)")
    parser.add_argument("--quantize", choices=list(LARGEST_QUANTIZED), help="quantize the matrices while loading")
    return parser


def arguments(description: str | None = __doc__) -> argparse.ArgumentParser:
    parser = generation_arguments(description)
    parser.add_argument("--prompt", default="Once upon a time", help="completed as it stands, unless --chat is given")
    return parser


if __name__ == "__main__":
    program.run(main, arguments())
