"""From what the user holds (a mapping, a file, a command line) to settings."""

import argparse
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

from lrsched.dialects.reading import flags
from lrsched.dialects.reading.config import Config
from lrsched.dialects.reading.folder import Folder
from lrsched.dialects.reading.limits import (
    MAX_BASE_FILES,
    MAX_COMMANDS,
    MAX_CONFIG_BYTES,
    MAX_SCRIPT_BYTES,
)
from lrsched.dialects.reading.other_inputs import refuse_log
from lrsched.dialects.reading.shell_script import launches
from lrsched.dialects.reading.shell_variables import unmarked
from lrsched.dialects.reading.values import Pairs, Resolver, nested, unwrapped
from lrsched.errors import ScheduleError, shown
from lrsched.files.disk import PathLike, read_text
from lrsched.files.syntax import BY_SUFFIX, parse_yaml


class HasToDict(Protocol):
    """Such as transformers' `TrainingArguments`."""

    def to_dict(self) -> Mapping[str, Any]: ...


Source: TypeAlias = Mapping[str, Any] | argparse.Namespace | HasToDict | PathLike

_SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")
_LONGEST_PATH = 4096
# DeepSpeed's JSON may have comments and trailing commas. Strings are matched to be skipped.
_JSON_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*+"?)|(?://|#).*')
_JSON_LAST_COMMA = re.compile(r'("(?:[^"\\]|\\.)*+"?)|,(?=\s*+[]}])')
_FIRST_LINE = re.compile(r"^[ \t]*+([^#\s].*)", re.MULTILINE)
# How each syntax begins, for text whose suffix does not tell.
_OPENINGS = {
    ".json": re.compile(r'\{\s*("|\}|$)'),
    ".yaml": re.compile(r"""---(\s|$)|%YAML|\{\w|["']?[\w.-]+["']?:(\s|$)"""),
    ".toml": re.compile(r"\[+[\w.-]+\]|[\w.-]+ +="),
}

_INHERITING_KEYS = ("base_config", "_base_", "extends", "include", "inherit_from")
_FILE = re.compile(r"\.(ya?ml|toml|json|py)\b")
# Hydra's groups that by convention hold nothing of a schedule.
_UNRELATED_GROUP = re.compile(r"(\w+ )?/?(hydra|logger|logging|wandb|paths|tokenizer)(/[^@]*)?")


class Settings(NamedTuple):
    """A config, or the options of one command of a script."""

    pairs: Pairs  # Those of the config, or of the files that the command names.
    unread: dict[str, str]  # What else may hold settings, with the reason and the repair.
    folder: Folder
    words: Sequence[str] = ()
    line: int = 1

    def config(self, completions: Collection[str] = ()) -> Config:
        # Dialects search this for their program's name. Words with `=` or a blank are settings,
        # prose or nested commands, and could match by accident.
        command = " ".join(word for word in self.words if not re.search("[ =]", word))
        return Config(nested(self.pairs + flags.pairs_of(self.words, completions)), command=command)


def file_named_by(source: object) -> Path | None:
    """The file that a source names. Text with options or several lines is a source itself."""
    if isinstance(source, os.PathLike):
        return Path(os.fsdecode(source))
    if not isinstance(source, str) or len(source) > _LONGEST_PATH:
        return None
    is_text = re.search(r"(^|\s)-\S|[\n{]|=[^/=]*+$|\s[^\s=]*+=|\.py\s", source)
    return None if is_text and not os.path.exists(source) else Path(source)


def read_source(source: Any) -> list[Settings]:
    """The settings of a config, or those of each command of a script that has options."""
    if isinstance(source, argparse.Namespace):
        source = vars(source)
    elif not isinstance(source, Mapping) and hasattr(type(source), "to_dict"):
        source = source.to_dict()
    if isinstance(source, Mapping):
        return [_of_a_config(_pairs(unwrapped(source)), Path())]
    if isinstance(source, str):
        return _from_text(source.replace("\r\n", "\n"), Path())
    if not isinstance(source, Path):
        raise ScheduleError(
            f"source={shown(source)} is not a config; give a mapping, a path or a command line"
        )
    if source.suffix.lower() in (".py", ".bin", ".pkl"):
        raise ScheduleError(
            "holds Python code or objects, which are never run or unpickled; "
            "save the config as JSON or YAML, or pass it as a mapping"
        )
    refuse_log(source)
    return _from_text(read_text(source, MAX_CONFIG_BYTES), source)


def data_file(file: Path, suffix: str) -> Pairs:
    """A config that a source names, in the syntax that goes with the suffix."""
    if suffix not in BY_SUFFIX:
        raise ScheduleError("is not a YAML, JSON or TOML file")
    return _parse(read_text(file, MAX_CONFIG_BYTES), suffix)


def _from_text(text: str, path: Path) -> list[Settings]:
    suffix = path.suffix.lower()
    if suffix not in _SCRIPT_SUFFIXES:
        refuse_log(path, text)
    if suffix not in (*BY_SUFFIX, *_SCRIPT_SUFFIXES) and (first := _FIRST_LINE.search(text)):
        suffix = next((s for s, opening in _OPENINGS.items() if opening.match(first[1])), "")
    if suffix in BY_SUFFIX:
        return [_of_a_config(_parse(text, suffix), path)]
    _check_size(text, MAX_SCRIPT_BYTES)
    return list(_commands(text, path))


def _of_a_config(pairs: Pairs, file: Path) -> Settings:
    """Hydra's `defaults` list and some other keys bring in files, which are not read."""
    entries, unread = unwrapped(dict(pairs).get("defaults")), dict[str, str]()
    for entry in reversed(entries if isinstance(entries, list | tuple) else []):
        if entry == "_self_" and not unread:
            continue  # Only what comes before it leaves this file's own values in force.
        for group, option in entry.items() if isinstance(entry, Mapping) else [(entry, entry)]:
            if isinstance(group, str) and option and not _UNRELATED_GROUP.fullmatch(group):
                beside = file.parent / f"{group}.yaml"
                unread[str(beside) if os.path.exists(beside) else group] = (
                    "is among the Hydra defaults, which are not read; pass the composed config, "
                    "which a run saves as .hydra/config.yaml"
                )
    for key, base in pairs:
        if key in _INHERITING_KEYS and _FILE.search(name := shown(base).strip("'")):
            unread[name] = f"is not read; put its schedule keys here in place of {key}"
    return Settings(pairs, unread, Folder(file.parent))


def _commands(script: str, file: Path) -> Iterator[Settings]:
    """Each command that has options, with the settings of any config file that it names."""
    commands = [(launch, flags.base_files_of(launch.words)) for launch in launches(script, file)]
    commands = [
        (launch, names) for launch, names in commands if names or flags.pairs_of(launch.words)
    ]
    if len(commands) > MAX_COMMANDS or sum(len(names) for _, names in commands) > MAX_BASE_FILES:
        raise ScheduleError(
            f"is over the limit of {MAX_COMMANDS} commands with options, or {MAX_BASE_FILES} that "
            "name a config file; keep the command that starts the run"
        )
    for (line, words, folder), names in commands:
        pairs: Pairs = []
        unread: dict[str, str] = {}
        for name in names:
            try:
                found = folder.file(name)
                base = _of_a_config(data_file(found, found.suffix), found)
                pairs, unread = pairs + base.pairs, unread | base.unread
            except ScheduleError as error:  # It matters only if this command is the run.
                unread[unmarked(name)] = (
                    f"{error}; name the file by a plain path, or take it out of the command on "
                    f"line {line} if it holds no schedule options"
                )
            pairs.append((flags.BASE_FILE, name))
        for origin in flags.hidden_options(words):
            unread[origin] = f"reading cannot tell; write out what it adds on line {line}"
        yield Settings(pairs, unread, folder, words, line)


def _parse(text: str, suffix: str) -> Pairs:
    syntax = BY_SUFFIX[suffix]
    _check_size(text, min(syntax.max_bytes, MAX_CONFIG_BYTES))
    if syntax.name == "JSON" and re.search(r"//|#|,\s*+[]}]", text):
        text = _JSON_LAST_COMMA.sub(r"\1", _JSON_COMMENT.sub(r"\1", text))
    data = parse_yaml(text, foreign=True) if syntax.name == "YAML" else syntax.parse(text)
    data, _ = Resolver().shallow(data, ({},))
    if not isinstance(data, Mapping):
        raise ScheduleError(f"holds {shown(data)}, not a mapping of settings; give a config")
    return _pairs(data)


def _pairs(data: Mapping[Any, Any]) -> Pairs:
    # W&B saves each setting as {value: ...}, beside some records of its own.
    logged = {key: data[key] for key in data if key not in ("wandb_version", "_wandb")}
    if all(_is_wandb_entry(entry) for entry in logged.values()):
        data = {key: entry["value"] for key, entry in logged.items()}
    # Experiment trackers flatten a config to keys such as "optimizer.lr". They come last, and win.
    return sorted(data.items(), key=lambda pair: isinstance(pair[0], str) and "." in pair[0])


def _is_wandb_entry(entry: object) -> bool:
    return isinstance(entry, dict) and entry.keys() - {"desc"} == {"value"}


def _check_size(text: str, limit: int) -> None:
    if len(text) > limit:
        raise ScheduleError(
            f"is over the size limit of {limit // 2**20} MiB for its kind of file; "
            "keep the part that holds the schedule"
        )
