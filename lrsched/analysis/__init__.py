"""Questions about schedules and runs: what one does, how two differ, and what a log shows."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lrsched.analysis.auditing import audit
    from lrsched.analysis.difference import diff
    from lrsched.analysis.logs import Log, read_log
    from lrsched.analysis.plotting import plot
    from lrsched.analysis.recovery import recover
    from lrsched.analysis.summary import summarize
else:

    def __getattr__(name: str) -> object:
        """On first use, so that `lrsched show` does not wait for NumPy."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


__all__ = ["Log", "audit", "diff", "plot", "read_log", "recover", "summarize"]

_MODULES = {
    "Log": "logs",
    "audit": "auditing",
    "diff": "difference",
    "plot": "plotting",
    "read_log": "logs",
    "recover": "recovery",
    "summarize": "summary",
}
