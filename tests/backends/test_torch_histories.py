"""Seeded histories of a torch run, against "update k applies its rate, or is refused".

Each run has two generators. `story` decides what the user does. `chance` decides what must not
matter: the order of loading, copies, surplus calls, overflows and reading a rate.
"""

import collections
import copy
import itertools
import math
import pickle
import random
import warnings

import pytest
import torch
from hypothesis import settings

import lrsched
from lrsched import ScheduleError, to_torch
from tests.backends.torch_rig import adam, sgd, through_disk, update, weight, without_initial_lr

START = lrsched.wsd(1, 60, 12, start=0.1237, end=0.0131, decay=30)
# The model of one group. The user builds it with `base`, and it should apply `scale * s(k)`.
Group = collections.namedtuple("Group", "base scale")
Saved = collections.namedtuple(
    "Saved", "optimizers state s k multiplier form groups slipped is_settled"
)


class Run:
    """A correct loop, beside the model of what it should apply."""

    def __init__(self, seed, chance):
        self.story, self.chance = random.Random(seed), random.Random(f"{seed} {chance}")
        self.make = self.story.choice([sgd, adam])
        self.tensors = self.story.random() < 0.4
        self.form = self.story.choice(["ratios", "scale", "function"])
        scales = iter([1.0, 0.5, 0.25])
        self.groups = [
            [Group(1.0 if self.form == "scale" else x, x) for x in itertools.islice(scales, n)]
            for n in self.story.choice([[1], [2], [1, 1], [2, 1]])
        ]
        self.s, self.k, self.multiplier = START, self.story.choice([0, 0, 9, 20]), 1.0
        self.due, self.slipped, self.saves, self.applied = False, False, [], []
        self.build_optimizers()
        self.build_scheduler(position=self.k or None)
        self.save()

    def number(self, x):
        return torch.tensor(x, dtype=torch.float64) if self.tensors else x

    def schedule(self):
        s = self.s
        return (lambda base: base * s) if self.form == "function" else s

    def build_optimizers(self):
        self.optimizers = []
        for groups in self.groups:
            optimizer = self.make(*(self.number(g.base) for g in groups), lr=self.number(1.0))
            if groups[0].base == 1:  # As when the first group takes the default.
                optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"]
            self.optimizers.append(optimizer)

    def build_scheduler(self, inherits=False, **options):
        if self.form == "scale" and not inherits:
            options["scale"] = [group.scale for groups in self.groups for group in groups]
        given = self.optimizers if len(self.optimizers) > 1 else self.optimizers[0]
        self.scheduler = to_torch(self.schedule(), given, **options)

    def call(self):
        if self.due:
            self.scheduler.step()
            self.due = False

    def apply(self, indices, k):
        for i in indices:
            rates = update(self.optimizers[i])
            rates = rates if isinstance(rates, list) else [rates]
            expected = [group.scale * self.multiplier * self.s(k) for group in self.groups[i]]
            assert rates == pytest.approx(expected, rel=1e-12)
            self.applied.append(rates)
        self.k, self.due = self.k + 1, True

    def an_update(self):
        self.call()
        indices = range(len(self.optimizers))
        self.apply(self.story.sample(indices, self.story.randint(1, len(indices))), self.k)
        if self.story.random() < 0.7:
            self.call()

    def add_a_group(self):
        i = self.story.randrange(len(self.optimizers))
        kind, added = self.story.choice(["stated", "default", "copy"]), {}
        known = [group for groups in self.groups for group in groups]
        j = self.story.randrange(len(known))
        group = {"default": Group(1.0, 1.0), "copy": known[j]}.get(kind)
        if kind == "stated":
            rate = self.story.choice([0.3, 0.7, 2.0])
            group, added = Group(rate, rate), {"initial_lr": rate}
        elif kind == "copy":
            self.scheduler.get_last_lr()  # A group that was just added has no settings to copy yet.
            added = [group for one in self.optimizers for group in one.param_groups][j]
        self.optimizers[i].add_param_group({**added, "params": [weight()]})
        self.groups[i] = [*self.groups[i], group]
        return i

    def a_new_scheduler(self):
        if self.slipped or self.multiplier != 1 or not self.k:
            return
        self.call()
        self.scheduler.get_last_lr()
        if self.chance.random() < 0.5:
            del self.scheduler
        self.build_scheduler(inherits=True, position=self.k)

    def set_a_schedule(self):
        start = self.story.uniform(0.1, 0.9)
        if self.s._depth < 10:
            self.s = lrsched.switch(self.s, self.k, lrsched.warmup_linear(1, 400, 2, start, 0.0131))
        if self.form != "scale":
            self.form = self.story.choice(["ratios", "function"])
        # Calls before the first update count as its past, as they may stand for unseen updates.
        is_ahead = self.scheduler.position > self.k and not self.slipped
        self.scheduler.set_schedule(self.schedule(), allow_change=is_ahead)

    def cut(self):
        factor = self.story.uniform(0.1, 0.9)
        self.scheduler.rescale(factor)
        self.multiplier *= factor

    def seek(self):
        if not self.slipped:  # It would say where the run is, which is what a slip leaves open.
            self.k = self.story.randrange(50)
            self.scheduler.seek(self.k, allow_change=True)
            self.due = False

    def save(self):
        parts = [*self.optimizers, self.scheduler]
        order = self.chance.sample(range(len(parts)), len(parts))
        *states, state = dict(
            sorted((i, through_disk(parts[i].state_dict())) for i in order)
        ).values()
        assert self.slipped or state["position"] == self.k
        model = self.s, self.k, self.multiplier, self.form, list(self.groups), self.slipped
        rate = self.multiplier * self.s(self.k)
        is_settled = states[0]["param_groups"][0]["lr"] == pytest.approx(rate)
        self.saves.append(Saved(states, state, *model, is_settled))

    def fits(self, saved):
        return (saved.s, saved.form, saved.groups) == (self.s, self.form, self.groups)

    def restore(self, saved, optimizers=True, states=1, anew=False, **options):
        anew = anew or not self.fits(saved)
        self.s, self.k, self.multiplier, self.form, groups, slipped = saved[2:-1]
        self.slipped = slipped or (self.slipped and not anew)
        self.groups, self.due = list(groups), self.due and not (states or anew)
        actions = [*range(len(groups) * optimizers), *["state"] * states]
        self.chance.shuffle(actions)
        if anew:
            self.build_optimizers()
            last = actions.index("state") if states else len(actions)
            actions.insert(self.chance.randint(0, last), "build")
        # A distributed checkpoint drops initial_lr, and then only Adam shows that it was restored.
        strip = all(one["state"] for one in saved.optimizers) and self.chance.random() < 0.3
        self.slipped |= not states
        for action in actions:
            if action == "build":
                self.build_scheduler(**options)
            elif action == "state":
                self.scheduler.load_state_dict(saved.state)
            else:
                one = copy.deepcopy(saved.optimizers[action])
                self.optimizers[action].load_state_dict(without_initial_lr(one) if strip else one)

    def resume(self):
        saved, states = self.story.choice(self.saves[-3:]), self.chance.randint(1, 2)
        self.restore(saved, states=states, anew=self.chance.random() < 0.6)

    def something_that_changes_nothing(self):
        pair, action = (self.optimizers, self.scheduler), self.chance.randrange(14)
        if action == 0:
            self.optimizers, self.scheduler = copy.deepcopy(pair)
        elif action == 1:
            self.optimizers, self.scheduler = pickle.loads(pickle.dumps(pair))
            self.scheduler.set_schedule(self.schedule())  # A function stays out of a pickle.
        elif action == 2:
            self.scheduler.get_last_lr()
        elif action == 3 and not self.slipped:
            expected = self.multiplier * self.s(self.k)
            assert self.scheduler.next_rate() == pytest.approx(expected, rel=1e-12)
        elif action == 4:
            self.optimizers[0].load_state_dict(self.optimizers[0].state_dict())
        elif action in (5, 6):
            if action == 6:
                self.overflow()
            self.scheduler.step()
            self.due = False

    def overflow(self):
        scaler, optimizer = torch.amp.GradScaler("cpu"), self.optimizers[0]
        scaler.scale(optimizer.param_groups[0]["params"][0] * torch.inf).backward()
        scaler.step(optimizer)
        optimizer.zero_grad()

    def actions(self):
        edits = [self.add_a_group, self.a_new_scheduler, self.set_a_schedule, self.seek, self.cut]
        return [self.an_update] * 7 + [self.resume, self.save] * 2 + edits

    def act(self):
        self.story.choice(self.actions())()
        self.something_that_changes_nothing()

    def go_on(self, actions):
        for _ in range(actions):
            self.act()
        return self


class CarelessRun(Run):
    """After a slip, anything may be refused. The run then restarts from a sound checkpoint."""

    refusals = 0

    def miss_calls(self):
        self.call()
        everyone, k = range(len(self.optimizers)), self.k
        self.apply(everyone, k)
        self.slipped = True
        for _ in range(self.story.randint(1, 2)):
            self.apply(everyone, k)  # These keep the rate before them.
        self.call()

    def one_with_a_past(self):
        self.an_update()  # A position that was just given would stand for this restore too.
        self.call()
        self.save()
        # An Adam that has made no update is as new. Plain SGD shows its position only by its rate.
        # If that is a neighbour's, as while a call is due, surplus calls can fast-forward to there.
        if self.make is sgd:
            return self.story.choice([x for x in self.saves if x.is_settled])
        return self.story.choice([x for x in self.saves if any(o["state"] for o in x.optimizers)])

    def restore_only_the_optimizers(self):
        self.restore(self.one_with_a_past(), states=0, anew=self.story.random() < 0.5)

    def restore_only_the_scheduler(self):
        self.slipped = True
        self.restore(self.story.choice(self.saves), False, anew=self.story.random() < 0.5)

    def give_a_position_for_a_state(self):
        saved = self.one_with_a_past()
        if not saved.slipped and saved.k and self.story.random() < 0.5:
            self.restore(saved, states=0, anew=True, position=saved.k)
        else:
            self.restore(saved, states=0, anew=True)
            for _ in range(saved.k):
                self.scheduler.step()

    def mix_two_checkpoints(self):
        saved = self.story.choice(self.saves)
        other = self.story.choice([one for one in self.saves if one.groups == saved.groups])
        self.restore(saved._replace(optimizers=other.optimizers, slipped=True), anew=True)

    def write_a_rate(self):
        self.scheduler.get_last_lr()
        self.slipped, group = True, self.story.choice(self.optimizers).param_groups[-1]
        group["lr"] *= 0.5

    def add_a_group_with_an_lr(self):
        self.slipped, i = True, self.story.randrange(len(self.optimizers))
        rate = self.story.choice([0.3, 0.9 * self.s(self.k)])
        self.optimizers[i].add_param_group({"params": [weight()], "lr": self.number(rate)})
        is_clear = self.multiplier * self.s(self.k) == self.s.peak
        self.groups[i] = [*self.groups[i], Group(rate, rate if is_clear else math.nan)]
        self.call()
        self.apply([i], self.k)

    def actions(self):
        restores = [self.restore_only_the_optimizers, self.restore_only_the_scheduler]
        restores += [self.give_a_position_for_a_state, self.mix_two_checkpoints]
        slips = [self.miss_calls, self.write_a_rate, self.add_a_group_with_an_lr, *restores]
        return super().actions() * 2 + slips

    def act(self):
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", r"\d+ updates in a row")
                super().act()
        except ScheduleError:
            if not self.slipped:
                raise
            self.refusals += 1
            self.restore([one for one in self.saves if not one.slipped][-1], anew=True)


def seeds(usually):
    """`make fuzz` raises Hypothesis' number of examples, and these with it."""
    return range(10_000 if settings().max_examples > 10_000 else usually)


@pytest.mark.fuzz
def test_correct_loops_are_exact_and_quiet_whatever_the_chance():
    updates = 0
    for seed in seeds(150):
        print("seed", seed)
        one, other = (Run(seed, chance).go_on(25) for chance in "ab")
        assert one.applied == other.applied
        updates += len(one.applied)
    assert updates > 5 * len(seeds(150))


@pytest.mark.fuzz
def test_with_slips_each_rate_is_right_or_an_error_came_first():
    updates = refusals = 0
    for seed in seeds(300):
        print("seed", seed)
        run = CarelessRun(seed, "a").go_on(30)
        updates, refusals = updates + len(run.applied), refusals + run.refusals
    print(updates, "updates and", refusals, "refusals")
    assert updates > 5 * len(seeds(300)) and refusals > len(seeds(300))
