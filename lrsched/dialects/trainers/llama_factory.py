"""LLaMA-Factory: transformers' arguments, with default lengths for `warmup_stable_decay`.

Its v1 trainer, whose configs say `model` and `train_dataset`, keeps the rate constant.
"""

from lrsched.builders.parts import constant
from lrsched.dialects.dialect import Dialect, Query, not_replayed, refuse_switch
from lrsched.dialects.reading.config import Config
from lrsched.dialects.trainers import transformers, trl
from lrsched.errors import QuirkWarning, warn
from lrsched.ir.schedule import Schedule

_COMMAND = r"\b(llamafactory-cli|lmf) (train|sft|dpo|rm)\b"
_STAGES = ("pt", "sft", "rm", "ppo", "dpo", "kto")
_V1_KEYS = ("cutoff_len", "dist_config", "kernel_config")


def _curve(config: Config, run: transformers.CurveInputs) -> Schedule:
    if run.kind == "warmup_stable_decay":
        options, rest = config.section("lr_scheduler_kwargs"), run.length() - run.warmup
        options.set_default("num_stable_steps", rest // 3)
        options.set_default("num_decay_steps", rest - rest // 3)
    return transformers.curve(config, run)


def _build(config: Config, query: Query) -> Schedule:
    if _is_v1(config):
        refuse_switch(config, "lr_scheduler_config")
        config.ignore("optim_config.lr")  # `learning_rate` replaces it.
        config.refuse_unread("^lr_|warmup")
        peak = query.peak(config, "learning_rate", 1e-4)
        return constant(peak, transformers.stated_total(config, query))
    if config.peek("stage") == "ppo":
        config.override("lr_scheduler_kwargs", None)
        warn(QuirkWarning, trl.PPO_CLOCK)
    if config.has("tensor_model_parallel_size", "pipeline_model_parallel_size"):
        raise not_replayed("LLaMA-Factory's Megatron back end has a warm-up of its own")
    return transformers.build(config, query, curve=_curve)


def _is_v1(config: Config) -> bool:
    shaped = config.has("train_dataset") and config.has("model") and config.has(*_V1_KEYS)
    return shaped and not config.has("per_device_train_batch_size", "lr_scheduler_type")


def _recognises(config: Config) -> object:
    staged = config.peek("stage") in _STAGES and config.has("finetuning_type", "template")
    trains = staged and config.has("do_train", "learning_rate")
    return config.runs(_COMMAND) or trains or _is_v1(config)


DIALECT = Dialect(
    recognises=_recognises,
    build=_build,
    wins_over=("transformers", "trl"),
    flags=transformers.FLAGS,
)
