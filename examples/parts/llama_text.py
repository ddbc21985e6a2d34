"""Between text and tokens: as transformers for a folder, and as llama.cpp for a GGUF file."""

import codecs
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from parts import chat_template
from parts.program import ExampleError, on_failure
from parts.vocabulary_folder import FolderVocabulary
from parts.vocabulary_gguf import GgufVocabulary


class Vocabulary(Protocol):
    stop_ids: frozenset[int]
    chat_template: str
    special_tokens: Mapping[str, object]
    """The special tokens, under the names that a chat template knows them by."""

    def encode(self, text: str, *, chat: bool) -> list[int]:
        """`chat` says that a template wrote the text, and may have put in the first token itself."""

    def spell(self, token: int, *, first: bool = False) -> bytes:
        """The bytes that a token adds to a text. A special one adds none, and the `first` may lose a leading space."""


@dataclass(frozen=True)
class Text:
    vocabulary: Vocabulary

    @property
    def stop_ids(self) -> frozenset[int]:
        return self.vocabulary.stop_ids

    def encode(self, prompt: str, *, chat: bool) -> list[int]:
        if chat:
            if not self.vocabulary.chat_template:
                raise ExampleError("--chat needs a model with a default chat template, and this one has none")
            prompt = chat_template.render(self.vocabulary.chat_template, prompt, self.vocabulary.special_tokens)
        with on_failure("the model's tokenizer failed on the prompt"):
            return self.vocabulary.encode(prompt, chat=chat)

    def stream(self, prompt: list[int], new: Iterable[int]) -> Iterator[str]:
        """The text of the new tokens, in pieces that are whole characters."""
        # Not the tokenizers package's stream, which loses good characters next to a broken one, and is slow on many.
        decoder, spell = codecs.getincrementaldecoder("utf-8")(errors="replace"), self.vocabulary.spell
        first = not any(map(spell, prompt))
        for token in new:
            yield decoder.decode(spell(token, first=first))
            first = first and not spell(token)
        yield decoder.decode(b"", final=True)


def from_transformers(folder: Path) -> Text:
    with on_failure(f"the tokenizer in {folder} is damaged"):
        return Text(FolderVocabulary(folder))


def from_gguf(metadata: dict[str, Any]) -> Text:
    with on_failure("the file's tokenizer is damaged"):
        return Text(GgufVocabulary(metadata))
