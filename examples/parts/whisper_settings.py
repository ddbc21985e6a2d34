"""What a Whisper's generation_config.json asks for, read as transformers reads it."""

import sys
from pathlib import Path
from typing import Any

from parts import audio
from parts.program import ExampleError
from parts.scores import Scores
from parts.settings import count, read_json, require, typed
from parts.whisper_languages import CODES

_NOT_IMPLEMENTED: dict[str, object] = {
    "repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_length": 0, "min_new_tokens": 0, "bad_words_ids": [],
    "sequence_bias": [],
}  # fmt: skip
"""The settings that would change a greedy text, each with the value at which it does nothing."""


def read_generation(folder: Path) -> dict[str, Any]:
    """generation_config.json, with the tokens that it leaves to config.json."""
    features = read_json(folder / "preprocessor_config.json", optional=True)
    for key, value in (("sampling_rate", audio.RATE), ("n_fft", audio.FRAME), ("hop_length", audio.HOP)):
        require(features, key, value)
    config, generation = read_json(folder / "config.json"), read_json(folder / "generation_config.json")
    shared = "decoder_start_token_id", "eos_token_id", "forced_decoder_ids"
    return generation | {key: config.get(key) for key in shared if generation.get(key) is None}


class Generation:
    """The checked settings. A `language` takes the place of the model's own."""

    def __init__(self, settings: dict[str, Any], vocabulary: int, language: str | None = None) -> None:
        for key, neutral in _NOT_IMPLEMENTED.items():
            require(settings, key, neutral, None)
        self._settings, self._vocabulary = settings, vocabulary
        self.start, self.no_timestamps = (
            self._token(key, settings.get(key)) for key in ("decoder_start_token_id", "no_timestamps_token_id")
        )
        self.no_speech = self.no_timestamps - 1
        self.ends, self.banned, self.banned_first = map(
            self._tokens, ("eos_token_id", "suppress_tokens", "begin_suppress_tokens")
        )
        multilingual = typed(settings, "is_multilingual", bool, True)
        self._languages, self._tasks = (
            {name: self._token(key, token) for name, token in typed(settings, key, dict, {}).items() if multilingual}
            for key in ("lang_to_id", "task_to_id")
        )
        self.most_tokens = count(settings, "max_new_tokens", count(settings, "max_length", sys.maxsize))
        self._spoken, self._instructions = self._choose(language or self._own_language())

    def _token(self, key: str, token: object) -> int:
        if type(token) is not int or not 0 <= token < self._vocabulary:
            raise ExampleError(f"the model's {key} needs a token id below {self._vocabulary}, got {token!r}")
        return token

    def _tokens(self, key: str) -> list[int]:
        value = self._settings.get(key)
        tokens = [] if value is None else value if isinstance(value, list) else [value]
        # An id outside the vocabulary never comes up, so it is harmless here.
        return [self._token(key, each) for each in tokens if type(each) is not int or 0 <= each < self._vocabulary]

    def _own_language(self) -> str | None:
        match self._settings.get("language"):
            case (None | str()) as language:
                return language
            case [str() as language]:
                return language
        raise ExampleError(f"the model's language must be one name or code, got {self._settings['language']!r}")

    def _language_token(self, language: str) -> int | None:
        """None for a model that knows only English, and so is told no language."""
        name = language.lower().removeprefix("<|").removesuffix("|>")
        if (token := f"<|{CODES.get(name, name)}|>") not in (self._languages or ["<|en|>"]):
            codes = ", ".join(each[2:-2] for each in self._languages) or "en"
            raise ExampleError(f"the model knows the languages {codes}, not {language}")
        return self._languages.get(token)

    def _forced(self) -> list[int | None]:
        """The older way to choose: [place, token] pairs from place 1 on, with null for a language to detect."""
        forced: list[int | None] = []
        for place, pair in enumerate(typed(self._settings, "forced_decoder_ids", list, []), 1):
            if not isinstance(pair, list) or len(pair) != 2 or pair[0] != place:
                raise ExampleError(f"the model's forced_decoder_ids needs [{place}, token id], got {pair!r}")
            forced.append(None if pair[1] is None else self._token("forced_decoder_ids", pair[1]))
        return forced

    def _choose(self, language: str | None) -> tuple[int | None, list[int | None]]:
        """The token for the language, and those that follow it."""
        task = typed(self._settings, "task", str, "")
        if not language and not task:
            spoken, *instructions = self._forced() or [None]
            return spoken, instructions
        task, spoken = task or "transcribe", self._language_token(language) if language else None
        if task not in (self._tasks or ["transcribe"]):
            raise ExampleError(f"the model knows the tasks {', '.join(self._tasks) or 'transcribe'}, not {task}")
        return spoken, [self._tasks.get(task)]

    def prompt(self, scores: Scores) -> list[int]:
        """The tokens between the start and the text. The `scores` after the start tell the language."""
        detected = max(self._languages.values(), key=lambda token: scores[token], default=None)
        spoken = detected if self._spoken is None else self._spoken
        tokens = [token for token in (spoken, *self._instructions) if token is not None]
        return tokens if tokens[-1:] == [self.no_timestamps] else [*tokens, self.no_timestamps]
