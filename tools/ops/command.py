"""`blobflow ops`: lists the registered operators, or describes one."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import MISSING
from typing import Any

import click

from blobflow.proto.tensors import dtype_name
from blobflow.runtime.gradient import Refusal, stops
from blobflow.runtime.ir.spec import Kind
from blobflow.runtime.op.arguments import Parameter, parameters
from blobflow.runtime.op.base import Operator, Port
from blobflow.runtime.op.registry import registered, unknown_operator
from blobflow.tools.arguments import options
from blobflow.tools.ops import schemas
from blobflow.tools.output.tables import aligned, show_json, table_lines
from blobflow.tools.output.terminal import say, wrapped
from blobflow.training.backward import stated_policy


def _complete(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    return [name for name in registered() if name.lower().startswith(start.lower())]


@click.command()
@click.argument("wanted", metavar="[TYPE]", default="", shell_complete=_complete)
@options.json_option
@options.debug_option
def ops(wanted: str, as_json: bool) -> None:
    """List the operators, or describe one's inputs, outputs and arguments.

    A TYPE that is only part of a name lists the operators that have it. Those of installed packages are included.
    """
    known = registered()
    same = [name for name in known if name.lower() == wanted.lower()]
    if operator := known.get(wanted) or (known[same[0]] if same else None):
        return show_json(_described(operator)) if as_json else say(_page(operator))
    found = [operator for name, operator in known.items() if wanted.lower() in name.lower()]
    if not found:
        raise unknown_operator(wanted)
    return show_json(list(map(_described, found))) if as_json else say(_listing(found))


def _listing(operators: Sequence[type[Operator]]) -> str:
    parts = []
    for family, members in itertools.groupby(sorted(operators, key=schemas.family), schemas.family):
        lines = aligned([("", operator.__name__, _summary(operator)) for operator in members])
        parts.append("\n".join([f"{family}:", *lines]))
    return "\n\n".join(parts)


def _summary(operator: type[Operator]) -> str:
    return re.split(r"(?<=[^.]\.) (?=[A-Z`])", schemas.description(operator))[0]


def _page(operator: type[Operator]) -> str:
    ports = [
        {"": side, "blob": schemas.port_name(port), "holds": _holds(port)}
        for side, listed in (("input", operator.inputs), ("output", operator.outputs))
        for port in listed
    ]
    arguments = [
        {"argument": name, "takes": schemas.argument_facts(argument) + _bounds(argument), "meaning": argument.doc}
        for name, argument in parameters(operator).items()
    ]
    tables = ["\n".join(table_lines(rows)) for rows in (ports, arguments) if rows]
    description, gradient = wrapped(schemas.description(operator)), wrapped(f"Gradient: {_gradient(operator)}.")
    parts = [schemas.signature(operator), description, *tables, gradient]
    return "\n\n".join(filter(None, parts))


def _holds(port: Port) -> str:
    if port.kinds != (Kind.TENSOR,):
        return " or ".join(port.kinds) or "anything"
    dtypes = f"the dtype of {port.like}" if port.like else ", ".join(map(dtype_name, port.dtypes)) or "a tensor"
    rank = "" if port.rank is None else f"; rank {port.rank}{' or more' * port.or_more}"
    return f"{dtypes}{rank}{'; on the host' * port.host}"


def _bounds(argument: Parameter) -> str:
    limits = (("at least", argument.ge), ("at most", argument.le))
    return "".join(f"; {words} {limit}" for words, limit in limits if limit is not None)


def _gradient(operator: type[Operator]) -> str:
    policy = stated_policy(operator)
    if isinstance(policy, Refusal):
        return f"none, since {policy.reason}"
    return "none" if policy is None else "none flows back through it" if policy is stops else "yes"


def _described(operator: type[Operator]) -> dict[str, Any]:
    def port(port: Port) -> dict[str, Any]:
        keys = ("name", "kinds", "like", "rank", "or_more", "optional", "variadic", "host")
        return {key: getattr(port, key) for key in keys} | {"dtypes": list(map(dtype_name, port.dtypes))}

    return {
        "type": operator.__name__,
        "family": schemas.family(operator),
        "description": schemas.description(operator),
        "inputs": list(map(port, operator.inputs)),
        "outputs": list(map(port, operator.outputs)),
        "arguments": [
            {
                "name": name,
                "fields": list(argument.types),
                "choices": argument.choices,
                "required": argument.default is MISSING,
                "default": None if argument.default is MISSING else argument.default,
                "at_least": argument.ge,
                "at_most": argument.le,
                "description": argument.doc,
            }
            for name, argument in parameters(operator).items()
        ],
        "host_only": operator.host_only,
        "has_gradient": _gradient(operator) == "yes",
    }
