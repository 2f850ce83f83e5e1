"""Whatever a reader is given, it returns a sound result or raises `ScheduleError`.

`make fuzz` runs these for minutes, with fresh seeds.
"""

import contextlib
import inspect
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import lrsched
from lrsched import ScheduleError, units
from lrsched.plan import Plan
from lrsched.run.state import State
from tests.core.test_files import JSON, TOML, YAML
from tests.strategies import schedules

pytestmark = [pytest.mark.fuzz, pytest.mark.filterwarnings("ignore::lrsched.ScheduleWarning")]

WORDS = [
    "5%",
    "1e999",
    "1e-999",
    "3 epochs",
    "2B tokens",
    "1/3",
    "1/0",
    "nan",
    "cosine",
    "geometric",
    "٣",
    "²",
]
NUMBERS = st.sampled_from(
    [0, 1, 2, 10, 0.5, 1.5, -1, 1e-30, 5e-324, 1e30, 1e15, 2**53, 2**63, 10**400]
)
scalars = st.one_of(
    NUMBERS, NUMBERS, st.none(), st.booleans(), st.floats(), st.integers(), st.sampled_from(WORDS)
)
junk = scalars | st.recursive(
    scalars,
    lambda x: st.lists(x, max_size=3) | st.dictionaries(st.sampled_from(["type", "0", "power"]), x),
    max_leaves=4,
)
BUILDERS = [
    *lrsched.builders.parts.__all__,
    *lrsched.builders.edits.__all__,
    *lrsched.builders.recipes.__all__,
]


def assert_sound(s):
    positions = [0, 1, 2, 7, 1000, 2**31 - 1, 2**53]
    assert all(0 <= rate < math.inf for rate in [*map(s, positions), *s.values(positions)])
    assert lrsched.from_dict(lrsched.to_dict(s)) == s


def damage(data, tree):
    """Replace or drop one value somewhere in the tree."""
    if not isinstance(tree, dict | list) or not tree or data.draw(st.integers(0, 7)) == 7:
        return data.draw(junk)
    key = data.draw(st.sampled_from(list(tree) if isinstance(tree, dict) else range(len(tree))))
    if data.draw(st.integers(0, 9)) == 9:
        del tree[key]
    else:
        tree[key] = damage(data, tree[key])
    return tree


@given(schedules, st.data())
def test_damaged_nodes(s, data):
    with contextlib.suppress(ScheduleError):
        assert_sound(lrsched.from_dict(damage(data, lrsched.to_dict(s))))


@given(st.sampled_from(BUILDERS), st.data())
def test_builders_with_any_arguments(name, data):
    arguments = {"type": name}
    inner = schedules.map(lambda s: {k: v for k, v in lrsched.to_dict(s).items() if k != "lrsched"})
    for key, parameter in inspect.signature(getattr(lrsched, name)).parameters.items():
        kinds = {"schedule": inner, "then": inner, "parts": st.lists(inner | NUMBERS, max_size=3)}
        if parameter.default is parameter.empty or data.draw(st.integers(0, 3)) == 3:
            arguments[key] = data.draw(kinds.get(key, st.integers(1, 60) | junk))
    with contextlib.suppress(ScheduleError):
        assert_sound(lrsched.from_dict(arguments))


@given(sample=st.sampled_from([(YAML, "yaml"), (JSON, "json"), (TOML, "toml")]), data=st.data())
def test_damaged_files(tmp_path_factory, sample, data):
    content, path = bytearray(sample[0].encode()), tmp_path_factory.getbasetemp() / f"f.{sample[1]}"
    marks = st.text("[]{}:,&*!<|>%#'\"\\-?=.\n\t 0e_", max_size=4).map(str.encode)
    for _ in range(data.draw(st.integers(1, 4))):
        at = data.draw(st.integers(0, len(content)))
        content[at : at + data.draw(st.integers(0, 3))] = data.draw(st.binary(max_size=3) | marks)
    path.write_bytes(content)
    with contextlib.suppress(ScheduleError):
        assert_sound(lrsched.load(path))


@given(
    st.text()
    | st.from_regex(r"[-+]?[\d_]*\.?\d*(e-?\d+)? ?[kKMBT]? ?(%|epochs|tokens)?", fullmatch=True)
)
def test_lengths_and_rates(text):
    with contextlib.suppress(ScheduleError):
        updates = units.length(
            "warmup", text, 1000, {"updates_per_epoch": 7, "tokens_per_update": 9}
        )
        assert type(updates) is int
        assert updates >= 0
    with contextlib.suppress(ScheduleError):
        assert 0 <= units.rate("end", text, 0.1) < math.inf


@given(schedules, st.data())
def test_damaged_states(s, data):
    plan = Plan({"lr": s, "weight_decay": (s, s * 2)}, (1.0, 0.5), (1,))
    state = State(7, plan, bases=(0.1, 0.05)).to_data()
    if data.draw(st.integers(0, 4)) == 4:
        state = damage(data, state)
    else:
        state["plan"] = json.dumps(damage(data, json.loads(state["plan"])))
    with contextlib.suppress(ScheduleError):
        assert Plan.of(lrsched.from_state(state)).tracks
