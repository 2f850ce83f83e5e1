"""gpt-neox: `optimizer.params.lr`, `train_iters`, and the flat keys of its scheduler.

`warmup` is a share of the decay's length, and update 0 gets the rate of update 1. `min_lr` is
where the cosine ends, but it only clips the linear and the exponential decay. With `use_mup`,
`base_lr` scales that floor too.
"""

import math

from lrsched.builders.parts import constant, fractional_ramp, maximum, piecewise
from lrsched.dialects.dialect import Dialect, Query, not_replayed
from lrsched.dialects.reading.config import Config
from lrsched.dialects.rules import curves
from lrsched.dialects.rules.ending import held
from lrsched.dialects.trainers.megatron import refuse_saved_schedule
from lrsched.errors import QuirkWarning, warn
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule

_RATE = "optimizer.params.lr"


def _build(config: Config, query: Query) -> Schedule:
    if config.text("optimizer.type", "Adam").lower() == "onebitadam" or config.has("scheduler"):
        raise not_replayed("OneBitAdam or a scheduler section uses gpt-neox's fork of DeepSpeed")
    peak, floor = query.peak(config, _RATE), config.number("min_lr", 0.0)
    if config.flag("use_mup") and query.base_lr() is not None:
        floor *= peak / config.number(_RATE)
    total = query.total(config, "train_iters")
    planned = math.floor(total * config.number("lr_decay_fraction", 1.0))
    end = max(config.count("lr_decay_iters", planned), 1)
    warmup = curves.simplest(config.share("warmup", 0.01) * end)
    style = config.choice(
        "lr_decay_style", ("constant", "linear", "cosine", "exponential"), "linear"
    )
    config.refuse_unread("^lr_|^warmup|^max_lr")
    refuse_saved_schedule(config)

    length = end - warmup
    if style == "constant" or not length:
        decay = constant(peak)
    elif style == "cosine":
        decay = curves.cosine_wave(peak, floor, length)
        if total > end + 1:
            warn(
                QuirkWarning,
                f"gpt-neox's cosine climbs back after update {end} of {total}; "
                "let lr_decay_iters or lr_decay_fraction cover the whole run",
            )
    elif style == "linear":
        decay = fractional_ramp(peak, 0, length)
    else:
        decay = nodes.Exponential(peak, math.exp(-0.693 / length))
    if floor and style != "cosine":
        decay = maximum(decay, floor)
    curve = piecewise([(0, fractional_ramp(0, peak, warmup)), (warmup, decay)])
    if warmup:
        curve = piecewise([(0, constant(peak / warmup)), (1, piecewise([(-1, curve)]))])
    return held(curve, total)


def _recognises(config: Config) -> bool:
    return config.has(_RATE) and config.has("train_iters", "lr_decay_style", "pipe_parallel_size")


DIALECT = Dialect(recognises=_recognises, build=_build, wins_over=("deepspeed", "megatron"))
