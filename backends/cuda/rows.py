"""Launching a kernel that gives each row of a matrix to a group of threads."""

import functools
from typing import Final

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda.launch import FLOATS, PACK_BYTES, Instance, Template, each, row_threads
from xnpy.backends.cuda.memory import CudaStorage
from xnpy.backends.cuda.stream import Stream
from xnpy.core.dtypes import DType
from xnpy.core.layout import CACHE_SIZE

_MOST_THREADS, _MOST_BLOCKS = 1024, 8
_WINDOWS, _WINDOWS_IN_CLUSTER = 4, 8
_CLUSTER_FROM: Final = 512


def row_template(file: str, name: str, format: str) -> Template:
    return Template(file, name, format, each(["registers", "cluster", "memory"], FLOATS), enum="Hold")


@functools.lru_cache(maxsize=CACHE_SIZE)
def _shape(
    dtype: DType, cols: int, is_aligned: bool, is_few: bool, has_clusters: bool
) -> tuple[Instance, int, int, int]:
    """The instance, the width and height of a block, and the blocks in a cluster."""
    lanes = PACK_BYTES // dtype.itemsize
    windows = cols // lanes
    # A row that is not whole aligned windows needs a thread for each element at its two ends.
    least = 1 if is_aligned and cols % lanes == 0 else min(2 * lanes - 2, cols)
    hold, threads = "registers", -(-windows // _WINDOWS)
    spread = -(-windows // _WINDOWS_IN_CLUSTER)
    if has_clusters and threads > _CLUSTER_FROM and spread <= _MOST_BLOCKS * _MOST_THREADS:
        blocks = min(1 << ((spread - 1) // 256).bit_length(), _MOST_BLOCKS)
        return ("cluster", NAMES[dtype]), row_threads(-(-spread // blocks))[0], 1, blocks
    if threads > _MOST_THREADS:
        hold, threads = "memory", _MOST_THREADS
    elif is_few:
        # The time is then that of one thread's loads in a row.
        threads = min(windows, _MOST_THREADS)
    return (hold, NAMES[dtype]), *row_threads(max(threads, least)), 1


def launch_rows(stream: Stream, template: Template, dst: CudaStorage, rows: int, cols: int, *arguments: float) -> None:
    address, device = dst.byte_offset, stream.device
    instance, width, height, cluster = _shape(
        dst.dtype, cols, address % PACK_BYTES == 0, rows <= device.processors, device.has_clusters
    )
    blocks = -(-rows // height) * cluster
    template.launch(stream, instance, blocks, address, *arguments, width=width, height=height, cluster=cluster)
