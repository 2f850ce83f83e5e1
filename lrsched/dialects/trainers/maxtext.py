"""MaxText: flat keys, over the defaults of its `base.yml`.

Fractions are truncated, and the last update of the decay gets the floor itself. A run that is
longer than `learning_rate_schedule_steps` goes on at 0. A config with the former key
`cosine_learning_rate_final_fraction` gets the former cosine, which is one update longer.
"""

from lrsched.dialects.dialect import Dialect, Request
from lrsched.dialects.reading.config import REQUIRED, Config
from lrsched.dialects.reading.flags import BASE_FILE
from lrsched.dialects.rules.ending import held
from lrsched.errors import ScheduleError, shown, warn
from lrsched.ir.schedule import Schedule
from lrsched.parts import constant, piecewise, ramp

_LENGTH = "learning_rate_schedule_steps"
_FINAL = "learning_rate_final_fraction"
_FORMER_FINAL = f"cosine_{_FINAL}"
_OWN_KEYS = (_LENGTH, _FINAL, _FORMER_FINAL, "warmup_steps_fraction", "lr_schedule_type")
_RATE_OPTIONS = r"^(cosine_)?learning_rate|^lr_|^wsd_|^warmup_(steps|ratio|frac)"


def _build(config: Config, request: Request) -> Schedule:
    peak = request.peak(config, "learning_rate", 3e-5)
    total, length = _lengths(config, request)
    final_key = config.first(_FINAL, _FORMER_FINAL)
    floor = peak * config.number(final_key, 0.1)
    warmup_share = config.share("warmup_steps_fraction", 0.1)
    decay_share = config.share("wsd_decay_steps_fraction", 0.1)
    shape = config.choice("wsd_decay_style", ("linear", "cosine"), "linear")
    kind = config.choice("lr_schedule_type", ("cosine", "wsd"), "cosine")
    config.ignore("diloco_outer_lr")
    config.refuse_unread(_RATE_OPTIONS)
    if config.has("base_config") and not _is_default(config.peek("base_config")):
        warn(
            f"base_config={shown(config.peek('base_config'))} is not read, and the defaults of "
            "base.yml stand in for it; copy any schedule keys that it sets into this config"
        )

    warmup = int(length * warmup_share)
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


def _lengths(config: Config, request: Request) -> tuple[int, int]:
    """The run's and the schedule's. Either may be -1, which stands for the other."""
    length = None if config.signed(_LENGTH, -1) == -1 else config.count(_LENGTH, least=1)
    if config.peek("steps") in (-1, "-1"):
        total = request.agreed_total(config.count(_LENGTH, least=1), _LENGTH)
    else:
        # Reinforcement learning derives `steps` from its data.
        inherits = _inherits_defaults(config) and not config.has("rl", "num_batches")
        total = request.total(config, "steps", 150_001 if inherits else REQUIRED)
    return total, length or total


def _is_default(file: object) -> bool:
    return isinstance(file, str) and file.rpartition("/")[2] == "base.yml"


def _inherits_defaults(config: Config) -> bool:
    return any(_is_default(config.peek(key)) for key in ("base_config", BASE_FILE))


DIALECT = Dialect(
    version="0.2.7",
    recognises=lambda config: config.has(*_OWN_KEYS) or _inherits_defaults(config),
    build=_build,
    default_file="base.yml",
)
