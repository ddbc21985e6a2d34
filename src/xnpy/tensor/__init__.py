"""Tensors and the array functions. Nothing here asks which backend it has."""

from xnpy.tensor import methods
from xnpy.tensor.tensor import Tensor

methods.bind()

__all__ = ["Tensor"]
