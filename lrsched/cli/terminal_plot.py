"""A schedule as lines of plain text."""

import itertools

from lrsched.analysis.plot_points import plot_points
from lrsched.ir.schedule import Schedule

_ROWS = 10


def terminal_plot(
    schedule: Schedule, last: int, width: int, braille: bool, position: int | None = None
) -> list[str]:
    """Updates 0 to `last`, in `width` characters. Without `braille`, only ASCII is used."""
    from plotille import Canvas

    columns = max(width - 13, 20)
    points = plot_points(schedule, last, 2 * columns)
    top = max(points.values()) or 1.0
    # One unit is one dot, of which a character has 2 by 4.
    canvas = Canvas(columns, _ROWS, xmax=2 * columns, ymax=4 * _ROWS)
    dots = [(k / last * (2 * columns - 1), r / top * (4 * _ROWS - 1)) for k, r in points.items()]
    for before, after in itertools.pairwise(dots):
        canvas.line(*before, *after)
    labels = [f"{top:.4g}", *[""] * (_ROWS - 2), "0"]
    margin = max(map(len, labels))
    wall, corner, floor = "│└─" if braille else "|+-"
    lines = []
    for label, row in zip(labels, canvas.plot("\n").split("\n"), strict=True):
        row = row.replace("\N{BRAILLE PATTERN BLANK}", " ")
        row = row if braille else "".join(c if c == " " else "*" for c in row)
        lines.append(f"{label:>{margin}} {wall}{row}".rstrip())
    axis, legend = [floor] * columns, []
    if position is not None and position <= last:
        axis[round(position / last * (columns - 1))] = "^"
        legend = [f"{'':{margin}}  ^ saved at update {position:,}"]
    lines.append(f"{'':{margin}} {corner}{''.join(axis)}")
    return [*lines, f"{'':{margin}}  0{last:>{columns - 1},}", *legend]
