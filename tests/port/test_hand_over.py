"""What a twin refuses or tells, and the layouts that it takes."""

import copy
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler

import lrsched as lr
from lrsched import ScheduleError, ScheduleWarning
from lrsched.backends import optax as lr_optax
from lrsched.port import Twin
from tests.port.rig import Run, network

pytestmark = pytest.mark.usefixtures("x64")

S = lr.warmup_cosine(3e-3, 200, 20)
STEERED = lr_optax.steerable(S).init()


def adamw(model, **options):
    optimizer = optim.AdamW(model.parameters(), lr=3e-3)
    return optimizer, lr.to_torch(S, optimizer, **options)


def step_lr(model, kind=optim.AdamW):
    return (optimizer := kind(model.parameters())), lr_scheduler.StepLR(optimizer, 2)


def stepped(tx, params, opt_state):
    updates, opt_state = tx.update(jax.tree.map(jnp.ones_like, params), opt_state, params)
    return optax.apply_updates(params, updates), opt_state


def snapshot(run):
    states = [one.state_dict() for one in (run.model, *run.optimizers, *run.schedulers)]
    return json.dumps(states, default=lambda tensor: tensor.tolist())


class AdamW(optim.AdamW):
    pass


def with_a_future_option(weights):
    optimizer = optim.Adam(weights)
    optimizer.defaults["cautious"] = optimizer.param_groups[0]["cautious"] = True
    return optimizer


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (AdamW, "no twin of tests.port.test_hand_over.AdamW"),
        (lambda w: optim.SGD([one.detach() for one in w]), "would take all for frozen"),
        (optim.Rprop, "no twin of torch.optim.rprop.Rprop"),
        (lambda w: optim.SGD(w, differentiable=True), "SGD does not follow differentiable=True"),
        (with_a_future_option, "does not follow cautious=True"),
        (lambda w: optim.SGD([*w, torch.ones(7, requires_grad=True)]), r"shape \(7,\) that is not"),
        (lambda w: [optim.SGD(w), optim.Adam(w[:1])], "'0.weight' is in the optimizers twice"),
    ],
)
def test_optimizers_that_are_refused(build, message):
    model = network()
    with pytest.raises(ScheduleError, match=message):
        Twin(model.named_parameters(), build(list(model.parameters())))


def test_a_schedule_of_a_whole_number_is_refused():
    weight = torch.ones(2, 2, requires_grad=True)
    optimizer = optim.Muon([weight])
    with pytest.raises(ScheduleError, match="does not follow ns_steps=ramp"):
        Twin({"w": weight}, optimizer, lr.to_torch({"ns_steps": lr.ramp(5, 1, 9)}, optimizer))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: {"named_parameters": m.parameters()}, r"pass model.named_parameters\(\)"),
        (lambda m: {"named_parameters": m}, r"pass model.named_parameters\(\)"),
        (lambda m: {"named_parameters": m.state_dict()}, "not among named_parameters"),
        (lambda m: {"named_parameters": {"z": torch.ones(1) * 1j}}, "'z' is a Tensor of.*complex"),
        (lambda m: {"scheduler": adamw(network())[1]}, "optimizer that the twin was not given"),
        (lambda m: {"scheduler": print}, "not a torch LRScheduler"),
        (lambda m: {"scheduler": None}, r"not given it; pass scheduler=.*constant\(0\)"),
        (lambda m: {"scheduler": [S, S]}, "one for each of the 1"),
        (
            lambda m: {"named_parameters": {"a": m[0].bias, "b": m[0].bias.detach()}},
            "'a' and 'b' are two parameters over one memory",
        ),
        (lambda m: {"max_norm": 0}, "max_norm=0"),
        (lambda m: {"updates_per_step": 9}, "updates_per_step=9 is only for a stock scheduler"),
        (lambda m: {"to_tree": dict}, "both or neither"),
    ],
)
def test_arguments_that_are_refused(change, message):
    optimizer, scheduler = adamw(model := network())
    right = {"named_parameters": model.named_parameters(), "scheduler": scheduler}
    with pytest.raises(ScheduleError, match=message):
        Twin(optimizer=optimizer, **right | change(model))


def test_schedulers_that_do_not_set_the_rates_alone():
    optimizer, replaced = adamw(model := network())
    scheduler = lr.to_torch(S, optimizer)
    with pytest.raises(ScheduleError, match="detached"):
        Twin(model.named_parameters(), optimizer, replaced)
    with pytest.raises(ScheduleError, match="two schedulers"):
        Twin(model.named_parameters(), optimizer, [scheduler, scheduler])


def test_signs_that_torch_does_more():
    model = network()
    with pytest.raises(ScheduleError, match="2.weight.*in no optimizer"):
        Twin(model.named_parameters(), optim.SGD(model[0].parameters()))
    optimizer = optim.SGD(model.parameters())
    optimizer.register_step_pre_hook(print)
    with pytest.warns(ScheduleWarning, match="step hook <built-in function print>"):
        Twin(model.named_parameters(), optimizer)


def test_a_scheduler_that_is_stepped_per_epoch_is_refused():
    run = Run(step_lr)
    scheduler = run.schedulers.pop()
    run.in_torch(5).schedulers.append(scheduler)
    with pytest.raises(ScheduleError, match="its step 0, .* has made 5 updates"):
        run.twin.to_jax()
    scheduler.step()
    with pytest.raises(ScheduleError, match="its step 1, .* has made 5 updates"):
        run.twin.to_jax()
    with pytest.raises(ScheduleError, match="per_epoch"):
        Run(lambda model: adamw(model, clock="calls")).twin.to_jax()
    run = Run(lambda model: step_lr(model, optim.SGD)).in_torch(1)
    with pytest.raises(ScheduleError, match="keeps no count.*updates_per_step=1"):
        run.twin.to_jax()
    assert lr_optax.position(run.new_twin(updates_per_step=1).to_jax()[1]) == 1


@pytest.mark.parametrize("kind", [optim.AdamW, optim.SGD])
def test_a_weight_without_a_gradient_is_told(kind):
    model = network()
    model.unused = torch.nn.Parameter(torch.ones(1))
    groups = [{"params": [model.unused]}, {"params": list(model.parameters())[1:]}]
    run = Run(lambda _: kind(groups), model=model).in_torch(2)
    model.zero_grad(set_to_none=kind is optim.AdamW)
    with pytest.warns(ScheduleWarning, match=r"\['unused'\] have had fewer updates"):
        run.twin.to_jax()


def test_a_frozen_weight_with_a_gradient_is_refused():
    run = Run(adamw).in_torch(1)
    run.model[0].bias.requires_grad_(False)
    with pytest.raises(ScheduleError, match="0.bias.*still have a gradient"):
        run.twin.to_jax()


def test_a_hand_over_before_a_stock_schedulers_step_is_refused():
    run = Run(step_lr).in_torch(2)
    twin = run.new_twin(updates_per_step=1)
    run.schedulers.pop()
    run.in_torch(1)
    with pytest.raises(ScheduleError, match="3 updates, and the scheduler is at 2"):
        twin.to_jax()


def test_init_is_refused_once_the_optimizer_or_the_scheduler_has_begun():
    for make in (lambda m: optim.AdamW(m.parameters()), lambda m: step_lr(m, optim.SGD)):
        run = Run(make)
        params, _ = run.twin.to_jax()
        assert lr_optax.position(run.twin.tx.init(params)) == 0
        with pytest.raises(ScheduleError, match="tx.init would start from update 0"):
            run.in_torch(1).twin.tx.init(params)


def test_a_position_without_moments_goes_over_as_it_is():
    _, opt_state = Run(lambda model: adamw(model, position=100)).twin.to_jax()
    assert (lr_optax.position(opt_state), opt_state.cohorts[0].steps) == (100, 0)


def test_what_a_table_does_not_hold_is_refused():
    class Decaying(lr_scheduler.LRScheduler):
        def get_lr(self):
            self.optimizer.param_groups[0]["weight_decay"] = self.last_epoch
            return self.base_lrs

    with pytest.raises(ScheduleError, match="weight_decay=1, and the twin has 0"):
        Run(lambda m: (one := optim.SGD(m.parameters()), Decaying(one))).new_twin(total=9)
    optimizer = optim.SGD((model := network()).parameters(), lr=1)
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda k: 1 / (1 + k))
    twin = Twin(model.named_parameters(), optimizer, scheduler, total=4)
    params, opt_state = twin.to_jax()
    with pytest.raises(ScheduleError, match="step 9 .* lr=0.1, and the twin has 0.25"):
        twin.to_torch(params, lr_optax.seek(opt_state, 9))
    twin.to_torch(params, lr_optax.seek(opt_state, 4))


def test_a_hand_over_between_an_update_and_its_call_of_step():
    run = Run(adamw).in_torch(3)
    twin, scheduler = run.twin, run.schedulers.pop()
    params, opt_state = run.in_torch(1).twin.to_jax()
    assert lr_optax.position(opt_state) == 4
    twin.to_torch(*stepped(twin.tx, params, opt_state))
    scheduler.step()
    assert run.optimizers[0].param_groups[0]["lr"] == S(5)


def test_float64_needs_the_flag():
    with jax.enable_x64(False), pytest.raises(ScheduleError, match="jax_enable_x64"):
        Run(adamw).twin.to_jax()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_weights_are_told_and_go_there_and_back(dtype):
    run = Run(adamw, model=network(dtype)).in_torch(1)
    with pytest.warns(ScheduleWarning, match="so they will part"):
        params, opt_state = run.twin.to_jax()
    before = snapshot(run)
    run.twin.to_torch(params, opt_state)
    assert snapshot(run) == before
    types = [leaf.dtype for leaf in jax.tree.leaves((params, opt_state))]
    assert [x.dtype for x in jax.tree.leaves(stepped(run.twin.tx, params, opt_state))] == types


@pytest.mark.parametrize(
    "change",
    [
        lambda run: run.schedulers[0].cooldown(9),
        lambda run: run.optimizers[0].param_groups[0].update(eps=1),
        lambda run: run.model[0].requires_grad_(False),
    ],
)
def test_a_twin_that_is_out_of_date(change):
    run = Run(adamw).in_torch(3)
    handed = run.twin.to_jax()
    change(run)
    for hand_over in (run.twin.to_jax, lambda: run.twin.to_torch(*handed)):
        with pytest.raises(ScheduleError, match="build a new Twin"):
            hand_over()


def test_a_rate_that_was_written_over_a_stock_schedulers():
    run = Run(lambda m: (one := optim.Adam(m.parameters()), lr_scheduler.LinearLR(one)))
    twin, run.in_torch(7).optimizers[0].param_groups[0]["lr"] = run.twin, 0.5
    with pytest.raises(ScheduleError, match="lr=0.5, and the twin has 0.001"):
        twin.to_jax()


def of_another(make, model=None):
    return Run(make, model=model).twin.to_jax()[1]


def in_two_groups(model):
    return optim.AdamW([{"params": layer.parameters()} for layer in model[::2]])


def one_cycle(model):
    optimizer = optim.AdamW(model.parameters())
    return optimizer, lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)


def accumulating(params, opt_state):
    wrapped = optax.MultiSteps(optax.identity(), 2).init(params)
    return params, wrapped._replace(inner_opt_state=opt_state, mini_step=jnp.int32(1))


@pytest.mark.parametrize(
    ("make", "spoil", "message"),
    [
        (adamw, lambda p, s: ({k: p[k] for k in list(p)[1:]}, s), "params lacks '0.bias'"),
        (adamw, lambda p, s: (p | {"extra": p["0.bias"]}, s), "has 'extra', which is surplus"),
        (adamw, lambda p, s: (p | {"2.bias": jnp.ones(1)}, s), r"\(1,\), not \(3,\)"),
        (adamw, lambda p, s: (p | {"2.weight": p["2.weight"].T}, s), r"'2.weight' in shape \(8, 3"),
        (adamw, lambda p, s: (list(p.values()), s), "no mapping from torch's names"),
        (adamw, lambda p, s: (p, optax.adamw(1).init(p)), "states of 0 twins"),
        (adamw, lambda p, s: (p, of_another(lambda m: optim.Adamax(m.parameters()))), "exp_inf"),
        (in_two_groups, lambda p, s: (p, of_another(adamw)), "other parameter groups"),
        (adamw, accumulating, "accumulated gradients"),
        (step_lr, lambda p, s: (p, lr_optax.seek(s, 1)), "StepLR cannot go back from 3"),
        (
            step_lr,
            lambda p, s: (p, lr_optax.rescale(s._replace(schedule=STEERED), 0.5)),
            "rescaled by 0.5",
        ),
        (one_cycle, lambda p, s: (p, lr_optax.seek(s, 20)), "cannot take 17 more steps"),
    ],
)
def test_a_wrong_hand_over_changes_nothing(make, spoil, message):
    run = Run(make).in_torch(3)
    before, handed = snapshot(run), stepped(run.twin.tx, *run.twin.to_jax())
    with pytest.raises(ScheduleError, match=message):
        run.twin.to_torch(*spoil(*handed))
    assert snapshot(run) == before


def test_the_two_sides_share_no_memory_and_torch_keeps_its_tensors():
    run = Run(adamw).in_torch(3)
    state = run.optimizers[0].state[run.model[0].weight]
    tensors, handed = dict(state), run.twin.to_jax()
    copies, then = copy.deepcopy(jax.device_get(handed)), snapshot(run)
    run.in_torch(2).twin.to_torch(*handed)
    assert snapshot(run) == then
    assert all(state[key] is tensors[key] for key in tensors)
    run.in_torch(2)
    jax.tree.map(np.testing.assert_array_equal, handed, copies)


@pytest.mark.parametrize("plateau", [None, lr.Plateau()])
def test_a_cut_in_jax_comes_back(plateau):
    run = Run(lambda model: adamw(model, plateau=plateau)).in_torch(30)
    twin = run.new_twin(steerable=plateau is None)
    params, opt_state = twin.to_jax()
    twin.to_torch(*stepped(twin.tx, params, lr_optax.rescale(opt_state, 0.25)))
    assert run.optimizers[0].param_groups[0]["lr"] == 0.25 * S(31)


def test_a_cut_in_torch_after_the_twin_was_built():
    run = Run(adamw)
    twin = run.twin
    run.in_torch(3).schedulers[0].rescale(0.5)
    assert lr_optax.next_rate(S, twin.to_jax()[1]) == 0.5 * S(3)


def test_a_cut_before_the_first_update_is_in_a_new_state():
    run = Run(adamw)
    twin, (params, _) = run.twin, run.twin.to_jax()
    run.schedulers[0].rescale(0.5)
    assert lr_optax.next_rate(S, lr_optax.seek(twin.tx.init(params), 3)) == 0.5 * S(3)


def test_no_way_to_the_other_side_takes_epochs_for_updates(tmp_path):
    params, opt_state = Run(adamw).twin.to_jax()
    twin = Run(lambda model: adamw(model, clock="calls")).twin
    for leave in (
        lambda: twin.tx.init(params),
        lambda: twin.to_torch(params, opt_state),
        lambda: twin.save(tmp_path / "optimizer.json"),
        twin.stock_call,
    ):
        with pytest.raises(ScheduleError, match="per_epoch"):
            leave()
    run = Run(lambda model: adamw(model, clock="calls")).in_torch(3)  # Its count confirms them.
    params, opt_state = run.twin.to_jax()
    run.twin.to_torch(*stepped(run.twin.tx, params, opt_state))
    assert run.optimizers[0].param_groups[0]["lr"] == S(4)


@pytest.mark.parametrize("scheduled", [1, 2])
def test_one_optimizers_cut_or_rule_does_not_go_to_another(tmp_path, scheduled):
    weights = {name: torch.ones(1, requires_grad=True) for name in "ab"}
    optimizers = [optim.SGD([one], lr=S.peak) for one in weights.values()]
    each = zip(optimizers, [lr.Plateau(), None][:scheduled], strict=False)
    schedulers = [lr.to_torch(S, one, plateau=rule) for one, rule in each]
    twin, file = Twin(weights, optimizers, schedulers), tmp_path / "optimizer.json"
    with pytest.raises(ScheduleError, match="a plateau rule.*over all groups"):
        twin.save(file)
    schedulers[0].rescale(0.5)
    for leave in (twin.to_jax, lambda: twin.save(file)):
        with pytest.raises(ScheduleError, match="steered apart|rescaled by 0.5"):
            leave()


def test_a_round_trip_keeps_what_the_plateau_rule_has_seen():
    rule, constant = lr.Plateau(factor=0.5, patience=1), lr.constant(3e-3)
    run = Run(lambda model: adamw(model, plateau=rule)).in_torch(3)
    twin = run.new_twin(tx=optax.adamw(lr.to_optax(S), weight_decay=0.01))
    for loss in (1, 2, 2):  # The second bad one is due to cut.
        run.schedulers[0].report(loss)
        if run.schedulers[0].next_rate() == S(3):
            twin.to_torch(*twin.to_jax())
    assert run.schedulers[0].next_rate() == 0.5 * S(3)

    weight = torch.ones(1, requires_grad=True)
    twin = Twin({"w": weight}, optim.AdamW([weight], lr=3e-3), steerable=True)
    params, opt_state = twin.to_jax()
    for loss in (1, 2):
        twin.to_torch(params, lr_optax.report(rule, opt_state, loss))
        params, opt_state = twin.to_jax()
    assert lr_optax.next_rate(constant, lr_optax.report(rule, opt_state, 2)) == 1.5e-3


def test_a_cycle_may_count_epochs_too_and_a_file_needs_no_position(tmp_path):
    run = Run(one_cycle)
    scheduler = run.schedulers.pop()
    run.in_torch(6).schedulers.append(scheduler)
    scheduler.step()
    with pytest.raises(ScheduleError, match="say how often the scheduler is stepped"):
        run.new_twin().to_jax()
    run.new_twin(updates_per_step=4).save(tmp_path / "optimizer.json")
    assert (tmp_path / "optimizer.json").exists()


def test_a_new_state_is_laid_out_as_its_weight():
    """A fused kernel walks both in the order of their memory."""
    weight = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last).requires_grad_()
    twin = Twin({"w": weight}, optimizer := optim.AdamW([weight], fused=True))
    twin.to_torch(*stepped(twin.tx, *twin.to_jax()))
    assert optimizer.state[weight]["exp_avg"].stride() == weight.stride()


def split(named):
    """Halves of a fused weight, transposed; a second use of one; and a scale kept less 1."""
    first, second = jnp.split(named["fused"], 2)
    return [first.T, second.T, {"again": first, "offset": (named["scale"] - 1) * 3}]


def joined(tree):
    return {"fused": jnp.concatenate([tree[0].T, tree[1].T]), "scale": tree[2]["offset"] / 3 + 1}


def test_a_pytree_of_ones_own():
    def loss(first, second, again, scale):
        return ((first @ second.T @ again * scale - 1) ** 2).mean()

    def build():
        start = np.random.default_rng(0).normal(size=(5, 3))
        named = {"fused": torch.tensor(start[:4]), "scale": torch.tensor(start[4])}
        return named, optim.Adafactor([w.requires_grad_() for w in named.values()], lr=0.1)

    (expected, optimizer), (named, other) = build(), build()
    twin = Twin(named, other, to_tree=split, from_tree=joined, max_norm=0.5)
    params, opt_state = twin.to_jax()

    @jax.jit
    def step(params, opt_state):
        grads = jax.grad(lambda p: loss(p[0].T, p[1].T, p[2]["again"], p[2]["offset"] / 3 + 1))
        updates, opt_state = twin.tx.update(grads(params), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    for _ in range(5):
        params, opt_state = step(params, opt_state)
        optimizer.zero_grad()
        first, second = expected["fused"].split(2)
        loss(first, second, first, expected["scale"]).backward()
        torch.nn.utils.clip_grad_norm_(expected.values(), 0.5)
        optimizer.step()
    twin.to_torch(params, opt_state)
    torch.testing.assert_close(named, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("to_tree", "from_tree"),
    [
        (lambda named: named["w"].T, lambda tree: {"w": tree}),
        (lambda named: jnp.exp(named["w"]), lambda tree: {"w": jnp.log(tree)}),
    ],
    ids=["a square that is not transposed back", "not linear"],
)
def test_functions_that_are_refused(to_tree, from_tree):
    weight = torch.zeros(3, 3, requires_grad=True)
    with pytest.raises(ScheduleError, match="'w' does not come back"):
        Twin({"w": weight}, optim.SGD([weight]), to_tree=to_tree, from_tree=from_tree)


def test_a_tied_weight_under_two_names():
    weight = torch.ones(2, dtype=torch.float64, requires_grad=True)
    twin = Twin({"in": weight, "out": weight}, optim.SGD([weight], lr=0.25, weight_decay=1))
    params, opt_state = stepped(twin.tx, *twin.to_jax())
    assert params["in"].tolist() == params["out"].tolist() == [1 - 0.25 * (1 + 1 + 1)] * 2
    with pytest.raises(ScheduleError, match="'in' and 'out' are one tied weight"):
        twin.to_torch(params | {"out": params["out"] + 1}, opt_state)
    twin.to_torch(params, opt_state)
    assert weight.tolist() == [0.25, 0.25]


def test_updates_that_are_refused():
    twin = Run(adamw).twin
    params, opt_state = twin.to_jax()
    for arguments, message in [
        ((params, opt_state), "needs the weights"),
        ((params, optax.adam(1).init(params), params), "is no twin's"),
        ((params | {"2.weight": params["2.weight"].T}, opt_state, params), "grads has.*2.weight"),
    ]:
        with pytest.raises(ScheduleError, match=message):
            twin.tx.update(*arguments)


def test_an_array_that_torch_cannot_take_changes_nothing():
    run = Run(adamw).in_torch(1)
    before, (params, opt_state) = snapshot(run), stepped(run.twin.tx, *run.twin.to_jax())
    with pytest.raises(TypeError):
        run.twin.to_torch(params | {"2.bias": jnp.ones(3, jnp.float8_e4m3fn)}, opt_state)
    assert snapshot(run) == before
