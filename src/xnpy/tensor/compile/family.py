"""The signatures that share one structure, and the generated function that tells them apart.

Most leaves are steady: the same weight or number in every call. The reader only checks that they still are, so a model
costs it a few comparisons for each weight. The leaves that have been seen to vary make up a key. For `f(x)` with a
global `weight`, and with `k` naming a constant, the reader comes to this:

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
import contextlib
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Final, TypeAlias

from xnpy.core.generating import Names, define
from xnpy.core.spans import Region
from xnpy.tensor.compile import forms, steps
from xnpy.tensor.compile.coverage import Coverage
from xnpy.tensor.compile.forms import Overlaps
from xnpy.tensor.compile.replay import Replay
from xnpy.tensor.compile.signature import Signature
from xnpy.tensor.compile.snapshot import Snapshot
from xnpy.tensor.tensor import Tensor

Key: TypeAlias = tuple[Hashable, ...]
"""The form of each leaf that varies, and last the overlaps."""

Reading: TypeAlias = tuple[Key, tuple[Tensor[Any], ...]]
"""The key of a call, and its tensors that vary."""

_LARGEST_LITERAL: Final = 1 << 16

_MOST_IN_PAIRS: Final = 4
"""Up to this many tensors are compared pair by pair, which is quicker than sorting them."""


class Family:
    """Its leaves never change sides, as other threads may be reading. Another family takes its place."""

    def __init__(self, snapshot: Snapshot, varying: Sequence[int] = (), patience: int = 32) -> None:
        self.structure, self.coverage, self.varying = snapshot.steps, snapshot.coverage, varying
        self.forms, self._patience = snapshot.forms, patience
        self.signatures: dict[Key, Signature] = {}
        self.replays: dict[Key, Replay] = {}
        self.died: list[object] = []
        """Not empty once a steady object is gone. Its id may then be another's."""
        self.read: Callable[[tuple[Any, ...], dict[str, Any]], Reading | None] = lambda args, kwargs: None
        self.has_reader = False
        self.ports = [i for i in varying if i in snapshot.tensors]
        steady = snapshot.tensors.keys() - varying
        self.steady = {i: weakref.ref(snapshot.tensors[i], self.died.append) for i in sorted(steady)}
        self.views = {i: (weakref.ref(snapshot.tensors[i].storage), snapshot.tensors[i].layout) for i in steady}
        """A steady tensor whose storage or layout has been assigned to counts as another."""
        self._tables: list[object] = []
        self._identities = [
            self._held(snapshot, i) for i, step in enumerate(snapshot.steps) if step.test is steps.IDENTITY
        ]
        self._calls_at_first, self.work = 0, snapshot.work

    def _held(self, snapshot: Snapshot, i: int) -> object:
        with contextlib.suppress(TypeError):
            return weakref.ref(snapshot.values[i], self.died.append)
        return snapshot.values[i]

    def is_for(self, snapshot: Snapshot) -> bool:
        if self.coverage is not snapshot.coverage or self.structure != snapshot.steps:
            return False
        # An object may have taken the id of one that has died.
        return all(held() is not None for held in self._identities if type(held) is weakref.ref)

    def is_worth_keeping(self, coverage: Coverage) -> bool:
        """One with an older coverage only serves the signatures that it has."""
        return self.coverage is coverage or (bool(self.signatures) and not self.died)

    def has_run_like(self, key: Key) -> bool:
        """Whether an earlier call differed only in its tensors' forms, and so has most likely run the same code."""
        plain = [position for position, i in enumerate(self.varying) if i not in self.ports]
        return any(all(known[position] == key[position] for position in plain) for known in list(self.signatures))

    def changing(self) -> int | None:
        """A leaf in which the latest signatures differ."""
        latest = list(self.signatures)[-2:]
        columns = zip(self.varying, *latest, strict=False)
        return next((i for i, *found in columns if found and found[0] != found[-1]), None)

    def key_of(self, snapshot: Snapshot) -> Key:
        return *(snapshot.forms[i] for i in self.varying), snapshot.overlaps

    def _calls(self) -> int:
        return sum(signature.calls for signature in list(self.signatures.values()))

    def adapted_to(self, snapshot: Snapshot) -> "Family":
        """A family that can read the call of a snapshot with this structure, with the signatures that this one has."""
        changed = {i for i, form in snapshot.forms.items() if i not in self.steady and form != self.forms[i]}
        rebound = {i for i in self.steady if not self._is_still(i, snapshot.tensors[i])}
        if self.has_reader and not rebound and not self.died and changed <= set(self.varying):
            return self
        # Weights that are replaced after many calls are likely to stay, and each time it takes more calls to say so.
        will_stay = bool(rebound) and self._calls() - self._calls_at_first > self._patience
        reshaped = {i for i in rebound if snapshot.forms[i] != self.forms[i]}
        varying = sorted({*self.varying, *changed, *(reshaped if will_stay else rebound)})
        family = Family(snapshot, varying, self._patience * (2 if will_stay else 1))
        for key, signature in list(self.signatures.items()):
            known = dict(zip(self.varying, key, strict=False))
            family.add((*(known[i] if i in known else self.forms[i] for i in varying), key[-1]), signature)
        family._calls_at_first = family._calls()
        family.read, family.has_reader = _Writer(family, snapshot).reader(), True
        return family

    def _is_still(self, i: int, x: Tensor[Any]) -> bool:
        storage, layout = self.views[i]
        return x is self.steady[i]() and x.storage is storage() and x.layout is layout

    def add(self, key: Key, signature: Signature) -> None:
        self.signatures[key] = signature
        if recording := signature.recording:
            tables = [storage for table in recording.tables if (storage := table())]
            if len(tables) < len(recording.tables):
                signature.recording = None
                return
            self._tables += [weakref.ref(table, self.died.append) for table in tables]
            self.replays[key] = Replay(signature, recording, self.steady, self.ports)

    def remove(self, key: Key) -> None:
        self.signatures.pop(key, None)
        self.replays.pop(key, None)


class _Sharing:
    """Finds the overlaps of a call in which some tensor that varies may take part."""

    def __init__(self, family: Family, snapshot: Snapshot) -> None:
        self._steady, self._ports = family.steady, family.ports
        tensors = [snapshot.tensors[i] for i in family.steady]
        self.of_steady = forms.overlaps(family.steady, tensors)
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
    def __init__(self, family: Family, snapshot: Snapshot) -> None:
        self._family, self._snapshot, self._varying = family, snapshot, set(family.varying)
        self._names: Names = {**steps.HELPERS, "died": family.died, "place": bisect.bisect, "lie_apart": _lie_apart}
        self._named: dict[int, str] = {}
        self._is_holder = collections.Counter(step.parent for step in snapshot.steps)
        self._is_holder.update(step.expected[0] for step in snapshot.steps if step.test is steps.SAME)

    def _name_for(self, value: object) -> str:
        # An id stays out of the source, so that other objects of the same structure find it compiled.
        if value is None or type(value) is str or (type(value) is int and 0 <= value < _LARGEST_LITERAL):
            return repr(value)
        name = self._named.setdefault(id(value), f"k{len(self._named)}")
        self._names[name] = value
        return name

    def reader(self) -> Callable[[tuple[Any, ...], dict[str, Any]], Reading | None]:
        lines = [line for i in range(len(self._snapshot.steps)) for line in self._lines_of(i)]
        family, ports = self._family, "".join(f"v{i}, " for i in self._family.ports)
        key = "".join(
            f"(s{i}.dtype, id(s{i}.owner), l{i}.shape, l{i}.strides, a{i} % {forms.ALIGNMENT}, s{i}.readonly), "
            if i in self._snapshot.tensors
            else f"f{i}, "
            for i in family.varying
        )
        lines.append(f"if not died: return ({key}{self._overlaps(ports)},), ({ports})")
        # What is missing or of another kind raises, and then this is not the call's family.
        body = ["try:", *(f" {line}" for line in lines), "except Exception: return"]
        return define("args, kwargs", body, self._names, name="read")

    def _overlaps(self, listed: str) -> str:
        ports, sharing = self._family.ports, _Sharing(self._family, self._snapshot)
        if len(ports) <= _MOST_IN_PAIRS:
            apart = [f"(z{i} <= a{j} or z{j} <= a{i})" for i, j in itertools.combinations(ports, 2)]
        else:
            apart = [f"lie_apart({', '.join(f'(a{i}, z{i})' for i in ports)})"]
        if sharing.bounds:
            bounds = self._name_for(sharing.bounds)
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
                tensor, storage, layout = map(self._name_for, (self._family.steady[i], *self._family.views[i]))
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
