"""What a parity run found."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Difference:
    """An update that did not apply the schedule's value."""

    update: int
    expected: float
    applied: float

    def __str__(self) -> str:
        return f"update {self.update} applied {self.applied!r}, not {self.expected!r}"


@dataclass(frozen=True)
class WeightDifference(Difference):
    """An update after which a weight is not what it is in a run that stayed in torch."""

    def __str__(self) -> str:
        return f"update {self.update} left a weight at {self.applied!r}, not {self.expected!r}"


@dataclass(frozen=True)
class Result:
    """One run of one schedule, and its first difference.

    `check` is "curves", "step semantics", "resume", "steering" or "weights".
    """

    schedule: str
    check: str
    run: str
    updates: int
    difference: Difference | None

    def __str__(self) -> str:
        return f"{self.schedule}: {self.check}, {self.run}: {self._outcome()}"

    def _outcome(self) -> str:
        return str(self.difference or f"{self.updates:,} updates agree")


@dataclass(frozen=True)
class Measurement(Result):
    """The `Result` that `check` gives, with how the rates were read.

    Attributes:
        resolution: "float64" or "float32" if the rates were compared bit for bit in that type,
            "bfloat16" if to within its rounding, and "2e-6" if to within that share. "1e-12"
            is the share of the largest weight to within which weights were compared.
        ties: Updates that are one float32 ulp off where the exact rate is on a rounding boundary.
            The contract allows these, so they are no failure.
        error: What the run raised, if it could not be finished.
    """

    resolution: str
    ties: tuple[Difference, ...] = ()
    error: str | None = None

    def _outcome(self) -> str:
        if self.error:
            return f"stopped by {self.error}"
        if self.ties and not self.difference:
            return f"{len(self.ties):,} tied of {self.updates:,} updates; {self.ties[0]}"
        return super()._outcome()


@dataclass(frozen=True)
class Report:
    device: str
    devices: dict[str, str]
    versions: dict[str, str]
    results: tuple[Result, ...]

    @property
    def failures(self) -> list[Result]:
        """The runs with a difference."""
        return [result for result in self.results if result.difference]

    @property
    def errors(self) -> list[Measurement]:
        """The runs that could not be finished."""
        return [run for run in self.results if isinstance(run, Measurement) and run.error]

    @property
    def ties(self) -> list[Measurement]:
        """The runs that met a tie."""
        return [run for run in self.results if isinstance(run, Measurement) and run.ties]

    @property
    def ok(self) -> bool:
        return not (self.failures or self.errors)

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}
