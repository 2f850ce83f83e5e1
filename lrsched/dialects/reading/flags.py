"""A command's words as settings: `--flag value`, `--flag=value` and `key=value`."""

import itertools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from lrsched.dialects.reading.shell_variables import MARK, unmarked
from lrsched.dialects.reading.values import Pairs, Unresolved, Words
from lrsched.errors import ScheduleError

BASE_FILE = "(base file)"  # A made-up key, which holds the last config that a command names.

# Word processors turn `--` into a long dash.
_FLAG = re.compile(r"(?s)[-\u2013\u2014]-?([A-Za-z_\0][^=\s]*)(?:=(.*))?")
_OVERRIDE = re.compile(r"(?s)\+{0,2}([A-Za-z_][\w.-]*)=(.*)|~([A-Za-z_][\w.]*(?:\0.*)?)")
_BASE_FILE_FLAGS = ("config", "config_path", "config_file", "job.config_file")
# These have other meanings too, as `-c` has for the shell, so they count only before a data file.
_SHORT_FLAGS = ("cfg", *("config_file"[:length] for length in range(1, 11)))
# Programs that take a subcommand where others take a script.
_PROGRAMS = ("swift", "megatron", "axolotl", "llamafactory-cli", "lmf", "llmfoundry")
_SUBCOMMANDS = ("train", "sft", "pt", "rlhf", "dpo", "rm")
_DATA_FILE = re.compile(r"\.(ya?ml|toml|json)$")
_HOLDS_OPTIONS = re.compile(r"arg|opt(?!im)|flag|extra|overrid|\$@|\bcat ", re.IGNORECASE)
_HOLDS_A_CONFIG = re.compile(r"^(?!-|.*=).*(conf|cfg|ya?ml|recipe)", re.IGNORECASE)
_HOLDS_A_PLACE = re.compile(r"path|dir|file|data", re.IGNORECASE)


class _Option(NamedTuple):
    key: str
    values: list[str]
    takes_more: bool  # Whether the following words are its values.


def pairs_of(words: Sequence[str], completions: Collection[str] = ()) -> Pairs:
    """Each option's key and value, in order. A flag may be the start of one of `completions`."""
    pairs: Pairs = []
    for key, values, _ in _options([_completed(word, completions) for word in words]):
        if MARK.search(key):
            pairs.append((MARK.sub("", key), _value(key)))
        elif len(values) > 1 and not MARK.search(values[0]):
            pairs.append((key, Words(map(_value, values))))
        else:
            pairs.append((key, _value(values[0]) if values else True))
    return pairs


def _completed(word: str, flags: Collection[str]) -> str:
    """As in argparse, a flag that is no option itself stands for the one option that it begins."""
    written = re.match(r"--([\w-]++)(?=[=\0]|$)", word)
    if not written or (start := written[1].replace("-", "_")) in flags:
        return word
    found = [f"--{flag}" for flag in flags if flag.startswith(start)]
    if len(found) > 1:
        raise ScheduleError(f"{written[0]} may stand for {' or '.join(found)}; write it in full")
    return found[0] + word[written.end() :] if found else word


def base_files_of(words: Sequence[str]) -> list[str]:
    """The configs whose settings the command overrides, in the order in which they apply.

    They stand after `--config`, or else right after the training script or subcommand.
    """
    script = _script_index(words)
    words = words[script:]
    flags = {key: values[0] for key, values, _ in _options(words) if values}
    if any(re.match(r"(--config-name|-cn)(=|$)", word) for word in words):
        # Hydra's folder is relative to the program. Where that is unknown, so is the file.
        program = os.path.dirname(words[0]) if words[0].endswith(".py") else "(the program)"
        folder = flags.get("config_path", flags.get("cp", "(its folder)"))
        name = flags.get("config_name", flags.get("cn", ""))
        return [os.path.join(program, folder, name.removesuffix(".yaml") + ".yaml")]
    if not script:
        flags.pop("config_file", None)  # It is accelerate's.
    names = [
        name
        for key, name in flags.items()
        if key in _BASE_FILE_FLAGS or (key in _SHORT_FLAGS and _DATA_FILE.search(name))
    ]
    return names[-1:] or (_leading_files(words[1:]) if script else [])


def _leading_files(words: Sequence[str]) -> list[str]:
    """gpt-neox's launcher takes a second script, a folder, and then several configs."""
    words = list(itertools.dropwhile(lambda word: word.endswith(".py"), words))
    folder = ""
    if len(words) > 2 and words[0] in ("-d", "--conf_dir"):
        folder, words = words[1].rstrip("/") + "/", words[2:]
    return [folder + name for name in itertools.takewhile(_may_be_a_config, words)]


def _may_be_a_config(word: str) -> object:
    if MARK.search(word):
        return _HOLDS_A_CONFIG.search(unmarked(word))
    return _DATA_FILE.search(word) and not re.match("-|.*=", word)


def hidden_options(words: Sequence[str]) -> Iterator[str]:
    """The unknown words that may hold options. One that follows a flag is usually its value."""
    takes_a_value = False
    for word in words[_script_index(words) + 1 :]:
        shape, origin = MARK.sub("\0", word), unmarked(word)
        name, was_lost, _ = origin.partition(" after ")
        if shape in ("\0", "--\0"):
            is_value = takes_a_value and shape == "\0" and not was_lost
            if _HOLDS_OPTIONS.search(name) or not (is_value or _HOLDS_A_PLACE.search(name)):
                yield origin
        elif re.match(r"-[\w.-]*\0[\w-]|[\w.+]*\0[\w.]*=|@\w", shape) and not takes_a_value:
            yield origin
        # A word that may be absent leaves the place after a flag open.
        is_doubted = shape.endswith("\0") and shape != "\0"
        takes_a_value = bool(re.fullmatch(r"-[^=]*", shape)) or (takes_a_value and is_doubted)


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
    if unknown := MARK.search(word):
        return Unresolved(f"depends on {unmarked(unknown[0])}, which reading cannot tell")
    return word
