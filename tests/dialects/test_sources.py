"""Configs as users hold them: files of each kind, references, and overrides."""

import json

import numpy as np
import pytest

from lrsched import ScheduleError, from_config, warmup_cosine

COSINE = warmup_cosine(1e-3, 100, 10)
FLAT = {"lr": 1e-3, "train_iters": 100, "lr_warmup_iters": 10, "lr_decay_style": "cosine"}
JSON = json.dumps(FLAT, indent=1)
YAML = "# A run.\nlr: 1e-3\ntrain-iters: '100'\nlr_warmup_iters: 1e1\nlr_decay_style: cosine\n"
TOML = "lr = 1e-3\ntrain_iters = 100\nlr_warmup_iters = 10\nlr_decay_style = 'cosine'\n"
SHELL = "#!/bin/sh\nt --lr 1e-3 --train-iters 100 \\\n --lr-warmup-iters 10 --lr-decay-style cosine"
LEVANTER = "optimizer: {learning_rate: 1e-3, warmup: 10, min_lr_ratio: 0}\n"

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


@pytest.mark.parametrize(
    ("suffix", "text"), [(".json", JSON), (".YML", YAML), (".toml", TOML), (".sh", SHELL)]
)
def test_each_syntax_is_read_with_its_suffix_without_one_and_as_text(tmp_path, suffix, text):
    for name in (f"run{suffix}", "run", "lr=3 --old.txt"):
        (tmp_path / name).write_text(text)
        assert from_config(tmp_path / name) == from_config(name) == COSINE
    assert from_config(text) == from_config(text.replace("\n", "\r\n")) == COSINE


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_script_saved_on_windows(tmp_path, encoding):
    (tmp_path / "run.sh").write_bytes(SHELL.replace("\n", "\r\n").encode(encoding))
    assert from_config("run.sh") == COSINE


@pytest.mark.parametrize(
    "rest",
    [
        "trainer: {num_train_steps: 100}\ndata: !include data.yaml\nlog: ${oc.env:LOG}\nx: ???",
        "usual: &usual {num_train_steps: 100}\ntrainer: {<<: *usual}",
        "run: {steps: [5, 100]}\ntrainer:\n  num_train_steps: ${run.steps[1]}",
        "n: ${m}\nm: 100\ntrainer:\n  own: ${..n}\n  num_train_steps: ${.own}",
        "a: 10\nb: '0'\ntrainer:\n  num_train_steps: ${a}${b}",
        "run: {num_train_steps: 100}\ntrainer: ${run}",
        "trainer: !!python/object:argparse.Namespace {num_train_steps: 100}",
        "trainer.num_train_steps: 100\ntrainer: {num_train_steps: 7}",
    ],
)
def test_references_anchors_and_tags(rest):
    assert from_config(LEVANTER + rest) == COSINE


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ("${run.steps}", r"refers to '\$\{run.steps\}', which the config does not define"),
        ("${....steps}", "refers to"),
        ("1${zeros}", "refers to"),
        ("${oc.env:STEPS,100}", "refers to"),
        ("${eval:${a}*2}", "is computed by"),
        ("${trainer.num_train_steps}", "refers to itself"),
        ("!env STEPS", "has the tag '!env'"),
        ("???", "is left open"),
    ],
)
def test_an_unresolved_value_is_an_error_until_it_is_supplied(value, reason):
    text = f"{LEVANTER}trainer:\n  num_train_steps: {value}"
    with pytest.raises(ScheduleError, match=f"trainer.num_train_steps {reason}.*pass total"):
        from_config(text)
    assert from_config(text, total=100) == COSINE


def test_json_may_have_comments_and_trailing_commas():
    extras = '{\n // A "run".\n "url": "s3://a#b,]", "gpus": [0, 1,], # Two.\n'
    assert from_config(extras + JSON[1:-1] + ", // The end.\n}") == COSINE


def test_arrays_and_their_numbers_are_plain_data():
    assert from_config(FLAT | {"lr": np.float64(1e-3), "train_iters": np.array(100)}) == COSINE


def test_a_command_overrides_the_config_that_it_names(tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/small.yaml").write_text(LEVANTER + "n: 7\ntrainer:\n  num_train_steps: ${n}")
    (tmp_path / "runs/go.sh").write_text("python -m levanter.main.train_lm small.yaml +n=100")
    assert from_config("runs/go.sh") == COSINE
    command = "python train.py --config_path runs/small.yaml --trainer.num_train_steps 100"
    assert from_config(command) == COSINE
    assert from_config(f"{command} ~optimizer.warmup") == warmup_cosine(1e-3, 100, 1)


def test_lists_and_mappings_on_a_command_line():
    options = {"cycles": [20, 50], "lr_schedule": {"type": "polynomial", "power": 3}}
    expected = from_config({"optimizer": options}, "levanter", total=100)
    for flags in (
        "--optimizer.cycles '[20, 50]' --optimizer.lr_schedule '{type: polynomial, power: 3}'",
        "--optimizer.cycles [20, 50] optimizer.lr_schedule=polynomial "
        "optimizer.lr_schedule.power=3",
        "--optimizer.cycles 20 50 --optimizer.decay None --optimizer.lr_schedule.type polynomial "
        "--optimizer.lr_schedule.power 3",
    ):
        assert from_config(flags, "levanter", total=100) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("run.yaml", "run.yaml: cannot be read"),
        ("my runs/a.yaml", "my runs/a.yaml: cannot be read"),
        ("config.py", "config.py: holds Python code or objects, which are never run"),
        ("training_args.bin", "never run or unpickled"),
        (None, "source=None is not a config"),
        ("---\n- 1\n", r"holds \[1\], not a mapping"),
        ("# nothing\n", "has no keys that tell its trainer"),
        (
            "tune run lora --config llama3/8B_lora",
            "takes settings from llama3/8B_lora, which is not",
        ),
        (f"{SHELL} --config $FILE", r"takes settings from \$FILE"),
        (FLAT | {"train-iters": 100}, "train_iters is given twice"),
        (FLAT | {"lr_warmup_iters": "[1"}, r"lr_warmup_iters='\[1' is not a number"),
        (
            "optimizer: !include adam.yaml\noptimizer.warmup: 5\ntrainer: {num_train_steps: 9}",
            "optimizer is given both as .*include.* and in parts",
        ),
    ],
)
def test_a_source_that_cannot_be_read_says_why(source, message):
    with pytest.raises(ScheduleError, match=message):
        from_config(source)


def test_a_broken_file_matters_only_if_the_run_names_it(tmp_path):
    (tmp_path / "data.json").write_text("{")
    assert from_config(f"python prepare.py data.json\n{SHELL}") == COSINE
    with pytest.raises(ScheduleError, match="data.json, which is not valid JSON"):
        from_config(f"{SHELL} --config data.json")
