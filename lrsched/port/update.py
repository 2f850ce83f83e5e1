"""One update of one group, as the functions in `steps` see it: its state, and its JAX layout."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch

Tensors: TypeAlias = Any  # A list or a tuple of them, as torch's `_foreach` functions take.


class Update:
    """The weights of a group, with a state for each. `leaves` is as `Layout.pieces` gives it."""

    norm: torch.Tensor  # That of all the updates which reach the present step, if it clips by it.
    slots: Mapping[str, str]  # The keys of the present step's arrays in a weight's state.

    def __init__(self, weights: Tensors, states: Sequence[dict[str, Any]], leaves: Any) -> None:
        self.weights, self._states, self._leaves = weights, states, leaves
        # A plain int, so that no tensor is read. It counts this update too.
        self.t = 1 + max(state.get("step", 0) for state in states)
        for state in states:
            state["step"] = self.t

    def slot(self, name: str, first: float = 0, dtype: str | None = None) -> Tensors:
        """An array of the state for each weight, to be changed in place."""
        key = self.slots[name]
        for weight, state in zip(self.weights, self._states, strict=True):
            if key not in state:
                state[key] = torch.full_like(weight, first)
            if dtype:  # Loading a state gives each of its tensors the weight's type.
                state[key] = state[key].to(getattr(torch, dtype))
        return [state[key] for state in self._states]

    def average(
        self, name: str, values: Tensors, decay: float, dtype: str | None = None
    ) -> Tensors:
        """Take values into a moving average. The result is not rounded to the slot's type."""
        old = self.slot(name, dtype=dtype)
        if old[0].dtype == values[0].dtype:
            torch._foreach_lerp_(old, values, 1 - decay)
            return old
        return stored(old, blended(old, values, decay))

    def squares(self, name: str, values: Tensors, decay: float, first: float = 0) -> Tensors:
        torch._foreach_mul_(average := self.slot(name, first), decay)
        torch._foreach_addcmul_(average, values, values, 1 - decay)
        return average

    def writable(self, updates: Tensors) -> Tensors:
        """The updates, or a copy of them if they are the gradients or a part of the state."""
        kept = {id(x) for state in self._states for x in state.values()}
        kept |= {id(weight.grad) for weight in self.weights}
        return [one.clone() if id(one) in kept else one for one in updates]

    def times(self, updates: Tensors, factors: Sequence[torch.Tensor]) -> Tensors:
        each = zip(self.writable(updates), factors, strict=True)
        return [one.mul_(factor.to(one.device)) for one, factor in each]

    def longest_axes(self, i: int) -> Sequence[int]:
        """A leaf's two longest axes, the longest last."""
        axes: Sequence[int] = self._leaves[i][-1][-2:]
        return axes

    def leaf_average(self, i: int, name: str, value: torch.Tensor, share: float) -> torch.Tensor:
        """A moving average that belongs to a leaf. It is kept with the leaf's first weight."""
        path, _, [(owner, *_), *_], _ = self._leaves[i]
        state, key = self._states[owner], self.slots[name] + path
        if key not in state:
            state[key] = torch.zeros_like(value)
        average: torch.Tensor = state[key].lerp_(value, share)
        return average

    def as_leaves(self, tensors: Tensors) -> Tensors:
        """From a tensor for each weight to one for each leaf of the JAX model."""
        if not self._leaves:
            return tensors
        flat, leaves = [one.reshape(-1) for one in tensors], []
        for _, shape, pieces, _ in self._leaves:
            leaves.append(leaf := flat[pieces[0][0]].new_empty(shape))
            for owner, box, offset, sizes, strides in pieces:
                part = leaf[_slices(box)]
                part.copy_(flat[owner][offset:].as_strided(sizes, strides).reshape(part.shape))
        return leaves

    def as_weights(self, leaves: Tensors) -> Tensors:
        if not self._leaves:
            return leaves
        flat = [one.new_empty(one.numel()) for one in self.weights]
        for leaf, (_, _, pieces, _) in zip(leaves, self._leaves, strict=True):
            for owner, box, offset, sizes, strides in pieces:
                part = leaf[_slices(box)].reshape(sizes)
                flat[owner][offset:].as_strided(sizes, strides).copy_(part)
        return [one.view(weight.shape) for one, weight in zip(flat, self.weights, strict=True)]


def _slices(box: Sequence[Sequence[int]]) -> tuple[slice, ...]:
    return tuple(slice(*ends) for ends in box)


def stored(old: Tensors, new: Tensors) -> Tensors:
    for slot, value in zip(old, new, strict=True):
        slot.copy_(value)  # Sharded tensors have no `_foreach_copy_`.
    return new


def blended(old: Tensors, values: Tensors, decay: float) -> Tensors:
    return torch._foreach_add(torch._foreach_mul(values, 1 - decay), decayed(old, decay))


def decayed(old: Tensors, decay: float) -> Tensors:
    """JAX rounds a Python number to the array's type first, so in bfloat16, 0.9 is 0.8984."""
    (digits, exponent), unit = math.frexp(decay), torch.finfo(old[0].dtype).eps / 2
    return torch._foreach_mul(old, math.ldexp(round(digits / unit) * unit, exponent))


def norms(tensors: Tensors) -> torch.Tensor:
    return torch.stack([one.to(tensors[0].device) for one in torch._foreach_norm(tensors)])
