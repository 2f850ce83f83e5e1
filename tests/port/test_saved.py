"""A twin's file, and each side's restart from it."""

import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch import optim

import lrsched as lr
from lrsched import ScheduleError
from lrsched.backends.optax import seek, steered
from lrsched.port import Twin, load_optimizer, load_tx
from tests.port.optax_rig import LAYOUT, gap, in_torch, new_weights, start, trainer
from tests.port.test_from_optax import CHAINS, EVERYTHING, RATE, S
from tests.port.test_pairing import build
from tests.trainers.jobs import run_ranks

pytestmark = pytest.mark.usefixtures("x64")


def cooled_and_cut():
    in_torch(*(run := build(optim.AdamW, lr.constant(1e-2), vectors={"lr": 1e-3})), 0, 5)
    run[2].cooldown(10)
    run[2].rescale(0.5)
    in_torch(*run, 5, 8)
    return run[0], Twin(*run)


def from_optax():
    tx = steered(lambda learning_rate: optax.adafactor(learning_rate, 2), S)
    twin = Twin.from_optax(weights := new_weights(), tx)
    twin.scheduler.rescale(0.5)
    in_torch(weights, twin.optimizer, twin.scheduler, 0, 8)
    return weights, twin


@pytest.mark.parametrize("blocked", ["torch", "jax"])
def test_a_restart_without_the_other_framework(blocked, tmp_path):
    runs = {make.__name__: make() for make in (cooled_and_cut, from_optax)}
    for name, (weights, twin) in runs.items():
        twin.save(file := tmp_path / f"{name}.json")
        params, opt_state = jax.device_get(twin.to_jax())
        file.with_suffix(".jax").write_bytes(pickle.dumps((params, jax.tree.leaves(opt_state))))
        states = twin.optimizer.state_dict(), twin.scheduler.state_dict()
        torch.save([weights, *states], file.with_suffix(".pt"))
    run_ranks([Path(__file__).with_name("restart_job.py"), tmp_path, blocked], tmp_path)
    for name, (weights, twin) in runs.items():
        for _ in range(3):
            for weight in weights.values():
                weight.grad = weight.detach().clone()
            twin.optimizer.step()
            twin.scheduler.step()
        found = pickle.loads((tmp_path / f"{name}.result").read_bytes())
        # Optax has Adafactor's decay in float32, and the three steps are below 1e-2.
        within = 1e-9 if (name, blocked) == ("from_optax", "torch") else 1e-14
        for key, weight in weights.items():
            np.testing.assert_allclose(found[key], weight.detach(), rtol=0, atol=within)


def test_the_file_holds_the_cool_down_and_the_cut(tmp_path):
    run = build(optim.SGD, lr.constant(0.01), plateau=lr.Plateau(patience=0, factor=0.5))
    run[2].cooldown(10)
    run[2].rescale(0.5)
    Twin(*run).save(file := tmp_path / "optimizer.json")
    params = {name: jnp.ones(weight.shape) for name, weight in run[0].items()}
    updates, _ = (tx := load_tx(file)).update(params, seek(tx.init(params), 6), params)
    assert updates["bias"][0] == pytest.approx(-0.002, rel=1e-15)
    _, scheduler = load_optimizer(file, new_weights())
    scheduler.seek(6)
    assert scheduler.next_rate() == pytest.approx(0.002, rel=1e-15)
    scheduler.report(1.0)
    scheduler.report(2.0)
    assert scheduler.next_rate() == pytest.approx(0.001, rel=1e-15)


NAMES = ["named", "scheduled betas", "a factory of one's own", "a scheduled decay", "by hand"]
TXS = {name: CHAINS[name][0] for name in NAMES} | {"everything": optax.MultiSteps(EVERYTHING, 1)}


@pytest.mark.parametrize("name", TXS)
def test_both_sides_come_back_as_they_were(name, tmp_path):
    twin = Twin.from_optax(weights := new_weights(), TXS[name], **LAYOUT)
    twin.save(file := tmp_path / "optimizer.json")
    runs = [trainer(tx)(start(), tx.init(start()), 0, 6) for tx in (twin.tx, load_tx(file))]
    assert len({jax.tree.structure(run) for run in runs}) == 1
    assert gap(runs[0][0], runs[1][0]) == 0
    in_torch(weights, twin.optimizer, twin.scheduler, 0, 6)
    in_torch(again := new_weights(), *load_optimizer(file, again), 0, 6)
    torch.testing.assert_close(again, weights, rtol=0, atol=0)


def test_a_loaded_tx_with_a_cut_goes_back_to_torch(tmp_path):
    weights, twin = from_optax()
    twin.save(file := tmp_path / "optimizer.json")
    again = Twin.from_optax(weights, load_tx(file))
    again.to_torch(*twin.to_jax())
    assert again.scheduler.next_rate() == 0.5 * S(8)


def test_a_tie_must_stay(tmp_path):
    tied, other = (torch.ones(2, requires_grad=True) for _ in range(2))
    Twin({"in": tied, "out": tied}, optim.SGD([tied])).save(file := tmp_path / "optimizer.json")
    with pytest.raises(ScheduleError, match="'out' tied to 'in'"):
        load_optimizer(file, {"in": tied, "out": other})


def test_several_optimizers_and_a_frozen_weight(tmp_path):
    def fresh():
        (weights := new_weights())["bias"].requires_grad_(False)
        return weights

    weights = fresh()
    each = [[w for w in weights.values() if w.ndim == n] for n in (2, 1)]
    optimizers = [optim.Muon(each[0], lr=S.peak), optim.NAdam(each[1], lr=S.peak)]
    Twin(weights, optimizers, lr.to_torch(S, optimizers)).save(file := tmp_path / "optimizer.json")
    loaded, _ = load_optimizer(file, fresh())
    assert [one.state_dict() for one in loaded] == [one.state_dict() for one in optimizers]
    with pytest.raises(ScheduleError, match="requires_grad=False for 'bias'"):
        load_optimizer(file, new_weights())


@pytest.fixture
def file(tmp_path):
    tx = optax.lion(RATE, mask=dict.fromkeys(new_weights(), True))
    Twin.from_optax(new_weights(), tx).save(tmp_path / "optimizer.json")
    return tmp_path / "optimizer.json"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"lrsched_optimizer": 1', '"lrsched_optimizer": 2', "newer format"),
        ('"lrsched_optimizer"', '"lrsched"', "pass a file that Twin.save wrote"),
        ("scale_by_lion", "__import__", "is damaged"),
        ('"$schedule": 0', '"$schedule": -1', "is damaged"),
        ('"multiplier": 1.0', '"multiplier": -1.0', "factor=-1.0"),
        ('"weight_decay": 0.001', '"weight_decay": NaN', "holds NaN"),
        ('"weight_decay": 0.001', '"weight_decay": "1e-3"', "without quotes"),
        ('"mu_dtype": null', '"mu_dtype": "False"', "without quotes"),
        ('"groups"', '"group"', "is damaged"),
        ("}\n", "", "not valid JSON"),
    ],
)
def test_files_that_are_refused(file, old, new, message):
    file.write_text(file.read_text().replace(old, new))
    for load in (load_tx, lambda path: load_optimizer(path, new_weights())):
        with pytest.raises(ScheduleError, match=f"optimizer.json: .*{message}"):
            load(file)


def test_other_models_are_refused(file):
    assert json.loads(file.read_text())["shapes"]["bias"] == [3]
    with pytest.raises(ScheduleError, match="without 'more'"):
        load_optimizer(file, new_weights() | {"more": torch.ones(1)})
    with pytest.raises(ScheduleError, match=r"'bias' in shape \(3,\)"):
        load_optimizer(file, new_weights() | {"bias": torch.ones(1)})
    with pytest.raises(ScheduleError, match="params has /w, and the model"):
        load_tx(file).init({"w": jnp.ones(1)})
