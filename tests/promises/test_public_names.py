"""The public names, signatures and flags, as `names.txt` has them. Lines there may only grow."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

MODULES = [
    "",
    ".shapes",
    ".backends.torch",
    ".backends.optax",
    ".parity",
    ".analysis",
    ".port",
    ".dialects",
]
COMMANDS = ["show", "plot", "diff", "convert", "audit", "recover", "parity"]


def signature(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))


def describe(name, thing):
    if inspect.isfunction(thing):
        yield name + signature(thing)
        result = inspect.get_annotations(thing).get("return")
        if name.startswith("lrsched.analysis") and dataclasses.is_dataclass(result):
            yield f"{name} gives {', '.join(field.name for field in dataclasses.fields(result))}"
    elif inspect.isclass(thing):
        yield name + (signature(thing) if "__init__" in vars(thing) else "")
        for key, member in sorted(vars(thing).items()):
            if (
                not key.startswith("_")
                and hasattr(type(member), "__get__")
                and not isinstance(member, staticmethod)
            ):
                yield from describe(f"{name}.{key}", member)
    else:
        yield name


def public_lines(cli):
    for suffix in MODULES:
        module = importlib.import_module(f"lrsched{suffix}")
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for command in COMMANDS:
        text = cli(command, "--help").out
        assert f"lrsched {command}" in text.partition("Example")[2]
        options = re.findall(r"^  (-[\w-]+(?:, -[\w-]+)?)", text, re.MULTILINE)
        yield " ".join(["lrsched", command, *sorted(", ".join(options).split(", "))])


def test_public_names(cli):
    assert list(public_lines(cli)) == Path(__file__).with_name("names.txt").read_text().splitlines()
