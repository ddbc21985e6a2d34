"""Making a tensor of parts, with few calls."""

import functools
from collections.abc import Sequence

from xnpy.core.defaults import copies
from xnpy.core.graph.current import current_tracer
from xnpy.core.hooks import this_thread
from xnpy.core.layout import CACHE_SIZE, Layout, Shape
from xnpy.core.plans import MOST_PARTS, Assembly
from xnpy.core.storage import S


@functools.lru_cache(maxsize=CACHE_SIZE)
def _plan(dst: Layout, *parts: tuple[Shape, Layout]) -> Assembly:
    return Assembly(dst, parts)


def plans_for(dst: Layout, parts: Sequence[tuple[Shape, Layout]]) -> list[Assembly]:
    """The plans that copy any number of parts into dst. Each part is its corner in dst, and its source's layout."""
    return [_plan(dst, *parts[first : first + MOST_PARTS]) for first in range(0, len(parts), MOST_PARTS)]


def assemble(dst: S, sources: Sequence[S], plans: Sequence[Assembly]) -> None:
    """Copy each part from its source."""
    backend, first = dst.owner, 0
    for plan in plans:
        buffers = dst, *sources[first : first + MOST_PARTS]
        # A recording gets a plain copy for each part: fusion can join those to other ops, and calls cost it little.
        if len(buffers) == 2 or (this_thread.hook and current_tracer()):
            copies.assemble(backend, buffers, plan)
        else:
            backend.assemble(*buffers, plan=plan)
        first += MOST_PARTS
