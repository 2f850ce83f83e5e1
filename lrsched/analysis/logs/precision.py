"""How much of each rate was lost on its way into the log.

No single tolerance suits all logs. One that passes a rate printed as 2.5e-04 would hide a lag of
many updates in a float64 log. Logs do not state their precision, so it is inferred from all rows
together: the most digits or decimals that any rate shows, and whether all are float32 or 16-bit
numbers. A tolerance is half a unit in the last place, plus slack for the trainer's arithmetic.

The hard case is a log of short values. 1e-4 may be exact, or 1.4e-4 rounded to one digit. It is
taken as exact unless the log shows rounding, since a false alarm is better than a hidden fault.
"""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lrsched.analysis.logs.half_floats import half_float

_Floats = NDArray[np.float64]

# What arithmetic may lose, as a share of the peak: a trainer's own float32 cosine is off by a few
# units in the peak's last place, and torch's recurrences pile up float64 errors.
_FLOAT32_SLACK = 2.0**-21
_FLOAT64_SLACK = 1e-10
_ALL_DIGITS = 13
# Short values that show no sign of rounding are believed to this many digits, as %g prints them.
_TRUSTED_DIGITS = 6
_SAMPLE = 2000
# Python and %g write a smaller number with an exponent, and so does torch.
_SMALLEST_PLAIN = 1e-4
TENSOR = "tensor("

_NUMBER = re.compile(r"[-+]?(\d*)[.,](\d{1,40})(?:[eE]([-+]?\d{1,3}))?")
_SPREADSHEET = re.compile(r"\d[.,]\d\dE-\d\d")


def infer_precision(
    steps: NDArray[np.int64], rates: _Floats, printed: Sequence[str]
) -> tuple[_Floats, str]:
    """Each rate's tolerance, and the precision in words."""
    size = np.abs(rates)
    if printed and printed[0].startswith(TENSOR):
        return _as_torch_prints(size, printed)
    # A spreadsheet saves small numbers as 1.23E-05, whatever it keeps of the others.
    cut = np.zeros(len(rates), dtype=bool)
    if any("E" in text for text in printed):
        cut[:] = [_SPREADSHEET.fullmatch(text) is not None for text in printed]
    kept = np.flatnonzero(~cut & (size > 0))
    sample = np.flatnonzero(~cut)[:: 1 + len(rates) // _SAMPLE]
    texts = [printed[i] for i in sample] if printed else []
    if len(kept):
        rounding, words = _rounding(steps[kept], size[kept], texts, size)
        words += ", and 3 digits where written as 1.23E-05" if cut.any() else ""
    else:
        rounding, words = np.zeros(len(rates)), "3 significant digits" if cut.any() else "all 0"
    rounding[cut] = _half_unit(size[cut], 3)
    # The rates may have been float32 if each is within its rounding of such a number.
    single = bool((np.abs(size.astype(np.float32) - size) <= rounding + 1e-13 * size).all())
    # NumPy prints a float32 with as few digits as tell it from its neighbours.
    shortest = not single and all(float(str(np.float32(x))) == x for x in size[sample])
    if shortest or (single and words == "float64"):
        single, words = True, "float32"
    # The shortest text of a float32 may be up to half of its last bit away from it.
    if half := half_float(size, rounding + (2.0**-24 if shortest else 1e-13) * size):
        single, rounding, words = True, rounding + half[0], half[1]
    slack = (_FLOAT32_SLACK if single else _FLOAT64_SLACK) * max(size.max(), 1e-100)
    return rounding + slack, words


def _as_torch_prints(size: _Floats, texts: Sequence[str]) -> tuple[_Floats, str]:
    """A tensor keeps the same number of decimals with and without an exponent, 4 by default."""
    matches = filter(None, map(_NUMBER.search, texts[:_SAMPLE]))
    places = max((len(match[2]) for match in matches), default=4)
    has_exponent = (size < _SMALLEST_PLAIN) | np.array(["e-" in text for text in texts])
    rounding = np.where(has_exponent, _half_unit(size, places + 1), 0.5 * 10.0**-places)
    return rounding + _FLOAT32_SLACK * max(size.max(), 1e-100), f"tensors with {places} decimals"


def _rounding(
    steps: NDArray[np.int64], sizes: _Floats, texts: list[str], every: _Floats
) -> tuple[_Floats, str]:
    """Half a unit in the last place for `every` rate, judged from those above 0."""
    digits_of, exponents = _digits(sizes), _exponent(sizes)
    digits, decimals = int(digits_of.max()), int((digits_of - 1 - exponents).max())
    matches = list(filter(None, map(_NUMBER.fullmatch, texts)))
    # Fixed decimals write 0.000063, and every rate at that width. JavaScript and people also write
    # an exact 1e-5 as 0.00001, and taking that for rounded would pass a rate that is 40% off.
    widths = {None if match[3] else len(match[2]) for match in matches}
    padded = widths == {decimals} and len(matches) == len(texts) and sizes.min() < _SMALLEST_PLAIN
    padded = padded and (digits > 1 or np.ptp(sizes) > 0)
    for match in matches:
        whole, fraction, exponent = match.groups()
        if fraction.endswith("0") and (exponent or fraction != "0"):  # Python itself prints 1.0.
            padded = True
            digits = max(digits, len((whole + fraction).lstrip("0")))
            decimals = max(decimals, len(fraction) - int(exponent or 0))
    if digits >= _ALL_DIGITS:
        # With fixed decimals, even this many digits leave an error, but one far below the slack.
        return 1e-12 * every, "float64"
    if digits < 3 and not padded and not _looks_rounded(steps, sizes, 10.0**-decimals):
        return _half_unit(every, _TRUSTED_DIGITS), "exact values"
    # A log keeps either significant digits or fixed decimals. The rule that it did not use gives
    # the smaller bound, so the larger one is right in both cases.
    by_digits, by_decimals = _half_unit(every, digits), 0.5 * 10.0**-decimals
    rounds_to_zero = np.ptp(exponents) == 0 and not every.all()
    if rounds_to_zero or widths == {decimals} or decimals < digits - 1 - exponents.min():
        words = f"{decimals} decimals"
    else:
        words = f"{digits} significant digit{'s' * (digits > 1)}"
    return np.maximum(by_digits, by_decimals), words


def _looks_rounded(steps: NDArray[np.int64], sizes: _Floats, unit: float) -> bool:
    """Whether values of one or two digits are a rounded curve, and not 0.1, 0.01 or a round line.

    Taking 1e-4 for a rounded value would pass a schedule that asks for 1.4e-4.
    """
    changes = np.abs(np.diff(sizes))
    moves = changes[changes > 0]
    if 2 <= len(moves) < len(changes) / 2 and np.median(moves) < 1.5 * unit:
        # A slow curve, once rounded, moves by one unit at a time with pauses between. An exact
        # warm-up before a plateau may also move by one unit, but without pauses.
        is_unbroken = np.ptp(np.flatnonzero(changes)) < len(moves)
        if not (is_unbroken and len(moves) > 2 and np.ptp(moves) < 1e-6 * unit):
            return True
    # Rounding also makes the slope jitter, whereas exact lines and step decays bend rarely or
    # repeat the same few mantissas.
    slopes = changes / np.maximum(np.abs(np.diff(steps)), 1)
    bends = np.count_nonzero(~np.isclose(slopes[1:], slopes[:-1], rtol=1e-6, atol=0))
    mantissas = np.unique(np.round(sizes / 10.0 ** _exponent(sizes), 3))
    return bool(bends >= 5 and len(mantissas) >= 4)


def _exponent(sizes: _Floats) -> _Floats:
    return np.floor(np.log10(np.maximum(sizes, 1e-200)) + 1e-14)


def _half_unit(sizes: _Floats, digits: int) -> _Floats:
    return 0.5 * 10.0 ** (_exponent(sizes) + 1 - digits)


def _digits(sizes: _Floats) -> NDArray[np.int64]:
    """The significant digits that each value needs, up to `_ALL_DIGITS`."""
    mantissas = sizes / 10.0 ** _exponent(sizes)
    needed = np.ones(len(sizes), dtype=np.int64)
    for digits in range(1, _ALL_DIGITS):
        scaled = mantissas * 10.0 ** (digits - 1)
        needed += np.abs(scaled - np.rint(scaled)) > 2e-15 * scaled
    return needed
