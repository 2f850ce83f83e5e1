"""One file per trainer. The file's name is the `trainer` name, and it defines `DIALECT`."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping

from lrsched.dialects.dialect import Dialect


@functools.cache
def dialects() -> Mapping[str, Dialect]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return {name: importlib.import_module(f"{__name__}.{name}").DIALECT for name in names}
