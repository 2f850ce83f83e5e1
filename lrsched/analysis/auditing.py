"""`audit`: did a run follow its schedule?"""

from dataclasses import dataclass

from lrsched.analysis.faults import windows
from lrsched.analysis.faults.findings import Finding, name_faults
from lrsched.analysis.faults.stretches import Stretch, split
from lrsched.analysis.faults.tracks import ON_SCHEDULE, Trace
from lrsched.analysis.logs.log import Log, numberings
from lrsched.analysis.logs.reading import as_log
from lrsched.files.disk import PathLike
from lrsched.ir.schedule import Schedule, as_schedule


@dataclass(frozen=True)
class Audit:
    """The faults of a run, in the order of its log.

    `first_step` is the number that the log gives to the first update, or None if 0 and 1 fit
    equally well.
    """

    findings: tuple[Finding, ...]
    first_step: int | None


def audit(log: Log | PathLike, schedule: Schedule, *, first_step: int | None = None) -> Audit:
    """Compare logged rates with a schedule, and name each fault once.

    A log may give the first update the number 0 or 1. Both are tried, unless `first_step` says.

    >>> import lrsched
    >>> s = lrsched.warmup_linear(peak=1, total=100, warmup=10)
    >>> log = Log(range(40), [s(2 * k) for k in range(40)])
    >>> [(finding.kind, finding.step) for finding in audit(log, s).findings]
    [('speed', 0)]
    """
    schedule, log = as_schedule("schedule", schedule), as_log(log)
    traces = [Trace(log, schedule, first) for first in numberings(log, first_step)]
    clean = [trace for trace in traces if trace.follow(ON_SCHEDULE, 0)[1] == len(log)]
    if clean:
        return Audit((), clean[0].first_step if len(clean) == 1 else None)
    readings = []
    for trace in traces:
        stretches = split(trace)
        findings = name_faults(trace, stretches)
        readings.append((_strain(stretches, findings), trace.first_step, findings))
    # Most trainers count from 1, so that numbering wins a tie.
    strain, first, findings = min(reversed(readings), key=lambda reading: reading[0])
    if averaged := windows.read_as_means(traces, findings):
        return Audit(tuple(averaged[0]), averaged[1])
    believed = next(trace for trace in traces if trace.first_step == first)
    findings[:1] = [windows.blame_window(finding, believed) for finding in findings[:1]]
    is_tied = sum(reading[0] == strain for reading in readings) > 1
    return Audit(tuple(findings), None if is_tied else first)


def _strain(stretches: list[Stretch], findings: list[Finding]) -> tuple[int, ...]:
    """What a numbering needs to explain the log. The one that needs least is believed."""
    unexplained = sum(stretch.stop - stretch.start for stretch in stretches if not stretch.track)
    tracks = [stretch.track for stretch in stretches if stretch.track and stretch.stop]
    on_schedule = sum(s.stop - s.start for s in stretches if s.track == ON_SCHEDULE)
    first_shift = abs(tracks[0].shift) if tracks else 0
    mismatches = sum(finding.kind == "mismatch" for finding in findings)
    return mismatches, len(findings), unexplained, first_shift, -on_schedule
