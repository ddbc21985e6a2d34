"""Joining the characters of plain text into tokens, for the two kinds of vocabulary in GGUF files."""

import heapq
from collections.abc import Callable
from typing import Any

from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from parts.program import ExampleError
from parts.settings import list_of, require_value, typed

Encoder = Callable[[str], list[int]]

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
"""How SentencePiece writes a space."""

_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_WORDS = {"llama-bpe": _LLAMA3_WORDS, "qwen2": _LLAMA3_WORDS.replace("{1,3}", "")}
"""The pre-tokenizers that split words otherwise than GPT-2. Qwen takes digits one by one."""


def byte_level(settings: dict[str, Any], ids: dict[str, int]) -> Encoder:
    require_value("pre", settings.get("pre"), "smollm", "gpt-2", *_WORDS)
    if "merges" not in settings:
        raise ExampleError("the file lacks tokenizer.ggml.merges")
    pairs = (merge.partition(" ")[::2] for merge in dict.fromkeys(list_of(settings, "merges", str)))
    merges = [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]
    pre = settings["pre"]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=pre == "llama-bpe"))
    splits: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if pre == "smollm" else []
    if pre in _WORDS:
        splits.append(pre_tokenizers.Split(Regex(_WORDS[pre]), "isolated"))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pre not in _WORDS)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    return lambda text: tokenizer.encode(text).ids


def _merged(text: str, scores: dict[str, float]) -> list[str]:
    """Keep joining the two neighbours whose union scores highest, and of a tie the leftmost.

    The tokenizers package cannot do this: its merges have no ties, and some files give every token the same score.
    """
    end_of = {start: start + 1 for start in range(len(text))}
    start_of = {end: start for start, end in end_of.items()}
    offers: list[tuple[float, int, int, int]] = []

    def offer(joint: int) -> None:
        if 0 < joint < len(text) and (union := text[start_of[joint] : end_of[joint]]) in scores:
            heapq.heappush(offers, (-scores[union], start_of[joint], joint, end_of[joint]))

    for joint in range(len(text)):
        offer(joint)
    while offers:
        _, start, joint, end = heapq.heappop(offers)
        # An offer is void once either side has joined another neighbour.
        if end_of.get(start) == joint and end_of.get(joint) == end:
            del end_of[joint], start_of[joint]
            end_of[start], start_of[end] = end, start
            offer(start)
            offer(end)
    return [text[start:end] for start, end in end_of.items()]


def sentencepiece(settings: dict[str, Any], ids: dict[str, int], scores: list[float]) -> Encoder:
    prefix = SPACE if typed(settings, "add_space_prefix", bool, True) else ""
    score_of = {token: scores[id] for token, id in ids.items()}

    def known(piece: str) -> list[int]:
        tokens = [piece] if piece in ids else [f"<0x{byte:02X}>" for byte in piece.encode()]
        if not all(token in ids for token in tokens):
            raise ExampleError(f"the model has no token for {piece!r}")
        return [ids[token] for token in tokens]

    return lambda text: [id for piece in _merged(prefix + text.replace(" ", SPACE), score_of) for id in known(piece)]
