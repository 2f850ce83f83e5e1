"""What a parity run found."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Difference:
    """The first update of a run that did not apply the schedule's value."""

    update: int
    expected: float
    applied: float


@dataclass(frozen=True)
class Result:
    """One run of one schedule. `check` is "curves", "step semantics" or "resume"."""

    schedule: str
    check: str
    run: str
    updates: int
    difference: Difference | None

    def __str__(self) -> str:
        where, found = f"{self.schedule}: {self.check}, {self.run}", self.difference
        if found is None:
            return f"{where}: {self.updates:,} updates agree"
        return f"{where}: update {found.update} applied {found.applied!r}, not {found.expected!r}"


@dataclass(frozen=True)
class Report:
    device: str
    devices: dict[str, str]
    versions: dict[str, str]
    results: tuple[Result, ...]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.difference]

    @property
    def ok(self) -> bool:
        return not self.failures

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}
