"""Finding the device that was asked for, in both frameworks."""

import os
import platform
from typing import Any, NamedTuple

import lrsched
from lrsched.errors import ScheduleError, require, shown


class Devices(NamedTuple):
    torch: Any
    jax: Any
    names: dict[str, str]
    versions: dict[str, str]


def find_devices(device: str) -> Devices:
    """A framework that finds no GPU is an error, never a fall back to the CPU."""
    if device not in ("cpu", "gpu"):
        raise ScheduleError(f"device={shown(device)} is unknown; use 'cpu' or 'gpu'")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs the card too.
    torch, jax, optax = require("torch", "torch"), require("jax", "jax"), require("optax", "jax")
    try:
        jax_device = jax.local_devices(backend=device)[0]
    except RuntimeError:
        jax_device = None
    on_gpu = device == "gpu"
    found = {"torch": not on_gpu or torch.cuda.is_available(), "jax": jax_device is not None}
    if missing := [name for name in found if not found[name]]:
        raise ScheduleError(
            f"device={device!r}: no {device.upper()} was found by {' or '.join(missing)}; "
            + (
                "install CUDA builds on a machine with one, or use 'cpu'"
                if on_gpu
                else "check JAX_PLATFORMS"
            )
        )
    assert jax_device
    libraries = (lrsched, torch, jax, optax, require("numpy", "jax"))
    return Devices(
        torch.device("cuda" if on_gpu else "cpu"),
        jax_device,
        {"torch": torch.cuda.get_device_name() if on_gpu else "cpu", "jax": jax_device.device_kind},
        {"python": platform.python_version()} | {m.__name__: str(m.__version__) for m in libraries},
    )
