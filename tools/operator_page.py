"""Prints docs/operators.md, from the operators' own schemas: `python -m blobflow.tools.operator_page`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from blobflow.runtime.op.arguments import Parameter, parameters
from blobflow.runtime.op.base import Operator
from blobflow.runtime.op.registry import is_built_in, registered
from blobflow.tools.ops.schemas import argument_facts, description, family, signature

_HEAD = """# Operators

Generated from the schemas by `python -m blobflow.tools.operator_page`.
`?` marks an optional blob, and `...` any number of them.
An argument that operators of a family share is described where it first appears.
"""


def page() -> str:
    families = defaultdict(list)
    for operator in filter(is_built_in, registered().values()):
        families[family(operator)].append(operator)
    return "\n".join([_HEAD, *(line for name in sorted(families) for line in _family(name, families[name]))])


def _family(name: str, operators: Sequence[type[Operator]]) -> Iterator[str]:
    yield f"## {name.replace('_', ' ').capitalize()}\n"
    described: list[Parameter] = []
    for operator in operators:
        notes = [description(operator)]
        arguments = list(parameters(operator).values())
        if shared := [f"`{argument.name}`" for argument in arguments if argument in described]:
            notes.append(f"As above: {', '.join(shared)}.")
        yield f"**`{signature(operator)}`** {' '.join(notes)}\n"
        if new := [argument for argument in arguments if argument not in described]:
            described += new
            yield "".join(f"- `{argument.name}` ({argument_facts(argument)}): {argument.doc}\n" for argument in new)


if __name__ == "__main__":
    print(page(), end="")
