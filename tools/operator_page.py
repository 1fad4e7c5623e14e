"""Prints docs/operators.md, from the operators' own schemas: `python -m blobflow.tools.operator_page`."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import MISSING

from blobflow.runtime.arguments import Parameter, parameters
from blobflow.runtime.operator import Operator, Port
from blobflow.runtime.registry import registered

_HEAD = """# Operators

Generated from the schemas by `python -m blobflow.tools.operator_page`.
`?` marks an optional blob, and `...` any number of them.
An argument that operators of a family share is described where it first appears.
"""


def page() -> str:
    families = defaultdict(list)
    for operator in registered().values():
        families[operator.__module__.removeprefix("blobflow.operators.").split(".")[0]].append(operator)
    return "\n".join([_HEAD, *(line for name in sorted(families) for line in _family(name, families[name]))])


def _family(name: str, operators: Sequence[type[Operator]]) -> Iterator[str]:
    yield f"## {name.replace('_', ' ').capitalize()}\n"
    described: list[Parameter] = []
    for operator in operators:
        signature = f"{operator.__name__}({_ports(operator.inputs)})"
        signature += f" -> {_ports(operator.outputs)}" * bool(operator.outputs)
        notes = [
            " ".join(inspect.cleandoc(operator.__doc__ or "").split()),
            *["Runs on the host."] * operator.host_only,
        ]
        arguments = list(parameters(operator).values())
        if shared := [f"`{argument.name}`" for argument in arguments if argument in described]:
            notes.append(f"As above: {', '.join(shared)}.")
        yield f"**`{signature}`** {' '.join(notes)}\n"
        if new := [argument for argument in arguments if argument not in described]:
            described += new
            yield "".join(f"- {_argument(argument)}\n" for argument in new)


def _ports(ports: Sequence[Port]) -> str:
    return ", ".join(port.name + ("..." if port.variadic else "?" * port.optional) for port in ports)


def _argument(argument: Parameter) -> str:
    facts = [" or ".join(argument.types), ", ".join(map(str, argument.choices))]
    default = int(argument.default) if isinstance(argument.default, bool) else argument.default
    facts.append("required" if default is MISSING else "" if default in (None, (), "", b"") else f"default {default}")
    return f"`{argument.name}` ({'; '.join(filter(None, facts))}): {argument.doc}"


if __name__ == "__main__":
    print(page(), end="")
