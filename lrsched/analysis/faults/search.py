"""The tracks that a run may have moved to, the simplest first.

There are far too many shifts, speeds and scales to try them all. So they are worked out from the
log: a row's rate tells where in the schedule the run could be, which gives shifts, and several
later rows vote on a speed. The order matters, because the earlier of two equally good tracks wins.
This module only proposes tracks; `stretches` decides which to believe.
"""

from collections import Counter
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from lrsched.analysis.faults.tracks import ANY_SCALE, Span, Trace, Track, roundest
from lrsched.limits import LAST_POSITION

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
# A rate may occur at several places in a schedule. This many are tried for a nudge, and for a vote.
_NUDGE_PLACES, _VOTE_PLACES = 2, 3
_MOST_SHIFT_GUESSES = 64


def nudges(trace: Trace, track: Track, row: int) -> Iterator[Track]:
    """The track a little behind or ahead, where that fits the row."""
    nearest = (min(max(track.shift, a), b) for a, b in trace.shifts(track, row) if a <= b)
    for shift in sorted(nearest, key=lambda shift: abs(shift - track.shift))[:_NUDGE_PLACES]:
        yield track._replace(shift=shift)


def single_changes(trace: Trace, track: Track, row: int) -> Iterator[Track]:
    """Tracks that differ from this one in one way."""
    leapt = _best_shift(trace, track, row)
    rescaled, _ = trace.follow(track._replace(scale=ANY_SCALE), row)
    factor = roundest(*rescaled.scale) / track.factor
    is_round = any(abs(float(f"{x:.0e}") / x - 1) < _ROUND_GAP for x in (factor, 1 / factor))
    yield from _resumes(trace, track, row)
    yield track._replace(held=True, scale=(0.0, np.inf))
    # In a linear warm-up, a smaller scale and a slower clock look alike. The scale is commoner.
    if is_round and factor < 1:
        yield rescaled
    yield from _speeds(trace, track, row)
    # Under an exponential decay every scale is also a jump. Only a round factor goes first.
    yield from (rescaled, leapt) if is_round else (leapt, rescaled)


def double_changes(trace: Trace, track: Track, row: int) -> Iterator[Track]:
    """Tracks with another scale and another clock, as when a recipe moves to more processes."""
    free = track._replace(scale=ANY_SCALE)
    for shift in range(-FEW, FEW + 1):
        yield free._replace(shift=track.shift + shift)
    for speed in _COMMON_SPEEDS:
        yield from _at_speed(free, speed)
    yield from _resumes(trace, free, row)


def _resumes(trace: Trace, track: Track, row: int) -> Iterator[Track]:
    """The position doubled, or set to 0, at this row or just after the one before."""
    if row:
        before, here = trace.update(row - 1), trace.update(row)
        for k in dict.fromkeys((min(before + trace.first_step, here), here)):
            if k > NEAR_START:
                yield track._replace(shift=2 * track.shift + track.fast * k)
                yield track._replace(shift=-track.fast * k)


def _speeds(trace: Trace, track: Track, row: int) -> Iterator[Track]:
    """Speeds that later rows suggest, from the start of the run or from here."""
    since = trace.update(max(row - 1, 0))
    from_start, from_here = Counter[Fraction](), Counter[Fraction]()
    for voter in _voters(trace, row):
        k = trace.update(voter)
        for low, high in trace.shifts(Track(scale=track.scale), voter)[:_VOTE_PLACES]:
            first = max(k + low, 0)
            middle = (first + k + high) / 2
            from_start.update({_simple(middle, k), _simple(1, k // max(first, 1))})
            from_here.update({_simple(middle - track.position(since), k - since)})
    for speed in _likely(from_start, _SPEEDS_FROM_START, track):
        yield from _at_speed(track, speed)
    for speed in _likely(from_here, _SPEEDS_FROM_HERE, track):
        for other in _at_speed(track, speed):
            shift = round(track.position(since) * other.slow) - other.fast * since
            yield _best_shift(trace, other._replace(shift=shift), row)


def _voters(trace: Trace, row: int) -> list[int]:
    """Rows at growing distances: among all rows, and among those where the rate has changed."""
    rows = np.arange(row, len(trace))
    changes = rows[np.diff(trace.rates[row:], prepend=np.inf) != 0]
    picked = (x[np.geomspace(1, len(x), _VOTING_ROWS).astype(int) - 1] for x in (rows, changes))
    return [int(voter) for voter in np.union1d(*picked)]


def _likely(votes: Counter[Fraction], count: int, track: Track) -> list[Fraction]:
    speeds = [speed for speed, _ in votes.most_common() if speed and speed != track.speed]
    usual = [speed for speed in (Fraction(1), Fraction(2), Fraction(1, 2)) if speed != track.speed]
    return list(dict.fromkeys(speeds[:count] + usual))


def _at_speed(track: Track, speed: Fraction) -> Iterator[Track]:
    other = Track(fast=speed.numerator, slow=speed.denominator, scale=track.scale)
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


def _best_shift(trace: Trace, track: Track, row: int) -> Track:
    """The shift that fits the most rows. Each row that a guess misses narrows the choice."""
    open_spans = _overlap([(-LAST_POSITION, LAST_POSITION)], trace.shifts(track, row))
    best, furthest = track, row
    for attempt in range(_MOST_SHIFT_GUESSES):
        if not open_spans or furthest == len(trace):
            break
        first, last = min(open_spans, key=lambda s: max(s[0] - track.shift, track.shift - s[1]))
        # The nearest shift is the likeliest, and the middle one halves what is left.
        shift = (first + last) // 2 if attempt % 2 else min(max(track.shift, first), last)
        guess = track._replace(shift=shift)
        _, missed = trace.follow(guess, row)
        if missed > furthest:
            best, furthest = guess, missed
        others = [(-LAST_POSITION, shift - 1), (shift + 1, LAST_POSITION)]
        open_spans = _overlap(open_spans, others)
        if missed < len(trace):
            open_spans = _overlap(open_spans, trace.shifts(guess, missed))
    return best


def _overlap(these: list[Span], those: list[Span]) -> list[Span]:
    common = {(max(a, c), min(b, d)) for a, b in these for c, d in those}
    return sorted((first, last) for first, last in common if first <= last)
