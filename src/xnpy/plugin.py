"""Everything that the author of a backend imports: the protocol, the types in its signatures, and a few helpers."""

from xnpy.core.accepting import accepts
from xnpy.core.backend import Backend
from xnpy.core.dtypes import Array, DType, Scalar
from xnpy.core.errors import bad_id, out_of_range
from xnpy.core.formats import QuantFormat
from xnpy.core.host import cast, checked_ids, strided, widen
from xnpy.core.kinds import (
    PRIMITIVE_UNARY_KINDS,
    UNARY_KINDS,
    ArgReduceKind,
    BinaryKind,
    CompareKind,
    GateKind,
    Option,
    ReduceKind,
    UnaryKind,
)
from xnpy.core.layout import MAX_RANK, Layout, Shape, coalesce
from xnpy.core.memory import MemoryStats
from xnpy.core.plans import (
    Assembly,
    Attention,
    Conv,
    ConvTranspose,
    ExpertGemm,
    ExtendedAttention,
    Gemm,
    Indexing,
    Pool,
    Rope,
    RopeCache,
    ScaledGemm,
)
from xnpy.core.programs.plans import FusedProduct, ProgramPlan
from xnpy.core.programs.program import Program, Step, StepKind
from xnpy.core.scalars import bit_pattern
from xnpy.core.storage import Storage
from xnpy.core.uniform import UniformRange, uniform_range

__all__ = [
    "MAX_RANK", "PRIMITIVE_UNARY_KINDS", "UNARY_KINDS", "ArgReduceKind", "Array", "Assembly", "Attention", "Backend",
    "BinaryKind", "CompareKind", "Conv", "ConvTranspose", "DType", "ExpertGemm", "ExtendedAttention", "FusedProduct",
    "GateKind", "Gemm", "Indexing", "Layout", "MemoryStats", "Option", "Pool", "Program", "ProgramPlan",
    "QuantFormat", "ReduceKind", "Rope", "RopeCache", "Scalar", "ScaledGemm", "Shape", "Step", "StepKind", "Storage",
    "UnaryKind", "UniformRange", "accepts", "bad_id", "bit_pattern", "cast", "checked_ids", "coalesce", "out_of_range",
    "strided", "uniform_range", "widen",
]  # fmt: skip
