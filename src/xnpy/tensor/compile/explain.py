"""The text that `explain()` gives."""

import collections
import reprlib
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final

from xnpy.core.graph.graph import Node
from xnpy.core.layout import dense
from xnpy.core.messages import printable
from xnpy.tensor.compile import steps
from xnpy.tensor.compile.doubt import Doubt
from xnpy.tensor.compile.family import Family
from xnpy.tensor.compile.reader import Key
from xnpy.tensor.compile.signature import Signature
from xnpy.tensor.reflection import location

_MOST_LEAVES: Final = 8
_MOST_UNRECORDED: Final = 20


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(getattr(function, "func", function), "__qualname__", type(function).__qualname__))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _plain(form: Any) -> str:
    cls, *parts = form
    if cls is float:
        return repr(struct.unpack("d", parts[0])[0])
    if cls is tuple:
        return f"({', '.join(map(_plain, parts[:6]))}{', ...' * (len(parts) > 6)})"
    is_as_it_was = len(parts) == 1 and type(parts[0]) is cls
    return reprlib.repr(parts[0]) if is_as_it_was else f"<{cls.__name__}>"


def _tensor(form: Any) -> str:
    dtype, _, shape, strides, misalignment, readonly = form
    notes = [f" with strides {strides}"] * (strides != dense(shape).strides) + [" unaligned"] * bool(misalignment)
    return f"{dtype}{list(shape)}{''.join(notes)}{' read-only' * readonly}"


def _heading(family: Family, key: Key) -> str:
    """The arguments themselves, and whatever else tells this signature from the others."""
    known, structure = family.forms | dict(zip(family.varying, key, strict=False)), family.structure
    shown = [i for i in known if i in family.varying or structure[i].parent in (0, 1)]
    leaves = [
        f"{steps.name(structure, i)}: {_tensor(known[i])}"
        if structure[i].test is steps.TENSOR
        else f"{steps.name(structure, i)}={_plain(known[i])}"
        for i in shown[:_MOST_LEAVES]
    ]
    return f"({', '.join(leaves)}{', ...' * (len(shown) > _MOST_LEAVES)})"


def _kernel(node: Node) -> tuple[str, ...]:
    written = ", ".join(f"{value.buffer.dtype}{list(value.layout.shape)}" for value in node.writes)
    if not node.parts:
        return (f"{node.name} -> {written} at {node.line}",)
    ops_by_line = collections.defaultdict(list)
    for op, line in node.parts:
        ops_by_line[line].append(op)
    return f"{node.name} -> {written}", *(f"  {', '.join(ops)} at {line}" for line, ops in ops_by_line.items())


def _lines(family: Family, key: Key, signature: Signature) -> Iterator[str]:
    calls = f"{_heading(family, key)}: {_counted(signature.calls, 'call')}"
    if not (recording := signature.recording):
        why = "seen once" if signature.calls == 1 else "not recorded yet"
        yield f"{calls}, uncompiled: {signature.doubt or why}"
        return
    nodes = recording.graph.nodes
    size = f"{_counted(recording.ops, 'op')} in {_counted(len(nodes), 'kernel')}"
    yield f"{calls}, {signature.replays:,} replayed; {size}"
    # Equal layers run equal kernels, so each is listed once, where it first comes.
    for (first, *others), count in collections.Counter(map(_kernel, nodes)).items():
        yield f"{count:>5} x {first}"
        yield from (f"        {line}" for line in others)


def text(function: Callable[..., Any], families: Sequence[Family], doubt: Doubt | None) -> str:
    found = [(family, *each) for family in families[::-1] for each in list(family.signatures.items())]
    lines = [f"{name_of(function)} at {location(function)}: {_counted(len(found), 'signature')}"]
    lines += [f"It runs uncompiled when {doubt}"] if doubt else []
    others = sorted((each for each in found if not each[2].recording), key=lambda each: -each[2].calls)
    for each in [*(each for each in found if each[2].recording), *others[:_MOST_UNRECORDED]]:
        lines += ["", *_lines(*each)]
    if left := others[_MOST_UNRECORDED:]:
        lines += ["", f"{len(left):,} more, with {_counted(sum(each[2].calls for each in left), 'call')}, uncompiled"]
    return "\n".join(map(printable, lines))
