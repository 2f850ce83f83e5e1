"""Pickles of a scheduler from commit 45318d0, which hold its internal objects.

They name `Clock`, `Assignment` and `Binding`, and fill those with the attributes of that time. They
also name a module that is gone, `request`, and this file stands in for it.
"""

import sys
from types import SimpleNamespace
from typing import Any

from lrsched.state import State

sys.modules[f"{__package__}.request"] = sys.modules[__name__]


class Request:
    pass


class _Maker:
    def __init__(self, function: None, made: object) -> None:
        pass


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
