"""JSON, YAML and TOML text as plain data, within the limits and without duplicate keys."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from lrsched.errors import ScheduleError
from lrsched.files.refusals import TOO_DEEP, TOO_MANY, duplicate
from lrsched.numeric import limits


def parse_json(text: str) -> Any:
    # Counted before parsing: a small file of empty lists takes many times its size in memory.
    if text.count("{") + text.count("[") > limits.MAX_FILE_NODES:
        raise ScheduleError(TOO_MANY)
    if text.count(":") > 4 * limits.MAX_FILE_NODES or text.count('"') > 16 * limits.MAX_FILE_NODES:
        raise ScheduleError(TOO_MANY)
    if text.count(",") > limits.MAX_TABLE + 4 * limits.MAX_FILE_NODES:
        raise ScheduleError(f"holds more than the limit of {limits.MAX_TABLE:,} values; use fewer")
    return _parsed("JSON", lambda: json.loads(text, object_pairs_hook=_without_duplicates))


def parse_toml(text: str) -> Any:
    import tomllib

    # tomllib's time and memory are quadratic in the length of a dotted key.
    key = r"""[ \t]*(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*\."""
    if re.search(rf"\.(?:{key}){{{limits.MAX_FILE_DEPTH}}}", text):
        raise ScheduleError(TOO_DEEP)
    return _parsed("TOML", lambda: tomllib.loads(text))


def parse_yaml(text: str, foreign: bool = False) -> Any:
    """YAML text as plain data.

    A `foreign` file is another trainer's config. In one, a custom tag gives a `Tagged`, and the
    last of two equal keys wins. In a schedule file, both are errors.
    """
    from lrsched.files.yaml_reader import read_yaml

    return read_yaml(text, foreign)


class Syntax(NamedTuple):
    name: str
    parse: Callable[[str], Any]
    max_bytes: int


_YAML = Syntax("YAML", parse_yaml, limits.MAX_YAML_BYTES)
BY_SUFFIX = {
    ".json": Syntax("JSON", parse_json, limits.MAX_JSON_BYTES),
    ".yaml": _YAML,
    ".yml": _YAML,
    ".toml": Syntax("TOML", parse_toml, limits.MAX_TOML_BYTES),
}


def _parsed(name: str, parse: Callable[[], Any]) -> Any:
    try:
        return _shallow(parse())
    except RecursionError:
        raise ScheduleError(TOO_DEEP) from None
    except ScheduleError:
        raise
    except ValueError as error:
        raise ScheduleError(f"is not valid {name}: {error}") from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ScheduleError(duplicate(key, mapping[key], value))
        mapping[key] = value
    return mapping


def _shallow(data: Any) -> Any:
    """`data`, unless it nests too deeply. It is walked level by level, without recursion."""
    level = [[data]]
    for _ in range(limits.MAX_FILE_DEPTH + 1):
        members = (item.values() if isinstance(item, dict) else item for item in level)
        # Looking at the types alone is quick for the long lists of numbers that tables are.
        nested = (some for some in members if not {dict, list}.isdisjoint(map(type, some)))
        level = [item for some in nested for item in some if type(item) in (dict, list)]
        if not level:
            return data
    raise ScheduleError(TOO_DEEP)
