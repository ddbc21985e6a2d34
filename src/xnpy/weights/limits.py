"""The most that a header may claim. Real files stay well below, and a damaged one is refused before it costs much."""

from typing import Final

HEADER_BYTES: Final = 100_000_000
"""For any header or index. It is the safetensors library's limit too, so that library opens all that `save` writes."""

GGUF_TENSORS: Final = 1 << 20
GGUF_PARTS: Final = (1 << 16) - 1
GGUF_KEYS: Final = 1 << 16
GGUF_NAME_BYTES: Final = 1 << 16
"""For a key or a tensor's name."""
GGUF_STRING_BYTES: Final = 64 << 20
"""A whole tokenizer.json may be one string."""
GGUF_ARRAY_STRING_BYTES: Final = 1 << 20
GGUF_ARRAY_LENGTH: Final = 1 << 21
GGUF_ARRAY_ITEMS: Final = 1 << 23
"""In all arrays together."""
GGUF_ARRAY_DEPTH: Final = 8
