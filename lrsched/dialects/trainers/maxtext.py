"""MaxText: flat keys, over the defaults of its `base.yml`.

Fractions are truncated, and the last update of the decay gets the floor itself. A run that is
longer than `learning_rate_schedule_steps` goes on at 0. A config with the former key
`cosine_learning_rate_final_fraction` gets the former cosine, which is one update longer.
Reinforcement learning and distillation build that cosine too, and the first takes it to 0.
"""

import math

from lrsched.builders.parts import constant, piecewise, ramp
from lrsched.dialects.dialect import Dialect, Query
from lrsched.dialects.reading.config import REQUIRED, Config
from lrsched.dialects.reading.flags import BASE_FILE
from lrsched.dialects.reading.values import Unresolved
from lrsched.dialects.rules.ending import held
from lrsched.errors import ScheduleError
from lrsched.ir.schedule import Schedule

_LENGTH = "learning_rate_schedule_steps"
_FINAL = "learning_rate_final_fraction"
_FORMER_FINAL = f"cosine_{_FINAL}"
_OWN_KEYS = (_LENGTH, _FINAL, _FORMER_FINAL, "warmup_steps_fraction")
_RATE_OPTIONS = r"^(cosine_)?learning_rate|^lr_|^wsd_|^warmup_(steps|ratio|frac)"
_TRAINS = r"\bmaxtext[./]trainers[./]\S*train(?!_compile)"
# These take the same config, and train nothing.
_TOOL = "(decode|inference|conver|ckpt|checkpoint|checker|logits|train_compile)"
_RUNS_A_TOOL = rf"-m [\w.]{{0,99}}{_TOOL}|{_TOOL}\w{{0,99}}\.py"
_NAMED_TRAIN = r"\btrain(?!_compile)\w{0,99}\.py|-m [\w.]{0,99}\btrain(?!_compile)\w{0,99}( |$)"
# What each program's own file sets over base.yml. It applies if the command names no other.
_PROGRAM_DEFAULTS = {
    "train_sft": {"learning_rate": 2e-5},
    "train_dpo": {"learning_rate": 5e-7, "steps": 10},
    "train_rl": {"learning_rate": 3e-6},
    "train_distill": {"learning_rate": 2e-4, "steps": 200_000},
}
_RL_LENGTH = {"num_batches": 4, "rl.num_iterations": 1, "train_fraction": 1.0, "num_epoch": 1}


def _build(config: Config, query: Query) -> Schedule:
    for program, defaults in _PROGRAM_DEFAULTS.items():
        if config.runs(rf"\b{program}(_native)?\b") and not config.has(BASE_FILE):
            for key, default in defaults.items():
                config.set_default(key, default)
    peak = query.peak(config, "learning_rate", 3e-5)
    total, length = _lengths(config, query)
    final_key = config.first(_FINAL, _FORMER_FINAL)
    floor = peak * config.number(final_key, 0.1)
    warmup_share = config.share("warmup_steps_fraction", 0.1)
    decay_share = config.share("wsd_decay_steps_fraction", 0.1)
    shape = config.choice("wsd_decay_style", ("linear", "cosine"), "linear")
    kind = config.choice("lr_schedule_type", ("cosine", "wsd"), "cosine")
    config.ignore("diloco_outer_lr")
    config.refuse_unread(_RATE_OPTIONS)

    distils = config.runs(r"\btrain_distill\b") or config.peek("teacher_overrides")
    if distils:
        config.section("student_overrides").refuse_unread(f"{_RATE_OPTIONS}|^steps$")
        length = total
    warmup = int(length * warmup_share)
    if distils or _is_rl(config):
        fall = ramp(peak, 0 if _is_rl(config) else floor, length - warmup, "cosine")
        return held(piecewise([(0, ramp(0, peak, warmup)), (warmup, fall)]), total)
    if kind == "cosine":
        decay, shape = length - warmup, "cosine"
    elif warmup_share + decay_share > 1:
        raise ScheduleError(
            f"warmup_steps_fraction={warmup_share:g} and wsd_decay_steps_fraction={decay_share:g} "
            "add up to more than 1; lower one of them"
        )
    else:
        decay = int(length * decay_share)
    placed = [(0, ramp(0, peak, warmup)), (warmup, constant(peak))]
    if decay > (shape == "linear"):  # Optax holds the start of a line that has no length.
        steps = decay if final_key == _FORMER_FINAL else decay - 1
        placed.append((length - decay, ramp(peak, floor, steps, shape)))
    if total > length:
        placed.append((length, constant(0)))
    return held(piecewise(placed), total)


def _lengths(config: Config, query: Query) -> tuple[int, int]:
    """The run's length and the schedule's. In the config, -1 for either stands for the other."""
    length = None if config.signed(_LENGTH, -1) == -1 else config.count(_LENGTH, least=1)
    if _is_rl(config) and any(isinstance(config.peek(key), Unresolved) for key in _RL_LENGTH):
        total = query.needed_total(f"not all of {', '.join(_RL_LENGTH)} are known")
    elif _is_rl(config):
        factors = (config.number(key, default) for key, default in _RL_LENGTH.items())
        total = query.agreed_total(max(int(math.prod(factors)), 1), ", ".join(_RL_LENGTH))
    elif config.peek("steps") in (-1, "-1"):
        total = query.agreed_total(config.count(_LENGTH, least=1), _LENGTH)
    else:
        total = query.total(config, "steps", 150_001 if _inherits_defaults(config) else REQUIRED)
    return total, length or total


def _is_default(file: object) -> bool:
    return isinstance(file, str) and file.rpartition("/")[2] == "base.yml"


def _inherits_defaults(config: Config) -> object:
    named = any(_is_default(config.peek(key)) for key in ("base_config", BASE_FILE))
    return named or (not config.has(BASE_FILE) and config.runs(_TRAINS))


def _is_rl(config: Config) -> object:
    return config.runs(r"\btrain_rl\b") or (
        config.has("rl", "num_batches") and not config.has("steps")
    )


def _is_certain(config: Config) -> object:
    return config.runs(_TRAINS) or config.has(*_OWN_KEYS) or _inherits_defaults(config)


def _recognises(config: Config) -> object:
    known = _is_certain(config) or config.has("lr_schedule_type")
    return known and (not config.runs(_RUNS_A_TOOL) or config.runs(_NAMED_TRAIN))


DIALECT = Dialect(
    recognises=_recognises, build=_build, is_certain=_is_certain, stock_files=r"(^|/)base\.yml$"
)
