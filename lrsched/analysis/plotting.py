"""Pictures of schedules. matplotlib loads on first use, and pyplot never does."""

from __future__ import annotations

import io
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from lrsched import units
from lrsched.analysis.horizon import horizon
from lrsched.analysis.plot_points import plot_points
from lrsched.errors import MissingDependencyError, ScheduleError, require, shown
from lrsched.files.disk import PathLike, as_path, write_atomically
from lrsched.ir.outline import phases
from lrsched.ir.schedule import Schedule, as_schedule

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from lrsched.analysis.auditing import Audit
    from lrsched.analysis.logs import Log

# In each picture's metadata, by which a command knows that it may replace the file.
SIGNATURE = "Learning rates, drawn by lrsched"
_COLUMNS = 1200
_MOST_BOUNDARIES = 40
# An SVG holds more dots than this as an image. More findings would bury the picture.
_MOST_DOTS, _MOST_FINDINGS = 4000, 12
# Curves that coincide stay visible through each other's gaps.
_DASHES = ("-", "--", "-.", ":")


def plot(
    schedules: Schedule | Iterable[Schedule] | Mapping[str, Schedule],
    path: PathLike | None = None,
    *,
    until: int | str | None = None,
    log: bool = False,
    ax: Axes | None = None,
) -> Figure:
    """Draw schedules over each other. It needs the `plot` extra.

    A dot marks each boundary between phases, for schedules with up to 40. Each column of the
    picture keeps its lowest and highest rate, as in the plot of `lrsched show`. So a spike of one
    update in a billion has its full height, and cycles narrower than a column fill their band.

    Args:
        schedules: One schedule, several, or a mapping from the names for the legend to schedules.
        path: A .png or .svg file to write. By default, nothing is written.
        until: The update at which the picture ends, such as 600 or "10k". By default it is the
            longest total. If no schedule ends, the picture shows every phase, a few cycles and
            most of a decay.
        log: Whether the rate has a log scale. Zeros, and the last updates of a decay to 0, then
            run off the bottom.
        ax: The matplotlib axes to draw on. By default, a new figure is made without pyplot, so
            `pyplot.show()` does not display it.

    Returns:
        The matplotlib `Figure`.
    """
    named = _named(schedules)
    kind = None if path is None else _format(path)
    if until is None:
        ended = [s for s in named.values() if s.total]
        last = max(map(horizon, ended or named.values()))
    else:
        last = units.count("until", until, least=1)
    if ax is None:
        module = require("matplotlib.figure", "plot")
        ax = module.Figure(figsize=(8, 3.8), layout="constrained").add_subplot()
    _draw(ax, named, last, log)
    figure = ax.figure.figure
    if kind and path:
        write_atomically(as_path(path), _render(figure, kind))
    return figure


def plot_audit(log: Log, schedule: Schedule, report: Audit, path: PathLike) -> Figure:
    """Draw a log's rows over its schedule, with a numbered line where each finding starts."""
    kind = _format(path)
    updates = (log.steps - (report.first_step or 0)).clip(0)
    last = max(int(updates.max()), 1)
    # The rest of the schedule is shown too, unless it would squeeze the log into a corner.
    figure = plot(schedule, until=max(last, min(schedule.total or 0, 4 * last)))
    ax = figure.axes[0]
    ax.lines[0].set_label("scheduled")
    ax.plot(updates, log.rates, ".C1", ms=3, label="logged", rasterized=len(log) > _MOST_DOTS)
    for number, finding in enumerate(report.findings[:_MOST_FINDINGS], 1):
        at = max(finding.step - (report.first_step or 0), 0)
        label = f"{number}: {finding.kind} from step {finding.step}"
        ax.axvline(at, color="C3", lw=1, ls="--", label=label)
        ax.text(at, 1.01, str(number), color="C3", ha="center", transform=ax.get_xaxis_transform())
    more = len(report.findings) - _MOST_FINDINGS
    title = f"{more} more findings are not marked" if more > 0 else None
    figure.legend(loc="outside right upper", title=title if report.findings else "No findings")
    figure.set_size_inches(10, 3.8)
    write_atomically(as_path(path), _render(figure, kind))
    return figure


def _format(path: PathLike) -> str:
    kind = as_path(path).suffix.lower().removeprefix(".")
    if kind not in ("png", "svg"):
        raise ScheduleError(f"{path} names no picture format; end the name in .png or .svg")
    return kind


def _notebook_svg(schedule: Schedule) -> str | None:
    """What a notebook shows. None makes it fall back to the text."""
    try:
        figure = plot(schedule)
    except MissingDependencyError:
        return None
    figure.set_size_inches(6, 2.6)
    return _render(figure, "svg").decode()


def _named(schedules: object) -> dict[str, Schedule]:
    if isinstance(schedules, Mapping):
        named = {str(name): s for name, s in schedules.items()}
    elif isinstance(schedules, Iterable) and not isinstance(schedules, str):
        named = {f"schedule {i}": s for i, s in enumerate(schedules)}
    else:
        return {"": as_schedule("schedules", schedules)}
    if not named:
        raise ScheduleError(f"schedules={shown(schedules)} is empty; give one or more")
    return {name: as_schedule(name, s) for name, s in named.items()}


def _draw(ax: Axes, named: Mapping[str, Schedule], last: int, log: bool) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator, ScalarFormatter

    curves = [plot_points(schedule, last, _COLUMNS) for schedule in named.values()]
    if log:
        _use_log_scale(ax, curves)
    lines = []
    for i, (schedule, points) in enumerate(zip(named.values(), curves, strict=True)):
        [line] = ax.plot(list(points), list(points.values()), ls=_DASHES[i % len(_DASHES)])
        lines.append(line)
        marks = [phase.start for phase in phases(schedule)[1:] if phase.start <= last]
        if len(marks) <= _MOST_BOUNDARIES:  # More would bury the curve.
            ax.plot(marks, [schedule(k) for k in marks], "o", ms=4, color=line.get_color())
    ax.set(xlabel="update", ylabel="rate")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if last >= 10_000:
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    if not log:
        ax.update_datalim([(0, 0)])
        ax.yaxis.set_major_formatter(ScalarFormatter(useOffset=False))
        ax.ticklabel_format(axis="y", scilimits=(-3, 4))
    ax.grid(alpha=0.25)
    ax.spines[["top", "right"]].set_visible(False)
    if any(named):
        # Labels are set afterwards: matplotlib drops one that starts with _, and parses $.
        legend = ax.legend(lines, ["label"] * len(lines), loc="best", framealpha=0.9)
        for text, name in zip(legend.get_texts(), named, strict=True):
            text.set(text=name, parse_math=False, usetex=False)


def _use_log_scale(ax: Axes, curves: Iterable[Mapping[int, float]]) -> None:
    positive = [sorted(filter(None, points.values())) for points in curves]
    if not any(positive):
        raise ScheduleError("every rate is 0, which a log scale cannot show; use the linear scale")
    # The last few updates of a decay to 0 span many decades. They run off the bottom instead.
    bottom = min(rates[len(rates) // 200] for rates in positive if rates)
    top = max(rates[-1] for rates in positive if rates)
    ax.set_yscale("log")
    ax.set_ylim(max(bottom / 1.5, top * 1e-100), top * 1.5)


def _render(figure: Figure, kind: str) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format=kind, dpi=120, metadata={"Date": None, "Description": SIGNATURE})
    return picture.getvalue()
