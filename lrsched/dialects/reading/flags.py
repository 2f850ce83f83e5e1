"""A command's words as settings: `--flag value`, `--flag=value` and `key=value`."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lrsched.dialects.reading.shell_script import Launch
from lrsched.dialects.reading.shell_variables import MARK
from lrsched.dialects.reading.values import Pairs, Unresolved, Words

BASE_FILE = "(base file)"  # A made-up key, which holds the last config that a command names.

# Word processors turn `--` into a long dash.
_FLAG = re.compile(r"(?s)[-\u2013\u2014]-?([A-Za-z_\0][^=\s]*)(?:=(.*))?")
_OVERRIDE = re.compile(r"(?s)\+{0,2}([A-Za-z_][\w.-]*)=(.*)|~([A-Za-z_][\w.\0]*)")
_BASE_FILE_FLAGS = ("config", "c", "config_path", "config_file", "job.config_file")
# Programs that take a subcommand where others take a script.
_PROGRAMS = ("swift", "megatron", "axolotl", "llamafactory-cli", "lmf", "llmfoundry")
_SUBCOMMANDS = ("train", "sft", "pt", "rlhf", "dpo", "rm")
_DATA_FILE = re.compile(r"\.(ya?ml|toml|json)$")
_HOLDS_OPTIONS = re.compile(r"arg|opt(?!im)|flag|extra|overrid|^@$", re.IGNORECASE)
_HOLDS_A_CONFIG = re.compile(r"^(?!-|.*=).*(conf|cfg|ya?ml|recipe)", re.IGNORECASE)
_HOLDS_A_PLACE = re.compile(r"path|dir|file|data", re.IGNORECASE)


class _Option(NamedTuple):
    key: str
    values: list[str]
    takes_more: bool  # Whether the following words are its values.


def pairs_of(launch: Launch) -> Pairs:
    """Each option's key and value, in order."""
    pairs: Pairs = []
    for key, values, _ in _options(launch.words):
        if MARK.search(key):
            pairs.append((MARK.sub("", key), _value(key)))
        elif len(values) > 1 and not MARK.search(values[0]):
            pairs.append((key, Words(map(_value, values))))
        else:
            pairs.append((key, _value(values[0]) if values else True))
    for stray in launch.cut_off:
        reason = f"is on line {stray.line}, which no backslash joins to the command above it"
        pairs += [(option.key, Unresolved(reason)) for option in _options(stray.words)]
    return pairs


def base_files_of(launch: Launch) -> list[str]:
    """The configs whose settings the command overrides, in the order in which they apply.

    They stand after `--config`, or else right after the training script or subcommand.
    """
    script = _script_index(launch.words)
    words = launch.words[script:]
    flags = {key: values[0] for key, values, _ in _options(words) if values}
    if not script:
        flags.pop("config_file", None)  # It is accelerate's.
    if "config_name" in flags:
        flags.pop("config_path", None)  # It is Hydra's folder.
    if not _DATA_FILE.search(flags.get("c", "")):
        flags.pop("c", None)  # It is the shell's or Slurm's, and not timm's.
    names = [name for key, name in flags.items() if key in _BASE_FILE_FLAGS][-1:]
    if not names:
        names = _leading_files(words[1:]) if script else []
    return [MARK.sub(r"$\1", name) for name in names]


def _leading_files(words: Sequence[str]) -> list[str]:
    """gpt-neox's launcher takes a second script, a folder, and then several configs."""
    words = list(itertools.dropwhile(lambda word: word.endswith(".py"), words))
    folder = ""
    if len(words) > 2 and words[0] in ("-d", "--conf_dir"):
        folder, words = words[1].rstrip("/") + "/", words[2:]
    files = itertools.takewhile(lambda word: _DATA_FILE.search(word) and word[0] != "-", words)
    return [folder + name for name in files if "=" not in name]


def unseen_by(launch: Launch) -> Iterator[str]:
    """The variables and files outside the script that may hold more of the command's options."""
    yield from (f"the sourced file {name}" for name in launch.sourced)
    words = launch.words
    first = _script_index(words)
    for word in words[first + 1 : first + 2] if first else ():
        if MARK.search(word) and _HOLDS_A_CONFIG.search(word) and not base_files_of(launch):
            yield MARK.sub(r"$\1", word)
            first += 1
    for before, word in zip(words[first:], words[first + 1 :], strict=False):
        if unknown := MARK.fullmatch(word.removeprefix("--")):
            name = unknown[1]
            is_value = before.startswith("-") and "=" not in before and word == unknown[0]
            if _HOLDS_OPTIONS.search(name) or not (is_value or _HOLDS_A_PLACE.search(name)):
                yield f"${name}" if name else "the output of a command"


def _script_index(words: Sequence[str]) -> int:
    """Where the training script, subcommand or module stands. Earlier words are the launcher's."""
    scripts = [
        i
        for i, word in enumerate(words)
        if word.endswith(".py")
        or (word in _SUBCOMMANDS and words[i - 1].rpartition("/")[2] in _PROGRAMS)
    ]
    modules = [i for i, word in enumerate(words) if i > 1 and words[i - 1] == "-m"]
    return (scripts[:1] or modules[-1:] or [0])[0]


def _options(words: Sequence[str]) -> list[_Option]:
    options = [_Option("", [], False)]
    for word in words:
        last = options[-1]
        flag, override = _FLAG.fullmatch(word), _OVERRIDE.fullmatch(word)
        # In `--name lr=3`, the pair is the flag's value. In `--dry-run optimizer.lr=3`, it is not.
        if override and "." not in (override[1] or ".") and last.takes_more:
            override = override if last.values and "=" not in last.values[0] else None
        if flag:
            values = [] if flag[2] is None else [flag[2]]
            options.append(_Option(flag[1].replace("-", "_"), values, not values))
        elif override:
            key = override[1] or override[3]
            options.append(_Option(key.replace("-", "_"), [override[2] or "null"], False))
        elif word != "--" and last.takes_more:
            last.values.append(word)
    return options[1:]


def _value(word: str) -> str | Unresolved:
    unknown = MARK.search(word)
    if not unknown:
        return word
    if not unknown[1]:
        return Unresolved("depends on a command or an expression that is never evaluated")
    return Unresolved(
        f"depends on ${unknown[1][:80]}, which the script leaves to the environment, "
        "a command or a condition"
    )
