"""YAML as plain data, built from PyYAML's events.

PyYAML's own loaders read `1e-4` as text and `010` as 8, keep the last of two equal keys, and
recurse without bound. Building from events avoids all that, and no tag can construct anything.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from lrsched.errors import ScheduleError, shown
from lrsched.files.refusals import TOO_DEEP, TOO_MANY, duplicate
from lrsched.numeric.limits import MAX_FILE_DEPTH, MAX_FILE_NODES

_INTEGER = re.compile(r"[-+]?[0-9](?:_?[0-9]){0,99}")
_DIGITS = r"[0-9](?:_?[0-9])*"
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_WORDS: dict[str, object] = {
    **dict.fromkeys(("", "~", "null")),
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **{word: float(word.replace(".", "")) for word in (".nan", ".inf", "+.inf", "-.inf")},
}
_CORE = "tag:yaml.org,2002:"
_PLAIN_TAGS = {None, "!"} | {
    _CORE + name for name in ["str", "int", "float", "bool", "null", "seq", "map"]
}


@dataclass(frozen=True)
class Tagged:
    """A value under a custom tag, such as `!include`, whose meaning only its trainer knows."""

    tag: str
    value: Any


def read_yaml(text: str, foreign: bool) -> Any:
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        events = yaml.parse(text, Loader=loader)
        reader = _Reader(events, foreign)
        starts = (event for event in events if isinstance(event, yaml.DocumentStartEvent))
        documents = [data for _ in starts if (data := reader.value(next(events), 1)) is not None]
    except (yaml.YAMLError, UnicodeError) as error:
        if "nesting depth" in str(error):  # libyaml looks ahead, and can meet its own limit first.
            raise ScheduleError(TOO_DEEP) from None
        raise ScheduleError(f"is not valid YAML: {' '.join(str(error).split())}") from None
    if len(documents) > 1:
        raise ScheduleError(f"holds {len(documents)} YAML documents; keep one")
    return documents[0] if documents else None


class _Reader:
    """Builds values from events, and counts their nodes and levels against the limits.

    An alias counts as all that it stands for, because a few nested aliases can expand to billions
    of nodes.
    """

    def __init__(self, events: Iterator[Any], foreign: bool) -> None:
        self._events, self._foreign = events, foreign
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # value, nodes, levels
        self._nodes = 0
        self._deepest = 0

    def value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise ScheduleError(
                    f"line {_line(event)}: *{event.anchor} names no finished anchor; add one"
                )
            value, nodes, levels = self._anchors[event.anchor]
            self._count(nodes, depth + levels)
            return value
        nodes_before, deepest_outside, self._deepest = self._nodes, self._deepest, depth
        self._count(1, depth)
        if isinstance(event, yaml.ScalarEvent):
            value = _scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self.value(item, depth + 1) for item in self._members()]
        else:
            value = self._mapping(depth)
        if event.tag not in _PLAIN_TAGS:
            if not self._foreign:
                raise ScheduleError(
                    f"line {_line(event)}: the tag {shown(event.tag)} is not plain data; remove it"
                )
            value = Tagged(event.tag, value)
        if event.anchor:
            self._anchors[event.anchor] = value, self._nodes - nodes_before, self._deepest - depth
        self._deepest = max(self._deepest, deepest_outside)
        return value

    def _count(self, nodes: int, depth: int) -> None:
        self._nodes, self._deepest = self._nodes + nodes, max(self._deepest, depth)
        if self._nodes > MAX_FILE_NODES:
            raise ScheduleError(f"with its aliases expanded, {TOO_MANY}")
        if depth > MAX_FILE_DEPTH:
            raise ScheduleError(TOO_DEEP)

    def _members(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[Any, Any]:
        own: dict[Any, Any] = {}
        merged: dict[Any, Any] = {}
        for event in self._members():
            key = self.value(event, depth + 1)
            value = self.value(next(self._events), depth + 1)
            if key == "<<":
                for base in value if isinstance(value, list) else [value]:
                    if not isinstance(base, dict):
                        raise ScheduleError(f"line {_line(event)}: << needs a mapping; give one")
                    merged.update((k, v) for k, v in base.items() if k not in merged)
            elif isinstance(key, dict | list | Tagged):
                raise ScheduleError(f"line {_line(event)}: the key {shown(key)} is not a name")
            elif key in own and not self._foreign:
                raise ScheduleError(f"line {_line(event)} {duplicate(key, own[key], value)}")
            else:
                own[key] = value
        return merged | own


def _scalar(event: Any) -> object:
    text: str = event.value
    if event.tag == _CORE + "str" or (event.style and event.tag is None):
        return text
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    return _WORDS.get(text.lower(), text)


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1
