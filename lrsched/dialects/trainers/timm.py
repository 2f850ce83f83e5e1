"""timm: `train.py`'s flags or its `args.yaml`, or the arguments of `create_scheduler_v2`.

Lengths are in epochs, so it needs `total` or an `updates_per_epoch` key. The rate is a staircase
unless `sched_on_updates` is set. The warm-up covers the start of the decay unless `warmup_prefix`
is set. Floors are absolute; layer decay scales the whole schedule, so multiply the result. The
defaults are the script's, unless `num_epochs` shows the library's arguments. Noise needs torch.
"""

import math
from fractions import Fraction

from lrsched.builders.edits import per_epoch
from lrsched.builders.parts import constant, fractional_ramp, piecewise
from lrsched.dialects.dialect import Dialect, Query, refuse_resume
from lrsched.dialects.reading.config import REQUIRED, Config
from lrsched.dialects.reading.limits import MAX_PHASES
from lrsched.dialects.rules import timm_rules as rules
from lrsched.dialects.rules.ending import held, table_length
from lrsched.errors import ScheduleError, shown
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars
from lrsched.numeric.scalars import Exact

_CYCLIC = ("cosine", "tanh", "poly")
_COOLING = ("wsd", "rsqrt")
_TYPES = (*_CYCLIC, *_COOLING, "step", "multistep", "constant", "none")
# The script's name for each of the factory's arguments, where the two differ.
_FLAGS = {
    "num_epochs": "epochs",
    "noise": "lr_noise",
    "noise_pct": "lr_noise_pct",
    "noise_std": "lr_noise_std",
    "noise_seed": "seed",
    "cycle_mul": "lr_cycle_mul",
    "cycle_decay": "lr_cycle_decay",
    "cycle_limit": "lr_cycle_limit",
    "k_decay": "lr_k_decay",
    "decay_fn": "lr_decay_fn",
    "stable_timescale": "lr_stable_timescale",
}
# A saved config lists every option, including those that its type does not read.
_OTHER_KEYS = (
    "sched lr_base lr_base_size lr_base_scale min_lr decay_epochs decay_milestones "
    "decay_rate cooldown_epochs patience_epochs warmup_epochs warmup_lr warmup_prefix"
)
_OWN_KEYS = ("sched_on_updates", "lr_cycle_limit", "lr_k_decay", "step_on_epochs")
_SCHEDULE_KEYS = r"^(lr_|sched|warmup|cooldown|decay_|cycle_|noise_(pct|std|seed))|min_lr"


class _Run:
    """One config's settings. Its lengths become steps of the scheduler's clock."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.is_factory = config.has("num_epochs")
        config.ignore("dr", *_OTHER_KEYS.split(), *map(self.key, _FLAGS))
        # The reader takes the text "none" for a null.
        unscheduled = config.mentions("sched") and not config.has("sched")
        self.kind = "none" if unscheduled else config.choice("sched", _TYPES, "cosine")
        if self.is_factory:
            self.on_updates = not config.flag("step_on_epochs", True)
        else:
            self.on_updates = config.flag("sched_on_updates")
        config.refuse_unread(_SCHEDULE_KEYS)
        self.epochs = config.count(self.key("num_epochs"), 300, least=1)
        self.warmup = config.number("warmup_epochs", 0.0 if self.is_factory else 5.0)
        self.prefixed = config.flag("warmup_prefix")
        self.floor = config.number("min_lr", 0.0)
        self.growth = self.config.between(self.key("cycle_mul"), 1e-3, 1e3, 1.0)
        self.cycle_limit = config.count(self.key("cycle_limit"), 1, least=1)

    def key(self, argument: str) -> str:
        return argument if self.is_factory else _FLAGS[argument]

    def epochs_run(self, pace: int) -> float:
        """How long the script trains, with cycles and cool-down. `pace` is steps per epoch."""
        steps: float = self.epochs * pace
        if self.kind in _CYCLIC:
            steps = rules.cycles_length(self.epochs * pace, self.growth, self.cycle_limit)
        if self.prefixed:
            steps += self.warmup * pace
        if self.kind in (*_CYCLIC, *_COOLING):
            steps += self.config.count("cooldown_epochs", 0) * pace
        return max(steps // pace, 1)

    def rates(self, base: float, pace: int) -> Schedule:
        if self.kind == "none":
            return constant(base)
        warmup, decay = Fraction(self.warmup * pace), self._decay(base, pace)
        if self.prefixed or self.kind in _COOLING:
            rest, target = decay, base
        else:
            rest = piecewise([(-warmup, decay)])
            target = rest(0) if self.kind == "tanh" else base
        start = self.config.number("warmup_lr", 1e-5) if warmup else 0.0
        rates = piecewise([(0, fractional_ramp(start, target, warmup)), (warmup, rest)])
        if warmup or rates(0) == base:
            return rates
        # Without a warm-up the scheduler first acts after step 0, which keeps the optimizer's rate.
        return piecewise([(0, constant(base)), (1, piecewise([(-1, rates)]))])

    def noise(self, pace: int, steps: int) -> Schedule | None:
        key = self.key("noise")
        shares = self.config.each(key, scalars.non_negative, None)
        if shares is None or self.kind == "none":
            return None
        if not shares:
            raise ScheduleError(f"{key} is empty; give the share of the run at which noise starts")
        first, *rest = (math.ceil(share * (self.epochs * pace)) for share in shares)
        noisy = range(max(first, 1), min([*rest[:1], steps]))
        table_length(len(noisy) + 1)
        limit = self.config.between(self.key("noise_pct"), 1e-6, 1, 0.67)
        # Draws beyond the limit are rejected, so a far larger deviation would never end.
        key = self.key("noise_std")
        deviation = scalars.between(key, self.config.number(key, 1.0), 0, 100 * limit)
        return rules.noise(noisy, limit, deviation, self.config.count(self.key("noise_seed"), 42))

    def _decay(self, base: float, pace: int) -> Schedule:
        config = self.config
        # Only a command line has the short flag, and that wins over a file.
        rate = config.number("dr" if config.has("dr") else "decay_rate", 0.1)
        if self.kind in _CYCLIC:
            k_decay = self.config.between(self.key("k_decay"), 1e-6, 1e3, 1.0)
            cycle = rules.tanh if self.kind == "tanh" else rules.cosine(k_decay)
            if self.kind == "poly":
                cycle = rules.poly(rate, k_decay)
            default = 0.1 if self.is_factory else 0.5
            gain = config.number(self.key("cycle_decay"), default) if self.cycle_limit > 1 else 1.0
            first = self.epochs * pace
            return rules.cycles(cycle, base, self.floor, first, self.growth, gain, self.cycle_limit)
        if self.kind in _COOLING:
            return self._stable_then_cooldown(base, pace)
        if self.kind == "step":
            every = config.number("decay_epochs", 90.0)
            return rules.step(base, every * pace, rate)
        if self.kind == "multistep":
            return rules.multistep(base, self._milestones(pace), rate)
        return constant(base)

    def _milestones(self, pace: int) -> list[Exact]:
        epochs = self.config.each("decay_milestones", scalars.non_negative, [90, 180, 270])
        if epochs != sorted(epochs) or len(epochs) > MAX_PHASES:
            raise ScheduleError(
                f"decay_milestones={shown(epochs)} is out of order or too long; "
                f"list up to {MAX_PHASES:,}, sorted"
            )
        return [Fraction(epoch * pace) for epoch in epochs]

    def _stable_then_cooldown(self, base: float, pace: int) -> Schedule:
        config, warmup = self.config, self.warmup * pace
        length = self.epochs * pace - (0 if self.prefixed else warmup)
        # The script saves a null where it leaves the choice to the factory.
        left_open = self.is_factory or config.mentions("decay_epochs")
        decay = config.number("decay_epochs", 0.2 if left_open else REQUIRED)
        steps = round(decay * (length if decay < 1 else pace))
        if not 0 < steps <= length:
            raise ScheduleError(
                f"decay_epochs={decay:g} gives a cool-down of {steps} steps, and {length:g} follow "
                "the warm-up; use a length between 1 and that"
            )
        rsqrt = self.kind == "rsqrt"
        name = config.choice(
            self.key("decay_fn"), rules.COOLDOWN_SHAPES, "linear" if rsqrt else "1-sqrt"
        )
        timescale = config.number(self.key("stable_timescale"), self.warmup) * pace
        if rsqrt and not timescale:
            raise ScheduleError(
                f"rsqrt has no timescale; set warmup_epochs or {self.key('stable_timescale')}"
            )
        begin, shape = Fraction(length) - steps, rules.COOLDOWN_SHAPES[name]
        return rules.stable_then_cooldown(
            base, self.floor, timescale if rsqrt else None, begin, steps, shape
        )


def _base_rate(config: Config, query: Query) -> float:
    if query.base_lr() is None and not config.number("lr", 0.0):
        raise ScheduleError(
            "lr is not set, so timm scales lr_base by the global batch size, which depends on the "
            "number of processes; pass the rate that the run logged as base_lr (--base-lr)"
        )
    return query.peak(config, "lr")


def _updates_per_epoch(run: _Run, query: Query) -> int:
    stated = run.config.count("updates_per_epoch", 0)
    if stated:
        return stated
    total = query.needed_total("updates_per_epoch is not given, and lengths are in epochs")
    epochs = int(run.epochs_run(1))
    if total % epochs:
        raise ScheduleError(
            f"total={total} is not a multiple of the {epochs} epochs that run, counting cycles, "
            "cool-down and a prefixed warm-up; correct it, or add updates_per_epoch to the config"
        )
    return total // epochs


def _build(config: Config, query: Query) -> Schedule:
    run = _Run(config)
    base, updates = _base_rate(config, query), _updates_per_epoch(run, query)
    pace = updates if run.on_updates else 1
    epochs = int(run.epochs_run(pace))
    query.agreed_total(epochs * updates, "the epochs and updates_per_epoch")
    refuse_resume(config, "start_epoch", 0)
    rates, noise = run.rates(base, pace), run.noise(pace, epochs * pace)
    schedule = held(rates * noise if noise else rates, epochs * pace)
    return schedule if pace == updates else per_epoch(schedule, updates)


def _is_certain(config: Config) -> object:
    """DeiT and its many descendants have `sched` too, with other defaults."""
    own_script = config.runs(r"(?<![\w-])(train\.py|distributed_train\.sh)")
    return own_script or config.mentions("num_epochs", *_OWN_KEYS)


DIALECT = Dialect(
    recognises=lambda config: config.mentions("sched", *_OWN_KEYS),
    build=_build,
    is_certain=_is_certain,
    flags=[*_FLAGS.values(), *_OTHER_KEYS.split(), "lr", "sched_on_updates", "start_epoch"],
)
