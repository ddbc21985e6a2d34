"""Weight files: safetensors, sharded or not, and GGUF."""

from xnpy.weights.loading import Weights, load
from xnpy.weights.saving import save

__all__ = ["Weights", "load", "save"]
