"""An OpenCL backend for xnpy."""

from xnpy_opencl.backend import OpenClBackend
from xnpy_opencl.device import OpenClStorage

__all__ = ["OpenClBackend", "OpenClStorage"]
