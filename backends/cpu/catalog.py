"""Building kernels ahead of time, for any target of this architecture."""

from collections.abc import Iterator, Sequence

from xnpy.backends.cpu import compiler
from xnpy.backends.cpu.kernel_cache import Instance, KernelCache, complete_targets
from xnpy.backends.disk_cache import unwritable
from xnpy.kernels.cpu.target import Target


def precompile(instances: Sequence[Instance], target: Target) -> Iterator[str]:
    """Yields each kernel's name once it is in the disk cache, and at the end marks the target as complete."""
    cache = KernelCache(target)
    for instance in instances:
        compiler.build(instance, cache)
        yield instance.name
    # The cache ignores a failed write and drops entries when it is full, so only reading them back is proof.
    if all(cache.read(instance) for instance in instances):
        cache.mark_complete(instances)
        if target in complete_targets():
            return
    raise unwritable()
