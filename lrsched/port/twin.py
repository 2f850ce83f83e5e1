"""`Twin`, and the hand-over of weights and optimizer state in each direction."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from lrsched import scalars
from lrsched.backends.optax import counters
from lrsched.backends.optax.opt_state import on_host, parts
from lrsched.backends.torch.optimizers import Group, opened
from lrsched.errors import ScheduleError
from lrsched.port import advice
from lrsched.port.groups import RuledGroup, check_classes, read_groups
from lrsched.port.layout import Layout, Named
from lrsched.port.rules import RULES
from lrsched.port.schedulers import Schedulers
from lrsched.port.transformation import Cohort, Transformation, TwinState, new_clock
from lrsched.steering import Steering


class Twin:
    """A torch optimizer's exact counterpart in Optax, and the way to move a run between them.

    Args:
        named_parameters: `model.named_parameters()`. The names are the keys of `params`. A weight
            that needs no gradient is frozen, and one that has two names is tied.
        optimizer: One of torch.optim's SGD, Adam, AdamW, Adamax, NAdam, RAdam, Adagrad, Adadelta,
            RMSprop, Adafactor and Muon, or a list of them. A subclass is refused.
        scheduler: Anything that `from_torch` reads, a list of such, or None for constant rates.
        max_norm: What the torch loop passes to `clip_grad_norm_`. The twin cannot see that call.
        to_tree: Makes the JAX model's pytree from `{name: array}`. It may rearrange, copy, scale or
            offset the weights, and must be traceable.
        from_tree: Its inverse.
        total: The run's number of scheduler steps, for a stock one that must be tabulated.
        updates_per_step: For a stock scheduler that is stepped per epoch, the updates in an epoch.
            Hand such a run over only between epochs. The default is one step for each update.
        steerable: Let `report` and `rescale` cut the rate in JAX. A scheduler that has a plateau
            rule, or has been cut, turns this on by itself.

    Attributes:
        tx: The `optax.GradientTransformation`. Its `init` starts a new run, as always in Optax; to
            go on with torch's, take the state from `to_jax`.

    >>> weight = torch.ones(1, requires_grad=True)
    >>> twin = Twin({"w": weight}, torch.optim.SGD([weight], lr=0.25))
    >>> params, opt_state = twin.to_jax()
    >>> updates, opt_state = twin.tx.update({"w": jnp.ones(1)}, opt_state, params)
    >>> twin.to_torch(optax.apply_updates(params, updates), opt_state)
    >>> weight.item()
    0.75
    """

    def __init__(
        self,
        named_parameters: Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor],
        optimizer: Any,
        scheduler: Any = None,
        *,
        max_norm: float | None = None,
        to_tree: Callable[[Named], Any] | None = None,
        from_tree: Callable[[Any], Mapping[str, Any]] | None = None,
        total: int | None = None,
        updates_per_step: int | None = None,
        steerable: bool = False,
    ) -> None:
        self._optimizers = opened(optimizer)
        check_classes(self._optimizers)
        self._layout = Layout(named_parameters, to_tree, from_tree)
        self._weights = self._layout.weights
        self._schedulers = Schedulers(scheduler, self._optimizers, total, updates_per_step)
        self._groups = self._read()
        if max_norm is not None and not (max_norm := scalars.non_negative("max_norm", max_norm)):
            raise ScheduleError("max_norm=0 would zero every gradient; for no clipping, pass None")
        advice.of_the_weights(self._weights, self._groups)
        for one in self._optimizers:
            advice.of_an_optimizer(one, self._schedulers.tracks())
        steered = steerable or self._schedulers.are_steered()
        self._transformation = Transformation(self._layout, self._groups, max_norm, steered)
        self.tx = optax.GradientTransformation(
            self._transformation.init, self._transformation.update
        )

    def to_jax(self) -> tuple[Any, TwinState]:
        """Copies of the weights and of the optimizer's state, with its counts and the position.

        Returns `params, opt_state`, on JAX's default device.
        """
        self._refuse_changes()
        for optimizer in self._optimizers:
            advice.of_the_gradients(optimizer, self._weights)
        states = {name: one.state.get(self._weights[name], {}) for name, one, _ in self._trained()}
        counted = [int(state["step"]) for state in states.values() if "step" in state]
        position, steering = self._schedulers.where(max(counted, default=None))
        weights = {name: _in_jax(weight) for name, weight in self._weights.items()}
        for name, weight in weights.items():
            if weight.dtype.itemsize < self._weights[name].element_size():
                raise ScheduleError(
                    f"{name!r} is in float64, which JAX would round to float32; first call "
                    'jax.config.update("jax_enable_x64", True)'
                )
        cohorts = (one for group in self._groups for one in _cohorts(group, weights, states))
        clock = new_clock(self._transformation.steered or steering != Steering())
        clock = counters.with_steering(counters.seek(clock, position), steering)
        return self._layout.tree(weights), TwinState(clock, tuple(cohorts))

    def to_torch(self, params: Any, opt_state: Any) -> None:
        """Put a JAX run into the torch weights, optimizer and scheduler, in place.

        Wrong names or shapes are an error, which changes nothing.

        Args:
            params: The weights, in the form that `to_jax` gives.
            opt_state: The state of `tx`, or of a transformation around it such as `MultiSteps`.
        """
        self._refuse_changes()
        state = _twin_state(opt_state)
        self._transformation.check(state)
        # All that can fail comes before the first change.
        weights = {name: _in_torch(x) for name, x in self._layout.on_host(params).items()}
        by_name = {
            name: (int(on_host(steps)[0]), {k: _in_torch(x) for k, x in slots.items()})
            for steps, each in state.cohorts
            for name, slots in each.items()
        }
        steering = counters.steering_of(parts(state.schedule)) or Steering()
        moves = self._schedulers.moves(counters.position(state.schedule), steering)
        for move in moves:
            move()
        with torch.no_grad():
            for name, weight in self._weights.items():
                weight.copy_(weights[name])
            for name, optimizer, group in self._trained():
                _write_state(optimizer, group, self._weights[name], *by_name[name])

    def _read(self) -> list[RuledGroup]:
        return read_groups(self._weights, self._optimizers, self._schedulers.tracks())

    def _refuse_changes(self) -> None:
        if self._read() != self._groups:
            raise ScheduleError(
                "the optimizer's options, schedules, groups or frozen weights have changed since "
                "the twin was built, and its tx follows the old ones; build a new Twin"
            )

    def _trained(self) -> Iterator[tuple[str, Any, Group]]:
        """The name, optimizer and group of each weight that is not frozen."""
        names = {id(weight): name for name, weight in self._weights.items()}
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                for weight in group["params"]:
                    if weight.requires_grad:
                        yield names[id(weight)], optimizer, group


def _cohorts(group: RuledGroup, weights: Named, states: Mapping[str, Any]) -> list[Cohort]:
    by_steps: dict[int, dict[str, Any]] = {}
    for name in group.names:
        state, slots = states[name], group.rule.fresh(weights[name])
        kept = {key: _in_jax(state[key]) for key in slots if state.get(key) is not None}
        # Where torch keeps no count, all that matters is whether there has been a first update.
        by_steps.setdefault(int(state.get("step", bool(kept))), {})[name] = slots | kept
    return [Cohort(jnp.asarray(steps, jnp.int32), slots) for steps, slots in by_steps.items()]


def _twin_state(opt_state: object) -> TwinState:
    found = parts(opt_state)
    states = [TwinState(**part.fields) for part in found if part.kind == TwinState.__name__]
    if len(states) != 1:
        raise ScheduleError(
            f"opt_state holds the states of {len(states)} twins; pass that of this twin's tx, and "
            "restore checkpoints into the structure that to_jax gives"
        )
    if any(on_host(p.fields["mini_step"]).any() for p in found if p.kind == "MultiStepsState"):
        raise ScheduleError(
            "opt_state holds accumulated gradients, which torch's optimizer has no place for; "
            "hand over after a whole update"
        )
    return states[0]


def _write_state(
    optimizer: Any, group: Group, weight: torch.Tensor, steps: int, tensors: dict[str, Any]
) -> None:
    """`load_state_dict` is no use: it changes the type of NAdam's product, and each address."""
    if RULES[type(optimizer)].keeps_step:
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        tensors["step"] = torch.tensor(steps, dtype=torch.float32 if group.get("fused") else dtype)
    elif not (steps and tensors):
        optimizer.state.pop(weight, None)  # The lack of a state is what marks the first update.
        return
    state = optimizer.state[weight]
    numbers_on = weight.device if group.get("fused") or group.get("capturable") else "cpu"
    for key, tensor in tensors.items():
        if key in RULES[type(optimizer)].numbers:
            new = tensor.to(numbers_on)
        else:
            # A fused kernel takes it that the state is laid out in memory as the weight is.
            like = torch.empty_like(weight) if tensor.shape == weight.shape else tensor.to(weight)
            new = like.copy_(tensor)
        old = state.get(key)
        in_place = old is not None and (old.dtype, old.layout) == (new.dtype, new.layout)
        state[key] = old.copy_(new) if in_place else new


def _in_jax(tensor: torch.Tensor) -> jax.Array:
    # On a CPU, JAX may share the memory that it is given, which torch would go on writing to.
    copy = tensor.detach().to_dense().to("cpu", copy=True)
    if copy.dtype == torch.bfloat16:  # NumPy has no such type of its own.
        return jnp.asarray(copy.float().numpy(), jnp.bfloat16)
    return jnp.asarray(copy.numpy())


def _in_torch(array: Any) -> torch.Tensor:
    if array.dtype == jnp.bfloat16:
        return torch.from_numpy(np.array(array, np.float32)).bfloat16()
    return torch.from_numpy(np.array(array))
