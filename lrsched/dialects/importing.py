"""`from_config`: find the run in a source, find its dialect, and ask that for the schedule."""

from collections.abc import Iterable, Sequence

from lrsched.dialects.dialect import Request
from lrsched.dialects.reading.config import one_of
from lrsched.dialects.reading.flags import BASE_FILE
from lrsched.dialects.reading.hydra import warn_of_defaults
from lrsched.dialects.reading.limits import MAX_RUNS
from lrsched.dialects.reading.other_inputs import refuse_other_data
from lrsched.dialects.reading.sources import Settings, Source, file_named_by, read_source
from lrsched.dialects.registry import dialects
from lrsched.errors import ScheduleError, choices, shown, warn, within
from lrsched.ir.schedule import Schedule, check_limits


def from_config(
    source: Source,
    trainer: str | None = None,
    total: int | None = None,
    base_lr: float | None = None,
    hyperparam: str = "lr",
) -> Schedule:
    """The schedule that a trainer applies when it is given this config, quirks included.

    `source` is a mapping, the path of a YAML, JSON or TOML file or of a shell script, or a
    command line. It is read, never run. It may also be argparse's result, or an object with
    `to_dict`, such as `TrainingArguments`. `trainer` is needed only where the keys do not tell.
    `total` is the run's number of updates, for a config that does not state it. `base_lr` picks
    the parameter group with that base rate, and `hyperparam` another scheduled value.

    >>> from_config({
    ...     "optimizer": {"learning_rate_scheduler": {
    ...         "learning_rate": 1e-3, "min_decay_lr": 0, "lr_decay_style": "cosine",
    ...         "lr_warmup_steps": 10, "lr_warmup_style": "linear"}},
    ...     "tokens": {"train_steps": 100}})
    sequence(ramp(0.0, 0.001, 10), ramp(0.001, 0.0, 90, 'cosine'))
    """
    return read_config(source, trainer, total, base_lr, hyperparam)[1]


def read_config(
    source: Source,
    trainer: str | None = None,
    total: int | None = None,
    base_lr: float | None = None,
    hyperparam: str = "lr",
) -> tuple[str, Schedule]:
    """`from_config` and the trainer's name, from one reading: a pipe allows no second."""
    if trainer is not None:
        one_of("trainer", trainer, dialects())
    file = file_named_by(source)
    with within(file):
        candidates = read_source(file or source)
        for run in candidates:  # First, as it also explains a key or a trainer that is not found.
            warn_of_defaults(run.config)
        trainer, runs = _runs(candidates, trainer)
        schedules = [
            _build(run, trainer, Request(total, base_lr, hyperparam, run.folder)) for run in runs
        ]
        for run, schedule in zip(runs, schedules, strict=True):
            if schedule != schedules[0]:
                raise ScheduleError(
                    f"the commands on lines {runs[0].line} and {run.line} start runs with "
                    "different schedules; keep one of them"
                )
    return trainer, schedules[0]


def detect_trainer(source: Source) -> str:
    """The name of the one trainer whose keys the source has."""
    file = file_named_by(source)
    with within(file):
        return _runs(read_source(file or source), None)[0]


def trainers_of(source: Source) -> list[str]:
    """Every trainer whose keys the source has."""
    return list(_recognised(read_source(file_named_by(source) or source), dialects()))


def _recognised(candidates: Sequence[Settings], names: Iterable[str]) -> dict[str, list[Settings]]:
    return {
        name: runs
        for name in names
        if (runs := [run for run in candidates if dialects()[name].recognises(run.config)])
    }


def _runs(candidates: Sequence[Settings], trainer: str | None) -> tuple[str, list[Settings]]:
    """The trainer, and its settings: a script has commands of all kinds, a config just the one."""
    found = _recognised(candidates, [trainer] if trainer else dialects())
    if not found:
        for run in candidates:
            refuse_other_data(run.config)
            _require_base_file(run, dialects()[trainer].default_file if trainer else None)
    if trainer and not found:
        return trainer, [max(candidates, key=lambda run: len(run.config.names()))]
    if not found:
        raise ScheduleError(
            "the config has no keys that tell its trainer; pass trainer (--trainer); "
            + choices(None, dialects())
        )
    if len(found) > 1:
        raise ScheduleError(
            f"the config has keys of {' and of '.join(found)}; "
            "pass trainer (--trainer) to say whose schedule ran"
        )
    [(trainer, runs)] = found.items()
    if len(runs) > MAX_RUNS:
        raise ScheduleError(f"the script starts more than the limit of {MAX_RUNS} runs; keep one")
    return trainer, runs


def _require_base_file(run: Settings, default_file: str | None) -> None:
    name = run.config.peek(BASE_FILE)
    if run.base_file_fault and str(name).rpartition("/")[2] != default_file:
        raise ScheduleError(
            f"the command on line {run.line} takes settings from {shown(name)}, which "
            + run.base_file_fault
        )


def _build(run: Settings, trainer: str, request: Request) -> Schedule:
    dialect = dialects()[trainer]
    if not isinstance(request.hyperparam, str) or request.hyperparam not in dialect.hyperparams:
        raise ScheduleError(
            f"hyperparam={shown(request.hyperparam)} is not scheduled by {trainer}; "
            + choices(request.hyperparam, dialect.hyperparams)
        )
    _require_base_file(run, dialect.default_file)
    try:
        schedule = dialect.build(run.config, request)
        check_limits(schedule)
    except ArithmeticError as error:
        raise ScheduleError(
            f"{trainer}'s formula cannot be computed from these values ({error}); check their sizes"
        ) from None
    run.config.refuse_misspelt()
    request.refuse_unasked(trainer)
    run.config.warn_of_misplaced()
    if run.unseen:
        warn(
            f"the command on line {run.line} also depends on {', '.join(run.unseen[:5])}, which "
            "the script does not show; if schedule options come from there, write them out"
        )
    return schedule
