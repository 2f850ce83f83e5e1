"""Finding and replacing the parts of an `opt_state`, and moving their numbers to and from the host.

An `opt_state` is a nest of named tuples, one for each transformation, and each is called a part
here. Many have a field `count`, but only some of those are the position of a schedule: Adam's is
not. So the tree is walked, and the table `COUNTERS` says which kinds of part hold such a counter.

A part is known by the name of its class, as Optax does not export them all and older releases lack
some. `nnx.state` and a checkpoint that is restored without a template give plain mappings, which
are known by their keys.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from numpy.typing import NDArray

STEERABLE = "SteerableState"
_ONLY_A_COUNT = "ScaleByScheduleState"


class Counter(NamedTuple):
    """The field that a schedule is read at, and its value before the first update."""

    field: str = "count"
    first: int = 0
    # The optimizer also uses it for itself. Under inject_hyperparams, no schedule is read at it.
    shared: bool = False


COUNTERS = {
    **dict.fromkeys(
        (
            _ONLY_A_COUNT,
            "WrappedScheduleState",
            "WeightDecaySchedule",
            "InjectHyperparamsState",
            STEERABLE,
        ),
        Counter(),
    ),
    "ScaleByAdemamixState": Counter("count_m2"),
    "ScaleBySimplifiedAdEMAMixState": Counter("t"),
    "ScheduleFreeState": Counter("step_count", first=1, shared=True),
    **dict.fromkeys(
        ("ProdigyState", "DAdaptAdamWState", "MadgradState", "MomoState", "MomoAdamState"),
        Counter(shared=True),
    ),
}
# To recognise a part that has become a mapping: the keys that only this kind has together. Kinds
# that are treated alike share a row.
_MARKS = {
    STEERABLE: {"count", "multiplier", "best"},
    "ScaleByAdemamixState": {"count", "count_m2"},
    "ScaleBySimplifiedAdEMAMixState": {"t", "m", "n"},
    "ScheduleFreeState": {"step_count", "weight_sum"},
    "ProdigyState": {"count", "estim_lr"},
    "MadgradState": {"count", "grad_sum_sq"},
    "MomoState": {"count", "barf"},
    "ScaleByAdamState": {"count", "mu", "nu"},
    "InjectStatefulHyperparamsState": {"hyperparams", "hyperparams_states"},
    "MultiStepsState": {"mini_step", "gradient_step"},
    "ApplyIfFiniteState": {"notfinite_count", "last_finite"},
    "ApplyEvery": {"count", "grad_acc"},
    "LookaheadState": {"fast_state", "steps_since_sync"},
    "ReduceLROnPlateauState": {"scale", "plateau_count"},
}


@dataclass(frozen=True, eq=False)
class Part:
    """One transformation's state. `kind` is its class's name, and `outer` the part around it."""

    kind: str
    fields: Mapping[str, Any]
    outer: "Part | None"
    name: str | None = None  # Of the hyperparameter, if inject_hyperparams holds this part for one.

    def enclosing(self) -> Iterator["Part"]:
        """The parts around this one, from the inside out."""
        if self.outer:
            yield self.outer
            yield from self.outer.enclosing()

    @property
    def counter(self) -> Counter | None:
        counter = COUNTERS.get(self.kind)
        injected = (one.fields.get("hyperparams", ()) for one in self.enclosing())
        if counter and counter.shared and any("learning_rate" in names for names in injected):
            return None  # Its optimizer is handed the rate as a number.
        return counter


_KindOf: TypeAlias = Callable[[Any], str | None]


def parts(tree: object) -> list[Part]:
    """All the parts, outermost first."""
    return list(_parts(tree, _reading(tree), None, None))


def _parts(tree: object, kind_of: _KindOf, outer: Part | None, name: str | None) -> Iterator[Part]:
    for node in jax.tree.leaves(tree, is_leaf=lambda node: bool(kind_of(node))):
        if kind := kind_of(node):
            yield (part := Part(kind, _fields(node), outer, name))
            for key, field in part.fields.items():
                named = field.items() if key == "hyperparams_states" else [(None, field)]
                for hyperparameter, inner in named:
                    yield from _parts(inner, kind_of, part, hyperparameter)


def replaced(tree: Any, changes: Callable[[Part], Mapping[str, Any]]) -> Any:
    """The tree with `changes(part)` as new values for each part's fields."""
    kind_of = _reading(tree)

    def within(inner: Any, outer: Part | None) -> Any:
        return jax.tree.map(
            lambda node: changed(node, outer), inner, is_leaf=lambda node: bool(kind_of(node))
        )

    def changed(node: Any, outer: Part | None) -> Any:
        if not (kind := kind_of(node)):
            return node
        new = changes(part := Part(kind, _fields(node), outer))
        fields = {k: new[k] if k in new else within(old, part) for k, old in part.fields.items()}
        return node._replace(**fields) if _class_name(node) else type(node)(fields)

    return within(tree, None)


def _fields(node: Any) -> Mapping[str, Any]:
    return dict(node) if isinstance(node, Mapping) else dict(node._asdict())


def _reading(tree: object) -> _KindOf:
    """How to recognise this tree's parts: by their classes, or if it has none, by their keys.

    In a tree that has kept its classes, a mapping is the user's own, such as the weights.
    """
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: bool(_class_name(node)))
    return _class_name if any(map(_class_name, nodes)) else _kind_by_keys


def _class_name(node: object) -> str | None:
    return type(node).__name__ if isinstance(node, tuple) and hasattr(node, "_asdict") else None


def _kind_by_keys(node: object) -> str | None:
    if not isinstance(node, Mapping):
        return None
    keys = set(node)
    kinds = [_ONLY_A_COUNT] if keys == {"count"} else [k for k in _MARKS if _MARKS[k] <= keys]
    if kinds and (counter := COUNTERS.get(kinds[0])):
        # A weight may be called `count` too, but only a counter is one int32 array.
        types = [getattr(leaf, "dtype", None) for leaf in jax.tree.leaves(node[counter.field])]
        if types != [np.int32]:
            return None
    return kinds[0] if kinds else None


def is_traced(field: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(field))


def on_host(field: object) -> NDArray[Any]:
    """The distinct values that this process can read. Under pmap there is one for each device."""
    [leaf] = jax.tree.leaves(field)  # Flax wraps an array in a variable.
    if isinstance(leaf, jax.Array):
        leaf = np.concatenate([jax.device_get(one.data).ravel() for one in leaf.addressable_shards])
    return np.unique(leaf)


def filled(field: object, value: Any) -> Any:
    """The field with this value. It keeps its type and place, so no step is compiled anew."""

    def like(old: Any) -> Any:
        if is_traced((old, value)):
            return jax.numpy.full_like(old, value)
        if not isinstance(old, jax.Array):
            return old * 0 + value
        new: Any = (
            value if old.weak_type and not old.shape else np.full(old.shape, value, old.dtype)
        )
        if not old.committed:
            return jax.device_put(new)
        shards = [
            jax.device_put(new[one.index] if old.shape else new, one.data.sharding)
            for one in old.addressable_shards
        ]
        return jax.make_array_from_single_device_arrays(old.shape, old.sharding, shards)

    return jax.tree.map(like, field)
