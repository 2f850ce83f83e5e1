"""The dialects, found by their files."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping

from lrsched.dialects import trainers
from lrsched.dialects.dialect import Dialect


@functools.cache
def dialects() -> Mapping[str, Dialect]:
    names = sorted(module.name for module in pkgutil.iter_modules(trainers.__path__))
    return {name: importlib.import_module(f"{trainers.__name__}.{name}").DIALECT for name in names}
