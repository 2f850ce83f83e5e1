"""`save` and `load`."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lrsched.errors import ScheduleError, within
from lrsched.files.decode import from_dict
from lrsched.files.disk import PathLike, as_path, read_text, write_atomically
from lrsched.files.syntax import BY_SUFFIX, Syntax
from lrsched.ir.encode import FORMAT_VERSION, to_dict
from lrsched.ir.schedule import Schedule, check_limits
from lrsched.numeric.scalars import folded


def load(path: PathLike) -> Schedule:
    """Read a schedule from a file that `save` or a person wrote.

    The file holds the data that `from_dict` takes, and must have the key `lrsched: 1`. Nothing in
    it is imported, unpickled or executed. To read a trainer's config, use `from_config`.

    Args:
        path: The file. Its suffix gives the format: `.json`, `.yaml`, `.yml` or `.toml`.

    Raises:
        ScheduleError: The file is missing or unreadable, has an unknown or duplicate key, or is
            over a size limit. The message names the file.
    """
    file = as_path(path)
    with within(file):
        return from_dict(read_data(file))


def read_data(file: Path) -> Mapping[str, Any]:
    syntax = _syntax(file)
    data = syntax.parse(read_text(file, syntax.max_bytes))
    if not isinstance(data, Mapping) or "lrsched" not in map(folded, data):
        raise ScheduleError(
            f"has no key 'lrsched'; begin a schedule file with lrsched: {FORMAT_VERSION}, "
            "or read a trainer's config with from_config"
        )
    return data


def save(schedule: Schedule, path: PathLike) -> None:
    """Write a schedule to a file, which `load` reads in this and every later release.

    The file holds what `to_dict` gives: the schedule's nodes, and not the recipe that built them.
    It holds no position, so to resume a run, save the scheduler's `state_dict` too.

    Args:
        schedule: One schedule.
        path: The file, in a folder that exists. Its suffix gives the format: `.json`, `.yaml` or
            `.yml`. TOML is read but not written. An existing file is replaced atomically, so a
            crash leaves either the old one or the new one.

    Raises:
        ScheduleError: The file cannot be written, or `load` would refuse it for its size. JSON has
            the highest limit.
    """
    file = as_path(path)
    with within(file):
        text = file_text(schedule, _syntax(file))
    write_atomically(file, text.encode())


def file_text(schedule: Schedule, syntax: Syntax, comment: Iterable[str] = ()) -> str:
    """A file's text, and never one that `load` would refuse. Only YAML holds the comment."""
    data = to_dict(schedule)
    check_limits(schedule)
    if syntax.name == "TOML":
        raise ScheduleError("TOML is read but not written; end the name in .yaml or .json")
    if syntax.name == "YAML":
        text = "".join(f"# {line}\n" for line in comment) + _yaml_text(data)
    else:
        text = _json_text(data, "") + "\n"
    try:
        if len(text.encode()) > syntax.max_bytes:
            raise ScheduleError(f"is over the limit of {syntax.max_bytes // 2**20} MiB")
        syntax.parse(text)
    except ScheduleError as error:
        raise ScheduleError(
            f"the schedule is not written, because as {syntax.name} it {error}; "
            "a name that ends in .json holds the most"
        ) from None
    return text


def _syntax(path: Path) -> Syntax:
    if path.suffix.lower() not in BY_SUFFIX:
        raise ScheduleError(
            f"the suffix {path.suffix!r} names no format; end the name in {', '.join(BY_SUFFIX)}"
        )
    return BY_SUFFIX[path.suffix.lower()]


def _json_text(data: object, indent: str) -> str:
    """Indented, but with each list of numbers on one line, which keeps tables small."""
    inner = indent + "  "
    if isinstance(data, dict):
        lines = [f'{inner}"{key}": {_json_text(value, inner)}' for key, value in data.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(data, list) and isinstance(data[0], dict):
        return "[\n" + ",\n".join(inner + _json_text(x, inner) for x in data) + f"\n{indent}]"
    return json.dumps(data)


def _yaml_text(data: dict[str, object]) -> str:
    import yaml

    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    # Parts go on a line each; a schedule of one node is a block, like one written by hand.
    nested = any(isinstance(value, dict | list) for value in data.values())
    style = None if nested else False
    return str(yaml.dump(data, Dumper=dumper, sort_keys=False, default_flow_style=style, width=100))
