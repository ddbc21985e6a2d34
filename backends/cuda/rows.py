"""The grid of a kernel that gives each row of a matrix to a group of threads."""

import functools
from collections.abc import Iterable
from typing import Final

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.launch import PACK_BYTES, Instance, Template, each, row_threads
from xnpy.backends.cuda.memory import CudaStorage
from xnpy.backends.cuda.stream import Grid
from xnpy.core.dtypes import DType
from xnpy.core.layout import CACHE_SIZE

_MOST_THREADS: Final = constant("rows.cuh", "MOST_ROW_THREADS")
_MOST_BLOCKS: Final = constant("rows.cuh", "MOST_ROW_BLOCKS")
_WINDOWS: Final = constant("rows.cuh", "ROW_WINDOWS")
_WINDOWS_IN_CLUSTER: Final = constant("rows.cuh", "ROW_WINDOWS_IN_CLUSTER")
_CLUSTER_FROM: Final = 512
"""A row that needs more threads than this is spread over a cluster of blocks, if the card has clusters."""


def row_template(file: str, name: str, dtypes: Iterable[str | Instance]) -> Template:
    return Template(file, name, each(["registers", "cluster", "memory"], dtypes), scope="Hold")


@functools.lru_cache(maxsize=CACHE_SIZE)
def _shape(
    dtypes: tuple[DType, ...], cols: int, is_aligned: bool, is_few: bool, most_blocks: int
) -> tuple[Instance, int, int, int]:
    """The instance, the width and height of a block, and the blocks in a cluster."""
    lanes, names = PACK_BYTES // dtypes[0].itemsize, [NAMES[dtype] for dtype in dtypes]
    windows = cols // lanes
    # A row that is not whole aligned windows needs a thread for each element at its two ends.
    least = 1 if is_aligned and cols % lanes == 0 else min(2 * lanes - 2, cols)
    hold, threads = "registers", -(-windows // _WINDOWS)
    spread = -(-windows // _WINDOWS_IN_CLUSTER)
    if most_blocks and threads > _CLUSTER_FROM and spread <= most_blocks * _MOST_THREADS:
        blocks = min(1 << ((spread - 1) // 256).bit_length(), most_blocks)
        return ("cluster", *names), row_threads(-(-spread // blocks))[0], 1, blocks
    if threads > _MOST_THREADS:
        hold, threads = "memory", _MOST_THREADS
    elif is_few:
        # Few rows leave the card idle, so each window gets a thread, and no thread waits for several loads.
        threads = min(windows, _MOST_THREADS)
    return (hold, *names), *row_threads(max(threads, least)), 1


@functools.cache
def _largest_cluster(device: Device, template: Template, instance: Instance) -> int:
    return device.largest_cluster(template.function(device, instance).load, _MOST_THREADS)


def instance_and_grid(
    device: Device, template: Template, dst: CudaStorage, rows: int, cols: int, *parameters: DType
) -> tuple[Instance, Grid]:
    row = (dst.dtype, *parameters), cols, dst.byte_offset % PACK_BYTES == 0, rows <= device.processors
    instance, width, height, cluster = _shape(*row, _MOST_BLOCKS * device.has_clusters)
    if cluster > 1 and cluster > (largest := _largest_cluster(device, template, instance)):
        instance, width, height, cluster = _shape(*row, largest)
    return instance, (-(-rows // height) * cluster, width, height, 0, cluster)
