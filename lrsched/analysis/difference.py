"""How two schedules differ, at a cost that follows their parts and not their updates.

A run may have billions of updates. So the first difference comes from a search over the parts
(`ir.compare`), and the gaps from one weighted set of positions: every update of a short run, or a
sample of a long one (`sampling`). The largest sampled gaps are then refined by a local search.
"""

from dataclasses import dataclass

import numpy as np

from lrsched import units
from lrsched.analysis.causes import Cause, Tolerance, find_causes
from lrsched.analysis.horizon import horizon
from lrsched.analysis.sampling import Floats, Positions, sample, shared_period
from lrsched.ir.compare import EXACT_UPDATES, TOLERANCE, apart, first_difference
from lrsched.ir.peak import peak
from lrsched.ir.schedule import Schedule, as_schedule, lowered
from lrsched.numeric import scalars
from lrsched.numeric.limits import LAST_POSITION

# Of the peak. Optax's schedules, which compute in float32, stray by about 1.5e-7 of it.
FLOAT32_SHARE = 1e-6
_MAXIMA = 64
_ZOOM = 8


@dataclass(frozen=True)
class Gap:
    """The two rates at one update."""

    update: int
    a: float
    b: float


@dataclass(frozen=True)
class Difference:
    """The result of `diff`, whose docstring describes the fields."""

    updates: int
    first: Gap | None
    largest: Gap | None
    summed_a: float
    summed_b: float
    summed_gap: float
    summed_error: float
    exact: bool
    causes: tuple[Cause, ...]
    within_float32: bool = False

    @property
    def same(self) -> bool:
        return self.first is None


def diff(
    a: Schedule,
    b: Schedule,
    *,
    until: int | str | None = None,
    tolerance: float = TOLERANCE,
    peak_tolerance: float = 0,
) -> Difference:
    """Find where, by how much and why the rates of two schedules differ.

    It compares rates, not how the schedules are written. The gaps and sums cover a horizon, which
    `until` sets. Up to 1,000,000 updates, each one is read; a longer horizon is sampled.

    Args:
        a: The schedule to compare against.
        b: The other schedule. A gap is `b` minus `a`.
        until: The number of updates that count, such as 500 or "10k". Without it, the first
            difference is sought at every position, past the end too, and the horizon is the longer
            total. If neither schedule ends, it is long enough to show both and their first
            difference.
        tolerance: Two rates are equal if their gap is within this share of the larger one.
        peak_tolerance: Two rates are also equal if their gap is within this share of the higher
            peak. Use 1e-6 for a schedule that was computed in float32, whose relative error has no
            bound as it nears 0. Both tolerances apply to the causes too.

    Returns:
        A report with these fields. Test its `same`, because the report itself is always truthy.

        - `same`: Whether no difference was found.
        - `updates`: The horizon, which covers updates 0 to `updates - 1`.
        - `first`: The first difference, with its `update` and the rates `a` and `b`, or None.
          Without `until`, it may lie past the horizon.
        - `largest`: The largest gap within the horizon, in the same form, or None.
        - `summed_a`, `summed_b`, `summed_gap`: The sums of the rates, and of the gaps.
        - `exact`: Whether every update of the horizon was read. If not, `largest` is the largest
          gap that a search found, and the sums are estimates.
        - `summed_error`: The rough size of the error in `summed_gap`, or 0 if it is exact.
        - `within_float32`: Whether they differ, but `peak_tolerance=1e-6` would find them the same.
        - `causes`: Each simple explanation that holds over the horizon, with a `kind` and an
          `amount`. "shifted" means `b(k) == a(k + amount)` wherever both are defined, for a shift
          of up to half the horizon in either direction. "scaled" means `b(k) == amount * a(k)`.
          "past_end" means that they agree on all of the shorter run, whose total is `amount`.

    Example:
        >>> from lrsched import ramp
        >>> d = diff(ramp(1, 0, 4), ramp(2, 0, 4))
        >>> d.first, d.summed_gap, d.causes
        (Gap(update=0, a=1.0, b=2.0), 2.5, (Cause(kind='scaled', amount=2.0),))
    """
    a, b = as_schedule("a", a), as_schedule("b", b)
    relative = scalars.between("tolerance", tolerance, 0, 0.5)
    share = scalars.between("peak_tolerance", peak_tolerance, 0, 0.5)
    stated = None if until is None else units.count("until", until, least=1)
    last = LAST_POSITION if stated is None else stated - 1

    def of_the_peak(share: float) -> Tolerance:
        # Over the horizon only, as a rate that grows for ever would excuse every gap.
        end = (stated or _default_updates(a, b, None)) - 1
        return Tolerance(
            relative, share and share * max(peak(lowered(s).pieces, end) for s in (a, b))
        )

    within = of_the_peak(share)
    first = first_difference(a, b, last, *within)
    updates = stated or _default_updates(a, b, first)

    exact = updates <= EXACT_UPDATES
    taken = sample(a, b, updates)
    positions = taken.positions
    ours, theirs = a.values(positions), b.values(positions)
    sizes = _gap_sizes(ours, theirs, within)
    if sizes.any():  # These positions may hold a difference that the search passed by.
        seen = int(positions[(sizes > 0).argmax()])
        first = seen if first is None else min(first, seen)
    largest = None
    if first is not None and first < updates:
        largest = int(positions[sizes.argmax()])
        if not exact:
            largest = _refine_largest(a, b, positions, sizes, first, updates, within)
    rounding = of_the_peak(FLOAT32_SHARE if first is not None else 0)
    return Difference(
        updates=updates,
        first=None if first is None else Gap(first, a(first), b(first)),
        largest=None if largest is None else Gap(largest, a(largest), b(largest)),
        summed_a=taken.sum(ours),
        summed_b=taken.sum(theirs),
        summed_gap=taken.sum(theirs - ours),
        summed_error=0.0 if exact else taken.error(theirs - ours),
        exact=exact,
        causes=() if first is None else tuple(find_causes(a, b, first, updates, within)),
        within_float32=first is not None
        and not apart(ours, theirs, *rounding).any()
        and first_difference(a, b, last, *rounding) is None,
    )


def _default_updates(a: Schedule, b: Schedule, first: int | None) -> int:
    totals = [s.total for s in (a, b) if s.total]
    if totals:
        return max(totals)
    return min(max(horizon(a), horizon(b), 2 * (first or 0)), LAST_POSITION)


def _gap_sizes(ours: Floats, theirs: Floats, tolerance: Tolerance) -> Floats:
    """The absolute gaps, with 0 where the rates count as equal."""
    return np.where(apart(ours, theirs, *tolerance), np.abs(theirs - ours), 0.0)


def _refine_largest(
    a: Schedule,
    b: Schedule,
    positions: Positions,
    sizes: Floats,
    first: int,
    updates: int,
    tolerance: Tolerance,
) -> int:
    """Zoom in on the highest maxima of the sampled gap, as the true ones lie between samples."""

    def size_at(k: Positions) -> Floats:
        return _gap_sizes(a.values(k), b.values(k), tolerance)

    def highest(maxima: Positions) -> int:
        in_order = np.sort(maxima)
        return int(in_order[size_at(in_order).argmax()])

    def zoom(maxima: Positions, reach: int, stride: int) -> Positions:
        offsets = np.arange(-_ZOOM, _ZOOM + 1) * stride
        while reach > 1:
            reach = -(-reach // _ZOOM)
            near = np.clip(np.add.outer(maxima, offsets * reach), 0, updates - 1)
            maxima = near[np.arange(len(near)), size_at(near).argmax(axis=1)]
        return maxima

    padded = np.pad(sizes, 1)
    tops = np.flatnonzero((sizes > padded[:-2]) & (sizes >= padded[2:]))
    tops = tops[np.argsort(-sizes[tops], kind="stable")[:_MAXIMA]]
    neighbours = positions.take(np.add.outer(tops, [-1, 1]), mode="clip")
    spacing = int(np.diff(neighbours).max(initial=1))
    maxima = zoom(np.append(positions[tops], first), spacing, 1)
    period = shared_period(
        [lowered(s).pieces.at(highest(maxima)) for s in (a, b)], first, updates - 1
    )
    if 1 < period < updates:  # The same place in another cycle may be higher.
        maxima = zoom(zoom(maxima, updates // period, period), period, 1)
    return highest(maxima)
