"""Operator classes by their type name."""

import functools
import inspect
from collections.abc import Callable
from typing import TypeVar

from blobflow.proto.errors import NetError, nearest
from blobflow.runtime.op.base import Operator

ENTRY_POINTS = "blobflow.operators"
T = TypeVar("T", bound=type[Operator])

_operators: dict[str, type[Operator]] = {}
# Each registers the built-in operator of a name, if it has one, or with None all that it has.
loaders: list[Callable[[str | None], None]] = []
# Each imports modules that give the CPU backend implementations of functions that operators call.
cpu_kernel_loaders: list[Callable[[], None]] = []


class UnknownOperator(NetError, AttributeError):
    """It is an AttributeError for the namespaces that offer operators as attributes."""


def register(operator: T) -> T:
    """Class decorator that lets nets use an operator, under its class name.

    Parameters
    ----------
    operator : subclass of Operator
        It must have `infer` and `run`, and a name that no operator of another module has.

    Examples
    --------
    >>> @bf.register
    ... class Halve(bf.Elementwise):
    ...     inputs, outputs = (bf.Port("X", bf.FLOATS),), (bf.Port("Y", like="X"),)
    ...
    ...     def expression(self, x):
    ...         return x / 2
    >>> bf.ops.Halve()([1.0, 3.0])
    array([0.5, 1.5], dtype=float32)
    """
    if not (inspect.isclass(operator) and issubclass(operator, Operator)):
        raise TypeError(f"{operator!r} is not a subclass of Operator")
    missing = [method for method in ("infer", "run") if not hasattr(operator, method)]
    if missing:
        raise TypeError(f"{operator.__name__} does not define {' or '.join(missing)}")
    if not is_built_in(operator):
        _load(operator.__name__)  # a user's operator must not take a built-in one's place
    earlier = _operators.get(operator.__name__)
    # The same module may define it again, as a notebook does when a cell is run twice.
    if earlier is not None and earlier.__module__ != operator.__module__:
        raise NetError(
            f"operator {operator.__name__} is defined in both {earlier.__module__} and {operator.__module__}"
        )
    _operators[operator.__name__] = operator
    return operator


def is_built_in(operator: Operator | type[Operator]) -> bool:
    return operator.__module__.startswith("blobflow.operators.")


def find(name: str) -> type[Operator]:
    if name not in _operators:
        _load(name)
    if name not in _operators and name not in registered():
        raise unknown_operator(name)
    return _operators[name]


def unknown_operator(name: str) -> UnknownOperator:
    match = nearest(name, registered(), cutoff=0.7)  # among hundreds of names, some is always a little alike
    hint = f'did you mean "{match}"?' if match else "blobflow ops lists them"
    return UnknownOperator(f'unknown operator "{name}"', hint)


def registered() -> dict[str, type[Operator]]:
    _load(None)
    load_plugins()
    return dict(sorted(_operators.items()))


def _load(name: str | None) -> None:
    for loader in loaders:
        loader(name)


@functools.cache
def load_plugins() -> None:
    """An entry point names a module that registers its operators when imported, or one operator's class."""
    from importlib import metadata  # slow to import, and needed only for a type that is not built in

    for entry in metadata.entry_points(group=ENTRY_POINTS):
        try:
            loaded = entry.load()
            if isinstance(loaded, type) and issubclass(loaded, Operator):
                register(loaded)
        except Exception as error:
            raise NetError(f"the installed operators of {entry.value} failed to load: {error!r}") from error
