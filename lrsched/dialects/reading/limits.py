"""Size limits of the config readers. They stand far above real use."""

from collections.abc import Iterator
from contextlib import contextmanager

from lrsched.errors import ScheduleError

MAX_CONFIG_BYTES = 4 * 2**20
MAX_SCRIPT_BYTES = 2**20

# Of values, references, sections, shell blocks and substitutions alike.
MAX_NESTING = 32
# Values visited to resolve one key, references included.
MAX_VALUES = 20_000
# Mappings that one dialect looks into.
MAX_SECTIONS = 10_000
# Words and expansions met while following a script, and the characters they produce.
MAX_SCRIPT_STEPS = 50_000
MAX_EXPANDED_CHARACTERS = 16 * 2**20
# Commands of one script that have options, that name a config file, and that start a run.
MAX_COMMANDS = 500
MAX_BASE_FILES = 16
MAX_RUNS = 64
# Cycles, stages or batch sizes that a config spells out one by one.
MAX_PHASES = 2_000


class Budget:
    """Holds all the work on one script to the limits, since a few lines can expand without end."""

    def __init__(self) -> None:
        self._steps = self._characters = self._depth = self._deepest = 0

    def spend(self, steps: int = 1, characters: int = 0) -> None:
        self._steps, self._characters = self._steps + steps, self._characters + characters
        if self._deepest > MAX_NESTING:
            raise ScheduleError(f"nests deeper than the limit of {MAX_NESTING} levels; flatten it")
        if self._steps > MAX_SCRIPT_STEPS or self._characters > MAX_EXPANDED_CHARACTERS:
            raise ScheduleError(
                f"expands past the limit of {MAX_SCRIPT_STEPS:,} words or "
                f"{MAX_EXPANDED_CHARACTERS // 2**20} MiB; keep the command that starts the run"
            )

    @contextmanager
    def deeper(self) -> Iterator[None]:
        self._depth += 1
        self._deepest = max(self._deepest, self._depth)
        try:
            self.spend()
            yield
        finally:
            self._depth -= 1
