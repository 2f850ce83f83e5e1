"""Write a learning-rate schedule once; PyTorch and Optax apply the same number at every update.

A schedule `s` is a pure function. `s(k)` is the rate that update `k` applies, where `k` counts the
optimizer's updates from 0, and not epochs or micro-batches. `help` on any name below gives its
arguments.

Build a schedule:

- From a recipe: `warmup_cosine`, `warmup_linear`, `warmup_polynomial`, `warmup_constant`, `wsd`,
  `one_cycle`, `inverse_sqrt`, `exponential`, `step_decay`, `multistep`, `cosine_restarts` or
  `cyclic`.
- From parts: `constant` and `ramp` with its `shapes`, joined by `sequence`, `repeat`, `minimum`,
  `maximum`, `*` and `+`. For lengths in epochs or tokens, see `Sizes`, `per_epoch` and `paced`.
- From another schedule: `cooldown`, `extend`, `switch`, `with_warmup` or `shift`.
- From what you have: `from_config` reads a trainer's config, `from_torch` a torch scheduler,
  `from_callable` a function, and `from_state` a checkpoint. `save` and `load` use files.

Train with it:

- `to_torch` and `get_scheduler` give a torch scheduler, `to_optax` an Optax schedule, and
  `to_keras` a Keras one.
- `attach` puts it into transformers' or Lightning's trainer.
- `Plateau` is a rule that cuts the rate when a metric stops improving.

Check it:

- `lrsched.analysis` plots and compares schedules, and audits the rates in a run's log.
- `lrsched.parity` tests that both frameworks apply the same rates.
- `lrsched.port` moves a run, with its weights and optimizer state, between torch and JAX.

Bad input raises `ScheduleError`, and a likely mistake gets a `ScheduleWarning`. Importing this
package loads no framework; each is loaded by the first name that needs it.

Example:
    >>> import lrsched
    >>> s = lrsched.warmup_cosine(peak=3e-4, total=1000, warmup=100, end="10%")
    >>> s(0), s(100), s(1000)
    (0.0, 0.0003, 3e-05)
"""

from typing import TYPE_CHECKING, Any

from lrsched import shapes
from lrsched.builders.edits import cooldown, extend, per_epoch, shift, switch, with_warmup
from lrsched.builders.parts import constant, maximum, minimum, paced, ramp, repeat, sequence
from lrsched.builders.recipes import (
    cosine_restarts,
    cyclic,
    exponential,
    inverse_sqrt,
    multistep,
    one_cycle,
    step_decay,
    warmup_constant,
    warmup_cosine,
    warmup_linear,
    warmup_polynomial,
    wsd,
)
from lrsched.errors import (
    LogWarning,
    QuirkWarning,
    RunWarning,
    ScheduleError,
    ScheduleWarning,
    TwinWarning,
)
from lrsched.ir.schedule import Schedule, TorchLoadPermit
from lrsched.units import Sizes

if TYPE_CHECKING:
    from lrsched.backends.optax import to_optax
    from lrsched.backends.torch import get_scheduler, to_torch
    from lrsched.dialects import from_callable, from_config, from_torch
    from lrsched.files.decode import from_dict
    from lrsched.files.schedule_file import load, save
    from lrsched.integrations import attach, to_keras
    from lrsched.ir.encode import to_dict
    from lrsched.run.state import from_state
    from lrsched.steering import Plateau

__version__ = "0.1.0"

__all__ = [
    "LogWarning",
    "Plateau",
    "QuirkWarning",
    "RunWarning",
    "Schedule",
    "ScheduleError",
    "ScheduleWarning",
    "Sizes",
    "TwinWarning",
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
    "warmup_constant",
    "warmup_cosine",
    "warmup_linear",
    "warmup_polynomial",
    "with_warmup",
    "wsd",
]

# The module of each name that is imported only when it is used, which keeps `import lrsched` quick.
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
    "from_state": "run.state",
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

TorchLoadPermit.install()
del TorchLoadPermit


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # A visible __getattr__ would hide misspelt names from type checkers.
    __getattr__ = _on_first_use
