"""Checkpoints of real trainers as sources for `from_config` and the commands."""

import collections
import json
import pathlib
import shutil

import pytest
import torch
from lightning.fabric.utilities import AttributeDict

import lrsched
from lrsched import ScheduleError
from tests.trainers import test_attach_lightning as in_lightning
from tests.trainers.test_attach_transformers import COSINE, PEAK, SHARES, STOCK, approx, attached
from tests.trainers.tiny_module import Bare
from tests.trainers.tiny_trainer import tiny_model, tiny_trainer


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    attached(folder / "ours").train()
    tiny_trainer(folder / "stock", **STOCK).train()
    in_lightning.fit(in_lightning.trainer(folder / "lightning"), Bare(PEAK))
    in_lightning.fit(in_lightning.trainer(folder / "stock lightning"), in_lightning.Stock(), None)
    return folder


def shares(source, **options):
    s = lrsched.from_config(source, **options)
    return [s(k) / PEAK for k in range(s.total)]


SOURCES = {
    "ours/checkpoint-4": SHARES,
    "ours/checkpoint-4/scheduler.pt": SHARES,
    "lightning/step=4.ckpt": SHARES,
    "stock/checkpoint-4": COSINE,
    "stock/checkpoint-4/scheduler.pt": COSINE,
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_checkpoint_says_what_it_ran_and_where_it_is(runs, cli, name):
    assert shares(runs / name) == shares(str(runs / name)) == approx(SOURCES[name])
    assert "^ saved at update 4" in cli("show", runs / name).out
    assert json.loads(cli("show", runs / name, "--json").out)["config"]["read"]["position"] == 4
    with pytest.raises(ScheduleError, match="total=12 conflicts with the 9 updates"):
        shares(runs / name, total=12)


def test_the_other_commands(runs, cli, tmp_path):
    ours, stock = runs / "ours/checkpoint-4", runs / "stock/checkpoint-4"
    assert cli("diff", ours, runs / "lightning/step=4.ckpt").code == 0
    assert cli("diff", ours, stock).code == 1
    assert cli("audit", runs / "ours/checkpoint-9", ours).code == 0
    assert cli("audit", runs / "ours/checkpoint-9", stock).code == 1
    assert cli("plot", ours, stock, "-o", tmp_path / "both.png").code == 0
    assert (tmp_path / "both.png").read_bytes().startswith(b"\x89PNG")


def test_groups_other_settings_and_a_multiplier(tmp_path):
    groups = [{"params": torch.ones(1), "lr": rate} for rate in (1, 0.5)]
    s, momentum = lrsched.ramp(1, 0, 4), lrsched.ramp(0.5, 0, 2)
    scheduler = lrsched.to_torch({"lr": s, "momentum": momentum}, torch.optim.SGD(groups))
    torch.save(scheduler.state_dict(), path := tmp_path / "scheduler.pt")
    assert lrsched.from_config(path, base_lr=0.5)(1) == 0.375
    assert lrsched.from_config(path, hyperparam="momentum") == momentum
    for base_lr in (None, 0.1):
        with pytest.raises(ScheduleError, match=r"base rates \[0.5, 1.0\]; choose one"):
            lrsched.from_config(path, base_lr=base_lr)
    with pytest.raises(ScheduleError, match="choices are: lr, momentum"):
        lrsched.from_config(path, hyperparam="beta1")
    scheduler.rescale(0.5)
    torch.save(scheduler.state_dict(), path)
    with pytest.raises(ScheduleError, match="rescaled by 0.5.*from_state"):
        lrsched.from_config(path, base_lr=1)


def test_a_stock_checkpoint_has_its_optimizers_rates(tmp_path):
    for rates in ([PEAK / 2], [PEAK, PEAK / 2]):
        model, folder = tiny_model(), tmp_path / str(len(rates))
        spare = [torch.nn.Parameter(torch.ones(1))]
        groups = zip((model.parameters(), spare), rates, strict=False)
        optimizer = torch.optim.AdamW([{"params": some, "lr": rate} for some, rate in groups])
        options = {"model": model, "optimizers": (optimizer, None)}
        tiny_trainer(folder, options=options, **STOCK).train()
    halves = approx([share / 2 for share in COSINE])
    assert shares(tmp_path / "1/checkpoint-4") == halves
    assert shares(tmp_path / "2/checkpoint-4", base_lr=PEAK / 2) == halves
    with pytest.raises(ScheduleError, match="disagree on the base rate.*base_lr"):
        shares(tmp_path / "2/checkpoint-4")


def test_a_stock_schedule_that_cannot_be_read(runs, tmp_path):
    model = tiny_model()
    optimizer = torch.optim.AdamW(model.parameters(), PEAK)
    # It ends at 0, as the arguments' linear schedule would. Only the log tells them apart.
    both = optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
    tiny_trainer(tmp_path, options={"model": model, "optimizers": both}).train()
    for path in (runs / "stock lightning/step=4.ckpt", tmp_path / "checkpoint-9"):
        with pytest.raises(ScheduleError, match="lrsched.from_torch.*lrsched recover"):
            lrsched.from_config(path)


def touch(path):
    path.touch()


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return touch, (self.path,)


def test_objects_in_a_checkpoint_are_never_built(runs, tmp_path):
    saved = torch.load(runs / "lightning/step=4.ckpt")
    saved["hyper_parameters"] = AttributeDict(
        extra=Touching(tmp_path / "touched"), lists=collections.defaultdict(list, a=[1])
    )
    torch.save(saved, tmp_path / "a.ckpt")
    allowed = set(torch.serialization.get_safe_globals())
    assert shares(tmp_path / "a.ckpt") == approx(SHARES)
    assert not (tmp_path / "touched").exists()
    assert set(torch.serialization.get_safe_globals()) == allowed
    torch.load(tmp_path / "a.ckpt", weights_only=False)
    assert (tmp_path / "touched").exists()


def cut(path):
    path.write_bytes(path.read_bytes()[:300])


DAMAGE = {
    "cut": cut,
    "emptied": lambda path: path.write_bytes(b""),
    "text": lambda path: path.write_text("version https://example.invalid/spec/v1\n"),
    "weights": lambda path: torch.save({"weight": torch.ones(1)}, path),
    "a tensor": lambda path: torch.save(torch.ones(2), path),
    "a part of a state": lambda path: torch.save({"position": 4}, path),
    "missing": pathlib.Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    ("source", "file"),
    [
        ("lightning/step=4.ckpt", "lightning/step=4.ckpt"),
        ("ours/checkpoint-4", "ours/checkpoint-4/scheduler.pt"),
        ("stock/checkpoint-4", "stock/checkpoint-4/training_args.bin"),
        ("stock/checkpoint-4", "stock/checkpoint-4/trainer_state.json"),
    ],
)
def test_a_damaged_or_foreign_checkpoint_is_named_and_left_alone(
    runs, cli, tmp_path, source, file, damage
):
    folder = pathlib.Path(file).parent
    shutil.copytree(runs / folder, tmp_path / folder)
    DAMAGE[damage](tmp_path / file)
    before = {path: path.read_bytes() for path in (tmp_path / folder).iterdir()}
    result = cli("show", tmp_path / source)
    assert (result.code, result.out) == (2, "")
    assert source in result.err
    assert before == {path: path.read_bytes() for path in (tmp_path / folder).iterdir()}


@pytest.mark.parametrize(
    "row", [{"step": "x", "learning_rate": 1}, {"step": 1, "learning_rate": []}]
)
def test_a_log_with_rows_that_are_no_rates(runs, tmp_path, row):
    folder = shutil.copytree(runs / "stock/checkpoint-4", tmp_path / "copy")
    record = json.loads((folder / "trainer_state.json").read_text())
    record["log_history"].append(row | {"loss": 1})
    (folder / "trainer_state.json").write_text(json.dumps(record))
    assert shares(folder) == approx(COSINE)


def test_a_runs_folder_is_no_checkpoint(runs):
    with pytest.raises(ScheduleError, match="one of its checkpoint-\\* folders"):
        lrsched.from_config(runs / "ours")
