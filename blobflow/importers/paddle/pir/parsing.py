"""Parses and checks the JSON of a Paddle 3 program.

Values are numbered, and each is written once. In the JSON, "#" is a type, "%" a value's number and "D" a payload. An
operator has operands "I", results "O", attributes "A" and its results' attributes "OA". A name starts with the
dialect, mostly as a number.
"""

import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from blobflow.proto.errors import DataError, NetError
from blobflow.proto.files import read_message
from blobflow.proto.limits import MAX_NESTING, check_operator_count
from blobflow.proto.tensors import MAX_RANK

T = TypeVar("T")

MAX_JSON_BYTES = 1 << 27
NO_VALUE = 0  # the number of an optional operand or result that is absent
_SPECIAL_FLOATS = {"NaN": math.nan, "INF": math.inf, "-INF": -math.inf}
# Paddle 2's number for each type of element, by its names in a type and in an attribute.
_ELEMENT_NAMES = {
    0: "bool", 1: "i16 int16", 2: "i32 int32", 3: "i64 int64 index", 4: "f16 float16", 5: "f32 float32",
    6: "f64 float64", 20: "ui8 uint8", 21: "i8 int8", 22: "bf16 bfloat16", 23: "c64 complex64", 24: "c128 complex128",
}  # fmt: skip
ELEMENTS = {name: number for number, names in _ELEMENT_NAMES.items() for name in names.split()}
_UNKNOWN_ELEMENT = 255


@dataclass(frozen=True)
class Type:
    """A tensor, an array of them, a vector of the types in `members`, or something else."""

    kind: str = "other"
    element: int = -1
    dims: tuple[int, ...] = ()
    lod_level: int = 0
    members: tuple["Type", ...] = ()


@dataclass
class Block:
    parameters: list[tuple[int, Type]]
    ops: list["Operation"]


@dataclass
class Operation:
    type: str  # without the dialect
    operands: list[int]
    results: list[tuple[int, Type]]
    attributes: dict[str, Any]
    is_builtin: bool = False
    persistable: bool | None = None  # of its first result, if the file says
    blocks: list[Block] = field(default_factory=list)


def malformed(problem: str) -> DataError:
    return DataError(f"it is damaged or not a Paddle 3 program: {problem}")


def parse_program(path: Path) -> tuple[Block, int]:
    """Returns the top-level block, and the version of the format."""
    if os.path.getsize(path) > MAX_JSON_BYTES:
        raise DataError(f"it is larger than the limit of {MAX_JSON_BYTES >> 20} MiB for a JSON program")
    try:
        document = json.loads(read_message(path).decode())
        if _get(_get(document, "base_code", dict), "magic", str) != "pir":
            raise malformed('its "magic" is not "pir"')
        (block,) = _Parser().blocks(_get(document, "program", dict), 0, 1)
    except RecursionError:
        raise malformed("its JSON is nested too deeply") from None
    except ValueError as error:
        raise DataError(f"it is cut short, damaged or not JSON: {error}") from None
    return block, _get(document["base_code"], "version", int, 1)


def _get(parent: Any, key: str, kind: type[T], default: T | None = None) -> T:
    value = parent.get(key, default) if type(parent) is dict else None
    if type(value) is not kind:
        raise malformed(f'"{key}" is missing, or is no {kind.__name__}')
    return value


def _without_dialect(name: str) -> str:
    return name.partition(".")[2] or name


def _integers(items: Any, what: str) -> list[int]:
    if type(items) is not list or not all(type(item) is int and -(2**63) <= item < 2**63 for item in items):
        raise malformed(f"{what} is not a list of integers")
    return items


class _Parser:
    def __init__(self) -> None:
        self._count = 0

    def blocks(self, owner: Any, depth: int, expected: int | None = None) -> list[Block]:
        found = [block for region in _get(owner, "regions", list, []) for block in _get(region, "blocks", list)]
        if found and depth > MAX_NESTING:
            raise NetError(f"its blocks are nested deeper than the limit of {MAX_NESTING}")
        if expected not in (None, len(found)):
            raise malformed(f"it has {len(found)} top-level blocks")
        return [self._block(block, depth) for block in found]

    def _block(self, block: Any, depth: int) -> Block:
        ops = _get(block, "ops", list)
        self._count += len(ops)
        check_operator_count(self._count)
        parameters = [_value(given, "#") for given in _get(block, "args", list, [])]
        return Block(parameters, [self._operation(op, depth) for op in ops])

    def _operation(self, op: Any, depth: int) -> Operation:
        name = _get(op, "#", str)
        if name == "p":  # a parameter, in a short form: three flags and the name, and first among "OA" is `persistable`
            given, flags = _get(op, "A", list), _integers(_get(op, "OA", list, []), "a parameter's OA")
            attributes = {"parameter_name": given[-1] if given else None}
            return Operation(
                "parameter", [], [_value(op.get("O"), "%")], attributes, True, bool(flags[0]) if flags else None
            )
        persistable = _attributes(op, "OA", "persistable").get("persistable")
        return Operation(
            _without_dialect(name),
            [_get(operand, "%", int) for operand in _get(op, "I", list)],
            [_value(result, "%") for result in _get(op, "O", list)],
            _attributes(op, "A"),
            name.startswith(("0.", "builtin.")),
            bool(persistable[0]) if persistable and type(persistable) is list else None,
            self.blocks(op, depth + 1) if "regions" in op else [],
        )


def _value(given: Any, key: str) -> tuple[int, Type]:
    number = _get(given, key, int)
    return number, Type() if number == NO_VALUE else _type(_get(given, "TT", dict))


def _type(given: Any, is_member: bool = False) -> Type:
    kind = _without_dialect(_get(given, "#", str))
    if kind == "t_vec" and not is_member:
        return Type("vector", members=tuple(_type(member, True) for member in _get(given, "D", list)))
    if kind not in ("t_dtensor", "t_dense_tensor_array"):
        return Type()
    parts: list[Any] = [*_get(given, "D", list), None, None, None, None]
    element, dims, _, lod = parts[:4]
    if len(_integers(dims, "a shape")) > MAX_RANK:
        raise DataError(f"it has a tensor of {len(dims)} dimensions, which is past the limit of {MAX_RANK}")
    number = ELEMENTS.get(_without_dialect(_get(element, "#", str)).removeprefix("t_"), _UNKNOWN_ELEMENT)
    return Type("tensor" if kind == "t_dtensor" else "array", number, tuple(dims), len(lod) if type(lod) is list else 0)


def _attributes(op: Any, key: str, only: str | None = None) -> dict[str, Any]:
    named = {_get(given, "N", str): given for given in _get(op, key, list, [])}
    return {name: _attribute(_get(given, "AT", dict)) for name, given in named.items() if only in (None, name)}


def _attribute(given: Any, is_member: bool = False) -> Any:
    """Returns a number, a string or a list of them, with a dtype as Paddle 2's number. Anything else gives None."""
    kind, data = _without_dialect(_get(given, "#", str)), given.get("D")
    if "VD" in given:
        return _SPECIAL_FLOATS.get(_get(given, "VD", str))
    if kind == "a_array" and not is_member:
        return [_attribute(item, True) for item in _get(given, "D", list)]
    if kind == "a_intarray":
        return _integers(data, "an attribute")
    if kind == "a_dtype":
        name = _get(given, "D", str)
        return -1 if name.startswith("Undefined") else ELEMENTS.get(name, _UNKNOWN_ELEMENT)
    if kind == "a_scalar" and type(data) is list and len(data) == 2:  # its dtype, and its value
        data = data[1]
    if type(data) is int:
        return float(data) if _integers([data], "an attribute") and kind in ("a_f32", "a_f64") else data
    return data if type(data) in (bool, float, str) else None
