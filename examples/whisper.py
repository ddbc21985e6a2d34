"""Transcribe a WAV file of any length, sample rate and channel count with Whisper.

python examples/whisper.py speech.wav
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

import xnpy
from parts import audio, program
from parts.checkpoint import Checkpoint
from parts.program import ExampleError, count
from parts.whisper_model import Whisper
from xnpy import Tensor


def load(folder: Path, device: xnpy.Backend, dtype: xnpy.DType) -> Whisper:
    return Whisper(
        program.read_json(folder / "config.json"), Checkpoint(xnpy.load(folder, device=device, dtype=dtype), dtype)
    )


def _best(logits: Tensor, ids: list[int], *, among: bool) -> int:
    """The likeliest token among `ids`, or among all the others."""
    listed = np.zeros(logits.shape, bool)
    listed[ids] = True
    return int(xnpy.argmax(xnpy.where(xnpy.asarray(listed == among, device=logits.device), logits, -np.inf)))


def transcribe(
    model: Whisper, samples: audio.Samples, generation: dict[str, Any], language: str | None = None
) -> list[int]:
    """The tokens of one window of sound, chosen greedily."""
    heard, caches = model.listen(audio.log_mel(samples, model.frames, model.bands, model.device)), model.start()
    logits = model.logits([count(generation, "decoder_start_token_id")], caches, heard)
    ids, languages = [count(generation, "no_timestamps_token_id")], generation.get("lang_to_id", {})
    if language and f"<|{language}|>" not in (languages or ["<|en|>"]):
        raise ExampleError(
            f"the model knows the languages {', '.join(name[2:-2] for name in languages) or 'en'}, not {language}"
        )
    if languages:
        spoken = languages[f"<|{language}|>"] if language else _best(logits, list(languages.values()), among=True)
        ids = [spoken, count(generation.get("task_to_id", {}), "transcribe"), *ids]
    tokens: list[int] = []
    while caches[0].length + len(ids) < model.context:
        banned = [
            *(generation.get("suppress_tokens") or []),
            *([] if tokens else generation.get("begin_suppress_tokens") or []),
        ]
        ids = [_best(model.logits(ids, caches, heard), banned, among=False)]
        if ids[0] == generation.get("eos_token_id"):
            break
        tokens += ids
    return tokens


def main(options: argparse.Namespace) -> None:
    samples, device, folder = audio.read(options.file), xnpy.backend(options.backend), program.locate(options.model)
    model, generation = (
        load(folder, device, xnpy.DType[options.dtype]),
        program.read_json(folder / "generation_config.json"),
    )
    tokenizer, tokens = program.read_tokenizer(folder / "tokenizer.json"), []
    for window in audio.windows(samples, model.frames * audio.HOP):
        tokens += transcribe(model, window, generation, options.language)
    text = tokenizer.decode(tokens).strip()
    print(json.dumps({"text": text, "token_ids": tokens}) if options.json else text)


def arguments() -> argparse.ArgumentParser:
    parser = program.parser_for(__doc__, "openai/whisper-tiny")
    parser.add_argument("file", type=Path, help="a WAV file, or another that libsndfile reads")
    parser.add_argument("--language", help="a code such as en or de (default: detected)")
    return parser


if __name__ == "__main__":
    program.run(main, arguments())
