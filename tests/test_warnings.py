"""Every warning is of a kind that users can filter, and that the manual lists."""

import ast
import re

import lrsched
from tests.conftest import ROOT


def test_the_source_gives_the_kinds_that_the_manual_lists():
    paths = {
        p.resolve()
        for top in ("lrsched", "backends", "parity")
        for p in ROOT.glob(f"{top}/**/*.py")
    }
    given = {
        ast.unparse(node.args[0])
        for path in paths - {(ROOT / "lrsched/errors.py").resolve()}
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == "warn"
    }
    listed = re.findall(r"^\| `(\w+)`", (ROOT / "docs/reference/warnings.md").read_text(), re.M)
    assert given == set(listed)
    assert {getattr(lrsched, name) for name in listed} == {
        *lrsched.ScheduleWarning.__subclasses__()
    }
