"""A two-layer network that trains on the same data in either framework."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from lrsched.port import Twin

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(400, 16, 5))
Y = np.stack([np.sin(X[..., 0]) + X[..., 1] * X[..., 2], X[..., 3], abs(X[..., 4])], axis=-1)


def network(dtype=torch.float64, device="cpu"):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        layers = torch.nn.Linear(5, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3)
    return torch.nn.Sequential(*layers).to(device, dtype)


def loss(weights, x, y, tanh):
    hidden = tanh(x @ weights["0.weight"].T + weights["0.bias"])
    return ((hidden @ weights["2.weight"].T + weights["2.bias"] - y) ** 2).mean()


class Run:
    """`make(model)` gives optimizers and schedulers. `sign=-1` is for those that maximize."""

    def __init__(self, make, *, max_norm=None, sign=1, model=None, **twin_options):
        self.model, self.max_norm, self.sign = model or network(), max_norm, sign
        made = make(self.model)
        made = made if isinstance(made, tuple) else (made,)
        self.optimizers = [one for one in made if isinstance(one, torch.optim.Optimizer)]
        self.schedulers = [one for one in made if one not in self.optimizers]
        self.updates, self._twin_options = 0, twin_options

    @functools.cached_property
    def twin(self):
        return self.new_twin(**self._twin_options)

    def new_twin(self, **options):
        named = self.model.named_parameters()
        return Twin(named, self.optimizers, self.schedulers, max_norm=self.max_norm, **options)

    def in_torch(self, updates):
        weights = dict(self.model.named_parameters())
        for k in range(self.updates, self.updates + updates):
            self.model.zero_grad()
            x, y = (torch.tensor(data[k]).to(weights["0.bias"]) for data in (X, Y))
            (self.sign * loss(weights, x, y, torch.tanh)).backward()
            if self.max_norm:
                torch.nn.utils.clip_grad_norm_(weights.values(), self.max_norm)
            for one in (*self.optimizers, *self.schedulers):
                one.step()
        self.updates += updates
        return self

    def in_jax(self, updates):
        params, opt_state = self.twin.to_jax()
        self.twin.to_torch(*self._train(params, opt_state, self.updates, self.updates + updates))
        self.updates += updates
        return self

    @functools.cached_property
    def _train(self):
        def update(k, carry):
            params, opt_state = carry
            x, y = (jnp.asarray(data, params["0.bias"].dtype)[k] for data in (X, Y))
            grads = jax.grad(lambda p: self.sign * loss(p, x, y, jnp.tanh))(params)
            updates, opt_state = self.twin.tx.update(grads, opt_state, params)
            return optax.apply_updates(params, updates), opt_state

        return jax.jit(lambda p, s, first, stop: jax.lax.fori_loop(first, stop, update, (p, s)))

    def gap(self, other):
        pairs = zip(self.model.parameters(), other.model.parameters(), strict=True)
        return np.max([(a - b).abs().max().item() for a, b in pairs])


def gaps(make, legs=(70, 60, 70), **options):
    """The gaps to a torch run: of the twin alone, and of a run that goes to JAX and comes back."""
    before, between, after = legs
    reference = Run(make, **options).in_torch(sum(legs))
    assert reference.gap(Run(make, **options)) > 1e-4  # It has moved.
    alone = Run(make, **options).in_jax(sum(legs))
    handed = Run(make, **options).in_torch(before)
    handed._train = alone._train  # Compiled once, by a twin that has never seen this run.
    return reference.gap(alone), reference.gap(handed.in_jax(between).in_torch(after))
