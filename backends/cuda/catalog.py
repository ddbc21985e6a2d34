"""Compiling every kernel without running it: to check a toolchain, or to fill the disk cache ahead of time."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from xnpy.backends.cuda import assembly, compiler, programs
from xnpy.backends.cuda.compiler import Kernel
from xnpy.backends.cuda.launch import WIDTHS, templates
from xnpy.core.programs.plans import ProgramPlan


def kernels(plans: Iterable[ProgramPlan] = ()) -> list[Kernel]:
    """Every kernel that is written out, and those that are generated for plans like these."""
    generated = (template.text_of(instance) for plan in plans for template, instance in programs.instances_for(plan))
    written = (Kernel(template.file, instance) for template in templates for instance in template.instances.values())
    return [*written, *(assembly.TEMPLATE.text_of((word,)) for word in WIDTHS), *dict.fromkeys(generated)]


def precompile(wanted: Sequence[Kernel], architecture: str, *, threads: int) -> Iterator[str]:
    """Put kernels for an architecture such as "sm_90" in the disk cache, yielding each name when it is done."""
    with ThreadPoolExecutor(threads) as pool:
        done = pool.map(lambda kernel: compiler.cached(kernel, architecture, among_many=True), wanted)
        for kernel, _ in zip(wanted, done, strict=True):
            yield kernel.instance
