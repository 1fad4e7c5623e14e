"""Turns a saved program into a net with declarations, and reads its weights."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from blobflow.importers.imported_model import MOST_TYPES, ImportedModel, chosen_inputs, claimed_example, with_uses
from blobflow.importers.paddle import reading, translations  # noqa: F401 (the rules)
from blobflow.importers.paddle.finding import GENERIC_STEMS, PaddleFiles, refuse_json
from blobflow.importers.paddle.rules import RULES, NotTranslated, Rule
from blobflow.importers.paddle.variables import is_saved, variable_spec
from blobflow.importers.paddle.weights import read_weights
from blobflow.importers.paddle.writer import NetWriter
from blobflow.proto.errors import DataError, Error, NetError, listed, raise_all, within
from blobflow.proto.files import read_message
from blobflow.proto.limits import check_operator_count
from blobflow.proto.paddle_pb2 import OpDesc, ProgramDesc
from blobflow.proto.tensors import DATA_TYPES
from blobflow.runtime.ir.dims import is_concrete
from blobflow.runtime.ir.spec import UNKNOWN, Kind


def import_paddle(files: PaddleFiles, inputs: Sequence[str] | None) -> ImportedModel:
    translation = _Translation(files.program, _read_program(files.program))
    net = translation.net
    saved = {name: net.weights.get(name) for name, variable in net.variables.items() if is_saved(variable)}
    weights = read_weights(files, saved)
    examples = translation.examples
    for name in chosen_inputs(inputs or (), net.net.external_input):
        examples.setdefault(name, None)
    params = {name: value for name, value in weights.items() if name not in examples}
    return ImportedModel(net.net, params, examples, list(net.net.external_output), files.program.parent.absolute())


def _read_program(path: Path) -> ProgramDesc:
    refuse_json(path)
    try:
        program = ProgramDesc.FromString(read_message(path))
    except DecodeError:
        raise DataError(f"{path} is cut short, damaged or not a Paddle program") from None
    if not program.blocks or not program.blocks[0].ops:
        raise DataError(f"{path} has no operators: it is empty, cut short or not a Paddle program")
    with within(path):
        check_operator_count(sum(len(block.ops) for block in program.blocks))
    if not all(isinstance(name, str) for block in program.blocks for name in _names(block)):
        raise DataError(f"{path} is damaged: it has a name that is not UTF-8")
    return program


def _names(block: Any) -> list[Any]:
    slots = [slot for op in block.ops for slot in (*op.inputs, *op.outputs)]
    return [
        *(variable.name for variable in block.vars),
        *(name for op in block.ops for name in (op.type, *(attribute.name for attribute in op.attrs))),
        *(name for slot in slots for name in (slot.parameter, *slot.arguments)),
    ]


def _variables(slots: Sequence[OpDesc.Var]) -> list[str]:
    return [name for slot in slots for name in slot.arguments]


class _Unsupported:
    """What a program uses and blobflow lacks, grouped by the operators' type."""

    def __init__(self) -> None:
        self._uses = Counter[str]()
        self._features: dict[str, dict[str, str]] = defaultdict(dict)

    def add(self, kind: str, features: Sequence[str] = ()) -> None:
        """Records an unsupported operator. Without `features`, such as "fuse_relu=True", its whole type is."""
        self._uses[kind] += 1
        for feature in features:  # an attribute is shown with the first of its values
            self._features[kind].setdefault(feature.partition("=")[0], feature)

    def lines(self) -> list[str]:
        """One line for the types that have no rule, and one for each type whose rule falls short."""
        names = {kind: with_uses(kind, uses) for kind, uses in sorted(self._uses.items())}
        missing = [name for kind, name in names.items() if kind not in self._features]
        partial = [f"{names[kind]} with {listed(self._features[kind].values(), 4)}" for kind in sorted(self._features)]
        return [listed(missing, MOST_TYPES), *partial] if missing else partial


class _Translation:
    """Translates a program's operators. It continues past failures, so that one error lists them all."""

    def __init__(self, path: Path, program: ProgramDesc) -> None:
        block = program.blocks[0]
        name = path.absolute().parent.name if path.stem in GENERIC_STEMS else path.stem
        variables = {variable.name: variable for variable in block.vars}
        self.net = NetWriter(name.encode(errors="replace").decode(), variables, _names(block), program.version.version)
        self._path, self._mistakes = path, list[Error]()
        self._unsupported = _Unsupported()
        self._failed: set[str] = set()  # variables that would only repeat an earlier error
        self._columns: dict[str, dict[int, str]] = {"feed": {}, "fetch": {}}
        self._last_write = {name: index for index, op in enumerate(block.ops) for name in _variables(op.outputs)}
        ends = {"feed": Rule(self._feed, frozenset("X"), False), "fetch": Rule(self._fetch, frozenset(["Out"]), False)}
        self._rules = RULES | ends
        for self._index, op in enumerate(block.ops):
            self._add(op)
        for op in (op for nested in program.blocks[1:] for op in nested.ops if op.type not in self._rules):
            self._unsupported.add(op.type)
        self._raise_errors()
        feeds, fetches = ([names[col] for col in sorted(names)] for names in self._columns.values())
        self.examples = {name: self._declare(name) for name in feeds}
        for name, spec in self.net.weights.items():  # so that the net can be checked without its weights
            self.net.net.var.add(
                name=name, dtype=DATA_TYPES[spec.dtype], dims=spec.shape if is_concrete(spec.shape) else ()
            )
        self.net.net.external_input.extend([*feeds, *self.net.weights])
        self.net.net.external_output.extend(fetches)

    def _add(self, op: OpDesc) -> None:
        net, outputs = self.net, _variables(op.outputs)
        net.stem = next(iter(outputs), op.type)
        try:
            if op.type not in self._rules:
                self._unsupported.add(op.type)
            elif self._translate(self._rules[op.type], op):
                return
        except NotTranslated as error:
            self._unsupported.add(op.type, [error.message])
        except Error as error:
            error.place = f"{self._path}, op {self._index} ({op.type})"
            if self._failed.isdisjoint(_variables(op.inputs)):
                self._mistakes.append(error)
        self._failed.update(outputs)
        for name in outputs:  # declared Specs let the translation continue with later operators
            net.specs[name] = UNKNOWN
            self._assume_declared(name)

    def _translate(self, rule: Rule, op: OpDesc) -> bool:
        net = self.net
        keywords, unsupported = rule.bind(op)
        if unsupported:
            self._unsupported.add(op.type, unsupported)
            return False
        inputs = [name for slot in op.inputs if slot.parameter in keywords for name in slot.arguments]
        if not self._failed.isdisjoint(inputs):
            self._failed.update(_variables(op.outputs))
            if any(net.specs.get(name) is UNKNOWN for name in inputs):
                return False
        if rule.keeps_lod and net.spec(keywords["X"]).lod_level:
            self._keeping_lod(rule, keywords)
        else:
            rule.function(net, **keywords)
        for name in _variables(op.outputs):
            if name in net.specs and net.specs[name].kind is Kind.TENSOR and net.specs[name].shape is None:
                self._assume_declared(name)
        return True

    def _keeping_lod(self, rule: Rule, keywords: dict[str, Any]) -> None:
        net, source, output = self.net, keywords["X"], keywords["Out"]
        levels = net.spec(source).lod_level
        if source == output:
            source = net.op("Copy", [source])
        rule.function(net, **keywords)
        if net.spec(output).lod_level != levels:
            net.op("CopyLoD", [output, source], output)

    def _assume_declared(self, name: str) -> None:
        """Takes the rank from the program where inference cannot tell it."""
        try:
            spec = variable_spec(self.net.variables[name])
        except (KeyError, Error):
            return
        self.net.specs[name] = spec.but(shape=(None,) * len(spec.shape), dtype=self.net.specs[name].dtype or spec.dtype)

    def _feed(self, net: NetWriter, Out: str, *, col: int) -> None:
        if Out not in net.variables or Out in net.specs:
            raise NetError(f'"{Out}" is not declared, or has a value already')
        spec = variable_spec(net.variables[Out])
        if not net.variables[Out].need_check_feed:
            spec, net.unchecked[Out] = spec.but(shape=(None,) * len(spec.shape)), frozenset([Out])
        net.specs[Out] = spec
        self._number("feed", col, Out)

    def _fetch(self, net: NetWriter, X: str, *, col: int) -> None:
        net.spec(X)
        # Outputs are fetched by name after the run, so a blob that is fetched twice or overwritten needs a copy.
        if X in self._columns["fetch"].values() or self._last_write.get(X, -1) > self._index:
            X = net.op("Copy", [X], net.fresh(X))
        self._number("fetch", col, X)

    def _number(self, kind: str, col: int, name: str) -> None:
        if self._columns[kind].setdefault(col, name) != name:
            raise NetError(f'"{name}" and "{self._columns[kind][col]}" both have col {col}')

    def _declare(self, name: str) -> tuple[int, ...] | None:
        """Declares a feed. If Paddle does not check its shape, the declared shape is returned as an example only."""
        variable = self.net.variables[name]
        spec, checked = variable_spec(variable), variable.need_check_feed
        dims = [-1 if size is None or not checked else size for size in spec.shape]
        self.net.net.var.add(
            name=name,
            dtype=DATA_TYPES[spec.dtype],
            dims=dims if checked or name in self.net.relied_on else (),
            lod_level=spec.lod_level or None,
        )
        return None if checked else claimed_example(variable.type.lod_tensor.tensor.dims)

    def _raise_errors(self) -> None:
        if lines := self._unsupported.lines():
            error = NetError(f"{self._path} uses operators or attributes that blobflow does not support:")
            error.details = lines
            self._mistakes.insert(0, error)
        raise_all(self._mistakes)
