"""The messages that the JSON, YAML and TOML readers share."""

from lrsched.errors import shown
from lrsched.numeric import limits

TOO_DEEP = f"nests deeper than the limit of {limits.MAX_FILE_DEPTH} levels; flatten it"
TOO_MANY = f"holds more than the limit of {limits.MAX_FILE_NODES:,} nodes; use fewer"


def duplicate(key: object, first: object, second: object) -> str:
    return f"has the duplicate key {shown(key)} ({shown(first)}, then {shown(second)}); keep one"
