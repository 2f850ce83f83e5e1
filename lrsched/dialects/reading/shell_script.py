"""The commands that a shell script would start, found by reading it. Nothing is run.

Many runs have no config but their launch script, and running that would start the job. So its
statements are followed as they are read, and no condition is ever decided: whatever a block sets
is in doubt after it. Only bash's own commands can change a variable or the folder. Each of those
is either followed here, or makes unknown all that it could have changed.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lrsched.dialects.reading.folder import START, Folder
from lrsched.dialects.reading.limits import MAX_SCRIPT_BYTES
from lrsched.dialects.reading.shell_variables import FOLDER, MARK, Elements, doubted, mark, unmarked
from lrsched.dialects.reading.shell_words import WordReader
from lrsched.errors import ScheduleError, shown, within
from lrsched.files.disk import read_text

_END = r"(?=[\s;&|()<>]|\Z)"
_OPENER = rf"(?:if|case|for|select|while|until|\{{|\[\[){_END}|\(\(?"
_DIVIDER = rf"(?:then|elif|else|do){_END}|;;&?|;&"
_CLOSER = rf"(?:fi|done|esac|\}}){_END}|\)|\Z"
_PATTERN = rf"""(?!esac{_END})(?:[^)"'\n]|"[^"]*+"|'[^']*+')++\)"""
_FUNCTION = r"function +([\w:.-]++)(?: *+\(\))?|([\w:.-]++) *+\(\)"
_ASSIGNMENT = r"([A-Za-z_]\w*+)(\[[^]\n]{0,80}\])?(\+?)=(\()?"
_REDIRECTION = r"\d{0,4}(?:<<<|(<<-?)|[<>]&|>>|>\||[<>](?!\())|&>>?"
_WORD = r"[^\s;&|()<>]|[<>]\("
_DECLARERS = ("export", "local", "declare", "readonly", "typeset")

# These match the start of a command's words, joined by blanks.
_SETS_UP_A_TOOL = (  # It is taken to leave the script's own variables and its folder alone.
    r"(source|\.) (/etc/profile\S*|(\S*/)?(activate|conda\.sh|\.bashrc|\.bash_profile|setvars\.sh)"
    r"|\S*/Ascend/\S*/set_env\.sh)( |$)|eval \0\S*(conda|mamba)%20shell\S*$"
)
_SETS_WHAT_IT_NAMES = (
    r"(?s)(read|readarray|mapfile|getopts|unset|let) .*|(printf -v|wait .*-n?p) ?\S+"
)
_MAY_BE_A_BUILTIN = r"(builtin|coproc|command(?! -[vV] )|[^/ ]*\0[^/ ]*)( |$)"
_IS_A_PROGRAM = r"(echo|printf|\[|test|:|mkdir|\S*/\S*)( |$)|.*(\.py\b| -m )"
_CHANGES_THE_LANGUAGE = (
    r"(?s)(declare|typeset|local) (-\w+ )*-\w*n|enable |shopt .*(expand_aliases|lastpipe)"
    r"|trap .* (DEBUG|RETURN|ERR)\b"
)
_WRITES_ITS_LAST_WORD = r"(cp|mv|ln|tee) |(sed|yq|perl) (\S+ )*-(p?i|-in-?place)"
_RUNS_ITS_INPUT = r"(\S*/)?(bash|sh|sbatch|qsub|bsub|ssh)( |$)"
# An argument that is a command line itself, as after `bash -c`, `ssh` or `sbatch --wrap`.
_NESTED_COMMAND = re.compile(r"\s--\w|\.py\s|\s-m\s")


class Launch(NamedTuple):
    """One command's arguments."""

    line: int
    words: list[str]
    folder: Folder


def launches(text: str, file: Path = Path()) -> list[Launch]:
    """The commands of a script that is started without arguments."""
    if re.search("[\0-\2]", text):
        raise ScheduleError("is not text; give a mapping, a path or a command line")
    script = _Script(file)
    script.follow(text, 1)
    return script.launches


class _Script(WordReader):
    def __init__(self, file: Path) -> None:
        own_name = {key: (os.path.abspath(file),) for key in ("0", "BASH_SOURCE") if file.name}
        super().__init__({"@": (), FOLDER: (START,), "PWD": (START,), **own_name})
        self.launches: list[Launch] = []
        self._home, self._rewritten = file.parent, set[str]()

    @property
    def _folder(self) -> Folder:
        return Folder(self._home, "".join(self.variables.get(FOLDER) or ()), self._rewritten)

    def follow(self, text: str, line: int) -> None:
        with self.reading(text, line):
            self._statements()
            self.expect(r"\Z")

    def output(self, closer: str) -> str | None:
        """Known only where a script finds its own folder, and in part for `seq`."""
        before = len(self.launches)
        with self.variables.apart():
            self._statements()
        self.expect(re.escape(closer))
        commands, self.launches[before:] = self.launches[before:], []
        match [word for command in commands for word in command.words if word != "--"]:
            case ["pwd"]:
                return commands[0].folder.current
            case ["seq", *_]:  # Some numbers, and so no options.
                return doubted("0", "$(seq)")
            case ["dirname", path] if not MARK.search(path):
                return str(Path(path).parent)
            case ["realpath", path] | ["readlink", "-f", path] if os.path.isabs(path):
                return os.path.realpath(path) if os.path.exists(path) else None
        return None

    # Statements.

    def _statements(self) -> None:
        """Those up to the next word that divides or closes a block."""
        with self.budget.deeper():
            while self._skip_lines() and not self.sees(f"{_DIVIDER}|{_CLOSER}"):
                with self.variables.apart() as changes:
                    self._pipeline()
                    while self.sees(r"&&|\|\|"):
                        with self.variables.maybe():
                            self._guarded()
                if not self.take("&"):
                    self.variables.keep(changes)
                    self.take(";(?![;&])")

    def _guarded(self) -> None:
        """The command after `||`, or those after each `&&`, which run only in turn."""
        if self._operator(r"\|\|"):
            self._pipeline()
        else:
            while self._operator("&&"):
                self._pipeline()

    def _pipeline(self) -> None:
        with self.variables.apart() as changes:
            self._statement()
        while self._operator(r"\|(?!\|)&?"):
            changes = {}
            with self.variables.apart():
                self._statement()
        self.variables.keep(changes)

    def _statement(self) -> None:
        self.take(r"(?:(?:!|time(?: +-p)?)[ \t]+)*")
        match (opener := self.take(_OPENER)) and opener[0]:
            case None if header := self.take(_FUNCTION):
                self._define(header[1] or header[2])
            case None:
                self._command()
            case "if":
                self._block("fi")
            case "case":
                self._skip_lines()
                self.whole_word()
                self.expect(r"\s+in\b")
                self._block("esac")
            case "{":
                self._statements()
                self.expect(r"\}")
            case "(":
                with self.variables.apart():
                    self._block(r"\)")
            case "((":
                self.arithmetic()
            case "[[":
                with self.variables.maybe():  # Only its expansions can change anything.
                    self._expand(self.expect(r"(?s).*?\s\]\]")[0])
            case keyword:
                self._loop(keyword in ("for", "select"))
        while self._skip_blanks() and self._redirection() is not None:
            pass

    def _block(self, closer: str) -> None:
        while True:
            if closer == "esac" and self._skip_lines():
                self.take(_PATTERN)
            with self.variables.maybe():
                self._statements()
            if not self.take(_DIVIDER):
                break
        self.expect(closer)

    def _loop(self, has_header: bool) -> None:
        """Follow the body again and again, until a pass leaves no further variable in doubt."""
        header, members = has_header and self.take(r" +(\w+)(\s+in\b)?"), []
        while header and self._skip_blanks() and self.sees(f"(?!do{_END})(?:{_WORD})"):
            members += self.fields()
        self.take(";")
        member = doubted(" ".join(members or "?"), f"the loop on line {self.line}")
        begin, unsure, before = (self.at, self.line, list(self.launches)), set[str](), -1
        while len(unsure) > before:
            (self.at, self.line, self.launches[:]), before = begin, len(unsure)
            with self.variables.maybe() as changes:
                if header:
                    self.variables.set(header[1], (member,))
                self._block("done")
            unsure |= {name for name, values in changes.items() if len(set(values)) > 1}

    def _define(self, name: str) -> None:
        """Keep a function's text, which is read here only to find its end."""
        self._skip_lines()
        begin, line, before = self.at, self.line, len(self.launches)
        with self.budget.deeper(), self.variables.apart():
            self._statement()
        del self.launches[before:]
        self.variables.set(f"{name}()", (self.text[begin : self.at], str(line)))

    # Simple commands.

    def _command(self) -> None:
        self.expect(r"(?![;&|()])|(?=&>)")
        line, document, words, assigned = self.line, "", list[str](), dict[str, Elements]()
        while self._skip_blanks():
            if (redirected := self._redirection()) is not None:
                document = redirected or document
            elif (not words or words[0] in _DECLARERS) and (head := self.take(_ASSIGNMENT)):
                # `A=1 B=$A` sees the new A, and `export A=1 B=$A` the old one.
                with self.variables.apart() as changes:
                    self._assign({} if words else assigned)
                    assigned[head[1]] = self._assigned(head)
                self.variables.keep({k: v for k, v in changes.items() if k not in assigned})
            elif self.sees(_WORD):
                words += self.fields()
            else:
                break
        self._run(Launch(line, words, self._folder), assigned, document)

    def _assigned(self, head: re.Match[str]) -> Elements:
        name, subscript, appends, is_array = head.groups()
        before = self.variables.get(name) or ()
        if is_array:
            words = list(before if appends else ())
            while self._skip_lines() and self.sees(_WORD):
                words += self.fields()
            self.expect(r"\)")
            return tuple(words)
        text = self.whole_word()
        if MARK.fullmatch(text) and " after " not in unmarked(text):
            text = mark(f"${name}")  # This name tells best whether it may hold options.
        if subscript:
            return tuple(doubted(element, f"${name}") for element in (*before, text))
        return ("".join(before[:1]) + text if appends else text, *before[1:])

    def _assign(self, assigned: dict[str, Elements]) -> None:
        for name, value in assigned.items():
            is_fixed = f"readonly {name}" in self.variables.values
            self.variables.set(
                name, (mark(f"${name} after its declaration"),) if is_fixed else value
            )

    def _run(self, command: Launch, assigned: dict[str, Elements], document: str) -> None:
        variables, text = self.variables, " ".join(command.words)
        name, *arguments = command.words or [""]
        cause = f"{shown(unmarked(text))} on line {command.line}"
        if re.match(_SETS_UP_A_TOOL, text) or variables.values.get("(ended)") == ("yes",):
            return
        if name == "exit":
            variables.set("(ended)", ("yes",))
        elif re.match(_CHANGES_THE_LANGUAGE, text):
            variables.forget_all(cause, for_good=True)
        elif not command.words or name in _DECLARERS:
            self._declare(name, arguments, assigned, cause)
        elif f"{name}()" in variables.values or name in ("eval", "source", "."):
            self._assign(assigned)
            if not self._followed(name, arguments, command.line):
                variables.forget_all(cause)
            variables.forget(*assigned)
        elif name in ("cd", "pushd", "popd"):
            target = text.partition(" ")[2].removeprefix("-- ")
            is_known = target and "CDPATH" not in variables.values and command.folder.places(target)
            folder = command.folder.path(target) if is_known else mark(cause)
            self._assign({FOLDER: (folder,), "PWD": (folder,)})
        elif name == "set" and arguments[:1] == ["--"]:
            variables.set("@", tuple(arguments[1:]))
        elif re.match(r"set (?!([-+]\w*o \w+ |[-+]\w+ )*$)", f"{text} ") or (
            name == "shift" and variables.get("@")
        ):
            variables.forget("@")
        elif targets := re.match(_SETS_WHAT_IT_NAMES, text):
            variables.forget(*re.findall(r"[A-Za-z_]\w*", MARK.sub("", targets[0])))
            if MARK.search(targets[0]):
                variables.forget_all(cause)
        else:
            self._launch(command, assigned, document)
            # Text that was not read may have defined any name as a function.
            is_suspect = re.match(_MAY_BE_A_BUILTIN, text) or variables.get(f"{name}()")
            if is_suspect and not re.match(_IS_A_PROGRAM, text):
                variables.forget_all(cause)

    def _declare(
        self, kind: str, words: list[str], assigned: dict[str, Elements], cause: str
    ) -> None:
        """Plain assignments, and those of `export` and its kin."""
        for name, equals, text in (word.partition("=") for word in words if word[:1] != "-"):
            if not name.isidentifier() or text.startswith("("):
                self.variables.forget_all(cause)
                return
            kept = self.variables.get(name) if kind in ("export", "readonly") else None
            assigned[name] = (text,) if equals else kept or (mark(f"${name}"),)
        self._assign(assigned)
        options = "".join(word for word in words if word[:1] == "-")
        # These options convert each value, and bash refuses `local` outside a function.
        if re.search("[ilu]", options) or (kind == "local" and not self.variables.get("FUNCNAME")):
            self.variables.forget(*assigned)
        kind = "readonly" if re.search("[ilur]", options) else "" if options else kind
        for name in assigned if kind in ("export", "readonly") else ():
            self.variables.set(f"{kind} {name}", ("yes",))

    def _followed(self, name: str, arguments: list[str], line: int) -> bool:
        """Follow a function, an `eval` or a sourced file, and tell whether all of it was known."""
        match self.variables.values.get(f"{name}()"):
            case (body, first) if first.isdigit() and not MARK.search(body):
                own = {"@": tuple(arguments), "FUNCNAME": (name,), "BASH_SOURCE": (mark(name),)}
                self._call(body, int(first), own, is_sure=False)
            case None if name == "eval":
                self.follow(" ".join(arguments), line)
                return not any(map(MARK.search, arguments))
            case None if len(arguments) == 1:
                try:
                    file = self._folder.file(self._folder.in_this_checkout(arguments[0]))
                    text = read_text(file, MAX_SCRIPT_BYTES)
                except ScheduleError:
                    return False
                with within(file):
                    own = {"BASH_SOURCE": (os.path.abspath(file),)}
                    self._call(text, 1, own, is_sure=not re.search(r"(?m)^[^#\n]*\breturn\b", text))
            case _:
                return False
        return True

    def _call(self, text: str, line: int, own: dict[str, Elements], is_sure: bool) -> None:
        """What a function sets is in doubt afterwards: it may be local, or follow a `return`."""
        with (self.variables.apart if is_sure else self.variables.maybe)() as changes:
            self._assign(own)
            self.follow(text, line)
            for name in own:
                changes[name][1:] = changes[name][:1]
        self.variables.keep(changes if is_sure else {})

    def _launch(self, command: Launch, assigned: dict[str, Elements], document: str) -> None:
        line, words, folder = command
        text = " ".join(words)
        if words[0] in ("echo", "printf", "[", "test", ":"):  # Their words start no run.
            words = words[:1]
        if elsewhere := re.search(r" --(chdir|working-dir)[ =]|^ssh |^env (\S+ )*-C ", text):
            folder = folder._replace(current=mark(elsewhere[0].strip()))
        if not (words[0].startswith("--") and self.launches):
            self.launches.append(Launch(line, words, folder))
        elif self.launches[-1].words[0].startswith("--"):  # A file of nothing but flags.
            self.launches[-1].words.extend(words)
        else:
            origin = f"line {line} (no backslash joins it to the command above)"
            self.launches[-1].words.extend(doubted(word, origin) for word in words)
        if re.match(_WRITES_ITS_LAST_WORD, text):
            self._rewritten.add(folder.path(words[-1]))
        scripts = [word for word in words if _NESTED_COMMAND.search(word)]
        if document and re.match(_RUNS_ITS_INPUT, text):
            scripts, line = [document], line + 1
        for script in scripts:
            # The word may be prose. If it was a limit that stopped it, the next step raises again.
            with self.variables.apart(), suppress(ScheduleError):
                self._assign(self._unexported(text) | assigned | {FOLDER: (folder.current,)})
                self.variables.set("@", () if text.endswith(script) or document else (mark("$@"),))
                self.follow(re.sub(r"^--[\w-]+=", "", script), line)
            self.budget.spend()

    def _unexported(self, launcher: str) -> dict[str, Elements]:
        """The variables that a new shell may not get from this one."""
        values = self.variables.values
        inherits = not re.search(r"(^| )(ssh|pdsh|docker|sudo|env) |--export", launcher)
        return {
            name: (mark(f"${name} in another shell"),)
            for name in (*filter(str.isidentifier, values), *re.findall(r" (\w++)=", launcher))
            if not (inherits and values.get(f"export {name}") == ("yes",))
        }

    def _redirection(self) -> str | None:
        """Take one, and return its here-document or nothing. None if none comes next."""
        if not (kind := self.take(_REDIRECTION)):
            return None
        self._skip_blanks()
        begin, target = self.at, self.whole_word()
        if ">" in kind[0]:
            self._rewritten.add(self._folder.path(target))
        if not kind[1]:
            return ""
        rest_of_line = "" if self.next_line else r"(?:[^\n\\]|\\.?)*+\n?"
        lines = re.compile(rf"(?ms){rest_of_line}(.*?)(?:^[ \t]*{re.escape(target)}$\n?|\Z)")
        document = next(lines.finditer(self.text, self.next_line or self.at))
        self.next_line = document.end()
        # As in bash, a quoted delimiter turns expansion off.
        return self._expand(document[1]) if self.text[begin : self.at] == target else document[1]

    def _expand(self, text: str) -> str:
        with self.reading(text, self.line):
            return self.whole_word("document")

    def _operator(self, pattern: str) -> bool:
        self._skip_blanks()
        found = self.take(pattern) is not None
        if found:
            self._skip_lines()
        return found

    def _skip_blanks(self) -> bool:
        """Skip blanks and a comment, and tell whether any text is left."""
        self.take(r"(?:[^\S\n]|\\\n)*+(?:#.*)?")
        return self.at < len(self.text)

    def _skip_lines(self) -> bool:
        while self._skip_blanks() and self.take("\n"):
            self.budget.spend()
            self.line += self.text.count("\n", self.at, self.next_line)
            self.at, self.next_line = max(self.at, self.next_line), 0
        return self.at < len(self.text)
