"""Between text and tokens, from a transformers folder or from GGUF metadata."""

import datetime
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from parts.program import ExampleError, read_json, read_tokenizer, require


@dataclass(frozen=True)
class Text:
    tokenizer: Tokenizer
    stop_ids: frozenset[int]
    chat_template: str | None
    special_tokens: dict[str, str]
    """bos_token and eos_token, which templates use."""

    def encode(self, prompt: str, *, chat: bool) -> list[int]:
        if chat:
            return list(self.tokenizer.encode(self._as_chat(prompt), add_special_tokens=False).ids)
        return list(self.tokenizer.encode(prompt).ids)

    def _as_chat(self, prompt: str) -> str:
        import jinja2.sandbox

        def refuse(message: str) -> NoReturn:
            raise jinja2.TemplateError(message)

        if not self.chat_template:
            raise ExampleError("--chat needs a model with a chat template, and this one has none")
        # A template is code from the model's author.
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        try:
            return environment.from_string(self.chat_template).render(
                messages=[{"role": "user", "content": prompt}],
                add_generation_prompt=True,
                raise_exception=refuse,
                strftime_now=datetime.datetime.now().strftime,
                **self.special_tokens,
            )
        except jinja2.TemplateError as error:
            raise ExampleError(f"the model's chat template failed: {error}") from None

    def stream(self, prompt: list[int], new: Iterable[int]) -> Iterator[str]:
        """The text of the new tokens, in pieces that are whole characters."""
        # A token's text can depend on its being first, so decoding starts within the prompt.
        ids = prompt[-8:]
        shown = len(text := self.tokenizer.decode(ids))
        for token in new:
            ids.append(token)
            text = self.tokenizer.decode(ids)
            whole = text.rstrip("\N{REPLACEMENT CHARACTER}")
            yield whole[shown:]
            shown = max(shown, len(whole))
        yield text[shown:]


def from_transformers(folder: Path) -> Text:
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    generation = read_json(folder / "generation_config.json", optional=True)
    stop: Any = generation.get("eos_token_id", read_json(folder / "config.json").get("eos_token_id"))
    template = settings.get("chat_template")
    if (folder / "chat_template.jinja").exists():
        template = (folder / "chat_template.jinja").read_text(encoding="utf-8-sig")
    elif isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")
    named = {name: settings[name] for name in ("bos_token", "eos_token") if settings.get(name)}
    special = {name: token["content"] if isinstance(token, dict) else token for name, token in named.items()}
    return Text(
        read_tokenizer(folder / "tokenizer.json"),
        frozenset(stop if isinstance(stop, list) else [stop]),
        template,
        special,
    )


_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_TURN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>")


def _byte_level(settings: dict[str, Any], ids: dict[str, int]) -> Tokenizer:
    require({"pre": settings.get("pre")}, "pre", "smollm", "llama-bpe", "gpt-2")
    llama3 = settings["pre"] == "llama-bpe"
    tokenizer = Tokenizer(
        models.BPE(ids, [tuple(pair.split(" ")) for pair in settings["merges"]], ignore_merges=llama3)
    )
    splits: dict[str, list[Any]] = {
        "smollm": [pre_tokenizers.Digits(individual_digits=True)],
        "llama-bpe": [pre_tokenizers.Split(Regex(_LLAMA3_WORDS), "isolated")],
    }
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not llama3)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits.get(settings["pre"], []), as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(settings: dict[str, Any], ids: dict[str, int]) -> Tokenizer:
    # SentencePiece joins the two neighbours whose union scores highest.
    ranked = sorted(ids, key=lambda token: -settings["scores"][ids[token]])
    merges = [
        (token[:cut], token[cut:])
        for token in ranked
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    tokenizer, space = Tokenizer(models.BPE(ids, merges, byte_fallback=True)), "\N{LOWER ONE EIGHTH BLOCK}"
    prefix = [normalizers.Prepend(space)] if settings.get("add_space_prefix", True) else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", space)])
    tokenizer.decoder = decoders.Sequence([decoders.Replace(space, " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def from_gguf(metadata: dict[str, Any]) -> Text:
    settings = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    require({"tokenizer.ggml.model": settings.get("model")}, "tokenizer.ggml.model", "gpt2", "llama")
    try:
        tokens = settings["tokens"]
        ids = {token: id for id, token in enumerate(tokens)}
        tokenizer = (_byte_level if settings["model"] == "gpt2" else _sentencepiece)(settings, ids)
        kinds = list(zip(tokens, settings["token_type"], strict=True))
        tokenizer.add_special_tokens(
            [AddedToken(token, normalized=False) for token, kind in kinds if kind in (_UNKNOWN, _CONTROL)]
        )
        tokenizer.add_tokens([AddedToken(token, normalized=False) for token, kind in kinds if kind == _USER_DEFINED])
        special = {
            f"{name}_token": tokens[settings[f"{name}_token_id"]]
            for name in ("bos", "eos")
            if f"{name}_token_id" in settings
        }
        if settings.get("add_bos_token", settings["model"] == "llama" or settings.get("pre") == "llama-bpe"):
            bos = special["bos_token"]
            tokenizer.post_processor = processors.TemplateProcessing(
                single=[bos, "$A"], special_tokens=[(bos, ids[bos])]
            )
    except ExampleError:
        raise
    except Exception as error:
        raise ExampleError(f"the file's tokenizer is incomplete or damaged: {error!r}") from None
    stop = [settings.get(f"{name}_token_id") for name in ("eos", "eot", "eom")] + [
        ids.get(token) for token in _TURN_ENDS
    ]
    return Text(
        tokenizer, frozenset(id for id in stop if id is not None), metadata.get("tokenizer.chat_template"), special
    )
