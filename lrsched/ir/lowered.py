"""A schedule after lowering: its pieces, and the evaluators that run them on the host."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from lrsched.ir.terms import Pieces, python_curve
from lrsched.numeric.ops import Curve

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Lowered:
    pieces: Pieces
    # Python's integers never overflow, and those of arrays do. These pieces are good for int64
    # arithmetic up to `array_last`, which is -1 if they are good nowhere.
    array_pieces: Pieces
    array_last: int

    @cached_property
    def curve(self) -> Callable[[int], float]:
        """The value at a position that is known to be valid."""
        return python_curve(self.pieces)

    def values(self, updates: object) -> "NDArray[np.float64]":
        from lrsched.ir.vectorised import values  # NumPy is slow to import.

        return values(updates, self._numpy_curve, self.array_last, self.curve)

    @cached_property
    def _numpy_curve(self) -> Curve:
        from lrsched.ir.vectorised import numpy_curve

        return numpy_curve(self.array_pieces)
