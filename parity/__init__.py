"""Run real optimizers in torch and Optax, and compare what reached the weights.

`check` and `assert_parity` test that lrsched's back ends apply a schedule's rates. `compare` tests
whether any torch optimizer and any Optax one move the weights alike. All three need both torch and
JAX.

Example:
    >>> from lrsched.parity import assert_parity
    >>> assert_parity(schedule)  # doctest: +SKIP
"""

from lrsched.parity.comparison import Comparison, compare
from lrsched.parity.harness import assert_parity, check
from lrsched.parity.report import Difference, Measurement, Report, Result
from lrsched.port.differences import Mismatch

__all__ = [
    "Comparison",
    "Difference",
    "Measurement",
    "Mismatch",
    "Report",
    "Result",
    "assert_parity",
    "check",
    "compare",
]
