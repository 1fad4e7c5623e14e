"""How an operator's translation is declared, and matched with an operator of a program.

A rule is a function. After the NetWriter, its positional parameters are the slots under Paddle's names: `str` takes one
variable, `str | None` at most one, and `list[str]` any number. Its keyword parameters are the attributes, with Paddle's
defaults. Whatever else an operator carries is unsupported, unless it is known to change no result.
"""

import functools
import inspect
import keyword
import re
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from blobflow.importers.paddle.attributes import value_of, variables_of
from blobflow.importers.paddle.writer import NetWriter
from blobflow.importers.writing.writer import NotTranslated
from blobflow.proto.errors import NetError, counted
from blobflow.proto.paddle_pb2 import OpDesc
from blobflow.runtime.op import registry

F = TypeVar("F", bound=Callable[..., None])
Sizes = Sequence[int | str]  # for an attribute whose numbers may be computed: each is an integer or a blob

__all__ = [
    "ARRAY_RULES",
    "COMPLEX_RULES",
    "OWN_TYPE",
    "RULES",
    "USER_RULES",
    "NotTranslated",
    "Rule",
    "Sizes",
    "find_rule",
    "paddle_rule",
    "rule",
]

OWN_TYPE = "op_own_type"  # the attribute that keeps the type of an operator that was converted from Paddle 3

# Attributes that change no result at any value: the choice of a library, notes for tools, and the parameters of
# fusions, which apply only once one of the _SWITCHES is on.
_WITHOUT_EFFECT = {
    "use_cudnn", "use_mkldnn", "use_onednn", "use_quantizer", "workspace_size_MB", "exhaustive_search", "use_addto",
    "force_fp32_output", "x_data_format", "y_data_format", "is_test", "name", "struct_name",
    "with_quant_attr", "out_threshold", "skip_quant", "quantization_type",
    "fuse_alpha", "fuse_beta", "fuse_brelu_threshold",
}  # fmt: skip
_NOTES = re.compile(r"op_.*|[A-Z]\w*\d_threshold")  # the second is an output's range, which calibration records
# Attributes that oneDNN's kernels apply, each with the values at which it changes nothing.
_SCALES = (
    "Scale_in Scale_in_eltwise Scale_out Scale_weights Scale_x Scale_y scale_out scale_x scale_y fused_output_scale"
)
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_SCALES.split(), (1, [1], [])),
    **dict.fromkeys(("mkldnn_data_type", "onednn_data_type"), ("", "float32")),
}
_SWITCHES = ("fuse_", "fused_")  # of Paddle's optimiser. They change nothing while they are zero or empty
_FOR_TRAINING = {
    "XShape", "Mask", "MaxIndex", "Reserve", "DropoutState", "MeanOut", "VarianceOut", "SavedMean", "SavedVariance",
    "ReserveSpace", "Mean", "Variance",
}  # fmt: skip


@dataclass(frozen=True)
class Rule:
    function: Callable[..., None]
    ignores: frozenset[str]  # attributes and slots that change no result
    keeps_lod: bool = False  # Paddle gives the output the LoD of X

    @functools.cached_property
    def _parameters(self) -> tuple[dict[str, inspect.Parameter], dict[str, inspect.Parameter]]:
        parameters = list(inspect.signature(self.function, eval_str=True).parameters.values())[1:]
        slots = {p.name: p for p in parameters if p.kind is not p.KEYWORD_ONLY}
        return slots, {_attribute_name(p.name): p for p in parameters if p.name not in slots}

    @property
    def slots(self) -> tuple[str, ...]:
        return tuple(self._parameters[0])

    def bind(self, op: OpDesc, net: NetWriter) -> tuple[dict[str, Any], list[str]]:
        """Returns the rule function's keywords, and the unsupported features. Raises NetError for a malformed op."""
        keywords: dict[str, Any] = {}
        unsupported = [*self._bind_attributes(op, keywords, net), *self._bind_slots(op, keywords)]
        for name, parameter in self._parameters[1].items():
            if parameter.name not in keywords and parameter.default is parameter.empty and not unsupported:
                raise NetError(f'it lacks the attribute "{name}"')
        return keywords, unsupported

    def _bind_slots(self, op: OpDesc, keywords: dict[str, Any]) -> Iterator[str]:
        slots, given, unread = self._parameters[0], {}, self.ignores | _FOR_TRAINING
        for noun, listed in (("input", op.inputs), ("output", op.outputs)):
            for slot in listed:
                if slot.parameter in slots:
                    given[slot.parameter] = list(slot.arguments)
                elif slot.arguments and slot.parameter not in (self.ignores if noun == "input" else unread):
                    yield f"the {noun} {slot.parameter}"
        for name, parameter in slots.items():
            names = given.get(name, [])
            if parameter.annotation == list[str]:
                keywords[name] = names
            elif len(names) > 1 or (not names and parameter.annotation in (str, parameter.empty)):
                raise NetError(f"its slot {name} has {counted(len(names), 'variable')}, but needs 1")
            else:
                keywords[name] = names[0] if names else None

    def _bind_attributes(self, op: OpDesc, keywords: dict[str, Any], net: NetWriter) -> Iterator[str]:
        attributes = self._parameters[1]
        for attribute in op.attrs:
            name, value = attribute.name, value_of(attribute)
            if name in attributes:
                if variables := variables_of(attribute):
                    may_vary = attributes[name].annotation == Sizes
                    value = net.elements(variables) if may_vary else net.constant(variables, f"value of {name}")
                    value = value[0] if len(value) == 1 else value
                keywords[attributes[name].name] = fitted = _fitted(value, attributes[name].annotation)
                if fitted is None:
                    yield _shown(name, value)
            elif not (name in self.ignores or _changes_nothing(name, value)):
                yield _shown(name, value)


RULES: dict[str, Rule] = {}
ARRAY_RULES: dict[str, Rule] = {}  # for an operator that is given a tensor array where it mostly takes tensors
COMPLEX_RULES: dict[str, Rule] = {}  # for an operator that is given complex numbers. Any other refuses them
USER_RULES: dict[str, Rule] = {}


def _registering(table: dict[str, Rule], names: Sequence[str], ignores: str, keeps_lod: bool) -> Callable[[F], F]:
    def register(function: F) -> F:
        table.update(dict.fromkeys(names or [function.__name__], Rule(function, frozenset(ignores.split()), keeps_lod)))
        return function

    return register


def rule(
    *names: str, ignores: str = "", keeps_lod: bool = False, on_arrays: bool = False, on_complex: bool = False
) -> Callable[[F], F]:
    """Registers the translation of these operators; by default, of the one that the function is named after."""
    return _registering(ARRAY_RULES if on_arrays else COMPLEX_RULES if on_complex else RULES, names, ignores, keeps_lod)


def paddle_rule(*names: str, ignores: str = "") -> Callable[[F], F]:
    """Registers a function that translates a Paddle operator. It takes the place of any built-in rule.

    The function's first parameter is the net being written. `net.op(type, inputs, output=None, **arguments)` adds one
    of blobflow's operators, or one from `bf.register`, and returns its output's name. `net.ops` takes a list of
    outputs, `net.number(value, dtype)` adds a constant, and `net.spec(name)` gives a blob's Spec.

    Its other positional parameters are the operator's inputs and then its outputs, named as Paddle 2's slots and in
    Paddle 3's order. Each receives a blob's name, or if it is annotated `list[str]` or `str | None`, that. Its
    keyword-only parameters are the attributes, with `lambda_` for `lambda`. A program that has any other attribute or
    slot is refused.

    Parameters
    ----------
    *names : str
        The operator's types in Paddle. By default, the function's name.
    ignores : str, optional
        The attributes and slots that change no result, with spaces between them.

    Examples
    --------
    >>> @bf.paddle_rule("scaled_tanh")
    ... def scaled_tanh(net, X, Out, *, gain=1.0):
    ...     net.op("Scale", [net.op("Tanh", [X])], Out, scale=gain)
    """
    if not all(isinstance(name, str) for name in names):
        raise TypeError('paddle_rule takes the names of operators, as in @bf.paddle_rule("my_op")')
    return _registering(USER_RULES, names, ignores, False)


def find_rule(op_type: str) -> Rule | None:
    if op_type not in RULES and op_type not in USER_RULES:
        registry.load_plugins()
    return USER_RULES.get(op_type) or RULES.get(op_type)


def _attribute_name(parameter: str) -> str:
    """A name that Python reserves, such as `lambda`, is spelt with an underscore after it."""
    return parameter[:-1] if parameter.endswith("_") and keyword.iskeyword(parameter[:-1]) else parameter


def _changes_nothing(name: str, value: Any) -> bool:
    """Whether every release of Paddle gives the same results with this attribute as without it."""
    if name in _NEUTRAL:
        return value in _NEUTRAL[name]
    is_off = name.startswith(_SWITCHES) and value is not None and not value
    return is_off or name in _WITHOUT_EFFECT or bool(_NOTES.fullmatch(name))


def _fitted(value: Any, annotation: Any) -> Any:
    """Converts a value to the annotated type, or returns None if it has another type."""
    if annotation is inspect.Parameter.empty:
        return value
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return value if value in inner else None
    if origin in (types.UnionType, typing.Union):
        return next((fitted for option in inner if (fitted := _fitted(value, option)) is not None), None)
    if origin is not None:
        items = [_fitted(item, inner[0]) for item in (value if isinstance(value, list) else [value])]
        return None if None in items else tuple(items)
    is_number = annotation in (bool, int, float) and isinstance(value, int)
    return annotation(value) if is_number or isinstance(value, annotation) else None


def _shown(name: str, value: Any) -> str:
    return f"{name} as a variable or a complex number" if value is None else f"{name}={value!r:.60}"
