"""Splitting a log into segments that each follow one variant.

The split is greedy. It follows a variant until a row misses, and then takes the proposed variant
that fits the most rows from there. The danger is a fit by chance: almost any single rate occurs
somewhere in a schedule, so a wrong curve could be explained as a long series of jumps. A variant is
therefore accepted only with enough evidence (`_if_credible`). Other rows are left unexplained, and
become a mismatch.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lrsched.analysis.faults import search
from lrsched.analysis.faults.search import FEW, NEAR_START
from lrsched.analysis.faults.variants import ON_SCHEDULE, Matcher, Variant

# The largest share of updates that is believed to be skipped.
_SKIPPED_SHARE = 0.05
# These bound the time spent on a log that has nothing to do with the schedule.
_MOST_SEGMENTS, _MOST_SEARCHES, _MOST_RETURNS = 5000, 40, 200
# A variant is certain only with this many rows, or with fewer if it lasts to the end of the log.
_FEWEST_ROWS, _FEWEST_LAST_ROWS = 3, 2
# It also has to end in a break of this many tolerances, or to have moved far: by this share of its
# rate, and by this many tolerances.
_CLEAN_BREAK, _FAR_SHARE, _FAR_TOLERANCES = 8, 0.1, 20
# Two rates that were both rounded may be equal if they are this many tolerances apart.
_BOTH_ROUNDED = 2
# A variant with two changes has to explain this many more rows than one with a single change.
_ROWS_FOR_A_SECOND_CHANGE = 3
# Scales within this share are alike.
_ALIKE_SHARE = 0.02
# Another speed has to last for this many times `FEW + variant.slow` updates. Its position has to
# cross the old one where the log shows the change, give or take this many updates.
_SPANS_FOR_A_SPEED, _CROSSING_SLACK = 2, 2


class Segment(NamedTuple):
    """The rows `start <= row < stop`. Without a variant, they are unexplained.

    The fault may be older than its first row: the variant fits from the row `earliest` on.
    `is_offset` marks a small lead or lag. One that is not `is_certain` is provisional, and is
    dropped if unexplained rows follow it.
    """

    start: int
    stop: int
    variant: Variant | None
    earliest: int = 0
    is_offset: bool = False
    is_certain: bool = True


def split(matcher: Matcher) -> list[Segment]:
    return _Splitter(matcher).run()


def crossing(before: Variant, after: Variant) -> float:
    """The update at which two variants of different speeds have the same position."""
    return (before.position(0) - after.position(0)) / float(after.speed - before.speed)


class _Splitter:
    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher
        self._segments = [Segment(0, matcher.follow(ON_SCHEDULE, 0)[1], ON_SCHEDULE)]
        self._searches = 0

    def run(self) -> list[Segment]:
        while (row := self._segments[-1].stop) < len(self._matcher):
            if len(self._segments) > _MOST_SEGMENTS or self._searches > _MOST_SEARCHES:
                self._leave_unexplained(row, len(self._matcher))
            elif segment := self._explain(row):
                self._segments.append(self._with_round_leap(segment))
            else:
                segment = self._next_return(row)
                self._leave_unexplained(row, segment.start if segment else len(self._matcher))
                self._segments += [segment] if segment else []
        return self._segments

    def _moving(self, certain: bool = False) -> tuple[Segment, Variant]:
        """The latest segment in which the position moved."""
        return next(
            (segment, segment.variant)
            for segment in reversed(self._segments)
            if segment.variant and not segment.variant.held and (segment.is_certain or not certain)
        )

    def _explain(self, row: int) -> Segment | None:
        """The best segment from `row` on. Costly searches run only if cheap ones fall short."""
        matcher, (_, variant) = self._matcher, self._moving()
        best = self._longest([ON_SCHEDULE, *search.small_shifts(matcher, variant, row)], row, None)
        lagging = [segment.is_offset for segment in self._segments[-2:]] == [True, True]
        if best and (best.stop == len(matcher) or (lagging and best.is_offset and best.is_certain)):
            return best
        if best and best.is_offset and self._searches > _MOST_SEARCHES // 2:
            return best
        self._searches += 1
        best = self._longest(search.single_changes(matcher, variant, row), row, best)
        if best and best.is_offset and (best.is_certain or self._segments[-1].is_offset):
            return best  # With two changes, a line can be laid through several small lags.
        doubles = search.double_changes(matcher, variant, row)
        return self._longest(doubles, row, best, margin=_ROWS_FOR_A_SECOND_CHANGE)

    def _with_round_leap(self, segment: Segment) -> Segment:
        """The roundest leap that fits as well. Checkpoints are usually at round steps."""
        variant, (_, before) = segment.variant, self._moving()
        if not variant or variant.held or segment.is_offset or variant.speed != before.speed:
            return segment
        leap = variant.shift - before.shift
        if abs(leap) <= FEW or variant == ON_SCHEDULE:
            return segment
        sizes = (round(leap, places) for places in range(1 - len(str(abs(leap))), 0))
        rounder = (variant._replace(shift=before.shift + size) for size in sizes)
        fits = (self._longest([other], segment.start, None) for other in rounder)
        return next((fit for fit in fits if fit and fit.stop >= segment.stop), segment)

    def _longest(
        self, variants: Iterable[Variant], row: int, best: Segment | None, margin: int = 0
    ) -> Segment | None:
        """The accepted segment that goes furthest. It must pass `best` by over `margin` rows."""
        if best and best.stop == len(self._matcher):
            return best
        for variant in variants:
            variant, stop = self._matcher.follow(variant, row)
            if stop > (best.stop if best else row) + margin and (
                segment := self._if_credible(variant, row, stop)
            ):
                best, margin = segment, 0
                if stop == len(self._matcher):
                    break
        return best

    def _if_credible(self, variant: Variant, start: int, stop: int) -> Segment | None:
        """The segment, if its rows are evidence enough and a real fault could cause it."""
        matcher, (previous, before) = self._matcher, self._moving()
        earliest = matcher.follow(variant, start - 1, previous.start - 1)[1] + 1
        since, here = matcher.update(earliest - 1) if earliest else 0, matcher.update(start)
        segment = Segment(start, stop, variant, earliest)
        if variant == ON_SCHEDULE and (before == variant or here <= since):
            return segment
        certain = self._is_certain(variant, before, start, stop)
        reaches_end = stop == len(matcher)
        lasts = reaches_end or int(np.ptp(matcher.updates[start:stop])) >= FEW
        if variant.held:
            around = matcher.expected(before, slice(max(start - 1, 0), stop))
            moves = np.ptp(around) > _BOTH_ROUNDED * matcher.tolerances[start]
            again = self._segments[-1] is not previous  # A staircase is not one frozen rate.
            return segment if certain and lasts and moves and not again else None
        is_plain = reaches_end and variant.shift == before.shift and not previous.is_offset
        if not (is_plain or same_scale(variant, before)) and _alike(variant.factor, before.factor):
            return None  # In a rounded log, a growing lag looks like this for a while.
        if variant.speed != before.speed and variant != ON_SCHEDULE:
            shortest = _SPANS_FOR_A_SPEED * (FEW + variant.slow)
            if not reaches_end and matcher.update(stop - 1) - here < shortest:
                return None
            slack = _CROSSING_SLACK + variant.slow + before.slow
            if not min(since, here) - slack <= crossing(before, variant) <= here + slack:
                return None
        elif self._is_offset(variant, before, since, here, certain):
            return segment._replace(is_offset=True, is_certain=certain)
        elif before.position(here) < (matcher.schedule.total or 0) <= variant.position(here):
            return None  # Past the end the position cannot be read, so a held variant says it all.
        return segment if certain and lasts else None

    def _is_certain(self, variant: Variant, before: Variant, start: int, stop: int) -> bool:
        """Whether the fit is more than chance.

        Another curve that only touches the variant fits a few rows, and then drifts away. A real
        one lasts to the end of the log, ends in a sharp break, or fits while the rate moves far.
        """
        matcher, rows = self._matcher, slice(start, stop)
        if stop - start < (_FEWEST_LAST_ROWS if stop == len(matcher) else _FEWEST_ROWS):
            return False
        if stop == len(matcher) or matcher.miss(variant, stop) > _CLEAN_BREAK:
            return True
        moved = np.ptp(matcher.expected(before if variant.held else variant, rows))
        far = max(
            _FAR_SHARE * matcher.rates[rows].max(), _FAR_TOLERANCES * matcher.tolerances[start]
        )
        return bool(moved > far)

    def _is_offset(
        self, variant: Variant, before: Variant, since: int, here: int, certain: bool
    ) -> bool:
        """Whether the change of variant is a small lead or lag, and not a resume or a jump."""
        if variant.speed != before.speed or not same_scale(variant, before):
            return False
        lag = (before.shift - variant.shift) / variant.fast
        resumed = certain and NEAR_START < since <= here and since - 1 <= abs(lag) <= here + 1
        if resumed or not -FEW <= lag <= FEW + _SKIPPED_SHARE * (here - since):
            return False
        if certain:
            return True
        # Without firm evidence, only what skipped updates could do is believed.
        trusted, base = self._moving(certain=True)
        elapsed = here - self._matcher.update(trusted.start)
        total = (base.shift - variant.shift) / variant.fast
        backwards = lag > max(here - since, 1) and since > 0
        return not backwards and -FEW <= total <= FEW + _SKIPPED_SHARE * elapsed

    def _next_return(self, row: int) -> Segment | None:
        """The next segment that is back on the schedule, or on the last certain variant."""
        matcher, found = self._matcher, []
        for variant in dict.fromkeys((ON_SCHEDULE, self._moving(certain=True)[1])):
            fitting = matcher.fitting_rows(variant, slice(row + 1, None))
            bounds = row + 1 + np.flatnonzero(np.diff(fitting, prepend=False, append=False))
            for start, stop in bounds.reshape(-1, 2)[:_MOST_RETURNS].tolist():
                if self._is_certain(variant, variant, start, stop):
                    found.append(Segment(start, stop, variant, start))
                    break
        return min(found, key=lambda segment: segment.start, default=None)

    def _leave_unexplained(self, start: int, stop: int) -> None:
        while not self._segments[-1].is_certain:  # They were the start of this mismatch.
            start = self._segments.pop().start
        if self._is_part_of_another_curve(self._segments[-1]):
            start = self._segments.pop().start
        self._segments.append(Segment(start, stop, None, start))

    def _is_part_of_another_curve(self, segment: Segment) -> bool:
        """Whether the segment just before a mismatch is better read as the start of that mismatch.

        A cosine's flat top passes for a frozen rate, and another warm-up for a scale or a speed.
        """
        matcher, variant, rows = self._matcher, segment.variant, slice(segment.start, segment.stop)
        if variant and variant.held:
            return _alike(variant.factor, matcher.rates[segment.stop])
        if not variant or variant == ON_SCHEDULE or segment.is_offset or segment.earliest:
            return False
        k, rates = matcher.updates[rows], matcher.rates[rows]
        line = np.interp(k, k[[0, -1]], rates[[0, -1]])
        is_straight = np.abs(rates - line).max() <= _BOTH_ROUNDED * matcher.tolerances[rows].max()
        return bool(is_straight and rates[-1] > rates[0])


def _alike(a: float, b: float) -> bool:
    return abs(a - b) < _ALIKE_SHARE * b


def same_scale(a: Variant, b: Variant) -> bool:
    return max(a.scale[0], b.scale[0]) <= min(a.scale[1], b.scale[1])
