"""The docs' code blocks run, their links lead somewhere, and the docstrings' examples hold.

A page's blocks share a namespace and an empty folder. One that begins with a comment holding a
file name is written to that file, and if that is a Python script, it runs in a process of its own.
`sh` blocks are the make and pip commands that CI itself runs.
"""

import doctest
import importlib
import pkgutil
import re
import shlex
from pathlib import Path

import pytest

import lrsched
from tests.conftest import ROOT
from tests.trainers.jobs import run_ranks

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
MODULES = [
    m.name
    for m in pkgutil.walk_packages(lrsched.__path__, "lrsched.")
    if m.name != "lrsched.__main__"
]
SITE_DIRECTIVES = ("{eval-rst}", "{toctree}")  # `make docs` checks these.
each_page = pytest.mark.parametrize(
    "page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix()
)


def blocks(page):
    return re.findall(r"^```(\S*)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def scripts():
    for page in PAGES:
        for _, block in blocks(page):
            if named := re.match(r"# (\w+\.py)\n", block):
                marks = [pytest.mark.peers] if "import deepspeed" in block else []
                yield pytest.param(block, id=named[1], marks=marks)


def run_console(block, cli):
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
        program, *arguments = shlex.split(command)
        assert program == "lrsched"
        done = cli(*arguments)
        printed = re.sub(r" +$", "", done.err + done.out, flags=re.MULTILINE)
        assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed
        assert done.code != 2 or "error:" in shown


@each_page
def test_code_blocks(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lrsched.shapes, "_SHAPES", dict(lrsched.shapes._SHAPES))
    namespace = {"__name__": "__main__"}
    for language, block in blocks(page):
        if named := re.match(r"# ([\w-]+\.\w+)\n", block):
            Path(named[1]).write_text(block[named.end() :])
        elif language == "python":
            exec(compile(block, page.name, "exec"), namespace)
        elif language in SITE_DIRECTIVES:
            continue
        elif language == "console":
            run_console(block, cli)
        else:
            assert language == "sh", f"this block is never run:\n{block}"
            for target in re.findall(r"^make ([\w-]+)", block, re.MULTILINE):
                assert f"\n{target}:" in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize("script", list(scripts()))
def test_scripts(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    strict = "import lrsched, warnings; warnings.simplefilter('error', lrsched.ScheduleWarning)\n"
    run_ranks(["-c", strict + script], tmp_path, env={"DS_ACCELERATOR": "cpu"})


@each_page
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_docstrings():
    results = [doctest.testmod(importlib.import_module(name)) for name in MODULES]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 30
