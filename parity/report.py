"""What a parity run found."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Difference:
    """An update that did not apply the schedule's value.

    In the check of weights, `expected` and `applied` are not rates. They are one weight's values
    after the update, in the run that stayed in one framework and in the run that was handed over.

    Attributes:
        update: The number of the update, counted from 0.
        expected: The rate that it should have applied, rounded to float32 if the run is compared in
            that type.
        applied: The rate that it did apply, as read from the weight.
    """

    update: int
    expected: float
    applied: float

    def __str__(self) -> str:
        return f"update {self.update} applied {self.applied!r}, not {self.expected!r}"


@dataclass(frozen=True)
class WeightDifference(Difference):
    """An update after which a weight is not what it is in a run that was not handed over."""

    def __str__(self) -> str:
        return f"update {self.update} left a weight at {self.applied!r}, not {self.expected!r}"


@dataclass(frozen=True)
class Result:
    """The outcome of one run of one schedule. Printing it gives one line.

    Each result that `check` gives is a `Measurement`, which adds to these fields.

    Attributes:
        schedule: The schedule's name. One that was given alone is named `"schedule"`.
        check: `"curves"`, `"step semantics"`, `"resume"`, `"steering"` or `"weights"`.
        run: The framework, optimizer and loop, such as `"torch adamw, fused"`.
        updates: The number of updates that the run covers. It stops at its first difference.
        difference: The first `Difference`, or None if there was none.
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
    """The `Result` that `check` gives, which also says how finely the rates were compared.

    Attributes:
        schedule: The schedule's name. One that was given alone is named `"schedule"`.
        check: `"curves"`, `"step semantics"`, `"resume"`, `"steering"` or `"weights"`.
        run: The framework, optimizer and loop, such as `"torch adamw, fused"`.
        updates: The number of updates that the run covers. It stops at its first difference.
        difference: The first `Difference`, or None if there was none.
        resolution: How closely the run had to agree. `"float64"` and `"float32"` mean bit for bit
            in that type, `"bfloat16"` means to within its rounding, and `"2e-6"` to within that
            share of the rate. `"1e-12"` means that weights were compared, to within that share of
            the largest.
        ties: A `Difference` for each update that is one float32 ulp off because the exact rate lies
            on a rounding boundary. The contract allows these, so they are no failure.
        error: The exception that stopped the run, as text, or None. A run that was stopped may have
            no `difference`, and still has not passed.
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
    """All that `check` found, with the devices and versions that it ran on.

    Attributes:
        device: The device that was asked for, `"cpu"` or `"gpu"`.
        devices: The name of the device that each framework used, under `"torch"` and `"jax"`.
        versions: The versions of Python, lrsched, torch, JAX, Optax and NumPy, by name.
        results: A `Result` for each run of each schedule. Those from `check` are `Measurement`
            objects.
    """

    device: str
    devices: dict[str, str]
    versions: dict[str, str]
    results: tuple[Result, ...]

    @property
    def failures(self) -> list[Result]:
        """The list of the runs that found a difference."""
        return [result for result in self.results if result.difference]

    @property
    def errors(self) -> list[Measurement]:
        """The list of the runs that an exception stopped."""
        return [run for run in self.results if isinstance(run, Measurement) and run.error]

    @property
    def ties(self) -> list[Measurement]:
        """The list of the runs that met a tie, which is no failure."""
        return [run for run in self.results if isinstance(run, Measurement) and run.ties]

    @property
    def ok(self) -> bool:
        """Whether every run was finished and found no difference. Ties are allowed."""
        return not (self.failures or self.errors)

    def to_dict(self) -> dict[str, Any]:
        """The report's fields and `ok` as plain data, which `json.dumps` accepts."""
        return {"ok": self.ok, **asdict(self)}
