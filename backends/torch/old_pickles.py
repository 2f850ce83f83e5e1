"""Pickles of a scheduler from commit 45318d0, which hold its internal objects.

They name four classes that are gone, in two modules that are gone, and this file stands in for
those. They also name `Clock` and `Assignment`, and fill them with the attributes of that time.
"""

import sys
from types import SimpleNamespace
from typing import Any

from lrsched.state import State


class Binding:
    def __init__(self, *arguments: object) -> None:
        pass


class Request(Binding):
    pass


class _Maker(Binding):
    pass


for _name in ("binding", "request"):
    sys.modules[f"{__package__}.{_name}"] = sys.modules[__name__]


def upgraded(data: dict[str, Any]) -> dict[str, Any]:
    """What `TorchScheduler.__getstate__` gives today, from what it gave then or gives today."""
    if "_binding" not in data:
        return data
    rest = dict(data)
    optimizer, request = rest.pop("optimizer"), rest.pop("_request")
    current, old = rest.pop("_binding").assignment, SimpleNamespace(**vars(rest.pop("_clock")))
    mode = "calls" if old.counts_calls else "watching" if old.observed else "blind"
    debt = (
        "none" if old.counts_calls else "due" if old.pending else "prepaid" if old._owed else "none"
    )
    start = "placed" if old.placed else "restored" if old.restored else "running"
    del rest["_ready"], rest["_on_cuda"]
    return {
        "optimizer": optimizer,
        "state": State(old.position, current.plan, bases=current.bases).to_data(),
        "groups": [current.built, current.doubt, ()],
        "request": [isinstance(request.source, _Maker), request.scales],
        "options": [not old.counts_calls, rest.pop("_allow_change"), rest.pop("_was_restored")],
        "clock": [old.position, mode, debt, start, old.early, old._missed_at],
        "attached": rest.pop("_hooks"),
        "settled": False,
        "advice": [rest.pop("_warned") | old._warned, old._only_trainers],
        "attributes": rest,
    }
