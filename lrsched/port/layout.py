"""Between torch's named weights and the pytree that the JAX model has.

A twin's own rules must see torch's layout, as Muon and Adafactor depend on a weight's shape. The
user's `to_tree` maps weights from that layout to the model's. Gradients go the other way, and by
the chain rule they go through the transpose of that map, which `jax.vjp` gives. That one idea
covers a transposed kernel, a fused weight that is split, and a tied weight that stands in the tree
twice, whose gradients must be added.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from lrsched.errors import ScheduleError, shown

Named: TypeAlias = dict[str, jax.Array]
ToTree: TypeAlias = Callable[[Named], Any] | None
FromTree: TypeAlias = Callable[[Any], Mapping[str, Any]] | None


def for_few_calls(function: Callable[..., Any], **options: object) -> Any:
    """The function, compiled as one program and in little time."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0, **options})


def on_the_cpu() -> Any:
    """A context for trials with copies of the weights, which a device may have no room for."""
    return jax.default_device(jax.local_devices(backend="cpu")[0])


class Layout:
    """`shapes` has each weight once. `firsts` gives, for every name, the one that it has there."""

    def __init__(
        self,
        shapes: Mapping[str, Any],
        firsts: Mapping[str, str],
        to_tree: ToTree,
        from_tree: FromTree,
    ) -> None:
        self.shapes, self.firsts = {name: tuple(one) for name, one in shapes.items()}, firsts
        if (to_tree is None) != (from_tree is None):
            raise ScheduleError("to_tree and from_tree undo each other; give both or neither")
        self._to_tree, self._from_tree = to_tree or dict, from_tree or (lambda tree: tree)
        if to_tree:
            self._check_functions()

    @classmethod
    def of_leaves(cls, tree: Any) -> "Layout":
        """The layout in which each leaf of this pytree is a weight."""
        leaves, structure = jax.tree.flatten_with_path(tree)
        is_flat = isinstance(tree, Mapping) and all(len(path) == 1 for path, _ in leaves)
        shapes = {
            str(path[0].key) if is_flat else f"weights{jax.tree_util.keystr(path)}": leaf.shape
            for path, leaf in leaves
        }
        layout = cls(shapes, {name: name for name in shapes}, None, None)
        layout._to_tree = lambda named: jax.tree.unflatten(structure, named.values())
        layout._from_tree = lambda tree: dict(zip(shapes, jax.tree.leaves(tree), strict=True))
        return layout

    @functools.cached_property
    def abstract(self) -> Any:
        """The model's pytree, with only the shapes of its leaves."""
        like = {name: jax.ShapeDtypeStruct(shape, "f4") for name, shape in self.shapes.items()}
        return jax.eval_shape(self.tree, like)

    def tree(self, weights: Named) -> Any:
        return self._to_tree({name: weights[first] for name, first in self.firsts.items()})

    def named(self, tree: Any) -> Named:
        """Each weight once, from a tree that must hold torch's names and shapes."""
        found = self._every_name(tree)
        return {name: jnp.asarray(found[name]) for name in self.shapes}

    def gradients(self, weights: Named, grads: Any) -> Named:
        """The gradients of torch's weights, from those of the model's pytree."""
        params, pull_back = jax.vjp(self.tree, weights)
        grads = restructured(grads, like=params)
        [named] = pull_back(jax.tree.map(lambda p, g: jnp.asarray(g, p.dtype), params, grads))
        return dict(named)

    def updates(self, weights: Named, changes: Named) -> Any:
        """Changes to torch's weights, as the model's pytree. `jvp` leaves out any offset."""
        return jax.jvp(self.tree, (weights,), (changes,))[1]

    def on_host(self, tree: Any) -> dict[str, Any]:
        """Like `named`, in NumPy, for a tree whose tied weights must still be equal."""
        found = {name: np.asarray(array) for name, array in self._every_name(tree).items()}
        for name, first in self.firsts.items():
            if name != first and found[name].tobytes() != found[first].tobytes():
                raise ScheduleError(
                    f"{first!r} and {name!r} are one tied weight in torch, and differ in params; "
                    "give both the same value"
                )
        return {name: found[name] for name in self.shapes}

    def _every_name(self, tree: Any) -> Mapping[str, Any]:
        found = self._from_tree(tree)
        if not isinstance(found, Mapping):
            raise ScheduleError(
                f"params={shown(found)} is no mapping from torch's names to arrays; use what "
                "to_jax gives, or pass to_tree and from_tree for a pytree of your own"
            )
        expected = {name: self.shapes[first] for name, first in self.firsts.items()}
        check_shapes("params", {key: _shape(value) for key, value in found.items()}, expected)
        return found

    def _check_functions(self) -> None:
        """Refuse a `to_tree` that is not affine, or that `from_tree` does not undo."""
        # The test uses random values. Real weights would hide a mix-up, as all biases start at 0
        # and all scales at 1.
        random = np.random.default_rng(0)
        start, change = (
            {k: np.asarray(random.random(shape, np.float32)) for k, shape in self.shapes.items()}
            for _ in range(2)
        )

        def moved(start: Named, change: Named) -> Named:
            return self.named(jax.tree.map(jnp.add, self.tree(start), self.updates(start, change)))

        with on_the_cpu():
            found = for_few_calls(moved)(start, change)
        for name in self.shapes:
            if not np.allclose(found[name], start[name] + change[name], atol=1e-5):
                raise ScheduleError(
                    f"{name!r} does not come back from to_tree and from_tree as it went in. They "
                    "must undo each other, and may only rearrange, scale or offset the weights"
                )


def restructured(tree: Any, like: Any, what: str = "grads") -> Any:
    """The arrays of `tree` in the containers of `like`, matched by their paths.

    Flax's optimizer passes containers of its own in place of dicts.
    """
    found, expected = by_path(tree), by_path(like)
    check_shapes(what, *({k: _shape(x) for k, x in one.items()} for one in (found, expected)))
    return jax.tree.unflatten(jax.tree.structure(like), [found[path] for path in expected])


def by_path(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """The leaves in order, each under a path such as `/layers/0/kernel`."""
    return {as_text(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def as_text(path: tuple[Any, ...]) -> str:
    is_boxed = path[-1:] == (jax.tree_util.GetAttrKey("value"),)  # As in a variable of Flax's.
    keys = path[:-1] if is_boxed else path
    return "".join(f"/{jax.tree_util.keystr((key,), simple=True)}" for key in keys)


def check_shapes(what: str, found: Mapping[Any, object], expected: Mapping[Any, object]) -> None:
    faults = [f"lacks {name!r}" for name in expected if name not in found]
    faults += [f"has {name!r}, which is surplus" for name in found if name not in expected]
    faults += [
        f"has {name!r} in shape {found[name]}, not {shape}"
        for name, shape in expected.items()
        if found.get(name, shape) != shape
    ]
    if faults:
        more = f", and differs in {len(faults) - 3} more" if len(faults) > 3 else ""
        raise ScheduleError(
            f"{what} {', and '.join(faults[:3])}{more}. It must be of the model and optimizer that "
            "the twin was built for, as to_jax gives it"
        )


def _shape(value: object) -> object:
    return tuple(value.shape) if hasattr(value, "shape") else type(value).__name__
