"""The recipes that can be recovered, as NumPy curves.

A real schedule has whole lengths and checks its arguments. The solver needs to move a length by a
fraction and to try many values at once, so each recipe has a model here. `recover` checks its
answer against the real schedule afterwards.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lrsched.analysis.logs.log import Floats
from lrsched.ir.vectorised import NUMPY
from lrsched.shapes import Polynomial, as_shape

Parameters: TypeAlias = dict[str, float]

LENGTHS = ("warmup", "total", "decay", "timescale")
RATES = ("peak", "start", "end")


class Family(NamedTuple):
    """A recipe with one shape of decay, and the `keys` of the values to fit.

    `simpler` names a special case of this family, which is preferred if it fits.
    """

    recipe: str
    keys: tuple[str, ...]
    shape: str = "linear"
    simpler: str | None = None

    @property
    def name(self) -> str:
        return f"wsd with a {self.shape} decay" if self.recipe == "wsd" else self.recipe

    def held(self, total: int | None) -> Parameters:
        """The values that a known total fixes."""
        return {"total": float(total)} if total and "total" in self.keys else {}

    def curve(self, k: Floats, values: Mapping[str, Any]) -> Any:
        """The rates at `k`. A column of values for each key gives a row of rates for each."""
        peak, start, warmup = values["peak"], values["start"], values["warmup"]
        rising = start + (peak - start) * k / np.maximum(warmup, 1e-9)
        return np.where(k < warmup, rising, self._after_warmup(k, values))

    def _after_warmup(self, k: Floats, values: Mapping[str, Any]) -> Any:
        peak, warmup = values["peak"], values["warmup"]
        if self.recipe == "constant":
            return peak
        if self.recipe == "inverse_sqrt":
            timescale = np.maximum(values.get("timescale", warmup), 1e-9)
            decayed = peak / np.sqrt(1 + np.maximum(k - warmup, 0) / timescale)
            return np.maximum(decayed, values["end"])
        length = np.maximum(values.get("decay", values["total"] - warmup), 1e-9)
        left = np.clip((values["total"] - k) / length, 0, 1)
        if "power" in values:
            weight = Polynomial.ahead(NUMPY, 1 - left, left, values["power"])
        else:
            weight = type(as_shape(self.shape)).ahead(NUMPY, 1 - left, left)
        return values["end"] + (peak - values["end"]) * weight

    def data(self, values: Parameters) -> dict[str, Any]:
        """The recipe as a schedule file holds it, without the keys that are at their defaults."""
        given = {
            key: round(values[key]) if key in LENGTHS else float(values[key])
            for key in self.keys
            if values[key] or key == "peak"
        }
        if "warmup" not in given:
            given.pop("start", None)
        if self.recipe != "constant":
            shape = {"shape": self.shape} if self.recipe == "wsd" else {}
            return {"type": self.recipe, **given, **shape}
        level = {"type": "constant", "value": given.pop("peak")}
        if not given:
            return level
        return {"type": "with_warmup", "steps": given.pop("warmup"), **given, "schedule": level}


_DECAYING = ("peak", "total", "warmup", "start", "end")
_OPEN_ENDED = ("peak", "warmup", "start", "end")
CONSTANT = Family("constant", ("peak", "warmup", "start"))
FAMILIES = (
    CONSTANT,
    Family("warmup_linear", _DECAYING),
    Family("warmup_cosine", _DECAYING, "cosine"),
    Family("inverse_sqrt", _OPEN_ENDED),
    Family("inverse_sqrt", (*_OPEN_ENDED, "timescale"), simpler="inverse_sqrt"),
    Family("warmup_polynomial", (*_DECAYING, "power"), simpler="warmup_linear"),
    Family("wsd", (*_DECAYING, "decay"), "linear", simpler="warmup_linear"),
    Family("wsd", (*_DECAYING, "decay"), "cosine", simpler="warmup_cosine"),
    Family("wsd", (*_DECAYING, "decay"), "1-sqrt"),
)
