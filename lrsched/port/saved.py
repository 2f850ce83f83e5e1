"""A twin's file, and building either side again from it without the other framework.

The file is JSON. It names classes and steps only from fixed lists, so reading it runs no code.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from lrsched.errors import ScheduleError, require, shown, within
from lrsched.files.decode import check_version, from_dict
from lrsched.files.disk import PathLike, as_path, read_text, write_atomically
from lrsched.files.syntax import BY_SUFFIX
from lrsched.ir.encode import to_dict
from lrsched.ir.schedule import Schedule
from lrsched.numeric.scalars import DECIMAL
from lrsched.port.description import Call, Injected, TorchGroup
from lrsched.steering import Steering

_KEY, _VERSION = "lrsched_optimizer", 1
_JSON = BY_SUFFIX[".json"]
_RECORDS: dict[str, Any] = {"$call": Call, "$group": TorchGroup, "$injected": Injected}


@dataclass(frozen=True)
class Saved:
    shapes: Mapping[str, tuple[int, ...]]  # Of each weight, under its first name.
    firsts: Mapping[str, str]  # For every name, that first one.
    groups: tuple[TorchGroup, ...]
    call: Call | None  # Of the user's own `tx`.
    max_norm: float | None
    steered: bool
    multiplier: float
    plateau: Mapping[str, Any] | None

    def write(self, path: PathLike) -> None:
        schedules: dict[Schedule, int] = {}  # Groups often share one, and a table is long.

        def data(value: Any) -> Any:
            if isinstance(value, Schedule):
                return {"$schedule": schedules.setdefault(value, len(schedules))}
            for tag in (tag for tag, kind in _RECORDS.items() if isinstance(value, kind)):
                return {tag: data(asdict(value) if tag == "$injected" else value._asdict())}
            if isinstance(value, Mapping):
                return {key: data(one) for key, one in value.items()}
            return list(map(data, value)) if isinstance(value, tuple) else value

        fields = {_KEY: _VERSION, **data(vars(self)), "schedules": list(map(to_dict, schedules))}
        lines = ",\n".join(f' "{key}": {json.dumps(value)}' for key, value in fields.items())
        text = f"{{\n{lines}\n}}\n"
        with within(path):  # Never a file that could not be read.
            if len(text) > _JSON.max_bytes:
                raise ScheduleError("would be too large, as a schedule is a very long table")
            _JSON.parse(text)
        write_atomically(as_path(path), text.encode())


@contextmanager
def _opened(path: PathLike) -> Iterator[Saved]:
    """The file's content. What fails while that is used is put down to the file."""
    with within(file := as_path(path)):
        fields = _JSON.parse(read_text(file, _JSON.max_bytes))
        if not isinstance(fields, dict) or _KEY not in fields:
            raise ScheduleError(f"has no key {_KEY!r}; pass a file that Twin.save wrote")
        check_version(_KEY, fields.pop(_KEY), _VERSION)

        def value(data: Any) -> Any:
            if isinstance(data, list):
                return tuple(map(value, data))
            if data != data:
                raise ScheduleError("holds NaN; write a number in its place")
            if not isinstance(data, dict):
                return data
            if "$schedule" in data:
                return schedules[data["$schedule"]]
            for tag in data.keys() & _RECORDS:
                return _without_quoted_values(_RECORDS[tag](**value(data[tag])))
            return {key: value(one) for key, one in data.items()}

        try:
            schedules = dict(enumerate(map(from_dict, fields.pop("schedules"))))
            yield Saved(**value(fields))
        except ScheduleError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise ScheduleError(
                f"is damaged, or needs a newer torch or Optax ({shown(error)})"
            ) from None


def _without_quoted_values(record: Any) -> Any:
    """An option that was edited to "false" would count as true."""
    for key, option in getattr(record, "options", {}).items():
        if isinstance(option, str) and re.fullmatch(f"(?i)true|false|{DECIMAL}", option):
            raise ScheduleError(f"{key}={shown(option)} is text; write it without quotes")
    return record


def load_tx(path: PathLike, *, to_tree: Any = None, from_tree: Any = None) -> Any:
    """Build a twin's `tx` again from the file that `Twin.save` wrote. It needs no torch.

    The file holds the rule, the schedules with their cool-downs, and the cuts so far. It holds no
    position and no moments. To go on with a run, restore `opt_state` from your checkpoint, with
    `tx.init(params)` as the template. Those must be plain arrays, as in the twin's `to_jax`; with
    Flax's variables, the state under a mask may have another structure.

    Args:
        path: The file.
        to_tree: The function that the twin was given, if any. A twin that had your own `tx` needs
            neither function here.
        from_tree: Its inverse.

    Returns:
        An Optax transformation whose state has the structure of the twin's. Each schedule in it is
        now one of lrsched's.
    """
    optax = require("optax", "jax")
    from lrsched.backends.optax.counters import with_steering
    from lrsched.port.layout import Layout
    from lrsched.port.optax_builder import built
    from lrsched.port.transformation import Transformation

    with _opened(path) as saved:
        cuts = Steering().rescaled(saved.multiplier)
        if saved.call is None:
            layout = Layout(saved.shapes, saved.firsts, to_tree, from_tree)
            tx = Transformation(layout, saved.groups, saved.max_norm, saved.steered)
        else:
            tx = built(saved.call)

    def init(params: Any) -> Any:
        return with_steering(tx.init(params), cuts)

    if saved.call is None:
        return optax.GradientTransformation(init, tx.update)
    return tx if cuts == Steering() else optax.GradientTransformationExtraArgs(init, tx.update)


def load_optimizer(
    path: PathLike, named_parameters: Any, *, fused: bool = False
) -> tuple[Any, Any]:
    """Build a twin's torch optimizer and scheduler again from its file. It needs no JAX.

    The file holds the rule, the groups, the JAX layout, the schedules with their cool-downs, and
    the cuts so far. It holds no position and no moments. To go on with a run, load the `state_dict`
    of both from your checkpoint. The scheduler is lrsched's and drives all groups; if the twin's
    did not, call its `seek` in the place of loading a state. If the twin had a `max_norm`, your
    loop must go on clipping.

    Args:
        path: The file that `Twin.save` wrote.
        named_parameters: `model.named_parameters()`, with the names, shapes and frozen weights that
            the twin had. They may be sharded, unless the optimizer needs whole leaves, as Optax's
            Adafactor and Muon do.
        fused: Whether torch's own class is to use its fused kernel.

    Returns:
        The pair `optimizer, scheduler`. The first is a list if the twin had several.
    """
    require("torch", "torch")
    from lrsched.port.groups import read_weights
    from lrsched.port.optimizer import built

    weights, firsts = read_weights(named_parameters)
    with _opened(path) as saved:
        for name in (name for name in weights if name not in saved.firsts):
            raise ScheduleError(f"was saved for a model without {name!r}; pass the same model")
        for name in (name for name in weights if saved.firsts[name] != name):
            raise ScheduleError(f"was saved with {name!r} tied to {saved.firsts[name]!r}; tie them")
        named = {name: weights[firsts[name]] for name in saved.shapes if name in firsts}
        for name, shape in saved.shapes.items():
            if name not in named or named[name].shape != shape:
                raise ScheduleError(f"was saved with {name!r} in shape {shape}; pass that model")
        for group in saved.groups:
            for name in group.names:
                if named[name].requires_grad is (name in group.frozen):
                    raise ScheduleError(
                        f"was saved with requires_grad={name not in group.frozen} for {name!r}; "
                        "set that first"
                    )
        optimizer, scheduler = built(saved.groups, named, fused, plateau=saved.plateau)
        scheduler.rescale(saved.multiplier, sync=False)
    return optimizer, scheduler
