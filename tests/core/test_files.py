import itertools
import json
import os

import pytest
import yaml
from hypothesis import given

import lrsched
from lrsched import ScheduleError
from lrsched.files.disk import read_text
from lrsched.files.syntax import parse_yaml
from tests.strategies import schedules

WSD = lrsched.wsd(2e-4, 4_720_000, 2000, decay=472_000, shape="1-sqrt")
YAML = """\
lrsched: 1
type: wsd  # é
peak: 2e-4
total: 4_720_000
warmup: 2000
decay: 10%
shape: 1-sqrt
"""
TOML = """\
lrsched = 1
type = "wsd"
peak = 2e-4
total = 4_720_000
warmup = 2000
decay = "10%"
shape = "1-sqrt"
"""
JSON = """{"lrsched": 1, "type": "wsd", "peak": 2e-4, "total": 4.72e6,
"warmup": 2000, "decay": "10%", "shape": "1-sqrt"}"""


@pytest.fixture
def load(tmp_path):
    def load(text, suffix="yaml", encoding="utf-8"):
        path = tmp_path / f"s.{suffix}"
        path.write_bytes(text if isinstance(text, bytes) else text.encode(encoding))
        return lrsched.load(path)

    return load


@pytest.mark.parametrize(
    ("text", "suffix"), [(YAML, "yaml"), (YAML, "YML"), (TOML, "toml"), (JSON, "json")]
)
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_files_as_people_save_them(load, text, suffix, encoding):
    assert load(text.replace("\n", "\r\n"), suffix, encoding) == WSD


@pytest.mark.parametrize("text", ["{}", "# é\nlr: 1", "a: 10\xa0% # “x” €", "# coding: latin-1 ü"])
def test_tiny_files_keep_every_character(tmp_path, text):
    for encoding in "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252":
        (tmp_path / "f").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "f", 1000) == text, encoding


def test_a_comment_in_any_other_encoding_does_no_harm(load):
    assert load(YAML.replace("é", "学習率、"), encoding="shift_jis") == WSD


def test_a_read_only_file_is_not_replaced(tmp_path):
    path = tmp_path / "s.yaml"
    path.write_text(YAML)
    path.chmod(0o444)
    with pytest.raises(ScheduleError, match="s.yaml: cannot be written.*read-only"):
        lrsched.save(lrsched.constant(1), path)
    assert (path.read_text(), list(tmp_path.iterdir())) == (YAML, [path])


def test_letter_case_and_spelling_of_numbers(load, cli, tmp_path):
    assert load(YAML.upper().replace(": 1\n", ": '1.0'\n").replace("%", "\xa0%")) == WSD
    assert cli("show", tmp_path / "s.yaml", "--at", 2000).out == "0.0002\n"
    with pytest.raises(ScheduleError, match="'PEAK' is a duplicate key"):
        load(YAML + "PEAK: 1")


def test_yaml_numbers_are_decimal(load):
    s = load("lrsched: 1\ntype: warmup_linear\npeak: 1e-4\ntotal: 2.0e12\nwarmup: 010")
    assert s == lrsched.warmup_linear(1e-4, 2 * 10**12, 10)


def test_nested_builders_anchors_and_sizes(load):
    s = load("""
        lrsched: 1
        sizes: {updates_per_epoch: 10}
        type: cooldown
        at: 5 epochs
        steps: 8
        schedule:
          type: maximum
          parts:
            - 0.25
            - type: sequence
              parts:
                - &up {type: ramp, start: 0, end: 1, steps: 2 epochs}
                - {<<: *up, end: 2, shape: {type: polynomial, power: 2}}
                - *up
    """)
    up, higher = lrsched.ramp(0, 1, 20), lrsched.ramp(0, 2, 20, lrsched.shapes.Polynomial(2))
    assert s == lrsched.cooldown(lrsched.maximum(0.25, lrsched.sequence(up, higher, up)), 50, 8)


@given(s=schedules)
def test_random_trees_round_trip(tmp_path_factory, s):
    folder = tmp_path_factory.getbasetemp()
    for path, read in ((folder / "s.json", json.loads), (folder / "s.yaml", yaml.safe_load)):
        lrsched.save(s, path)
        assert read(path.read_text()) == lrsched.to_dict(s)
        assert lrsched.load(path) == s
        assert lrsched.load(path).fingerprint == s.fingerprint


def test_fingerprints(python):
    code = "import lrsched; print(lrsched.warmup_cosine(3e-4, 100, 10, -0.0).fingerprint)"
    seen = {python("-c", code, env={"PYTHONHASHSEED": seed}).stdout.strip() for seed in "12"}
    assert seen == {lrsched.warmup_cosine(3e-4, 1e2, "10%").fingerprint}
    assert seen != {lrsched.warmup_cosine(3e-4, 100, 11).fingerprint}


BAD = {
    "no key 'warmpu' .given 2000.; did you mean 'warmup'": (
        YAML.replace("warmup", "warmpu"),
        "yaml",
    ),
    "type='wds' is unknown; did you mean 'wsd'": (YAML.replace("wsd", "wds"), "yaml"),
    "wsd needs the key 'peak'": (YAML.replace("peak: 2e-4", ""), "yaml"),
    "the key 'type' is missing": ("lrsched: 1", "yaml"),
    "lrsched=2 is a newer format .* upgrade": (YAML.replace("1", "2", 1), "yaml"),
    "lrsched='one' is not a format version": (YAML.replace("1", "one", 1), "yaml"),
    "has no key 'lrsched'": ("", "yaml"),
    "peak=nan": (YAML.replace("2e-4", ".nan"), "yaml"),
    "peak=nan is not": (JSON.replace("2e-4", "NaN"), "json"),
    "peak='0,5' is not a number": (YAML.replace("2e-4", "0,5"), "yaml"),
    "total='1:30' is not a length": (YAML.replace("4_720_000", "1:30"), "yaml"),
    "line 8 has the duplicate key 'peak'": (YAML + "peak: 1", "yaml"),
    "duplicate key 'peak'": (JSON.replace("{", '{"peak": 1,'), "json"),
    "not valid TOML: Cannot overwrite": (TOML + "peak = 1", "toml"),
    "not valid JSON": (JSON[:-9], "json"),
    "not valid YAML": (YAML + "[", "yaml"),
    "2 YAML documents": (YAML + "---\n" + YAML, "yaml"),
    "the tag .*python.* is not plain data": (YAML + "end: !!python/object/apply:float [1]", "yaml"),
    "names no finished anchor": ("a: &a [*a]", "yaml"),
    "<< needs a mapping": ("<<: 1", "yaml"),
    "is not a name": ("[1]: 1", "yaml"),
    r"parts\[1\]: schedule: 5 is not a schedule": (
        "lrsched: 1\ntype: add\nparts: [1, {type: shift, steps: 1, schedule: 5}]",
        "yaml",
    ),
    "names no format": (YAML, "txt"),
    "is not a text file": (b"PK\3\4\0\0\0", "json"),
    "save it as UTF-8": (JSON.encode("utf-16")[:-1], "json"),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_files(load, message):
    with pytest.raises(ScheduleError, match=rf"/s\.\w+: .*{message}"):
        load(*BAD[message])


def test_bad_paths(tmp_path):
    with pytest.raises(ScheduleError, match="gone.yaml: cannot be read"):
        lrsched.load(tmp_path / "gone.yaml")
    with pytest.raises(ScheduleError, match="path=3 is not a file name"):
        lrsched.load(3)
    with pytest.raises(ScheduleError, match="cannot be written"):
        lrsched.save(WSD, tmp_path / "gone" / "s.yaml")
    with pytest.raises(ScheduleError, match="TOML is read but not written"):
        lrsched.save(WSD, tmp_path / "s.toml")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "s.yaml"
    path.write_text(YAML)
    too_long = lrsched.from_dict({"type": "table", "rates": [0.1234567891234567] * 220_000})
    with pytest.raises(ScheduleError, match="is not written.*limit of 4 MiB"):
        lrsched.save(too_long, path)

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(ScheduleError, match="No space left"):
        lrsched.save(lrsched.constant(1), path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == YAML


def test_saving_keeps_links_and_permissions(tmp_path):
    target, link = tmp_path / "real.json", tmp_path / "link.json"
    target.touch(mode=0o640)
    link.symlink_to(target)
    lrsched.save(WSD, link)
    assert lrsched.load(target) == WSD
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("clock", "length"),
    [("paced, batches: {0: 1M}", "2B tokens"), ("per_epoch, updates: 500", "4 epochs")],
)
def test_lengths_inside_a_clock_are_converted_once(load, clock, length):
    sizes = "sizes: {tokens_per_update: 1M, updates_per_epoch: 500}"
    inner = f"{{type: warmup_cosine, peak: 1, total: {length}}}"
    assert load(f"{{lrsched: 1, {sizes}, type: {clock}, schedule: {inner}}}").total == 2000


def test_yaml_reads_a_number_only_where_python_does():
    assert parse_yaml("[4._720_000, 4.720_000, 4.]") == ["4._720_000", 4.72, 4]
    for letters in itertools.product("1._e-", repeat=5):
        text = "".join(letters)
        value = parse_yaml(f"a: {text}")["a"]
        assert value == text or value == float(text)
