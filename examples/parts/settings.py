"""Reading a model's settings files, with a one-line error for each value that the program cannot honour."""

import codecs
import json
import reprlib
from pathlib import Path
from typing import Any, TypeVar

from parts.program import ExampleError, on_failure

T = TypeVar("T")


def read_text(path: Path) -> str:
    with on_failure(f"cannot read {path}"):
        return path.read_text(encoding="utf-8-sig")


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    with on_failure(f"cannot read {path}"):
        found = json.loads(read_text(path))
    if not isinstance(found, dict):
        raise ExampleError(f"{path} does not hold a JSON object")
    return found


def read_tokenizer(path: Path) -> Any:
    from tokenizers import Tokenizer

    with on_failure(f"cannot read {path}"):
        tokenizer = Tokenizer.from_buffer(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def require_value(name: str, value: object, *supported: object) -> None:
    """Refuse a value that the code does not implement."""
    if value not in supported:
        choices = " or ".join(map(repr, supported))
        raise ExampleError(f"the model has {name} = {value!r}, and this program implements only {choices}")


def require(settings: dict[str, Any], key: str, *supported: object) -> None:
    """Refuse a setting that the code does not implement. One that is absent counts as the first of `supported`."""
    require_value(key, settings.get(key, supported[0]), *supported)


def typed(settings: dict[str, Any], key: str, kind: type[T], default: T) -> T:
    """A setting of one type. One that is absent or null is `default`."""
    if (value := settings.get(key)) is None:
        return default
    if type(value) is not kind:
        raise ExampleError(f"the model's {key} must be of type {kind.__name__}, got {reprlib.repr(value)}")
    return value


def list_of(settings: dict[str, Any], key: str, *kinds: type) -> list[Any]:
    """A setting whose items are of the given types. One that is absent or null is empty."""
    items = typed(settings, key, list, [])
    if wrong := [item for item in items if type(item) not in kinds]:
        raise ExampleError(f"the model's {key} must hold {kinds[0].__name__} values, got {reprlib.repr(wrong[0])}")
    return items


def number(settings: dict[str, Any], key: str, default: float | None = None) -> Any:
    """A positive setting."""
    value = default if settings.get(key) is None else settings[key]
    if type(value) not in (int, float) or not 0 < value < 2**63:  # type: ignore[operator]
        raise ExampleError(f"the model's configuration needs a positive {key}, got {value!r}")
    return value


def count(settings: dict[str, Any], key: str, default: int | None = None) -> int:
    """A positive whole setting."""
    if (value := number(settings, key, default)) % 1:
        raise ExampleError(f"the model's configuration needs a whole {key}, got {value!r}")
    return int(value)
