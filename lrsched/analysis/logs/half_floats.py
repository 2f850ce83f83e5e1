"""Recognising rates that passed through bfloat16 or float16.

Such a rate may be printed with many digits and still be 0.4% off. The sign is that every rate lies
on the format's grid. A coarsely printed rate can do so by luck, so the chances of that are
multiplied over the distinct rates, and the format is believed only if the product is tiny.
"""

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float64]

# The significant bits and the smallest step. Most bfloat16 values are float16 values too.
_FORMATS = {"bfloat16": (8, 2.0**-133), "float16": (11, 2.0**-24)}
# A wrong guess would hide faults of up to 0.4%, so luck has to be all but ruled out.
_MOST_LUCK = 1e-5


def half_float(sizes: _Floats, rounding: _Floats) -> tuple[_Floats, str] | None:
    """Half a unit in each rate's last bit and the format's name, if the rates prove one.

    `rounding` is how far printing may have moved each rate since.
    """
    for name, (bits, smallest) in _FORMATS.items():
        units = np.maximum(np.ldexp(1.0, np.frexp(sizes)[1] - bits), smallest)
        units[sizes == 0] = smallest
        counts = np.rint(sizes / units)
        if (np.abs(counts * units - sizes) > rounding).any():
            continue
        # 0.5 and 0.375 are exact in every format. Only a rate that needs the last bits is a sign,
        # and its double or half is the same sign again.
        telling = np.flatnonzero(counts % 4 != 0)
        telling = telling[np.unique(counts[telling], return_index=True)[1]]
        luck = np.clip(2 * rounding[telling] / units[telling], 1e-16, 1)
        if np.log(luck).sum() < np.log(_MOST_LUCK):
            return units / 2, name
    return None
