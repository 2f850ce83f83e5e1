"""Random scripts, run in bash with a stub for the trainer. An import is bash's value or an error.

The scripts only set variables, change folders and write one small file, in a temporary folder.
"""

import itertools
import json
import os
import random
import re
import subprocess

import pytest

from lrsched import ScheduleError, from_config

STUB = '#!/bin/sh\nprintf "%s\\t" "$PWD" "$@" >> "$RUNS"; echo >> "$RUNS"\n'
FILES = {
    "cfg.json": '{"lr": 71}',
    "exp2/cfg.json": '{"lr": 72}',
    "exp2/deep/cfg.json": '{"lr": 73}',
    ".env": "A=74\nB=75\n",
    "rate": "76\n",
    "lib.sh": "B=77\n",
    "exp2/lib.sh": "A=78\n",
    "guarded.sh": "A=79\n[ -f rate ] && return\nA=80\n",
    "moves.sh": "cd exp2\n",
}
# Each <rule> is replaced by one of its forms. The "other" rules hold what the manual does not list.
GRAMMAR = {
    "name": ["A", "B", "C"],
    "value": [
        *["<number>"] * 4,
        *("'<number>'", '"<number>"', "$<name>", '"${<name>}"', "${<name>:-<number>}"),
        *("${U:-<number>}", "${U:=<number>}", "${1:-<number>}", "$((<name> + <number> * 2))"),
        *("$(( ($<name> + 7) / 2 % 90 + 11 ))", "1${<name>}"),
    ],
    "other value": [
        *("$(cat rate)", "`echo <number>`", "${<name>%?}", "${<name>/1/2}", "${#<name>}9"),
        *("${<name>:+<number>}", "${U-<number>}", "$((<name>++))", "$((<name> = <number>))"),
        *("$((-7 / 2 + 20))", "$((010 + 11))", "${<name>:1}", "$'\\061'1", "${OPTIONS[1]}", "$1"),
    ],
    "test": ["true", "false", "[ -f rate ]", "[[ $<name> -gt 40 ]]", "(( <name> % 2 ))", "! true"],
    "statement": [
        *["<name>=<value>"] * 8,
        *("export <name>=<value>", 'export "<name>=<number>"', "declare <name>=<value>"),
        *("<name>=<value> <name>=<value>", "export <name>=<value> <name>=<value>", "<name>+=1"),
        *("<name>=<value> true", "echo <value> >/dev/null # <name>=1", "export <name>"),
        *('FLAGS+=" --min-lr <small>"', 'FLAGS="$FLAGS --seed <number> "', "FLAGS="),
        *("OPTIONS+=(--min-lr <small>)", "OPTIONS=(\n--seed <value>\n)", "OPTIONS+=(--bf16)"),
        *("cd exp2", "cd deep", 'cd "$(dirname "$0")"', 'cd "$HERE"', "source lib.sh"),
        *('. "$HERE/exp2/lib.sh"', "source ./moves.sh", "eval <name>=<number>", "set -- <number>"),
        *("( <block> )", "{ <block>; }", "X=$( <block> )", "cat <<E >/dev/null\nA=1\nE\n:"),
        *("{ <block>; } | cat", "<statement> | cat", "true | <statement>", "<statement> & wait"),
        *("<test> && <statement>", "<test> || <statement>", "time <name>=<value>"),
        "<test> && <statement> || <statement>",
        "<statement> && <statement> & wait",
        "if <test>; then <block>; fi",
        "if <test>; then <block>; elif <test>; then <block>; else <block>; fi",
        "case $<name> in 1*) <block>;; (2*|3*) <block>;& *) <block>;; esac",
        "for i in 1 2 3; do <block>; done",
        "for <name> in <number> <number>; do <block>; done",
        "for ((n++; n < 4; n++)); do <block>; <test> && break; <block>; done",
        *("f", "time f", "<name>=<number> f <number>"),
    ],
    "other statement": [
        *("export $(cat .env)", 'eval "$(cat .env)"', "declare -n <name>=D; D=<number>"),
        *("read <name> < rate", "printf -v <name> %s <number>", "let <name>+=1", "((<name>++))"),
        *("unset <name>", "readonly <name>", "declare -i <name>; <name>=20+1", "local <name>=19"),
        *("source guarded.sh", "source <(echo <name>=<number>)", "mapfile -t <name> < rate"),
        *("builtin cd exp2", "command export <name>=<number>", "pushd exp2", "popd", "cd -"),
        *("$(echo export) <name>=<number>", "trap '<name>=<number>' DEBUG", "IFS=1", "shift"),
        *("shopt -s lastpipe", "<name>[0]=<number>", "set <number>", "cd missing", "set -a"),
        *("echo <name>=<number> > new.env; . ./new.env", "[[ ${U:=<number>} ]]", "unset -f f"),
        *('while read <name>; do :; done <<< "<number>"', ": ${U:=<number>}", "OPTIONS[1]=3"),
        *("getopts a: <name> -a 5", "declare <name>={<number>,<number>}", "f() { <name>=33; }"),
    ],
    "block": ["<statement>", "<statement>; <statement>", "<statement>\n<statement>"],
    "body": ["<name>=<value>", "local <name>=<value>", "cd exp2", "A=21; <test> && return; A=$B"],
    "train": ["python pretrain_gpt.py --train-iters 4 <options>"],
    "options": [
        *("--lr <value>", '--lr <value> "${OPTIONS[@]}"', "$FLAGS --lr=<value>"),
        *("--config cfg.json", "--config cfg.json $FLAGS ${OPTIONS[*]}"),
    ],
    "run": [
        *["<train>"] * 6,
        *("<train> 2>&1 | cat", "( <block>; <train> )", "<test> && <statement> && <train>"),
        *("g() { <block>; <train>; }; <block>; g <number>", "<name>=<number> <train>"),
        *("for i in 1 2 3; do <train>; <block>; done", "if <test>; then <block>; else <train>; fi"),
        "bash -c 'python pretrain_gpt.py --train-iters 4 --lr ${<name>:-12}'",
        "bash <<E\npython pretrain_gpt.py --train-iters 4 --lr $<name>\nE",
    ],
}
OPENING = (
    'HERE="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"\n'
    "A=<number> B=<number> C=<number> FLAGS= OPTIONS=()\nf() { <body>; <body>; }\n"
)


def grown(text, rng, depth=0):
    def form(match):
        rule = match[1]
        if rule in ("number", "small"):
            return str(rng.randint(11, 69) if rule == "number" else rng.randint(1, 9))
        if f"other {rule}" in GRAMMAR and rng.random() < 0.12:
            rule = f"other {rule}"
        forms = GRAMMAR[rule][:8] if depth > 4 else GRAMMAR[rule]
        return grown(rng.choice(forms), rng, depth + 1)

    return re.sub(r"<([a-z]+)>", form, text)


def runs_in_bash(folder):
    """The peak and the floor that each run was given."""
    log = folder.parent / "runs"
    log.write_text("")
    environment = {"PATH": f"{folder.parent}:{os.environ['PATH']}", "RUNS": str(log)}
    subprocess.run(
        ["bash", folder / "run.sh"],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=60,
    )
    for line in log.read_text().splitlines():
        place, *words = re.split("[\t=]", line)
        flags = dict(itertools.pairwise(words))
        if "--config" in flags:
            with open(f"{place}/{flags['--config']}") as file:
                flags["--lr"] = str(json.load(file)["lr"])
        yield flags.get("--lr"), flags.get("--min-lr", "0")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / "work" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "work" / name).write_text(text)
    (tmp_path / "python").write_text(STUB)
    (tmp_path / "python").chmod(0o755)
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "work"


@pytest.mark.parametrize("seed", range(3))
def test_an_import_is_bashs_value_or_an_error(folder, seed):
    rng, scripts, compared = random.Random(seed), 150, 0
    for _ in range(scripts):
        script = grown(OPENING + "<statement>\n" * rng.randint(1, 5) + "<run>\n", rng)
        (folder / "run.sh").write_text(script)
        try:
            schedule = from_config(folder / "run.sh")
        except ScheduleError:
            continue
        runs = set(runs_in_bash(folder))
        assert runs <= {(f"{schedule(0):.0f}", f"{schedule(4):.0f}")}, script
        compared += len(runs)
    assert compared > scripts / 3
