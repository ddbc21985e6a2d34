"""Which file of a folder holds the model."""

import fnmatch
import os
import re
from pathlib import Path
from typing import Final

from xnpy.core.errors import FileFormatError, MissingFileError
from xnpy.core.messages import listed, shown

_MODELS: Final = (
    "model.safetensors", "model.safetensors.index.json", "*.safetensors.index.json", "*.safetensors", "*.gguf",
)  # fmt: skip
_CHECKPOINTS: Final = ("*.bin", "*.pt", "*.pth")
SHARD_NAME: Final = re.compile(
    r"(?P<before>.*)(?<!\d)(?P<number>\d+)(?P<after>[-_]of[-_](?P<total>\d+).*)", re.I | re.S
)


def sibling(shard: re.Match[str], number: int) -> str:
    """The name of another shard of the same model."""
    return f"{shard['before']}{number:0{len(shard['number'])}}{shard['after']}"


def model_in(folder: Path) -> list[Path]:
    """One file, or all parts of a split GGUF file."""
    names = sorted(each.name for each in os.scandir(folder) if not each.name.startswith(".") and not each.is_dir())
    for pattern in _MODELS:
        if found := _matching(names, pattern):
            are_shards = not pattern.endswith(".json") and _are_all_shards(folder, found)
            if len(found) > 1 and are_shards and pattern != "*.gguf":
                raise MissingFileError(
                    f"{shown(folder)} holds several weight files that are shards of one model, "
                    "but not their index, such as model.safetensors.index.json"
                )
            if len(found) > 1 and not are_shards:
                raise FileFormatError(
                    f"{shown(folder)} holds several weight files and no index: name one of {listed(_choices(found))}"
                )
            return [folder / name for name in found]
    # A checkpoint is refused too, but with an error that says what to do with it.
    for pattern in _CHECKPOINTS:
        if found := _matching(names, pattern):
            return [folder / found[0]]
    raise MissingFileError(f"{shown(folder)} holds no safetensors or GGUF file")


def _matching(names: list[str], pattern: str) -> list[str]:
    """The names that match in upper or lower case. One that is spelled exactly like the pattern wins alone."""
    return [pattern] if pattern in names else [name for name in names if fnmatch.fnmatchcase(name.lower(), pattern)]


def _choices(names: list[str]) -> list[str]:
    """One name for each model, where any part of a split GGUF file stands for all."""
    models: dict[str, str] = {}
    for name in names:
        part = name.lower().endswith(".gguf") and SHARD_NAME.fullmatch(name)
        models.setdefault(sibling(part, 1) if part else name, name)
    return list(models.values())


def _are_all_shards(folder: Path, names: list[str]) -> bool:
    """Whether the files are numbered parts of one model, such as model-00001-of-00003.gguf. A gap is an error."""
    shards = [shard for name in names if (shard := SHARD_NAME.fullmatch(name))]
    if len(shards) < len(names) or len({(each["before"].lower(), each["after"].lower()) for each in shards}) > 1:
        return False
    total, present = int(shards[0]["total"]), {int(shard["number"]) for shard in shards}
    if missing := listed(sibling(shards[0], number) for number in range(1, total + 1) if number not in present):
        raise MissingFileError(f"{shown(folder)} holds only part of a model in {total} shards: it lacks {missing}")
    return len(names) == total
