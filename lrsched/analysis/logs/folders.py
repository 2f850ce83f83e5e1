"""Which files in a run's folder hold its log."""

import os
import re
from pathlib import Path

_STATE = "trainer_state.json"


def event_files(folder: Path) -> list[Path]:
    return sorted(filter(os.path.isfile, folder.rglob("*tfevents*")))


def trainer_state(folder: Path) -> Path | None:
    """The folder's own trainer_state.json, or else that of its newest checkpoint."""
    numbered = [
        (int(match[1]), path)
        for path in folder.glob("checkpoint-*")
        if (match := re.fullmatch(r"checkpoint-([0-9]+)", path.name))
    ]
    places = [folder, *(path for _, path in sorted(numbered, reverse=True))]
    return next((place / _STATE for place in places if os.path.isfile(place / _STATE)), None)
