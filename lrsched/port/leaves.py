"""Which of torch's weights each leaf of the JAX model is made of.

A stock Optax optimizer works on leaves: its masks name them, and LAMB takes the norm of each. torch
can follow that only if `to_tree` does no more than rearrange numbers. How it does so is found by
passing numbered weights through it, and is written as plain data, so that torch needs no JAX.
"""

import functools
import math
from collections import Counter
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from lrsched.errors import ScheduleError
from lrsched.port.description import Call, Chain, Chains, chain_of
from lrsched.port.layout import Layout, by_path, for_few_calls, on_the_cpu
from lrsched.port.steps import BY_AXES, BY_SIZE


class Leaves:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._numbers = {name: i + 1 for i, name in enumerate(layout.shapes)}
        names, counts = {i: name for name, i in self._numbers.items()}, Counter[Any]()
        self.members: dict[str, list[str]] = {}  # By the leaf's path.
        for path, leaf in self._owners().items():
            one = leaf.ravel()[:1]
            found = (
                (one, [leaf.size])
                if (leaf.ravel() == one).all()
                else np.unique(leaf, return_counts=True)
            )
            counts.update(dict(zip(found[0].tolist(), found[1], strict=False)))
            self.members[path] = [names[i] for i in found[0].tolist() if i in names]
        sizes = Counter({i: math.prod(layout.shapes[name]) for i, name in names.items()})
        if counts != sizes:
            odd = (repr(name) for i, name in names.items() if counts[i] != sizes[i])
            raise ScheduleError(
                f"to_tree copies, pads, scales or offsets {next(odd, 'a weight')}, and Optax's "
                "decay and moments would not be torch's; let it only rearrange the weights, and "
                "hold a tied one once"
            )

    def _owners(self) -> dict[str, Any]:
        """For each number in each leaf, which weight it comes from."""
        shapes = self._layout.shapes
        return self._through({k: np.full(shapes[k], i, "f4") for k, i in self._numbers.items()})

    def _through(self, named: Any) -> dict[str, Any]:
        with on_the_cpu():
            tree = for_few_calls(self._layout.tree)(named)
        return {path: np.asarray(leaf) for path, leaf in by_path(tree).items()}

    def chains(self, call: Call, in_float32: Container[str] = ()) -> Chains:
        """What the Optax optimizer does to each of torch's weights, of which some are float32."""
        chains: dict[str, Chain] = {}
        for path, names in self.members.items():
            chain = chain_of(call, path, "float32" if names and names[0] in in_float32 else None)
            for name in (name for name in names if chains.setdefault(name, chain) != chain):
                raise ScheduleError(
                    f"{name!r} is split into leaves that tx treats differently, such as {path}, "
                    "and torch treats a weight as one; split it in the torch model too"
                )
        return {name: chains.get(name, ()) for name in self._layout.shapes}

    def pieces(self, chain: Chain, names: Sequence[str]) -> list[Any] | None:
        """The leaves of these weights, or None if this chain would do the same without them.

        A leaf is its path, its shape, its pieces, and its axes by length. A piece is the index of a
        weight in `names`, the box that it fills in the leaf, and the offset, sizes and strides of
        its numbers.
        """
        index, steps = {name: i for i, name in enumerate(names)}, {step.name for step in chain}
        own = {path: some for path, some in self.members.items() if some and some[0] in index}
        are_whole = len(own) == len(names) == sum(map(len, own.values()))
        if steps.isdisjoint(BY_AXES) and (are_whole or steps.isdisjoint(BY_SIZE)):
            return None
        leaves = []
        for path, some in own.items():
            shape, pieces = self._sources[path][0].shape, [self._piece(path, name) for name in some]
            indexed = [[index[name], *piece] for name, piece in zip(some, pieces, strict=True)]
            # As Optax sorts them. Which of two equal sides comes first may depend on the processor.
            leaves.append([path, shape, indexed, np.argsort(shape).tolist()])
        return leaves

    @functools.cached_property
    def _sources(self) -> dict[str, tuple[Any, Any]]:
        """For each number in each leaf, its weight and its place in that."""
        shapes = self._layout.shapes
        places = {k: np.arange(math.prod(s), dtype="i4").reshape(s) for k, s in shapes.items()}
        owners = self._owners()
        return {path: (owners[path], leaf) for path, leaf in self._through(places).items()}

    def _piece(self, path: str, name: str) -> list[Any]:
        owners, places = self._sources[path]
        inside, box = owners == self._numbers[name], []
        for axis in range(inside.ndim):
            along = np.flatnonzero(inside.any(tuple({*range(inside.ndim)} - {axis})))
            box.append((int(along[0]), int(along[-1]) + 1))
        within = tuple(slice(*ends) for ends in box)
        order = places[within].ravel()
        sizes, strides, rest = [], [], order
        while len(rest) > 1:  # The longest even run is the last axis.
            gaps = np.diff(rest)
            sizes.append(int(np.append(gaps != gaps[0], True).argmax()) + 1)
            strides.append(int(gaps[0]))
            rest = rest[:: sizes[-1]]
        rebuilt = order[:1]
        for size, stride in zip(sizes, strides, strict=True):
            rebuilt = (stride * np.arange(size)[:, None] + rebuilt).ravel()
        if (
            min(strides, default=1) < 0
            or not inside[within].all()
            or not np.array_equal(rebuilt, order)
        ):
            raise ScheduleError(
                f"to_tree flips or shuffles {name!r} into {path}, and this optimizer needs each "
                "leaf whole in torch; let it only transpose, reshape, split and stack that weight"
            )
        return [box, int(order[0]), sizes[::-1], strides[::-1]]
