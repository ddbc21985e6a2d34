"""The CPU pool as threadpoolctl sees it, so that a host limits it along with BLAS and OpenMP."""

from typing import Any

import threadpoolctl

from xnpy.core import registry


def _cpu() -> Any:
    return registry.backend("cpu")


def register(version: str) -> None:
    class Controller(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = internal_api = "xnpy"
        # threadpoolctl finds a pool through a loaded library. xnpy has none of its own, and always loads NumPy's.
        filename_prefixes = ("_multiarray_umath",)

        def get_num_threads(self) -> int:
            return int(_cpu().threads)

        def set_num_threads(self, num_threads: int) -> None:
            _cpu().threads = max(int(num_threads), 1)

        def get_version(self) -> str:
            return version

    threadpoolctl.register(Controller)
