"""`Twin`, and the hand-over of weights and optimizer state in each direction.

The twin's state has the keys of torch's `optimizer.state`, so a hand-over copies tensors and
converts no formula. Most of the work is in refusing a hand-over that would go wrong, before
anything has been changed.
"""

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
from lrsched.backends.torch.optimizers import Group, has_history, opened
from lrsched.errors import ScheduleError
from lrsched.port import advice
from lrsched.port.groups import RuledGroup, check_classes, read_groups
from lrsched.port.layout import Layout, Named
from lrsched.port.rules import RULES
from lrsched.port.schedulers import Schedulers
from lrsched.port.transformation import Cohort, Transformation, TwinState, new_clock
from lrsched.steering import Steering


class Twin:
    """A torch optimizer's counterpart in Optax, and the way to move a run between the two.

    Optimizers of one name differ between torch and Optax, so equal rates do not give equal weights.
    A twin reads a live torch optimizer and its scheduler, and builds an Optax transformation with
    the same rule, options, groups and schedules. It needs both torch and JAX.

    It moves the weights and the optimizer's state. Buffers such as batch norm's statistics, the
    order of the data and the random state are yours to move. It keeps the options that it was built
    with, so after you change one or freeze a weight, build a new twin.

    Args:
        named_parameters: `model.named_parameters()`, or a mapping from names to tensors. The names
            are the keys of `params`. A weight with `requires_grad=False` is frozen, and one that
            has two names is tied. Gather sharded tensors first.
        optimizer: One of SGD, Adam, AdamW, Adamax, NAdam, RAdam, Adagrad, Adadelta, RMSprop,
            Adafactor and Muon from `torch.optim`, or a list of them. A subclass, another optimizer,
            or an option that the twin does not follow is refused by name.
        scheduler: One from `lrsched.to_torch`, a stock one that `from_torch` reads, a list of them,
            or None for constant rates. Scheduled betas, momentum and weight decay are followed too.
            Join two schedulers of one optimizer in a `ChainedScheduler`.
        max_norm: What your torch loop passes to `clip_grad_norm_`. The twin cannot see that call.
            With it, `tx` clips as torch does, so do not clip again in JAX.
        to_tree: Your function from `{name: array}` to the JAX model's pytree. It may transpose,
            split, copy, scale or offset weights, and JAX must be able to trace it. If it puts a
            tied weight in two places, the twin adds the two gradients.
        from_tree: The inverse of `to_tree`. Give both or neither.
        total: The run's number of scheduler steps, for a stock scheduler that has to be tabulated
            because it has no known formula.
        updates_per_step: For a stock scheduler that your loop steps once per epoch, the number of
            updates in an epoch. Hand such a run over only between epochs. Without it, the twin
            assumes one step of the scheduler per update.
        steerable: Whether `report` and `rescale` from `lrsched.backends.optax` may cut the rate in
            JAX. It is on by itself if the scheduler has a plateau rule or has been cut. It adds
            nine numbers to the state, which slows the step of a very small model.

    Attributes:
        tx: An ordinary `optax.GradientTransformation`, which works under `jit`, `scan` and
            sharding. Its `update` needs `params`. Its `init` starts a new run, as always in Optax,
            and warns if torch's run has begun. To continue that one, take the state from `to_jax`.

    Example:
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
        self.tx = optax.GradientTransformation(self._init, self._transformation.update)

    def _init(self, params: Any) -> TwinState:
        if self._schedulers.have_moved() or any(map(has_history, self._optimizers)):
            advice.of_a_restart()
        return self._transformation.init(params)

    def to_jax(self) -> tuple[Any, TwinState]:
        """Copy the torch run as it stands, to continue it in JAX with `tx`.

        Call it between updates, after the scheduler's `step()`. It warns if the optimizer's count
        of updates does not confirm the scheduler's position, or if a weight seems to have gone
        without a gradient. torch skips such a weight, whereas in JAX its decay and momentum go on.
        SGD and Muon keep no count, so with them a state that was not restored goes unseen.

        Returns:
            The pair `params, opt_state`, on JAX's default device. `params` is a dict from names to
            arrays, or what `to_tree` makes of that. `opt_state` has the moments, the counts and the
            position.

        Raises:
            ScheduleError: The optimizer has changed since the twin was built, or a weight is in
                float64 and JAX's x64 flag is off.
        """
        self._refuse_changes()
        for optimizer in self._optimizers:
            advice.of_the_gradients(optimizer, self._weights)
        states = {name: one.state.get(self._weights[name], {}) for name, one, _ in self._trained()}
        counted = [int(state["step"]) for state in states.values() if "step" in state]
        # An optimizer that counts its updates, and has no state, has made none.
        counts = any(group.rule.keeps_step for group in self._groups)
        position, steering = self._schedulers.where(max(counted, default=0 if counts else None))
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

        Names and shapes are checked first, and an error changes nothing. A stock scheduler can only
        be moved forward, and cannot hold a cut from `report` or `rescale`.

        Args:
            params: The weights, in the form that `to_jax` gives.
            opt_state: The state of `tx`, or of a transformation around it. That of `MultiSteps`
                must hold no accumulated gradients, so hand over after a whole update.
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
    """A group's state from torch, with its weights grouped by their number of updates."""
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
    """Write one weight's state into the optimizer, in place where a tensor is there already.

    `load_state_dict` would change the dtype of NAdam's `mu_product`, and the address of each
    tensor.
    """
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
            # A fused kernel assumes that the state has the weight's memory layout.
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
