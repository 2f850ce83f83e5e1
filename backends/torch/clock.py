"""How calls of `step()` and real updates add up to a position. Nothing here touches torch."""

import logging
import sys
from collections.abc import Iterator
from types import FrameType

from lrsched.errors import warn
from lrsched.plan import announce
from lrsched.state import ClockFlags

_log = logging.getLogger("lrsched")

# These call step() once per process, or after a skipped update, and their users cannot help it.
_TRAINERS = {"accelerate", "lightning", "pytorch_lightning", "transformers"}
# No loss scaler skips this many updates in a row.
_STALL = 256


class Clock:
    """`step()` advances the position by one, but at most once per real update."""

    def __init__(self, position: int, counts_calls: bool) -> None:
        self.position = position
        self.counts_calls = counts_calls
        self.pending = False  # An update is waiting for its call.
        self.settled = False  # Nothing has happened that the next update must look into.
        self.restored = False  # The optimizer was restored since the last update.
        self.placed = position > 0  # The position was set since the last update.
        self.observed = False  # Updates are known to be visible.
        self.early = 0  # Calls that advanced before that was known.
        self._owed = False  # The position already counts an update whose call may still come.
        self._missed_at: int | None = None  # The position at which an update last had no call.
        self._warned_at: int | None = None
        self._idle = 0  # Calls in a row that had no update.
        self._only_trainers = True  # They made all of those calls.
        self._warned: set[str] = set()
        self._notice: str | None = None

    def surplus_call(self) -> None:
        """A call with no update before it."""
        self.settled = False
        if self._owed:
            self._owed = False
            return
        caller = next(_frames())
        self._idle += 1
        self._only_trainers &= _package(caller) in _TRAINERS
        if not self.observed:
            # A plotting loop has no updates, and some optimizers hide theirs.
            self.position, self.early = self.position + 1, self.early + 1
        elif not self._only_trainers and "surplus" not in self._warned:
            self._idle = -sys.maxsize  # One warning is enough for this run of calls.
            self._warn_once(
                "surplus",
                f"scheduler.step() was called at position {self.position} with no optimizer update "
                "since the last call. Such calls do not advance the schedule, so the rates are "
                "right. Call it once after each update that was applied (not per micro-batch, nor "
                "when GradScaler skips), use seek(k) to jump, or pass clock='calls' to count calls",
            )
        elif self._idle == _STALL * _processes(caller):
            self._warn_once(
                "stalled",
                f"the rate has stood at position {self.position} for {self._idle} calls of "
                "scheduler.step(), because no optimizer update was seen. If updates do happen, "
                "they bypass this optimizer's step(); pass clock='calls'",
            )
        elif self._only_trainers and "logged" not in self._warned:
            self._warned.add("logged")
            _log.info("%s calls step() more often than it updates; not counted", _package(caller))

    def take_back_early_calls(self) -> None:
        """An update is about to be applied. `explain` follows, once the rate is written."""
        if not self._fast_forwarded:
            self.position -= self.early

    def explain(self) -> None:
        early, quiet, lost = self.early, self._only_trainers, self._fast_forwarded
        # ZeRO steps its inner optimizer once per group.
        missed = self.pending and not any(_package(f) == "deepspeed" for f in _frames())
        if missed:
            self._missed_at = self.position
        self.early, self._idle, self._only_trainers = 0, 0, True
        self.observed = self.settled = True
        self.restored = self.placed = self._owed = False
        notice, self._notice = self._notice, None
        announce(notice)
        if lost and early:
            self._warn_once(
                "restored",
                f"the optimizer was restored and the scheduler was not, so its {early} calls of "
                f"step() are taken as a fast-forward to position {self.position}. Load the "
                "scheduler's state too, or call scheduler.seek(k) with the updates already applied",
            )
        elif lost:
            course = "goes on from" if self.position else "replays from"
            self._warn_once(
                "restored",
                f"the optimizer was restored and the scheduler was not, so the schedule {course} "
                f"position {self.position}{'' if self.position else ', warm-up and all'}. Load "
                "the scheduler's state too, or call scheduler.seek(k) with the updates already "
                "applied (seek(0) to start anew)",
            )
        elif early and not quiet:
            self._warned_at = self.position
            self._warn_once(
                "surplus",
                f"{early} calls of scheduler.step() came before the first optimizer update, and "
                f"are taken back: this update applies position {self.position}. Call it once "
                "after each update that was applied, use seek(k) to start further on, or pass "
                "clock='calls'",
            )
        elif missed and self._warned_at == self.position:
            self._warned.add("missed")  # A call at the start of each epoch: one fault, not two.
        elif missed:
            self._warn_once(
                "missed",
                f"the optimizer made another update with no scheduler.step() in between, so the "
                f"rate stays at position {self.position} and falls behind. Call scheduler.step() "
                "after every update (in Lightning, set interval=\"step\"), or pass clock='calls' "
                "to step per epoch on purpose",
            )

    @property
    def updates(self) -> int:
        """The position that the next update will apply, if the loop goes on as it has."""
        if self.counts_calls:
            return self.position
        taken_back = 0 if self._fast_forwarded else self.early
        return self.position - taken_back + (self.pending and not self._lagging)

    def seek(self, position: int) -> None:
        self._owed |= self.pending
        self.position, self.early, self.pending = position, 0, False
        self.placed, self.settled, self._missed_at = True, False, None

    def flags(self) -> ClockFlags:
        if self.counts_calls:
            return ClockFlags(observed=False)
        early = 0 if self._fast_forwarded else self.early
        return ClockFlags(self.observed, early, self.pending or self._owed, self._lagging)

    def load(self, position: int, flags: ClockFlags) -> None:
        self.seek(position + flags.early)
        self.observed, self.early = flags.observed, flags.early
        self._missed_at = position if flags.lagging else None
        self.pending = flags.owed and flags.lagging
        self._owed = flags.owed and not flags.lagging

    def announce(self, notice: str | None) -> None:
        """Warn about a load. transformers hides warnings then, so there it waits for an update."""
        if _package(next(_frames())) == "transformers" and not self.counts_calls:
            self._notice = notice
        else:
            announce(notice)

    @property
    def _lagging(self) -> bool:
        """Whether the loop makes several updates per call, as it did in this or the last epoch."""
        return self._missed_at is not None and self.position <= self._missed_at + 1

    @property
    def _fast_forwarded(self) -> bool:
        return self.restored and not self.placed

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned |= {kind, "surplus"}  # After any warning, harmless calls need no other.
            warn(message)


def _frames() -> Iterator[FrameType]:
    """The callers, from the first one outside lrsched and torch's compiler."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if _package(frame) not in ("lrsched", "torch") or not frame.f_back:
            yield frame
        frame = frame.f_back


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _processes(caller: FrameType) -> int:
    """How many calls Accelerate makes for one update."""
    return int(caller.f_locals.get("num_processes", 1)) if _package(caller) == "accelerate" else 1
