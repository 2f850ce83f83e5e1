"""ms-swift: `swift sft` and its kin over transformers, and `megatron sft` over Megatron.

Both decay by a cosine unless told otherwise, and the default rate depends on the tuner.
"""

from lrsched.dialects.dialect import Dialect, Query, refuse_switch
from lrsched.dialects.reading.config import Config
from lrsched.dialects.trainers import megatron, transformers, trl
from lrsched.ir.schedule import Schedule

_SWIFT = r"\bswift( |[./]cli[./])(sft|pt|rlhf)\b"
_MEGATRON = r"(\bmegatron |\bswift[./]cli[./]_megatron[./])(sft|pt|rlhf)\b"
_MEGATRON_KEYS = ("lr", "micro_batch_size", "global_batch_size", "train_iters")
_TUNER_KEYS = ("tuner_type", "train.tuner_type", "train_type")  # The last is version 3's.
_OTHER_RATES = ("vit_lr", "aligner_lr", "lorap_emb_lr")
_OWN_FLAGS = (
    "tuner_type train_type rlhf_type num_train_epochs min_lr lr_decay_style lr_decay_iters "
    "lr_warmup_iters lr_warmup_fraction lr_warmup_init lr_wsd_decay_iters lr_wsd_decay_style"
)
# Names of the DeepSpeed configs that it ships. None of them has a scheduler.
_PRESETS = ("zero0", "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload")


def _set_default_rate(config: Config, query: Query, key: str, usual_tuner: str) -> None:
    if query.base_lr() is None and not config.has(key):
        tuner = config.first(*_TUNER_KEYS)
        config.set_default(key, 1e-5 if config.text(tuner, usual_tuner) == "full" else 1e-4)


def _build(config: Config, query: Query) -> Schedule:
    config.ignore(*_OTHER_RATES)
    if config.runs(_MEGATRON) or config.has(*_MEGATRON_KEYS):
        if config.has("num_train_epochs") and not config.flag("streaming"):
            config.override("train_iters", None)  # The epochs replace it.
        config.section("train").refuse_unread("lr|_iters")  # Under Ray, these would win.
        config.set_default("lr_decay_style", "cosine")
        _set_default_rate(config, query, "lr", "full")
        config.set_default("global_batch_size", 16)
        return megatron.DIALECT.build(config, query)
    refuse_switch(config, "galore_optim_per_parameter")
    if config.peek("deepspeed") in _PRESETS:
        config.override("deepspeed", None)
    if config.peek("rlhf_type") == "ppo":
        trl.count_ppo_batches(config)
    config.set_default("lr_scheduler_type", "cosine")
    _set_default_rate(config, query, "learning_rate", "lora")
    return transformers.build(config, query)


DIALECT = Dialect(
    recognises=lambda config: (
        config.runs(f"{_SWIFT}|{_MEGATRON}")
        or (
            config.has("tuner_type", "rlhf_type", "swift_version")
            and config.has("learning_rate", "lr", "num_train_epochs", "max_steps", "train_iters")
        )
    ),
    build=_build,
    wins_over=("transformers", "megatron", "trl"),
    flags=(*transformers.FLAGS, *_MEGATRON_KEYS, *_OWN_FLAGS.split()),
)
