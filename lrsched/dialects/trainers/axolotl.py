"""axolotl: transformers' schedules under `lr_scheduler`, with its own warm-up and cosines.

It takes a share of warm-up from its own estimate of the data's updates, which `max_steps` caps
except in preference training. Streamed data has no estimate, and `max_steps` stands in for it.
"""

import math
from collections.abc import Callable

from lrsched.builders.parts import constant, piecewise, ramp
from lrsched.dialects.dialect import Dialect, Query, refuse_switch
from lrsched.dialects.reading.config import REQUIRED, Config
from lrsched.dialects.trainers import transformers
from lrsched.errors import ScheduleError
from lrsched.ir.schedule import Schedule

_COMMAND = r"\baxolotl( |\.cli\.)train\b"
_OWN_KEYS = ("datasets", "pretraining_dataset", "sequence_len")


def _warmup(config: Config, run_length: Callable[[], int]) -> int:
    steps = config.count("warmup_steps", None)
    if steps is not None:
        config.ignore("warmup_ratio")
    elif config.peek("rl") in ("grpo", "ebft"):  # These have no estimate, so transformers rounds.
        return math.ceil(config.share("warmup_ratio", 0.03) * run_length())
    else:
        ratio = config.share("warmup_ratio", 0.03)
        steps = int(ratio * run_length())
        steps = steps if config.has("warmup_ratio") else min(steps, 100)
        is_streamed = config.flag("streaming") or config.has("pretraining_dataset")
        depends_on_data = ratio if config.has("rl") else steps and not is_streamed
        if depends_on_data and config.has("max_steps"):
            cap = "" if config.has("rl") else f", which is {max(steps, 2)} if they reach max_steps"
            raise ScheduleError(
                "axolotl takes the warm-up as a share of the data's updates, which the config does "
                f"not tell; write its length as warmup_steps{cap}"
            )
    return 2 if steps == 1 else steps


def _curve(config: Config, run: transformers.CurveInputs) -> Schedule:
    quadratic = config.flag("lr_quadratic_warmup") and not config.has("rl")
    ratio = config.share("cosine_min_lr_ratio", 0.0)
    if run.kind != "cosine" or not (quadratic or ratio):
        return transformers.curve(config, run)
    floor, end = 0.0 if quadratic else run.base * ratio, run.length()
    if not quadratic and (share := config.share("cosine_constant_lr_ratio", 0.0)):
        end = int(end * share)
    rise = ramp(0, run.base, run.warmup)
    rise = rise * ramp(0, 1, run.warmup) if quadratic else rise
    if end <= run.warmup:
        raise ScheduleError(f"the decay ends at update {end}, within the warm-up; lengthen it")
    fall = ramp(run.base, floor, end - run.warmup, "cosine")
    return piecewise([(0, rise), (run.warmup, fall), (end, constant(floor))])


def _build(config: Config, query: Query) -> Schedule:
    own_curve = ["lr_scheduler"] if config.peek("lr_scheduler") in ("one_cycle", "rex") else []
    refuse_switch(config, "jagged_restart_steps", "relora_steps", "hatchery", *own_curve)
    config.ignore("cosine_min_lr_ratio")
    config.set_default("lr_scheduler", "cosine")
    config.set_default("learning_rate", REQUIRED)
    return transformers.build(config, query, _warmup, _curve, "lr_scheduler")


def _recognises(config: Config) -> object:
    """Many scripts have a `--base_model`, so that key alone does not tell."""
    has_own_keys = config.has("base_model") and config.has(*_OWN_KEYS)
    return config.runs(_COMMAND) or (has_own_keys and config.has("learning_rate"))


DIALECT = Dialect(recognises=_recognises, build=_build, wins_over=("transformers",))
