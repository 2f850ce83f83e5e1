"""Naming what changes from each stretch of a log to the next.

Each track is compared with the one before it, not with the schedule, so that a fault is named once
and a later one is still seen. Small leads and lags add up to a single finding, because an fp16 run
may skip hundreds of updates one at a time.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from lrsched.analysis.faults.search import FEW, NEAR_START
from lrsched.analysis.faults.stretches import Stretch, crossing, same_scale
from lrsched.analysis.faults.tracks import ON_SCHEDULE, Trace, Track, roundest

Kind: TypeAlias = Literal["offset", "speed", "jump", "restart", "frozen", "scale", "mismatch"]

# Part-way through a run, a leap of up to this many updates is only an offset.
_SMALL_LEAP = 3

_CAUSES = {
    "lag": "updates that were skipped (fp16 overflows) count as steps, but hold the scheduler back",
    "lead": "the scheduler is stepped before the optimizer, or also on skipped updates",
    "fast": "the scheduler is stepped more than once per update: once per process by Accelerate, "
    "or once per micro-batch. Or the log's step counts log calls, not updates",
    "slow": "the scheduler is stepped once per epoch, its lengths were multiplied by the number of "
    "processes, or the log's step counts micro-batches",
    "doubled": "on resume, the scheduler's state was loaded and then advanced again",
    "jump": "a resume set the position from another count, or the plan's lengths changed",
    "restart": "the run was resumed without the scheduler's state",
    "frozen": "the scheduler is no longer stepped, or drives another optimizer than the one logged",
    "scale": "another base rate: scaled by batch size or processes, another parameter group's, or "
    "decayed twice on resume",
    "mismatch": "the run had another shape, length or floor; `lrsched recover` may find which",
    "past the end": "the run went on past the schedule's end, where stock schedulers do not hold "
    "their last value",
}


@dataclass(frozen=True)
class Finding:
    """One fault of a run. The docstring of `audit` describes the fields."""

    kind: Kind
    step: int
    amount: float | None
    logged: float
    expected: float
    message: str
    cause: str


def name_faults(trace: Trace, stretches: list[Stretch]) -> list[Finding]:
    findings: list[Finding] = []
    before, offset, is_held, lead = ON_SCHEDULE, None, False, 0
    for stretch in stretches:
        track, change = stretch.track, _Change(trace, stretch, before)
        if track is None:
            if not (findings and (findings[-1].kind == "mismatch" or change.ran_out())):
                findings.append(change.mismatch())
        elif track.held:
            findings.append(change.standstill())
        elif track == ON_SCHEDULE or (is_held and change.thaws()):
            pass  # A fault that ends is not another fault.
        elif stretch.is_offset:
            lead += change.lead(track)
            if offset is None:
                offset = len(findings)
                findings.append(change.offset(lead))
            elif lead:
                findings[offset] = change.grown(findings[offset], lead)
        else:
            findings += change.others(track)
        is_held = bool(track and track.held)
        before = track if track and not is_held else before
        lead = 0 if track == ON_SCHEDULE else lead
    # Steps that are repeated after a restart may repeat a fault as well.
    return list({(f.kind, f.step, f.amount): f for f in findings}.values())


def departure(trace: Trace, row: int) -> Finding:
    """A mismatch from this row to the end of the log."""
    return _Change(trace, Stretch(row, len(trace), None, row), ON_SCHEDULE).mismatch()


class _Change:
    """The start of a stretch, seen from the track before it."""

    def __init__(self, trace: Trace, stretch: Stretch, before: Track) -> None:
        self._trace, self._stretch, self._before = trace, stretch, before
        self._row = min(stretch.start, len(trace) - 1)
        self._here = trace.update(self._row)
        # The change happened between the updates `_since` and `_here`.
        since = trace.update(stretch.earliest - 1) if stretch.earliest else 0
        # Steps that go back mark a restart, which may have been from any earlier checkpoint.
        self._since = since if since < self._here else 0

    def lead(self, track: Track) -> int:
        return round(track.position(self._here) - self._before.position(self._here))

    def ran_out(self) -> bool:
        """Whether an earlier fault has carried the position past the end, where anything goes."""
        total = self._trace.schedule.total
        return total is not None and self._here < total <= self._before.position(self._here) + 1

    def thaws(self) -> bool:
        """Whether the clock goes on from about where it had stopped."""
        track, last = self._stretch.track, self._trace.rates[self._row - 1]
        if track is None or track.speed != self._before.speed:
            return False
        around = self._trace.expected(track, [self._row - 1, self._row])
        slack = self._trace.tolerances[self._row - 1]
        return same_scale(track, self._before) and bool(
            around.min() - slack <= last <= around.max() + slack
        )

    def mismatch(self) -> Finding:
        rows = slice(self._stretch.start, self._stretch.stop)
        gaps = abs(self._trace.rates[rows] - self._trace.expected(self._before, rows))
        worst = self._trace.step(self._row + int(gaps.argmax()))
        total = self._trace.schedule.total
        return self._finding(
            "mismatch",
            None,
            f"the rates leave the schedule, by up to {gaps.max():.3g} at step {worst}",
            "past the end" if total is not None and self._here >= total else "mismatch",
        )

    def standstill(self) -> Finding:
        """A frozen rate, or a jump past the end if it is suddenly the schedule's last rate."""
        trace, row = self._trace, self._row
        rate, total = trace.rates[row], trace.schedule.total
        if total is not None and self._stretch.earliest == row > 0:
            last = self._before.factor * trace.schedule(total)
            ahead = total - self._before.position(self._here)
            if abs(rate - last) <= trace.tolerances[row] and ahead > self._here - self._since:
                doubled = 2 * self._before.position(self._here) >= total
                message = f"the position leaps to the schedule's end at {total}, or past it"
                return self._finding("jump", None, message, "doubled" if doubled else "jump")
        until = trace.step(self._stretch.stop - 1)
        return self._finding("frozen", None, f"the rate stays at {rate:.6g} up to step {until}")

    def offset(self, lead: int) -> Finding:
        message = f"the rates are {_updates(lead)} the schedule"
        return self._finding("offset", lead, message, "lag" if lead < 0 else "lead")

    def grown(self, first: Finding, lead: int) -> Finding:
        opening = first.message.partition(", and ")[0]
        step = self._trace.step(self._row)
        return replace(
            first, amount=lead, message=f"{opening}, and {_updates(lead)} it by step {step}"
        )

    def others(self, track: Track) -> Iterator[Finding]:
        if track.speed != self._before.speed:
            if track.speed != 1:
                yield self._speed(track)
        elif lead := self.lead(track):
            yield self._leap(track, lead)
        if not same_scale(track, self._before) and not same_scale(track, ON_SCHEDULE):
            factor = roundest(*track.scale)
            message = f"the rates are {factor:.6g} times the schedule's"
            start = 0 if self._stretch.earliest == 0 else None
            yield self._finding("scale", factor, message, start=start)

    def _speed(self, track: Track) -> Finding:
        pace = "fast" if track.speed > 1 else "slow"
        message = f"the schedule runs {max(track.fast, track.slow)} times too {pace}"
        start = min(math.ceil(crossing(self._before, track)), self._here)
        return self._finding("speed", float(track.speed), message, pace, start)

    def _leap(self, track: Track, lead: int) -> Finding:
        """Name a change of position: a restart, a doubling, a small offset or any other jump."""
        zero = round(-track.shift / track.fast)
        if lead < 0 and zero > NEAR_START and self._since - 1 <= zero <= self._here + 1:
            message = "the schedule starts again from position 0"
            return self._finding("restart", lead, message, start=min(zero, self._here))
        low, high = (self._before.position(k) for k in (self._since, self._here))
        if lead > NEAR_START and self._row and low - 1 <= lead <= high + 1:
            start = round(self._here - (high - lead) / self._before.speed)
            message = f"the position doubles, from {lead} to {2 * lead}"
            return self._finding("jump", lead, message, "doubled", min(start, self._here))
        if abs(lead) <= (_SMALL_LEAP if self._since else FEW) * track.fast:
            return self.offset(lead)
        return self._finding("jump", lead, f"the position leaps to {_updates(lead)} the run")

    def _finding(
        self,
        kind: Kind,
        amount: float | None,
        message: str,
        cause: str | None = None,
        start: int | None = None,
    ) -> Finding:
        """`start` is the update at which the fault began, where the track tells."""
        trace, row = self._trace, self._row
        update = self._here if start is None else max(start, trace.update(0) * (not self._since))
        return Finding(
            kind=kind,
            step=min(update, self._here) + trace.first_step,
            amount=amount,
            logged=float(trace.rates[row]),
            expected=trace.schedule(self._here),
            message=message,
            cause=_CAUSES[cause or kind],
        )


def _updates(lead: int) -> str:
    return f"{abs(lead)} update{'s' * (abs(lead) != 1)} {'behind' if lead < 0 else 'ahead of'}"
