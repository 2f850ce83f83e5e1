"""A twin with Orbax, Flax's own optimizer, parallel processes and a Trainer."""

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
import torch
from flax import nnx
from torch import optim

import lrsched as lr
from lrsched.port import Twin
from tests.port.test_in_jax import S, assert_as_in_torch, build, gradients, stepper
from tests.trainers.chain_job import new_model
from tests.trainers.jobs import launch
from tests.trainers.tiny_trainer import tiny_trainer

pytestmark = pytest.mark.usefixtures("x64")


def test_jit_with_donation_and_a_resume_through_orbax(tmp_path):
    twin = build()[2]
    carry, step = twin.to_jax(), jax.jit(stepper(twin.tx), donate_argnums=0)
    for k in range(2):
        carry, _ = step(carry, gradients(k))
    assert step._cache_size() == 1
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", carry)
        checkpointer.wait_until_finished()
        params = jax.tree.map(jnp.zeros_like, carry[0])
        carry = checkpointer.restore(tmp_path / "state", (params, build()[2].tx.init(params)))
    for k in range(2, 4):
        carry, _ = step(carry, gradients(k))
    assert_as_in_torch(*carry)


def test_flax_nnx_optimizer():
    def trained(updates):
        layer = torch.nn.Linear(2, 3, bias=False).double()
        torch.nn.init.ones_(layer.weight)
        optimizer = optim.AdamW(layer.parameters(), lr=S.peak)
        scheduler = lr.to_torch(S, optimizer)
        for _ in range(updates):
            optimizer.zero_grad()
            (layer(torch.arange(2.0).double()) ** 2).sum().backward()
            optimizer.step()
            scheduler.step()
        return layer, optimizer, scheduler

    layer, *steppers = trained(2)
    twin = Twin(
        layer.named_parameters(),
        *steppers,
        to_tree=lambda named: {"kernel": named["weight"].T},
        from_tree=lambda tree: {"weight": tree["kernel"].T},
    )
    params, opt_state = twin.to_jax()
    model = nnx.Linear(2, 3, use_bias=False, param_dtype=float, rngs=nnx.Rngs(0))
    nnx.update(model, params)
    continuing = optax.GradientTransformation(lambda _: opt_state, twin.tx.update)
    optimizer = nnx.Optimizer(model, continuing, wrt=nnx.Param)
    with pytest.raises(lr.ScheduleError, match="tx.init would start from update 0"):
        nnx.Optimizer(model, twin.tx, wrt=nnx.Param)
    step = nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: (m(jnp.arange(2.0)) ** 2).sum())(m)))
    step(model, optimizer)
    twin.to_torch(nnx.state(model, nnx.Param), optimizer.opt_state)
    torch.testing.assert_close(layer.weight, trained(3)[0].weight, rtol=0, atol=1e-12)


def test_an_nnx_run_goes_to_torch_with_the_whole_state_of_its_optimizer():
    model, tx = nnx.Linear(2, 3, rngs=nnx.Rngs(0)), optax.adam(lr.to_optax(S))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.update(model, nnx.grad(lambda m: m(jnp.arange(2.0)).sum())(model))
    layer = torch.nn.Linear(2, 3)
    twin = Twin.from_optax(
        layer.named_parameters(),
        tx,
        to_tree=lambda named: nnx.State({"kernel": named["weight"].T, "bias": named["bias"]}),
        from_tree=lambda tree: {"weight": tree["kernel"].T, "bias": tree["bias"]},
    )
    twin.to_torch(nnx.as_pure(nnx.state(model)), nnx.state(optimizer))
    assert twin.scheduler.position == 1
    mean = twin.optimizer.state[layer.weight]["exp_avg"]
    torch.testing.assert_close(mean, torch.tensor([[0, 0.1]] * 3))


def test_a_mask_that_flaxs_variables_would_mislead():
    def decays(params):
        return jax.tree.map_with_path(lambda path, _: "bias" not in str(path[-1]), params)

    def twin(box):
        def to_tree(named):
            return nnx.State({name: box(array) for name, array in named.items()})

        def from_tree(tree):
            return {name: jax.tree.leaves(tree[name])[0] for name in tree}

        tx, named = optax.adamw(0.1, mask=decays), torch.nn.Linear(2, 2).named_parameters()
        return Twin.from_optax(named, tx, to_tree=to_tree, from_tree=from_tree)

    groups = twin(lambda array: array).optimizer.param_groups
    assert {group["params"][0].ndim: group["weight_decay"] for group in groups} == {2: 1e-4, 1: 0}
    with pytest.raises(lr.ScheduleError, match="depend on the kind of pytree.*as_pure"):
        twin(nnx.Param)


def test_our_optimizer_under_ddp_and_fsdp2(tmp_path):
    rate = lr.to_optax(lr.ramp(1e-2, 1e-3, 6))
    each = {
        "lamb": optax.chain(optax.clip_by_global_norm(0.1), optax.lamb(rate, weight_decay=0.1)),
        "every step": optax.chain(
            optax.scale_by_lion(mu_dtype=jnp.bfloat16),
            *(
                getattr(optax, f"scale_by_{name}")()
                for name in ("rss", "amsgrad", "adamax", "radam")
            ),
            *(getattr(optax, f"scale_by_{name}")() for name in ("adadelta", "rms", "stddev")),
            optax.clip(2.0),
            optax.clip_by_block_rms(0.5),
            optax.scale_by_param_block_rms(),
            optax.ema(0.5),
            optax.sgd(rate, 0.9),
        ),
        "adafactor": optax.adafactor(rate, 2),
    }
    for name, tx in each.items():
        Twin.from_optax(new_model().named_parameters(), tx).save(tmp_path / f"{name}.optimizer")
    for gaps in launch("chain_job.py", tmp_path, processes=2):
        assert "these are sharded" in gaps.pop("adafactor fsdp2")
        assert len(gaps) == 5
        assert all(gap <= 1e-14 for gap in gaps.values()), gaps


def test_a_trainers_checkpoint(tmp_path):
    """The guide's recipe, with the gradients of Trainer's own next update."""

    def trainer(**changes):
        made = tiny_trainer(
            tmp_path, weight_decay=0.1, warmup_steps=2, max_grad_norm=0.1, **changes
        )
        made.model.double()
        return made

    seen, whole = [], trainer(max_steps=5)
    clip = whole.accelerator.clip_grad_norm_

    def record(*arguments):
        seen.append({name: w.grad.numpy().copy() for name, w in whole.model.named_parameters()})
        return clip(*arguments)

    whole.accelerator.clip_grad_norm_ = record
    whole.train()
    with pytest.raises(lr.ScheduleError, match="trainer.optimizer.optimizer and max_norm="):
        Twin(whole.model.named_parameters(), whole.optimizer, whole.lr_scheduler)

    new, folder = trainer(max_steps=5), tmp_path / "checkpoint-4"
    new.model = type(new.model).from_pretrained(folder, dtype=torch.float64)
    new.create_optimizer_and_scheduler(5)
    new.optimizer.load_state_dict(torch.load(folder / "optimizer.pt"))
    new.lr_scheduler.load_state_dict(torch.load(folder / "scheduler.pt"))
    named, max_norm = new.model.named_parameters(), new.args.max_grad_norm
    twin = Twin(named, new.optimizer, new.lr_scheduler, max_norm=max_norm)
    params, opt_state = twin.to_jax()
    params = optax.apply_updates(params, twin.tx.update(seen[4], opt_state, params)[0])
    for name, weight in whole.model.named_parameters():
        assert abs(params[name] - weight.detach().numpy()).max() <= 1e-12
