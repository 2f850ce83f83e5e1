"""Hydra's `defaults` list, which brings in files that are not read."""

import re
from collections.abc import Mapping

from lrsched.dialects.reading.config import Config
from lrsched.errors import shown, warn

# Groups that by convention hold nothing of a schedule.
_UNRELATED = re.compile(r"(hydra|logger|logging|wandb|paths|tokenizer)(/[^@]*)?")


def warn_of_defaults(config: Config) -> None:
    entries = config.peek("defaults")
    if isinstance(entries, list | tuple) and (unread := list(filter(_may_hold_keys, entries))):
        warn(
            f"the Hydra defaults {shown(unread)} are not read, so schedule keys that they set are "
            "missed; pass the composed config, which a run saves as .hydra/config.yaml"
        )


def warn_of_named_config(config: Config) -> None:
    """Warn of `--config-path` with `--config-name`, unless the dialect has dealt with them."""
    unread = dict(config.unread_values()) if config.has("config_path") else {}
    if "config_name" in unread:
        warn(
            f"the Hydra config {shown(unread['config_name'])} is not read, so schedule keys that "
            "it sets are missed; pass the composed config, which a run saves as .hydra/config.yaml"
        )


def _may_hold_keys(entry: object) -> bool:
    if isinstance(entry, Mapping):
        return any(option is not None and _may_hold_keys(group) for group, option in entry.items())
    if not isinstance(entry, str):
        return False
    name = entry.rpartition(" ")[2].lstrip("/")  # After `override` or `optional`.
    return name != "_self_" and not _UNRELATED.fullmatch(name)
