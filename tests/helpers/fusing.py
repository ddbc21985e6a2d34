"""Backends that take programs and run them through the defaults, so that fusion can be tested without a compiler."""

import zlib

from xnpy.backends.numpy import NumpyBackend
from xnpy.core import defaults
from xnpy.core.accepting import accepts
from xnpy.core.programs.program import STEP_KINDS
from xnpy.core.rules import OPS


def backend(takes=lambda plan: True, *, channels_last=lambda plan: False):
    """It checks each call's rule again, which a replay does not."""

    class Fusing(NumpyBackend):
        step_kinds = frozenset(STEP_KINDS)

        @accepts(when=lambda plan: takes(plan))
        def run_program(self, /, *buffers, plan):
            OPS["run_program"].rule("run_program", self, buffers, plan)
            defaults.programs.run_program(self, buffers, plan)

        @accepts(when=lambda plan: takes(plan))
        def fused_product(self, /, *buffers, plan):
            OPS["fused_product"].rule("fused_product", self, buffers, plan)
            defaults.programs.fused_product(self, buffers, plan)

        @accepts(options=["merged_heads", "float32_parameters"])
        def attention(self, dst, q, k, v, mask=None, kv_len=None, /, *, plan):
            OPS["attention"].rule("attention", self, dst, q, k, v, mask, kv_len, plan)
            defaults.attention.attention(self, dst, q, k, v, mask, kv_len, plan)

        def prefers_channels_last(self, plan, dtype, /):
            return channels_last(plan)

    return Fusing()


def _by_whim(plan):
    return zlib.crc32(repr(plan).encode()) % 4 > 0


BACKENDS = {
    "willing": backend,
    "channels-last": lambda: backend(channels_last=lambda plan: True),
    "fickle": lambda: backend(_by_whim, channels_last=_by_whim),
}
