"""Write a learning-rate schedule once; PyTorch and Optax apply the same number at every update."""

from typing import TYPE_CHECKING, Any

from lrsched import shapes
from lrsched.edits import cooldown, extend, per_epoch, shift, switch, with_warmup
from lrsched.errors import ScheduleError, ScheduleWarning
from lrsched.ir.schedule import Schedule, allow_in_torch_load
from lrsched.parts import constant, maximum, minimum, paced, ramp, repeat, sequence
from lrsched.recipes import (
    cosine_restarts,
    cyclic,
    exponential,
    inverse_sqrt,
    multistep,
    one_cycle,
    step_decay,
    warmup_cosine,
    warmup_linear,
    warmup_polynomial,
    wsd,
)
from lrsched.units import Sizes

if TYPE_CHECKING:
    from lrsched.backends.optax import to_optax
    from lrsched.backends.torch import get_scheduler, to_torch
    from lrsched.dialects import from_callable, from_config, from_torch
    from lrsched.files.decode import from_dict
    from lrsched.files.schedule_file import load, save
    from lrsched.integrations import attach, to_keras
    from lrsched.ir.encode import to_dict
    from lrsched.state import from_state
    from lrsched.steering import Plateau

__version__ = "0.1.0"

__all__ = [
    "Plateau",
    "Schedule",
    "ScheduleError",
    "ScheduleWarning",
    "Sizes",
    "attach",
    "constant",
    "cooldown",
    "cosine_restarts",
    "cyclic",
    "exponential",
    "extend",
    "from_callable",
    "from_config",
    "from_dict",
    "from_state",
    "from_torch",
    "get_scheduler",
    "inverse_sqrt",
    "load",
    "maximum",
    "minimum",
    "multistep",
    "one_cycle",
    "paced",
    "per_epoch",
    "ramp",
    "repeat",
    "save",
    "sequence",
    "shapes",
    "shift",
    "step_decay",
    "switch",
    "to_dict",
    "to_keras",
    "to_optax",
    "to_torch",
    "warmup_cosine",
    "warmup_linear",
    "warmup_polynomial",
    "with_warmup",
    "wsd",
]

_ON_FIRST_USE = {
    "to_torch": "backends.torch",
    "get_scheduler": "backends.torch",
    "attach": "integrations",
    "to_keras": "integrations",
    "to_optax": "backends.optax",
    "from_callable": "dialects",
    "from_config": "dialects",
    "from_torch": "dialects",
    "from_dict": "files.decode",
    "to_dict": "ir.encode",
    "load": "files.schedule_file",
    "save": "files.schedule_file",
    "from_state": "state",
    "Plateau": "steering",
    "_notebook_svg": "analysis.plotting",
}


def _on_first_use(name: str) -> Any:
    import importlib

    from lrsched.errors import MissingDependencyError

    if name in ("analysis", "integrations", "parity", "port"):
        return importlib.import_module(f"lrsched.{name}")
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'lrsched' has no attribute {name!r}")
    try:
        value = getattr(importlib.import_module(f"lrsched.{_ON_FIRST_USE[name]}"), name)
    except MissingDependencyError as error:
        message = str(error)

        # Raised on the call, so that `from lrsched import *` and `help` work with one framework.
        def unavailable(*args: object, **kwargs: object) -> None:
            raise MissingDependencyError(f"{name}: {message}")

        return unavailable
    globals()[name] = value
    return value


def _repr_svg_(schedule: Schedule) -> str | None:
    """The plot that a notebook shows."""
    picture: str | None = _on_first_use("_notebook_svg")(schedule)
    return picture


# Set from here, because the IR lies below the plotting code and may not import it.
Schedule._repr_svg_ = _repr_svg_  # type: ignore[attr-defined]

allow_in_torch_load()
del allow_in_torch_load


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # A visible __getattr__ would hide misspelt names from type checkers.
    __getattr__ = _on_first_use
