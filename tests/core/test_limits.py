"""Past a limit comes a refusal that names the file and the limit, within 2 GB of memory."""

import pytest

LOAD = """
import resource, sys, lrsched
resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
try:
    lrsched.load(sys.argv[1])
except lrsched.ScheduleError as error:
    print(error)
"""
ONE = '{"type": "constant", "value": 1, "steps": 1}'
LAUGHS = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))
CHAIN = "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(500))
FILES = {
    "aliases.yaml": (lambda: LAUGHS, "400,000 nodes"),
    "alias-chain.yaml": (lambda: CHAIN, "112 levels"),
    "deep.yaml": (lambda: "[" * 10**6, "112 levels"),
    "deep.json": (lambda: "[" * 10**5 + "]" * 10**5, "112 levels"),
    "deepish.json": (lambda: "[" * 200 + "]" * 200, "112 levels"),
    "deep.toml": (lambda: "a = " + "[" * 10**5, "112 levels"),
    "dotted.toml": (lambda: "a." * 10**5 + "a = 1", "112 levels"),
    "lists.json": (lambda: "[" + "[]," * 10**7 + "[]]", "400,000 nodes"),
    "strings.json": (lambda: "[" + '"ab",' * 10**7 + "1]", "400,000 nodes"),
    "values.json": (lambda: "[" + "1," * (2 * 10**7) + "1]", "10,000,000 values"),
    "table.json": (
        lambda: '{"lrsched": 1, "type": "table", "rates": [' + "1," * 10**7 + "1]}",
        "10,000,000",
    ),
    "nested.json": (
        lambda: '{"lrsched": 1, ' + '"type": "shift", "steps": 0, "schedule": {' * 60 + "}" * 61,
        "48 levels",
    ),
    "parts.json": (
        lambda: '{"lrsched": 1, "type": "sequence", "parts": [' + f"{ONE}," * 100_001 + ONE + "]}",
        "100,000 nodes",
    ),
    "large.yaml": (lambda: "#" * (4 * 2**20 + 1), "4 MiB"),
    "large.toml": (lambda: "#" * (2**20 + 1), "1 MiB"),
}


@pytest.mark.parametrize("name", FILES)
def test_refusal(python, tmp_path, name):
    text, limit = FILES[name]
    (tmp_path / name).write_text(text())
    message = python("-c", LOAD, tmp_path / name).stdout
    (tmp_path / name).unlink()
    assert name in message
    assert "limit" in message
    assert limit in message


def test_a_huge_file_is_not_read(python, tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(2**33)
    assert "limit of 256 MiB" in python("-c", LOAD, tmp_path / "huge.json").stdout
