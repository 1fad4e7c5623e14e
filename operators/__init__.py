"""The built-in operators, a module per family. A module is imported when one of its operators is first asked for."""

import functools
import importlib
import re
from pathlib import Path


@functools.cache
def _modules() -> dict[str, str]:
    """The module of each operator. Finding them in the source is a hundred times faster than importing it all."""
    found: dict[str, str] = {}
    for path in Path(__file__).parent.rglob("*.py"):
        module = ".".join([__name__, *path.relative_to(Path(__file__).parent).with_suffix("").parts])
        found |= dict.fromkeys(re.findall(r"^@register\nclass (\w+)", path.read_text("utf-8"), re.MULTILINE), module)
    return found


def load(name: str | None) -> None:
    """Registers the operator with this name, if there is one, or with None all of them."""
    for module in _modules().values() if name is None else filter(None, [_modules().get(name)]):
        importlib.import_module(module)
