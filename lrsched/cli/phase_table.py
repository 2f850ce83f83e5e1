"""A schedule's summary as lines of plain text."""

from lrsched.analysis.summary import Summary

_FIRST_ROWS, _LAST_ROWS = 16, 4


def phase_table(summary: Summary) -> list[str]:
    rows = [("phase", "from", "updates", "first rate", "last rate")]
    rows += [
        (
            phase.name,
            f"{phase.start:,}",
            "for ever" if phase.updates is None else f"{phase.updates:,}",
            f"{phase.first_rate:.6g}",
            "" if phase.last_rate is None else f"{phase.last_rate:.6g}",
        )
        for phase in summary.phases
    ]
    left_out = len(summary.phases) - _FIRST_ROWS - _LAST_ROWS
    if left_out > 1:
        rows[1 + _FIRST_ROWS : -_LAST_ROWS] = [(f"({left_out:,} more)", "", "", "", "")]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in rows
    ]


def headline(summary: Summary) -> str:
    length = "open-ended" if summary.total is None else f"{summary.total:,} updates"
    return f"{length}, peak {summary.peak:.6g}"
