"""Backends with one subtle fault each. Importing a family registers its mutants."""

from mutants import (
    dtypes,
    elementwise,
    fused,
    indexing,
    life_cycle,
    parameters,
    products,
    programs,
    quantized,
    reductions,
    scaled,
    spatial,
    storage,
    transformer,
)
from mutants.making import MUTANTS

__all__ = [
    "MUTANTS",
    "dtypes",
    "elementwise",
    "fused",
    "indexing",
    "life_cycle",
    "parameters",
    "products",
    "programs",
    "quantized",
    "reductions",
    "scaled",
    "spatial",
    "storage",
    "transformer",
]
