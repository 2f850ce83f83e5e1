"""The two optimizers that `compare` is given: building them, reading them, and running them."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch

from lrsched.errors import ScheduleError, ScheduleWarning, shown
from lrsched.ir.nodes import is_list
from lrsched.parity.probing import probed
from lrsched.port.description import Chains
from lrsched.port.differences import Mismatch, differences
from lrsched.port.groups import check_classes, read_groups
from lrsched.port.layout import FromTree, Layout, ToTree
from lrsched.port.leaves import Leaves
from lrsched.port.optax_reader import Reader
from lrsched.port.rules import rule_of
from lrsched.port.schedulers import Schedulers
from lrsched.port.transformation import Transformation
from lrsched.port.translation import OURS, chains_of
from lrsched.port.trial import ROUNDING, Arrays, Trial, Weights, have_parted, in_numpy

_SHAPES = ((12, 8), (8,), (6, 10))  # Muon treats tall and wide matrices apart.
_EXACT = 1e-10
_CLIPPING = 1e-5  # Over `max_norm`, it bounds what comes of the 1e-6 that torch adds to a norm.
_BFLOAT16 = 2e-2  # One rounding that falls the other way moves a step of torch's Muon this far.


class Pair:
    def __init__(
        self,
        make_torch: Callable[[Any], Any],
        tx: Any,
        updates: int,
        weights: Any,
        max_norm: float | None,
        to_tree: ToTree,
        from_tree: FromTree,
    ) -> None:
        if not callable(make_torch):
            raise ScheduleError(
                f"make_torch={shown(make_torch)} cannot be called; give a function such as "
                "lambda params: torch.optim.AdamW(params, lr=1e-3)"
            )
        self._reader, self._updates = Reader(tx, updates), updates
        if weights is None:
            weights = list(map(np.random.default_rng(0).standard_normal, _SHAPES))
        leaves = jax.tree.leaves(weights)
        if not leaves or not all(0 not in getattr(leaf, "shape", [0]) for leaf in leaves):
            raise ScheduleError(
                f"weights={shown(weights)} is no list or mapping of arrays with values; give one "
                "such as dict(model.named_parameters())"
            )
        self._given = self._layout = Layout.of_leaves(weights)
        if to_tree or from_tree:
            self._layout = Layout(self._given.shapes, self._given.firsts, to_tree, from_tree)
        self._frozen = [
            isinstance(one, torch.nn.Parameter) and not one.requires_grad for one in leaves
        ]
        self._keys = list(weights) if type(weights) is dict else None  # JAX would sort them.
        self._start = list(map(in_numpy, leaves))
        self._make_torch, self._max_norm = make_torch, max_norm
        self._trial = Trial(self._layout, tx, max_norm)

    def compared(self, tolerance: float) -> tuple[Any, ...]:
        """The fields of a `Comparison`, from `first` on."""
        weights, optimizers, schedulers = self._built(self._start)
        found: list[Mismatch] = []
        try:
            ours = self._torch_chains(weights, optimizers, schedulers)
            found, unread = differences(ours, self._optax_chains(), self._updates), None
        except ScheduleError as error:
            unread = str(error).partition(". ")[0].partition("; ")[0]
        slack = self._slack(optimizers, read_alike=not (found or unread))
        first, largest, kept = self._run(weights, optimizers + schedulers, slack, tolerance)
        if kept:
            # They are two ways to write one rule, unless the run fell short of a clipping's limit.
            found = [one for one in found if one.cause not in ("rule", "schedule", "sign")]
            found = [one for one in found if one.cause == "clipping" or _EXACT not in kept]
        if unread and first is not None:
            found = probed(self._experiment, list(weights))
        return first, largest, tuple(found), unread

    def _slack(self, optimizers: Any, read_alike: bool) -> float:
        """How far the two may part, as a share of the way that the weights have moved."""
        if read_alike:
            is_muon = any(isinstance(one, torch.optim.Muon) for one in optimizers)
            return _BFLOAT16 if is_muon else ROUNDING
        return max(min(ROUNDING, _CLIPPING / self._max_norm) if self._max_norm else 0, _EXACT)

    def _run(
        self, weights: Any, steppers: Any, slack: float, tolerance: float
    ) -> tuple[int | None, float, set[float]]:
        """Where they first part, the largest gap, and the shares that moving weights kept to."""
        first, gaps, shares = None, [], {_EXACT, slack}
        run = self._trial.run(weights, steppers, self._trial.gradients(self._updates))
        for k, now in enumerate(run):
            gaps.append(np.max([abs(a - b).max() for a, b in zip(*now[:2], strict=True)]))
            shares = {share for share in shares if not have_parted(self._start, now, share)}
            size = max(1, *(abs(a).max() for a in now.in_torch))
            # With `not`, a NaN or an infinite weight counts as a difference too.
            if first is None and not shares and not gaps[-1] <= tolerance * size < np.inf:
                first = k
        stood_still = all(map(np.array_equal, self._start, now.in_torch))
        return first, float(np.max(gaps)), set() if stood_still else shares

    def _torch_chains(self, weights: Any, optimizers: Any, schedulers: Any) -> Chains:
        check_classes(optimizers)
        scheduled = Schedulers(schedulers, optimizers, self._updates, None).tracks()
        groups = read_groups(weights, optimizers, scheduled)
        for group in (group for group in groups if group.kind != OURS):
            rule_of(group)
        return chains_of(groups, list(weights), self._max_norm)

    def _optax_chains(self) -> Chains:
        twin = getattr(self._reader.tx.update, "__self__", None)
        if not isinstance(twin, Transformation):
            call = self._reader.call(self._layout.abstract)
            return Leaves(self._layout).chains(call, in_float32=self._layout.shapes)
        if twin.layout.shapes != self._layout.shapes:
            raise ScheduleError("weights are not those that the twin has in torch")
        return chains_of(twin.groups, list(twin.layout.shapes), twin.max_norm)

    def _experiment(self, start: float, size: float) -> Iterator[Weights]:
        """A run in which each update begins with all weights at `start`, under scaled gradients."""
        gradients = ([size * one for one in each] for each in self._trial.gradients(self._updates))
        # Our scheduler's warnings would come again with each experiment.
        with warnings.catch_warnings(action="ignore", category=ScheduleWarning):
            weights, *steppers = self._built([np.full_like(one, start) for one in self._start])
            yield from self._trial.run(weights, steppers[0] + steppers[1], gradients, rewind=True)

    def _built(self, start: Arrays) -> tuple[Any, list[Any], list[Any]]:
        """New weights by their names, and the optimizers and schedulers that train them."""
        each = zip(start, self._frozen, strict=True)
        tensors = (torch.nn.Parameter(torch.tensor(one), not frozen) for one, frozen in each)
        weights: Any = dict(zip(self._layout.shapes, tensors, strict=True))
        tree = self._given.tree(weights)
        try:
            made = self._make_torch({key: tree[key] for key in self._keys} if self._keys else tree)
            made = list(_flat(made))
        except Exception as error:
            shapes = [one.shape for one in start]
            error.add_note(f"compare gave it weights of shapes {shown(shapes)}; weights= sets them")
            raise
        optimizers = [one for one in made if hasattr(one, "param_groups")]
        held = {id(w) for one in optimizers for group in one.param_groups for w in group["params"]}
        is_of_these = held and held <= set(map(id, weights.values()))
        if not (is_of_these and all(hasattr(one, "step") for one in made)):
            raise ScheduleError(
                f"make_torch gave {shown(made)}; it must return a new optimizer of the parameters "
                "that it is given, or that and its scheduler"
            )
        return weights, optimizers, [one for one in made if one not in optimizers]


def _flat(made: Any) -> Iterator[Any]:
    if is_list(made):
        for one in made:
            yield from _flat(one)
    elif made is not None:
        yield made
