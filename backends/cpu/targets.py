"""The processors that kernels can be built for, and which of them this machine can run."""

import functools
import platform
from typing import Final

import llvmlite.binding as llvm

from xnpy.core.errors import ArgumentError, needs
from xnpy.kernels.cpu.target import Target

_MACHINE: Final = platform.machine().lower()
_ARCHITECTURE: Final = {"x86_64": "x86-64", "amd64": "x86-64", "aarch64": "arm64"}.get(_MACHINE, _MACHINE)

# What the x86-64 levels add, as LLVM names it. LLVM cannot be asked: it aborts on a processor that it does not know.
_V2: Final = ("cx16", "popcnt", "sahf", "sse3", "sse4.1", "sse4.2", "ssse3")
_V3: Final = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave")
_V4: Final = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
_X86_64: Final = {"x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4, "haswell": _V3}

_FEATURES_BY_NAME: Final = {"generic": (), **(_X86_64 if _ARCHITECTURE == "x86-64" else {})}

NAMES: Final = ("native", *_FEATURES_BY_NAME)


@functools.cache
def native() -> Target:
    """This very processor."""
    found: dict[str, bool] = llvm.get_host_cpu_features()
    if not found:
        # Without its features, the processor's name could bring in instructions that a virtual machine hides.
        return Target(_ARCHITECTURE, "generic")
    present = sorted(feature for feature in found if found[feature])
    absent = sorted(feature for feature in found if not found[feature])
    return Target(_ARCHITECTURE, llvm.get_host_cpu_name(), tuple(present), tuple(absent))


def named(name: str, op: str, argument: str) -> Target:
    """`op` and `argument` say where the name came from, for the error if it is unknown."""
    if name not in NAMES:
        raise ArgumentError(needs(op, argument, f"one of {', '.join(NAMES)}", repr(name)))
    return native() if name == "native" else Target(_ARCHITECTURE, name, _FEATURES_BY_NAME[name])


def lacking(target: Target) -> list[str]:
    """The target's instruction sets that this machine does not have. It can run the target if there are none."""
    return [feature for feature in target.features if not native().has(feature)]


def vectors(target: Target) -> str:
    """The widest vector instructions that the target has."""
    return next((name for name in ("avx512f", "avx2", "neon") if target.has(name)), "portable code")


def rank(target: Target) -> tuple[bool, bool, bool, int, str]:
    """Higher for a target whose code is likely to be faster here."""
    return target == native(), target.has("avx512f"), target.has("avx2"), len(target.features), target.cpu
