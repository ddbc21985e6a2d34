"""Run an ONNX file on any backend. This package uses only xnpy's public names, and needs the extra `onnx`."""

import importlib.util

if not importlib.util.find_spec("onnx"):
    raise ModuleNotFoundError("xnpy.onnx needs the onnx package: pip install onnx", name="onnx")

from xnpy.onnx.graph import Port
from xnpy.onnx.loading import load
from xnpy.onnx.model import Model

__all__ = ["Model", "Port", "load"]
