"""A stock Optax optimizer beside a torch one that does the same, and moving state between them.

The two sides' chains have the same steps, and each step says where its own framework keeps its
arrays. So a hand-over walks both chains, and passes each array through the layout.
"""

import json
import sys
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lrsched.backends.optax import counters
from lrsched.backends.optax.opt_state import on_host, parts
from lrsched.errors import ScheduleError
from lrsched.ir.schedule import Schedule
from lrsched.numeric.limits import LAST_COUNT
from lrsched.port.description import INJECT, SLOTS, Call, TorchGroup, TorchState, rate_of
from lrsched.port.differences import differences
from lrsched.port.layout import Layout, by_path, restructured
from lrsched.port.leaves import Leaves
from lrsched.port.optax_reader import Reader
from lrsched.port.translation import chains_of
from lrsched.port.trial import confirm
from lrsched.steering import Steering

_PER_LEAF = "scale_by_factored_rms"  # Its arrays have other shapes than the weights.


class Pairing:
    def __init__(
        self,
        layout: Layout,
        groups: Sequence[TorchGroup],
        max_norm: float | None,
        reader: Reader,
        in_float32: Container[str],
    ) -> None:
        self._layout, self._reader = layout, reader
        self.call, self._leaves = reader.call(layout.abstract), Leaves(layout)
        self._check_masks(_unboxed(layout.abstract))
        self._theirs = self._leaves.chains(self.call, in_float32)
        self._ours = chains_of(groups, list(layout.shapes), max_norm)
        if found := differences(self._ours, self._theirs, reader.total or LAST_COUNT):
            raise ScheduleError(
                "the torch optimizer and tx differ, so a run would change when it is handed over:"
                + "".join(f"\n- {one}" for one in found)
                + "\nMend these, or leave tx out and use the twin's own. Updates from total= on "
                "are not compared"
            )
        for group in (group for group in groups if group.trained):
            chain = self._ours[group.trained[0]]
            if any(len(step.slots) < len(SLOTS[step.name]) for step in chain):
                raise ScheduleError(
                    f"torch's {group.kind} keeps other numbers than tx does, so its state cannot "
                    "go there; leave tx out, and use the twin's own"
                )
            pieces = json.dumps(self._leaves.pieces(chain, group.names))
            if group.options.get("leaves", pieces) != pieces:
                raise ScheduleError(
                    "the torch optimizer was built for another layout; pass the to_tree and "
                    "from_tree that Twin.from_optax got"
                )
        confirm(reader, layout.abstract)
        self.steered = all(
            rate_of(chain).cuts
            == sum(step.cuts for step in chain)
            == isinstance(rate_of(self._ours[name]).options["step_size"], Schedule)
            for name, chain in self._theirs.items()
            if chain
        )

    def check_cut(self, multiplier: float) -> None:
        if multiplier != 1 and not self.steered:
            raise ScheduleError(
                f"the rate has been rescaled by {multiplier:g}. In torch that holds for every "
                "scheduled group, and tx does not steer just those; build each as in "
                "steered(optax.adamw, schedule)"
            )

    def _check_masks(self, params: Any) -> None:
        """A mask that goes by paths may give another answer for another kind of pytree."""
        if len({jax.tree.structure(params), jax.tree.structure(self._layout.abstract)}) == 1:
            return
        try:
            other = self._reader.call(params)
        except (ValueError, AttributeError):  # Then tx cannot have been given that kind.
            return
        if other != self.call:
            raise ScheduleError(
                "the masks or labels of tx depend on the kind of pytree. Let to_tree return, and "
                "pass as params, the kind that tx.update gets. nnx.Optimizer gives it a State of "
                "plain arrays, as nnx.as_pure does, and not of variables"
            )

    def _check_position(self, position: int) -> None:
        if (total := self._reader.total) and position > total:
            raise ScheduleError(
                f"the run is at update {position}, and the schedule was read only up to "
                f"total={total}; raise that"
            )

    def _arrays(self) -> Iterator[tuple[str, str, str, str, bool]]:
        """Each array's leaf, weight and two places, and whether torch keeps it for the leaf."""
        for path, names in self._leaves.members.items():
            for name in names:
                both = (self._theirs[name], self._ours[name])
                keeping = ([step for step in chain if SLOTS[step.name]] for chain in both)
                for theirs, ours in zip(*keeping, strict=True):
                    for slot, key in ours.slots.items():
                        if theirs.name != _PER_LEAF:
                            yield path, name, theirs.slots[slot], key, False
                        elif name == names[0]:
                            yield path, name, theirs.slots[slot], key + path, True

    def _counts(self, name: str, flat: Mapping[str, Any]) -> set[str]:
        """Where Optax counts this weight's updates for a bias correction or the like."""
        places = (step.slots["count"] for step in self._theirs[name] if SLOTS[step.name])
        return {place for place in places if place in flat}

    def state_from(
        self, params: Any, states: Mapping[str, TorchState], position: int, steering: Steering
    ) -> Any:
        """torch's state as that of `tx`."""
        self.check_cut(steering.multiplier)
        self._check_position(position)
        fresh, weights = self._reader.tx.init(params), self._layout.named(params)
        flat, counts = by_path(fresh), dict[str, int]()
        moving: dict[str, tuple[dict[str, Any], set[str]]] = {}
        for path, name, place, key, is_leafs in self._arrays():
            if (array := states[name].slots.get(key)) is None:
                continue
            if is_leafs:
                flat[place + path] = array.astype(flat[place + path].dtype)
            else:
                named, paths = moving.setdefault(place, ({}, set()))
                named[name] = array
                paths.add(path)
        for place, (named, paths) in moving.items():
            tree = by_path(self._layout.tree(jax.tree.map(jnp.zeros_like, weights) | named))
            flat |= {place + path: tree[path].astype(flat[place + path].dtype) for path in paths}
        for name, (steps, _) in states.items():
            for place in self._counts(name, flat):
                if counts.setdefault(place, steps) != steps:
                    raise ScheduleError(
                        f"{name!r} has had {steps} updates and another weight {counts[place]}, and "
                        "tx has one count for both; leave tx out, and use the twin's own"
                    )
        for at, _ in _injections(self.call):
            counts[f"{at}/count"] = position
        if self.call.name == "MultiSteps":
            counts["/gradient_step"] = position
        flat |= {place: jnp.full_like(flat[place], count) for place, count in counts.items()}
        state = jax.tree.unflatten(jax.tree.structure(fresh), flat.values())
        state = counters.seek(state, position) if _has_position(state) else state
        return counters.with_steering(state, steering)

    def read_state(self, params: Any, opt_state: Any) -> tuple[Any, int | None, Steering | None]:
        """Each weight's state for torch, the position if `opt_state` shows it, and the steering."""
        like = self._layout.abstract
        self._check_masks(params)
        if isinstance(opt_state, Mapping) and "opt_state" in opt_state:  # As from nnx.state.
            opt_state = opt_state["opt_state"]
        state = restructured(opt_state, jax.eval_shape(self._reader.tx.init, like), "opt_state")
        flat, steering = by_path(state), counters.steering_of(parts(state))
        self.check_cut(steering.multiplier if steering else 1)
        self._check_injected(flat)
        counts = {
            name: {int(on_host(flat[place])[0]) for place in self._counts(name, flat)}
            for name, chain in self._theirs.items()
            if chain
        }
        if any(len(some) > 1 for some in counts.values()):
            raise ScheduleError(
                "opt_state counts one weight's updates twice, and the counts differ"
            )
        position = max(set().union(*counts.values()), default=None)
        position = counters.position(state) if _has_position(state) else position
        self._check_position(position or 0)
        slots: dict[str, dict[str, Any]] = {name: {} for name in counts}
        named: dict[str, Any] = {}
        for path, name, place, key, is_leafs in self._arrays():
            if not is_leafs and place not in named:
                leaves = [
                    flat[place + at] if place + at in flat else np.zeros(leaf.shape, "f2")
                    for at, leaf in by_path(like).items()
                ]
                tree = jax.tree.unflatten(jax.tree.structure(like), leaves)
                named[place] = self._layout.named(tree)
            slots[name][key] = flat[place + path] if is_leafs else named[place][name]
        # Without any count, the rule needs none, and only must not take the state for empty.
        steps = {k: max(v, default=1 if position is None else position) for k, v in counts.items()}
        return {name: TorchState(steps[name], slots[name]) for name in slots}, position, steering

    def _check_injected(self, flat: Mapping[str, Any]) -> None:
        """A loop may write a number of `inject_hyperparams` by hand."""
        for at, options in _injections(self.call):
            for name, read in options["hyperparams"].items():
                held = on_host(flat[f"{at}/hyperparams/{name}"])[0]
                if isinstance(read, int | float) and not np.isclose(held, read, 1e-7, 0):
                    raise ScheduleError(
                        f"opt_state holds {name}={float(held):g}, and tx was built with {read:g}; "
                        "build tx with the value that the run has now"
                    )


def _unboxed(tree: Any) -> Any:
    """The tree with plain arrays in the place of Flax's variables."""
    box = getattr(sys.modules.get("flax.nnx"), "Variable", ())
    return jax.tree.map(
        lambda one: jax.tree.leaves(one)[0], tree, is_leaf=lambda one: isinstance(one, box)
    )


def _has_position(opt_state: Any) -> bool:
    return any(part.counter for part in parts(opt_state))


def _injections(call: Call, at: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    if call.name == INJECT:
        yield at, call.options
    for path, inner in call.inner:
        yield from _injections(inner, at + path)
