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
    """Run curves, step semantics, resume, steering and a hand-over of weights, and report.

    Args:
        schedules: One schedule, or several by name. By default, the built-in catalogue.
        device: "cpu" or "gpu". A missing device is a `ScheduleError`.
        to_torch: Stands in for `lrsched.to_torch`, to check a wrapper of your own. It is called
            as `to_torch(schedule, optimizer, position=k)`.
        to_optax: The same for `lrsched.to_optax`, called as `to_optax(schedule)`.
        progress: Called with the schedule under way, and the share of all that is done.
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
        warnings.simplefilter("ignore", ScheduleWarning)  # Some loops here miscount on purpose.
        for done, (name, schedule) in enumerate(named.items()):
            advance(done, name, 0)
            rate = (to_optax or lrsched.to_optax)(schedule)
            tick = functools.partial(advance, done, name)
            checks = Checks(name, schedule, to_torch or lrsched.to_torch, rate, devices.torch, tick)
            results += checks.run()
    return Report(device, devices.names, devices.versions, tuple(results))


def assert_parity(schedules: Schedule | Mapping[str, Schedule], *, device: str = "cpu") -> None:
    """For your own tests: an `AssertionError` names the first differing update of each run."""
    report = check(schedules, device=device)
    if not report.ok:
        raise AssertionError("\n".join(map(str, (*report.failures, *report.errors))))
