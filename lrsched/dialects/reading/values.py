"""Values as configs hold them: behind references and tags, or not known at all.

Real configs are full of values that only running them could give, such as `${oc.env:HOME}`, and
nearly all are unrelated to the schedule. So such a value becomes an `Unresolved` that carries its
reason, and the error comes only if a dialect reads it.
"""

import re
import sys
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from lrsched.dialects.reading.limits import MAX_CONFIG_BYTES, MAX_NESTING, MAX_VALUES
from lrsched.errors import ScheduleError, shown
from lrsched.files.syntax import parse_yaml
from lrsched.files.yaml_reader import Tagged

# The mappings and lists that enclose a value, from the top of the config down.
Scopes: TypeAlias = tuple[Any, ...]
Pairs: TypeAlias = list[tuple[Any, object]]

_REFERENCE = re.compile(r"\$\{([^${}]*)\}")
# PyYAML writes these around plain data.
_WRAPPING_TAGS = ("tag:yaml.org,2002:python/tuple", "tag:yaml.org,2002:python/object:")


@dataclass(frozen=True)
class Unresolved:
    """A value that the source does not give. It is an error only if the schedule needs it."""

    reason: str  # Completes a sentence that begins with the key.


class Words(tuple[Any, ...]):
    """The words after one flag. Only its trainer knows how many of them the flag takes."""


class Resolver:
    """Follows `${a.b}` references and tags, for one key and within the limits."""

    def __init__(self) -> None:
        self._visited = 0

    def shallow(self, value: Any, scopes: Scopes, depth: int = 0) -> tuple[Any, Scopes]:
        """What `value` stands for, and where that is written. Its members are left as they are."""
        self._visited += 1
        if depth > MAX_NESTING or self._visited > MAX_VALUES:
            raise ScheduleError(
                f"refers to itself, or is over the limit of {MAX_NESTING} levels or "
                f"{MAX_VALUES:,} values"
            )
        if isinstance(value, Tagged):
            if value.tag.startswith(_WRAPPING_TAGS):
                return value.value, scopes
            return Unresolved(f"has the tag {shown(value.tag)}, which is never evaluated"), scopes
        if hasattr(type(value), "tolist"):  # NumPy's and torch's numbers and arrays.
            return value.tolist(), scopes
        if not isinstance(value, str):
            return unwrapped(value), scopes
        if value == "???":
            return Unresolved("is left open as '???'"), scopes
        if whole := _REFERENCE.fullmatch(value):
            return self._follow(whole[1], scopes, depth + 1)
        return (self._interpolate(value, scopes, depth + 1) if "${" in value else value), scopes

    def deep(self, value: Any, scopes: Scopes, depth: int = 0) -> Any:
        """Plain data, or the first `Unresolved` in it."""
        value, scopes = self.shallow(value, scopes, depth)
        if not isinstance(value, Mapping | list | tuple):
            return value
        members = value.values() if isinstance(value, Mapping) else value
        plain = [self.deep(member, (*scopes, value), depth + 1) for member in members]
        for member in plain:
            if isinstance(member, Unresolved):
                return member
        if isinstance(value, Mapping):
            return dict(zip(value, plain, strict=True))
        return Words(plain) if isinstance(value, Words) else plain

    def _follow(self, path: str, scopes: Scopes, depth: int) -> tuple[Any, Scopes]:
        missing = Unresolved(
            f"refers to {shown('${' + path + '}')}, which the config does not define"
        )
        names = path.strip().lstrip(".")
        levels_up = len(path.strip()) - len(names)  # Leading dots make a reference relative.
        if levels_up > len(scopes):
            return missing, scopes
        *outer, value = scopes[: len(scopes) - levels_up + 1] if levels_up else scopes[:1]
        scopes = tuple(outer)
        for name in names.replace("[", ".").replace("]", "").split("."):
            if isinstance(value, Mapping) and name in value:
                member = value[name]
            elif isinstance(value, list | tuple) and _is_index(name, value):
                member = value[int(name)]
            else:
                return missing, scopes
            value, scopes = self.shallow(member, (*scopes, value), depth)
        return value, scopes

    def _interpolate(self, text: str, scopes: Scopes, depth: int) -> str | Unresolved:
        pieces = _REFERENCE.split(text)
        if any("${" in literal for literal in pieces[::2]):
            return Unresolved(f"is computed by {shown(text)}, which is never evaluated")
        size = 0
        for i in range(1, len(pieces), 2):
            value, _ = self._follow(pieces[i], scopes, depth)
            if isinstance(value, Unresolved):
                return value
            pieces[i] = value if isinstance(value, str) else shown(value)
            size += len(pieces[i])
            if size > MAX_CONFIG_BYTES:
                raise ScheduleError(f"expands past the limit of {MAX_CONFIG_BYTES // 2**20} MiB")
        return "".join(pieces)


def unwrapped(value: Any) -> Any:
    """One level of an OmegaConf container as a dict or a list. Anything else is left as it is.

    OmegaConf raises on a value that it cannot give, though the schedule may not need that one.
    """
    omegaconf = sys.modules.get("omegaconf")
    if not (omegaconf and isinstance(value, omegaconf.Container)):
        return value

    def member(key: object) -> object:
        try:
            return value[key]
        except omegaconf.MissingMandatoryValue:
            return "???"
        except omegaconf.errors.OmegaConfBaseException as error:
            return Unresolved(f"cannot be resolved ({str(error).splitlines()[0]})")

    if isinstance(value, Mapping):
        return {key: member(key) for key in value}
    return list(map(member, range(len(value))))


def from_text(value: Any) -> Any:
    """Parse a null, a list or a mapping that is given as text, as on a command line."""
    if isinstance(value, Words) and isinstance(value[0], str) and value[0].startswith(("[", "{")):
        unknown = next((word for word in value if isinstance(word, Unresolved)), None)
        value = unknown or " ".join(value)
    if not isinstance(value, str):
        return value
    if value.strip().lower() in ("none", "null"):
        return None
    if value.lstrip().startswith(("[", "{")) and len(value) <= MAX_CONFIG_BYTES:
        try:
            return parse_yaml(value)
        except ScheduleError:
            return value  # Its reader says what was expected.
    return value


def nested(pairs: Pairs) -> dict[Any, Any]:
    """A mapping in which keys such as "optimizer.lr" have become paths. Later pairs win."""
    top: dict[Any, Any] = {}
    own: dict[int, object] = {}  # Mappings made here, which may be written to.
    for key, value in pairs:
        *path, last = key.split(".", MAX_NESTING - 1) if isinstance(key, str) else [key]
        level = top
        for name in path:
            if id(level.get(name)) not in own:
                level[name] = _opened(from_text(level.get(name)))
                own[id(level[name])] = level[name]
            level = level[name] if isinstance(level[name], dict) else {}
        level[last] = value
    return top


def leaves(top: Mapping[Any, Any], skipped: Container[str]) -> Iterator[tuple[str, Any]]:
    """Every value that is not null, with its path. A list's members have the list's path.

    References are not followed, as what they point to is among the leaves itself.
    """
    stack: list[tuple[str, Any, int]] = [("", top, 0)]
    visited: dict[int, object] = {}  # YAML's anchors can repeat a mapping without end.
    while stack:
        path, written, depth = stack.pop()
        if path in skipped or id(written) in visited or depth > MAX_NESTING:
            continue
        value = from_text(written.value if isinstance(written, Tagged) else unwrapped(written))
        if isinstance(value, Mapping):
            names = (key[:80] if isinstance(key, str) else shown(key) for key in value)
            paths = [f"{path}.{name}".lstrip(".").replace("-", "_") for name in names]
            members = list(zip(paths, value.values(), strict=True))
        elif isinstance(value, list | tuple):
            members = [(path, member) for member in value]
        else:
            yield from [] if value is None else [(path, value)]
            continue
        visited[id(written)] = written
        stack += [(at, member, depth + 1) for at, member in reversed(members)]


def _opened(given: object) -> dict[Any, Any] | Unresolved:
    """A copy of the value as a mapping, so that a dotted key can add to it."""
    if given is None or isinstance(given, Mapping):
        return dict(unwrapped(given) or {})
    if isinstance(given, str) and given.isidentifier():
        return {"type": given}  # As in `lr_schedule=inv lr_schedule.timescale=9`.
    return Unresolved(f"is given both as {shown(given)} and in parts")


def _is_index(name: str, members: Sequence[Any]) -> bool:
    return re.fullmatch(r"[0-9]{1,9}", name) is not None and int(name) < len(members)
