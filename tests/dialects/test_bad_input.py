"""Whatever goes in, a schedule or a `ScheduleError` comes out."""

import copy
import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lrsched import ScheduleError, from_config
from lrsched.dialects.trainers import dialects
from tests.dialects.support import quietly
from tests.dialects.test_recorded_curves import EVERY, arguments
from tests.dialects.test_shell import PLAIN_SCRIPTS, RUN

ODD_VALUES = st.recursive(
    st.sampled_from(
        [
            *(None, True, 0, 1, -1, 2, 7, 0.5, 1.5, 1e-300, 1e-9, 1e30, 2**53, 10**400, math.nan),
            *("", "auto", "null", "1e3", "[1,", "{a: 1}", "${lr}", "${.}", "???", "0:1 1e999:2"),
            *("cosine", "WSD", "wsd", "tokens", "sequential", "OneCycle", "inv", "\ud800", b"1"),
        ]
    ),
    lambda values: (
        st.lists(values, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "lr", "0", 0, None]), values, max_size=2)
    ),
    max_leaves=4,
)
SHELL_BITS = st.sampled_from(
    [
        *"'\"`\\$(){}[];&|<>#=\n ",
        *("$((", "))", "${", "$A", "A=", "A=(", "<<E\n", "E\n", "f() ", "f ", "eval ", "--lr "),
        *("if ", "then ", "fi", "for ", "do ", "done", "case ", " in ", "esac", "--config ", "٣"),
    ]
)


def places(data):
    if isinstance(data, dict | list):
        for key in list(data) if isinstance(data, dict) else range(len(data)):
            yield data, key
            yield from places(data[key])


def keys_of(trainer):
    cases = [case for case in EVERY.values() if case["trainer"] == trainer]
    return sorted({k for case in cases for _, k in places(case["config"]) if isinstance(k, str)})


KEYS = {trainer: keys_of(trainer) for trainer in dialects()}


def assert_sound_or_refused(*source, **options):
    try:
        schedule = quietly(*source, **options)
    except ScheduleError as error:
        assert len(str(error)) < 2000
    else:
        assert all(0 <= schedule(k) < math.inf for k in (0, 1, 50, 10**15))


@pytest.mark.fuzz
@settings(max_examples=max(400, settings().max_examples))
@given(st.sampled_from(list(EVERY)), st.data())
def test_a_damaged_config(name, data):
    config, trainer, total = copy.deepcopy(arguments(EVERY[name]))
    for _ in range(data.draw(st.integers(1, 3))):
        holder, key = data.draw(st.sampled_from(list(places(config))))
        if isinstance(holder, dict) and data.draw(st.booleans()):
            key = data.draw(st.sampled_from(KEYS[trainer]))
        holder[key] = data.draw(ODD_VALUES)
    assert_sound_or_refused(
        config,
        data.draw(st.sampled_from([trainer, None])),
        data.draw(st.sampled_from([total, total, 1, 2**53])),
        data.draw(st.sampled_from([None, None, 0, 1e-300, 1e30])),
        data.draw(st.sampled_from(["lr", *dialects()[trainer].hyperparams])),
    )


@pytest.mark.fuzz
@settings(max_examples=max(300, settings().max_examples))
@given(st.sampled_from(PLAIN_SCRIPTS), st.lists(st.tuples(st.integers(0, 99), SHELL_BITS)))
def test_a_damaged_script(script, edits):
    for at, bit in edits:
        script = script[:at] + bit + script[at + len(bit) % 2 :]
    assert_sound_or_refused(script.replace("train", f"{RUN} --lr") + "\n")


def doubling(line, times):
    return "".join(line.format(i + 1, i) for i in range(times))


TOO_MUCH = {
    "big.yaml": lambda: "a: " + "x" * 2**22,
    "big.sh": lambda: "#" * (2**20 + 1),
    "words.sh": lambda: "a " * 400_000,
    "lines.sh": lambda: "\n" * 2**20,
    "commands.sh": lambda: "a --b 1\n" * 501,
    "runs.sh": lambda: f"{RUN} --lr 1\n" * 65,
    "files.sh": lambda: "a --config b.yaml\n" * 17,
    "doubling.sh": lambda: "A=x\n" + "A=$A$A\n" * 60,
    "array.sh": lambda: "A=(x)\n" + "A+=(${A[@]})\n" * 60,
    "brackets.sh": lambda: "$(" * 5000,
    "defaults.sh": lambda: "${A:-" * 5000,
    "functions.sh": lambda: "f() " * 5000,
    "recursion.sh": lambda: "f() { f; f; }; f",
    "eval.sh": lambda: "A='eval $A'; eval $A",
    "loops.sh": lambda: "while a; do A=1$A; " * 28 + "done; " * 28,
    "forgetting.sh": lambda: doubling("A{}={}\n", 3000) + "eval $B\n" * 3000,
    "references.yaml": lambda: (
        "train_iters: 1\nlr: ${a20}\na0: ''\n" + doubling("a{0}: ${{a{1}}}${{a{1}}}\n", 20)
    ),
    "text.yaml": lambda: f"train_iters: 1\na: {'x' * 2**20}\nlr: {'${a}' * 5}",
    "cycles.yaml": lambda: "optimizer: {cycles: 1e9}\ntrainer: {num_train_steps: 1e12}",
    "itself.yaml": lambda: (
        "optim: {lr: 1}\nmax_duration: {value: 9, unit: steps}\n"
        "scheduler: {type: sequential, schedulers_max: [1], schedulers: ['${scheduler}']}"
    ),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_past_a_limit_comes_a_refusal(tmp_path, name):
    (tmp_path / name).write_text(TOO_MUCH[name]())
    with pytest.raises(ScheduleError, match=f"{name}: .*limit"):
        from_config(tmp_path / name)


LONG_TEXTS = list(
    itertools.product(["", "a --", '{"//":'], ["a", " ", '"', "[[ ", "a=", "a.", "${", "\n "])
)


@pytest.mark.parametrize(("opening", "piece"), LONG_TEXTS)
def test_long_text_is_refused_briefly(opening, piece):
    with pytest.raises(ScheduleError) as refusal:
        from_config(opening + piece * 300_000)
    assert len(str(refusal.value)) < 2000


def test_a_mapping_that_holds_itself():
    config = {"lr": [], "train_iters": 1}
    config["lr"].append(config)
    with pytest.raises(ScheduleError, match="lr refers to itself"):
        from_config(config)
