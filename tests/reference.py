"""What schedules should give, from textbook formulas in mpmath. It shares no code with lrsched."""

import math
from fractions import Fraction

import mpmath
from mpmath import mpf

mpmath.mp.dps = 60


def real(x):
    return mpf(x.numerator) / x.denominator if isinstance(x, Fraction | int) else mpf(x)


def exact(x):
    """A length, or its text, as saved files give it."""
    return Fraction(str(x))


def remaining(shape, p):
    """The share of a ramp that is still ahead at progress p."""
    options = shape if isinstance(shape, dict) else {"type": shape}
    o = {key: mpf(v) if isinstance(v, int | float) else v for key, v in options.items()}
    match o["type"]:
        case "linear":
            return 1 - p
        case "cosine":
            return (1 + mpmath.cospi(p)) / 2
        case "1-sqrt":
            return 1 - mpmath.sqrt(p)
        case "polynomial":
            return (1 - p) ** o["power"]
        case "power":
            return 1 - p ** o["exponent"]
        case "exponential":
            return (o["ratio"] ** p - o["ratio"]) / (1 - o["ratio"])
        case "logarithmic":
            return 1 - mpmath.log(1 + (o["ratio"] - 1) * p) / mpmath.log(o["ratio"])
        case "tanh":
            top, z = mpmath.tanh(o["upper"]), o["lower"] + (o["upper"] - o["lower"]) * p
            return (top - mpmath.tanh(z)) / (top - mpmath.tanh(o["lower"]))
        case "composed":
            return remaining(o["outer"], 1 - remaining(o["inner"], p))


def ramp(start, end, steps, x, shape="linear"):
    if x >= steps or x == 0:
        return mpf(end if x >= steps else start)
    start, end, p = mpf(start), mpf(end), real(Fraction(x) / steps)
    if shape == "geometric":
        return start * (end / start) ** p
    return end + (start - end) * remaining(shape, p)


def value(node, x):
    """The value of a node of a saved file when its clock reads x."""
    match node["type"]:
        case "constant":
            return mpf(node["value"])
        case "ramp":
            return ramp(node["start"], node["end"], node["steps"], x, node["shape"])
        case "power_law":
            return node["start"] * (1 + real(x) / node["timescale"]) ** mpf(node["exponent"])
        case "compound":
            return node["start"] * mpf(node["gamma"]) ** real(x)
        case "table":
            return mpf(node["rates"][min(math.floor(x), len(node["rates"]) - 1)])
        case "sequence":
            for part in node["parts"][:-1]:
                if x < math.ceil(length(part)):
                    return value(part, x)
                x -= math.ceil(length(part))
            return value(node["parts"][-1], x)
        case "piecewise":
            begins = [0, *map(exact, node["boundaries"])]
            i = sum(x >= begin for begin in begins) - 1
            return value(node["parts"][i], x - begins[i])
        case "clock":
            x = exact(node["scale"]) * x + exact(node["shift"])
            stair = exact(node.get("stair", 0))
            return value(node["schedule"], x // stair * stair if stair else x)
        case "paced":
            return value(node["schedule"], consumed(node["batches"], x))
        case "repeat":
            return repeated(node, x)
    combine = {"add": sum, "multiply": math.prod, "minimum": min, "maximum": max}[node["type"]]
    return combine(value(part, x) for part in node["parts"])


def consumed(batches, x):
    stops = [update for update, _ in batches[1:]] + [math.inf]
    spans = zip(batches, stops, strict=True)
    return sum(size * max(min(x, stop) - first, 0) for (first, size), stop in spans)


def repeated(node, x):
    period, growth, times = node["period"], exact(node["growth"]), node.get("times", math.inf)
    cycle = 0
    if growth == 1:
        cycle, x = divmod(x, period)
    while growth != 1 and cycle < times and x >= period:
        cycle, x = cycle + 1, (x - period) / growth
    if cycle >= times:
        cycle, x = times - 1, period
    return mpf(node["gain"]) ** int(cycle) * value(node["schedule"], x)


def length(node):
    """Where a node ends on its own clock. None if it does not."""
    kind, inner = node["type"], "schedule" in node and length(node["schedule"])
    lengths = [length(part) for part in node.get("parts", ())]
    if kind in ("constant", "ramp", "power_law", "compound"):
        return node.get("steps")
    if kind == "table":
        return len(node["rates"])
    if kind == "repeat":
        stretches = (exact(node["growth"]) ** i for i in range(node.get("times", 0)))
        return node["period"] * sum(stretches) or None
    if kind in ("sequence", "piecewise"):
        before = sum(map(math.ceil, lengths[:-1])) if kind == "sequence" else node["boundaries"][-1]
        return None if lengths[-1] is None else exact(before) + lengths[-1]
    if inner is None:
        return None
    if kind == "clock":
        stair = exact(node.get("stair", 0))
        inner = math.ceil(inner / stair) * stair if stair else inner
        return max(inner - exact(node["shift"]), 0) / exact(node["scale"])
    if kind == "paced":
        first, size = max(b for b in node["batches"] if consumed(node["batches"], b[0]) <= inner)
        return first + Fraction(inner - consumed(node["batches"], first)) / size
    timed = [
        n
        for n, part in zip(lengths, node["parts"], strict=True)
        if n is not None or part["type"] != "constant"
    ]
    return max(timed) if timed and None not in timed else None


def assert_close(got, expected, relative=1e-13):
    assert abs(got - expected) <= relative * expected + mpf("1e-290"), (got, expected)
