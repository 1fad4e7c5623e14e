"""How an operator's translation is declared, and matched with an operator of a program.

A rule is a function. After the NetWriter, its positional parameters are the slots under Paddle's names: `str` takes one
variable, `str | None` at most one, and `list[str]` any number. Its keyword parameters are the attributes, with Paddle's
defaults. Whatever else an operator carries is unsupported, unless it is known to change no result.
"""

import functools
import inspect
import re
import types
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from blobflow.proto.errors import NetError, counted
from blobflow.proto.paddle_pb2 import OpDesc

F = TypeVar("F", bound=Callable[..., None])

# The field that holds an attribute's value, by its type. The others name blocks and variables.
_FIELDS = {0: "i", 1: "f", 2: "s", 3: "ints", 4: "floats", 5: "strings", 6: "b", 7: "bools", 9: "l", 11: "longs"}
_FIELDS |= {12: "float64s", 15: "float64", 16: "scalar", 17: "scalars"}
_SCALAR_FIELDS = {1: "b", 2: "i", 3: "r"}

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


class NotTranslated(NetError):
    """Raised for a valid program that uses an unsupported feature, which the message names."""


@dataclass(frozen=True)
class Rule:
    function: Callable[..., None]
    ignores: frozenset[str]  # attributes and slots that change no result
    keeps_lod: bool  # Paddle gives the output the LoD of X

    @functools.cached_property
    def _parameters(self) -> tuple[dict[str, inspect.Parameter], dict[str, inspect.Parameter]]:
        parameters = list(inspect.signature(self.function).parameters.values())[1:]
        slots = {p.name: p for p in parameters if p.kind is not p.KEYWORD_ONLY}
        return slots, {p.name: p for p in parameters if p.name not in slots}

    def bind(self, op: OpDesc) -> tuple[dict[str, Any], list[str]]:
        """Returns the rule function's keywords, and the unsupported features. Raises NetError for a malformed op."""
        keywords: dict[str, Any] = {}
        unsupported = [*self._bind_attributes(op, keywords), *self._bind_slots(op, keywords)]
        for name, parameter in self._parameters[1].items():
            if name not in keywords and parameter.default is parameter.empty and not unsupported:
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
            elif len(names) > 1 or (not names and parameter.annotation is str):
                raise NetError(f"its slot {name} has {counted(len(names), 'variable')}, but needs 1")
            else:
                keywords[name] = names[0] if names else None

    def _bind_attributes(self, op: OpDesc, keywords: dict[str, Any]) -> Iterator[str]:
        attributes = self._parameters[1]
        for attribute in op.attrs:
            name, value = attribute.name, _value(attribute)
            if name in attributes:
                keywords[name] = fitted = _fitted(value, attributes[name].annotation)
                if fitted is None:
                    yield _shown(name, value)
            elif not (name in self.ignores or _changes_nothing(name, value)):
                yield _shown(name, value)


RULES: dict[str, Rule] = {}


def rule(*names: str, ignores: str = "", keeps_lod: bool = False) -> Callable[[F], F]:
    """Registers the translation of these operators; by default, of the one that the function is named after."""

    def register(function: F) -> F:
        RULES.update(dict.fromkeys(names or [function.__name__], Rule(function, frozenset(ignores.split()), keeps_lod)))
        return function

    return register


def _changes_nothing(name: str, value: Any) -> bool:
    """Whether every release of Paddle gives the same results with this attribute as without it."""
    if name in _NEUTRAL:
        return value in _NEUTRAL[name]
    is_off = name.startswith(_SWITCHES) and value is not None and not value
    return is_off or name in _WITHOUT_EFFECT or bool(_NOTES.fullmatch(name))


def _value(attribute: OpDesc.Attr) -> Any:
    """Returns an attribute's value, or None unless it is a number, a string or a list of them."""
    field = _FIELDS.get(attribute.type)
    if field is None:
        return None
    value = getattr(attribute, field)
    if field.startswith("scalar"):
        scalars = [value] if field == "scalar" else value
        items = [getattr(item, _SCALAR_FIELDS[item.type]) if item.type in _SCALAR_FIELDS else None for item in scalars]
        return items[0] if field == "scalar" else items
    return value if isinstance(value, int | float | str | bytes) else list(value)


def _fitted(value: Any, annotation: Any) -> Any:
    """Converts a value to the annotated type, or returns None if it has another type."""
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
    return f"{name} as a variable, block or complex number" if value is None else f"{name}={value!r:.60}"
