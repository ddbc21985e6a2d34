"""GGUF's numbers and lists in safetensors metadata, which holds only strings.

Such a value is stored as JSON, and one more entry lists the keys that were stored this way.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, Final

from xnpy.core.errors import DTypeError, needs
from xnpy.core.messages import quoted

_JSON_KEYS: Final = "xnpy.json_keys"
_SURROGATE: Final = re.compile("[\ud800-\udfff]")
"""Stands for a byte that was not UTF-8. Only JSON's escapes can carry it."""


def encode(metadata: Mapping[str, Any]) -> dict[str, str]:
    as_json = {}
    for key, value in metadata.items():
        if not isinstance(value, str) or _SURROGATE.search(value):
            try:
                as_json[key] = json.dumps(value, separators=(",", ":"))
            except (TypeError, ValueError):
                needed = "a string, a number or a list of them"
                raise DTypeError(needs("save", f"metadata {quoted(key)}", needed, quoted(value))) from None
    return {**metadata, **as_json, _JSON_KEYS: json.dumps(list(as_json))} if as_json else dict(metadata)


def decode(stored: dict[str, str]) -> dict[str, Any]:
    try:
        values = {key: json.loads(stored[key]) for key in set(json.loads(stored[_JSON_KEYS]))}
    except (KeyError, TypeError, ValueError, RecursionError):
        # There is no such list, or another program has edited the metadata since. Then the strings are what counts.
        return stored
    return {key: values.get(key, text) for key, text in stored.items() if key != _JSON_KEYS}
