"""Seeded histories of a torch run, against "update k applies scale * s(k), or the user is told".

Each run has two generators. `story` decides what the user does. `chance` decides what must not
matter: the order of loading, copies, reading a rate, and which object holds a number.
"""

import collections
import copy
import itertools
import pickle
import random
import warnings

import pytest
import torch

import lrsched
from lrsched import ScheduleWarning, to_torch
from tests.backends.test_torch_resume import without_initial_lr
from tests.backends.torch_rig import adam, sgd, through_disk, update, weight

SEEDS = range(210)
START = lrsched.warmup_cosine(1, 400, 3, start=0.1237, end=0.0131)
# The model of one group. The user builds it with `base`, and it should apply `scale * s(k)`.
Group = collections.namedtuple("Group", "base scale")


class Run:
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
        self.s, self.k, self.due, self.saved, self.applied = START, 0, False, None, []
        self.build_optimizers()
        self.build_scheduler()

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

    # What a correct loop can do

    def call(self):
        if self.due:
            self.scheduler.step()
            self.due = False

    def an_update(self):
        self.call()
        indices = range(len(self.optimizers))
        for i in self.story.sample(indices, self.story.randint(1, len(indices))):
            rates = update(self.optimizers[i])
            expected = [group.scale * self.s(self.k) for group in self.groups[i]]
            self.applied.append((rates if isinstance(rates, list) else [rates], expected))
        self.k, self.due = self.k + 1, True
        if self.story.random() < 0.7:
            self.call()

    def add_a_group(self):
        i = self.story.randrange(len(self.optimizers))
        kind, added = self.story.choice(["typed", "default", "follower"]), {"params": [weight()]}
        known = [group for groups in self.groups for group in groups]
        live = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        j = self.story.randrange(len(known))
        if kind == "default":
            group = Group(1.0, 1.0)
        elif kind == "typed":
            rate = self.story.choice([0.3, 0.7, 2.0])
            group, added["lr"] = Group(rate, rate), self.number(rate)
            if self.chance.random() < 0.5:
                added = {**live[j], **added}
        else:
            group, rate = known[j], self.scheduler.get_last_lr()[j]
            ways = [
                {"lr": live[j]["lr"]},
                {"lr": rate},
                {"lr": self.number(float(repr(float(rate))))},
                {"lr": self.number(self.scheduler.next_rate(j))},
                live[j],
            ]
            added = {**self.chance.choice(ways), **added}
        self.optimizers[i].add_param_group(added)
        self.groups[i] = [*self.groups[i], group]

    def a_new_scheduler(self):
        self.call()
        if self.chance.random() < 0.5:
            del self.scheduler
        self.build_scheduler(inherits=True, position=self.k)

    def set_a_schedule(self):
        start = self.story.uniform(0.1, 0.9)
        if self.s._depth < 10:
            self.s = lrsched.switch(self.s, self.k, lrsched.warmup_linear(1, 400, 2, start, 0.0131))
        if self.form != "scale":
            self.form = self.story.choice(["ratios", "function"])
        self.scheduler.set_schedule(self.schedule())

    def seek(self):
        self.k = self.story.randrange(50)
        self.scheduler.seek(self.k)
        self.due = self.due and self.chance.random() < 0.5

    def save(self):
        parts = [*self.optimizers, self.scheduler]
        order = self.chance.sample(range(len(parts)), len(parts))
        states = dict(sorted((i, through_disk(parts[i].state_dict())) for i in order))
        assert states[len(parts) - 1]["position"] == self.k
        self.saved = list(states.values()), (self.s, self.k, self.due, self.form, list(self.groups))

    def resume(self, anew=False):
        if not self.saved:
            return
        (*saved, state), model = self.saved
        in_place = (model[0], *model[3:]) == (self.s, self.form, self.groups)
        self.s, self.k, due, self.form, groups = model
        self.groups, self.due = list(groups), due and self.chance.random() < 0.5
        actions = [*range(len(saved)), *["state"] * self.chance.randint(1, 2)]
        self.chance.shuffle(actions)
        if anew or not in_place or self.chance.random() < 0.6:
            self.build_optimizers()
            actions.insert(self.chance.randint(0, actions.index("state")), "build")
        # A distributed checkpoint drops initial_lr, and then only Adam shows that it was restored.
        strip = all(one["state"] for one in saved) and self.chance.random() < 0.3
        for action in actions:
            if action == "build":
                self.build_scheduler()
            elif action == "state":
                self.scheduler.load_state_dict(state)
            else:
                one = copy.deepcopy(saved[action])
                self.optimizers[action].load_state_dict(without_initial_lr(one) if strip else one)

    def something_that_changes_nothing(self):
        pair, action = (self.optimizers, self.scheduler), self.chance.randrange(12)
        if action == 0:
            self.optimizers, self.scheduler = copy.deepcopy(pair)
        elif action == 1:
            self.optimizers, self.scheduler = pickle.loads(pickle.dumps(pair))
            self.scheduler.set_schedule(self.schedule())  # A function stays out of a pickle.
        elif action == 2:
            self.scheduler.get_last_lr()
        elif action == 3:
            assert self.scheduler.next_rate() == pytest.approx(self.s(self.k), rel=1e-12)
        elif action == 4:
            self.optimizers[0].load_state_dict(self.optimizers[0].state_dict())

    def go_on(self, actions):
        weighted = [self.an_update] * 6 + [self.resume, self.save] * 2
        weighted += [self.add_a_group, self.a_new_scheduler, self.set_a_schedule, self.seek]
        for _ in range(actions):
            self.story.choice(weighted)()
            self.something_that_changes_nothing()
        return self

    def is_right(self):
        return all(got == pytest.approx(expected, rel=1e-12) for got, expected in self.applied)

    # What a careless loop does

    def miss_a_call(self):
        self.an_update()
        self.call()
        for optimizer in self.optimizers:
            update(optimizer)
        self.k += 1
        for optimizer in self.optimizers:
            update(optimizer)
        self.k, self.due = self.k + 1, True

    def roll_back_an_optimizer(self):
        self.an_update()
        self.save()
        for _ in range(self.story.randint(2, 4)):
            self.an_update()
        if self.chance.random() < 0.5:
            self.optimizers[0].state_dict()
        self.optimizers[0].load_state_dict(self.saved[0][0])
        self.k = self.saved[1][1]

    def set_a_rate_by_hand(self):
        self.an_update()
        self.call()
        for optimizer in self.optimizers:
            optimizer.param_groups[-1]["lr"] = 0.0777

    def mix_two_checkpoints(self):
        self.save()
        state = self.saved[0][-1]
        for _ in range(4):
            self.an_update()
        self.call()
        self.save()
        self.saved[0][-1] = state
        self.resume(anew=True)


def test_correct_loops_are_exact_and_quiet_whatever_the_chance():
    updates = 0
    for seed in SEEDS:
        one, other = (Run(seed, chance).go_on(25) for chance in "ab")
        assert one.is_right(), seed
        assert one.applied == other.applied, seed
        updates += len(one.applied)
    assert updates > 5 * len(SEEDS)


def test_surplus_calls_change_no_rate():
    for seed in SEEDS[:60]:
        run = Run(seed, "a").go_on(10)
        run.call()
        with pytest.warns(ScheduleWarning, match="once after each update"):
            for _ in range(3):
                run.scheduler.step()
                run.scheduler.step()
                run.an_update()
                run.call()
        assert run.is_right(), seed


@pytest.mark.parametrize(
    "fault",
    [Run.miss_a_call, Run.roll_back_an_optimizer, Run.set_a_rate_by_hand, Run.mix_two_checkpoints],
    ids=lambda fault: fault.__name__,
)
def test_a_wrong_rate_is_never_silent(fault):
    for seed in SEEDS[:60]:
        run = Run(seed, "a").go_on(10)
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always", ScheduleWarning)
            fault(run)
            run.an_update()
            run.call()
        assert not run.is_right(), seed
        assert [warning.category for warning in told] == [ScheduleWarning], seed
