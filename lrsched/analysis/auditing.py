"""`audit`: did a run follow its schedule?"""

from dataclasses import dataclass

from lrsched.analysis.faults import window_means
from lrsched.analysis.faults.findings import Finding, name_faults
from lrsched.analysis.faults.segments import Segment, split
from lrsched.analysis.faults.variants import ON_SCHEDULE, Matcher
from lrsched.analysis.logs.log import LAST_STEP, Log, numberings
from lrsched.analysis.logs.reading import as_log
from lrsched.errors import LogWarning, warn
from lrsched.files.disk import PathLike
from lrsched.ir.schedule import Schedule, as_schedule


@dataclass(frozen=True)
class Audit:
    """The result of `audit`, whose docstring describes the fields."""

    findings: tuple[Finding, ...]
    first_step: int | None


def audit(log: Log | PathLike, schedule: Schedule, *, first_step: int | None = None) -> Audit:
    """Compare a run's logged rates with its schedule, and name each fault once.

    A fault is seen only where it moves a logged rate by more than the log's own rounding.

    Args:
        log: A `Log`, or a path for `read_log`. To choose the columns, call `read_log` yourself.
        schedule: The schedule that the run was meant to follow. If the log counts epochs, its
            lengths must be epochs too.
        first_step: The log's number for the first update, 0 or 1. By default both are tried,
            unless the log has a step 0, so a lead or lag of one update can pass for the other
            numbering. Check the result's `first_step` against what your trainer does.

    Returns:
        A report with `findings` and `first_step`. The findings are in the order of the log, and a
        clean run has none. `first_step` is the numbering that fits best, or None if both fit
        equally well. Each finding has these fields.

        - `kind`: "offset" (a small lead or lag), "speed" (the schedule runs too fast or slow),
          "jump" (the position leaps), "restart" (it returns to 0), "frozen" (the rate stops
          moving), "scale" (the rates are a multiple) or "mismatch" (anything else).
        - `step`: Where the fault starts, in the log's own numbering. It is worked out where the
          rates tell it, as for a restart, and is otherwise the first row that shows the fault.
        - `amount`: The last lead in updates for an offset, which is negative for a lag; the leap
          for a jump or restart; and the factor for a speed (N or 1/N) or scale. It is None for the
          other kinds, and for a jump past the schedule's end.
        - `logged`, `expected`: The two rates in the first row that shows the fault.
        - `message`, `cause`: The fault and its usual cause, in words.

        In a rounded log, `step` and `amount` can be off by as many updates as the last digit hides.

    Example:
        >>> import lrsched
        >>> s = lrsched.warmup_linear(peak=1, total=100, warmup=10)
        >>> log = Log(range(40), [s(2 * k) for k in range(40)])
        >>> [(finding.kind, finding.step) for finding in audit(log, s).findings]
        [('speed', 0)]
    """
    schedule, log = as_schedule("schedule", schedule), as_log(log)
    matchers = [Matcher(log, schedule, first) for first in numberings(log, first_step)]
    clean = [matcher for matcher in matchers if matcher.follow(ON_SCHEDULE, 0)[1] == len(log)]
    if clean:
        if not any(_fits_unfinished_line(log, matcher) for matcher in clean):
            warn(
                LogWarning,
                "the log's last line has no line end, so it may be cut short and is not audited; "
                "but as it stands it is off the schedule. If the run is still writing, audit the "
                "log again later. If the file is finished, end that line and audit it again",
            )
        return Audit((), clean[0].first_step if len(clean) == 1 else None)
    explanations = []
    for matcher in matchers:
        segments = split(matcher)
        findings = name_faults(matcher, segments)
        explanations.append((_cost(segments, findings), matcher.first_step, findings))
    # Most trainers count from 1, so that numbering wins a tie.
    cost, first, findings = min(reversed(explanations), key=lambda one: one[0])
    if averaged := window_means.read_as_means(matchers, findings):
        return Audit(tuple(averaged[0]), averaged[1])
    is_tied = sum(one[0] == cost for one in explanations) > 1
    return Audit(tuple(findings), None if is_tied else first)


def _fits_unfinished_line(log: Log, matcher: Matcher) -> bool:
    if log.unfinished is None:
        return True
    step, rate = log.unfinished
    scheduled = matcher.schedule(int(min(LAST_STEP, max(0, step - matcher.first_step))))
    return bool(abs(scheduled - rate) <= log.tolerances[-1])


def _cost(segments: list[Segment], findings: list[Finding]) -> tuple[int, ...]:
    """A sort key for how much a numbering leaves to explain. The lowest is believed."""
    unexplained = sum(s.stop - s.start for s in segments if not s.variant)
    on_schedule = sum(s.stop - s.start for s in segments if s.variant == ON_SCHEDULE)
    first_shift = next((abs(s.variant.shift) for s in segments if s.variant and s.stop), 0)
    mismatches = sum(finding.kind == "mismatch" for finding in findings)
    return mismatches, len(findings), unexplained, first_shift, -on_schedule
