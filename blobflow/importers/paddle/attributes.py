"""Converts between an operator's attributes and Python's values."""

from collections.abc import Sequence
from typing import Any

from blobflow.proto.paddle_pb2 import OpDesc

BLOCK, BLOCKS, VAR, VARS = 8, 10, 13, 14
# The field that holds an attribute's value, by its type. The others name variables.
_FIELDS = {0: "i", 1: "f", 2: "s", 3: "ints", 4: "floats", 5: "strings", 6: "b", 7: "bools", 9: "l", 11: "longs"}
_FIELDS |= {12: "float64s", 15: "float64", 16: "scalar", 17: "scalars", BLOCK: "block_idx", BLOCKS: "blocks_idx"}
_TYPES = {field: number for number, field in _FIELDS.items()}
_SCALAR_FIELDS = {1: "b", 2: "i", 3: "r"}
_WIDEST = {bool: ("b", "bools"), int: ("l", "longs"), float: ("float64", "float64s"), str: ("s", "strings")}


def value_of(attribute: OpDesc.Attr) -> Any:
    """Returns an attribute's value, or None unless it is a number, a block's number, a string or a list of them."""
    field = _FIELDS.get(attribute.type)
    if field is None:
        return None
    value = getattr(attribute, field)
    if field.startswith("scalar"):
        scalars = [value] if field == "scalar" else value
        items = [getattr(item, _SCALAR_FIELDS[item.type]) if item.type in _SCALAR_FIELDS else None for item in scalars]
        return items[0] if field == "scalar" else items
    return value if isinstance(value, int | float | str | bytes) else list(value)


def variables_of(attribute: OpDesc.Attr) -> Sequence[str]:
    """Returns the variables whose elements are an attribute's value, if it is of that kind."""
    return [attribute.var_name] if attribute.type == VAR else attribute.vars_name if attribute.type == VARS else ()


def as_attribute(name: str, value: Any) -> OpDesc.Attr:
    """The inverse of `value_of`. Any other value gives an attribute of no type, which a rule refuses."""
    kinds = set(map(type, value)) or {int} if isinstance(value, list) else {type(value)}
    kind = float if kinds == {int, float} else kinds.pop() if len(kinds) == 1 else type(None)
    if kind not in _WIDEST:
        return OpDesc.Attr(name=name)
    field = _WIDEST[kind][isinstance(value, list)]
    return OpDesc.Attr(name=name, type=_TYPES[field], **{field: value})
