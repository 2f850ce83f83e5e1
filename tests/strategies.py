"""Random schedules, for property tests."""

from fractions import Fraction

from hypothesis import strategies as st

import lrsched
from lrsched import shapes
from lrsched.builders.parts import fractional_ramp, piecewise
from lrsched.ir import nodes

rates = st.sampled_from([0.0, 1.0, 3e-4]) | st.floats(1e-6, 2)
lengths = st.integers(1, 40) | st.sampled_from([41, 1000, 10**6])
fractions = st.builds(Fraction, st.integers(1, 60), st.integers(1, 7))
simple_shapes = (
    st.sampled_from(["linear", "cosine", "1-sqrt"])
    | st.builds(shapes.Polynomial, st.floats(0.1, 4))
    | st.builds(shapes.Power, st.floats(0.1, 4))
    | st.builds(shapes.Exponential, st.sampled_from([1e-6, 0.5, 0.999, 30]))
    | st.builds(shapes.Logarithmic, st.floats(1.5, 1e4))
    | st.builds(shapes.Tanh, st.floats(-7, 0), st.floats(1, 3))
)
all_shapes = simple_shapes | st.builds(shapes.Composed, simple_shapes, simple_shapes)

leaves = st.one_of(
    st.builds(lrsched.ramp, rates, rates, lengths | st.just(0), all_shapes),
    st.builds(fractional_ramp, rates, rates, fractions, all_shapes),
    st.builds(lrsched.ramp, st.floats(1e-8, 1), st.floats(1e-8, 1), lengths, st.just("geometric")),
    st.builds(lrsched.constant, rates, st.none() | lengths),
    st.builds(nodes.PowerLaw, rates, st.floats(0.5, 100), st.floats(-2, 0.2)),
    st.builds(nodes.Exponential, rates, st.sampled_from([0, 0.5, 1]) | st.floats(0.9, 1)),
    st.builds(nodes.Table, st.lists(rates, min_size=1, max_size=6)),
)


def _joined(parts):
    return lrsched.sequence(*(p for p in parts[:-1] if p.total is not None), parts[-1])


def _branches(inner):
    some = st.lists(inner, min_size=1, max_size=3)
    return st.one_of(
        st.builds(_joined, some),
        st.builds(lambda a, at, b: piecewise([(0, a), (at, b)]), inner, fractions, inner),
        st.builds(
            nodes.Pointwise, st.sampled_from(["add", "multiply", "minimum", "maximum"]), some
        ),
        st.builds(nodes.Clock, inner, fractions, st.just(0) | fractions, st.none() | fractions),
        st.builds(
            lambda s, a, at, b: lrsched.paced(s, {0: a, at: b}), inner, *[st.integers(1, 9)] * 3
        ),
        st.builds(
            lambda s, period, cycles, gain: lrsched.repeat(
                s, cycles[0], period=period, growth=cycles[1], gain=gain
            ),
            inner,
            st.integers(1, 20),
            st.sampled_from([(None, 1), (3, 1), (None, 2), (4, 1.5), (3, 0.5)]),
            st.sampled_from([1, 0.5, 0.9, 0]),
        ),
    )


schedules = st.recursive(leaves, _branches, max_leaves=5)
