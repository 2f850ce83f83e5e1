"""`check` and `assert_parity`."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import lrsched
from lrsched.errors import ScheduleError, ScheduleWarning
from lrsched.ir.schedule import Schedule, as_schedule
from lrsched.parity.catalogue import catalogue
from lrsched.parity.devices import find_devices
from lrsched.parity.report import Report, Result


def check(
    schedules: Schedule | Mapping[str, Schedule] | None = None,
    *,
    device: str = "cpu",
    to_torch: Callable[..., Any] | None = None,
    to_optax: Callable[..., Any] | None = None,
    progress: Callable[[str, float], object] | None = None,
) -> Report:
    """Train with real optimizers in torch and Optax, and report whether each update applied `s(k)`.

    Each rate is read from the weight that it moved. There are five checks, most with several runs:

    - `"curves"` runs SGD and AdamW over all of a schedule of up to 1,000 updates, or around the
      boundaries of a longer one.
    - `"step semantics"` adds gradient accumulation, skipped updates and compilation.
    - `"resume"` saves and loads the state, within each framework and between the two.
    - `"steering"` cuts the rate on a plateau.
    - `"weights"` hands a run from each framework to the other and back, and compares its weights
      with a run that stayed.

    Args:
        schedules: One schedule, or a mapping from names to schedules. The default is a built-in
            catalogue of every recipe, shape and edit.
        device: `"cpu"` or `"gpu"`. If either framework finds no such device, that is a
            `ScheduleError`, and nothing falls back to the CPU.
        to_torch: A stand-in for `lrsched.to_torch`, to check a wrapper of your own. It is called as
            `to_torch(schedule, optimizer, position=k)`. The checks of steering and weights do not
            use it.
        to_optax: A stand-in for `lrsched.to_optax`, called as `to_optax(schedule)`. The same two
            checks do not use it.
        progress: A function that is called from time to time with the name of the schedule under
            way, and the share of the work that is done, from 0 to 1.

    Returns:
        A `Report`, with a `Measurement` for each run. A difference raises nothing, so look at the
        report's `ok`.
    """
    named = catalogue() if schedules is None else schedules
    if not isinstance(named, Mapping):
        named = {"schedule": named}
    named = {name: as_schedule(name, schedule) for name, schedule in named.items()}
    if not named:
        raise ScheduleError("schedules is empty; give one or more, or None for the catalogue")
    devices = find_devices(device)

    import jax

    from lrsched.parity.checks import Checks

    def advance(done: int, name: str, share: float) -> None:
        if progress:
            progress(name, (done + share) / len(named))

    results: list[Result] = []
    with warnings.catch_warnings(), jax.default_device(devices.jax), jax.enable_x64(False):
        warnings.simplefilter("ignore", ScheduleWarning)  # Some runs go past their end on purpose.
        for done, (name, schedule) in enumerate(named.items()):
            advance(done, name, 0)
            rate = (to_optax or lrsched.to_optax)(schedule)
            tick = functools.partial(advance, done, name)
            checks = Checks(name, schedule, to_torch or lrsched.to_torch, rate, devices.torch, tick)
            results += checks.run()
    return Report(device, devices.names, devices.versions, tuple(results))


def assert_parity(schedules: Schedule | Mapping[str, Schedule], *, device: str = "cpu") -> None:
    """Assert, in a test of your own, that torch and Optax both apply a schedule's rates.

    It runs `check`. If that fails, an `AssertionError` names the first differing update of each
    run, and each run that could not be finished.

    Args:
        schedules: One schedule, or a mapping from names to schedules.
        device: `"cpu"` or `"gpu"`. If either framework finds no such device, that is a
            `ScheduleError`, and nothing falls back to the CPU.
    """
    report = check(schedules, device=device)
    if not report.ok:
        raise AssertionError("\n".join(map(str, (*report.failures, *report.errors))))
