"""How a sentence-transformers folder says to cut a text, and to make one vector of its tokens."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parts.program import ExampleError, on_failure
from parts.settings import count, read_json, read_text, require, require_value, typed

_POOLING_FLAGS = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls"}


@dataclass(frozen=True)
class SentenceSettings:
    most_tokens: int
    lower_case: bool
    pooling: str
    """The "mean" of all tokens, or the first, "cls"."""
    normalize: bool


def _pooling(settings: dict[str, Any]) -> str:
    """Older files have a flag for each way of pooling, and newer ones name the way."""
    if "pooling_mode" not in settings:
        flags = {"pooling_mode_mean_tokens": True} | settings
        ways = [
            _POOLING_FLAGS.get(key, key) for key, value in flags.items() if key.startswith("pooling_mode_") and value
        ]
        settings = {"pooling_mode": " and ".join(ways)}
    require(settings, "pooling_mode", "mean", "cls")
    return str(settings["pooling_mode"])


def read_settings(folder: Path, context: int) -> SentenceSettings:
    with on_failure(f"{folder / 'modules.json'} does not list the parts of a sentence-transformers model"):
        modules = json.loads(read_text(folder / "modules.json"))
        kinds = [each["type"].rpartition(".")[2] for each in modules]
        paths = [folder / each["path"] for each in modules]
    require_value("modules", kinds, ["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
    if paths[0] != folder or paths[1].parent != folder:
        raise ExampleError("modules.json must put the Transformer in the model's folder, and Pooling in a subfolder")
    general = read_json(folder / "config_sentence_transformers.json", optional=True)
    require(general, "default_prompt_name", None)
    require(general, "truncate_dim", None)
    own, tokenizer = (
        read_json(folder / f"{name}_config.json", optional=True) for name in ("sentence_bert", "tokenizer")
    )
    require(tokenizer, "truncation_side", "right")
    # A tokenizer without a limit states a huge one.
    stated = tokenizer.get("model_max_length")
    most_tokens = count(own, "max_seq_length", min(stated, context) if isinstance(stated, int) else context)
    if not 2 < most_tokens <= context:
        raise ExampleError(f"the model's max_seq_length must be from 3 to its {context} positions, got {most_tokens}")
    pooling = _pooling(read_json(paths[1] / "config.json"))
    return SentenceSettings(most_tokens, typed(own, "do_lower_case", bool, False), pooling, "Normalize" in kinds)
