"""The built-in operators, a module per family. Importing this package registers them all."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    # These import Numba or CuPy, and their operators load them on first use.
    if not _module.name.endswith("_kernels"):
        importlib.import_module(_module.name)
