"""Every way in which the chains of a torch optimizer and an Optax one differ."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lrsched.builders.parts import constant
from lrsched.errors import shown
from lrsched.ir.compare import apart, probes, shared_spans
from lrsched.ir.schedule import Schedule
from lrsched.numeric.limits import LAST_COUNT
from lrsched.port.description import AXES, CLIP, DECAY, Chain, Chains, Step, grouped, rate_of

# What float32 arithmetic does to a schedule, as a share of its peak, and to a plain number.
_CURVE_ROUNDING, _ROUNDING = 1e-6, 1e-7
_SHIFTS = 16  # The longest shift between two schedules that is tried, in updates.
_READ_IN_FULL = 10_000  # Later updates are sampled.
_RATE = "the rate"
_FIRST = ("scaled", "shifted", "shaped", "first update", "weight decay", "schedule")


@dataclass(frozen=True)
class Mismatch:
    """One way in which a torch optimizer and an Optax one differ. It prints as a sentence.

    Attributes:
        cause: What differs. It is the name that Optax has for an option, such as `"eps"`, `"b2"`,
            `"nesterov"` or `"mu_dtype"`, or one of these:

            - `"scaled"`: Optax's rate is a multiple of torch's.
            - `"shifted"`: Optax's rate runs up to 16 updates ahead or behind.
            - `"shaped"`: Optax's rate follows another curve.
            - `"first update"`: The rates differ only at the very first update.
            - `"weight decay"`: Its amount, its mask, or its place in the update.
            - `"schedule"`: One applies the rate before the momentum, and the other after it.
            - `"clipping"`: Its kind, its limit, its place, or the weights that its norm covers.
            - `"frozen"`: Only one of the two trains the weight.
            - `"rule"`: They take other steps, or the same steps in another order.
        in_torch: torch's value, or None for a step that it lacks. Of a schedule, it is the value at
            the first update where the two differ.
        in_optax: The same for Optax.
        explanation: The difference as a sentence, with both values.
        weights: The names of the weights that it concerns.
    """

    cause: str
    in_torch: Any
    in_optax: Any
    explanation: str
    weights: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.explanation


def differences(ours: Chains, theirs: Chains, updates: int = LAST_COUNT) -> list[Mismatch]:
    """How torch's chains, `ours`, differ from Optax's within so many updates."""
    ours, theirs = _with_norms(ours, theirs), _with_norms(theirs, ours)
    found: dict[str, Mismatch] = {}
    for (a, b), names in grouped({name: (ours[name], theirs[name]) for name in ours}):
        for one in _of_chains(a, b, updates):
            before = found.get(one.explanation, one).weights
            found[one.explanation] = replace(one, weights=before + names)
    return in_order(found.values(), sum(bool(ours[name] or theirs[name]) for name in ours))


def in_order(found: Iterable[Mismatch], weights: int) -> list[Mismatch]:
    """The weightiest first. Each names its weights, unless it concerns all."""
    return [
        one if len(one.weights) == weights else _naming_weights(one)
        for one in sorted(found, key=lambda one: (*_FIRST, one.cause).index(one.cause))
    ]


def _naming_weights(one: Mismatch) -> Mismatch:
    more = f" and {len(one.weights) - 3} more" if len(one.weights) > 3 else ""
    return replace(one, explanation=f"{one} That is for {', '.join(one.weights[:3])}{more}.")


def _with_norms(chains: Chains, others: Chains) -> Chains:
    """The chains, with each clipping by norm listing what it covers and the other side does not."""

    def covered(some: Chains) -> dict[str, set[str]]:
        places = {k: s.place for k, chain in some.items() for s in chain if s.name == CLIP}
        norms = {place: set(names) for place, names in grouped(places)}
        return {name: norms[place] for name, place in places.items()}

    ours, theirs = covered(chains), covered(others)

    def marked(name: str, step: Step) -> Step:
        if step.name != CLIP or name not in theirs:
            return step
        extra = {"also_covers": sorted(ours[name] - theirs[name])}
        return step._replace(options={**step.options, **extra})

    return {name: tuple(marked(name, step) for step in chain) for name, chain in chains.items()}


def _of_chains(ours: Chain, theirs: Chain, updates: int) -> Iterator[Mismatch]:
    if not (ours and theirs):
        if ours or theirs:
            yield _unequal("frozen", "Being frozen", not ours, not theirs)
        return
    a, b = _by_name(ours), _by_name(theirs)
    x, y = (one[DECAY].options["weight_decay"] if DECAY in one else 0 for one in (a, b))
    for one in _of_values("weight decay", "The weight decay", x, y, updates):
        yield one if isinstance(x, Schedule) or isinstance(y, Schedule) else of_decays(x, y)
    for cause in ("clipping", "rule"):
        lone = [
            ", ".join(
                _written(step) for k, step in one.items() if k not in other and _cause(k) == cause
            )
            for one, other in ((a, b), (b, a))
        ]
        if any(lone):
            words = f"Only torch has {lone[0] or 'nothing'}, and only Optax {lone[1] or 'nothing'}."
            yield Mismatch(cause, lone[0] or None, lone[1] or None, words)
    shared = [name for name in a if name in b]
    for first, second in itertools.combinations(shared, 2):
        if list(b).index(first) > list(b).index(second):
            causes = [cause for cause in map(_cause, (first, second)) if cause != "rule"]
            is_momentum = {first, second} in ({_RATE, "trace"}, {_RATE, "ema"})
            words = f"{first} comes before {second} in torch, and after it in Optax."
            cause = "schedule" if is_momentum else (*causes, "rule")[0]
            yield Mismatch(cause, (first, second), (second, first), f"The order differs: {words}")
    for name in (name for name in shared if name != DECAY):
        for option in {**a[name].options, **b[name].options}:
            if option == AXES and not (option in a[name].options and option in b[name].options):
                continue  # torch's Muon has its axes in its own layout.
            cause = "clipping" if _cause(name) == "clipping" else option
            what = "The rate" if (name, option) == (_RATE, "step_size") else f"{option} of {name}"
            x, y = (one[name].options.get(option) for one in (a, b))
            yield from _of_values(cause, what, x, y, updates)


def _by_name(chain: Chain) -> dict[str, Step]:
    named: dict[str, Step] = {}
    for step in chain:
        name = _RATE if step is rate_of(chain) else step.name
        while name in named:
            name += " again"
        named[name] = step
    return named


def _cause(name: str) -> str:
    return "weight decay" if name == DECAY else "clipping" if name.startswith("clip") else "rule"


def _written(step: Step) -> str:
    return f"{step.name}({', '.join(f'{k}={shown(v)}' for k, v in step.options.items())})"


def _of_values(cause: str, what: str, a: Any, b: Any, updates: int) -> Iterator[Mismatch]:
    if what == "The rate":
        yield from of_rates(_curve(a), _curve(b), updates)
    elif isinstance(a, Schedule) or isinstance(b, Schedule):
        a, b = _curve(a or 0), _curve(b or 0)
        if (k := _first_apart(a, b, _positions(a, b, updates))) is not None:
            yield _unequal(cause, f"At update {k}, {what[0].lower()}{what[1:]}", a(k), b(k))
    elif not _is_same(a, b):
        yield _unequal(cause, what, a, b)


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, int | float) and isinstance(b, int | float):
        return math.isclose(a, b, rel_tol=_ROUNDING)
    return (a or None) == (b or None)  # An option that one side lacks is off there.


def _unequal(cause: str, what: str, a: Any, b: Any) -> Mismatch:
    return Mismatch(cause, a, b, f"{what} is {shown(a)} in torch and {shown(b)} in Optax.")


def of_decays(a: float, b: float) -> Mismatch:
    words = f"torch decays by {a:.6g} times the rate, and Optax by {b:.6g} times it."
    return Mismatch("weight decay", a, b, f"The weight decay differs: {words}")


def of_rates(ours: Schedule, theirs: Schedule, updates: int) -> Iterator[Mismatch]:
    """Whether Optax's rate is torch's scaled, shifted, both, or in another shape."""
    positions = _positions(ours, theirs, updates)
    if (k := _first_apart(ours, theirs, positions)) is None:
        return
    a, b = ours(k), theirs(k)
    values = f"At update {k} it is {b:.6g}, and torch's is {a:.6g}."
    if k == 0 and _first_apart(ours, theirs, positions[1:]) is None:
        yield Mismatch("first update", a, b, f"Optax's rate differs only at first. {values}")
        return
    # A longer shift would leave too little of the run to check it on.
    for n in sorted(range(-min(_SHIFTS, updates // 4), min(_SHIFTS, updates // 4) + 1), key=abs):
        # Update 0 is left out, as a run cannot show Optax's rate where torch's is 0.
        inside = positions[(positions > max(0, -n)) & (positions + n < updates)]
        moved, found = ours.values(inside + n), theirs.values(inside)
        if not moved.any() or (n and not apart(ours.values(inside), found, _CURVE_ROUNDING).any()):
            continue
        factor = found[moved.argmax()] / moved.max()
        if not apart(factor * moved, found, 0, 2 * _CURVE_ROUNDING * found.max()).any():
            if abs(factor - 1) > _CURVE_ROUNDING or not n:
                words = f"is {factor:.6g} times torch's."
                yield Mismatch("scaled", a, b, f"Optax's rate {words} {values}")
            if n:
                way = "ahead" if n > 0 else "behind"
                words = f"runs {abs(n)} {way}: at k it follows torch's at k {n:+}."
                yield Mismatch("shifted", a, b, f"Optax's rate {words} {values}")
            return
    yield Mismatch("shaped", a, b, f"Optax's rate follows another curve. {values}")


def _curve(value: Any) -> Schedule:
    return value if isinstance(value, Schedule) else constant(abs(value))


def _positions(a: Schedule, b: Schedule, updates: int) -> Any:
    """All the early updates, and later ones that show what the two schedules do."""
    spans = shared_spans(a, b, updates - 1)
    later = [k for begin, end, terms in spans for k in probes(terms, begin, end, _SHIFTS)]
    return np.union1d(np.arange(min(updates, _READ_IN_FULL)), np.array(later, int))


def _first_apart(a: Schedule, b: Schedule, positions: Sequence[int]) -> int | None:
    ours, theirs = a.values(positions), b.values(positions)
    differ = apart(ours, theirs, 0, _CURVE_ROUNDING * ours.max(initial=0))
    return int(positions[differ.argmax()]) if differ.any() else None
