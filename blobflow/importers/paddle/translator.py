"""Translates a program, block by block, into a net with declarations."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

from blobflow.importers.imported_model import claimed_example
from blobflow.importers.paddle import translations  # noqa: F401 (the rules)
from blobflow.importers.paddle.attributes import BLOCK, BLOCKS
from blobflow.importers.paddle.blocks import access, names_in, ops_within, variables_in
from blobflow.importers.paddle.finding import GENERIC_STEMS
from blobflow.importers.paddle.rules import ARRAY_RULES, COMPLEX_RULES, OWN_TYPE, NotTranslated, Rule, find_rule
from blobflow.importers.paddle.variables import variable_spec
from blobflow.importers.paddle.writer import NetWriter
from blobflow.importers.pruning import check_outputs, needed_by
from blobflow.importers.writing.control_flow import branch, loop
from blobflow.importers.writing.failures import Abandoned, Failures
from blobflow.proto.errors import Error, NetError
from blobflow.proto.paddle_pb2 import OpDesc, ProgramDesc
from blobflow.proto.tensors import DATA_TYPES
from blobflow.runtime.ir.dims import is_concrete
from blobflow.runtime.ir.spec import UNKNOWN, Kind


def _own_type(op: OpDesc) -> str:
    return next((str(attribute.s) for attribute in op.attrs if attribute.name == OWN_TYPE), op.type)


class Translator:
    """Translates the operators that `outputs` need, or all. It continues past failures, so one error lists them all."""

    def __init__(self, path: Path, program: ProgramDesc, outputs: Sequence[str] | None) -> None:
        ops = program.blocks[0].ops
        name = path.absolute().parent.name if path.stem in GENERIC_STEMS else path.stem
        variables = {variable.name: variable for block in reversed(program.blocks) for variable in block.vars}
        self.net = NetWriter(
            name.encode(errors="replace").decode(), variables, names_in(program), program.version.version
        )
        self._program, self._found = program, Failures(path, sum(len(block.ops) for block in program.blocks))
        self._failed: set[str] = set()  # variables that would only repeat an earlier error
        self._failures = 0
        self._last_good: list[str] = []  # what the first operator that failed reads
        self._columns: dict[str, dict[int, str]] = {"feed": {}, "fetch": {}}
        self._last_write = {name: index for index, op in enumerate(ops) for name in variables_in(op.outputs)}
        self._ends = {"feed": Rule(self._feed, frozenset("X")), "fetch": Rule(self._fetch, frozenset(["Out"]))}
        scopes = frozenset(["Scope", "StepScopes", "skip_eager_deletion_vars"])
        self._control = dict.fromkeys(("conditional_block", "conditional_block_infer"), Rule(self._branch, scopes))
        self._control["while"] = Rule(self._loop, scopes)
        self._control["pylayer"] = Rule(self._forward, scopes | {"Input", "Out"})
        for index in range(len(ops)) if outputs is None else self._needed(outputs):
            self._index, op, is_first = index, ops[index], not self._failures
            self._add(op, f"op {index}", self._ends.get(op.type))
            if is_first and self._failures:
                computed = (name for name in variables_in(op.inputs) if name in self.net.specs)
                self._last_good = [name for name in computed if self.net.specs[name].value is None]
        self._found.raise_any(self._last_good, "add a rule with bf.paddle_rule")
        feeds, fetches = ([names[col] for col in sorted(names)] for names in self._columns.values())
        for name in outputs or ():
            self.net.spec(name)
        self.examples = {name: self._declare(name) for name in feeds}
        for name, spec in self.net.weights.items():  # so that the net can be checked without its weights
            self.net.net.var.add(
                name=name, dtype=DATA_TYPES[spec.dtype], dims=spec.shape if is_concrete(spec.shape) else ()
            )
        self.net.net.external_input.extend([*feeds, *self.net.weights])
        self.net.net.external_output.extend(outputs or fetches)

    def _needed(self, outputs: Sequence[str]) -> list[int]:
        ops = self._program.blocks[0].ops
        check_outputs(outputs, {*self._last_write, *filter(self.net.has, self.net.variables)} - {"fetch"})
        needed = set(needed_by(outputs, [access(self._program, op) for op in ops]))
        return [index for index, op in enumerate(ops) if index in needed or op.type == "feed"]

    def _rule_for(self, op: OpDesc) -> Rule | None:
        net = self.net
        reads = variables_in(op.inputs) if op.type in ARRAY_RULES else ()
        if any(net.specs[name].kind is Kind.ARRAY if name in net.specs else net.is_array(name) for name in reads):
            return ARRAY_RULES[op.type]
        return self._control.get(op.type) or find_rule(op.type)

    def _add(self, op: OpDesc, place: str, rule: Rule | None = None) -> None:
        net, outputs, kind = self.net, variables_in(op.outputs), _own_type(op)
        net.stem, net.origin, rule = next(iter(outputs), op.type), kind, rule or self._rule_for(op)
        try:
            if net.complex and not net.complex.isdisjoint(variables_in(op.inputs)):
                if (rule := COMPLEX_RULES.get(op.type)) is None:
                    raise NotTranslated("complex numbers")
            else:
                net.complex.difference_update(outputs)
            if rule is None:
                for lacking in [op, *(inner for inner in ops_within(self._program, op) if not self._rule_for(inner))]:
                    self._found.unsupported(_own_type(lacking))
            elif self._translate(rule, op):
                return
        except Abandoned:
            pass
        except NotTranslated as error:
            self._found.unsupported(kind, [error.message])
        except Error as error:
            if self._failed.isdisjoint(variables_in(op.inputs)):
                self._found.mistake(error, f"{place} ({kind})")
        self._failures += 1
        self._failed.update(outputs)
        for name in outputs:  # declared Specs let the translation continue with later operators
            net.specs[name] = UNKNOWN
            self._assume_declared(name)

    def _translate(self, rule: Rule, op: OpDesc) -> bool:
        net = self.net
        keywords, unsupported = rule.bind(op, net)
        if op.type in self._control and not all(a.type in (BLOCK, BLOCKS) for a in op.attrs if "block" in a.name):
            raise NetError("its block is not given as one")  # so `check_blocks` has not seen it
        if unsupported:
            self._found.unsupported(_own_type(op), unsupported)
            return False
        inputs = [name for slot in op.inputs if slot.parameter in keywords for name in slot.arguments]
        if not self._failed.isdisjoint(inputs):
            self._failed.update(variables_in(op.outputs))
            if any(net.specs.get(name) is UNKNOWN for name in inputs):
                return False
        if op.type == "assign" and keywords["X"] == keywords["Out"]:
            net.spec(keywords["X"])  # a copy would make a loop carry the variable
        elif rule.keeps_lod and net.spec(keywords["X"]).lod_level:
            self._keeping_lod(rule, keywords)
        else:
            rule.function(net, **keywords)
        for name in variables_in(op.outputs):
            if (
                name in net.specs
                and net.specs[name].kind in (Kind.TENSOR, Kind.UNKNOWN)
                and not net.specs[name].is_known
            ):
                self._assume_declared(name)
        return True

    def _block(self, index: int) -> None:
        ops, failures = self._program.blocks[index].ops, self._failures
        self._found.visit(len(ops))
        for at, op in enumerate(ops):
            self._add(op, f"block {index}, op {at}")
        if self._failures > failures:
            raise Abandoned

    def _emitter(self, index: int | None, shared: Sequence[str]) -> Callable[[], None]:
        """Returns a function that translates a block. The arrays that it shares with its parent are made now."""
        for name in filter(self.net.is_array, shared):
            self.net.spec(name)
        return (lambda: None) if index is None else functools.partial(self._block, index)

    def _branch(
        self,
        net: NetWriter,
        Cond: str,
        Input: list[str],
        Out: list[str],
        *,
        sub_block: int,
        else_block: int | None = None,  # of Paddle 3's `if`
        is_scalar_condition: Literal[True],
    ) -> None:
        branch(net, Cond, self._emitter(sub_block, [*Input, *Out]), self._emitter(else_block, ()), dict.fromkeys(Out))

    def _loop(self, net: NetWriter, Condition: str, X: list[str], Out: list[str], *, sub_block: int) -> None:
        loop(net, Condition, self._emitter(sub_block, [*X, *Out]), dict.fromkeys(Out))

    def _forward(self, net: NetWriter, *, blocks: Sequence[int]) -> None:
        """Translates a layer with its own gradient."""
        for index in blocks[:1]:
            self._emitter(index, ())()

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
        return None if checked else claimed_example(variable.type.lod_tensor.tensor.dims) or None
