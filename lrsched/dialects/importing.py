"""`from_config`: find the run in a source, find its dialect, and ask that for the schedule."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lrsched.dialects import doubts
from lrsched.dialects.dialect import Request
from lrsched.dialects.reading.config import Config, one_of
from lrsched.dialects.reading.flags import BASE_FILE
from lrsched.dialects.reading.hydra import warn_of_defaults, warn_of_named_config
from lrsched.dialects.reading.limits import MAX_RUNS
from lrsched.dialects.reading.other_inputs import WITHOUT_A_DIALECT, refuse_other_data
from lrsched.dialects.reading.sources import Settings, Source, file_named_by, read_source
from lrsched.dialects.registry import dialects
from lrsched.errors import ScheduleError, choices, shown, warn, within
from lrsched.ir.schedule import Schedule, check_limits


class Reading(NamedTuple):
    """An imported schedule, and how it came about."""

    schedule: Schedule
    trainer: str
    reason: str  # Why this trainer.
    read: dict[str, Any]  # The keys that were read, with their values.
    defaults: dict[str, Any]  # The keys that were absent, with the values assumed.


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
    return read_config(source, trainer, total, base_lr, hyperparam).schedule


def read_config(
    source: Source,
    trainer: str | None = None,
    total: int | None = None,
    base_lr: float | None = None,
    hyperparam: str = "lr",
) -> Reading:
    """`from_config`, with an account of the reading."""
    if trainer is not None:
        one_of("trainer", trainer, dialects())
    file = file_named_by(source)
    with within(file):
        candidates = read_source(file or source)
        for run in candidates:  # First, as it also explains a key or a trainer that is not found.
            warn_of_defaults(run.config)
        names, runs = zip(*_runs(candidates, trainer), strict=True)
        readings = [
            _read(run, name, bool(trainer), Request(total, base_lr, hyperparam, run.folder))
            for name, run in zip(names, runs, strict=True)
        ]
        for run, reading in zip(runs, readings, strict=True):
            if reading.schedule != readings[0].schedule:
                raise ScheduleError(
                    f"the commands on lines {runs[0].line} and {run.line} start runs with "
                    "different schedules; keep one of them"
                )
    return readings[0]


def trainers_of(source: Source) -> list[str]:
    """Every trainer whose keys the source has."""
    runs = read_source(file_named_by(source) or source)
    return list(dict.fromkeys(name for run in runs for name in _claimants(run.config)))


def _claimants(config: Config) -> list[str]:
    """The trainers that recognise the config, without those that a more specific one beats."""
    found = {name: dialect for name, dialect in dialects().items() if dialect.recognises(config)}
    certain = [name for name in found if found[name].is_certain(config)]
    # A look-alike that is only a guess gives way to any trainer that is certain.
    names = [name for name in found if name in certain or not (certain and found[name].wins_over)]
    beaten = {loser for name in names for loser in found[name].wins_over}
    return [name for name in names if name not in beaten]


def _runs(candidates: Sequence[Settings], trainer: str | None) -> list[tuple[str, Settings]]:
    """Each run's trainer and settings. A script has commands of all kinds, a config just one."""
    found = []
    for run in candidates:
        names = _claimants(run.config) if not trainer else [trainer]
        if len(names) > 1:
            raise ScheduleError(
                f"the config has keys of {' and of '.join(names)}; pass trainer (--trainer) if the "
                "run is one of theirs. A third trainer's schedule may differ from both"
            )
        found += [(name, run) for name in names if dialects()[name].recognises(run.config)]
    if not found:
        for run in candidates:
            refuse_other_data(run.config)
            _require_base_file(run, dialects()[trainer].default_file if trainer else None)
    if trainer and not candidates:
        raise ScheduleError(
            "the script starts no command with options, so it has no settings; give the script "
            "that starts the run"
        )
    if trainer and not found:
        return [(trainer, max(candidates, key=lambda run: len(run.config.names())))]
    if not found:
        raise ScheduleError(
            "the config has no keys that tell its trainer; pass trainer (--trainer) only if it is "
            f"one of {', '.join(dialects())}. For any other, even one built on these, "
            + WITHOUT_A_DIALECT
        )
    if len(found) > MAX_RUNS:
        raise ScheduleError(f"the script starts more than the limit of {MAX_RUNS} runs; keep one")
    return found


def _read(run: Settings, trainer: str, named: bool, request: Request) -> Reading:
    config, dialect = run.config, dialects()[trainer]
    rivals = [name for name in _claimants(config) if name not in (trainer, *dialect.wins_over)]
    config.ledger.found.clear()
    recognised = dialect.recognises(config)
    certain = recognised and dialect.is_certain(config)
    reason = f"{'recognised' if certain else 'assumed'} from {', '.join(config.ledger.found)}"
    closer = next((name for name in rivals if trainer in dialects()[name].wins_over), None)
    rival = next((name for name in rivals if dialects()[name].is_certain(config)), None)
    with within(
        closer and f"this looks like {closer}'s config, so leave trainer out. As {trainer}'s"
    ):
        schedule = _build(run, trainer, request)
    doubts.warn_of_unsupported(config, trainer)
    if recognised and not certain and request.hyperparam == "lr":
        doubts.warn_of_unread_shape(config, trainer)
    if named:
        reason = "named by the caller"
        if rival and not (recognised or closer):
            doubts.warn_of_rival(trainer, rival)
        elif closer or not recognised:
            doubts.warn_of_named(config, trainer, closer)
    elif not certain:
        doubts.warn_of_inferred(config, trainer)
    return Reading(schedule, trainer, reason, config.ledger.read, config.ledger.assumed)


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
    doubts.refuse_unread_rate(run.config, trainer)
    request.refuse_unasked(trainer)
    run.config.warn_of_misplaced()
    warn_of_named_config(run.config)
    if run.unseen:
        warn(
            f"the command on line {run.line} also depends on {', '.join(run.unseen[:5])}, which "
            "the script does not show; if schedule options come from there, write them out"
        )
    return schedule
