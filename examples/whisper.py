"""Transcribe a sound file of any length, sample rate and channel count with Whisper.

python examples/whisper.py speech.wav
"""

import argparse
import json
import math
import re
import statistics
from pathlib import Path
from typing import Any

import xnpy
from parts import audio, program
from parts.checkpoint import Checkpoint
from parts.scores import log_probability, on_host
from parts.settings import read_json, read_tokenizer
from parts.whisper_model import Whisper
from parts.whisper_settings import Generation, read_generation

TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")


def load(folder: Path, device: xnpy.Backend, dtype: xnpy.DType) -> Whisper:
    return Whisper(read_json(folder / "config.json"), Checkpoint(xnpy.load(folder, device=device, dtype=dtype), dtype))


def _is_silence(no_speech: float, confidence: float, tokens: list[int], samples: audio.Samples) -> bool:
    """Whether the model made `tokens` up. `confidence` is their mean log probability."""
    return (
        # Whisper's own rule. It is not enough, as the model is often confident of what it makes up.
        (no_speech > 0.6 and confidence < -1)
        # A bare "you", or one token over and over. A word that was spoken comes with its full stop.
        or (no_speech > 0.8 and len(set(tokens)) == 1)
        or (no_speech > 0.1 and audio.is_steady(samples))
        # Fine-tuning can make a model forget its no-speech token.
        or not samples.any()
    )


def transcribe(
    model: Whisper, samples: audio.Samples, settings: dict[str, Any], language: str | None = None
) -> list[int]:
    """The tokens of one window of sound, chosen greedily. `settings` are those of generation_config.json."""
    generation = Generation(settings, len(model.table), language)
    heard, text = model.listen(audio.log_mel(samples, model.frames, model.bands, model.device)), model.start()
    scores = on_host(model.logits([generation.start], text, heard))
    ids, no_speech = generation.prompt(scores), math.exp(log_probability(scores, generation.no_speech))
    tokens: list[int] = []
    confidences: list[float] = []
    while text.length + len(ids) < model.context and len(tokens) < generation.most_tokens:
        scores = on_host(model.logits(ids, text, heard))
        scores[generation.banned + ([] if tokens else generation.banned_first)] = -math.inf
        ids = [int(scores.argmax())]
        confidences.append(log_probability(scores, ids[0]))
        if ids[0] in generation.ends:
            break
        tokens += ids
    return [] if tokens and _is_silence(no_speech, statistics.fmean(confidences), tokens, samples) else tokens


def main(options: argparse.Namespace) -> None:
    samples, device, folder = audio.read(options.file), xnpy.backend(options.backend), program.locate(options.model)
    model, settings = load(folder, device, xnpy.DType[options.dtype]), read_generation(folder)
    tokenizer, tokens = read_tokenizer(folder / "tokenizer.json"), []
    for window in audio.windows(samples, model.frames * audio.HOP):
        tokens += transcribe(model, window, settings, options.language)
    text = TIMESTAMP.sub("", tokenizer.decode(tokens)).strip()
    print(json.dumps({"text": text, "token_ids": tokens}) if options.json else program.printable(text))


def arguments() -> argparse.ArgumentParser:
    parser = program.parser_for(__doc__, "openai/whisper-tiny")
    parser.add_argument("file", type=Path, help="WAV, MP3, FLAC, Ogg, M4A or another file that FFmpeg reads")
    parser.add_argument("--language", help="a code or a name, such as de or german (default: the model's, or detected)")
    return parser


if __name__ == "__main__":
    program.run(main, arguments())
