"""python -m benchmarks [peers] [growth] [audit] [twin] [weights]"""

import importlib
import sys

for name in sys.argv[1:] or ("peers", "twin", "growth", "audit", "weights"):
    importlib.import_module(f"benchmarks.{name}").main()
    print()
