"""What torch's step hooks need: a way past the compiler, and a hook on all optimizers."""

import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

# Calls a function outside torch.compile. If our hooks were traced, the position would become a
# constant of the graph, and each update would compile anew. Each caller has to spell out
# `torch.compiler.is_dynamo_compiling()` itself: Dynamo skips a frame that does not mention torch,
# and would then trace the frames below it.
untraced: Callable[..., Any] = torch.compiler.disable(  # type: ignore[no-untyped-call]
    lambda function, *args: function(*args)
)


class Searcher(Protocol):
    def is_owned(self) -> bool: ...
    def consider(self, stepping: Any) -> None: ...


class _Search:
    """Shows every optimizer that steps to the links that have seen no update yet.

    Accelerate swaps the user's optimizer for DeepSpeed's, and a wrapper may keep its inner one
    under any name. Both hold the same groups, so a link knows them when it sees them. The hook on
    all optimizers is removed as soon as the last link has seen an update.
    """

    def __init__(self) -> None:
        self._links: list[weakref.ref[Searcher]] = []
        self._hook: Any = None

    def begin(self, link: Searcher) -> None:
        self._links = [weakref.ref(one) for one in (*self._looking(), link)]
        self._hook = self._hook or register_optimizer_step_pre_hook(self._before_any_step)

    def end(self, link: Searcher) -> None:
        self._links = [weakref.ref(other) for other in self._looking() if other is not link]
        if self._hook and not self._links:
            self._hook.remove()
            self._hook = None

    def _looking(self) -> list[Searcher]:
        return [link for ref in self._links if (link := ref()) and link.is_owned()]

    def _before_any_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            untraced(self._before_any_step, optimizer, args, kwargs)
            return
        for link in self._looking():
            link.consider(optimizer)


search = _Search()
