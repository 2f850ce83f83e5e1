"""Any history of a run, against the model "update k applies s(k)"."""

import json
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import lrsched
from lrsched import ScheduleError, ScheduleWarning
from lrsched.backends import optax as backend
from tests.backends.torch_rig import ORDERS, adam, resume, sgd, through_disk, update

S = lrsched.warmup_cosine(1, 60, 5, start=0.1, end=0.01)
GROUPS = [S, 0.5 * S]
TX = optax.apply_if_finite(optax.sgd(lrsched.to_optax(S)), 1000)
UPDATE = jax.jit(TX.update)


def in_torch(run):
    return run.opt_state is None


class Run(RuleBasedStateMachine):
    @initialize(make=st.sampled_from([sgd, adam]))
    def start(self, make):
        self.make, self.k, self.saved, self.opt_state = make, 0, None, None
        self.optimizer = make(1.0, 0.5)
        self.scheduler = lrsched.to_torch(S, self.optimizer)
        self.owed = False

    @rule(call=st.booleans())
    def apply_an_update(self, call):
        if in_torch(self):
            if self.owed:
                self.scheduler.step()
            assert update(self.optimizer) == [S(self.k), 0.5 * S(self.k)]
            if call:
                self.scheduler.step()
            self.owed = not call
        else:
            move, self.opt_state = UPDATE(jnp.float32(-1), self.opt_state)
            assert move == np.float32(S(self.k))
        self.k += 1

    @rule()
    def skip_an_update(self):
        if in_torch(self):
            scaler = torch.amp.GradScaler("cpu")
            scaler.scale(self.optimizer.param_groups[0]["params"][0] * torch.inf).backward()
            scaler.step(self.optimizer)
            self.optimizer.zero_grad()
            self.call_step()
        else:
            _, self.opt_state = UPDATE(jnp.float32(np.inf), self.opt_state)

    @precondition(in_torch)
    @rule()
    def call_step(self):
        self.scheduler.step()
        self.owed = False

    @rule()
    def save(self):
        if in_torch(self):
            self.saved = through_disk((self.optimizer.state_dict(), self.scheduler.state_dict()))
        else:
            self.saved = None, json.loads(json.dumps(backend.state_dict(GROUPS, self.opt_state)))
        assert self.saved[1]["position"] == self.k

    @precondition(lambda run: run.saved)
    @rule(order=st.sampled_from(ORDERS), twice=st.booleans(), rebuild=st.booleans())
    def load_in_torch(self, order, twice, rebuild):
        order = [*order, *["state"] * twice]
        if self.saved[0] is None:
            order = [action for action in order if action != "optimizer"]
        if rebuild:
            self.optimizer = self.make(1.0, 0.5)
        self.scheduler = resume(order, S, self.optimizer, *self.saved)
        self.k, self.opt_state, self.owed = self.saved[1]["position"], None, False

    @precondition(lambda run: run.saved)
    @rule()
    def load_in_optax(self):
        fresh, state = TX.init(jnp.zeros(())), self.saved[1]
        self.k = state["position"]
        try:
            self.opt_state = backend.load_state_dict(GROUPS, fresh, state)
        except (
            ScheduleError
        ) as error:  # Optax cannot wait, as torch does, to see what early calls were.
            assert self.k == 0 and "saw no update" in str(error)
            self.opt_state = backend.load_state_dict(GROUPS, fresh, state, allow_change=True)


def test_any_history():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ScheduleWarning)
        run_state_machine_as_test(Run, settings=settings(max_examples=300, stateful_step_count=30))
