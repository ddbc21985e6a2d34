"""The numbers that DLPack gives to kinds of device and to special streams. Backends and tensors both use them."""

from typing import Final

CPU: Final = 1
CUDA: Final = 2
CUDA_HOST: Final = 3
HOST: Final = (CPU, 0)

NO_WAIT: Final = -1
"""The consumer asks for no ordering."""
UNKNOWN_STREAM: Final = 0
"""DLPack leaves 0 unused. Here it means that the producer did not say which stream it used."""
