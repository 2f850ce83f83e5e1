"""The commands that a shell script would start, found by reading it. Nothing is run.

Many runs have no config but their launch script, and running that would start the job. So this is
an abstract interpreter: `shell_syntax` parses the script, `shell_variables` expands its words, and
this module follows its statements. Conditions are never decided. Every branch is followed with its
own copy of the variables, and afterwards only what all branches agree on counts as known. The rest
is marked as unknown, which is an error only if the schedule needs it.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from lrsched.dialects.reading import shell_syntax as syntax
from lrsched.dialects.reading.shell_variables import MARK, Variables, mark
from lrsched.errors import ScheduleError

# An argument that is a command line itself, as after `bash -c`, `ssh` or `sbatch --wrap`.
_NESTED_COMMAND = re.compile(r"\s--\w|\.py\s|\s-m\s")
_RUN_THEIR_INPUT = ("bash", "sh", "sbatch", "qsub", "bsub", "ssh")
# Files that people source for their tools, and not for their settings.
_TOOL_SETUP = re.compile(r"activate|conda|bashrc|profile|module|setvars")


@dataclass
class Launch:
    """One command's arguments."""

    line: int
    words: list[str]
    sourced: tuple[str, ...]  # Files read before it, which may have set any variable.
    # The lines of flags that follow it without a continuation, and so never reach it.
    cut_off: "list[Launch]" = field(default_factory=list)


def launches(text: str) -> list[Launch]:
    if "\0" in text:
        raise ScheduleError("is not text; give a mapping, a path or a command line")
    script = _Script()
    # The script is read as if it were started without arguments.
    script.follow(syntax.parse_script(text, script.budget), Variables(script.budget, {"@": ()}))
    return script.launches


class _Script:
    def __init__(self) -> None:
        self.budget = syntax.Budget()
        self.launches: list[Launch] = []
        self._functions: dict[str, list[list[syntax.Statement]]] = {}
        self._sourced: tuple[str, ...] = ()

    def follow(self, body: Sequence[syntax.Statement], variables: Variables) -> None:
        with self.budget.deeper():
            for statement in body:
                match statement:
                    case syntax.Command(words=[(syntax.Literal("exit" | "return"),), *_]):
                        return
                    case syntax.Command():
                        self._command(statement, variables)
                    case syntax.Branches(bodies):
                        variables.merge([self._apart(body, variables) for body in bodies])
                    case syntax.Loop():
                        self._loop(statement, variables)
                    case syntax.Subshell(body):
                        self._apart(body, variables)
                    case syntax.Function(name, body):
                        self._functions.setdefault(name, []).append(body)

    def _apart(self, body: Sequence[syntax.Statement], variables: Variables) -> Variables:
        """Follow `body` with a copy of the variables, and return that copy."""
        outcome = variables.copy()
        self.follow(body, outcome)
        return outcome

    def _loop(self, loop: syntax.Loop, variables: Variables) -> None:
        """Follow the body twice, and keep the commands of the second pass.

        The first pass marks the variables that the body changes as unknown, so that the second
        does not take the first iteration's values for those of every iteration.
        """
        before = len(self.launches)
        for _ in range(2):
            del self.launches[before:]
            if loop.variable:
                variables.forget(loop.variable)
            variables.merge([variables.copy(), self._apart(loop.body, variables)])

    def _command(self, command: syntax.Command, variables: Variables) -> None:
        words = [field for word in command.words for field in variables.fields(word)]
        name, *arguments = words or [""]
        declares = name in ("", "export", "local", "declare", "readonly", "typeset")
        # In `LR=1 command`, the assignment holds for that command alone.
        own = variables if declares or not command.assignments else variables.copy()
        for assignment in command.assignments:
            own.assign(assignment)
        if declares or name in ("echo", "printf", "[", "test", ":"):
            # None of these starts a run, but `printf -v NAME` sets a variable.
            for target in arguments[1:2] if arguments[:1] == ["-v"] else ():
                variables.forget(target)
        elif name in self._functions:
            self._call(name, arguments, own, variables)
        elif name == "eval":
            self.follow(syntax.parse_script(" ".join(arguments), self.budget, command.line), own)
        elif name in ("source", "."):
            if arguments and not _TOOL_SETUP.search(arguments[0]):
                self._sourced = (*self._sourced[:2], MARK.sub(r"$\1", arguments[0]))
        elif name in ("read", "readarray", "mapfile", "getopts", "unset"):
            for target in filter(str.isidentifier, arguments):
                variables.forget(target)
        elif name == "let":
            variables.forget_assigned(" ".join(arguments))
        elif name == "shift" and variables.values["@"]:
            variables.values["@"] = (mark("@"),)
        elif name == "set" and "--" in arguments:
            variables.values["@"] = tuple(arguments[arguments.index("--") + 1 :])
        elif command.here_documents and name.rpartition("/")[2] in _RUN_THEIR_INPUT:
            self._nested(variables.text(command.here_documents[-1]), command.line + 1, own)
        else:
            self._launch(Launch(command.line, words, self._sourced), own)

    def _call(self, name: str, arguments: list[str], own: Variables, caller: Variables) -> None:
        """What a function sets is in doubt afterwards: it may be local, or follow a `return`."""
        inside = own.copy()
        inside.values["@"] = tuple(arguments)
        outcomes = [self._apart(body, inside) for body in list(self._functions[name])]
        for outcome in outcomes:
            outcome.values["@"] = caller.values["@"]
        caller.merge([caller.copy(), *outcomes])

    def _launch(self, launch: Launch, variables: Variables) -> None:
        if launch.words[0].startswith("--") and self.launches:
            previous = self.launches[-1]
            if previous.words[0].startswith("--"):  # A file of nothing but flags.
                previous.words += launch.words
            else:
                previous.cut_off.append(launch)
            return
        self.launches.append(launch)
        for word in filter(_NESTED_COMMAND.search, list(launch.words)):
            self._nested(re.sub(r"^--[\w-]+=", "", word), launch.line, variables)

    def _nested(self, text: str, line: int, variables: Variables) -> None:
        try:
            body = syntax.parse_script(text, self.budget, line)
        except ScheduleError:
            self.budget.spend()  # The word may be prose. This raises again if a limit was hit.
        else:
            self._apart(body, variables)
