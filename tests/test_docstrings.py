"""The API reference is made of docstrings, so each public name needs one with its arguments."""

import importlib
import inspect
import pkgutil
import re

import docstring_parser

from tests.conftest import ROOT
from tests.promises.test_public_names import MODULES

CLASSES_OF_TRAINERS = [
    "lrsched.backends.keras:KerasSchedule",
    "lrsched.integrations.lightning:ScheduleCallback",
    "lrsched.integrations.pytorch_lightning:ScheduleCallback",
]


def public_objects():
    for suffix in MODULES:
        module = importlib.import_module(f"lrsched{suffix}")
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)
    for name in CLASSES_OF_TRAINERS:
        yield name, pkgutil.resolve_name(name)


def with_members(objects):
    for name, thing in objects:
        yield name, thing
        for key, member in vars(thing).items() if inspect.isclass(thing) else ():
            is_member = hasattr(type(member), "__get__") and not isinstance(member, staticmethod)
            if is_member and not key.startswith("_"):
                yield f"{name}.{key}", member


def arguments_of(thing):
    if inspect.isclass(thing) and inspect.isfunction(thing.__init__):
        thing = thing.__init__
    names = inspect.signature(thing).parameters if inspect.isfunction(thing) else []
    return [name for name in names if name != "self"]


def test_each_public_name_describes_its_arguments():
    wanting = {}
    for name, thing in with_members(public_objects()):
        parsed = docstring_parser.google.parse(thing.__doc__)
        described = [entry.arg_name.lstrip("*") for entry in parsed.params]
        if not parsed.short_description or not set(arguments_of(thing)) <= set(described):
            wanting[name] = set(arguments_of(thing)) - set(described)
    assert not wanting


def test_the_reference_lists_each_public_name():
    page = (ROOT / "docs/reference/api.md").read_text("utf-8")
    listed = [pkgutil.resolve_name(name) for name in re.findall(r"\.\. auto\w+:: ([\w.]+)", page)]
    unlisted = [name for name, thing in public_objects() if thing not in listed]
    assert unlisted == ["lrsched.shapes"]  # A module, whose classes are listed.
