"""Logged learning rates, from the files that trainers and dashboards write."""

from lrsched.analysis.logs.log import Log
from lrsched.analysis.logs.reading import read_log

__all__ = ["Log", "read_log"]
