"""How an operator's translation is declared, and matched with a node.

A rule is a function that returns the node's results. After the writer, its positional parameters are the inputs in
order, with None for one that is left out. Its keyword parameters are the attributes, whose defaults come from the
operator's schema. One rule serves all versions: where an older one has an attribute in place of an input, the
parameter of that name gets it as a constant. An operator without a rule is expanded into its function body.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx

from blobflow.importers.onnx.values import OnnxWriter, Value
from blobflow.importers.writing.writer import NotTranslated
from blobflow.proto.errors import NetError, counted

F = TypeVar("F", bound=Callable[..., Any])
NEWEST_OPSET = 29  # that the rules were written for. A later version of an operator may mean something else


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    ignores: frozenset[str]  # attributes that change no result for blobflow's dtypes

    @functools.cached_property
    def _parameters(self) -> tuple[list[str], list[str] | None]:
        parameters = list(inspect.signature(self.function).parameters.values())[1:]
        inputs = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        return inputs, None if takes_any else [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]

    def check(self, attributes: Mapping[str, Any]) -> None:
        inputs, keywords = self._parameters
        for name, value in attributes.items():
            if not (keywords is None or name in keywords or name in inputs or name in self.ignores):
                raise NotTranslated(f"{name}={value!r:.60}")

    def __call__(self, net: OnnxWriter, inputs: Sequence[Value | None], attributes: Mapping[str, Any]) -> list[Any]:
        names, keywords = self._parameters
        given = [*inputs, *[None] * (len(names) - len(inputs))]
        for at, name in enumerate(names):
            if name in attributes and given[at] is None:
                is_float = np.asarray(attributes[name]).dtype.kind == "f" and np.size(attributes[name])
                given[at] = net.value(attributes[name], np.float32 if is_float else np.int64)
        results = self.function(
            net, *given, **{name: value for name, value in attributes.items() if keywords is None or name in keywords}
        )
        return [results] if isinstance(results, Value) else list(results)


RULES: dict[str, Rule] = {}


def rule(*names: str, ignores: str = "") -> Callable[[F], F]:
    """Registers the translation of these operators. `functools.partial` objects serve as functions."""

    def register(function: F) -> F:
        RULES.update(dict.fromkeys(names, Rule(function, frozenset(ignores.split()))))
        return function

    return register


def rules(table: Mapping[str, Any], function: Callable[..., Any], ignores: str = "") -> None:
    """Registers a rule for each operator in `table`. The function takes the operator's entry before the writer."""
    for name, entry in table.items():
        rule(name, ignores=ignores)(functools.partial(function, entry))


def alike(*names: str, **renamed: str) -> None:
    """Registers operators that blobflow has with the same inputs and attributes, under the same name or another."""

    def translate(kind: str, net: OnnxWriter, *inputs: Value, **attributes: Any) -> Value:
        return net.apply(kind, *inputs, **attributes)

    rules({name: name for name in names} | renamed, translate)


def check_node(node: onnx.NodeProto, schema: Any, attributes: Mapping[str, onnx.AttributeProto]) -> None:
    """Checks what rules rely on: the number of inputs and outputs, and the attributes' types."""
    for noun, count, least, most in (
        ("input", len(node.input), schema.min_input, schema.max_input),
        ("output", len(node.output), schema.min_output, schema.max_output),
    ):
        if not least <= count <= most:
            bound = f"at least {least}" if count < least else f"at most {most}"
            raise NetError(f"it has {counted(count, noun)}, but takes {bound}")
    formals = schema.inputs
    for at, name in enumerate(node.input):
        if not name and (formal := formals[min(at, len(formals) - 1)]).option.name != "Optional":
            raise NetError(f"it lacks the input {formal.name}")
    declared = schema.attributes
    for name, attribute in attributes.items():
        if name not in declared:
            raise NetError(f'it has the attribute "{name}", which its version {schema.since_version} does not know')
        if attribute.type != int(declared[name].type):
            raise NetError(f'its attribute "{name}" must be of type {declared[name].type.name}')
    for name in declared.keys() - attributes.keys():
        if declared[name].required:
            raise NetError(f'it lacks the attribute "{name}"')


def one_of(name: str, value: Any, *choices: Any) -> Any:
    """Returns an attribute's value if the rule can translate it."""
    if value not in choices:
        raise NotTranslated(f"{name}={value!r:.60}")
    return value
