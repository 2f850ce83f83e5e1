"""torchtune: `lr_scheduler`, `optimizer.lr`, `epochs` and `max_steps_per_epoch`.

Its one schedule is transformers' cosine. An epoch is taken to last `max_steps_per_epoch`; where
that is not set, or the data set ends sooner, `total` gives the run's length.
"""

import math

from lrsched.builders.parts import constant
from lrsched.dialects.dialect import Dialect, Query
from lrsched.dialects.reading.config import Config
from lrsched.dialects.reading.values import Unresolved
from lrsched.dialects.rules import transformers_rules
from lrsched.dialects.rules.ending import held
from lrsched.errors import QuirkWarning, warn
from lrsched.ir.schedule import Schedule

_LENGTHS = ("epochs", "max_steps_per_epoch")
_COMPONENTS = [
    f"torchtune.{module}.get_cosine_schedule_with_warmup"
    for module in ("training.lr_schedulers", "training", "modules", "modules.lr_schedulers")
]


def _build(config: Config, query: Query) -> Schedule:
    peak = query.peak(config, "optimizer.lr")
    options = config.section("lr_scheduler")
    if not config.has("lr_scheduler"):
        known = config.has("max_steps_per_epoch") or query.given_total()
        return constant(peak, _total(config, query) if known else None)
    options.choice("_component_", _COMPONENTS)
    warmup, cycles = options.count("num_warmup_steps"), options.number("num_cycles", 0.5)
    options.ignore("num_training_steps")  # The recipe overrides it.
    options.refuse_unread()
    total = _total(config, query)
    if warmup >= total:
        warn(
            QuirkWarning,
            f"lr_scheduler.num_warmup_steps={warmup} takes all {total} updates of the run, "
            "which never reaches its peak; shorten it",
        )
    return held(transformers_rules.cosine(peak, warmup, total, cycles), total)


def _total(config: Config, query: Query) -> int:
    if not config.has("max_steps_per_epoch"):
        return query.needed_total(
            "max_steps_per_epoch is not set, so the run's length depends on the data set"
        )
    given = query.given_total()
    if given and any(isinstance(config.peek(key), Unresolved | None) for key in _LENGTHS):
        return given
    most = math.prod(config.count(key, least=1) for key in _LENGTHS)
    if given is not None and given < most:
        return given
    return query.agreed_total(most, "epochs and max_steps_per_epoch")


DIALECT = Dialect(
    recognises=lambda config: config.has("lr_scheduler._component_", "optimizer._component_"),
    build=_build,
)
