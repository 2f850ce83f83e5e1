"""The three checks, for one schedule."""

import functools
import itertools
import json
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from lrsched.ir.outline import edges
from lrsched.ir.schedule import Schedule
from lrsched.limits import LAST_COUNT
from lrsched.parity.optax_runs import OptaxRun
from lrsched.parity.report import Difference, Result
from lrsched.parity.torch_runs import TorchRun

_SHORT = 1_000  # Up to this total, every update is really applied.
_AROUND = 4  # Real updates on each side of a boundary.
_MOST_BOUNDARIES = 200
_OPEN_ENDED = 1_000_000  # How much of a schedule without an end is compared vectorised.
_MICRO_BATCHES = 4
_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)


class Checks:
    def __init__(
        self,
        name: str,
        schedule: Schedule,
        torch: TorchRun,
        optax: OptaxRun,
        progress: Callable[[float], object],
    ) -> None:
        self._name, self._schedule, self._progress = name, schedule, progress
        self._torch, self._optax = torch, optax
        self._end = min(_OPEN_ENDED if schedule.total is None else schedule.total, LAST_COUNT)
        self._edges = edges(schedule, LAST_COUNT)

    def run(self) -> Iterator[Result]:
        return itertools.chain(self._curves(), self._step_semantics(), self._resume())

    def _curves(self) -> Iterator[Result]:
        total = self._schedule.total
        opening = range(total + 2 * _AROUND if total is not None and total <= _SHORT else 100)
        boundaries = self._edges[:: math.ceil(len(self._edges) / _MOST_BOUNDARIES)]
        places = (*boundaries, self._end, 2 * self._end, LAST_COUNT)
        spans = _spans(itertools.chain(opening, *map(_around, places)))
        yield self._compared("curves", "torch", spans, self._torch.plain, exact=True)
        yield self._compared("curves", "optax", spans, self._optax.plain)
        yield self._whole_curve()

    def _whole_curve(self) -> Result:
        stop = min(self._end + _AROUND, LAST_COUNT + 1)
        # Memory under vmap follows updates times pieces.
        chunk = min(stop, 2**19, max(2**25 // len(self._schedule._pieces.starts), 1))
        difference = None
        for first in range(0, stop, chunk):
            k = np.minimum(np.arange(first, first + chunk), stop - 1)
            applied = np.asarray(self._optax.vectorised(k.astype(np.int32)))
            # NumPy only finds the suspects; `s(k)` itself is the judge.
            expected = self._schedule.values(k).astype(np.float32)
            flushed = (applied == 0) & (expected < _SMALLEST_NORMAL)
            suspects = np.flatnonzero((applied != expected) & ~flushed)
            difference = self._first(((int(k[i]), float(applied[i])) for i in suspects), False)
            if difference:
                break
            self._progress(min(first + chunk, stop) / stop)
        return Result(self._name, "curves", "optax, vectorised", stop, difference)

    def _step_semantics(self) -> Iterator[Result]:
        # The start, and a place where the rate surely changes course.
        spans = _spans([*range(16), *_around(next((k for k in self._edges if k > 16), 0))])
        compared = functools.partial(self._compared, "step semantics")
        for framework, run in (("torch", self._torch), ("optax", self._optax)):
            accumulated = functools.partial(run.accumulated, micro_batches=_MICRO_BATCHES)
            yield compared(f"{framework}, accumulation", spans, accumulated, run is self._torch)
            yield compared(
                f"{framework}, skipped updates", spans, functools.partial(_skipping, run)
            )
        yield compared("torch, compiled", spans, self._torch.compiled)
        yield compared("optax, eager", spans[:1], self._optax.eager)

    def _resume(self) -> Iterator[Result]:
        middle = 50 if self._schedule.total is None else (self._end + 1) // 2
        span = range(max(middle - _AROUND, 0), middle + _AROUND)
        runs: dict[str, TorchRun | OptaxRun] = {"torch": self._torch, "optax": self._optax}
        for (before, source), (after, target) in itertools.product(runs.items(), repeat=2):
            resumed = functools.partial(_resumed, source, target, middle)
            exact = source is target is self._torch
            yield self._compared("resume", f"{before} to {after}", [span], resumed, exact)

    def _compared(
        self,
        check: str,
        run: str,
        spans: list[range],
        apply: Callable[[range], list[float]],
        exact: bool = False,
    ) -> Result:
        """With `exact` the rates must be `s(k)`, and otherwise the same in float32."""
        pairs = (pair for span in spans for pair in zip(span, apply(span), strict=False))
        return Result(self._name, check, run, sum(map(len, spans)), self._first(pairs, exact))

    def _first(self, applied: Iterable[tuple[int, float]], exact: bool) -> Difference | None:
        for k, rate in applied:
            expected = self._schedule(k)
            if not exact:
                rate, expected = _as_float32(rate), _as_float32(expected)
            if rate != expected:
                return Difference(k, expected, rate)
        return None


def _skipping(run: TorchRun | OptaxRun, updates: range) -> list[float]:
    """Two overflows before the first update, and one before every third after it."""
    before = [2 if i == 0 else i % 3 == 1 for i in range(len(updates))]
    return run.skipping(updates, [bad for count in before for bad in (*[True] * count, False)])


def _resumed(
    source: TorchRun | OptaxRun, target: TorchRun | OptaxRun, stop: int, updates: range
) -> list[float]:
    rates = source.plain(range(updates.start, stop))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        state = source.save(folder)
        if target is source:
            target.restore(folder)
        else:
            (folder / "handover.json").write_text(json.dumps(state))
            target.load(json.loads((folder / "handover.json").read_text()))
    return rates + target.go_on(updates.stop - stop)


def _around(k: int) -> range:
    return range(max(k - _AROUND, 0), min(k + _AROUND, LAST_COUNT) + 1)


def _spans(positions: Iterable[int]) -> list[range]:
    """The positions as runs of consecutive updates."""
    spans: list[range] = []
    for k in sorted(set(positions)):
        spans.append(range(spans.pop().start if spans and spans[-1].stop == k else k, k + 1))
    return spans


def _as_float32(rate: float) -> float:
    with np.errstate(over="ignore"):
        rounded = float(np.float32(rate))
    return 0.0 if abs(rounded) < _SMALLEST_NORMAL else rounded  # XLA flushes these to zero.
