"""The built-in operators, a module per family. A module is imported when one of its operators is first asked for.

After adding, renaming or moving an operator, run `python -m blobflow.tools.operator_index` to regenerate index.py.
"""

import importlib

from blobflow.operators.index import OPERATORS


def load(name: str | None) -> None:
    """Registers the built-in operator with this name, if there is one, or with None all of them."""
    for module, names in OPERATORS.items():
        if name is None or name in names.split():
            importlib.import_module(f"{__name__}.{module}")
