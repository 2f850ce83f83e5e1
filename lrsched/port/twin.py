"""`Twin`, and the hand-over of weights and optimizer state in each direction.

The Optax side is either a `Transformation` that is built from torch's groups, or a `Pairing` with
the user's own. Most of the work is in refusing a hand-over that would go wrong, before anything has
been changed.
"""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from lrsched import units
from lrsched.backends.optax.opt_state import on_host, parts
from lrsched.backends.torch.optimizers import Group, has_history, opened
from lrsched.errors import ScheduleError
from lrsched.files.disk import PathLike
from lrsched.numeric import scalars
from lrsched.port import torch_checks
from lrsched.port.description import UNCOUNTED, TorchGroup, TorchState
from lrsched.port.groups import (
    NamedParameters,
    check_classes,
    check_whole,
    read_groups,
    read_weights,
)
from lrsched.port.layout import FromTree, Layout, ToTree
from lrsched.port.leaves import Leaves
from lrsched.port.optax_reader import Reader
from lrsched.port.optimizer import ChainOptimizer, built
from lrsched.port.pairing import Pairing
from lrsched.port.rules import rule_of
from lrsched.port.saved import Saved
from lrsched.port.schedulers import Schedulers
from lrsched.port.stock_call import stock_call
from lrsched.port.transformation import Transformation
from lrsched.port.translation import OURS, chains_of, groups_for
from lrsched.steering import Plateau


class Twin:
    """A torch optimizer and an Optax one that do the same, and the way to move a run between them.

    Optimizers of one name differ between torch and Optax, so equal rates do not give equal weights.
    A twin reads a live torch optimizer and its scheduler, and builds an Optax transformation with
    the same rule, options, groups and schedules. `from_optax` goes the other way, and `tx` pairs
    two that exist. A twin needs both torch and JAX, and after `save` each side restarts alone.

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
            Join two schedulers of one optimizer in a `ChainedScheduler`. If your loop sets `lr` by
            hand, give the `Schedule` that it follows, or a list with one for each group.
        tx: Your own Optax optimizer, of the steps that `from_optax` takes. `opt_state` is then its
            ordinary state, in the model's layout. If it differs from torch's optimizer, the error
            lists each difference. With it, `to_tree` may only rearrange the weights.
        max_norm: What your torch loop passes to `clip_grad_norm_`. The twin cannot see that call.
            With it, the twin's `tx` clips as torch does, so do not clip again in JAX. Your own `tx`
            must begin with `optax.clip_by_global_norm`, which leaves out torch's 1e-6 on the norm.
        to_tree: Your function from `{name: array}` to the JAX model's pytree. It may transpose,
            split, copy, scale or offset weights, and JAX must be able to trace it. If it puts a
            tied weight in two places, the twin adds the two gradients.
        from_tree: The inverse of `to_tree`. Give both or neither.
        total: The run's number of scheduler steps, for a stock scheduler or a function in `tx`
            that has to be tabulated because it has no known formula. The schedules of `tx` and of
            torch are compared only up to there.
        updates_per_step: For a stock scheduler that your loop steps once per epoch, the number of
            updates in an epoch. Hand such a run over only between epochs. Without it, the twin
            assumes one step of the scheduler per update.
        steerable: Whether `report` and `rescale` from `lrsched.backends.optax` may cut the rate in
            JAX. It is on by itself if the scheduler has a plateau rule or has been cut. It adds
            nine numbers to the state, which slows the step of a very small model.

    Attributes:
        tx: The one that was given, or else an ordinary `optax.GradientTransformation`, which works
            under `jit`, `scan` and sharding, and whose `update` needs `params`. Its `init` starts a
            new run, and so is an error once torch's has begun; take the state from `to_jax`.
        optimizer: The torch optimizer.
        scheduler: Its scheduler.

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
        named_parameters: NamedParameters,
        optimizer: Any,
        scheduler: Any = None,
        *,
        tx: Any = None,
        max_norm: float | None = None,
        to_tree: ToTree = None,
        from_tree: FromTree = None,
        total: int | None = None,
        updates_per_step: int | None = None,
        steerable: bool = False,
    ) -> None:
        self.optimizer, self.scheduler, self._optimizers = optimizer, scheduler, opened(optimizer)
        check_classes(self._optimizers)
        self._weights, self._layout = _laid_out(named_parameters, to_tree, from_tree)
        total = None if total is None else units.count("total", total, least=1)
        self._schedulers = Schedulers(scheduler, self._optimizers, total, updates_per_step)
        self._groups = self._read()
        if max_norm is not None and not (max_norm := scalars.non_negative("max_norm", max_norm)):
            raise ScheduleError("max_norm=0 would zero every gradient; for no clipping, pass None")
        self._max_norm = max_norm
        for group in self._groups:
            if group.kind != OURS:
                rule_of(group)
            elif tx is None:
                raise ScheduleError("this optimizer was built from an Optax one; pass that as tx=")
        self._side: Transformation | Pairing
        if tx is None:
            steered = steerable or self._schedulers.are_steered()
            self._side = Transformation(self._layout, self._groups, max_norm, steered)
            self.tx = optax.GradientTransformation(self._init, self._side.update)
        else:
            narrow, self.tx = _in_float32(self._weights), tx
            self._side = Pairing(self._layout, self._groups, max_norm, Reader(tx, total), narrow)
            if steerable and not self._side.steered:
                raise ScheduleError(
                    "steerable=True needs a tx as from steered(optax.adamw, schedule)"
                )
        # torch clips by the gradients of idle weights too.
        are_all_meant = tx is not None and max_norm is None
        torch_checks.of_the_weights(self._weights, self._groups, are_all_meant)
        for one in self._optimizers:
            torch_checks.of_an_optimizer(one)

    @classmethod
    def from_optax(
        cls,
        named_parameters: NamedParameters,
        tx: Any,
        *,
        to_tree: ToTree = None,
        from_tree: FromTree = None,
        total: int | None = None,
        plateau: Plateau | Mapping[str, Any] | None = None,
        fused: bool = False,
    ) -> "Twin":
        """Build the torch `optimizer` and `scheduler` that follow an Optax optimizer.

        The optimizer is torch's own SGD, Adam, AdamW, Adamax, Adadelta or RMSprop where that is
        exact, and otherwise one of lrsched's. Any clipping in `tx` happens in its `step()`, so do
        not clip again. Both start at update 0, and `to_torch` puts a JAX run into them. A short run
        on made-up gradients confirms that they follow `tx`.

        Args:
            named_parameters: `model.named_parameters()`, or a mapping from names to tensors.
            tx: Any chain of the steps in Optax's sgd, adam, adamw, nadam, nadamw, amsgrad, adamax,
                radam, adagrad, adadelta, rmsprop, lion, lamb, lars, adafactor and contrib.muon,
                with clipping, masks, `partition`, `inject_hyperparams` and `steered`. Any other
                step is refused by name. With `MultiSteps` around it, accumulate the gradients in
                torch, and call `step()` once for each update.
            to_tree: Your function from `{name: array}` to the pytree that `tx` gets. It may only
                rearrange the weights, as by transposing, splitting and stacking them. Masks,
                labels, norms and the axes of Adafactor and Muon all refer to its leaves.
            from_tree: The inverse of `to_tree`. Give both or neither.
            total: The run's number of updates. It is needed if a schedule is a function of your
                own, which becomes a table that holds its last rate from there. Optax's schedules
                become formulas.
            plateau: The rule for the scheduler's `report`, as in `lrsched.to_torch`.
            fused: Whether torch's own class is to use its fused kernel.

        Example:
            >>> weight = torch.ones(1, requires_grad=True)
            >>> twin = Twin.from_optax({"w": weight}, optax.lion(0.25, weight_decay=0))
            >>> weight.grad = torch.tensor([3.0])
            >>> twin.optimizer.step()
            >>> weight.item()
            0.75
        """
        weights, layout = _laid_out(named_parameters, to_tree, from_tree)
        total = None if total is None else units.count("total", total, least=1)
        leaves = Leaves(layout)
        chains = leaves.chains(Reader(tx, total).call(layout.abstract), _in_float32(weights))
        for name in (name for name in weights if chains[name] and not weights[name].requires_grad):
            raise ScheduleError(
                f"{name!r} is frozen in torch, and tx trains it or counts its gradient in a norm; "
                "give it requires_grad, or optax.set_to_zero() in a partition outside the clipping"
            )
        if not (groups := groups_for(chains, leaves.pieces)):
            raise ScheduleError("tx trains none of the weights; check its masks and labels")
        named = {name: weights[first] for name, first in layout.firsts.items()}
        made = built(groups, weights, fused, plateau=plateau)
        return cls(named, *made, tx=tx, to_tree=to_tree, from_tree=from_tree, total=total)

    def _init(self, params: Any) -> Any:
        if self._schedulers.have_moved() or any(map(has_history, self._optimizers)):
            raise ScheduleError(
                "tx.init would start from update 0, without the moments of torch's run. To go on "
                "with that, use the opt_state from to_jax, also as a checkpoint's template, and "
                "give a wrapper such as nnx.Optimizer optax.GradientTransformation(lambda params: "
                "opt_state, twin.tx.update). For a new run, build the twin on a new optimizer"
            )
        new = dict.fromkeys(self._weights, TorchState(0, {}))
        return self._side.state_from(params, new, *self._schedulers.where(self._count()))

    def to_jax(self) -> tuple[Any, Any]:
        """Copy the torch run as it stands, to continue it in JAX with `tx`.

        Call it between updates, after the scheduler's `step()`. It warns if a weight seems to have
        gone without a gradient. torch skips such a weight, whereas in JAX its decay and momentum go
        on.

        Returns:
            The pair `params, opt_state`, on JAX's default device. `params` is a dict from names to
            arrays, or what `to_tree` makes of that. `opt_state` has the moments, the counts and the
            position.

        Raises:
            ScheduleError: The optimizer has changed since the twin was built, a stock scheduler may
                be counting epochs, or a weight is in float64 and JAX's x64 flag is off.
        """
        self._refuse_changes()
        for optimizer in self._optimizers:
            if not isinstance(optimizer, ChainOptimizer):
                torch_checks.of_the_gradients(optimizer, self._weights)
        self._schedulers.check_stepped(count := self._count())
        position, steering = self._schedulers.where(count)
        weights = {name: _in_jax(weight) for name, weight in self._weights.items()}
        for name, weight in weights.items():
            if weight.dtype.itemsize < self._weights[name].element_size():
                raise ScheduleError(
                    f"{name!r} is in float64, which JAX would round to float32; first call "
                    'jax.config.update("jax_enable_x64", True)'
                )
        params = self._layout.tree(weights)
        copies = {name: _copied(state) for name, state in self._states().items()}
        return params, self._side.state_from(params, copies, position, steering)

    def to_torch(self, params: Any, opt_state: Any) -> None:
        """Put a JAX run into the torch weights, optimizer and scheduler, in place.

        Names and shapes are checked first, and an error changes nothing. A stock scheduler can only
        be moved forward, and cannot hold a cut from `report` or `rescale`.

        Args:
            params: The weights, in the form that `to_jax` gives.
            opt_state: The state of `tx`, or for the twin's own, of a transformation around it. That
                of `MultiSteps` must hold no accumulated gradients, so hand over after a whole
                update.
        """
        self._refuse_changes()
        accumulating = (part for part in parts(opt_state) if part.kind == "MultiStepsState")
        if any(on_host(part.fields["mini_step"]).any() for part in accumulating):
            raise ScheduleError(
                "opt_state holds accumulated gradients, which torch's optimizer has no place for; "
                "hand over after a whole update"
            )
        # All that can fail comes before the first change.
        weights = {name: _in_torch(x) for name, x in self._layout.on_host(params).items()}
        states, position, steering = self._side.read_state(params, opt_state)
        by_name = {
            name: (steps, {key: _in_torch(x) for key, x in slots.items()})
            for name, (steps, slots) in states.items()
        }
        if position is None:  # The rate is a plain number, so any position that shows a past does.
            position = max(self._schedulers.position(), 1)
        for move in self._schedulers.moves(position, steering):
            move()
        with torch.no_grad():
            for name, weight in self._weights.items():
                weight.copy_(weights[name])
            for name, optimizer, group in self._trained():
                _write_state(optimizer, group, self._weights[name], *by_name[name])

    def save(self, path: PathLike) -> None:
        """Write both optimizers to a file, from which `load_tx` and `load_optimizer` build each.

        The file holds the rules, the groups, the schedules with their cool-downs, and the cuts so
        far. The weights, the moments and the position belong in your checkpoint.

        Args:
            path: The file, which is JSON. One that exists is replaced atomically.
        """
        self._refuse_changes()
        side, multiplier = self._side, self._schedulers.where(self._count())[1].multiplier
        if isinstance(side, Pairing):
            side.check_cut(multiplier)
        plateau = self._schedulers.plateau()
        Saved(
            self._layout.shapes,
            self._layout.firsts,
            tuple(self._groups),
            side.call if isinstance(side, Pairing) else None,
            self._max_norm,
            side.steered or self._schedulers.are_steered(),
            multiplier,
            asdict(plateau) if plateau else None,
        ).write(path)

    def stock_call(self) -> str | None:
        """The call of stock Optax that matches torch's optimizer, as text, or None if none does.

        It uses the names `optax`, `lrsched`, and `steered` from `lrsched.backends.optax`. Pass what
        it builds as `tx`, and the run's state is Optax's ordinary one.

        Example:
            >>> weight = torch.ones(1, requires_grad=True)
            >>> Twin({"w": weight}, torch.optim.SGD([weight], lr=0.25, momentum=0.9)).stock_call()
            'optax.sgd(learning_rate=0.25, nesterov=False, momentum=0.9)'
        """
        if any(group.kind == OURS for group in self._groups):
            raise ScheduleError("this optimizer was built from an Optax one, which is twin.tx")
        self._refuse_changes()
        self._schedulers.where(self._count())  # The schedules may count epochs.
        chains = chains_of(self._groups, list(self._weights), self._max_norm)
        return stock_call(
            chains, self._layout, self._side.steered or self._schedulers.are_steered()
        )

    def _read(self) -> list[TorchGroup]:
        return read_groups(self._weights, self._optimizers, self._schedulers.tracks())

    def _refuse_changes(self) -> None:
        if self._read() != self._groups:
            raise ScheduleError(
                "the optimizer's options, schedules, groups or frozen weights have changed since "
                "the twin was built, and its tx follows the old ones; build a new Twin"
            )

    def _states(self) -> dict[str, Any]:
        return {name: one.state.get(self._weights[name], {}) for name, one, _ in self._trained()}

    def _count(self) -> int | None:
        """The optimizers' own count of their updates, if they keep one."""
        counted = [int(state["step"]) for state in self._states().values() if "step" in state]
        # An optimizer that counts its updates, and has no state, has made none.
        counts = any(group.trained and group.kind not in UNCOUNTED for group in self._groups)
        return max(counted, default=0 if counts else None)

    def _trained(self) -> Iterator[tuple[str, Any, Group]]:
        """The name, optimizer and group of each weight that is not frozen."""
        names = {id(weight): name for name, weight in self._weights.items()}
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                for weight in group["params"]:
                    if weight.requires_grad:
                        yield names[id(weight)], optimizer, group


def _laid_out(
    named_parameters: NamedParameters, to_tree: ToTree, from_tree: FromTree
) -> tuple[dict[str, torch.Tensor], Layout]:
    weights, firsts = read_weights(named_parameters)
    check_whole(weights)
    return weights, Layout({k: w.shape for k, w in weights.items()}, firsts, to_tree, from_tree)


def _in_float32(weights: Mapping[str, torch.Tensor]) -> set[str]:
    return {name for name, weight in weights.items() if weight.dtype == torch.float32}


def _copied(state: Mapping[str, Any]) -> TorchState:
    slots = {key: _in_jax(x) for key, x in state.items() if key != "step" and torch.is_tensor(x)}
    return TorchState(int(state.get("step", bool(slots))), slots)


def _write_state(
    optimizer: Any, group: Group, weight: torch.Tensor, steps: int, tensors: dict[str, Any]
) -> None:
    """Write one weight's state into the optimizer, in place where a tensor is there already.

    `load_state_dict` would change the dtype of NAdam's `mu_product`, and the address of each
    tensor.
    """
    if isinstance(optimizer, ChainOptimizer):
        optimizer.state[weight]["step"] = steps
    elif type(optimizer).__name__ not in UNCOUNTED:
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        tensors["step"] = torch.tensor(steps, dtype=torch.float32 if group.get("fused") else dtype)
    elif not (steps and tensors):
        optimizer.state.pop(weight, None)  # The lack of a state is what marks the first update.
        return
    state = optimizer.state[weight]
    numbers_on = weight.device if group.get("fused") or group.get("capturable") else "cpu"
    for key, tensor in tensors.items():
        if key in ("step", "mu_product"):  # Each is one number for the weight.
            new = tensor.to(numbers_on)
        else:
            # A fused kernel assumes that the state has the weight's memory layout.
            dtype = tensor.dtype if isinstance(optimizer, ChainOptimizer) else weight.dtype
            like = weight if tensor.shape == weight.shape else tensor
            like = torch.empty_like(like, dtype=dtype, device=weight.device)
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
