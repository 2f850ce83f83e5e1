"""The five checks, for one schedule: which optimizers run, and over which updates.

A scheduler can report the right rate while the optimizer applies another. So these checks run real
optimizers, and read each rate from the weight that it moved. A long schedule has too many updates
for that. A run therefore jumps to short spans around the boundaries, where an error by one update
shows, and one vectorised run compares the Optax values in between.
"""

import functools
import itertools
import json
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from lrsched.errors import ScheduleError
from lrsched.ir.outline import edges
from lrsched.ir.schedule import Schedule, lowered
from lrsched.numeric.limits import LAST_COUNT
from lrsched.parity import handed_over, steered
from lrsched.parity.optax_runs import OptaxRun, injected_adamw, plain_adamw
from lrsched.parity.report import Difference, Measurement
from lrsched.parity.resolution import SMALLEST_NORMAL, Resolution, is_tie
from lrsched.parity.torch_runs import COMPILED_ADAMW, COMPILED_SGD, TorchRun, adamw, sgd

_SHORT = 1_000  # Up to this total, every update is really applied.
_AROUND = 4  # Real updates on each side of a boundary.
_MOST_BOUNDARIES = 200
_OPEN_ENDED = 1_000_000  # How much of a schedule without an end is compared vectorised.
_MICRO_BATCHES = 4
_ADAMW_KERNELS = {
    "single-tensor": {"foreach": False},
    "foreach": {"foreach": True},
    "fused": {"fused": True},
}

_Trainer: TypeAlias = TorchRun | OptaxRun
_Readings: TypeAlias = Iterable[tuple[int, float]]  # Updates, and the rates that they applied.


class _Run(NamedTuple):
    """One optimizer and loop. `read` makes its updates, and yields the rates that they applied."""

    name: str
    updates: int
    read: Callable[[], _Readings]
    resolution: Resolution
    multiplier: Callable[[int], float] = lambda k: 1.0


def has_cuda(device: torch.device) -> bool:
    """Whether to add the runs that need CUDA: capturable AdamW, CUDA graphs and inductor."""
    return device.type == "cuda"


class Checks:
    def __init__(
        self,
        name: str,
        schedule: Schedule,
        to_torch: Callable[..., Any],
        rate: optax.Schedule,
        device: torch.device,
        progress: Callable[[float], object],
    ) -> None:
        self._name, self._schedule, self._rate, self._progress = name, schedule, rate, progress
        self._torch = functools.partial(TorchRun, schedule, to_torch, device)
        self._device, self._cuda = device, has_cuda(device)
        # These two serve several runs, so that each is compiled once.
        self._optax_sgd = OptaxRun(schedule, optax.sgd(rate))
        self._optax_injected = OptaxRun(schedule, injected_adamw(rate))
        self._end = min(_OPEN_ENDED if schedule.total is None else schedule.total, LAST_COUNT)
        self._middle = 50 if schedule.total is None else (self._end + 1) // 2
        self._edges = edges(schedule, LAST_COUNT)

    def run(self) -> Iterator[Measurement]:
        checks = {
            "curves": self._curves,
            "step semantics": self._steps,
            "resume": self._resume,
            "steering": self._steering,
        }
        yield from (self._measured(check, run) for check, runs in checks.items() for run in runs())
        yield from (self._weights("torch", "optax"), self._weights("optax", "torch"))

    def _curves(self) -> Iterator[_Run]:
        total = self._schedule.total
        opening = range(total + 2 * _AROUND if total is not None and total <= _SHORT else 100)
        boundaries = self._edges[:: math.ceil(len(self._edges) / _MOST_BOUNDARIES)]
        places = (*boundaries, self._end, 2 * self._end, LAST_COUNT)
        over = functools.partial(_over, _spans(itertools.chain(opening, *map(_around, places))))
        yield over("torch", self._torch(sgd()).plain, Resolution.FLOAT64)
        yield over("optax", self._optax_sgd.plain)
        stop = min(self._end + _AROUND, LAST_COUNT + 1)
        yield _Run("optax, vectorised", stop, lambda: self._suspects(stop), Resolution.FLOAT32)

        for kernel, options in _ADAMW_KERNELS.items():
            name = f"torch adamw, {kernel}"
            yield over(name, self._torch(adamw(**options)).plain)
            if kernel != "foreach":  # That takes a tensor only if it is capturable.
                trainer = self._torch(adamw(tensor_rate=True, **options))
                yield over(f"{name}, tensor rate", trainer.plain)
            if self._cuda:
                trainer, resolution = self._capturable(kernel)
                yield over(f"{name}, tensor rate, capturable", trainer.plain, resolution)
        yield over(
            "torch adamw, bf16", self._torch(adamw(torch.bfloat16)).plain, Resolution.BFLOAT16
        )

        tx = plain_adamw(self._rate)
        yield over("optax adamw", OptaxRun(self._schedule, tx).plain)
        yield over("optax adamw, inject_hyperparams", self._optax_injected.plain)
        in_bf16 = OptaxRun(self._schedule, tx, jnp.bfloat16)
        yield over("optax adamw, bf16", in_bf16.plain, Resolution.BFLOAT16)

    def _suspects(self, stop: int) -> _Readings:
        """The updates before `stop` at which Optax's value differs from the NumPy evaluator's.

        NumPy only narrows the search. The caller compares each of these updates with `s(k)` itself.
        """
        rates = jax.jit(jax.vmap(self._rate))
        # Under vmap, memory grows with the number of updates times the number of pieces.
        chunk = min(stop, 2**19, max(2**25 // len(lowered(self._schedule).pieces.starts), 1))
        for first in range(0, stop, chunk):
            k = np.minimum(np.arange(first, first + chunk), stop - 1)
            applied = np.asarray(rates(k.astype(np.int32)))[: stop - first]
            expected = self._schedule.values(k[: stop - first]).astype(np.float32)
            flushed = (applied == 0) & (expected < SMALLEST_NORMAL)
            for i in np.flatnonzero((applied != expected) & ~flushed):
                yield int(k[i]), float(applied[i])
            self._progress(min(first + chunk, stop) / stop)

    def _steps(self) -> Iterator[_Run]:
        # The start, and a place where the rate surely changes course.
        spans = _spans([*range(16), *_around(next((k for k in self._edges if k > 16), 0))])
        over = functools.partial(_over, spans)
        yield over("torch, accumulation", _accumulating(self._torch(sgd())), Resolution.FLOAT64)
        yield over("torch, skipped updates", _skipping(self._torch(sgd(torch.float32))))
        yield over("optax, accumulation", _accumulating(self._optax_sgd))
        yield over("optax, skipped updates", _skipping(self._optax_sgd))
        # A scheduler's faults under torch.compile arise in tracing, so the aot_eager back end is
        # enough. It needs no C++ compiler.
        yield over("torch, compiled", self._torch(COMPILED_SGD).compiled)
        yield _over(spans[:1], "optax, eager", self._optax_sgd.eager)

        backend = "inductor" if self._cuda else "aot_eager"
        compiled = functools.partial(self._torch(COMPILED_ADAMW).compiled, backend=backend)
        yield over(f"torch adamw, compiled by {backend}", compiled, Resolution.DIVIDED)
        for kernel in ("foreach", "fused"):
            name, options = f"torch adamw, {kernel}", _ADAMW_KERNELS[kernel]
            yield over(f"{name}, fp16 GradScaler", _skipping(self._torch(adamw(**options))))
            if self._cuda:
                trainer, resolution = self._capturable(kernel)
                yield over(f"{name}, CUDA graph", trainer.captured, resolution)

    def _capturable(self, kernel: str) -> tuple[TorchRun, Resolution]:
        trainer = self._torch(adamw(tensor_rate=True, capturable=True, **_ADAMW_KERNELS[kernel]))
        return trainer, Resolution.FLOAT32 if kernel == "fused" else Resolution.DIVIDED

    def _resume(self) -> Iterator[_Run]:
        middle = self._middle
        over = functools.partial(_over, [range(max(middle - _AROUND, 0), middle + _AROUND)])
        in_float64 = self._torch(sgd())
        fused = self._torch(adamw(tensor_rate=True, fused=True))
        pairs: dict[str, dict[str, _Trainer]] = {
            "": {"torch": in_float64, "optax": self._optax_sgd},
            ", adamw, tensor rate": {"torch": fused, "optax": self._optax_injected},
        }
        for kind, trainers in pairs.items():
            for (before, source), (after, target) in itertools.product(trainers.items(), repeat=2):
                yield over(
                    f"{before} to {after}{kind}",
                    functools.partial(_resumed, source, target, middle),
                    Resolution.FLOAT64 if source is target is in_float64 else Resolution.FLOAT32,
                )

    def _steering(self) -> Iterator[_Run]:
        """These runs use the library's own back ends, as a stand-in takes no plateau rule."""
        first = max(self._middle - steered.UPDATES // 2, 0)
        trainers: dict[str, steered.Trainer] = {
            "torch": steered.InTorch(self._schedule, self._device),
            "optax": steered.InOptax(self._schedule),
            "traced optax": steered.InOptax(self._schedule, traced=True),
        }
        plain = itertools.product(("torch", "optax"), repeat=2)
        for before, after in (*plain, ("torch", "traced optax"), ("traced optax", "torch")):
            yield _Run(
                f"{before} to {after}",
                steered.UPDATES,
                functools.partial(steered.readings, trainers[before], trainers[after], first),
                Resolution.FLOAT64 if before == after == "torch" else Resolution.FLOAT32,
                lambda k: steered.MULTIPLIERS[k - first],
            )

    def _weights(self, home: str, away: str) -> Measurement:
        """Like the steering, this uses the library's own back ends."""
        first, difference = max(self._middle - handed_over.UPDATES // 2, 0), None
        with _caught() as errors:
            difference = handed_over.first_difference(
                self._schedule, self._device, first, home, away
            )
        run, resolution = f"{home} to {away} and back", f"{handed_over.TOLERANCE:g}"
        return Measurement(
            self._name, "weights", run, handed_over.UPDATES, difference, resolution, (), *errors
        )

    def _measured(self, check: str, run: _Run) -> Measurement:
        schedule, resolution = self._schedule, run.resolution
        # Only Optax computes the rate with the device's maths library. torch is handed `s(k)`
        # itself, so it can have no tie.
        may_tie = "optax" in run.name and resolution is Resolution.FLOAT32
        difference, ties = None, []
        with _caught() as errors:
            for k, applied in run.read():
                right = run.multiplier(k) * schedule(k)
                if resolution.agree(applied, right):
                    continue
                found = Difference(k, resolution.rounded(right), resolution.rounded(applied))
                if not (may_tie and is_tie(schedule, k, found.applied, run.multiplier(k))):
                    difference = found
                    break
                ties.append(found)
        return Measurement(
            self._name,
            check,
            run.name,
            run.updates,
            difference,
            resolution.value,
            tuple(ties),
            *errors,
        )


@contextmanager
def _caught() -> Iterator[list[str]]:
    """Yield a list, and put the text of any exception but a `ScheduleError` into it.

    A kernel that this machine lacks then stops only its own run.
    """
    errors: list[str] = []
    try:
        yield errors
    except ScheduleError:
        raise
    except Exception as raised:
        errors.append(f"{type(raised).__name__}: {raised}")


def _over(
    spans: list[range],
    name: str,
    apply: Callable[[range], list[float]],
    resolution: Resolution = Resolution.FLOAT32,
) -> _Run:
    """The run that starts anew at each span, and applies its updates."""

    def read() -> _Readings:
        return (pair for span in spans for pair in zip(span, apply(span), strict=False))

    return _Run(name, sum(map(len, spans)), read, resolution)


def _accumulating(trainer: _Trainer) -> Callable[[range], list[float]]:
    return functools.partial(trainer.accumulated, micro_batches=_MICRO_BATCHES)


def _skipping(trainer: _Trainer) -> Callable[[range], list[float]]:
    """Two overflows before the first update, and one before every third after it."""

    def apply(updates: range) -> list[float]:
        before = [2 if i == 0 else i % 3 == 1 for i in range(len(updates))]
        return trainer.skipping(updates, [bad for n in before for bad in (*[True] * n, False)])

    return apply


def _resumed(source: _Trainer, target: _Trainer, stop: int, updates: range) -> list[float]:
    """The rates of a run that `source` takes up to `stop` and saves, and `target` finishes."""
    rates = source.plain(range(updates.start, stop))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        state = source.save(folder)
        if target is source:
            target.restore(folder)
        else:
            (folder / "handover.json").write_text(json.dumps(state))
            try:
                target.load(json.loads((folder / "handover.json").read_text()))
            except ScheduleError as error:  # This run has failed, and the others can go on.
                raise RuntimeError(f"the hand-over was refused: {error}") from error
    return rates + target.go_on(updates.stop - stop)


def _around(k: int) -> range:
    return range(max(k - _AROUND, 0), min(k + _AROUND, LAST_COUNT) + 1)


def _spans(positions: Iterable[int]) -> list[range]:
    """The positions as runs of consecutive updates."""
    spans: list[range] = []
    for k in sorted(set(positions)):
        spans.append(range(spans.pop().start if spans and spans[-1].stop == k else k, k + 1))
    return spans
