"""verl: Hydra's overrides or a composed config, for reinforcement learning and for SFT.

In reinforcement learning the clock counts training steps, that is, batches of rollouts: all the
optimizer's updates within one get the same rate. The schedule is the actor's, unless `base_lr` is
the critic's rate. In SFT, a step is one update. The Megatron engine is recognised by its own
scheduler keys, which Hydra refuses for FSDP. Without them, the two engines have the same curve.
"""

from collections.abc import Callable

from lrsched.builders.parts import constant, piecewise
from lrsched.dialects.dialect import Dialect, Query, not_replayed
from lrsched.dialects.reading.config import Config
from lrsched.dialects.rules import transformers_rules as rules
from lrsched.dialects.rules.ending import held
from lrsched.dialects.trainers.megatron import DIALECT as MEGATRON
from lrsched.dialects.trainers.torchtitan import DIALECT as TORCHTITAN
from lrsched.errors import QuirkWarning, warn, within
from lrsched.ir.schedule import Schedule

_ACTOR = "actor_rollout_ref.actor"
_TOTAL = "trainer.total_training_steps"
_SHARED_WITH_MEGATRON = ("min_lr", "lr_warmup_init", "lr_wsd_decay_style")
_SCHEDULE_KEYS = "lr|warmup|decay_st"
# The configs that verl ships, all of which leave the defaults as they are.
_OWN_CONFIGS = (
    r"^(\(the program\)/(\(its folder\)|(\./)?config)/)?"
    r"(fully_async_|one_step_off_|transfer_queue_)?ppo_(megatron_)?trainer(\.yaml)?$"
)
_TORCHTITAN_STEPS = 10_000  # Its default. verl never tells it the run's length.
_OWN_MODULES = r"-m verl\.[\w.]+(sft_trainer|main_ppo|async_main)"


def _build(config: Config, query: Query) -> Schedule:
    if _uses(config, "veomni") or _uses(config, "automodel"):
        raise not_replayed("the veomni and automodel engines have schedulers of their own")
    if config.peek("trainer.v1.trainer_mode") == "separate_async":
        raise not_replayed("separate_async moves the schedule several times in a training step")
    if config.has("actor_rollout_ref", "critic") or config.runs(r"\.main_ppo\b"):
        return _reinforcement(config, query)
    if config.has("optim.lr_scheduler", "model.partial_pretrain") or config.runs("fsdp_sft_tr"):
        return _fsdp_sft_trainer(config.section("optim"), query)
    return _schedule(config, config.section("optim"), query, 1e-3)


def _uses(config: Config, engine: str) -> bool:
    places = ("model_engine", "optim", "optim.type", "engine.strategy", f"{_ACTOR}.strategy")
    return engine in map(config.peek, places)


def _reinforcement(config: Config, query: Query) -> Schedule:
    actor, critic = config.section(f"{_ACTOR}.optim"), config.section("critic.optim")
    rate = query.base_lr()
    if rate is not None and actor.number("lr", 1e-6) != rate == critic.number("lr", 1e-5):
        schedule = _schedule(config, critic, query, 1e-5)
    else:
        config.ignore("critic", *(f"critic.optim.{key}" for key in critic.names()))
        schedule = _schedule(config, actor, query, 1e-6)
        # The actor and its scheduler first step at step `critic_warmup`, which counts from 1.
        if (wait := config.count("trainer.critic_warmup", 0) - 1) > 0:
            schedule = held(piecewise([(0, constant(0)), (wait, schedule)]), _total(config, query))
    if not schedule(0) == schedule.peak == schedule(2**53):
        warn(
            QuirkWarning,
            "verl moves its schedule once per training step (a batch of rollouts), so the import "
            "counts those; to count updates, give it to per_epoch with their number in a step",
        )
    return schedule


def _total(config: Config, query: Query) -> int | None:
    return query.total(config, _TOTAL) if config.has(_TOTAL) else query.given_total()


def _schedule(config: Config, optim: Config, query: Query, rate: float) -> Schedule:
    """The schedule of one `optim` section, whose default peak is `rate`."""
    peak, total = query.peak(optim, "lr", rate), _total(config, query)
    decay_steps = optim.count("lr_decay_steps", None)

    def length() -> int:
        if not decay_steps and config.has("rollout.total_rollout_steps"):
            raise not_replayed("rollout.total_rollout_steps hides the length from verl's scheduler")
        return decay_steps or total or query.needed_total(f"{_TOTAL} is not set")

    warmup = int(optim.signed("lr_warmup_steps", -1))
    share = optim.share("lr_warmup_steps_ratio", 0.0)
    if warmup <= 0:
        warmup = int(share * length()) if share else 0
    # The older key wins.
    kind_key = "warmup_style" if optim.has("warmup_style") else "lr_scheduler_type"
    optim.ignore("warmup_style", "lr_scheduler_type")
    cycles, floor = optim.number("num_cycles", 0.5), optim.share("min_lr_ratio", 0.0)
    if _uses(config, "torchtitan") or optim.has("decay_type", "min_lr_factor"):
        schedule = _torchtitan(optim, peak, warmup, total)
    elif optim.has("lr_decay_style", "lr_wsd_decay_steps", *_SHARED_WITH_MEGATRON):
        schedule = _megatron(optim, peak, warmup, length, total)
    elif optim.choice(kind_key, ("constant", "cosine"), "constant") == "cosine":
        schedule = rules.cosine(peak, warmup, length(), cycles, floor)
        if not optim.flag("zero_indexed_step", True):
            schedule = piecewise([(-1, schedule)])
    else:
        schedule = rules.constant_with_warmup(peak, warmup)
    optim.refuse_unread(_SCHEDULE_KEYS)
    optim.section("override_optimizer_config").refuse_unread("(^|_)lr$")
    return held(schedule, total)


def _torchtitan(optim: Config, peak: float, warmup: int, total: int | None) -> Schedule:
    if total != _TORCHTITAN_STEPS:
        warn(
            QuirkWarning,
            "verl does not tell torchtitan the run's length, so the decay ends at step "
            f"{_TORCHTITAN_STEPS:,} however long the run is; for another end, change the engine",
        )
    options = {key: optim.value(key, None) for key in ("decay_type", "min_lr_factor")}
    config = Config({"lr_scheduler": options | {"warmup_steps": warmup}})
    with within(f"{optim.path}, as torchtitan's options"):
        return TORCHTITAN.build(config, Query(_TORCHTITAN_STEPS, peak, "lr"))


def _megatron(
    optim: Config, peak: float, warmup: int, length: Callable[[], int], total: int | None
) -> Schedule:
    style = optim.text("lr_decay_style", "constant")
    end = warmup + 1 if style == "constant" else length()
    flags = {key: optim.value(key, None) for key in _SHARED_WITH_MEGATRON} | {
        "lr": peak,
        "lr_decay_style": style,
        "lr_warmup_iters": warmup,
        "lr_decay_iters": end,
        "lr_wsd_decay_iters": optim.value("lr_wsd_decay_steps", None),
        "train_iters": total or end + 2,  # By then the rate is at rest.
        "global_batch_size": 1,
        "use_checkpoint_opt_param_scheduler": optim.flag("use_checkpoint_opt_param_scheduler"),
    }
    with within(f"{optim.path}, as Megatron's flags"):
        schedule = MEGATRON.build(Config(flags), Query(None, None, "lr"))
    return schedule if total else piecewise([(0, schedule), (end + 1, constant(schedule(end + 1)))])


def _fsdp_sft_trainer(optim: Config, query: Query) -> Schedule:
    """verl no longer ships this program, so it is followed as it was in January 2026."""
    peak = query.peak(optim, "lr", 1e-5)
    total = query.needed_total(f"the schedule spans trainer.total_epochs, whatever {_TOTAL} is")
    warmup = int(total * optim.share("lr_warmup_steps_ratio", 0.1))
    wsd = optim.choice("lr_scheduler", ("cosine", "wsd"), "cosine") == "wsd"
    stable = int((total - warmup) * 0.9) if wsd else 0
    # A composed config holds the other trainers' options too, which this one never reads.
    optim.ignore("lr_warmup_steps", "lr_scheduler_type", "min_lr_ratio", "warmup_style")
    optim.refuse_unread(_SCHEDULE_KEYS)
    return held(rules.warmup_stable_decay(peak, warmup, stable, total - warmup - stable), total)


def _recognises(config: Config) -> object:
    sft = config.has("model.partial_pretrain", "model.path") and config.has("data.train_files")
    return (
        config.runs(_OWN_MODULES)
        or config.has(f"{_ACTOR}.optim", f"{_ACTOR}.ppo_mini_batch_size")
        or (sft and config.has("optim", "trainer.total_epochs"))
    )


DIALECT = Dialect(
    recognises=_recognises,
    build=_build,
    # A recipe's own program has its own defaults.
    is_certain=lambda config: config.runs(_OWN_MODULES) or not config.runs(r"-m \S+|\w+\.py\b"),
    wins_over=("torchtitan",),
    stock_files=_OWN_CONFIGS,
)
