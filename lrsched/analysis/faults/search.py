"""The variants that a run may have moved to, the simplest first.

There are far too many shifts, speeds and scales to try them all. So they are worked out from the
log: a row's rate tells where in the schedule the run could be, which gives shifts, and several
later rows vote on a speed. The order matters, because the earlier of two equally good variants
wins. This module only proposes variants; `segments` decides which to believe.
"""

from collections import Counter
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from lrsched.analysis.faults.variants import ANY_SCALE, Matcher, Span, Variant, roundest
from lrsched.numeric.limits import LAST_POSITION

# A lead or lag of up to this many updates is an offset. More at once is a jump.
FEW = 10
# A position up to this is too near the start to tell a resume from an offset.
NEAR_START = 3
_MOST_SPEED = 2**17
_COMMON_SPEEDS = [Fraction(n) ** sign for n in (2, 4, 8, 3) for sign in (1, -1)]
# A factor counts as round if it, or its inverse, is this near to a number of one digit.
_ROUND_GAP = 1e-9

# The rest bound the time that a search takes.
# This many rows vote on a speed. The winners are tried from the start of the run, and from the row.
_VOTING_ROWS, _SPEEDS_FROM_START, _SPEEDS_FROM_HERE = 12, 8, 3
# A rate may occur at several places in a schedule. This many are tried for a shift, and for a vote.
_SHIFT_PLACES, _VOTE_PLACES = 2, 3
_MOST_SHIFT_GUESSES = 64


def small_shifts(matcher: Matcher, variant: Variant, row: int) -> Iterator[Variant]:
    """The variant a little behind or ahead, where that fits the row."""
    nearest = (min(max(variant.shift, a), b) for a, b in matcher.shifts(variant, row) if a <= b)
    for shift in sorted(nearest, key=lambda shift: abs(shift - variant.shift))[:_SHIFT_PLACES]:
        yield variant._replace(shift=shift)


def single_changes(matcher: Matcher, variant: Variant, row: int) -> Iterator[Variant]:
    """Variants that differ from this one in one way."""
    leapt = _best_shift(matcher, variant, row)
    rescaled, _ = matcher.follow(variant._replace(scale=ANY_SCALE), row)
    factor = roundest(*rescaled.scale) / variant.factor
    is_round = any(abs(float(f"{x:.0e}") / x - 1) < _ROUND_GAP for x in (factor, 1 / factor))
    yield from _resumes(matcher, variant, row)
    yield variant._replace(held=True, scale=(0.0, np.inf))
    # In a linear warm-up, a smaller scale and a lower speed look alike. The scale is commoner.
    if is_round and factor < 1:
        yield rescaled
    yield from _speeds(matcher, variant, row)
    # Under an exponential decay every scale is also a jump. Only a round factor goes first.
    yield from (rescaled, leapt) if is_round else (leapt, rescaled)


def double_changes(matcher: Matcher, variant: Variant, row: int) -> Iterator[Variant]:
    """Another scale and another speed or shift, as when a recipe moves to more processes."""
    free = variant._replace(scale=ANY_SCALE)
    for shift in range(-FEW, FEW + 1):
        yield free._replace(shift=variant.shift + shift)
    for speed in _COMMON_SPEEDS:
        yield from _at_speed(free, speed)
    yield from _resumes(matcher, free, row)


def _resumes(matcher: Matcher, variant: Variant, row: int) -> Iterator[Variant]:
    """The position doubled, or set to 0, at this row or just after the one before."""
    if row:
        before, here = matcher.update(row - 1), matcher.update(row)
        for k in dict.fromkeys((min(before + matcher.first_step, here), here)):
            if k > NEAR_START:
                yield variant._replace(shift=2 * variant.shift + variant.fast * k)
                yield variant._replace(shift=-variant.fast * k)


def _speeds(matcher: Matcher, variant: Variant, row: int) -> Iterator[Variant]:
    """Speeds that later rows suggest, from the start of the run or from here."""
    since = matcher.update(max(row - 1, 0))
    from_start, from_here = Counter[Fraction](), Counter[Fraction]()
    for voter in _voters(matcher, row):
        k = matcher.update(voter)
        for low, high in matcher.shifts(Variant(scale=variant.scale), voter)[:_VOTE_PLACES]:
            first = max(k + low, 0)
            middle = (first + k + high) / 2
            from_start.update({_simple(middle, k), _simple(1, k // max(first, 1))})
            from_here.update({_simple(middle - variant.position(since), k - since)})
    for speed in _likely(from_start, _SPEEDS_FROM_START, variant):
        yield from _at_speed(variant, speed)
    for speed in _likely(from_here, _SPEEDS_FROM_HERE, variant):
        for other in _at_speed(variant, speed):
            shift = round(variant.position(since) * other.slow) - other.fast * since
            yield _best_shift(matcher, other._replace(shift=shift), row)


def _voters(matcher: Matcher, row: int) -> list[int]:
    """Rows at growing distances: among all rows, and among those where the rate has changed."""
    rows = np.arange(row, len(matcher))
    changes = rows[np.diff(matcher.rates[row:], prepend=np.inf) != 0]
    picked = (x[np.geomspace(1, len(x), _VOTING_ROWS).astype(int) - 1] for x in (rows, changes))
    return [int(voter) for voter in np.union1d(*picked)]


def _likely(votes: Counter[Fraction], count: int, variant: Variant) -> list[Fraction]:
    speeds = [speed for speed, _ in votes.most_common() if speed and speed != variant.speed]
    usual = [
        speed for speed in (Fraction(1), Fraction(2), Fraction(1, 2)) if speed != variant.speed
    ]
    return list(dict.fromkeys(speeds[:count] + usual))


def _at_speed(variant: Variant, speed: Fraction) -> Iterator[Variant]:
    other = Variant(fast=speed.numerator, slow=speed.denominator, scale=variant.scale)
    yield other
    if other.slow > 1:
        yield other._replace(stairs=True)


def _simple(positions: float, updates: float) -> Fraction:
    """The nearest speed of the form N or 1/N, or 0 if there is none."""
    if min(positions, updates) <= 0 or not 1 / _MOST_SPEED < positions / updates < _MOST_SPEED:
        return Fraction(0)
    if positions >= updates:
        return Fraction(round(positions / updates))
    return Fraction(1, round(updates / positions))


def _best_shift(matcher: Matcher, variant: Variant, row: int) -> Variant:
    """The shift that fits the most rows. Each row that a guess misses narrows the choice."""
    open_spans = _overlap([(-LAST_POSITION, LAST_POSITION)], matcher.shifts(variant, row))
    best, furthest = variant, row
    for attempt in range(_MOST_SHIFT_GUESSES):
        if not open_spans or furthest == len(matcher):
            break
        first, last = min(open_spans, key=lambda s: max(s[0] - variant.shift, variant.shift - s[1]))
        # The nearest shift is the likeliest, and the middle one halves what is left.
        shift = (first + last) // 2 if attempt % 2 else min(max(variant.shift, first), last)
        guess = variant._replace(shift=shift)
        _, missed = matcher.follow(guess, row)
        if missed > furthest:
            best, furthest = guess, missed
        others = [(-LAST_POSITION, shift - 1), (shift + 1, LAST_POSITION)]
        open_spans = _overlap(open_spans, others)
        if missed < len(matcher):
            open_spans = _overlap(open_spans, matcher.shifts(guess, missed))
    return best


def _overlap(these: list[Span], those: list[Span]) -> list[Span]:
    common = {(max(a, c), min(b, d)) for a, b in these for c, d in those}
    return sorted((first, last) for first, last in common if first <= last)
