"""Converts a parsed Paddle 3 program to a ProgramDesc.

Each value becomes a variable, and a vector of values a list of them. An in-place operator's result is its operand's
variable. The parameters and results of `if` and `while` are passed by assigning to variables, as Paddle 2 does.
"""

import math
import struct
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from blobflow.importers.paddle.attributes import BLOCK, VARS, as_attribute
from blobflow.importers.paddle.pir.parsing import ELEMENTS, NO_VALUE, Block, Operation, Type, malformed
from blobflow.importers.paddle.pir.signatures import Signature, overwritten_operand, signatures
from blobflow.importers.paddle.rules import OWN_TYPE, USER_RULES, find_rule
from blobflow.importers.paddle.translations.operands import PADDLE_3, PADDLE_3_1
from blobflow.importers.paddle.variables import LOD_TENSOR, RAW, TENSOR_ARRAY
from blobflow.proto.errors import NetError, counted
from blobflow.proto.limits import MAX_OPERATORS, check_operator_count
from blobflow.proto.paddle_pb2 import BlockDesc, OpDesc, ProgramDesc
from blobflow.proto.tensors import MAX_RANK

_MAX_OPERANDS = 10 * MAX_OPERATORS  # in all. A short file could use one long vector many times
_WITHOUT_EFFECT = ("place", "struct_name", "stop_gradient", "chunk_id")
_MARKERS = ("shadow_output", "set_parameter", "share_var", "nop")  # they name values, and compute nothing
_FLOATS = {ELEMENTS[name] for name in ("f16", "bf16", "f32", "f64")}
_VALUE_LISTS = {"bool": "bool_values", "f64": "fp64_values", "i32": "int32_values", "i64": "int64_values"}


@dataclass
class _Value:
    names: list[str]  # of its variables
    type: Type
    constant: Any = None  # a number or a list of them
    maker: OpDesc | None = None  # a constant's operator, until some operator reads it as a tensor
    block: BlockDesc | None = None  # where that belongs


def as_program_desc(block: Block, version: int) -> ProgramDesc:
    try:
        return _Conversion(block, version).program
    except UnicodeError:
        raise malformed("it has a name that is not UTF-8") from None


def _all_ops(block: Block) -> Iterator[Operation]:
    for op in block.ops:
        yield op
        for inner in op.blocks:
            yield from _all_ops(inner)


def _given_name(op: Operation) -> str | None:
    """Returns the name that the file gives to a feed, a fetch or a weight."""
    if op.type not in ("parameter", "data", "feed", "fetch"):
        return None
    name = op.attributes.get("parameter_name" if op.type == "parameter" else "name")
    if not (isinstance(name, str) and name):
        raise malformed(f"a {op.type} has no name")
    return name


def _number(value: Any, element: Any) -> Any:
    """Converts the value of `full`, which is stored as a double, to its tensor's type."""
    if not isinstance(value, int | float):
        raise malformed("the value of a constant is not a number")
    if element == ELEMENTS["f32"] and abs(value) < 3.4e38:
        return struct.unpack("f", struct.pack("f", value))[0]
    if element in _FLOATS or not math.isfinite(value):
        return float(value)
    return bool(value) if element == ELEMENTS["bool"] else max(-(2**63), min(int(value), 2**63 - 1))


def _whole(value: Any) -> Any:
    """Paddle 3 passes some counts as floats. A rule that takes a float also takes an integer."""
    return int(value) if isinstance(value, float) and value.is_integer() and 0 < abs(value) < 2**31 else value


class _Conversion:
    def __init__(self, top: Block, version: int) -> None:
        self._signatures = signatures()
        release = PADDLE_3 if version < 2 else PADDLE_3_1  # the first that wrote this version of the format
        self.program = ProgramDesc(version={"version": release})
        ops = list(_all_ops(top))
        self._taken = {"feed", "fetch", *filter(None, map(_given_name, ops))}
        self._named: dict[str, _Value] = {}
        self._mutable = {op.operands[at] for op in ops if (at := self._overwrites(op)) is not None}
        self._values = ChainMap[int, _Value]()
        self._operands = self._ops = self._feeds = 0
        self._desc = self.program.blocks.add(idx=0, parent_idx=-1)
        self._own_type = ""
        for op in top.ops:
            self._convert(op)

    @staticmethod
    def _overwrites(op: Operation) -> int | None:
        at = overwritten_operand(op.type)
        return at if at is not None and at < len(op.operands) and op.operands[at] != NO_VALUE else None

    def _variable(self, stem: str, type: Type, name: str | None = None, **flags: bool) -> str:
        if name is None:
            name = stem if stem not in self._taken else f"{stem}@{len(self._taken)}"
            while name in self._taken:
                name += "@"
            self._taken.add(name)
        kind = {"tensor": LOD_TENSOR, "array": TENSOR_ARRAY}.get(type.kind, RAW)
        described = {"tensor": {"data_type": type.element, "dims": type.dims}, "lod_level": type.lod_level}
        self._desc.vars.add(name=name, type={"type": kind, "lod_tensor": described}, **flags)
        return name

    def _define(self, number: int, value: _Value) -> _Value:
        if number in self._values:
            raise malformed(f"value {number} is written twice")
        if number != NO_VALUE:
            self._values[number] = value
        return value

    def _result(self, op: Operation, number: int, type: Type) -> _Value:
        stem = f"{op.type.rstrip('_')[:40]}_{number}"
        if type.kind == "vector":
            names = [self._variable(f"{stem}.{at}", member) for at, member in enumerate(type.members)]
        else:
            names = [] if number == NO_VALUE else [self._variable(stem, type)]
        return self._define(number, _Value(names, type))

    def _value(self, number: int) -> _Value:
        if number == NO_VALUE:
            return _Value([], Type())
        if number not in self._values:
            raise malformed(f"{self._own_type} reads value {number}, which no earlier operator of its block gives")
        return self._values[number]

    def _read(self, number: int) -> list[str]:
        """Returns a value's variables, for an operator that reads them."""
        value = self._value(number)
        if value.maker is not None and value.block is not None:
            value.block.ops.append(value.maker)  # an operator with blocks is added after them, so this comes first
            value.maker = None
        self._operands += len(value.names)
        if self._operands > _MAX_OPERANDS:
            raise NetError(f"its operators have more operands than the limit of {_MAX_OPERANDS:,}")
        return value.names

    def _one(self, number: int) -> str:
        if len(names := self._read(number)) != 1:
            raise malformed(f"{self._own_type} needs one tensor as value {number}")
        return names[0]

    def _op(
        self, type: str, inputs: Mapping[str, Sequence[str]], outputs: Mapping[str, Sequence[str]], /, **attributes: Any
    ) -> OpDesc:
        self._ops += 1
        check_operator_count(self._ops)
        op = OpDesc(type=type)
        for slots, given in ((op.inputs, inputs), (op.outputs, outputs)):
            for slot, names in given.items():
                slots.add(parameter=slot, arguments=names)
        for name, value in (attributes | {OWN_TYPE: self._own_type}).items():
            if name not in _WITHOUT_EFFECT:
                op.attrs.append(value if isinstance(value, OpDesc.Attr) else as_attribute(name, value))
        return op

    def _assign(self, sources: Sequence[str], targets: Sequence[str]) -> None:
        """Assigns all at once, so a target may also be a source."""
        if len(sources) != len(targets):
            raise malformed(f"{self._own_type} gives {counted(len(sources), 'value')}, but needs {len(targets)}")
        pairs = [(source, target) for source, target in zip(sources, targets, strict=True) if source != target]
        overwritten = {target for _, target in pairs}
        held = {source: self._variable(source, Type()) for source, _ in pairs if source in overwritten}
        for source, target in (*held.items(), *((held.get(source, source), target) for source, target in pairs)):
            self._desc.ops.append(self._op("assign", {"X": [source]}, {"Out": [target]}))

    def _convert(self, op: Operation) -> None:
        self._own_type, name = op.type, _given_name(op)
        if name is not None:
            self._end(op, name)
        elif op.type in _MARKERS:
            pass
        elif op.is_builtin and op.type in ("combine", "split", "slice"):
            self._regroup(op)
        elif op.type in ("if", "while") and op.blocks and op.operands:
            (self._if if op.type == "if" else self._while)(op)
        elif op.type == "pylayer" and op.blocks:
            self._inline(op)
        elif op.type.rstrip("_") in ("full", "full_int_array", "assign_value"):
            self._constant(op)
        else:
            self._plain(op)

    def _end(self, op: Operation, name: str) -> None:
        """Converts a fetch, a feed or a weight."""
        if self._desc.idx and op.type != "parameter":
            raise malformed(f"a nested block has a {op.type}")
        if op.type == "fetch":
            source = self._one(op.operands[0] if op.operands else NO_VALUE)
            if source != name:  # a feed or a weight may have that name
                type = self._value(op.operands[0]).type
                name = self._variable(name, type, None if name in self._named else name)
                self._named[name] = _Value([name], type)
                self._assign([source], [name])
            self._desc.ops.append(self._op("fetch", {"X": [name]}, {"Out": ["fetch"]}, col=op.attributes.get("col")))
            return
        if len(op.results) != 1 or (name in self._named and op.type != "parameter"):
            raise malformed(f'the {op.type} "{name}" has no single result, or its name is taken')
        (number, type), is_weight = op.results[0], op.type == "parameter" or bool(op.persistable)
        if name not in self._named:
            is_saved = is_weight and op.persistable is not False and not name.endswith("__non_persistable")
            self._variable(name, type, name, persistable=is_saved, need_check_feed=True)
            self._named[name] = _Value([name], type)
        self._define(number, self._named[name])
        if not is_weight:
            col, self._feeds = op.attributes.get("col", self._feeds), self._feeds + 1
            self._desc.ops.append(self._op("feed", {"X": ["feed"]}, {"Out": [name]}, col=col))

    def _regroup(self, op: Operation) -> None:
        """Converts `combine`, which makes a vector, or `split` or `slice`, which take one apart."""
        names = [name for number in op.operands for name in self._read(number)]
        groups = [names] if op.type == "combine" else [[name] for name in names]
        if op.type == "slice":
            index = op.attributes.get("index")
            groups = groups[index : index + 1] if isinstance(index, int) and index >= 0 else []
        if len(groups) != len(op.results):
            raise malformed(f"{op.type} has {counted(len(op.results), 'result')}, but gives {len(groups)}")
        for group, (number, type) in zip(groups, op.results, strict=True):
            self._define(number, _Value(group, type))

    def _outputs(self, op: Operation) -> Iterator[_Value]:
        at = self._overwrites(op)
        for position, (number, type) in enumerate(op.results):
            if position or at is None:
                yield self._result(op, number, type)
            else:
                yield self._define(number, _Value(self._read(op.operands[at]), type))

    def _constant(self, op: Operation) -> None:
        """Converts an operator that makes a constant. It is left out if all its readers take it as an attribute."""
        if len(op.results) != 1:
            raise malformed(f"{op.type} needs one result")
        (value,), attributes = self._outputs(op), dict(op.attributes)
        element = attributes["dtype"] = value.type.element
        if op.type.rstrip("_") == "full":
            number = _number(attributes.pop("value", None), element)
            text = repr(number if isinstance(number, float) else int(number))
            maker = self._op("fill_constant", {}, {"Out": value.names}, **attributes | {"str_value": text})
            value.constant = number if attributes.get("shape") in ([], [1]) else None
        else:
            items = attributes.pop("value", attributes.pop("values", None))
            if not isinstance(items, list):
                raise malformed(f"{op.type} has no list of values")
            numbers = [_number(item, element) for item in items]
            key = next((key for name, key in _VALUE_LISTS.items() if ELEMENTS[name] == element), None)
            listed = {key or ("fp32_values" if element in _FLOATS else "int32_values"): numbers}
            maker = self._op("assign_value", {}, {"Out": value.names}, **{"shape": [len(items)]} | attributes | listed)
            value.constant = numbers if op.type == "full_int_array" else None
        if op.operands or op.results[0][0] in self._mutable or value.constant is None:
            value.constant = None
            self._desc.ops.append(maker)
        else:
            value.maker, value.block = maker, self._desc

    def _signature(self, op: Operation) -> Signature:
        name = op.type.removesuffix("_")
        listed = self._signatures.get(name)
        rule = None if listed and listed.type == name else find_rule(name)
        if rule and name in USER_RULES:  # its slots are taken in order
            return Signature(name, rule.slots[: len(op.operands)], rule.slots[len(op.operands) :])
        # An unsupported operator keeps all its results, so that their readers report nothing further.
        others = [] if rule else [f"#{at}" for at in range(1, len(op.results))]
        return listed or Signature(name, ("X", "Y"), ("Out", *others))

    def _plain(self, op: Operation) -> None:
        signature, attributes, inputs = self._signature(op), dict(op.attributes), dict[str, Sequence[str]]()
        for at, number in enumerate(op.operands):
            role, value = signature.operands[at] if at < len(signature.operands) else f"#{at}", self._value(number)
            name, tensor_slot, list_slot, *_ = *role.removeprefix("@").split(":"), "", ""
            if role == "_" or number == NO_VALUE:
                continue
            if not role.startswith("@"):
                inputs[role] = self._read(number)
            elif value.constant is not None:
                attributes[name] = _whole(value.constant)
            elif list_slot and (value.type.kind == "vector" or not tensor_slot):
                inputs[list_slot] = self._elements(number)
            elif tensor_slot:
                inputs[tensor_slot] = self._joined(number)
            else:
                attributes[name] = OpDesc.Attr(type=VARS, vars_name=self._read(number))
        results = list(self._outputs(op))
        attributes = signature.changed(attributes, results[0].type.element if results else -1)
        for name, attribute in attributes.items():
            if isinstance(attribute, OpDesc.Attr):
                attribute.name = name
        outputs = {slot: value.names for slot, value in zip(signature.results, results, strict=False) if slot != "_"}
        self._desc.ops.append(self._op(signature.type, inputs, outputs, **attributes))

    def _elements(self, number: int) -> Sequence[str]:
        """Returns a tensor of one element for each number in a value."""
        value, names = self._value(number), self._read(number)
        count = math.prod(value.type.dims)
        if len(names) != 1 or not 1 < count <= 2 * MAX_RANK:
            return names
        parts = [self._variable(names[0], Type("tensor", value.type.element, (1,))) for _ in range(count)]
        self._desc.ops.append(self._op("split", {"X": names}, {"Out": parts}, num=count))
        return parts

    def _joined(self, number: int) -> Sequence[str]:
        """Returns a value as one tensor."""
        value, names = self._value(number), self._read(number)
        if value.type.kind != "vector":
            return names
        joined = [self._variable("joined", Type())]
        self._desc.ops.append(self._op("join_numbers", {"X": names}, {"Out": joined}))
        return joined

    def _body(self, block: Block, targets: Sequence[str]) -> None:
        owner, has_yield = self._own_type, bool(block.ops) and block.ops[-1].type == "yield"
        for op in block.ops[: len(block.ops) - has_yield]:
            self._convert(op)
        self._own_type = owner
        self._assign(list(map(self._one, block.ops[-1].operands if has_yield else ())), targets)

    def _block(self, name: str, block: Block, parameters: Sequence[_Value], targets: Sequence[str]) -> OpDesc.Attr:
        """Converts a nested block that assigns what it yields to `targets`, and returns the attribute that names it."""
        outer = self._desc, self._values
        if len(block.parameters) != len(parameters):
            raise malformed(f"a block of {self._own_type} has {counted(len(block.parameters), 'argument')}")
        self._desc = self.program.blocks.add(idx=len(self.program.blocks), parent_idx=self._desc.idx)
        self._values, index = self._values.new_child(), self._desc.idx
        for (number, _), value in zip(block.parameters, parameters, strict=True):
            self._define(number, value)
        self._body(block, targets)
        self._desc, self._values = outer
        return OpDesc.Attr(name=name, type=BLOCK, block_idx=index)

    def _if(self, op: Operation) -> None:
        condition = self._one(op.operands[0])
        names = [name for value in self._outputs(op) for name in value.names]
        roles = zip(("sub_block", "else_block"), op.blocks, strict=False)
        blocks = {role: self._block(role, block, (), names) for role, block in roles}
        slots = {"Cond": [condition]}, {"Out": names}
        self._desc.ops.append(self._op("conditional_block", *slots, is_scalar_condition=True, **blocks))

    def _inline(self, op: Operation) -> None:
        """Converts a layer with its own gradient, whose forward block is all that runs."""
        block = op.blocks[0]
        for (number, _), operand in zip(block.parameters, op.operands, strict=False):
            self._define(number, self._value(operand))
        self._body(block, [name for value in self._outputs(op) for name in value.names])

    def _while(self, op: Operation) -> None:
        results = list(self._outputs(op))
        condition = self._variable("while_condition", self._value(op.operands[0]).type)
        names = [condition, *(name for value in results for name in value.names)]
        self._assign(list(map(self._one, op.operands)), names)
        block = self._block("sub_block", op.blocks[0], results, names)
        self._desc.ops.append(self._op("while", {"Condition": [condition]}, {"Out": names}, sub_block=block))
