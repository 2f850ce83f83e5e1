"""Text logs as programs write them and as people save them."""

import json
import math

import numpy as np
import pytest

import lrsched
from lrsched import ScheduleError, ScheduleWarning
from lrsched.analysis import Log, audit, read_log

STEPS, RATES = [500, 1000, 100_000], [1e-4, 2.5e-4, 1.25e-5]


def table(header="step,lr", row="{},{}", end="\n"):
    return end.join([header, *map(row.format, STEPS, RATES), ""])


def lines(make):
    return "".join(json.dumps(make(*pair)) + "\n" for pair in zip(STEPS, RATES, strict=True))


HISTORY = [{"learning_rate": r, "step": s} for s, r in zip(STEPS, RATES, strict=True)]
SAME = {
    "plain": table(),
    "BOM": table().encode("utf-8-sig"),
    "UTF-16": table(end="\r\n").encode("utf-16"),
    "UTF-16 without a mark": table().encode("utf-16-be"),
    "Windows-1252": table("step,lr,Größe", "{},{},é").encode("cp1252"),
    "CR": table(end="\r"),
    "tabs": table("Wall time\tStep\tValue", "1.7e9\t{}\t{}"),
    "spaces": table("iter   lr", "{}   {}"),
    "letter case": table("STEP, Learning Rate", " {} , {} "),
    "title": "Run 7: step, lr, and more\nsep=,\n\n" + table(),
    "decimal commas": table("step;lr", "{};{}").replace(".", ","),
    "quoted commas": 'step,lr\n500,"0,0001"\n"1.000","0,00025"\n"100.000","1,25e-5"\n',
    "number forms": 'step,lr\n500.0,1e-4\n"1,000",2.5E-4\n100_000,.0000125\n',
    "lists": table(row='{0},"[{1}, {1}]"'),
    "epochs": table("epoch,lr"),
    "commented header": table("# step lr", "{} {}"),
    "comment above the header": "# lr step\n" + table("step lr", "{} {}"),
    "column named #": table("#,step,lr", "7,{},{}"),
    "base_lr": table("step,base_lr,lr", "{},0.1,{}"),
    "base_lr in JSON": lines(lambda s, r: {"step": s, "base_lr": 0.1, "lr": r}),
    "tensors": table(row="{},tensor({:.4e})"),
    "tensors on a GPU": table(row="{},\"[tensor({}, device='cuda:0')]\""),
    "NumPy scalars": table(row="{},np.float64({})"),
    "console": table("Starting", "step {} | loss 2.5 | lr {}"),
    "gaps": "step,lr,loss\n1,,2\n500,1e-4\n\n# note\n,,\n7,N/A,1\n"
    "1000,2.5e-4,,\nstep,lr,loss\n1e5,1.25e-5,1",
    "newest first": "step,lr\n100000,1.25e-5\n1000,2.5e-4\n500,1e-4\n",
    "W&B": table(
        '"train/global_step","lr-1 - _step","lr-1 - loss","lr-1 - train/learning_rate",'
        '"lr-1 - train/learning_rate__MIN","lr-1 - train/learning_rate__MAX"',
        '"{0}","3","2.5","{1}","{1}","{1}"',
    ),
    "Lightning": table("epoch,lr-SGD,lr-SGD-momentum,step", "0,{1},0.9,{0}"),
    "JSON Lines": '{"config": {"lr": 1}}\n\n{"lr": ""}\n'
    + lines(lambda s, r: {"_step": s, "lr": r}),
    "nested": lines(lambda s, r: {"step": s, "train": {"lr": [r]}}) + '{"step": 7}\n',
    "JSON list": json.dumps(HISTORY),
    "TensorBoard's JSON": json.dumps([[1.7e9, s, r] for s, r in zip(STEPS, RATES, strict=True)]),
    "trainer_state": json.dumps({"log_history": [*HISTORY, {"step": 9, "eval_loss": 1}]}, indent=2),
}
REFUSED = [
    ("", "is empty"),
    (b"\x1f\x8b\x08abc", "unpack it"),
    ("hello\n", "has no header"),
    ("step,lr\n", "holds no rates"),
    ("time,lr\n1,0.1\n", "has no step column among 'time', 'lr'; name one with --step-column"),
    ("epoch,lr\n0.5,0.1\n", "step 0.5 is not a whole number"),
    ("step,lr/base,lr/head\n1,1,1\n", "several rate columns: 'lr/base', 'lr/head'"),
    ("step,min_lr,max_lr\n1,1,1\n", "several rate columns"),
    ("step,loss\n1,2\n", "has no rate column among 'step', 'loss'"),
    ("step,lr/a,lr/b\n1,1,1\n", "several rate columns: 'lr/a', 'lr/b'; name one with --column"),
    ("step,lr,lr\n1,1,1\n", "several rate columns"),
    ("step,lr\n1,0,001\n", "line 2: has 3 cells"),
    ("step,lr\n1,0.1\n2,(1e-5+2j)\n", "line 3: 'lr' is '(1e-5+2j)', which is not a number"),
    ('step,lr\n1,"0.1\n2,0.1\n', "check its quotes"),
    ('step,lr\n1,"[0.1, 0.2]"\n', "a rate for each group"),
    ("step;lr\n1.000;1e-4\n", "may mark thousands or decimals"),
    ("step,lr\n500,0.1\n1.000,0.1\n", "line 3: 'step' is '1.000', where"),
    ('# run 7\n{"step": 1, "lr": 1}', "other text before its JSON"),
    ("step,lr\n1.5,0.1\n", "step 1.5 is not a whole number"),
    ("step,lr\n1,inf\n", "step 1 has the rate inf"),
    ("step,lr\n" + "".join(f"{k},0.1\n{k},0.2\n" for k in range(5)), "several rates at each step"),
    ('{"step": 1, "lr": 1}\n{"step": 2, "lr"\n', "line 2 is not a JSON object"),
    ('{"step": 1, "lr": 1}\n{"step": 2, "lr": 1,}', "write one object per line"),
    ('{"step": 1, "lr": 1} 5', "line 1 is not a JSON object"),
    ('{"step": 1, "lr": 1}\n7\n', "is not an object"),
    ('{"step": 1, "lr": 1}\n{"lr": 1}\n', "line 2: has a rate but no 'step'"),
    ('{"step": 1, "lr": 1, "lr": 2}', "duplicate key 'lr'"),
    ('{"step": 1, "lr": true}', "is not a number"),
    ('{"step": 1, "lr": 1}\n{"step": 2, "head_lr": 1}', "several rate columns"),
    ('{"step": 1, "value": 1}', "has no rate column"),
    ('{"a": ' * 100_000, "nested too deeply"),
    ('{"log_history": [{"step": 1, "learning_rate": 1}, {"st', "check that the file is whole"),
    ('{"log_history": []}', "nor any other"),
    ('[{"step": 1, "lr": 1}] [1]', "one list of rows"),
    ('{"state": {"log_history": []}}', "no list of rows at its top"),
    ("step,lr\n1,0.1", "end it with a line end"),
]


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, **options):
        (tmp_path / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_log(tmp_path / "log", **options)

    return write_and_read


@pytest.mark.parametrize("form", SAME)
def test_every_form_gives_the_same_rows(read, form):
    log = read(SAME[form])
    assert (log.steps.tolist(), log.rates.tolist()) == (STEPS, RATES)


@pytest.mark.parametrize(("content", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_refusal_names_the_file_and_the_cause(read, tmp_path, content, cause):
    with pytest.raises(ScheduleError) as refusal:
        read(content)
    assert str(refusal.value).startswith(f"{tmp_path / 'log'}: ")
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    "content", ["n,lr/a,Eta\n3,1,2\n", '{"n": 3, "lr/a": 1, "Eta": 2}'], ids=["CSV", "JSON"]
)
def test_hints_choose_the_columns(read, content):
    for column, rate in (("lr/a", 1), ("eta", 2)):
        log = read(content, column=column, step_column="n")
        assert (log.steps.tolist(), log.rates.tolist()) == ([3], [rate])
    with pytest.raises(ScheduleError, match="has no column 'beta' among"):
        read(content, column="beta", step_column="n")
    with pytest.raises(ScheduleError, match="column=2 is not a name"):
        read(content, column=2)


def test_a_hint_cannot_choose_between_equal_names(read):
    with pytest.raises(ScheduleError, match="several columns named 'lr'"):
        read("step,lr,lr\n1,1,2\n", column="lr")


def test_nan_is_left_out_but_not_in_silence(read):
    with pytest.warns(ScheduleWarning, match="NaN in 1 rows, first at step 2"):
        assert read("step,lr\n1,0.5\n2,NaN\n").steps.tolist() == [1]


def test_list_longer_than_the_limit_of_a_line(read):
    rows = [{"step": k, "lr": 0.5, "note": "x" * 1000} for k in range(3500)]
    assert read(json.dumps({"log_history": rows})).steps.tolist() == list(range(3500))


def test_shuffled_rows_are_sorted():
    steps = [3, 1, 4, 0, 5, 9, 2, 6, 8, 7]
    assert Log(steps, steps).rates.tolist() == list(range(10))


@pytest.mark.parametrize(
    ("steps", "rates", "cause"),
    [([1], ["x"], "not all numbers"), ([1, 2], [1], "one rate per step")],
)
def test_bad_lists(steps, rates, cause):
    with pytest.raises(ScheduleError, match=cause):
        Log(steps, rates)


def spreadsheet(rate):
    return f"{rate:.2E}" if rate < 1e-4 else f"{rate:.9f}".rstrip("0")


@pytest.mark.parametrize(
    ("write", "precision", "widest"),
    [
        (repr, "float64", 1e-13),
        (lambda rate: str(np.float32(rate)), "float32", 2e-10),
        ("{:g}".format, "6 significant digits", 1e-9),
        ("{:.2e}".format, "3 significant digits", 6e-7),
        ("{:.2E}".format, "3 significant digits", 6e-7),
        ("{:.2g}".format, "2 significant digits", 6e-6),
        ("{:.4f}".format, "4 decimals", 6e-5),
        (lambda rate: repr(round(rate, 4)), "4 decimals", 6e-5),
        (lambda rate: repr(round(rate, 7)), "7 decimals", 6e-8),
        (spreadsheet, ", and 3 digits where written as 1.23E-05", 6e-8),
    ],
)
def test_tolerance_covers_the_rounding_and_little_more(read, write, precision, widest):
    true = [3.4e-4 * (1 + math.cos(k / 97)) / 2 for k in range(300)]
    log = read("step,lr\n" + "".join(f"{k},{write(rate)}\n" for k, rate in enumerate(true)))
    assert log.precision.endswith(precision)
    assert (abs(log.rates - true) <= log.tolerances).all()
    assert log.tolerances.max() < widest


def test_padded_zero_shows_fixed_decimals(read):
    assert read("step,lr\n0,0.0000\n9,0.0003\n").precision == "4 decimals"


def test_a_printed_tensor_is_as_exact_as_torch_prints_it(read):
    import torch

    true = [3.4e-3 * (1 + math.cos(k / 97)) / 2 for k in range(300)]
    log = read("step,lr\n" + "".join(f"{k},{torch.tensor(r)!r}\n" for k, r in enumerate(true)))
    assert (abs(log.rates - true) <= log.tolerances).all()
    assert log.tolerances.max() < 5.1e-5 and log.tolerances.min() < 1e-8
    assert read("step,lr\n1,tensor(1e-03)\n").rates.tolist() == [1e-3]


@pytest.mark.parametrize(
    ("schedule", "decimals"),
    [
        (lrsched.constant(6.25e-5), 6),
        (lrsched.multistep(2.5e-4, [30]), 5),
        (lrsched.multistep(1e-3, [30, 60, 80]), 5),
        (lrsched.multistep(2.5e-4, [30, 60], gamma=0.5), 5),
    ],
)
def test_fixed_decimals_are_no_finding(read, schedule, decimals):
    log = read("step,lr\n" + "".join(f"{k},{schedule(k):.{decimals}f}\n" for k in range(99)))
    assert log.precision == f"{decimals} decimals"
    assert audit(log, schedule).findings == ()
    assert audit(log, 1.5 * schedule).findings
