"""Tensors and the array functions. Nothing here asks which backend it has."""

# First, as the other modules need the class, and its operators need them.
from xnpy.tensor.tensor import Tensor

__all__ = ["Tensor"]
