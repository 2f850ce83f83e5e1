"""Naming what changes from each segment of a log to the next.

Each variant is compared with the one before it, not with the schedule, so that a fault is named
once and a later one is still seen. Small leads and lags add up to a single finding, because an fp16
run may skip hundreds of updates one at a time.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from lrsched.analysis.faults.search import FEW, NEAR_START
from lrsched.analysis.faults.segments import Segment, crossing, same_scale
from lrsched.analysis.faults.variants import ON_SCHEDULE, Matcher, Variant, roundest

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


def name_faults(matcher: Matcher, segments: list[Segment]) -> list[Finding]:
    findings: list[Finding] = []
    before, offset, is_held, lead = ON_SCHEDULE, None, False, 0
    for segment in segments:
        variant, change = segment.variant, _Change(matcher, segment, before)
        if variant is None:
            if not (findings and (findings[-1].kind == "mismatch" or change.ran_out())):
                findings.append(change.mismatch())
        elif variant.held:
            findings.append(change.frozen())
        elif variant == ON_SCHEDULE or (is_held and change.goes_on()):
            pass  # A fault that ends is not another fault.
        elif segment.is_offset:
            lead += change.lead(variant)
            if offset is None:
                offset = len(findings)
                findings.append(change.offset(lead))
            elif lead:
                findings[offset] = change.grown(findings[offset], lead)
        else:
            findings += change.others(variant)
        is_held = bool(variant and variant.held)
        before = variant if variant and not is_held else before
        lead = 0 if variant == ON_SCHEDULE else lead
    # Steps that are repeated after a restart may repeat a fault as well.
    return list({(f.kind, f.step, f.amount): f for f in findings}.values())


def departure(matcher: Matcher, row: int) -> Finding:
    """A mismatch from this row to the end of the log."""
    return _Change(matcher, Segment(row, len(matcher), None, row), ON_SCHEDULE).mismatch()


class _Change:
    """The start of a segment, seen from the variant before it."""

    def __init__(self, matcher: Matcher, segment: Segment, before: Variant) -> None:
        self._matcher, self._segment, self._before = matcher, segment, before
        self._row = min(segment.start, len(matcher) - 1)
        self._here = matcher.update(self._row)
        # The change happened between the updates `_since` and `_here`.
        since = matcher.update(segment.earliest - 1) if segment.earliest else 0
        # Steps that go back mark a restart, which may have been from any earlier checkpoint.
        self._since = since if since < self._here else 0

    def lead(self, variant: Variant) -> int:
        return round(variant.position(self._here) - self._before.position(self._here))

    def ran_out(self) -> bool:
        """Whether an earlier fault has carried the position past the end, where anything goes."""
        total = self._matcher.schedule.total
        return total is not None and self._here < total <= self._before.position(self._here) + 1

    def goes_on(self) -> bool:
        """Whether the position goes on from about where it had stopped."""
        variant, last = self._segment.variant, self._matcher.rates[self._row - 1]
        if variant is None or variant.speed != self._before.speed:
            return False
        around = self._matcher.expected(variant, [self._row - 1, self._row])
        slack = self._matcher.tolerances[self._row - 1]
        return same_scale(variant, self._before) and bool(
            around.min() - slack <= last <= around.max() + slack
        )

    def mismatch(self) -> Finding:
        rows = slice(self._segment.start, self._segment.stop)
        gaps = abs(self._matcher.rates[rows] - self._matcher.expected(self._before, rows))
        worst = self._matcher.step(self._row + int(gaps.argmax()))
        total = self._matcher.schedule.total
        return self._finding(
            "mismatch",
            None,
            f"the rates leave the schedule, by up to {gaps.max():.3g} at step {worst}",
            "past the end" if total is not None and self._here >= total else "mismatch",
        )

    def frozen(self) -> Finding:
        """A frozen rate, or a jump past the end if it is suddenly the schedule's last rate."""
        matcher, row = self._matcher, self._row
        rate, total = matcher.rates[row], matcher.schedule.total
        if total is not None and self._segment.earliest == row > 0:
            last = self._before.factor * matcher.schedule(total)
            ahead = total - self._before.position(self._here)
            if abs(rate - last) <= matcher.tolerances[row] and ahead > self._here - self._since:
                doubled = 2 * self._before.position(self._here) >= total
                message = f"the position leaps to the schedule's end at {total}, or past it"
                return self._finding("jump", None, message, "doubled" if doubled else "jump")
        until = matcher.step(self._segment.stop - 1)
        return self._finding("frozen", None, f"the rate stays at {rate:.6g} up to step {until}")

    def offset(self, lead: int) -> Finding:
        message = f"the rates are {_updates(lead)} the schedule"
        return self._finding("offset", lead, message, "lag" if lead < 0 else "lead")

    def grown(self, first: Finding, lead: int) -> Finding:
        opening = first.message.partition(", and ")[0]
        step = self._matcher.step(self._row)
        return replace(
            first, amount=lead, message=f"{opening}, and {_updates(lead)} it by step {step}"
        )

    def others(self, variant: Variant) -> Iterator[Finding]:
        if variant.speed != self._before.speed:
            if variant.speed != 1:
                yield self._speed(variant)
        elif lead := self.lead(variant):
            yield self._leap(variant, lead)
        if not same_scale(variant, self._before) and not same_scale(variant, ON_SCHEDULE):
            factor = roundest(*variant.scale)
            message = f"the rates are {factor:.6g} times the schedule's"
            start = 0 if self._segment.earliest == 0 else None
            yield self._finding("scale", factor, message, start=start)

    def _speed(self, variant: Variant) -> Finding:
        pace = "fast" if variant.speed > 1 else "slow"
        message = f"the schedule runs {max(variant.fast, variant.slow)} times too {pace}"
        start = min(math.ceil(crossing(self._before, variant)), self._here)
        return self._finding("speed", float(variant.speed), message, pace, start)

    def _leap(self, variant: Variant, lead: int) -> Finding:
        """Name a change of position: a restart, a doubling, a small offset or any other jump."""
        zero = round(-variant.shift / variant.fast)
        if lead < 0 and zero > NEAR_START and self._since - 1 <= zero <= self._here + 1:
            message = "the schedule starts again from position 0"
            return self._finding("restart", lead, message, start=min(zero, self._here))
        low, high = (self._before.position(k) for k in (self._since, self._here))
        if lead > NEAR_START and self._row and low - 1 <= lead <= high + 1:
            start = round(self._here - (high - lead) / self._before.speed)
            message = f"the position doubles, from {lead} to {2 * lead}"
            return self._finding("jump", lead, message, "doubled", min(start, self._here))
        if abs(lead) <= (_SMALL_LEAP if self._since else FEW) * variant.fast:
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
        """`start` is the update at which the fault began, where the variant tells."""
        matcher, row = self._matcher, self._row
        update = self._here if start is None else max(start, matcher.update(0) * (not self._since))
        return Finding(
            kind=kind,
            step=min(update, self._here) + matcher.first_step,
            amount=amount,
            logged=float(matcher.rates[row]),
            expected=matcher.schedule(self._here),
            message=message,
            cause=_CAUSES[cause or kind],
        )


def _updates(lead: int) -> str:
    return f"{abs(lead)} update{'s' * (abs(lead) != 1)} {'behind' if lead < 0 else 'ahead of'}"
