"""Operands that may be float32 beside half activations: norm weights and biases, rotary tables and additive masks."""

from typing import Final

from xnpy.core.dtypes import FLOATS

PARAMETER_DTYPES: Final = {dtype: frozenset({dtype, dtype.compute}) for dtype in FLOATS}
"""What a parameter may be, for each dtype of the activations."""

FLOAT32_PARAMETERS: Final = "float32_parameters"
"""The option that a call has if its parameters are wider than its activations."""
