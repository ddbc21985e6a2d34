"""A compiled function's signatures, and what happens in a call that has no replay."""

import contextlib
import dataclasses
import functools
import os
import sys
import time
import warnings
import weakref
from collections.abc import Callable
from typing import Any, Final, TypeAlias

from xnpy.core import postponing, setup_time
from xnpy.core.errors import CompileWarning
from xnpy.core.hooks import this_thread
from xnpy.core.messages import printable
from xnpy.core.storage import AnyBackend
from xnpy.tensor.compile import explain, steps
from xnpy.tensor.compile.budget import Budget
from xnpy.tensor.compile.coverage import Coverage
from xnpy.tensor.compile.doubt import NO_OPS, Doubt, DoubtError
from xnpy.tensor.compile.family import Family
from xnpy.tensor.compile.observer import Observer, can_observe
from xnpy.tensor.compile.reader import Key
from xnpy.tensor.compile.recording import Arenas, Recording, failure, record
from xnpy.tensor.compile.signature import Signature
from xnpy.tensor.compile.snapshot import Snapshot
from xnpy.tensor.compile.walk import take_snapshot
from xnpy.tensor.reflection import location

Args: TypeAlias = tuple[Any, ...]
Kwargs: TypeAlias = dict[str, Any]
Place: TypeAlias = tuple[Family, Key]

MOST_FAMILIES, MOST_SIGNATURES, MOST_RECORDINGS = 16, 1024, 64
"""The limit on signatures is for each family, and the others are for the function."""

_MOST_ATTEMPTS: Final = 8
"""A recording is void if it meets code that the signature did not cover yet, or fills an `lru_cache`."""

_REVIEW_EVERY: Final = 64
_SHORTEST_REST, _LONGEST_REST = 1024, 8192
"""In calls. If reading a short function's signatures does not pay, it is left off for a rest, longer each time."""


class Cache:
    """It has no lock. Threads that race may lose a count or repeat some work, but each finds a consistent family."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.families: tuple[Family, ...] = ()
        self._next_rest, self.rest = _SHORTEST_REST, 0
        """How many calls are to run without a look at their signature."""
        self._function, self._coverage, self._budget = function, Coverage({}), Budget()
        self._arenas: weakref.WeakValueDictionary[AnyBackend, Arenas] = weakref.WeakValueDictionary()
        self._doubt: Doubt | None = None
        """A doubt about the whole function, and not about one signature."""
        self._unspent_warnings = [CompileWarning]
        """A list, as only one of several threads can pop its entry."""
        self._runs = self._repeats = 0
        self._seconds = 0.0
        """Since the last review: the calls that ran uncompiled, those with a known signature, and the runs' time."""
        self._weight = 1.0
        """After a rest, each call that is counted stands for this many."""

    def explain(self) -> str:
        return explain.text(self._function, self.families, self._doubt)

    def call_while_watched(self, args: Args, kwargs: Kwargs) -> Any:
        """A call under a hook, or while another thread records.

        A recording and `check_finite` must see the function's own ops, so it runs uncompiled. A profile gets the fused
        ones.
        """
        if not getattr(this_thread.hook, "wants_fused_calls", False):
            return self._function(*args, **kwargs)
        places = []
        for family in self.families:
            if reading := family.read(args, kwargs):
                if replay := family.replays.get(reading[0]):
                    return replay.run_checked(args, kwargs, reading[1])
                places.append((family, reading[0]))
        return self.call_without_replay(args, kwargs, places)

    def call_without_replay(self, args: Args, kwargs: Kwargs, places: list[Place]) -> Any:
        """`places` are the families that could read the call, with its key in each."""
        current = next((place for place in places if place[0].coverage is self._coverage), None)
        signature = next(filter(None, (family.signatures.get(key) for family, key in places)), None)
        if not (signature or current) and self.families and (current := self._walk_to(args, kwargs, is_final=False)):
            signature = current[0].signatures.get(current[1])
        if signature:
            self._repeats += 1
            if signature.recording and current and (replay := self._replay_at(*current, args, kwargs)):
                return replay()
            if self._is_time_to_record(signature):
                return postponing.allowed(self._record, signature, args, kwargs)
        elif self._may_run_new_code(current):
            return postponing.allowed(self._observe, args, kwargs)
        else:
            signature = self._signature_at(*current) if current else Signature()
        start = time.perf_counter()
        result = self._function(*args, **kwargs)
        self._count(signature, time.perf_counter() - start)
        return result

    def _replay_at(self, family: Family, key: Key, args: Args, kwargs: Kwargs) -> Callable[[], Any] | None:
        """The call's replay, if its signature has a recording that the family lacks.

        That happens if one thread replaces a family while another adds the recording to the old one.
        """
        if key not in family.replays and (signature := family.signatures.get(key)):
            family.add(key, signature)
        if (replay := family.replays.get(key)) and (reading := family.read(args, kwargs)) and reading[0] == key:
            return functools.partial(replay.run_checked if this_thread.hook else replay.run, args, kwargs, reading[1])
        return None

    def _is_time_to_record(self, signature: Signature) -> bool:
        is_affordable = self._budget.allows_recording(signature.attempts, signature.seconds)
        return is_affordable and signature.awaits_recording() and can_observe()

    def _may_run_new_code(self, place: Place | None) -> bool:
        """Observing a first call costs some time, and saves a void recording if the call does run new code."""
        return self._budget.allows_observing() and not (place and place[0].has_run_like(place[1])) and can_observe()

    def _count(self, signature: Signature, seconds: float) -> None:
        signature.runs += 1
        signature.seconds += seconds * self._weight
        self._seconds += seconds
        self._runs += 1
        if self._runs >= _REVIEW_EVERY:
            # The counts are taken at once. A second thread's review would find them gone, and see no call repeat.
            repeats, seconds_each = self._repeats, self._seconds / _REVIEW_EVERY
            self._runs, self._repeats, self._seconds = 0, 0, 0.0
            self._review(repeats, seconds_each)

    def _snapshot(self, args: Args, kwargs: Kwargs, *, is_final: bool = True) -> Snapshot | None:
        """The call's snapshot, or None if the walk fails. Only a final failure warns, and stops the walks for a while.

        Before a call has been observed, a failure is not final: that call may do enough work to be worth a longer walk.
        """
        try:
            return take_snapshot(self._function, args, kwargs, self._coverage, self._budget.most_steps)
        except Exception as error:
            doubt = error.doubt if isinstance(error, DoubtError) else failure(self._function, error)
        if is_final:
            self._doubt, self.rest = doubt, _LONGEST_REST
            self._warn(doubt)
        return None

    def _walk_to(self, args: Args, kwargs: Kwargs, *, is_final: bool) -> Place | None:
        """The slow way to a call's signature, for when no family can read it."""
        if not self._budget.allows_walking():
            return None
        start = time.perf_counter()
        snapshot = self._snapshot(args, kwargs, is_final=is_final)
        place = self._place_of(snapshot) if snapshot else None
        self._budget.pay_for_walking(time.perf_counter() - start)
        return place

    def _place_of(self, snapshot: Snapshot) -> Place:
        old = next((each for each in self.families if each.is_for(snapshot)), None)
        family = old.adapted_to(snapshot) if old else Family(snapshot)
        others = [each for each in self.families if each is not old and each.is_worth_keeping(self._coverage)]
        self.families = (family, *others[: MOST_FAMILIES - 1])
        return family, family.key_of(snapshot)

    def _signature_at(self, family: Family, key: Key) -> Signature:
        signature = family.signatures.setdefault(key, new := Signature())
        self._budget.signatures += signature is new
        if len(family.signatures) > MOST_SIGNATURES:
            for old in [each for each in list(family.signatures) if each not in family.replays][: MOST_SIGNATURES // 4]:
                family.remove(old)
        return signature

    def _observe(self, args: Args, kwargs: Kwargs) -> Any:
        """Run a first call, and file it under the signature that it leaves behind, with any table that it has made."""
        observer = Observer()
        result = observer.run(observer, self._function, args, kwargs)
        known = self._coverage
        self._coverage = known.including(observer.code, observer.backends)
        self._budget.note_observation(found_new_code=self._coverage is not known)
        self._budget.note_work(observer.ops, observer.seconds)
        current = (family for family in self.families if family.coverage is self._coverage)
        read = ((family, reading[0]) for family in current if (reading := family.read(args, kwargs)))
        place = next(read, None) or self._walk_to(args, kwargs, is_final=True)
        # The call's time is not counted, as observing has slowed it.
        self._count(self._signature_at(*place) if place else Signature(), 0.0)
        return result

    def _record(self, signature: Signature, args: Args, kwargs: Kwargs) -> Any:
        start = setup_time.clock()
        if not (snapshot := self._snapshot(args, kwargs)):
            return self._function(*args, **kwargs)
        family, key = self._place_of(snapshot)
        if not family.has_reader:
            # A family gets its reader when it is found a second time, and a replay needs one.
            family, key = self._place_of(snapshot)
        signature = self._moved(signature, family, key)
        try:
            signature.recorded_by = os.getpid()
            outcome = record(snapshot, args, kwargs, self._arenas)
            self._budget.note_work(outcome.observer.ops, outcome.observer.seconds)
            signature.attempts += 1
            signature.runs += 1
            if isinstance(outcome.verdict, Recording):
                self._prepare(signature, outcome.verdict, (family, key), snapshot)
            elif outcome.verdict or signature.attempts >= _MOST_ATTEMPTS:
                signature.doubt = outcome.verdict or self._never_the_same()
            else:
                self._coverage = self._coverage.merged(outcome.coverage)
        finally:
            signature.recorded_by = 0
        self._budget.pay_for_recording(outcome.observer.ops, setup_time.clock() - start)
        if signature.doubt and signature.doubt != NO_OPS:
            self._budget.note_doubt()
            self._warn(signature.doubt)
        return outcome.result

    def _moved(self, signature: Signature, family: Family, key: Key) -> Signature:
        """The signature, filed under `key` in `family`. It may lie in an older family, from before the coverage grew.

        Then it is copied, since a recording depends on its family's steps, and another thread may be recording the old
        one.
        """
        if family.signatures.get(key) is signature:
            return signature
        for other in self.families:
            for old in [each for each, known in list(other.signatures.items()) if known is signature]:
                other.remove(old)
        return family.signatures.setdefault(key, dataclasses.replace(signature, recording=None, recorded_by=0))

    def _never_the_same(self) -> Doubt:
        remedy = "define the code beforehand, or let the cache hold more"
        return Doubt("keeps running new code or filling an lru_cache", location(self._function), remedy)

    def _prepare(self, signature: Signature, recording: Recording, place: Place, snapshot: Snapshot) -> None:
        self._make_room()
        (family, key), signature.recording = place, recording
        family.add(key, signature)
        try:
            if replay := family.replays.get(key):
                replay.prepare([snapshot.tensors[i] for i in family.ports])
        except Exception as error:
            signature.recording, signature.doubt = None, failure(self._function, error)
            family.replays.pop(key, None)

    def _make_room(self) -> None:
        """Drop the recording that has been replayed least since this last happened."""
        held = [(family, key, each.signature) for family in self.families for key, each in list(family.replays.items())]
        if len(held) >= MOST_RECORDINGS:
            family, key, signature = min(held, key=lambda each: each[2].replays - each[2].earlier_replays)
            signature.recording, signature.seconds, signature.attempts = None, 0.0, 0
            family.replays.pop(key, None)
            for *_, signature in held:
                signature.earlier_replays = signature.replays

    def _review(self, repeats: int, seconds_each: float) -> None:
        """Credit the budget with the latest calls, and rest if reading their signatures does not pay."""
        recorded = [replay for family in self.families for replay in list(family.replays.values())]
        counts = [(replay.signature.take_new_replays(), replay.recording.ops) for replay in recorded]
        replays = sum(count for count, _ in counts)
        work = max((family.work for family in self.families), default=0)
        if replays < _REVIEW_EVERY // 4 and not self._budget.allows_reading(work, seconds_each):
            self.rest, self._next_rest = self._next_rest, min(2 * self._next_rest, _LONGEST_REST)
        else:
            self._next_rest = _SHORTEST_REST
        self._weight = 1 + max(self.rest, 0) / _REVIEW_EVERY
        self._budget.earn(seconds_each * _REVIEW_EVERY * self._weight, sum(count * ops for count, ops in counts))
        if not replays and not repeats:
            self._doubt = self._churn()
            self._warn(self._doubt)

    def _churn(self) -> Doubt:
        """The doubt for a function whose signature never repeats."""
        changing = self.families[0].changing() if self.families else None
        if changing is None:
            remedy = "keep the structure of its arguments and state the same"
            return Doubt("gets a new signature in each call", location(self._function), remedy)
        structure = self.families[0].structure
        return Doubt(
            f"gets a new signature in each call, as {steps.name(structure, changing)} keeps changing",
            self._coverage.line_of(steps.words(structure, changing)) or location(self._function),
            "pass what changes in a tensor, and pad shapes to a few sizes",
        )

    def _warn(self, doubt: Doubt) -> None:
        """Warn once for each function, at the user's line."""
        category = None
        with contextlib.suppress(IndexError):
            category = self._unspent_warnings.pop()
        if category:
            level, frame = 1, sys._getframe()
            while frame.f_back and frame.f_globals.get("__name__", "").startswith("xnpy."):
                level, frame = level + 1, frame.f_back
            warnings.warn(
                f"compile: {explain.name_of(self._function)} runs uncompiled: {printable(str(doubt))}", category, level
            )
