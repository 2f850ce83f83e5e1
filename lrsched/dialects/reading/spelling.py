"""Which schedule key an unread key was meant to be.

The test is strict. A whole config has hundreds of unrelated keys, and a name that is merely similar
may count in another unit, as `lr_decay_tokens` does beside `lr_decay_iters`.
"""

import functools
import re
from collections.abc import Iterable

_SYNONYMS = (
    "lr learning_rate base_lr peak_lr max_lr init_lr base_learning_rate peak_learning_rate "
    "max_learning_rate initial_learning_rate",
    "steps max_steps num_steps n_steps total_steps train_steps training_steps num_train_steps "
    "num_training_steps max_train_steps total_num_steps max_iters num_iters train_iters "
    "max_iterations num_iterations max_updates",
    "warmup warmup_steps num_warmup_steps n_warmup_steps warmup_iters warmup_updates lr_warmup "
    "lr_warmup_steps lr_warmup_iters",
    "warmup_ratio warmup_fraction warmup_proportion warmup_pct warmup_steps_fraction "
    "lr_warmup_fraction lr_warmup_ratio",
    "min_lr end_lr final_lr lr_floor eta_min min_decay_lr min_learning_rate minimum_lr "
    "end_learning_rate final_learning_rate min_lr_ratio min_lr_rate min_lr_factor final_lr_ratio "
    "final_lr_fraction learning_rate_final_fraction",
    "sched scheduler schedule scheduler_type schedule_type lr_scheduler lr_schedule "
    "lr_scheduler_type lr_schedule_type learning_rate_schedule decay_style decay_type "
    "lr_decay_style",
    "lr_scheduler_kwargs scheduler_kwargs scheduler_specific_kwargs",
    "lr_decay_iters lr_decay_steps decay_iters decay_steps",
    "lr_wsd_decay_style wsd_decay_style",
    "lr_num_cycles num_cycles",
    "weight_decay wd",
)
_LONGEST_KEY = 60
_RATE = re.compile(r"(?i)(?:^b?|_)(?:lrs?|learning_?rates?)(?:_?\d|_max|_peak|_base)?$")
_NOT_A_PEAK = re.compile(r"(?i)(?:^|_)(?:min|minimum|end|final|warmup|scale)_")
_ABOUT_A_RATE = re.compile(
    r"(?i)decay|warm|sched|ratio|frac|pct|power|mul|scale|factor|gamma|noise|cycle|min|end|final"
    r"|step|iter|epoch|sample|token|size|freq|interval|patience|drop|milestone"
)


def meant_by(written: str, keys: Iterable[str]) -> str | None:
    """The key of which `written` is a near miss, or else a usual synonym.

    >>> [meant_by(word, ["min_lr", "steps"]) for word in ("minlr", "max_steps", "eval_steps")]
    ['min_lr', 'steps', None]
    """
    if len(written) > _LONGEST_KEY or written.startswith("_"):  # Those are a library's own.
        return None
    words = re.split(r"[_\s]+", written.lower())
    text = "".join(words)
    letters = set(text)
    for key, its_words, its_text, its_letters, slips in _spellings(frozenset(keys)):
        # A slip changes at most two letters, which rules out nearly every key at little cost.
        if abs(len(text) - len(its_text)) > slips or len(letters ^ its_letters) > 2 * slips:
            continue
        if sorted(words) == its_words or _within(its_text, text, slips):
            return key
    return None


@functools.lru_cache(maxsize=64)
def _spellings(keys: frozenset[str]) -> list[tuple[str, list[str], str, set[str], int]]:
    """Each key and then each synonym, as words, text and letters, with its allowed slips."""
    # Only a long synonym may have a typo, since a short one is near too many other words.
    names = [(key, key, 5) for key in sorted(keys)]
    names += [(key, name, 9) for key in sorted(keys) for name in synonyms(key)]
    spellings = []
    for key, name, shortest in names:
        text = "".join(words := name.lower().split("_"))
        slips = 0 if len(text) < shortest else 1 if len(text) < 12 else 2
        spellings.append((key, sorted(words), text, set(text), slips))
    return spellings


@functools.lru_cache(maxsize=512)
def synonyms(key: str) -> tuple[str, ...]:
    """What other trainers call this setting; nothing if it is not one of the usual ones."""
    return next((tuple(group.split()) for group in _SYNONYMS if key in group.split()), ())


def is_schedule_key(key: str) -> bool:
    """Whether the name alone speaks of a schedule, as `type` or `name` does not."""
    return bool(synonyms(key) or re.search("(?:^|_)(?:lr|warmup|decay|cooldown)(?:_|$)", key))


def is_rate_key(key: str) -> bool:
    """Whether the name is that of a peak rate, the whole model's or a part's.

    >>> [is_rate_key(key) for key in ("lr0", "unet_lr", "min_lr", "lr_decay")]
    [True, True, False, False]
    """
    return bool(_RATE.search(key)) and not _NOT_A_PEAK.search(key)


def may_be_rate_key(key: str) -> bool:
    """Like `is_rate_key`, but it also accepts `lr_<word>` unless the word names another setting.

    >>> [may_be_rate_key(key) for key in ("unet_lr", "lr_actor", "lr_warmup_steps")]
    [True, True, False]
    """
    goes_on = re.match(r"(?i)(lr|learning_rate)_(.+)", key)
    return is_rate_key(key) or bool(goes_on and not _ABOUT_A_RATE.search(goes_on[2]))


def _within(a: str, b: str, slips: int) -> bool:
    """Whether the edit distance is at most `slips`.

    A slip adds, drops or changes a letter, or swaps two neighbours.
    """
    if a == b or not slips or abs(len(a) - len(b)) > slips:
        return a == b
    same = next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), None)
    if same is None:
        return True
    a, b = a[same:], b[same:]
    rests = [(a[1:], b), (a, b[1:]), (a[1:], b[1:])]
    if a[:2] == b[1::-1]:
        rests.append((a[2:], b[2:]))
    return any(_within(x, y, slips - 1) for x, y in rests)
