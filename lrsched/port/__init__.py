"""Continuing a torch run in JAX, or a JAX run in torch.

Equal rates do not give equal weights: an optimizer of the same name has other defaults in Optax,
and often another formula. So each side is read into the plain data of `description`, and building,
pairing, saving and comparing all work on that. `load_tx` needs only JAX, and `load_optimizer` only
torch, so no framework is imported before a name is used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from lrsched.errors import require
from lrsched.port.saved import load_optimizer, load_tx

if TYPE_CHECKING:
    from lrsched.port.twin import Twin

__all__ = ["Twin", "load_optimizer", "load_tx"]


def _on_first_use(name: str) -> Any:
    if name != "Twin":
        raise AttributeError(f"module 'lrsched.port' has no attribute {name!r}")
    require("torch", "torch")
    require("optax", "jax")
    return importlib.import_module("lrsched.port.twin").Twin


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # A visible __getattr__ would hide misspelt names from type checkers.
    __getattr__ = _on_first_use
