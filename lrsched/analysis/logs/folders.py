"""Which files in a run's folder hold its log."""

import os
import re
from pathlib import Path

_STATE = "trainer_state.json"


def event_files(folder: Path) -> list[Path]:
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sorted(path for path in paths if "tfevents" in path.name and os.path.isfile(path))


def trainer_state(folder: Path) -> Path | None:
    """The folder's own trainer_state.json, or else that of its newest checkpoint."""
    numbered = [
        (int(match[1]), path)
        for path in folder.glob("checkpoint-*")
        if (match := re.fullmatch(r"checkpoint-([0-9]+)", path.name))
    ]
    places = [folder, *(path for _, path in sorted(numbered, reverse=True))]
    return next((place / _STATE for place in places if os.path.isfile(place / _STATE)), None)
