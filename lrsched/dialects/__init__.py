"""Other libraries' schedules, replayed exactly.

`reading` turns a file or command line into settings, and each file in `trainers` composes one
trainer's schedule from them, with the help of `rules`. `live` reads objects instead of configs.
"""

import warnings

from lrsched.dialects.importing import from_config, read_config, trainers_of
from lrsched.dialects.live.live_torch import from_torch
from lrsched.dialects.live.tabulate import from_callable
from lrsched.dialects.reading.sources import Source

__all__ = ["from_callable", "from_config", "from_torch", "read_config"]


def detect_trainer(source: Source) -> str:
    """Deprecated: `read_config(source).trainer` is the name that goes with the schedule."""
    warnings.warn("use read_config(source).trainer", DeprecationWarning, stacklevel=2)
    if len(names := trainers_of(source)) == 1:
        return names[0]
    return read_config(source).trainer  # It raises, and says why no one trainer fits.
