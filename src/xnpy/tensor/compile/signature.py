"""What is known of the calls with one signature."""

import dataclasses
import os

from xnpy.tensor.compile.doubt import Doubt
from xnpy.tensor.compile.recording import Recording


@dataclasses.dataclass(eq=False, slots=True)
class Signature:
    runs: int = 0
    """The calls in which the function itself ran."""
    replays: int = 0
    earlier_replays: int = 0
    """What `replays` was when the cache last had to make room."""
    reviewed_replays: int = 0
    """What `replays` was when the budget was last credited."""
    seconds: float = 0.0
    """What the runs took, which a recording would have to beat."""
    recording: Recording | None = None
    doubt: Doubt | None = None
    attempts: int = 0
    recorded_by: int = 0
    """The process in which a thread is recording it now. A forked child need not wait for that thread."""

    @property
    def calls(self) -> int:
        return self.runs + self.replays

    def take_new_replays(self) -> int:
        count, self.reviewed_replays = self.replays - self.reviewed_replays, self.replays
        return count

    def awaits_recording(self) -> bool:
        return not (self.recording or self.doubt or (self.recorded_by and self.recorded_by == os.getpid()))
