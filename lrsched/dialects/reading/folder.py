"""`Folder`: where the files are that a script or config names."""

import filecmp
import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from lrsched.dialects.reading.shell_variables import MARK, unmarked
from lrsched.errors import ScheduleError

# Stands for the folder in which the run was started. It is deep, so that `cd ..` stays inside it.
START = "/(start)" * 16


class Folder(NamedTuple):
    """A run is taken to start in the caller's folder, or in that of its script or config."""

    home: Path = Path()
    current: str = START
    rewritten: Collection[str] = ()  # The paths that the script writes to.

    def path(self, name: str) -> str:
        path = os.path.join(self.current, os.path.expanduser(name) if name[:2] == "~/" else name)
        return path if MARK.search(path) else os.path.normpath(path)

    def places(self, name: str) -> list[Path]:
        """What exists of the things that the name may stand for."""
        path = self.path(name)
        found = [Path(path)]
        if path.startswith("/(start)") and not MARK.search(path):
            found = [start / os.path.relpath(path, START) for start in (Path(), self.home)]
        return list(filter(os.path.exists, found))

    def file(self, name: str) -> Path:
        """The file. An error completes a sentence about its name."""
        files = [place for place in self.places(name) if place.is_file()]
        if unknown := MARK.search(self.path(name)):
            raise ScheduleError(f"is in a place that depends on {unmarked(unknown[0])}")
        if self.path(name) in self.rewritten:
            raise ScheduleError("the script writes itself")
        if not files:
            raise ScheduleError("is not found from the current folder or from the source's")
        if not filecmp.cmp(files[0], files[-1], shallow=False):
            raise ScheduleError(f"may be {files[0]} or {files[-1]}, and these differ")
        return files[0]

    def in_this_checkout(self, name: str) -> str:
        """A script's absolute path into its own project, for a checkout that lies elsewhere."""
        for root in (self.home.resolve(), *self.home.resolve().parents):
            _, inside, rest = name.partition(f"/{root.name}/")
            is_project = any(os.path.exists(root / sign) for sign in (".git", "pyproject.toml"))
            if inside and is_project and os.path.isabs(name) and not self.places(name):
                return str(root / rest)
        return name
