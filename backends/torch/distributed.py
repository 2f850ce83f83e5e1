"""Making the same edit on every process of `torch.distributed`.

The processes exchange their calls through the group's store. Unlike a collective, that needs no
device, cannot pair up with another rank's gradients, and lets a lone caller raise a clear error.
"""

import contextlib
import itertools
import json
from typing import Any

import torch.distributed as dist

from lrsched.errors import ScheduleError

_rounds = itertools.count()
_KEYS = ("calls", "arrivals", "outcome")


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def gathered(call: str, value: float = 0.0) -> list[float]:
    """Each process's `value`, once all of them have made this same `call`."""
    if count() == 1:
        return [value]
    world: Any = dist.group.WORLD
    store, size = world.get_group_store(), world.size()
    # A round that has an outcome already is one in which the others timed out.
    n = next(n for n in _rounds if not store.check([f"lrsched/{n}/outcome"]))
    calls, arrivals, outcome = (f"lrsched/{n}/{key}" for key in _KEYS)
    store.append(calls, json.dumps([world.rank(), call, value]) + "\n")
    if store.add(arrivals, 1) == size:
        store.compare_set(outcome, "", store.get(calls))
        for key in _KEYS:  # All have finished the round before this one.
            store.delete_key(f"lrsched/{n - 1}/{key}")
    with contextlib.suppress(RuntimeError):  # Give up before another rank's collective does.
        store.wait([outcome], 0.9 * store.timeout)
    came = sorted(map(json.loads, store.compare_set(outcome, "", "\n").strip().splitlines()))
    if not came or (others := {theirs for _, theirs, _ in came} - {call}):
        fault = f"another called {min(others)}" if came else "not all others did in time"
        raise ScheduleError(
            f"rank {world.rank()} called {call}, and {fault}. Make the same call on every process, "
            "or pass sync=False if each has a run of its own"
        )
    return [theirs for _, _, theirs in came]
