"""Decoding beside transformers, eager and with its compiled static cache: batch 1, bfloat16, random weights.

python benchmarks/decode.py
"""

import argparse
import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.append(str(Path(__file__).parent.parent / "examples"))

import llama
import torch
import transformers
from llama_sizes import MODELS
from peers import copy_rate

import xnpy
from parts import llama_config
from parts.checkpoint import Checkpoint
from parts.llama_model import Llama
from parts.sampling import Sampler

PROMPT, NEW_TOKENS = list(range(100, 132)), 128


class Race:
    """One model on both sides, with the same weights."""

    def __init__(self, name: str) -> None:
        config = transformers.LlamaConfig(**MODELS[name].settings(), tie_word_embeddings=True, eos_token_id=None)
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.theirs: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()  # type: ignore[no-untyped-call]
        weights = {key: xnpy.from_dlpack(value.detach()) for key, value in self.theirs.named_parameters()}
        self.bytes = sum(2 * each.size for each in weights.values())
        self.ours = Llama(llama_config.from_transformers(config.to_dict()), Checkpoint(weights, xnpy.bfloat16))
        self.ids = torch.tensor([PROMPT], device="cuda")
        self.runners: dict[str, Callable[[], float]] = {
            "xnpy": self._our_rate,
            "xnpy, token by token": mock.patch.object(llama, "STEPS_PER_READ", 1)(self._our_rate),
            "eager": self._their_rate,
            "compiled": functools.partial(self._their_rate, cache_implementation="static"),
        }
        self._check()

    def _check(self) -> None:
        """The last token goes through a replayed step, as those that are timed do."""
        model, ids, state = self.ours, xnpy.from_dlpack(self.ids), self.ours.start(len(PROMPT))
        model.hidden(ids[:, :-1], state)
        step = xnpy.compile(lambda: model.logits(model.hidden(ids[:, -1:], state)))
        for _ in range(3):
            state.lengths[...] = len(PROMPT) - 1
            ours = torch.from_dlpack(step()).float()
        with torch.inference_mode():
            theirs = self.theirs(self.ids).logits[:, -1:].float()
        if not (error := float((ours - theirs).norm() / theirs.norm())) < 0.06:
            raise SystemExit(f"the logits differ by {error:.1e}, so nothing was timed")

    def _our_rate(self) -> float:
        times = [time.perf_counter() for _ in llama.generate(self.ours, PROMPT, NEW_TOKENS, Sampler(), ())]
        return (NEW_TOKENS - 1) / (times[-1] - times[0])

    def _their_rate(self, **options: str) -> float:
        times: list[float] = []

        class Clock:
            """As a streamer it gets the prompt, then each token on the host."""

            def put(self, _: object) -> None:
                times.append(time.perf_counter())

            def end(self) -> None:
                pass

        self.theirs.generate(self.ids, max_new_tokens=NEW_TOKENS, do_sample=False, streamer=Clock(), **options)
        return (len(times) - 2) / (times[-1] - times[1])

    def warm_up(self) -> None:
        for name in ("xnpy", "compiled"):
            self.runners[name]()

    def rates(self, rounds: int) -> dict[str, float]:
        measured = [[run() for run in self.runners.values()] for _ in range(rounds)]
        return dict(zip(self.runners, map(statistics.median, zip(*measured, strict=True)), strict=True))


def report(name: str, race: Race, rounds: int) -> dict[str, Any]:
    rates, copied = race.rates(rounds), copy_rate("cuda", rounds)
    share = rates["xnpy"] * race.bytes / copied
    listed = ", ".join(f"{who} {rate:.0f}" for who, rate in rates.items())
    print(f"{name}: {listed} tokens/s; {rates['xnpy'] / rates['compiled']:.2f}x compiled; {share:.0%} of the copy rate")
    return {"model": name, "tokens_per_s": rates, "share_of_copy_rate": share}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", choices=MODELS, action="append", help="whose shapes to use (default: two small ones)"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()
    print(f"{xnpy.backend('cuda').description}; torch {torch.__version__}; transformers {transformers.__version__}")
    results = []
    for name in options.model or ("Llama-3.2-1B", "SmolLM2-135M"):
        race = Race(name)
        race.warm_up()
        results.append(report(name, race, options.rounds))
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
