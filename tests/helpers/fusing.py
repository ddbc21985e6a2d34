"""Backends that take every program, through the defaults, and a way to see what fusion makes of a function."""

from xnpy.backends.numpy import NumpyBackend
from xnpy.core import defaults
from xnpy.core.graph import passes
from xnpy.core.programs.program import STEP_KINDS
from xnpy.core.rules import OPS
from xnpy.tensor.capture.recording import record


class Fusing(NumpyBackend):
    """It checks each call's rule again, which a replay does not."""

    step_kinds = frozenset(STEP_KINDS)

    def run_program(self, /, *buffers, plan):
        OPS["run_program"].rule("run_program", self, buffers, plan)
        defaults.programs.run_program(self, buffers, plan)

    def fused_product(self, /, *buffers, plan):
        OPS["fused_product"].rule("fused_product", self, buffers, plan)
        defaults.programs.fused_product(self, buffers, plan)


class ChannelsLast(Fusing):
    def prefers_channels_last(self, plan, dtype, /):
        return True


def traced(function, *examples):
    return record(function, examples)[0].graph


def fused(function, *examples):
    return passes.fuse(traced(function, *examples))
