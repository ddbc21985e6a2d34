"""The tokenizer of a transformers folder: tokenizer.json, and what the files beside it add."""

import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers

from parts import token_bytes
from parts.program import ExampleError
from parts.settings import list_of, read_json, read_text, read_tokenizer, typed

_ROLES = "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"
_CLASS_DEFAULTS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "GemmaTokenizer": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
}


def _token(key: str, entry: object, *, special: bool) -> AddedToken:
    """A token is written as its text, or as an object with its text and the way it is matched."""
    fields: dict[str, Any] = entry if isinstance(entry, dict) else {"content": entry}
    if not isinstance(fields.get("content"), str):
        raise ExampleError(f"the model's {key} must name tokens by their text, got {reprlib.repr(entry)}")
    special = special or typed(fields, "special", bool, False)
    defaults = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    matching = {flag: typed(fields, flag, bool, default) for flag, default in defaults.items()}
    return AddedToken(fields["content"], special=special, **matching)


def _special_tokens(settings: dict[str, Any]) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """The tokens that have a name, such as bos_token or image_token, and those that are only listed."""
    named = {
        key: entry
        for key, entry in settings.items()
        if key in _ROLES or (key.endswith("_token") and isinstance(entry, str | dict))
    }
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        named |= extra
    key = "additional_special_tokens" if not extra or isinstance(extra, dict) else "extra_special_tokens"
    listed = [_token(key, entry, special=True) for entry in typed(settings, key, list, [])]
    return {key: _token(key, entry, special=True) for key, entry in named.items() if entry is not None}, listed


def _added_tokens(folder: Path, settings: dict[str, Any], known: list[AddedToken]) -> list[AddedToken]:
    """The tokens that are found in a prompt as they stand, in the order of their ids."""
    if "added_tokens_decoder" in settings:
        entries = typed(settings, "added_tokens_decoder", dict, {})
        return [_token("added_tokens_decoder", entries[id], special=False) for id in sorted(entries, key=int)]
    ids, by_text = read_json(folder / "added_tokens.json", optional=True), {token.content: token for token in known}
    return [by_text.get(text) or AddedToken(text) for text in sorted(ids, key=lambda text: typed(ids, text, int, 0))]


def _tokenizer_class(tokenizer: Tokenizer, settings: dict[str, Any], config: dict[str, Any]) -> str:
    name = typed(settings, "tokenizer_class", str, typed(config, "tokenizer_class", str, "")).removesuffix("Fast")
    # Some byte-level tokenizers claim to be LlamaTokenizer, which is SentencePiece's class.
    byte_level = tokenizer.decoder and tokenizer.decoder.decode(["aĠa"]) == "a a"
    return "" if byte_level and name == "LlamaTokenizer" else name


def _mark_spaces(tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
    """A LlamaTokenizer's settings overrule tokenizer.json on where a space is put before the text."""
    prefix, space = typed(settings, "add_prefix_space", bool, True), "\N{LOWER ONE EIGHTH BLOCK}"
    scheme = "never" if not prefix else "always" if typed(settings, "legacy", bool, False) else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(space, prepend_scheme=scheme, split=False)
    steps = [decoders.Replace(space, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", int(prefix))]
    tokenizer.decoder = decoders.Sequence(steps)


def _stop_ids(settings: dict[str, Any]) -> list[int]:
    stop = settings.get("eos_token_id")
    return [stop] if type(stop) is int else list_of(settings, "eos_token_id", int)


def _chat_template(folder: Path, settings: dict[str, Any]) -> str:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    if settings.get("chat_template") is None:
        settings = read_json(folder / "chat_template.json", optional=True)
    templates = settings.get("chat_template")
    if isinstance(templates, list):
        entries = list_of(settings, "chat_template", dict)
        templates = {typed(each, "name", str, ""): each.get("template") for each in entries}
    template = templates.get("default") if isinstance(templates, dict) else templates
    return typed({"chat_template": template}, "chat_template", str, "")


class FolderVocabulary:
    def __init__(self, folder: Path) -> None:
        self.tokenizer, config = read_tokenizer(folder / "tokenizer.json"), read_json(folder / "config.json")
        settings = read_json(folder / "tokenizer_config.json", optional=True)
        # The files that have added_tokens_decoder are newer, and transformers takes them to be complete.
        if "added_tokens_decoder" not in settings:
            settings |= read_json(folder / "special_tokens_map.json", optional=True)
        kind = _tokenizer_class(self.tokenizer, settings, config)
        if kind == "LlamaTokenizer":
            _mark_spaces(self.tokenizer, settings)
        named, listed = _special_tokens(_CLASS_DEFAULTS.get(kind, {}) | settings)
        self._add_tokens(folder, settings, named, listed, afresh=kind in _CLASS_DEFAULTS)
        self.tokenizer.encode_special_tokens = typed(settings, "split_special_tokens", bool, False)

        texts: dict[str, object] = {name: token.content for name, token in named.items()}
        self.special_tokens: Mapping[str, object] = texts | {"additional_special_tokens": list(map(str, listed))}
        self.chat_template = _chat_template(folder, settings)
        stop = _stop_ids(read_json(folder / "generation_config.json", optional=True)) or _stop_ids(config)
        if texts.get("eos_token"):
            stop = [*stop, self.tokenizer.token_to_id(texts["eos_token"])]
        self.stop_ids = frozenset(stop)

    def _add_tokens(
        self,
        folder: Path,
        settings: dict[str, Any],
        named: dict[str, AddedToken],
        listed: list[AddedToken],
        afresh: bool,
    ) -> None:
        """Add the tokens that tokenizer.json lacks or describes differently, or with `afresh` all of them."""
        special, built_in = [*named.values(), *listed], list(self.tokenizer.get_added_tokens_decoder().values())
        added, kept = _added_tokens(folder, settings, special + built_in), set() if afresh else set(map(repr, built_in))
        new = [token for token in built_in + added if repr(token) not in kept]
        present, with_name = set(map(str, built_in + added)), set(map(str, named.values()))
        for token in new:
            token.special = token.special or token.content in with_name
        self.tokenizer.add_tokens(new + [token for token in special if token.content not in present])

    def encode(self, text: str, *, chat: bool) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=not chat).ids)

    def spell(self, token: int, *, first: bool = False) -> bytes:
        alone: str = self.tokenizer.decode([token])
        if "\N{REPLACEMENT CHARACTER}" in alone:
            written = self.tokenizer.id_to_token(token)
            if raw := token_bytes.byte_fallback(written) or token_bytes.byte_level(written):
                return raw
        # A decoder may drop a space at the start of a text, so the token is read off its second copy.
        text: str = alone if first else self.tokenizer.decode([token, token])[len(alone) :]
        return text.encode()
