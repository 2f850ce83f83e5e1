"""docs/reference/warnings.md quotes every warning, and quotes nothing else.

The messages come from the source's syntax tree. From each call that warns, its argument is followed
back to string literals through variables, attributes, parameters and results. Functions and
attributes are matched by name alone. Whatever cannot be followed is a fault, and is never skipped.
"""

import ast
import re
from collections import defaultdict

import pytest

from tests.conftest import ROOT

PAGE = (ROOT / "docs/reference/warnings.md").read_text()
HOLE = "{…}"  # Stands for a value in an f-string, so no phrase can span one.


def name_of(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def enclosing(node, kinds):
    while node and not isinstance(node, kinds):
        node = node.parent
    return node


class Source:
    def __init__(self, files):
        self.uses = defaultdict(list)  # For each name, its variables and attributes.
        self.functions = defaultdict(list)
        for path, text in files.items():
            tree = ast.parse(text)
            tree.parent = None
            for node in ast.walk(tree):
                for child in ast.iter_child_nodes(node):
                    child.parent, child.path = node, path
                if isinstance(node, ast.FunctionDef):
                    self.functions[node.name].append(node)
                elif isinstance(node, ast.alias) and node.asname:
                    self.uses[node.name].append(node)
                elif name_of(node):
                    self.uses[name_of(node)].append(node)

    def calls(self, name):
        return [use.parent for use in self.uses[name] if getattr(use.parent, "func", None) is use]

    def messages(self):
        """Those of `warn`, of the logger, and of the commands' own `warning:` lines."""
        calls = self.calls("warn") + self.calls("warning") + self.calls("info")
        roots = [call.args[0] if call.args else call for call in calls]
        for use in self.uses["warn"]:
            assert use.parent in calls, f"cannot trace {use.path}:{use.lineno}: warn is passed on"
        for call in self.calls("complain"):
            hook = enclosing(call, ast.Assign)  # The commands print each ScheduleWarning this way.
            relays = hook and name_of(hook.targets[0]) == "showwarning"
            if ast.unparse(call.args[0]) != "'error'" and not relays:
                roots.append(call.args[1])
        seen = set()
        return {text for root in roots for text in self.texts(root, seen)}

    def texts(self, node, seen):
        if node in seen:
            return
        seen.add(node)
        match node:
            case ast.Constant(None) | ast.Dict(keys=[]):
                pass
            case ast.Constant(str(text)):
                yield text
            case ast.JoinedStr(parts):
                yield "".join(p.value if isinstance(p, ast.Constant) else HOLE for p in parts)
            case _:
                origins = self.origins(node)
                assert origins, f"cannot trace {node.path}:{node.lineno}: {ast.unparse(node)}"
                for origin in origins:
                    yield from self.texts(origin, seen)

    def origins(self, node):
        """The expressions one step back that `node` may have its value from."""
        match node:
            case ast.IfExp(_, body, orelse):
                return [body, orelse]
            case ast.Call(ast.Attribute(attr="fromkeys"), [keys]):
                return [keys]
            case ast.Call(callee):
                inside = (n for f in self.functions[name_of(callee)] for n in ast.walk(f))
                results = ast.Return | ast.Yield | ast.YieldFrom
                return [n.value for n in inside if isinstance(n, results) and n.value]
            case ast.Attribute(_, name, ast.Load()):
                return self.stored(self.uses[name])
            case ast.Name(name, ast.Load()):
                function = enclosing(node, ast.FunctionDef)
                local = [u for u in self.uses[name] if enclosing(u, ast.FunctionDef) is function]
                found = self.stored(local) + (self.passed(function, name) if function else [])
                return found or self.stored(self.uses[name])

    def stored(self, uses):
        """What is put into these variables. A target of an unknown form stands for itself."""
        found = []
        for use in uses:
            match use.parent:
                case ast.Attribute(parent=ast.Call(args=args) as call) if call.func is use.parent:
                    found += args  # As in remarks.update(...).
                case _ if not isinstance(use.ctx, ast.Store):
                    pass
                case ast.Assign(value=value) | ast.AnnAssign(value=value) | ast.For(iter=value):
                    found.append(value or use)
                case ast.Tuple(targets, parent=ast.Assign(value=ast.Tuple(values))):
                    found.append(values[targets.index(use)])
                case _:
                    found.append(use)
        return found

    def passed(self, function, name):
        """What the callers give for a parameter. A call that gives nothing stands for itself."""
        names = [a.arg for a in function.args.args + function.args.kwonlyargs if a.arg != "self"]
        found = []
        for call in self.calls(function.name) if name in names else ():
            given = dict(zip(names, call.args, strict=False))
            found.append((given | {k.arg: k.value for k in call.keywords}).get(name, call))
        return found


def faults(files, page):
    """A message needs a phrase of its own, or a new one could hide behind another's entry."""
    messages = Source(files).messages()
    phrases = re.findall(r"\*\*`(.*?)`\*\*", page, re.DOTALL)
    quoted = {phrase: [text for text in messages if phrase in text] for phrase in phrases}
    stale = [f"in no message: {phrase}" for phrase, texts in quoted.items() if not texts]
    missing = [f"not on the page: {text}" for text in messages if [text] not in quoted.values()]
    return sorted(stale + missing)


def test_the_page_is_complete():
    paths = [p for top in ("lrsched", "backends", "parity") for p in ROOT.glob(f"{top}/**/*.py")]
    files = {path.resolve().relative_to(ROOT.resolve()): path.read_text() for path in paths}
    assert faults(files, PAGE) == []


KNOWN = {"known.py": "def once(kind, message): warn(message)\nonce('kind', f'{x} is too high')"}
ENTRY = "- **`is too high`**: Lower it."


@pytest.mark.parametrize(
    "planted",
    [
        "warn('new')",
        "errors.warn('new' if x else f'{x} is too high')",
        "complain('warning', 'new')",
        "once('kind', 'new')",
        "once('kind', message='new')",
        "TEXT = 'new'\ndef f(): warn(TEXT)",
        "def notice(): return 'new'\nwarn(notice())",
        "a.quirk, b = 'new', 1\ndef remarks(): yield a.quirk\nfor one in remarks(): warn(one)",
    ],
)
def test_a_new_warning_is_found(planted):
    assert faults(KNOWN | {"planted.py": planted}, ENTRY) == ["not on the page: new"]


def test_a_new_warning_cannot_share_an_old_phrase():
    found = faults(KNOWN | {"planted.py": "warn('the floor is too high')"}, ENTRY)
    assert "not on the page: the floor is too high" in found


def test_a_stale_phrase_is_found():
    assert faults(KNOWN, ENTRY + "\n- **`is too low`**: Raise it.") == ["in no message: is too low"]


@pytest.mark.parametrize(
    "planted",
    [
        "warn(str(error))",
        "warn(TEXTS[key])",
        "warn(message='new')",
        "once(*arguments)",
        "def never_called(text): warn(text)",
        "text = f'{x} is too high'\ntext += ' again'\nwarn(text)",
        "list(map(warn, texts))",
        "from lrsched.errors import warn as say",
    ],
)
def test_an_untraceable_warning_fails(planted):
    with pytest.raises(AssertionError, match="cannot trace planted.py"):
        faults(KNOWN | {"planted.py": planted}, ENTRY)
