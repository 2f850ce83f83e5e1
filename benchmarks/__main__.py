"""python -m benchmarks [peers] [growth] [audit]"""

import importlib
import sys

for name in sys.argv[1:] or ("peers", "growth", "audit"):
    importlib.import_module(f"benchmarks.{name}").main()
    print()
