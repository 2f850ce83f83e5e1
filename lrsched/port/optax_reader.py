"""Reading an Optax transformation into the calls that built it.

A transformation is a pair of closures. Their qualified names say which function made them, and
they keep its arguments under their public names. Those are Optax's internals, so a reading counts
only after `trial.confirm` has run it beside the transformation itself.
"""

import functools
import inspect
import math
import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from lrsched.backends.optax import steered
from lrsched.backends.optax.opt_state import is_traced
from lrsched.backends.optax.stateful import Steerable
from lrsched.errors import ScheduleError, shown, within
from lrsched.ir.bounds import bounds
from lrsched.ir.schedule import Schedule, lowered
from lrsched.numeric.limits import LAST_COUNT
from lrsched.port.description import AXES, INJECT, SCALE, SLOTS, Call, Injected
from lrsched.port.groups import plain
from lrsched.port.layout import by_path
from lrsched.port.optax_schedules import closure, maker, read_schedule
from lrsched.port.steps import CHOICES, STEPS


def each_update(tx: Any) -> Any:
    """The transformation without any `MultiSteps` around it, which leaves one call an update."""
    owner: Any = getattr(tx.update, "__self__", None)
    return owner.inner_opt if type(owner) is optax.MultiSteps else tx


class Reader:
    """Reads `tx` for any weights. It tabulates a schedule only once, up to `total`."""

    def __init__(self, tx: Any, total: int | None) -> None:
        if not (hasattr(tx, "init") and hasattr(tx, "update")):
            raise ScheduleError(f"tx={shown(tx)} is no Optax transformation; give optax.adamw(...)")
        self.tx, self.total = tx, total
        self._schedules: dict[int, tuple[Any, tuple[int, Schedule]]] = {}

    def call(self, params: Any) -> Call:
        """The calls that built `tx`, with its masks and labels as they come out for `params`."""
        try:
            return self._outermost(self.tx, jax.eval_shape(lambda tree: tree, params))
        except KeyError as error:
            raise ScheduleError(
                f"this release of Optax cannot be read, as it lacks {error}"
            ) from None

    def _outermost(self, tx: Any, tree: Any) -> Call:
        call = self._call(each_update(tx), tree)
        if each_update(tx) is tx:
            return call
        owner = tx.update.__self__
        if maker(owner._every_k_schedule) != "MultiSteps":
            raise _unknown("MultiSteps with a function as every_k_schedule")
        if maker(owner._should_skip_update_fn) != "MultiSteps":
            raise _unknown("MultiSteps with should_skip_update_fn")
        options = {"every_k_schedule": owner._every_k_schedule(0)}
        options["use_grad_mean"] = owner._use_grad_mean
        if dtype := getattr(owner, "_accumulator_dtype", None):
            options["accumulator_dtype"] = jnp.dtype(dtype).name
        return Call("MultiSteps", options, (("/inner_opt_state", call),))

    def _call(self, tx: Any, tree: Any) -> Call:
        init, update = tx.init, tx.update
        while inspect.isfunction(init) and init.__module__.startswith("lrsched."):
            init = next(one.init for one in closure(init).values() if hasattr(one, "init"))
        name, kept = maker(update), closure(init) | closure(update)
        if name == "with_extra_args_support":
            return self._call(kept["tx"], tree)
        if name == "MultiSteps":
            raise ScheduleError(
                "tx has steps around its MultiSteps, which see micro-batches and not updates; put "
                "MultiSteps around the whole of it"
            )
        if name and not maker(init):
            raise _unknown(f"{name} with an init of your own; pass the optimizer as Optax built it")
        match name:
            case "chain":
                each = map(optax.GradientTransformation, kept["init_fns"], kept["update_fns"])
                return self._chain(name, enumerate(each), tree)
            case "named_chain":
                return self._chain(name, kept["transforms"], tree)
            case "masked":
                mask = _evaluated(kept["mask"], tree)
                inner = self._call(kept["inner"], _masked(tree, mask))
                options = {"mask": by_path(jax.tree.map(bool, mask))}
                return Call(name, options, (("/inner_state", inner),))
            case "partition":
                return self._partition(kept["transforms"], kept["param_labels"], tree)
            case "inject_hyperparams":
                return self._injecting(kept, tree)
            case "scale_by_schedule":
                sign, size = self._schedule(kept["step_size_fn"])
                return Call(SCALE, {"step_size": size, "sign": sign})
            case str() if name in SLOTS:
                return Call(name, self._options(name, update, kept, tree))
        raise _unknown(f"the step {name or getattr(update, '__qualname__', shown(update))}")

    def _chain(self, name: str, inner: Any, tree: Any) -> Call:
        return Call(name, {}, tuple((f"/{key}", self._call(tx, tree)) for key, tx in inner))

    def _partition(self, transforms: Mapping[Any, Any], given: Any, tree: Any) -> Call:
        labels, inner = _evaluated(given, tree), []
        if unknown := set(jax.tree.leaves(labels)) - transforms.keys():
            raise ScheduleError(f"the partition in tx has nothing for the label {unknown.pop()!r}")
        for label, tx in transforms.items():
            own = _masked(tree, jax.tree.map(lambda one, label=label: one == label, labels))
            inner.append((f"/inner_states/{label}/inner_state", self._call(tx, own)))
        options = {
            "labels": by_path(jax.tree.map(_label, labels)),
            "names": tuple(map(_label, transforms)),
        }
        return Call("partition", options, tuple(inner))

    def _injecting(self, kept: Mapping[str, Any], tree: Any) -> Call:
        """The factory is called with each hyperparameter halved in turn, to see where that goes."""
        numbers = {key: plain(value) for key, value in kept["numeric_hps"].items()}
        scheduled, cut = {}, []
        for key, one in kept["sched_hps"].items():
            cut += [key] if isinstance(one, Steerable) else []
            function = getattr(one, "unscaled", getattr(one, "schedule_fn", one))
            with within(key):
                scheduled[key] = self._size(function)
        probed = [*scheduled, *numbers]

        def inner(values: Mapping[str, Any]) -> Call:
            return self._call(kept["inner_factory"](**kept["other_hps"], **values), tree)

        def traced(base: Any, *others: Any) -> Any:
            moved = {key: one for key, one in zip(probed, others, strict=True) if one != base}
            if any(not isinstance(one, float) or 2 * one != base for one in moved.values()):
                raise _unknown(f"an option that is no plain multiple of the injected {[*moved]}")
            if not moved:
                return base
            factor = base * 2 ** len(moved)
            return Injected(1 if factor == 1 else factor, tuple(moved))  # An int stays one.

        def check(values: Mapping[str, Any], option: Any, found: Any) -> None:
            expected = option.at(values) if isinstance(option, Injected) else option
            if found != expected and not (found and math.isclose(found, expected, rel_tol=1e-6)):
                raise _unknown(f"an option that is no plain multiple of the injected {probed}")

        halves = dict.fromkeys(probed, 0.5)
        call = jax.tree.map(traced, inner(halves), *(inner(halves | {k: 0.25}) for k in probed))
        if INJECT in jax.tree.leaves(call):
            raise _unknown("one inject_hyperparams inside another")
        # A floor or a ceiling would show only at the values that the run really has.
        spans = {key: bounds(lowered(one).pieces, 0, LAST_COUNT) for key, one in scheduled.items()}
        for end in (0, 1):
            values = numbers | {key: span[end] for key, span in spans.items()}
            jax.tree.map(functools.partial(check, values), call, inner(values))
        dtype = kept["hyperparam_dtype"]
        options = {
            "hyperparams": numbers | scheduled,
            "steered": tuple(cut),
            "hyperparam_dtype": dtype and ("float" if dtype is float else jnp.dtype(dtype).name),
            "weakly_typed": kept["inner_factory"].__module__ == steered.__module__,
        }
        return Call(INJECT, options, (("/inner_state", call),))

    def _options(
        self, name: str, update: Any, kept: Mapping[str, Any], tree: Any
    ) -> dict[str, Any]:
        theirs = inspect.signature(getattr(sys.modules[update.__module__], name)).parameters
        ours = inspect.signature(STEPS[name]).parameters
        options: dict[str, Any] = {}
        for key in theirs.keys() - {"mask"}:
            value = kept[key]
            is_followed = key in ours and (key not in CHOICES or value in CHOICES[key])
            if not is_followed and value != theirs[key].default:
                raise _unknown(f"{name} with {key}={shown(value)}")
            if key == AXES:
                options[key] = _axes(_evaluated(value, tree), tree)
            elif key.endswith("dtype"):
                options[key] = value and jnp.dtype(value).name
            elif key in CHOICES and value == theirs[key].default:
                continue  # An older Optax lacks the choice, and does the same.
            elif is_followed:
                options[key] = self._size(value) if callable(value) else plain(value)
        return dict(sorted(options.items()))

    def _schedule(self, function: Any) -> tuple[int, Schedule]:
        if id(function) not in self._schedules:  # It is kept, so that its id is not used again.
            self._schedules[id(function)] = function, read_schedule(function, self.total)
        return self._schedules[id(function)][1]

    def _size(self, function: Any) -> Schedule:
        sign, size = self._schedule(function)
        if sign < 0:
            raise _unknown(f"the negative schedule {shown(function)}")
        return size


def _unknown(what: str) -> ScheduleError:
    return ScheduleError(
        f"tx has {what}, which torch cannot follow. Port it by hand, and test that with "
        "lrsched.parity.compare"
    )


def _evaluated(given: Any, tree: Any) -> Any:
    """A mask or the like, which may be a function of the weights."""
    found = [given]

    def evaluate(arrays: Any) -> None:
        with jax.ensure_compile_time_eval():
            found.append(given(arrays))

    # An Equinox model is callable, and is no function even so.
    if (leaves := jax.tree.leaves(given)) and all(map(callable, leaves)):
        jax.eval_shape(evaluate, tree)  # It may ask whether a leaf is an array.
    if is_traced(found):
        raise _unknown("a mask that depends on the weights' values")
    return found[-1]


def _label(label: Any) -> int | str:
    return label if type(label) is int else str(label)


def _masked(tree: Any, mask: Any) -> Any:
    return jax.tree.map(lambda keep, part: part if keep else optax.MaskedNode(), mask, tree)


def _axes(given: Any, tree: Any) -> dict[str, Any]:
    """Muon's axes for each leaf."""
    each = by_path(given, is_leaf=lambda one: hasattr(one, "reduction_axis"))
    return {
        path: tuple(
            tuple(axis % leaf.ndim for axis in plain(jnp.atleast_1d(jnp.array(axes))))
            for axes in each.get(path, (0, 1))
        )
        for path, leaf in by_path(tree).items()
    }
