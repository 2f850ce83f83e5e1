"""Megatron-LM: its flags, or a mapping of them.

The clock counts samples, so lengths in iterations follow the batch size. The floor is absolute.
`base_lr` equal to `decoupled_lr` gives the embeddings' group, and with `use_mup` any other one
scales the floor too. `--rampup-batch-size` is replayed as it worked until April 2026.
"""

import math
import re
from fractions import Fraction
from typing import NamedTuple

from lrsched.builders.parts import constant, fractional_ramp, maximum, piecewise, ramp
from lrsched.dialects.dialect import Dialect, Query
from lrsched.dialects.reading.config import Config
from lrsched.dialects.reading.limits import MAX_PHASES
from lrsched.dialects.rules.curves import Batches, consumed, not_before, updates_for
from lrsched.dialects.rules.ending import held
from lrsched.errors import QuirkWarning, ScheduleError, shown, warn
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars
from lrsched.numeric.scalars import Exact
from lrsched.shapes import Exponential, ShapeLike

_STYLES = ("linear", "cosine", "constant", "inverse-square-root", "WSD")
_WSD_SHAPES: dict[str, ShapeLike] = {
    "exponential": Exponential(0.5),
    "linear": "linear",
    "cosine": "cosine",
    "minus_sqrt": "1-sqrt",
}
_LENGTHS = ("train", "lr_warmup", "lr_decay", "lr_wsd_decay")
_RATE_OPTIONS = r"^lr_|^(min|max)_lr|^warmup|^train_tokens|^rampup|batch_size_sched|^yaml_cfg"
_BATCH_STEP = re.compile(rf"({scalars.DECIMAL})([KMBT]?):({scalars.DECIMAL})([KMBT]?)")


class _Run(NamedTuple):
    unit: str  # The ending of its length flags: "iters" or "samples".
    length: int  # In that unit.
    updates: int
    # The batch sizes, if the clock counts samples. Otherwise it counts updates.
    batches: Batches | None = None
    ticks: int = 1  # Steps of that clock in one `unit`.


def _build(config: Config, query: Query) -> Schedule:
    if config.has("MODEL_ARGS"):
        config = config.section("MODEL_ARGS")
    run = _run(config, query)
    curve = _rate(config, query, run) if query.hyperparam == "lr" else _decay(config, run)
    refuse_saved_schedule(config)
    return held(nodes.Paced(curve, run.batches) if run.batches else curve, run.updates)


def refuse_saved_schedule(config: Config) -> None:
    for key in ("use_checkpoint_opt_param_scheduler", "use_checkpoint_lr_scheduler"):
        if config.flag(key):
            raise ScheduleError(
                f"with {key}, a resumed run keeps its checkpoint's schedule and not this one; "
                "import the config of the run that began it, or remove the flag if that is this one"
            )


def _rate(config: Config, query: Query, run: _Run) -> Schedule:
    peak, floor = _group(config, query)
    start = config.number("lr_warmup_init", 0.0)
    style = config.choice("lr_decay_style", _STYLES, "linear")
    shape = _WSD_SHAPES[config.choice("lr_wsd_decay_style", _WSD_SHAPES, "exponential")]
    end = config.count(f"lr_decay_{run.unit}", run.length, least=1) * run.ticks
    warmup = _warmup(config, run, end)
    config.ignore(f"lr_wsd_decay_{run.unit}")
    config.refuse_unread(_RATE_OPTIONS)

    placed: list[tuple[Exact, Schedule]] = [
        (0, fractional_ramp(start, peak, warmup)),
        (warmup, constant(peak)),
    ]
    if style in ("linear", "cosine"):
        placed.append((warmup, fractional_ramp(peak, floor, end - warmup, style)))
    elif style == "inverse-square-root":
        timescale = warmup if warmup >= 1 else max(warmup, Fraction(1, _per_tick(config, run)))
        law = nodes.PowerLaw(peak, float(timescale), -0.5)
        placed += [(timescale, maximum(law, floor) if floor else law), (end + 1, constant(floor))]
    elif style == "WSD":
        decay = config.count(f"lr_wsd_decay_{run.unit}") * run.ticks
        first = _after_warmup(config, run, end, warmup) if end - decay < warmup else 0
        begin = end - decay if decay else end + 1
        placed.append(not_before(first, begin, ramp(peak, floor, decay, shape)))
    return piecewise(placed)


def _group(config: Config, query: Query) -> tuple[float, float]:
    """The peak and the floor."""
    peak, floor = query.peak(config, "lr"), config.number("min_lr", 0.0)
    if query.base_lr() is None:
        if floor > peak:
            raise ScheduleError(f"min_lr={floor:g} is above lr={peak:g}; lower min_lr")
    elif peak == config.number("decoupled_lr", None):
        floor = config.number("decoupled_min_lr", floor)
    elif config.flag("use_mup"):
        floor *= peak / config.number("lr")
    return peak, floor


def _warmup(config: Config, run: _Run, end: int) -> Exact:
    key = f"lr_warmup_{run.unit}"
    warmup: Exact = config.count(key, 0) * run.ticks
    if (fraction := config.number("lr_warmup_fraction", None)) is not None:
        if warmup:
            raise ScheduleError(f"lr_warmup_fraction and {key} both set the warm-up; keep one")
        key = "lr_warmup_fraction"
        warmup = scalars.exact(key, fraction) * end
    if warmup >= end:
        raise ScheduleError(
            f"{key}={config.value(key)} does not end before the decay does, which Megatron "
            f"refuses; shorten it, or raise lr_decay_{run.unit}"
        )
    return warmup


def _after_warmup(config: Config, run: _Run, end: int, warmup: Exact) -> int:
    """The first step of the clock that is past the warm-up.

    Megatron's warm-up includes its last step, and a fraction becomes samples by a float product.
    """
    if fraction := config.number("lr_warmup_fraction", None):
        samples = _per_tick(config, run)
        warmup = Fraction(fraction * (end * samples)) / samples
    return math.floor(warmup) + 1 if warmup else 0


def _decay(config: Config, run: _Run) -> Schedule:
    style = config.choice("weight_decay_incr_style", ("constant", "linear", "cosine"), "constant")
    if style == "constant":
        value = config.number("weight_decay", 0.01)
        for key in ("start_weight_decay", "end_weight_decay"):
            if config.number(key, value) != value:
                raise ScheduleError(
                    f"{key}={config.value(key)} needs weight_decay_incr_style linear or cosine; "
                    "set that, or remove the key"
                )
        return constant(value)
    start, end = config.number("start_weight_decay"), config.number("end_weight_decay")
    if end < start:
        raise ScheduleError(
            f"end_weight_decay={end:g} is below start_weight_decay={start:g}, which Megatron "
            "refuses; swap them"
        )
    return ramp(start, end, run.length * run.ticks, style)


def _run(config: Config, query: Query) -> _Run:
    unit, other = ("samples", "iters") if config.has("train_samples") else ("iters", "samples")
    for key in (f"{length}_{other}" for length in _LENGTHS):
        if config.count(key, 0):
            raise ScheduleError(
                f"{key}={config.value(key)} does not go with train_{unit}; "
                f"give every length in {unit}"
            )
    if config.flag("decrease_batch_size_if_needed"):
        raise ScheduleError(
            "decrease_batch_size_if_needed makes the clock depend on the number of GPUs; "
            "remove it if the run kept its batch size"
        )
    steps = _batch_steps(config)
    rampup = config.each("rampup_batch_size", lambda key, n: scalars.whole(key, n, 1), None)
    if rampup and (steps or unit == "iters"):
        warn(
            QuirkWarning,
            "rampup_batch_size has no effect beside train_iters or step_batch_size_schedule; "
            "remove it",
        )
        rampup = None
    if (steps or rampup) and config.value("iterations_to_skip", None):
        raise ScheduleError(
            "iterations_to_skip moves the changes of batch size, which is not replayed; "
            "remove it to import the run as it was planned"
        )
    if unit == "iters":
        updates = query.total(config, "train_iters")
        if not steps:
            return _Run(unit, updates, updates)
        warn(
            QuirkWarning,
            "with step_batch_size_schedule, Megatron counts an iteration in the length flags as "
            f"{_batch(config)} samples, whatever the batch is; give the lengths in samples",
        )
        return _Run(unit, updates, updates, _batches(steps), _batch(config))

    samples = config.count("train_samples", least=1)
    if steps:
        batches = _batches(steps)
        updates = updates_for(batches, samples)
    elif rampup:
        batches = _batches(_rampup_steps(rampup, _batch(config)))
        updates = updates_for(batches, min(rampup[2], samples) + 1)
        updates += max(samples - consumed(batches, updates), 0) // _batch(config)
        query.needed_total(
            "Megatron-LM ignores rampup_batch_size since April 2026, so remove it for such a run. "
            f"An earlier one, with the ramp, has {updates} updates"
        )
    else:
        batches = ((0, _batch(config)),)
        updates = samples // _batch(config)
    if not updates:
        raise ScheduleError(f"train_samples={samples} is less than one batch; raise it")
    return _Run(unit, samples, query.agreed_total(updates, "train_samples"), batches)


def _batch(config: Config) -> int:
    """The batch size that Megatron converts iterations with."""
    if batch := config.count("global_batch_size", None, least=1):
        return batch
    if not config.has("data_parallel_size"):
        raise ScheduleError(
            "without global_batch_size, the clock depends on the number of GPUs; "
            "add data_parallel_size to the config"
        )
    return config.count("micro_batch_size", least=1) * config.count("data_parallel_size", least=1)


def _per_tick(config: Config, run: _Run) -> int:
    """Samples in one step of the clock."""
    return 1 if run.batches else _batch(config)


def _batch_steps(config: Config) -> list[tuple[int, int]]:
    """Each batch size, after the number of consumed samples from which it applies."""
    key = "step_batch_size_schedule"
    text = " ".join(
        config.each(key, lambda _, word: word if isinstance(word, str) else shown(word), [])
    )
    if not text:
        return []
    if config.has("global_batch_size") and not config.has("data_parallel_size"):
        raise ScheduleError(f"Megatron refuses global_batch_size beside {key}; keep one")
    entries = [_BATCH_STEP.fullmatch(entry) for entry in text.upper().replace(",", " ").split()]
    tokens = config.count("seq_length", least=1)
    steps = sorted((_scaled(e[1], e[2]) // tokens, _scaled(e[3], e[4])) for e in entries if e)
    if (
        not 0 < len(dict(steps)) == len(entries) <= MAX_PHASES
        or steps[0][0]
        or any(size < 1 for _, size in steps)
    ):
        raise ScheduleError(
            f"{key}={shown(text)} is not a list of up to {MAX_PHASES:,} different thresholds in "
            "tokens, from 0, with their batch sizes; write one such as '0:256 10B:512'"
        )
    return steps


def _scaled(number: str, suffix: str) -> int:
    return int(float(number) * 1000 ** ["", "K", "M", "B", "T"].index(suffix))


def _rampup_steps(rampup: list[int], final: int) -> list[tuple[int, int]]:
    rises, rest = divmod(final - rampup[0], rampup[1]) if len(rampup) == 3 else (0, 0)
    if rest or not 0 < rises <= MAX_PHASES:
        raise ScheduleError(
            f"rampup_batch_size={shown(rampup)} does not lead to global_batch_size={final} in 1 to "
            f"{MAX_PHASES:,} equal rises; give the first size, the rise and the samples"
        )
    first, rise, samples = rampup
    steps = []
    for i in range(rises + 1):
        # Megatron divides floats, so a size may begin one sample later than it should.
        begin = -(-i * samples // rises)
        steps.append((begin + (int(begin / (samples / rises)) < i), first + i * rise))
    return steps


def _batches(steps: list[tuple[int, int]]) -> Batches:
    """One batch may carry the run over several thresholds."""
    batches: dict[int, int] = {}
    update = seen = size = 0
    for threshold, next_size in steps:
        if seen < threshold:
            updates = -((seen - threshold) // size)
            update, seen = update + updates, seen + updates * size
        batches[update] = size = next_size
    return tuple(batches.items())


def _recognises(config: Config) -> bool:
    own = [f"{length}_{unit}" for length in _LENGTHS for unit in ("iters", "samples")]
    return any(
        config.has(f"{section}lr") and config.has(*(section + k for k in (*own, "lr_decay_style")))
        for section in ("", "MODEL_ARGS.")
    )


DIALECT = Dialect(
    recognises=_recognises,
    build=_build,
    # Trainers that are built on this one have its flags, so only its own scripts and tests tell.
    is_certain=lambda config: (
        config.runs(r"\b(pretrain_\w+|train_rl)\.py") or config.has("MODEL_ARGS")
    ),
    hyperparams=("lr", "weight_decay"),
)
