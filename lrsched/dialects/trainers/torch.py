"""torch: a class of `torch.optim.lr_scheduler` by name, with its keyword arguments.

The scheduler steps once after each update. The base rate is `base_lr`, `lr` or `optimizer.lr`;
floors are absolute. There is no run length, so the schedule is exact for ever unless `total` is
given, and CosineAnnealingLR climbs back after `T_max`. OneCycleLR holds its last rate where torch
would raise. `hyperparam` may be `momentum` or `beta1` for CyclicLR and OneCycleLR.
"""

from dataclasses import dataclass

from lrsched.builders.edits import per_epoch
from lrsched.dialects.dialect import Dialect, Query, refuse_resume
from lrsched.dialects.reading.calls import Library, invoke, rate_keys, stated_rate
from lrsched.dialects.reading.config import Config
from lrsched.dialects.reading.values import Unresolved
from lrsched.dialects.rules import curves, torch_cycles
from lrsched.dialects.rules.ending import held
from lrsched.dialects.rules.torch_cycles import Levels
from lrsched.dialects.rules.torch_rules import BY_CLASS, Leaf, Overwriting
from lrsched.dialects.rules.torch_timeline import Chained, Sequential, Tree, timeline
from lrsched.errors import MissingTotalError, QuirkWarning, ScheduleError, shown, warn, within
from lrsched.ir.schedule import Schedule
from lrsched.numeric import scalars

_CYCLES = ("CyclicLR", "OneCycleLR")
_COMBINERS = ("SequentialLR", "ChainedScheduler")
_LAMBDAS = ("LambdaLR", "MultiplicativeLR")
CLASSES = (*BY_CLASS, *_CYCLES, *_COMBINERS, *_LAMBDAS)

_MODULES = ("torch.optim.lr_scheduler", "optim.lr_scheduler", "lr_scheduler")
_TORCH = Library(
    (*_MODULES, "lightning.pytorch.cli", "pytorch_lightning.cli"), CLASSES, "ReduceLROnPlateau"
)
_DEEPSPEED_KEYS = ("train_micro_batch_size_per_gpu", "zero_optimization", "train_batch_size")
_MAX_SCHEDULERS = 200


def class_schedule(
    name: str, arguments: Config, lr: float | None, total: int | None, query: Query
) -> Schedule:
    """What the class `name` applies to an optimizer built with `lr`, held after any `total`."""
    if query.hyperparam != "lr" and name not in _CYCLES:
        raise ScheduleError(
            f"hyperparam={query.hyperparam!r} is not scheduled by {name}; only CyclicLR and "
            "OneCycleLR drive it, so give one of those on its own"
        )
    scheduler = _Builder(lr, total, query).build(name, arguments)
    return held(timeline(scheduler, lr or 0.0, total), total)


@dataclass
class _Builder:
    """Builds one parameter group's schedulers, in the order in which they are written."""

    initial_lr: float | None
    total: int | None
    query: Query
    built: int = 0

    def build(self, name: str, arguments: Config, *, chained: bool = False) -> Tree:
        arguments.ignore("optimizer", "verbose")
        refuse_resume(arguments, "last_epoch", -1)
        if name in _LAMBDAS or arguments.has("scale_fn"):
            raise ScheduleError(
                f"this {name} takes a function, and nothing in a config is run; "
                "build the scheduler and pass it to from_torch"
            )
        if name in _COMBINERS:
            return self._combine(name, arguments, chained or name == "ChainedScheduler")
        leaf: Leaf
        if name == "OneCycleLR":
            leaf = self._one_cycle(arguments)
        elif name == "CyclicLR":
            if chained and self.built:
                raise ScheduleError(
                    "CyclicLR discards what the schedulers before it in a chain did; put it first"
                )
            leaf = self._cyclic(arguments)
        else:
            leaf = invoke(BY_CLASS[name], arguments, base=self._base())
        self.built += 1
        if self.built > _MAX_SCHEDULERS:
            raise ScheduleError(f"there are over {_MAX_SCHEDULERS} schedulers; use fewer")
        return leaf

    def _combine(self, name: str, arguments: Config, chained: bool) -> Tree:
        members = []
        for holder in arguments.sections("schedulers"):
            members.append(self.build(*_TORCH.call(holder), chained=chained))
            holder.refuse_unread()
        if not members:
            raise ScheduleError(f"{arguments.name('schedulers')} is missing; list one or more")
        if name == "ChainedScheduler":
            arguments.refuse_unread()
            return Chained(members)
        milestones = arguments.each("milestones", scalars.whole)
        arguments.refuse_unread()
        with within(arguments.path or name):
            return Sequential(members, milestones, self._base())

    def _cyclic(self, arguments: Config) -> Leaf:
        low = self.query.group_entry(arguments, "base_lr", "base_lr")
        rate = Levels(low, self.query.group_entry(arguments, "max_lr", "base_lr"), low)
        levels = self._levels(arguments, "base_lr", rate, 0.8, 0.9)
        up = arguments.read("step_size_up", curves.span, 2000)
        down = curves.simplest(arguments.read("step_size_down", scalars.exact_position, up))
        mode, gamma = arguments.text("mode", "triangular"), arguments.number("gamma", 1.0)
        arguments.choice("scale_mode", ("cycle", "iterations"), None)  # Only for a scale_fn.
        arguments.refuse_unread()
        if gamma != 1 and mode != "exp_range":
            warn(
                QuirkWarning,
                f"CyclicLR ignores gamma={gamma:g} in mode {mode!r}; use mode 'exp_range'",
            )
        if not self.built:
            self.initial_lr = low
        return Overwriting(torch_cycles.cyclic(levels, up, down, mode, gamma))

    def _one_cycle(self, arguments: Config) -> Leaf:
        peak = self.query.group_entry(arguments, "max_lr", "max_lr")
        self.initial_lr = start = peak / arguments.between("div_factor", 1e-30, 1e30, 25.0)
        end = start / arguments.between("final_div_factor", 1e-30, 1e30, 1e4)
        levels = self._levels(arguments, "max_lr", Levels(start, peak, end), 0.85, 0.95)
        steps = self._one_cycle_steps(arguments)
        share = arguments.share("pct_start", 0.3)
        ends = [share * steps - 1, 2 * share * steps - 2][: 1 + arguments.flag("three_phase")]
        strategy = arguments.text("anneal_strategy", "cos")
        arguments.refuse_unread()
        return Overwriting(torch_cycles.one_cycle(levels, steps, ends, strategy))

    def _one_cycle_steps(self, arguments: Config) -> int:
        keys = ("total_steps", "epochs", "steps_per_epoch")
        arguments.ignore(*keys)
        needed = keys[:1] if arguments.has(keys[0]) else keys[1:]
        values = [arguments.peek(key) for key in needed]
        if any(value is None or isinstance(value, Unresolved) for value in values):
            if self.total is None:
                raise MissingTotalError(
                    f"{arguments.name('total_steps')} is not given as a number; write it, or "
                    "epochs and steps_per_epoch, or pass total (--total)"
                )
            return self.total
        first, *others = (arguments.count(key, least=1) for key in needed)
        return first * others[0] if others else first

    def _levels(self, arguments: Config, by: str, rate: Levels, low: float, high: float) -> Levels:
        arguments.ignore("base_momentum", "max_momentum")
        cycled = arguments.flag("cycle_momentum", True)
        if self.query.hyperparam == "lr":
            return rate
        if not cycled:
            raise ScheduleError(
                f"hyperparam={self.query.hyperparam!r} is not scheduled with cycle_momentum=false; "
                "it keeps the optimizer's value"
            )
        return torch_cycles.momentum_levels(
            self.query.group_entry(arguments, "base_momentum", by, low),
            self.query.group_entry(arguments, "max_momentum", by, high),
        )

    def _base(self) -> float:
        if self.initial_lr is None:
            raise ScheduleError(
                "the optimizer's lr is missing; add lr or optimizer.lr to the config, "
                "or pass base_lr (--base-lr)"
            )
        return self.initial_lr


def _build(config: Config, query: Query) -> Schedule:
    holder = _TORCH.find(config)
    name, arguments = _TORCH.call(holder)
    keys = rate_keys("lr", "learning_rate")
    if holder is config:
        config.ignore(*(key.partition(".")[0] for key in keys), "trainer")
    else:
        keys.append(f"{holder.path}.lr")
        holder.ignore("lr")
    lr = query.base_lr()
    if lr is None and name not in _CYCLES:
        lr = stated_rate(config, keys)

    total = query.given_total()
    epochs = _epochs_stepped(config, holder, query)
    schedule = class_schedule(name, arguments, lr, epochs or total, query)
    holder.refuse_unread()
    return per_epoch(schedule, total // epochs) if epochs and total else schedule


def _epochs_stepped(config: Config, holder: Config, query: Query) -> int | None:
    """The run's epochs, if Lightning's `interval` makes the scheduler step once in each."""
    wrapper = config.section("lr_scheduler") if holder.path == "lr_scheduler.scheduler" else holder
    wrapper.ignore("monitor", "strict")
    if wrapper.count("frequency", 1) != 1:
        raise ScheduleError(
            f"{wrapper.name('frequency')}={shown(wrapper.peek('frequency'))} is not supported; "
            "remove it, and stretch the result with per_epoch"
        )
    interval = wrapper.choice("interval", ("step", "epoch"), None)
    if interval is None and config.has("trainer.max_epochs"):
        raise ScheduleError(
            "Lightning steps a scheduler once per epoch unless the module's code says otherwise; "
            f"say which the run does with {wrapper.name('interval')}: step or epoch"
        )
    if interval != "epoch":
        return None
    total = query.needed_total(f"with {wrapper.name('interval')}='epoch', the data sets the pace")
    key = config.first("trainer.max_epochs", "max_epochs", "epochs")
    epochs = config.count(key, least=1)
    if total % epochs:
        raise ScheduleError(
            f"total={total} is not a multiple of {key}={epochs}; "
            "pass the epochs times the updates in one"
        )
    return epochs


def is_under_deepspeed(config: Config) -> bool:
    """DeepSpeed's `scheduler.type` may name a torch class too."""
    return config.has("scheduler.type") and config.has(*_DEEPSPEED_KEYS)


def _recognises(config: Config) -> bool:
    return _TORCH.recognises(config) and not is_under_deepspeed(config)


DIALECT = Dialect(recognises=_recognises, build=_build, hyperparams=("lr", "momentum", "beta1"))
