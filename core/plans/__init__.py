"""The parameters of the larger ops. Each plan is frozen, checks itself, and works out the shape of its result."""

from xnpy.core.plans.attention import AnyAttention, Attention, ExtendedAttention
from xnpy.core.plans.base import MOST_PADDING, per_axis
from xnpy.core.plans.moves import MOST_PARTS, Assembly, Indexing
from xnpy.core.plans.products import SCALE_BLOCK, ExpertGemm, Gemm, ScaledGemm
from xnpy.core.plans.rope import Rope, RopeCache
from xnpy.core.plans.spatial import SMALL_PADDING, Conv, ConvTranspose, Pool

__all__ = [
    "MOST_PADDING", "MOST_PARTS", "SCALE_BLOCK", "SMALL_PADDING", "AnyAttention", "Assembly", "Attention", "Conv",
    "ConvTranspose", "ExpertGemm", "ExtendedAttention", "Gemm", "Indexing", "Pool", "Rope", "RopeCache", "ScaledGemm",
    "per_axis",
]  # fmt: skip
