"""`Ledger`: what was asked of one config, so that a reading can be explained and checked."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Ledger:
    """All the sections of a config share one. Keys are full paths, such as `optimizer.lr`."""

    read: dict[str, Any] = field(default_factory=dict)
    assumed: dict[str, Any] = field(default_factory=dict)  # Absent keys, with their defaults.
    ignored: set[str] = field(default_factory=set)
    found: dict[str, None] = field(default_factory=dict)  # Keys that were looked up and found.
    sections: Iterator[int] = field(default_factory=itertools.count)

    def include(self, place: str, other: "Ledger") -> None:
        """Add the account of a config that this one names under `place`."""
        self.read |= {f"{place}.{key}": value for key, value in other.read.items()}
        self.assumed |= {f"{place}.{key}": value for key, value in other.assumed.items()}
