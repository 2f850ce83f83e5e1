"""Finding and replacing the parts of an `opt_state`, and moving their numbers to and from the host.

A part is known by the name of its class, as Optax does not export them all and older releases lack
some. `nnx.state` and a checkpoint that is restored without a template give plain mappings, which
are known by their keys.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

STEERABLE = "SteerableState"
_ONLY_A_COUNT = "ScaleByScheduleState"


class Counter(NamedTuple):
    """The field that a schedule is read at, and its value before the first update."""

    field: str = "count"
    first: int = 0
    # The optimizer uses it for more, so it is a schedule's only if the rate can be a schedule.
    shared: bool = False


COUNTERS = {
    _ONLY_A_COUNT: Counter(),
    "WrappedScheduleState": Counter(),
    "WeightDecaySchedule": Counter(),
    "InjectHyperparamsState": Counter(),
    STEERABLE: Counter(),
    "ScaleByAdemamixState": Counter("count_m2"),
    "ScaleBySimplifiedAdEMAMixState": Counter("t"),
    "ScheduleFreeState": Counter("step_count", first=1, shared=True),
    **dict.fromkeys(
        ("ProdigyState", "DAdaptAdamWState", "MadgradState", "MomoState", "MomoAdamState"),
        Counter(shared=True),
    ),
}
# Keys that only this kind of part has together. Kinds that are treated alike share a row.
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


class Part(NamedTuple):
    kind: str
    fields: Mapping[str, Any]
    path: tuple[str, ...]  # The names of the fields that lead to it.
    has_numeric_rate: bool  # It lies inside an inject_hyperparams that supplies the rate.

    @property
    def counter(self) -> Counter | None:
        counter = COUNTERS.get(self.kind)
        return None if counter and counter.shared and self.has_numeric_rate else counter


def parts(tree: object) -> list[Part]:
    """Every named tuple, and every mapping that stands for a known one, outermost first."""
    found: list[Part] = []
    replaced(tree, found.append)
    return found


def replaced(
    tree: Any,
    changes: Callable[[Part], Mapping[str, Any] | None],
    path: tuple[str, ...] = (),
    injected: bool = False,
) -> Any:
    """The tree with `changes(part)` as new values for each part's fields."""
    keyed, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda node: bool(_kind(node)))
    nodes = [
        _changed(node, kind, changes, (*path, *map(_name, keys)), injected)
        if (kind := _kind(node))
        else node
        for keys, node in keyed
    ]
    same = all(new is old for new, (_, old) in zip(nodes, keyed, strict=True))
    return tree if same else jax.tree.unflatten(structure, nodes)


def _changed(node: Any, kind: str, changes: Any, path: tuple[str, ...], injected: bool) -> Any:
    is_tuple = not isinstance(node, Mapping)
    part = Part(kind, node._asdict() if is_tuple else dict(node), path, injected)
    new, inside = changes(part) or {}, _injects_the_rate(part)
    fields = {
        key: new[key] if key in new else replaced(old, changes, (*path, key), inside)
        for key, old in part.fields.items()
    }
    if all(fields[key] is old for key, old in part.fields.items()):
        return node
    return node._replace(**fields) if is_tuple else type(node)(fields)


def _name(key: object) -> str:
    return jax.tree_util.keystr((key,), simple=True)


def _kind(node: Any) -> str | None:
    if isinstance(node, tuple):
        return type(node).__name__ if hasattr(node, "_asdict") else None
    if not isinstance(node, Mapping):
        return None
    keys = set(node)
    kinds = [_ONLY_A_COUNT] if keys == {"count"} else [k for k in _MARKS if _MARKS[k] <= keys]
    if kinds and (counter := COUNTERS.get(kinds[0])):
        # Weights may have any name, but are not integers.
        counts = jax.tree.leaves(node[counter.field])
        if len(counts) != 1 or not np.issubdtype(jax.numpy.result_type(counts[0]), np.integer):
            return None
    return kinds[0] if kinds else None


def _injects_the_rate(part: Part) -> bool:
    injects = part.kind.startswith("Inject") and "learning_rate" in part.fields.get(
        "hyperparams", ()
    )
    return injects or part.has_numeric_rate


def array(field: object) -> Any:
    """A field's one array. Flax wraps it in a variable."""
    [leaf] = jax.tree.leaves(field)
    return leaf


def is_traced(field: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(field))


def on_host(field: object) -> NDArray[Any]:
    """The distinct values that this process can read. Under pmap there is one for each device."""
    leaf = array(field)
    if isinstance(leaf, jax.Array):
        leaf = np.concatenate([jax.device_get(one.data).ravel() for one in leaf.addressable_shards])
    return np.unique(leaf)


def filled(field: object, value: int) -> Any:
    """The field with this value. It keeps its type and place, so no step is compiled anew."""

    def like(old: Any) -> Any:
        if isinstance(old, jax.core.Tracer):
            return jax.numpy.full_like(old, value)
        if not isinstance(old, jax.Array):
            return old * 0 + value
        new = np.full(old.shape, value, old.dtype)
        if not old.committed:
            return jax.device_put(new)
        shards = [
            jax.device_put(new[one.index], one.data.sharding) for one in old.addressable_shards
        ]
        return jax.make_array_from_single_device_arrays(old.shape, old.sharding, shards)

    return jax.tree.map(like, field)
