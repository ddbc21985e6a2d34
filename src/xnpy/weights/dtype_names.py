"""What weight files call each dtype. safetensors and GGUF use the same names, such as "F32" and "I64"."""

from typing import Final

from xnpy.core.dtypes import DType, bfloat16, bool_, float8_e4m3fn, float8_e5m2

_LETTERS: Final = {"signed": "I", "unsigned": "U", "float": "F"}
_IRREGULAR: Final = {bool_: "BOOL", bfloat16: "BF16", float8_e4m3fn: "F8_E4M3", float8_e5m2: "F8_E5M2"}

DTYPES_BY_NAME: Final = {
    _IRREGULAR.get(dtype) or f"{_LETTERS[dtype.category]}{8 * dtype.itemsize}": dtype for dtype in DType
}
