"""Which file of a folder holds the model."""

import fnmatch
import os
import re
from pathlib import Path
from typing import Final

from xnpy.core.errors import FileFormatError, MissingFileError
from xnpy.weights.messages import listed, shown

_MODELS: Final = (
    "model.safetensors", "model.safetensors.index.json", "*.safetensors.index.json", "*.safetensors", "*.gguf",
)  # fmt: skip
_CHECKPOINTS: Final = ("*.bin", "*.pt", "*.pth")
_SHARD: Final = re.compile(r"(?P<before>.*?)(?P<number>\d+)(?P<after>[-_]of[-_](?P<total>\d+).*)", re.I | re.S)


def model_in(folder: Path) -> Path:
    names = sorted(each.name for each in os.scandir(folder) if not each.name.startswith(".") and not each.is_dir())
    for pattern in _MODELS:
        if found := _matching(names, pattern):
            if not pattern.endswith(".json"):
                _refuse_loose_shards(folder, found)
            if len(found) > 1:
                raise FileFormatError(
                    f"{shown(folder)} holds several weight files and no index: name one of {listed(found)}"
                )
            return folder / found[0]
    # A checkpoint is refused too, but with an error that says what to do with it.
    for pattern in _CHECKPOINTS:
        if found := _matching(names, pattern):
            return folder / found[0]
    raise MissingFileError(f"{shown(folder)} holds no safetensors or GGUF file")


def _matching(names: list[str], pattern: str) -> list[str]:
    """In any case, though a name that is spelled exactly like the pattern wins."""
    return [pattern] if pattern in names else [name for name in names if fnmatch.fnmatchcase(name.lower(), pattern)]


def _refuse_loose_shards(folder: Path, names: list[str]) -> None:
    """Raise if the files are numbered parts of one model, such as model-00001-of-00003.safetensors."""
    shards = [shard for name in names if (shard := _SHARD.fullmatch(name))]
    if len(shards) < len(names) or len({(each["before"].lower(), each["after"].lower()) for each in shards}) > 1:
        return
    first, present = shards[0], {int(shard["number"]) for shard in shards}
    total, width = int(first["total"]), len(first["number"])
    absent = (number for number in range(1, total + 1) if number not in present)
    if missing := listed(f"{first['before']}{number:0{width}}{first['after']}" for number in absent):
        raise MissingFileError(f"{shown(folder)} holds only part of a model in {total} shards: it lacks {missing}")
    if len(names) > 1 and names[0].lower().endswith(".safetensors"):
        raise MissingFileError(
            f"{shown(folder)} holds several weight files that are shards of one model, "
            "but not their index, such as model.safetensors.index.json"
        )
