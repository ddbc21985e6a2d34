"""Changing where a node finds the elements of one operand, in whichever keyword or plan its op says so."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

from xnpy.core.definition import layouts_of
from xnpy.core.errors import ArgumentError
from xnpy.core.graph.graph import Node, Value
from xnpy.core.layout import Layout
from xnpy.core.plans.base import Plan
from xnpy.core.programs.plans import FusedProduct


def _variants(holder: Any, old: Layout, new: Layout) -> Iterator[Any]:
    """Copies of `holder`, each with one of the places that hold `old` changed."""
    if type(holder) is Layout and holder == old:
        yield new
    elif type(holder) is tuple:
        for i, item in enumerate(holder):
            yield from ((*holder[:i], variant, *holder[i + 1 :]) for variant in _variants(item, old, new))
    elif type(holder) is dict:
        for name, item in holder.items():
            yield from (holder | {name: variant} for variant in _variants(item, old, new))
    elif type(holder) is FusedProduct:
        # Its `layouts` only repeat those of its parts, which a backend reads. So it is built anew from changed parts.
        for parts in _variants((holder.product, holder.after, holder.before), old, new):
            # A variant that moves the sums in only one of the parts is refused, and is never the wanted one.
            with contextlib.suppress(ArgumentError):
                yield FusedProduct(*parts)
    elif isinstance(holder, Plan):
        for fields in _variants(vars(holder), old, new):
            vars(plan := copy.copy(holder)).update(fields)
            yield plan


def with_layout(node: Node, position: int, value: Value) -> Node | None:
    """The node with another value, which differs in its layout's offset. None if no keyword holds that layout.

    Two operands may have equal layouts, so each place is tried, and the op's record tells which was the right one.
    """
    values = [*node.values[:position], value, *node.values[position + 1 :]]
    changed, wanted = node.with_values(values), [each.layout for each in values]
    for keywords in _variants(changed.keywords, node.values[position].layout, value.layout):
        if [layout for _, layout in layouts_of(node.method.op, changed.arguments, keywords, Value)] == wanted:
            return dataclasses.replace(changed, keywords=keywords)
    return None
