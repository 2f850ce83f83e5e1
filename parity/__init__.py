"""Runs real optimizers in both frameworks, and compares the rates that reached the weights.

`check` and `assert_parity` test our own back ends. `compare` tests two optimizers of anyone's.

>>> from lrsched.parity import assert_parity
>>> assert_parity(schedule)  # doctest: +SKIP
"""

from lrsched.parity.comparison import Comparison, compare
from lrsched.parity.harness import assert_parity, check
from lrsched.parity.report import Difference, Measurement, Report, Result

__all__ = [
    "Comparison",
    "Difference",
    "Measurement",
    "Report",
    "Result",
    "assert_parity",
    "check",
    "compare",
]
