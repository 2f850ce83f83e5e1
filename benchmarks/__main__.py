"""python -m benchmarks [peers] [growth] [audit] [twin]"""

import importlib
import sys

for name in sys.argv[1:] or ("peers", "twin", "growth", "audit"):
    importlib.import_module(f"benchmarks.{name}").main()
    print()
