"""LitGPT: `train` and `optimizer`, for pretraining and for the fine-tuning commands.

Both warm up from 0 and then follow a cosine. Fine-tuning ends at 0, whatever `train.min_lr` is.
Pretraining ends at `train.min_lr`, and its clock counts one device's micro-batches: an update gets
the rate of its last one.
"""

from lrsched.builders.parts import piecewise, ramp
from lrsched.dialects.dialect import Dialect, Query
from lrsched.dialects.reading.config import REQUIRED, Config
from lrsched.dialects.rules import transformers_rules
from lrsched.dialects.rules.ending import held
from lrsched.errors import QuirkWarning, ScheduleError, warn
from lrsched.ir import nodes
from lrsched.ir.schedule import Schedule

_SCHEDULE_KEYS = "lr|warmup|learning_rate"
_UNUSED_FLOOR = 6e-5  # The default, which every saved fine-tuning config holds.


def _build(config: Config, query: Query) -> Schedule:
    optimizer = config.peek("optimizer")  # A name alone leaves AdamW its own default.
    key = "lr" if optimizer == "AdamW" else config.first("optimizer.lr", "optimizer.init_args.lr")
    peak = query.peak(config, key, 1e-3 if optimizer in (None, "AdamW") else REQUIRED)
    pretrains = config.has("train.max_tokens", "model_name") or config.runs("litgpt[ /]pretrain")
    schedule = (_pretrain if pretrains else _finetune)(config, query, peak)
    config.section("train").refuse_unread(_SCHEDULE_KEYS)
    return schedule


def _finetune(config: Config, query: Query, peak: float) -> Schedule:
    if config.number("train.min_lr", _UNUSED_FLOOR) not in (0, _UNUSED_FLOOR):
        warn(
            QuirkWarning,
            "LitGPT's fine-tuning ignores train.min_lr, and decays to 0; remove that key",
        )
    total = query.needed_total("the decay ends with train.epochs or train.max_steps, if sooner")
    if total > (most := config.count("train.max_steps", 0)) > 0:
        query.agreed_total(most, "train.max_steps")
    warmup = config.count("train.lr_warmup_steps", 100, least=1)
    return held(transformers_rules.cosine(peak, warmup, total), total)


def _pretrain(config: Config, query: Query, peak: float) -> Schedule:
    train = config.section("train")
    if config.value("devices", "auto") in ("auto", -1, "-1"):
        raise ScheduleError("the schedule depends on the GPUs; write their number in devices")
    devices = config.count("num_nodes", 1, least=1) * config.count("devices", least=1)
    micro = train.count("micro_batch_size", 4, least=1)
    per_update = train.count("global_batch_size", 512) // devices // micro
    length = config.count(config.first("train.max_seq_length", "model_config.block_size"), least=1)
    end = train.count("max_tokens", 3 * 10**12) // devices // (micro * length)
    if not 0 < per_update <= end:
        raise ScheduleError(
            "train.global_batch_size is less than a micro-batch on each device, or more than "
            "train.max_tokens; correct the sizes"
        )
    warmup = train.count("lr_warmup_steps", 0 if train.mentions("lr_warmup_steps") else 2000)
    warmup = min(warmup * per_update, end)
    decay = ramp(peak, train.number("min_lr", 4e-5), end - warmup, "cosine")
    curve = piecewise([(0, ramp(0, peak, warmup)), (warmup, decay)])
    total = query.agreed_total(end // per_update, "train.max_tokens")
    return held(nodes.Clock(curve, scale=per_update, shift=per_update - 1), total)


def _recognises(config: Config) -> object:
    return config.runs(r"litgpt (pretrain|finetune)|litgpt/(pretrain|finetune/\w+)\.py") or (
        config.has("train.lr_warmup_steps", "train.max_tokens")
        and config.has("train.micro_batch_size")
    )


DIALECT = Dialect(recognises=_recognises, build=_build)
