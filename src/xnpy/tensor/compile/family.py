"""The signatures that share one structure, and their replays."""

import contextlib
import weakref
from collections.abc import Sequence

from xnpy.tensor.compile import steps
from xnpy.tensor.compile.coverage import Coverage
from xnpy.tensor.compile.reader import Key, Leaves, Reader, reader_for
from xnpy.tensor.compile.replay import Replay
from xnpy.tensor.compile.signature import Signature
from xnpy.tensor.compile.snapshot import Snapshot


class Family(Leaves):
    """Which of its leaves vary never changes, as other threads may be reading. A new family takes its place instead."""

    def __init__(self, snapshot: Snapshot, varying: Sequence[int] = (), patience: int = 32) -> None:
        super().__init__(snapshot, varying)
        self.structure, self.coverage = snapshot.steps, snapshot.coverage
        self.forms, self._patience = snapshot.forms, patience
        self.signatures: dict[Key, Signature] = {}
        self.replays: dict[Key, Replay] = {}
        self.read: Reader = lambda args, kwargs: None
        self.has_reader = False
        self._tables: list[object] = []
        self._identities = [
            self._held(snapshot, i) for i, step in enumerate(snapshot.steps) if step.test is steps.IDENTITY
        ]
        self._calls_at_first, self.work = 0, snapshot.work

    def _held(self, snapshot: Snapshot, i: int) -> object:
        """A weak reference to an object that the structure knows by its id, or the object if it allows none."""
        with contextlib.suppress(TypeError):
            return weakref.ref(snapshot.values[i], self.died.append)
        return snapshot.values[i]

    def is_for(self, snapshot: Snapshot) -> bool:
        if self.coverage is not snapshot.coverage or self.structure != snapshot.steps:
            return False
        # An object may have taken the id of one that has died.
        return all(held() is not None for held in self._identities if type(held) is weakref.ref)

    def is_worth_keeping(self, coverage: Coverage) -> bool:
        """A family with an older coverage gets no new signatures, so it is only kept for those that it has."""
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
        """This family if it can read the snapshot's call, and else one that can, with the same signatures."""
        changed = {i for i, form in snapshot.forms.items() if i not in self.steady and form != self.forms[i]}
        rebound = {i for i in self.steady if not self.is_still(i, snapshot.tensors[i])}
        if self.has_reader and not rebound and not self.died and changed <= set(self.varying):
            return self
        # A tensor that is replaced after many calls is most likely a new weight, so it stays steady. Each time that
        # happens, twice as many calls are needed for the next.
        will_stay = bool(rebound) and self._calls() - self._calls_at_first > self._patience
        reshaped = {i for i in rebound if snapshot.forms[i] != self.forms[i]}
        varying = sorted({*self.varying, *changed, *(reshaped if will_stay else rebound)})
        family = Family(snapshot, varying, self._patience * (2 if will_stay else 1))
        for key, signature in list(self.signatures.items()):
            known = dict(zip(self.varying, key, strict=False))
            family.add((*(known[i] if i in known else self.forms[i] for i in varying), key[-1]), signature)
        family._calls_at_first = family._calls()
        family.read, family.has_reader = reader_for(family, snapshot), True
        return family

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
