"""The tokenizer in a GGUF file's metadata, with the defaults and the end-of-turn tokens that llama.cpp assumes."""

import enum
import re
from collections.abc import Mapping
from typing import Any

from parts import gguf_merges, token_bytes
from parts.program import ExampleError
from parts.settings import list_of, require_value, typed


class _Kind(enum.IntEnum):
    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = 1, 2, 3, 4, 5, 6


_ROLES = {
    "bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding", "mask_token": "mask",
    "sep_token": "seperator",  # as the format spells it
}  # fmt: skip
_TURN_ENDS = (
    "</s>", "<EOT>", "<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|call|>", "<|calls|>", "<|end|>",
    "<|end_of_text|>", "<|endoftext|>", "<|eom_id|>", "<|eot|>", "<|eot_id|>", "<|flush|>", "<|ifm|im_end|>",
    "<|im_end|>", "<|return|>", "<|tool_response>", "[EOS]", "[EOT]", "[e~[", "_<EOT>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)  # fmt: skip
"""These end a text wherever a vocabulary has them, since many files name only one of their stop tokens."""
_CODE_ENDS = {
    "fim_pad": ("<PAD>", "[PAD]", "<fim-pad>", "<fim_pad>", "<|fim_pad|>"),
    "fim_rep": ("<REPO>", "<fim-repo>", "<reponame>", "<|fim_repo|>", "<|repo_name|>"),
    "fim_sep": ("<|file_sep|>",),
}
"""These end a text too, unless the file names another token for the role."""
_STOP_ROLES = "eos", "eot", "eom", *_CODE_ENDS


def _per_token(settings: dict[str, Any], key: str, default: int, *types: type) -> list[Any]:
    count = len(settings["tokens"])
    values = list_of(settings, key, *types) or [default] * count
    if len(values) < count:
        raise ExampleError(f"the file has {count} tokens, but tokenizer.ggml.{key} has {len(values)} values")
    return list(values)


def _named_ids(settings: dict[str, Any]) -> dict[str, int]:
    """The token of each role. An id outside the vocabulary is a file's way to say that there is none."""
    valid = range(len(settings["tokens"]))
    defaults = {"unknown": 0, "bos": 1, "eos": 2} if settings["model"] == "llama" else {}
    given = {role: typed(settings, f"{role}_token_id", int, -1) for role in (*_ROLES.values(), *_STOP_ROLES)}
    return {role: id for role, id in (*defaults.items(), *given.items()) if id in valid}


def _added(settings: dict[str, Any], named: dict[str, int], role: str, default: bool) -> list[int]:
    """The token that every prompt gets at one end, if any."""
    if not typed(settings, f"add_{role}_token", bool, default):
        return []
    if role not in named:
        raise ExampleError(f"the file's prompts need a {role} token, but it has no valid {role}_token_id")
    return [named[role]]


def _unnamed_ends(ids: dict[str, int], named: dict[str, int]) -> set[int]:
    ends = {*_TURN_ENDS, *(text for role in _CODE_ENDS.keys() - named for text in _CODE_ENDS[role])} & ids.keys()
    # Beside tokens for calling tools, <|end|> closes only one part of an answer.
    if ends & {"<|call|>", "<|calls|>"} and ends & {"<|return|>", "<|flush|>"}:
        ends.discard("<|end|>")
    return {ids[text] for text in ends}


class GgufVocabulary:
    def __init__(self, metadata: dict[str, Any]) -> None:
        settings = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
        require_value("tokenizer.ggml.model", settings.get("model"), "gpt2", "llama")
        self.sentencepiece, self.tokens = settings["model"] == "llama", list_of(settings, "tokens", str)
        if "tokens" not in settings:
            raise ExampleError("the file lacks tokenizer.ggml.tokens")
        # The last of equal tokens wins. One that is not UTF-8 holds surrogates here, and no prompt can contain it.
        ids = {token: id for id, token in enumerate(self.tokens) if token and not re.search("[\udc80-\udcff]", token)}
        if self.sentencepiece:
            self.merge = gguf_merges.sentencepiece(settings, ids, _per_token(settings, "scores", 0, float, int))
        else:
            self.merge = gguf_merges.byte_level(settings, ids)

        named = _named_ids(settings)
        texts = {name: self.tokens[named[role]] for name, role in _ROLES.items() if role in named}
        self.special_tokens: Mapping[str, object] = texts
        self.chat_template = typed(metadata, "tokenizer.chat_template", str, "")
        self.before = _added(settings, named, "bos", self.sentencepiece or settings.get("pre") == "llama-bpe")
        self.after = _added(settings, named, "eos", False)

        ends, self.kinds = _unnamed_ends(ids, named), _per_token(settings, "token_type", _Kind.NORMAL, int)
        self.stop_ids = frozenset(ends | {named[role] for role in _STOP_ROLES if role in named})
        for id in ends:
            self.kinds[id] = _Kind.CONTROL
        # These tokens are found in a prompt as they stand, and the text between them is merged.
        whole = _Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED
        self.whole_ids = {text: id for text, id in ids.items() if self.kinds[id] in whole}
        self.whole_pattern = "|".join(map(re.escape, sorted(self.whole_ids, key=len, reverse=True)))

    def encode(self, text: str, *, chat: bool) -> list[int]:
        if chat:
            text = text.removeprefix("".join(self.tokens[id] for id in self.before))
            text = text.removesuffix("".join(self.tokens[id] for id in self.after))
        ids = list(self.before)
        for part in filter(None, re.split(f"({self.whole_pattern})", text) if self.whole_ids else [text]):
            ids += [self.whole_ids[part]] if part in self.whole_ids else self.merge(part)
        return ids + self.after

    def spell(self, token: int, *, first: bool = False) -> bytes:
        if token >= len(self.tokens):
            return b""
        text: str = self.tokens[token]
        match self.kinds[token]:
            case _Kind.NORMAL if self.sentencepiece:
                return text.replace(gguf_merges.SPACE, " ").encode(errors="surrogateescape")
            case _Kind.NORMAL:
                return token_bytes.byte_level(text) or text.encode(errors="surrogateescape")
            case _Kind.USER_DEFINED:
                return text.encode(errors="surrogateescape")
            case _Kind.BYTE:
                return token_bytes.byte_fallback(text) or b""
        return b""
