"""python -m benchmarks [NAME ...], with the names below."""

import importlib
import sys

ALL = ("peers", "twin", "steering", "growth", "weights", "config_scaling", "log_scaling")

for name in sys.argv[1:] or ALL:
    importlib.import_module(f"benchmarks.{name}").main()
    print()
