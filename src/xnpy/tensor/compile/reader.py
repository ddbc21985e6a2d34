"""The generated function that checks whether a call has a family's structure, and tells its signatures apart.

The leaves of a structure are its tensors and plain values. Most are steady: the same weight or number in every call.
The reader only checks that they still are, so a model costs it a few comparisons for each weight. The leaves that have
been seen to vary make up a key. For `f(x)` with a global `weight`, and with `k` naming a constant, it comes to this:

    def read(args, kwargs):
        try:
            if not (len(args) == 1): return
            v2 = args[0]
            if type(v2) is not Tensor: return
            s2, l2 = v2.storage, v2.layout
            ...
            if (x := k1['weight']) is not k2() or x.storage is not k3() or x.layout is not k4: return
            if not died: return ((s2.dtype, id(s2.owner), l2.shape, l2.strides, a2 % 16, s2.readonly), shared), (v2,)
        except Exception: return
"""

import bisect
import collections
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Final, TypeAlias

from xnpy.core.generating import Names, define
from xnpy.core.spans import Region
from xnpy.tensor.compile import forms, steps
from xnpy.tensor.compile.forms import Overlaps
from xnpy.tensor.compile.snapshot import Snapshot
from xnpy.tensor.tensor import Tensor

Key: TypeAlias = tuple[Hashable, ...]
"""The form of each leaf that varies, and last the overlaps."""

Reading: TypeAlias = tuple[Key, tuple[Tensor[Any], ...]]
"""The key of a call, and its tensors that vary."""

Reader: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Reading | None]
"""Takes a call's arguments, and gives None if the call is not of its family."""

_LARGEST_LITERAL: Final = 1 << 16

_MOST_IN_PAIRS: Final = 4
"""Up to this many tensors are compared pair by pair, which is quicker than sorting them."""


class Leaves:
    """Which leaves vary, and weak references to the tensors that do not. A leaf is named by its step's number."""

    def __init__(self, snapshot: Snapshot, varying: Sequence[int]) -> None:
        self.varying = varying
        self.died: list[object] = []
        """Not empty once a steady object is gone, as another object may then get its id."""
        self.ports = [i for i in varying if i in snapshot.tensors]
        """The tensors that vary, which a replay is given."""
        steady = snapshot.tensors.keys() - varying
        self.steady = {i: weakref.ref(snapshot.tensors[i], self.died.append) for i in sorted(steady)}
        self.views = {i: (weakref.ref(snapshot.tensors[i].storage), snapshot.tensors[i].layout) for i in steady}
        """Each steady tensor's storage and layout. A user may assign to those, which makes it another tensor."""

    def is_still(self, i: int, x: Tensor[Any]) -> bool:
        storage, layout = self.views[i]
        return x is self.steady[i]() and x.storage is storage() and x.layout is layout


def reader_for(leaves: Leaves, snapshot: Snapshot) -> Reader:
    return _Writer(leaves, snapshot).reader()


class _Sharing:
    """Finds the overlaps of a call in which a tensor that varies may share memory with another."""

    def __init__(self, leaves: Leaves, snapshot: Snapshot) -> None:
        self._steady, self._ports = leaves.steady, leaves.ports
        tensors = [snapshot.tensors[i] for i in leaves.steady]
        self.of_steady = forms.overlaps(leaves.steady, tensors)
        self._region = Region(map(forms.span, tensors))
        self.bounds = Region((0, *forms.span(x)[1:]) for x in tensors).bounds()
        """Where the steady memory starts and stops, in whichever space."""

    def among(self, *ports: Tensor[Any]) -> Overlaps:
        if not any(self._region.meets(forms.span(x)) for x in ports):
            return forms.overlaps(self._ports, ports) | self.of_steady
        tensors: dict[int, Any] = {i: tensor() for i, tensor in self._steady.items()}
        order = sorted((tensors := tensors | dict(zip(self._ports, ports, strict=True))).keys())
        return forms.overlaps(order, [tensors[i] for i in order])


def _lie_apart(*ranges: tuple[int, int]) -> bool:
    return all(stop <= start for (_, stop), (start, _) in itertools.pairwise(sorted(ranges)))


class _Writer:
    """Writes a reader's source.

    In it, `v3` is the value of step 3, and `f3` its form. For a tensor, `s3` and `l3` are the storage and the layout,
    and its bytes run from `a3` to `z3`.
    """

    def __init__(self, leaves: Leaves, snapshot: Snapshot) -> None:
        self._leaves, self._snapshot, self._varying = leaves, snapshot, set(leaves.varying)
        self._names: Names = {**steps.HELPERS, "died": leaves.died, "place": bisect.bisect, "lie_apart": _lie_apart}
        self._named: dict[int, str] = {}
        self._is_holder = collections.Counter(step.parent for step in snapshot.steps)
        self._is_holder.update(step.expected[0] for step in snapshot.steps if step.test is steps.SAME)

    def _name_for(self, value: object) -> str:
        # Large integers, such as ids, get names too. Equal structures then have equal source, which is compiled once.
        if value is None or type(value) is str or (type(value) is int and 0 <= value < _LARGEST_LITERAL):
            return repr(value)
        name = self._named.setdefault(id(value), f"k{len(self._named)}")
        self._names[name] = value
        return name

    def reader(self) -> Reader:
        lines = [line for i in range(len(self._snapshot.steps)) for line in self._lines_of(i)]
        leaves, ports = self._leaves, "".join(f"v{i}, " for i in self._leaves.ports)
        key = "".join(
            f"(s{i}.dtype, id(s{i}.owner), l{i}.shape, l{i}.strides, a{i} % {forms.ALIGNMENT}, s{i}.readonly), "
            if i in self._snapshot.tensors
            else f"f{i}, "
            for i in leaves.varying
        )
        lines.append(f"if not died: return ({key}{self._overlaps(ports)},), ({ports})")
        # What is missing or of another kind raises, and then this is not the call's family.
        body = ["try:", *(f" {line}" for line in lines), "except Exception: return"]
        return define("args, kwargs", body, self._names, name="read")

    def _overlaps(self, listed: str) -> str:
        """The source for the call's overlaps: those of the steady tensors, if the `listed` ports lie apart."""
        ports, sharing = self._leaves.ports, _Sharing(self._leaves, self._snapshot)
        if len(ports) <= _MOST_IN_PAIRS:
            apart = [f"(z{i} <= a{j} or z{j} <= a{i})" for i, j in itertools.combinations(ports, 2)]
        else:
            apart = [f"lie_apart({', '.join(f'(a{i}, z{i})' for i in ports)})"]
        if sharing.bounds:
            bounds = self._name_for(sharing.bounds)
            # A tensor lies in a gap of the steady memory if both its ends come after the same even number of bounds.
            apart += [f"(n := place({bounds}, a{i})) == place({bounds}, z{i} - 1) and not n & 1" for i in ports]
        usual = self._name_for(sharing.of_steady)
        return f"{usual} if {' and '.join(apart)} else {self._name_for(sharing.among)}({listed})" if apart else usual

    def _lines_of(self, i: int) -> list[str]:
        step, snapshot, v = self._snapshot.steps[i], self._snapshot, f"v{i}"
        key = self._name_for(snapshot.constants.get(i, step.key))
        if step.access is steps.ATTRIBUTE:
            value = f"v{step.parent}.{step.key}"
        else:
            value = step.access.source.format(holder=f"v{step.parent}", key=key)
        if step.test is steps.TENSOR:
            if i not in self._varying:
                tensor, storage, layout = map(self._name_for, (self._leaves.steady[i], *self._leaves.views[i]))
                has_moved = f"x.storage is not {storage}() or x.layout is not {layout}"
                return [f"if (x := {value}) is not {tensor}() or {has_moved}: return"]
            return [
                f"if type({v} := {value}) is not Tensor: return",
                f"s{i} = {v}.storage; l{i} = {v}.layout; n = s{i}.dtype.itemsize",
                f"a{i} = s{i}.byte_offset + l{i}.start * n; z{i} = s{i}.byte_offset + l{i}.stop * n",
            ]
        if step.test in (steps.PLAIN, steps.DATA):
            form = f"{step.test}_form({v} := {value})"
            if i in self._varying:
                return [f"if not (f{i} := {form}): return"]
            differs = f"{form} != {self._name_for(snapshot.forms[i])}"
            if step.test is steps.DATA:
                return [f"if {differs}: return"]
            if (known := snapshot.values[i]) is None or type(known) is bool:
                return [f"if {value} is not {known}: return"]
            self._names[f"p{i}"] = known
            return [f"if {value} is not p{i} and {differs}: return"]
        is_settled = step.access is steps.CONSTANT and step.test not in (steps.SIZE, steps.SPELT, steps.CODE)
        if step.test is steps.ANY or is_settled:
            return [f"{v} = {value}"] if self._is_holder[i] else []
        test = step.test.format(*map(self._name_for, step.expected), value=v)
        return [f"if not ({test.replace(v, f'({v} := {value})', 1)}): return"]
