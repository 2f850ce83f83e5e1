"""`Config`: typed reading of a trainer's settings, which remembers the keys that were read.

A trainer's config has hundreds of keys, and a dialect knows a handful. Unknown keys cannot all be
errors, yet skipping them would let a misspelt key give way to a default unnoticed. So every read
goes through `Config`, which records whether the key was read, took its default or was ignored on
purpose. What is left unread is then compared with the keys that took a default, and the same record
tells the user how the config was read. Values are resolved only when they are asked for, so a
broken reference in an unrelated key does no harm.
"""

import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, TypeVar

from lrsched.dialects.reading.limits import MAX_NESTING, MAX_PHASES, MAX_SECTIONS
from lrsched.dialects.reading.spelling import is_schedule_key, meant_by, synonyms
from lrsched.dialects.reading.values import Resolver, Scopes, Unresolved, Words, from_text, leaves
from lrsched.errors import ScheduleError, choices, shown
from lrsched.numeric import scalars

T = TypeVar("T")
D = TypeVar("D")

_METRIC_DRIVEN = re.compile("plateau|greedy", re.IGNORECASE)
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class _Required(Enum):
    REQUIRED = "no default"


REQUIRED: Any = _Required.REQUIRED


@dataclass
class Usage:
    """What was asked of a config and all its sections, by full paths such as `optimizer.lr`."""

    read: dict[str, Any] = field(default_factory=dict)
    assumed: dict[str, Any] = field(default_factory=dict)  # Absent keys, with their defaults.
    ignored: set[str] = field(default_factory=set)
    found: dict[str, None] = field(default_factory=dict)  # Keys that were looked up and found.
    sections: Iterator[int] = field(default_factory=itertools.count)


class Config:
    """One mapping of a config. A key may be a dotted path, and `-` in a key is read as `_`.

    A key that is absent or null gives the reader's `default`. Without one, it is an error.
    """

    def __init__(
        self, data: Mapping[Any, Any], path: str = "", outer: Scopes = (), command: str = ""
    ) -> None:
        self.path = path
        self.usage = Usage()
        self.command = command
        self._defaults: dict[str, Any] = {}
        self._scopes = (*outer, data)
        self._entries: dict[str, Any] = {}
        self._resolved: dict[str, tuple[Any, Scopes]] = {}
        self._known: set[str] = set()  # Keys that the dialect asked for or ignored.
        self._defaulted: set[str] = set()  # Keys that it asked for and did not find.
        self._sections: dict[str, Config] = {}
        for key, value in data.items():
            name = key.removeprefix("--").replace("-", "_") if isinstance(key, str) else shown(key)
            twice = Unresolved("is given twice, in two spellings")
            self._entries[name] = twice if name in self._entries else value

    def name(self, key: str) -> str:
        """The key's full path, for a message."""
        return f"{self.path}.{key}" if self.path else key

    # Declaring. These adapt a derived trainer's config to its base's dialect.

    def override(self, key: str, value: Any) -> None:
        """Replace a value as the trainer does. With None, the trainer passes over the key."""
        owner, last = self._owner(key)
        owner._entries[last] = value
        owner._resolved.pop(last, None)
        owner._sections.pop(last, None)

    def set_default(self, key: str, default: Any) -> None:
        """Replace any reader's default. It may be `REQUIRED`."""
        self._defaults[key] = default

    def default(self, key: str, usual: Any) -> Any:
        """The key's default: the one that was set, or else the reader's."""
        return self._defaults.get(key, usual)

    # Looking. These accept any value and mark nothing as read, so `recognises` can use them.

    def names(self) -> list[str]:
        """This mapping's keys."""
        return list(self._entries)

    def headings(self) -> list[str]:
        """The keys under which a mapping is written. No reference is followed to find them."""
        return [key for key, value in self._entries.items() if isinstance(value, Mapping)]

    def peek(self, key: str) -> Any:
        """The value, which may be an `Unresolved`; None if it is absent."""
        head, _, rest = key.partition(".")
        value, _ = self._shallow(head)
        if not rest:
            if value is not None:
                self.usage.found[self.name(key)] = None
            return value
        return self._child(head).peek(rest) if isinstance(value, Mapping) else None

    def has(self, *keys: str) -> bool:
        """Whether any of the keys is given and not null."""
        return any(self.peek(key) is not None for key in keys)

    def mentions(self, *keys: str) -> bool:
        """Whether any of this mapping's own keys is written, even as null."""
        written = [self.name(key) for key in keys if key in self._entries]
        self.usage.found.update(dict.fromkeys(written))
        return bool(written)

    def runs(self, pattern: str) -> str | None:
        """The text that `pattern` matches in the command, if these settings come from one."""
        if match := re.search(pattern, self.command):
            self.usage.found[f"the command {shown(match[0].strip(' /'))}"] = None
        return match[0] if match else None

    def first(self, *keys: str) -> str:
        """The first of the keys that has a value. If none has, the first of them."""
        return next((key for key in keys if self.has(key)), keys[0])

    # Reading. These check the value, and record it or the default in `usage`.

    def value(self, key: str, default: Any = REQUIRED) -> Any:
        """Plain data with every reference in it resolved. Numbers may still be text."""
        value = self._value(key, default, single=False)
        return self._assume(key, default) if value is None else value

    def read(self, key: str, check: Callable[[str, Any], T], default: D = REQUIRED) -> T | D:
        """One value, passed through `check(name, value)`."""
        value = self._value(key, default, single=True)
        if value is None:
            return self._assume(key, default)
        checked = check(self.name(key), value)
        if isinstance(checked, int | float):  # A command line gives numbers as text.
            self.usage.read[self.name(key)] = checked
        return checked

    def number(self, key: str, default: D = REQUIRED) -> float | D:
        """A number that is not negative."""
        return self.read(key, scalars.non_negative, default)

    def share(self, key: str, default: D = REQUIRED) -> float | D:
        """A number from 0 to 1."""
        return self.between(key, 0, 1, default)

    def between(self, key: str, least: float, most: float, default: D = REQUIRED) -> float | D:
        return self.read(key, lambda name, x: scalars.between(name, x, least, most), default)

    def signed(self, key: str, default: D = REQUIRED) -> float | D:
        return self.read(key, scalars.real, default)

    def count(self, key: str, default: D = REQUIRED, least: int = 0) -> int | D:
        return self.read(key, lambda name, value: scalars.whole(name, value, least), default)

    def flag(self, key: str, default: bool = False) -> bool:
        return self.read(key, _truth, default)

    def text(self, key: str, default: D = REQUIRED) -> str | D:
        return self.read(key, _text, default)

    def choice(self, key: str, options: Collection[str], default: D = REQUIRED) -> str | D:
        return self.read(key, lambda name, value: one_of(name, value, options), default)

    def each(self, key: str, check: Callable[[str, Any], T], default: D = REQUIRED) -> list[T] | D:
        """A list, with each member passed through `check`. One value alone is a list of one."""
        value = self._value(key, default, single=False)
        if value is None:
            return self._assume(key, default)
        members = value if isinstance(value, list | tuple) else [value]
        return [check(f"{self.name(key)}[{i}]", member) for i, member in enumerate(members)]

    def section(self, key: str) -> "Config":
        """The mapping under a key; an empty one if it is absent."""
        owner, last = self._owner(key)
        owner._known.add(last)
        if not owner.has(last):
            owner._defaulted.add(last)
        return owner._child(last)

    def sections(self, key: str) -> "list[Config]":
        """The mappings in a list; none if it is absent."""
        owner, last = self._owner(key)
        owner._known.add(last)
        members, scopes = owner._shallow(last)
        if isinstance(members, Unresolved):
            raise self._unresolved(key, members)
        if members is None:
            return []
        if not isinstance(members, list | tuple) or len(members) > MAX_PHASES:
            raise ScheduleError(
                f"{self.name(key)}={shown(members)} is not a list within the limit of "
                f"{MAX_PHASES:,} mappings; write one"
            )
        return [
            self._as_section(f"{key}[{i}]", *_resolved(member, (*scopes, members)))
            for i, member in enumerate(members)
        ]

    # Accounting. These deal with the keys that were not read.

    def ignore(self, *keys: str) -> None:
        """Mark keys as understood, although they do not change this schedule."""
        for key in keys:
            self.usage.ignored.add(self.name(key))
            path = key.rpartition(".")[0]
            if not path or isinstance(self.peek(path), Mapping):
                owner, last = self._owner(key)
                owner._known.add(last)

    def unread_values(self) -> Iterator[tuple[str, Any]]:
        """The path and value of all that was neither read nor ignored, however deep it lies."""
        for path, value in leaves(self._entries, skipped=self.usage.read):
            if path not in self.usage.ignored:
                yield path, value

    def refuse_unread(self, pattern: str = "") -> None:
        """Raise for a key of this mapping that was neither read nor ignored, and is not null.

        Where schedule options stand among other settings, `pattern` finds them by name.
        """
        for key in filter(re.compile(pattern).search, self._entries):
            if self._is_unread(key):
                known = [name for name in self._known if re.search(pattern, name) or synonyms(name)]
                raise ScheduleError(
                    f"{self._written(key)} is not a schedule option that is understood here; "
                    + _repair(key, known)
                )

    def refuse_misspelt(self) -> None:
        """Raise where a key took its default, and an unread one seems meant for it.

        That one is spelt alike in the same section, or spelt the same in another that was read.
        Call this only after the dialect has finished reading.
        """
        sections = list(self._sections_read())
        homes = {key: s for s in sections for key in s._defaulted if is_schedule_key(key)}
        for section in sections:
            defaulted = frozenset(section._defaulted)
            for key in section._entries:
                near = meant_by(key, defaulted)
                if (near or key in homes) and section._is_unread(key):
                    meant = section.name(near) if near else homes[key].name(key)
                    raise ScheduleError(
                        f"{section._written(key)} is not read, and {meant} would take its default; "
                        f"did you mean {near or meant!r}? Give the value there, in that key's unit"
                    )

    def _sections_read(self) -> "Iterator[Config]":
        yield self
        for key, section in self._sections.items():
            if key in self._known:
                yield from section._sections_read()

    def _is_unread(self, key: str) -> bool:
        """Whether nothing asked for it. A null does not count, but "none" may be a real choice."""
        is_none = isinstance(written := self._entries[key], str) and written == "none"
        return key not in self._known and (is_none or self._shallow(key)[0] is not None)

    def _written(self, key: str) -> str:
        return f"{self.name(key[:80])}={shown(self._entries[key])}"

    def _value(self, key: str, default: Any, single: bool) -> Any:
        """The resolved value, or None where the default applies. `single` expects one word."""
        owner, last = self._owner(key)
        owner._known.add(last)
        value, scopes = owner._shallow(last)
        if single and isinstance(value, Words) and not any(map(_is_number, value[1:])):
            value = from_text(value[0])  # The rest are the command's positional arguments.
        try:
            value = Resolver().deep(value, scopes)
        except ScheduleError as error:
            value = Unresolved(str(error))
        if isinstance(value, Unresolved):
            raise self._unresolved(key, value)
        if value is None:
            default = self.default(key, default)
            if default is REQUIRED:
                raise ScheduleError(f"{self.name(key)} is missing; add it to the config")
            owner._refuse_none(last, default)
            owner._defaulted.add(last)
        else:
            self.usage.read[self.name(key)] = value
        return value

    def _assume(self, key: str, usual: D) -> D:
        default: D = self.default(key, usual)
        if default is not None:
            self.usage.assumed.setdefault(self.name(key), default)
        return default

    def _refuse_none(self, key: str, default: object) -> None:
        """Raise for `warmup: none` and the like, which mean no warm-up and not the default one.

        A command line writes `None` to leave a number unset, so that spelling is an error only
        for a key that takes a name.
        """
        written, _ = Resolver().shallow(self._entries.get(key), self._scopes)
        written = written[0] if isinstance(written, Words) else written
        if not isinstance(written, str) or not default or default == "none":
            return
        if written == "none" or (isinstance(default, str) and written.lower() == "none"):
            raise ScheduleError(
                f"{self.name(key)}={shown(written)} does not switch anything off; write the value "
                f"that you mean, or remove the key for its default of {shown(default)}"
            )

    def _owner(self, key: str) -> "tuple[Config, str]":
        """The section that holds a dotted key, and the key's name within it."""
        path, _, last = key.rpartition(".")
        return (self.section(path) if path else self), last

    def _shallow(self, key: str) -> tuple[Any, Scopes]:
        if key not in self._resolved:
            self._resolved[key] = _resolved(self._entries.get(key), self._scopes)
        return self._resolved[key]

    def _child(self, key: str) -> "Config":
        if key not in self._sections:
            self._sections[key] = self._as_section(key, *self._shallow(key))
        return self._sections[key]

    def _as_section(self, key: str, value: Any, scopes: Scopes) -> "Config":
        if isinstance(value, Unresolved):
            raise self._unresolved(key, value)
        if value is not None and not isinstance(value, Mapping):
            raise ScheduleError(
                f"{self.name(key)}={shown(value)} is not a mapping; write its options under it"
            )
        # References can make a small config endless, or as wide as they like.
        if self.path.count(".") >= MAX_NESTING or next(self.usage.sections) >= MAX_SECTIONS:
            raise ScheduleError(
                f"{shown(self.name(key))} is past the limit of {MAX_NESTING} levels or "
                f"{MAX_SECTIONS:,} sections; use fewer"
            )
        section = Config({} if value is None else value, self.name(key), scopes)
        section.usage = self.usage
        return section

    def _unresolved(self, key: str, value: Unresolved) -> ScheduleError:
        return ScheduleError(f"{self.name(key)} {value.reason}; write its value in the config")


def one_of(key: str, value: object, options: Collection[str]) -> str:
    """`value` if it is among the options. A metric-driven schedule is refused as such."""
    if isinstance(value, str) and value in options:
        return value
    if isinstance(value, str) and _METRIC_DRIVEN.search(value):
        raise ScheduleError(
            f"{key}={shown(value)} is driven by a metric, so its rates do not follow from a "
            "config; tabulate the rates that the run logged with from_callable"
        )
    raise ScheduleError(f"{key}={shown(value)} is unknown; {choices(value, options)}")


def _repair(key: str, known: Collection[str]) -> str:
    """Advice for an unknown key. It never says to remove it, as it may have shaped the run."""
    if not known:
        return "this schedule takes no options there"
    near = meant_by(key, known)
    lead = f"did you mean {near!r}? The" if near else "the"
    return f"{lead} options, each with its own unit, are: {', '.join(sorted(known))}"


def _resolved(value: object, scopes: Scopes) -> tuple[Any, Scopes]:
    try:
        value, scopes = Resolver().shallow(value, scopes)
    except ScheduleError as error:
        return Unresolved(str(error)), scopes
    return from_text(value), scopes


def _text(key: str, value: object) -> str:
    if not isinstance(value, str):
        raise ScheduleError(f"{key}={shown(value)} is not text; write a name")
    return value


def _truth(key: str, value: object) -> bool:
    word = value.strip().lower() if isinstance(value, str) else shown(value).lower()
    if word not in _TRUTH:
        raise ScheduleError(f"{key}={shown(value)} is not a switch; write true or false")
    return _TRUTH[word]


def _is_number(word: object) -> bool:
    return isinstance(word, str) and re.fullmatch(scalars.DECIMAL, word) is not None
