"""Splitting a log into stretches that each follow one track.

The split is greedy. It follows a track until a row misses, and then takes the proposed track that
fits the most rows from there. The danger is a fit by chance: almost any single rate occurs
somewhere in a schedule, so a wrong curve could be explained as a long series of jumps. A track is
therefore accepted only with enough evidence (`_if_earned`). Other rows are left unexplained, and
become a mismatch.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lrsched.analysis.faults import search
from lrsched.analysis.faults.search import FEW, NEAR_START
from lrsched.analysis.faults.tracks import ON_SCHEDULE, Trace, Track

# The largest share of updates that is believed to be skipped.
_SKIPPED_SHARE = 0.05
# These bound the time spent on a log that has nothing to do with the schedule.
_MOST_STRETCHES, _MOST_SEARCHES, _MOST_RETURNS = 5000, 40, 200
# A track is certain only with this many rows, or with fewer if it lasts to the end of the log.
_FEWEST_ROWS, _FEWEST_LAST_ROWS = 3, 2
# It also has to end in a break of this many tolerances, or to have moved far: by this share of its
# rate, and by this many tolerances.
_CLEAN_BREAK, _FAR_SHARE, _FAR_TOLERANCES = 8, 0.1, 20
# Two rates that were both rounded may be equal if they are this many tolerances apart.
_BOTH_ROUNDED = 2
# A track with two changes has to explain this many more rows than one with a single change.
_ROWS_FOR_A_SECOND_CHANGE = 3
# Scales within this share are alike.
_ALIKE_SHARE = 0.02
# Another speed has to last for this many times `FEW + track.slow` updates. Its clock also has to
# cross the old one where the log shows the change, give or take this many updates.
_SPANS_FOR_A_SPEED, _CROSSING_SLACK = 2, 2


class Stretch(NamedTuple):
    """The rows `start <= row < stop`. Without a track, they are unexplained.

    The fault may be older than its first row: the track fits from the row `earliest` on.
    `is_offset` marks a small lead or lag. One that is not `is_certain` is provisional, and is
    dropped if unexplained rows follow it.
    """

    start: int
    stop: int
    track: Track | None
    earliest: int = 0
    is_offset: bool = False
    is_certain: bool = True


def split(trace: Trace) -> list[Stretch]:
    return _Splitter(trace).run()


def crossing(before: Track, after: Track) -> float:
    """The update at which two clocks of different speeds agree."""
    return (before.position(0) - after.position(0)) / float(after.speed - before.speed)


class _Splitter:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._stretches = [Stretch(0, trace.follow(ON_SCHEDULE, 0)[1], ON_SCHEDULE)]
        self._searches = 0

    def run(self) -> list[Stretch]:
        while (row := self._stretches[-1].stop) < len(self._trace):
            if len(self._stretches) > _MOST_STRETCHES or self._searches > _MOST_SEARCHES:
                self._leave_unexplained(row, len(self._trace))
            elif stretch := self._explain(row):
                self._stretches.append(self._with_round_leap(stretch))
            else:
                stretch = self._recovery(row)
                self._leave_unexplained(row, stretch.start if stretch else len(self._trace))
                self._stretches += [stretch] if stretch else []
        return self._stretches

    def _moving(self, certain: bool = False) -> tuple[Stretch, Track]:
        """The latest stretch in which the clock ran."""
        return next(
            (stretch, stretch.track)
            for stretch in reversed(self._stretches)
            if stretch.track and not stretch.track.held and (stretch.is_certain or not certain)
        )

    def _explain(self, row: int) -> Stretch | None:
        """The best stretch from `row` on. Costly searches run only if cheap ones fall short."""
        trace, (_, track) = self._trace, self._moving()
        best = self._longest([ON_SCHEDULE, *search.nudges(trace, track, row)], row, None)
        lagging = [stretch.is_offset for stretch in self._stretches[-2:]] == [True, True]
        if best and (best.stop == len(trace) or (lagging and best.is_offset and best.is_certain)):
            return best
        if best and best.is_offset and self._searches > _MOST_SEARCHES // 2:
            return best
        self._searches += 1
        best = self._longest(search.single_changes(trace, track, row), row, best)
        if best and best.is_offset and (best.is_certain or self._stretches[-1].is_offset):
            return best  # With two changes, a line can be laid through several small lags.
        doubles = search.double_changes(trace, track, row)
        return self._longest(doubles, row, best, margin=_ROWS_FOR_A_SECOND_CHANGE)

    def _with_round_leap(self, stretch: Stretch) -> Stretch:
        """The roundest leap that fits as well. Checkpoints are usually at round steps."""
        track, (_, before) = stretch.track, self._moving()
        if not track or track.held or stretch.is_offset or track.speed != before.speed:
            return stretch
        leap = track.shift - before.shift
        if abs(leap) <= FEW or track == ON_SCHEDULE:
            return stretch
        sizes = (round(leap, places) for places in range(1 - len(str(abs(leap))), 0))
        rounder = (track._replace(shift=before.shift + size) for size in sizes)
        fits = (self._longest([other], stretch.start, None) for other in rounder)
        return next((fit for fit in fits if fit and fit.stop >= stretch.stop), stretch)

    def _longest(
        self, tracks: Iterable[Track], row: int, best: Stretch | None, margin: int = 0
    ) -> Stretch | None:
        """The accepted stretch that goes furthest. It must pass `best` by over `margin` rows."""
        if best and best.stop == len(self._trace):
            return best
        for track in tracks:
            track, stop = self._trace.follow(track, row)
            if stop > (best.stop if best else row) + margin and (
                stretch := self._if_earned(track, row, stop)
            ):
                best, margin = stretch, 0
                if stop == len(self._trace):
                    break
        return best

    def _if_earned(self, track: Track, start: int, stop: int) -> Stretch | None:
        """The stretch, if its rows are evidence enough and a real fault could cause it."""
        trace, (previous, before) = self._trace, self._moving()
        earliest = trace.follow(track, start - 1, previous.start - 1)[1] + 1
        since, here = trace.update(earliest - 1) if earliest else 0, trace.update(start)
        stretch = Stretch(start, stop, track, earliest)
        if track == ON_SCHEDULE and (before == track or here <= since):
            return stretch
        certain = self._is_certain(track, before, start, stop)
        reaches_end = stop == len(trace)
        lasts = reaches_end or int(np.ptp(trace.updates[start:stop])) >= FEW
        if track.held:
            around = trace.expected(before, slice(max(start - 1, 0), stop))
            moves = np.ptp(around) > _BOTH_ROUNDED * trace.tolerances[start]
            again = self._stretches[-1] is not previous  # A staircase is not one frozen rate.
            return stretch if certain and lasts and moves and not again else None
        is_plain = reaches_end and track.shift == before.shift and not previous.is_offset
        if not (is_plain or same_scale(track, before)) and _alike(track.factor, before.factor):
            return None  # In a rounded log, a growing lag looks like this for a while.
        if track.speed != before.speed and track != ON_SCHEDULE:
            shortest = _SPANS_FOR_A_SPEED * (FEW + track.slow)
            if not reaches_end and trace.update(stop - 1) - here < shortest:
                return None
            slack = _CROSSING_SLACK + track.slow + before.slow
            if not min(since, here) - slack <= crossing(before, track) <= here + slack:
                return None
        elif self._is_offset(track, before, since, here, certain):
            return stretch._replace(is_offset=True, is_certain=certain)
        elif before.position(here) < (trace.schedule.total or 0) <= track.position(here):
            return None  # Past the end the position cannot be read, so a held track says it all.
        return stretch if certain and lasts else None

    def _is_certain(self, track: Track, before: Track, start: int, stop: int) -> bool:
        """Whether the fit is more than chance.

        Another curve that only touches the track fits a few rows, and then drifts away. A real
        track lasts to the end of the log, ends in a sharp break, or fits while the rate moves far.
        """
        trace, rows = self._trace, slice(start, stop)
        if stop - start < (_FEWEST_LAST_ROWS if stop == len(trace) else _FEWEST_ROWS):
            return False
        if stop == len(trace) or trace.miss(track, stop) > _CLEAN_BREAK:
            return True
        moved = np.ptp(trace.expected(before if track.held else track, rows))
        far = max(_FAR_SHARE * trace.rates[rows].max(), _FAR_TOLERANCES * trace.tolerances[start])
        return bool(moved > far)

    def _is_offset(self, track: Track, before: Track, since: int, here: int, certain: bool) -> bool:
        """Whether the change of track is a small lead or lag, and not a resume or a jump."""
        if track.speed != before.speed or not same_scale(track, before):
            return False
        lag = (before.shift - track.shift) / track.fast
        resumed = certain and NEAR_START < since <= here and since - 1 <= abs(lag) <= here + 1
        if resumed or not -FEW <= lag <= FEW + _SKIPPED_SHARE * (here - since):
            return False
        if certain:
            return True
        # Without firm evidence, only what skipped updates could do is believed.
        trusted, base = self._moving(certain=True)
        elapsed = here - self._trace.update(trusted.start)
        total = (base.shift - track.shift) / track.fast
        backwards = lag > max(here - since, 1) and since > 0
        return not backwards and -FEW <= total <= FEW + _SKIPPED_SHARE * elapsed

    def _recovery(self, row: int) -> Stretch | None:
        """The next stretch that is back on the schedule, or on the last certain track."""
        trace, found = self._trace, []
        for track in dict.fromkeys((ON_SCHEDULE, self._moving(certain=True)[1])):
            fitting = trace.fitting_rows(track, slice(row + 1, None))
            bounds = row + 1 + np.flatnonzero(np.diff(fitting, prepend=False, append=False))
            for start, stop in bounds.reshape(-1, 2)[:_MOST_RETURNS].tolist():
                if self._is_certain(track, track, start, stop):
                    found.append(Stretch(start, stop, track, start))
                    break
        return min(found, key=lambda stretch: stretch.start, default=None)

    def _leave_unexplained(self, start: int, stop: int) -> None:
        while not self._stretches[-1].is_certain:  # They were the start of this mismatch.
            start = self._stretches.pop().start
        if self._is_part_of_another_curve(self._stretches[-1]):
            start = self._stretches.pop().start
        self._stretches.append(Stretch(start, stop, None, start))

    def _is_part_of_another_curve(self, stretch: Stretch) -> bool:
        """Whether the stretch just before a mismatch is better read as the start of that mismatch.

        A cosine's flat top passes for a frozen rate, and another warm-up for a scale or a speed.
        """
        trace, track, rows = self._trace, stretch.track, slice(stretch.start, stretch.stop)
        if track and track.held:
            return _alike(track.factor, trace.rates[stretch.stop])
        if not track or track == ON_SCHEDULE or stretch.is_offset or stretch.earliest:
            return False
        k, rates = trace.updates[rows], trace.rates[rows]
        line = np.interp(k, k[[0, -1]], rates[[0, -1]])
        is_straight = np.abs(rates - line).max() <= _BOTH_ROUNDED * trace.tolerances[rows].max()
        return bool(is_straight and rates[-1] > rates[0])


def _alike(a: float, b: float) -> bool:
    return abs(a - b) < _ALIKE_SHARE * b


def same_scale(a: Track, b: Track) -> bool:
    return max(a.scale[0], b.scale[0]) <= min(a.scale[1], b.scale[1])
