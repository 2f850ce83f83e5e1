"""How updates and calls of `step()` add up to a position.

A hook marks each update, and `step()` counts those that are marked. So a call after a micro-batch,
after an overflow or from each of Accelerate's processes counts nothing, and a late one catches up.

Until an update has been seen, each call advances, because a plotting loop has no updates and some
loops hide theirs. Those calls are provisional, and the first update takes them back.
"""

from lrsched.numeric.limits import LAST_POSITION
from lrsched.run.state import ClockFlags


class UpdateCounter:
    def __init__(self, position: int | None, counts_calls: bool) -> None:
        self.position = position or 0  # The `k` whose values the optimizers hold.
        # Calls also count once the updates are out of sight, and each then stands for one.
        self.counts_calls = self.may_count_epochs = counts_calls
        self.uncounted = 0  # Updates since the last call.
        self.marked = 0  # All the optimizers' steps that have been seen.
        self.surplus = 0  # Calls that have come since the last update, and counted none.
        self.has_seen_updates = False
        self.has_counted = False  # A call has counted an update since the run began or resumed.
        # These four tell what has happened since the last update.
        self.is_starting = True  # The next update has to be checked.
        self.is_placed = position is not None  # A state or the user has given the position.
        self.is_restored = False  # An optimizer has come with a past.
        self.may_jump = False  # The rates that it came with need no check.
        self._parts: set[object] = set()

    def call(self) -> None:
        if self.uncounted:
            self.position += 1 if self.counts_calls else self.uncounted
            self.uncounted, self.has_counted = 0, True
        else:
            self.surplus += 1
            self.position += self.counts_calls or not self.has_seen_updates
        if self.position > LAST_POSITION:
            self.position = LAST_POSITION

    def mark(self, part: object) -> None:
        """An optimizer has stepped. `part` tells its step from the others of the same update."""
        if self.uncounted and part not in self._parts:
            self._parts.add(part)
        else:
            self.uncounted, self.surplus, self._parts = self.uncounted + 1, 0, {part}
        self.marked += 1

    def repeats(self, part: object) -> bool:
        """Whether this step would begin another update before the last one has been counted.

        One update has several steps if there are several optimizers, or under DeepSpeed's ZeRO.
        """
        return bool(self.uncounted) and part in self._parts

    def seek(self, position: int) -> None:
        self.position, self.uncounted, self.surplus = position, 0, 0
        self.is_starting = self.is_placed = True

    def load(self, position: int, flags: ClockFlags) -> None:
        self.seek(position + flags.early)
        self.surplus, self.has_seen_updates, self.has_counted = flags.early, flags.observed, False
        self.uncounted, self._parts = int(flags.owed and flags.lagging), set()

    def note_a_past(self) -> None:
        self.is_starting = self.is_restored = True

    def start(self) -> None:
        """The checks have passed, and the run goes on from here."""
        self.position -= self.provisional
        self.is_starting = self.is_placed = self.is_restored = self.may_jump = False

    @property
    def is_fast_forwarded(self) -> bool:
        """Whether calls alone have given a restored optimizer its position."""
        by_calls = bool(self.surplus) and not self.has_seen_updates
        return by_calls and self.is_restored and not self.is_placed

    @property
    def provisional(self) -> int:
        stand = self.has_seen_updates or self.counts_calls or self.is_fast_forwarded
        return 0 if stand else self.surplus

    @property
    def updates(self) -> int:
        """The position that the next update is to apply."""
        return self.position - self.provisional + (0 if self.awaits_a_call else self.uncounted)

    @property
    def applied(self) -> int:
        """How many positions have been applied. One that awaits a call may be applied again."""
        return self.updates + self.awaits_a_call

    @property
    def awaits_a_call(self) -> bool:
        """Whether only a call moves it on. Earlier releases saved that of a per-epoch loop too."""
        return bool(self.uncounted) and (self.counts_calls or not self._parts)


Clock = UpdateCounter  # Pickles of commit 45318d0 name it so.
