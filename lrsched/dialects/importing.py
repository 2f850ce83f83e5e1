"""`from_config`: find the run in a source, find its dialect, and ask that for the schedule.

A config rarely names its trainer, and a script holds many commands besides the one that trains. So
each candidate (the config, or each command with options) is offered to every dialect, and the most
specific dialect that recognises it builds the schedule. A wrong choice would still give a plausible
schedule, so a tie is an error, and the result is checked afterwards against the keys that were
read, assumed and left unread.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lrsched.dialects import checkpoints
from lrsched.dialects.dialect import Query, refuse_rescaled
from lrsched.dialects.other_trainers import WITHOUT_A_DIALECT, refuse_guesses, refuse_unsupported
from lrsched.dialects.reading.calls import agreed_rate
from lrsched.dialects.reading.config import Config, one_of
from lrsched.dialects.reading.limits import MAX_RUNS
from lrsched.dialects.reading.other_inputs import refuse_other_data
from lrsched.dialects.reading.sources import Settings, Source, file_named_by, read_source
from lrsched.dialects.trainers import dialects
from lrsched.dialects.trainers.transformers import OUR_TYPE
from lrsched.errors import ScheduleError, choices, shown, within
from lrsched.ir.schedule import Schedule, check_limits
from lrsched.run.state import State, is_state, read_state


class Reading(NamedTuple):
    """An imported schedule, and how it came about. `read_config` describes the fields."""

    schedule: Schedule
    trainer: str
    reason: str
    read: dict[str, Any]
    defaults: dict[str, Any]


def from_config(
    source: Source,
    trainer: str | None = None,
    total: int | None = None,
    base_lr: float | None = None,
    hyperparam: str = "lr",
) -> Schedule:
    """The schedule that a trainer applies when it is given this config, quirks included.

    The trainer need not be installed, and nothing in the config is run or imported. A quirk that
    the config's author probably did not mean is replayed, with a `ScheduleWarning`.

    The result is exact on updates 0 to `total - 1`. After that it holds the lower of the
    trainer's values at `total - 1` and `total`. A schedule without a run length (torch, Optax,
    Keras, some of DeepSpeed's) follows its formula for ever.

    Args:
        source: The config. It may be a mapping (OmegaConf's included), argparse's result, or an
            object with `to_dict`, such as `TrainingArguments`. It may also be the path of a YAML,
            JSON or TOML file or of a shell script, the text of one, or a command line. Or it is the
            path of a checkpoint: a Trainer's folder or its scheduler.pt, or a Lightning .ckpt. That
            needs torch, which reads it with `weights_only=True`.
        trainer: The name of a dialect, such as "transformers" or "megatron". It is needed only if
            the keys do not identify the trainer. Never name a trainer that merely resembles
            yours, since its defaults and formulas may differ.
        total: The number of updates in the run, if the config does not state it, as with a run in
            epochs. Count optimizer updates, not micro-batches. If the config gives the run another
            length, that is an error, unless its length is only an upper bound (torchtune, LitGPT's
            fine-tuning). A scheduler's own length, such as DeepSpeed's `total_num_steps`, may
            differ from `total`.
        base_lr: The base rate of the parameter group whose schedule you want. It overrides the
            config's rate, and stands in for one that the config lacks. Where CyclicLR,
            OneCycleLR or DeepSpeed list a value per group, pass the group's entry of `base_lr`,
            of `max_lr` or of the peak, respectively. For Optax it replaces the peak. It does not
            override a rate that the scheduler sets itself, such as OneCycleLR's `max_lr` or
            DeepSpeed's `warmup_max_lr`, and a Keras config refuses it.
        hyperparam: Which scheduled value to read. Besides "lr", it may be "weight_decay" for
            Megatron, "momentum" or "beta1" for CyclicLR, OneCycleLR and DeepSpeed's OneCycle, and
            "beta2" for DeepSpeed's OneCycle.

    Raises:
        ScheduleError: If a schedule option is unknown or misspelt, a value that the schedule needs
            is missing, or an argument cannot be honoured. Also if the trainer is in doubt and its
            defaults are needed, if settings lie where they cannot be read, if the schedule is
            driven by a metric (plateau, greedy), if a checkpoint's run was rescaled, or if the
            source is not a trainer's config: read a schedule file with `load`, a checkpoint state
            with `from_state`, and a log with `audit` or `recover`.

    Example:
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
    """Import a config as `from_config` does, and also say how it was read.

    Args:
        source: A config, a launch script or a command line, in any form that `from_config` takes.
        trainer: The trainer's name, if the keys do not identify it. Never name a trainer that
            merely resembles yours.
        total: The number of updates in the run, if the config does not state it.
        base_lr: The base rate of the parameter group whose schedule you want.
        hyperparam: Which scheduled value to read.

    Returns:
        A named tuple with these fields.

        - `schedule` is what `from_config` returns.
        - `trainer` is the name of the trainer whose dialect was used.
        - `reason` says why that trainer was chosen.
        - `read` maps each key that was read to its value. A nested key is a dotted path. For a
          checkpoint, `"position"` is the number of updates that it has applied.
        - `defaults` maps each absent key to the default that was assumed for it.

    Example:
        >>> reading = read_config("swift sft --learning_rate 1e-4 --max_steps 1000")
        >>> reading.trainer, reading.reason
        ('ms_swift', "recognised from the command 'swift sft'")
        >>> reading.read
        {'learning_rate': 0.0001, 'max_steps': 1000}
        >>> reading.defaults["lr_scheduler_type"], reading.schedule.total
        ('cosine', 1000)
    """
    if trainer is not None:
        one_of("trainer", trainer, dialects())
    file = file_named_by(source)
    with within(file):
        if file and checkpoints.is_checkpoint(file):
            return _read_checkpoint(file, total, base_lr, hyperparam)
        candidates = [(run, run.config()) for run in read_source(file or source)]
        for _, config in candidates:
            if str(config.peek("lr_scheduler_type")).startswith(OUR_TYPE):
                state = read_state(config.peek("lr_scheduler_kwargs"))
                return _read_state(state, Query(total, base_lr, hyperparam), {})
        names, runs = zip(*_runs(candidates, trainer), strict=True)
        readings = [
            _read(run, name, bool(trainer), Query(total, base_lr, hyperparam, run.folder))
            for name, run in zip(names, runs, strict=True)
        ]
        for run, reading in zip(runs, readings, strict=True):
            if reading.schedule != readings[0].schedule:
                raise ScheduleError(
                    f"the commands on lines {runs[0].line} and {run.line} start runs with "
                    "different schedules; keep one of them"
                )
    return readings[0]


def _read_checkpoint(path: Path, total: int | None, base_lr: float | None, name: str) -> Reading:
    saved, folder = checkpoints.scheduler_state(path), path if path.is_dir() else path.parent
    if is_state(saved):
        state = read_state(saved)
        return _read_state(state, Query(total, base_lr, name), {"position": state.reached})
    arguments = checkpoints.stock_arguments(folder)
    state = checkpoints.stock_state(folder, saved, arguments)
    if base_lr is None:  # An optimizer that was passed to Trainer has rates of its own.
        rate = agreed_rate({f"base_lrs[{i}]": one for i, one in enumerate(state.bases or ())})
        base_lr = None if rate == arguments["learning_rate"] else rate
    reading = read_config(arguments, "transformers", total, base_lr, name)
    return reading._replace(
        reason="from the saved arguments", read={"position": state.position, **reading.read}
    )


def _read_state(state: State, query: Query, read: dict[str, Any]) -> Reading:
    """The schedule of the groups with the requested base rate, or else of all groups."""
    name, base, bases = query.hyperparam, query.base_lr(), state.bases or ()
    one_of("hyperparam", name, state.plan.tracks)
    chosen = (i for i, one in enumerate(bases) if base in (None, one))
    driven = (i for i in chosen if base or state.plan.of_group(name, i)[1])  # A scale may be 0.
    found = {one for i in driven if (one := state.plan.scaled(name, i))}
    if len(found) != 1:
        raise ScheduleError(
            f"its groups have the base rates {shown(sorted(set(bases)))}; choose one with base_lr "
            "(--base-lr), or get all their schedules with lrsched.from_state"
        )
    [schedule] = found
    if schedule.total:
        query.agreed_total(schedule.total, "the saved schedule")
    if name == "lr":
        refuse_rescaled(state.steering)
    return Reading(schedule, OUR_TYPE, "from its scheduler's saved state", read, {})


def _matching_trainers(config: Config) -> list[str]:
    """The trainers that recognise the config, without those that a more specific one beats."""
    found = {name: dialect for name, dialect in dialects().items() if dialect.recognises(config)}
    certain = [name for name in found if found[name].is_certain(config)]
    # If any trainer is certain, drop the derived trainers and look-alikes that are only guesses.
    names = [name for name in found if name in certain or not (certain and found[name].wins_over)]
    beaten = {loser for name in names for loser in found[name].wins_over}
    return [name for name in names if name not in beaten]


def _runs(
    candidates: Sequence[tuple[Settings, Config]], trainer: str | None
) -> list[tuple[str, Settings]]:
    """The candidates that start a run, each with its trainer. A script has other commands too."""
    found = []
    for run, config in candidates:
        names = _matching_trainers(config) if not trainer else [trainer]
        if len(names) > 1:
            raise ScheduleError(
                f"the config has keys of {' and of '.join(names)}; pass trainer (--trainer) if the "
                "run is one of theirs. A third trainer's schedule may differ from both"
            )
        found += [(name, run) for name in names if dialects()[name].recognises(config)]
    if len(found) > MAX_RUNS:
        raise ScheduleError(f"the script starts more than the limit of {MAX_RUNS} runs; keep one")
    if found:
        return found
    for run, config in candidates:
        refuse_unsupported(config)
        refuse_other_data(config)
        if run.pairs:
            _refuse_unread(run, trainer)
    if trainer and candidates:  # Take the command with the most options for the run.
        return [(trainer, max(candidates, key=lambda one: len(one[1].names()))[0])]
    raise ScheduleError(
        "the script starts no command with options; give the script that starts the run"
        if trainer
        else "the config has no keys that tell its trainer; pass trainer (--trainer) only if it is "
        f"one of {', '.join(dialects())}. For any other, even one built on these, "
        + WITHOUT_A_DIALECT
    )


def _refuse_unread(run: Settings, trainer: str | None) -> None:
    """Raise for whatever may hold more settings, unless the trainer's dialect knows them."""
    for name, reason in run.unread.items():
        if not (trainer and re.search(dialects()[trainer].stock_files, name)):
            raise ScheduleError(f"the run takes settings from {name[-200:]}, which {reason}")


def _read(run: Settings, trainer: str, is_named: bool, query: Query) -> Reading:
    """Build one run's schedule, unless its trainer or its settings are in doubt."""
    dialect = dialects()[trainer]
    if not isinstance(query.hyperparam, str) or query.hyperparam not in dialect.hyperparams:
        raise ScheduleError(
            f"hyperparam={shown(query.hyperparam)} is not scheduled by {trainer}; "
            + choices(query.hyperparam, dialect.hyperparams)
        )
    _refuse_unread(run, trainer)
    config = run.config(dialect.flags)
    is_recognised = bool(dialect.recognises(config))
    is_certain = is_recognised and bool(dialect.is_certain(config))
    reason = f"{'recognised' if is_certain else 'assumed'} from {', '.join(config.usage.found)}"
    if not is_named:
        refuse_unsupported(config)
    # The caller's word does not hold against a config that is plainly another trainer's.
    others = (
        name for name in _matching_trainers(config) if name not in (trainer, *dialect.wins_over)
    )
    rival = next((name for name in others if dialects()[name].is_certain(config)), None)
    with within(
        rival and f"this looks like {rival}'s config, so leave trainer out. As {trainer}'s"
    ):
        if rival and not is_recognised:
            raise ScheduleError("it has none of that trainer's own keys")
        try:
            schedule = dialect.build(config, query)
            check_limits(schedule)
        except ArithmeticError as error:
            raise ScheduleError(
                f"{trainer}'s formula cannot be computed from these values ({error}); "
                "check their sizes"
            ) from None
        config.refuse_misspelt()
        if query.hyperparam == "lr":
            refuse_guesses(config, trainer, is_certain and not rival, is_named and not rival)
    query.refuse_unasked(trainer)
    reason = "named by the caller" if is_named else reason
    return Reading(schedule, trainer, reason, config.usage.read, config.usage.assumed)
