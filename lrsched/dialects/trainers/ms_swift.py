"""ms-swift: `swift sft` and its kin over transformers, and `megatron sft` over Megatron.

Both decay by a cosine unless told otherwise, and the default rate depends on the tuner.
"""

from lrsched.dialects.dialect import Dialect, Request, derived, refuse_switch
from lrsched.dialects.reading.config import Config
from lrsched.dialects.trainers import megatron, transformers, trl
from lrsched.ir.schedule import Schedule

_SWIFT = r"\bswift( |[./]cli[./])(sft|pt|rlhf)\b"
_MEGATRON = r"(\bmegatron |\bswift[./]cli[./]_megatron[./])(sft|pt|rlhf)\b"
_MEGATRON_KEYS = ("lr", "micro_batch_size", "global_batch_size", "train_iters")
_OTHER_RATES = ("vit_lr", "aligner_lr", "lorap_emb_lr")
# Names of the DeepSpeed configs that it ships. None of them has a scheduler.
_PRESETS = ("zero0", "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload")


def _default_rate(config: Config, usual_tuner: str) -> float:
    key = config.first("tuner_type", "train.tuner_type", "train_type")  # The last is version 3's.
    return 1e-5 if config.text(key, usual_tuner) == "full" else 1e-4


_over_transformers = derived(
    transformers.build,
    defaults={"lr_scheduler_type": "cosine", "learning_rate": lambda c: _default_rate(c, "lora")},
    ignored=_OTHER_RATES,
)
_over_megatron = derived(
    megatron.DIALECT.build,
    defaults={
        "lr_decay_style": "cosine",
        "lr": lambda config: _default_rate(config, "full"),
        "global_batch_size": 16,
    },
    ignored=_OTHER_RATES,
)


def _build(config: Config, request: Request) -> Schedule:
    if config.runs(_MEGATRON) or config.has(*_MEGATRON_KEYS):
        if config.has("num_train_epochs") and not config.flag("streaming"):
            config.drop("train_iters")  # The epochs replace it.
        config.section("train").refuse_unread("lr|_iters")  # Under Ray, these would win.
        return _over_megatron(config, request)
    refuse_switch(config, "galore_optim_per_parameter")
    if config.peek("deepspeed") in _PRESETS:
        config.drop("deepspeed")
    if config.peek("rlhf_type") == "ppo":
        trl.count_ppo_batches(config)
    return _over_transformers(config, request)


DIALECT = Dialect(
    version="git 3602360a (2026-08-22)",
    recognises=lambda config: (
        config.runs(f"{_SWIFT}|{_MEGATRON}")
        or (
            config.has("tuner_type", "rlhf_type", "swift_version")
            and config.has("learning_rate", "lr", "num_train_epochs", "max_steps", "train_iters")
        )
    ),
    build=_build,
    wins_over=("transformers", "megatron", "trl"),
)
