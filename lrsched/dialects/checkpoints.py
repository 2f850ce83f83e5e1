"""What a trainer's checkpoint says about the schedule that it ran.

Our own state holds the schedule. A stock scheduler's holds only its last rates, so the schedule is
built from the arguments that transformers saves beside it, and then checked against those rates and
the log, as the run may have been given a scheduler of its own.
"""

import json
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lrsched.dialects.dialect import Query
from lrsched.dialects.reading.config import Config
from lrsched.dialects.trainers import transformers
from lrsched.errors import MissingTotalError, ScheduleError, require, within
from lrsched.ir.compare import apart
from lrsched.ir.schedule import Schedule
from lrsched.plan import Plan
from lrsched.run.state import State, is_state, is_stock_state

# Where a folder keeps it: under Trainer, under Lightning's FSDP, and under DeepSpeed.
_FILES = ("scheduler.pt", "meta.pt", "*/*model_states.pt")
_PROGRESS = "trainer_state.json"
_ARGUMENTS = ("lr_scheduler_type", "lr_scheduler_kwargs", "learning_rate", "optim")
_WARMUPS = ("warmup_steps", "warmup_ratio")
_BY_HAND = (
    "build the run's scheduler again and read that with lrsched.from_torch, or fit the run's log "
    "with lrsched recover"
)


def is_checkpoint(path: Path) -> bool:
    return path.suffix in (".pt", ".ckpt") or path.is_dir()


def _saved_file(folder: Path) -> Path | None:
    return next((file for name in _FILES for file in sorted(folder.glob(name))), None)


def scheduler_state(path: Path) -> Mapping[str, Any]:
    """The saved state of the checkpoint's scheduler, ours or a stock one's."""
    file = _saved_file(path) if path.is_dir() else path
    data = file and _loaded(file)
    if isinstance(data, Mapping):
        in_lightning = data.get("lr_schedulers")
        first = in_lightning[0] if isinstance(in_lightning, list) and in_lightning else None
        for state in (first, data.get("lr_scheduler"), data):
            if isinstance(state, Mapping) and (is_state(state) or is_stock_state(state)):
                return state
    raise ScheduleError(
        "holds no scheduler's state. Give a config's file, or a checkpoint that has more than the "
        "weights: of a Trainer's run, one of its checkpoint-* folders, and of Lightning's, a .ckpt"
    )


class _Inert:
    """Stands in for each class and function that a checkpoint names, so that none of them runs."""

    def __init__(self, value: object = None, *_: object) -> None:
        self.value = value  # As an enum has.

    def __setstate__(self, state: object) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


class _InertDict:
    """The same for a kind of dict. torch fills only a plain one or an `OrderedDict`."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def _loaded(file: Path) -> Any:
    torch = require("torch", "torch")
    try:
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        inert = [(_InertDict if x.lower().endswith("dict") else _Inert, x) for x in foreign]
        with torch.serialization.safe_globals(inert):
            return torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # A damaged file can raise nearly anything.
        cause = error.strerror if isinstance(error, OSError) else type(error).__name__
        raise ScheduleError(
            f"{file.name} cannot be read by torch.load with weights_only=True ({cause}). It is "
            "missing or damaged, or holds objects that cannot be read safely; use another"
        ) from None


def progress(folder: Path) -> dict[str, Any]:
    """Trainer's record of the run so far."""
    with suppress(OSError, ValueError):
        data = json.loads((folder / _PROGRESS).read_bytes())
        if isinstance(data, dict) and isinstance(data.get("global_step"), int):
            return data
    raise ScheduleError(f"its {_PROGRESS} is missing or damaged; use another checkpoint")


def stock_arguments(folder: Path) -> dict[str, Any]:
    """Those of Trainer's saved arguments that decide the schedule."""
    file = folder / "training_args.bin"
    if not file.exists():
        raise ScheduleError(
            f"its scheduler is a stock one, whose state does not hold its schedule; {_BY_HAND}"
        )
    saved = getattr(_loaded(file), "__dict__", {})
    found = {key: saved.get(key) for key in (*_ARGUMENTS, *_WARMUPS)}
    plain = {key: getattr(value, "value", value) for key, value in found.items()}
    if not isinstance(plain["lr_scheduler_type"], str):
        raise ScheduleError(f"{file.name} holds no TrainingArguments; {_BY_HAND}")
    return plain | {"max_steps": progress(folder).get("max_steps")}


def stock_state(
    folder: Path, stock: Mapping[str, Any], arguments: dict[str, Any] | None = None
) -> State:
    """A stock scheduler's state as ours would have been. `folder` is Trainer's checkpoint."""
    # A warm-up of the optimizer's own is in neither the scheduler's rates nor the log.
    arguments = (arguments or stock_arguments(folder)) | {"optim": None}
    k, bases, rates = (stock.get(key) for key in ("last_epoch", "base_lrs", "_last_lr"))
    if not (isinstance(k, int) and isinstance(bases, list) and isinstance(rates, list) and bases):
        raise ScheduleError(f"its scheduler is not one that its arguments describe; {_BY_HAND}")
    with within("training_args.bin"):
        of_base = {base: _stock_schedule(arguments, base) for base in set(bases)}
    schedules = tuple(of_base[base] for base in bases)
    saved = [(one, [k], rate) for one, rate in zip(schedules, rates, strict=False)]
    logged = [(schedules[0], *row) for row in _logged(progress(folder), k)]
    for schedule, updates, rate in saved + logged:
        if all(apart(schedule(i), float(rate), 1e-6, 1e-9 * schedule.peak) for i in updates):
            raise ScheduleError(
                f"the run had the rate {rate:.6g} at update {updates[0]}, where its arguments give "
                f"{schedule(updates[0]):.6g}, so it followed another schedule; {_BY_HAND}"
            )
    return State(k, Plan({"lr": schedules}, (1.0,) * len(bases)), bases=tuple(bases))


def _stock_schedule(arguments: Mapping[str, Any], base: float) -> Schedule:
    """A schedule that does not depend on the run's length is given no end."""
    with suppress(MissingTotalError):
        return transformers.build(Config({**arguments, "max_steps": -1}), Query(None, base, "lr"))
    return transformers.build(Config(arguments), Query(None, base, "lr"))


def _logged(record: Mapping[str, Any], k: int) -> Iterator[tuple[list[int], float]]:
    """Each logged rate and the updates that it can be of. Under DeepSpeed it is the next one's."""
    skipped = max(record["global_step"] - k, 0)  # float16 skips updates, at steps that are unknown.
    for row in record.get("log_history") or ():
        match row:
            case {"step": int(step), "learning_rate": float(rate), "loss": _}:
                yield [*range(step - 1, max(step - 2 - skipped, -1), -1), step], rate
