"""How a mutant is declared, and the kinds of faulty arithmetic that the families share."""

import copy
from dataclasses import dataclass

import numpy as np

from xnpy import plugin
from xnpy.backends.numpy import NumpyBackend as Base
from xnpy.core.formats import QUANT_FORMATS
from xnpy.core.programs.program import STEP_KINDS
from xnpy.core.rules import OPS


@dataclass(frozen=True)
class Mutant:
    backend: type
    cases: str
    """The start of the ids of the cases that get to catch it."""
    complaint: str
    """What the failure must say."""


MUTANTS = {}


def mutant(cases, *, member=None, complaint="elements are wrong", **declarations):
    """Register a class, or a function as the one override of `member`, which is by default the op of `cases`."""

    def register(faulty):
        name, members = faulty.__name__, {member or cases.partition("/")[0]: faulty, **declarations}
        assert name not in MUTANTS
        MUTANTS[name] = Mutant(faulty if isinstance(faulty, type) else type(name, (Base,), members), cases, complaint)
        return faulty

    return register


def computing_ops():
    return [name for name, op in OPS.items() if op.writes != 0 and name != "upload"]


def override(op, cases, faulty, *, complaint="elements are wrong", **members):
    """Register `faulty` as the override of `op` in a backend that takes every format and step."""
    members |= {op: faulty, "quantized_formats": frozenset(QUANT_FORMATS), "step_kinds": frozenset(STEP_KINDS)}
    mutant(cases, complaint=complaint)(type(f"{op}_{faulty.__name__}", (Base,), members))


def load(storage, *shape):
    """A dense operand in its compute type."""
    return plugin.widen(storage.dense(*shape)).copy()


def store(dst, values):
    dst.array[: values.size] = plugin.cast(np.ravel(values), dst.dtype)


def rounded(values, dtype):
    return plugin.widen(plugin.cast(values, dtype))


def as_tf32(backend, storage):
    """A copy of a float32 storage with 10 bits of fraction."""
    bits = (storage.array.view(np.uint32) + 0x1000) & 0xFFFFE000
    return backend.from_numpy(bits.view(np.float32))


def sum_in_order(values, axis, dtype=None):
    return np.cumsum(values, axis=axis, dtype=dtype or values.dtype).take(-1, axis=axis)


def changed(plan, **fields):
    """A plan with other fields, unchecked."""
    plan = copy.copy(plan)
    for name, value in fields.items():
        object.__setattr__(plan, name, value)
    return plan
