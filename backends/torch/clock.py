"""How calls of `step()` and real updates add up to a position.

A loop should alternate one update with one call. Real loops also call per micro-batch, per process
or after a skipped update, and they save or load between the two. Counting calls would then drift
away from the updates. So the clock treats each update as a debt that one call settles, and a call
advances the position only if it settles one. It is told of each event, and keeps three facts:

- `mode` is "watching" once an update has been seen, and "blind" before that. A blind clock lets
  every call advance, and takes those calls back at the first update. In the mode "calls", updates
  are not watched and every call advances.
- `debt` is "due" between an update and its call. It is "prepaid" if a seek or a load came in that
  gap: the position then counts the update already, so its call must not advance.
- `start` says what has happened since the last update. The position was "placed" by the user or a
  state, or the optimizer alone was "restored", or the run is just "running".

The clock only counts. What to tell the user about a broken rhythm is in `advice.py`.
"""

from typing import Any, Literal, NamedTuple

from lrsched.limits import LAST_POSITION
from lrsched.state import ClockFlags


class Found(NamedTuple):
    """What an update found as it began."""

    blind_calls: int  # Calls before the first update. They are taken back, unless `restored`.
    restored: bool  # The optimizer has loaded a state, and the scheduler has not.
    missed_call: bool  # No call has come since the update before.


class Clock:
    def __init__(self, position: int) -> None:
        self.position = position
        self.mode: Literal["calls", "blind", "watching"] = "blind"
        self.debt: Literal["none", "due", "prepaid"] = "none"
        self.start: Literal["running", "restored", "placed"] = "placed" if position else "running"
        self.surplus = 0  # Calls in a row that had no update.
        self._stepped: set[int] = set()  # The weights whose update the due call is for.
        self._missed_at: int | None = None  # The position at which an update last had no call.

    def call(self) -> bool:
        """`step()` was called. Returns False if no update accounts for that."""
        if self.mode == "calls" or self.debt == "due":
            if self.position < LAST_POSITION:
                self.position += 1
        elif self.debt == "none":
            self.surplus += 1
            if self.mode == "blind":  # A plotting loop has no updates, and some loops hide theirs.
                self.position += 1
            return False
        self.debt = "none"
        return True

    def update_begins(self, weights: int) -> Found:
        """An optimizer is about to step.

        `weights` is the id of the first weight that it updates, which tells optimizers apart.
        """
        blind_calls = self.surplus if self.mode == "blind" else 0
        found = Found(blind_calls, self.start == "restored", self._repeats(weights))
        self.position -= self.early
        if found.missed_call:
            self._missed_at = self.position
        if self.mode == "blind":
            self.mode = "watching"
        if self.debt == "prepaid":
            self.debt = "none"
        self.start, self.surplus = "running", 0
        return found

    def update_ends(self, weights: int) -> None:
        if self.debt == "due":
            self._stepped.add(weights)
        else:
            self.debt, self._stepped = "due", {weights}

    def seek(self, position: int) -> None:
        if self.debt == "due":
            self.debt = "prepaid"
        self.position, self.start, self.surplus, self._missed_at = position, "placed", 0, None

    def load(self, position: int, flags: ClockFlags) -> None:
        self.seek(position + flags.early)
        if self.mode != "calls":
            self.mode = "watching" if flags.observed else "blind"
            self.debt = ("due" if flags.lagging else "prepaid") if flags.owed else "none"
            self.surplus, self._stepped = flags.early, set()
            self._missed_at = position if flags.lagging else None

    def optimizer_restored(self) -> None:
        if self.start == "running":
            self.start = "restored"

    def count_calls(self) -> None:
        """Updates cannot be seen from here on, so every call advances."""
        self.mode, self.debt, self.surplus, self._missed_at = "calls", "none", 0, None

    def expects(self, weights: int) -> bool:
        """Whether `update_begins` would find nothing and change nothing."""
        return (
            self.mode == "watching"
            and self.start == "running"
            and not self.surplus
            and (self.debt == "none" or (self.debt == "due" and not self._repeats(weights)))
        )

    @property
    def early(self) -> int:
        """The number of calls that the first update will take back.

        If only the optimizer was restored, the calls are the user's way to fast-forward, and stand.
        """
        return self.surplus if self.mode == "blind" and self.start != "restored" else 0

    @property
    def updates(self) -> int:
        """The position that the next update will apply, if the loop goes on as it has."""
        return self.position - self.early + (self.debt == "due" and not self._lagging)

    @property
    def reached(self) -> int:
        """No update has applied this position or a later one, whether it was seen or not."""
        return self.position + (self.debt == "due")

    def flags(self) -> ClockFlags:
        return ClockFlags(self.mode == "watching", self.early, self.debt != "none", self._lagging)

    def to_data(self) -> list[Any]:
        return [self.position, self.mode, self.debt, self.start, self.surplus, self._missed_at]

    def set_data(self, data: list[Any]) -> None:
        self.position, self.mode, self.debt, self.start, self.surplus, self._missed_at = data

    def _repeats(self, weights: int) -> bool:
        """Whether this is a second update before one call, and not the next part of the first.

        An update has several parts if there are several optimizers, or under DeepSpeed's ZeRO.
        """
        return self.debt == "due" and (weights in self._stepped or not self._stepped)

    @property
    def _lagging(self) -> bool:
        """Whether the loop makes several updates per call, as it did in this or the last epoch."""
        return self._missed_at is not None and self.position <= self._missed_at + 1
