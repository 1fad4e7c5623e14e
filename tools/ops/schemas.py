"""An operator's schema in words, for `blobflow ops` and for docs/operators.md."""

import inspect
from collections.abc import Sequence
from dataclasses import MISSING

from blobflow.runtime.op.arguments import Parameter
from blobflow.runtime.op.base import Operator, Port

_BUILT_IN = "blobflow.operators."


def family(operator: type[Operator]) -> str:
    """Returns a built-in operator's folder, or the top-level package of any other operator."""
    return operator.__module__.removeprefix(_BUILT_IN).split(".")[0]


def signature(operator: type[Operator]) -> str:
    results = f" -> {_ports(operator.outputs)}" if operator.outputs else ""
    return f"{operator.__name__}({_ports(operator.inputs)}){results}"


def description(operator: type[Operator]) -> str:
    # For a class without a docstring, dataclass writes one that lists its fields.
    doc = "" if (operator.__doc__ or "").startswith(f"{operator.__name__}(*, site") else operator.__doc__ or ""
    return " ".join([*inspect.cleandoc(doc).split(), *["Runs on the host."] * operator.host_only])


def port_name(port: Port) -> str:
    return port.name + ("..." if port.variadic else "?" * port.optional)


def default_of(argument: Parameter) -> object:
    """Returns an argument's default, or None if it is missing or empty."""
    default = int(argument.default) if isinstance(argument.default, bool) else argument.default
    return None if default is MISSING or default in (None, (), "", b"") else default


def argument_facts(argument: Parameter) -> str:
    default = default_of(argument)
    facts = [" or ".join(argument.types), ", ".join(map(str, argument.choices))]
    facts.append("required" if argument.default is MISSING else "" if default is None else f"default {default}")
    return "; ".join(filter(None, facts))


def _ports(ports: Sequence[Port]) -> str:
    return ", ".join(map(port_name, ports))
