"""TRL: transformers' arguments, with a default rate for each method.

Only the command tells the method, as in `trl dpo` or `dpo.py`. Without one, no rate is assumed.
"""

from lrsched.dialects.dialect import Dialect, Query
from lrsched.dialects.reading.config import REQUIRED, Config
from lrsched.dialects.trainers import transformers
from lrsched.errors import QuirkWarning, warn
from lrsched.ir.schedule import Schedule

_RATES = {
    **dict.fromkeys(("dpo", "mpo", "grpo", "gspo", "kto", "rloo", "orpo", "cpo"), 1e-6),
    **dict.fromkeys(("online_dpo", "dpo_online", "nash_md", "xpo", "bco", "tpo"), 5e-7),
    **dict.fromkeys(("sft", "gkd"), 2e-5),
    **dict.fromkeys(("sdft", "sdpo", "ssd"), 5e-5),
    "reward": 1e-4,
    "prm": 1e-5,
    "ppo": 3e-6,
    "distillation": 1e-6,
    "gold": 1e-7,
}
# The last form is for variants such as `sft_vlm.py`, which only TRL's own folder vouches for.
_COMMAND = (
    r"\btrl( |\.scripts\.){0}(?!\S)|(?<![\w-]){0}\.py"
    r"|\bexamples/scripts/(ppo/)?{0}_(?!online|eval)\w+\.py"
)
_OWN_COMMANDS = r"\btrl (?!vllm|env|skills)\w+|\b(trl|examples)[./]scripts[./]"
PPO_CLOCK = (
    "PPO steps its schedule once per batch of episodes, so the import counts those, and not the "
    "optimizer's updates; to count updates, give it to per_epoch with their number in a batch"
)


def count_ppo_batches(config: Config) -> None:
    """PPO has a loop of its own, whose length follows from `total_episodes` or the data."""
    config.override("max_steps", None)
    warn(QuirkWarning, PPO_CLOCK)


def _method(config: Config) -> str | None:
    named = (name for name in _RATES if name in config.command)  # Far quicker than the patterns.
    return next((name for name in named if config.runs(_COMMAND.format(name))), None)


def _build(config: Config, query: Query) -> Schedule:
    method = _method(config)
    config.set_default("learning_rate", _RATES[method] if method else REQUIRED)
    if method == "ppo":
        count_ppo_batches(config)
    return transformers.build(config, query)


DIALECT = Dialect(
    recognises=lambda config: (
        _method(config)
        and (config.runs(r"\btrl[ ./]") or config.has("model_name_or_path", "dataset_name"))
    ),
    build=_build,
    is_certain=lambda config: config.runs(_OWN_COMMANDS),  # Anyone may have an `sft.py`.
    wins_over=("transformers",),
    flags=transformers.FLAGS,
)
