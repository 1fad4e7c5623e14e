"""What a Net has written so far, and the changes to it. A change that fails is taken back."""

import contextlib
import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, Protocol

from blobflow.builder import calls
from blobflow.builder.blob import Blob, BlobOwner
from blobflow.builder.protos import DeclaredFields, handle_var, set_device
from blobflow.proto import NetDef, OpDef, VarDef
from blobflow.proto.errors import NetError, raise_all
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.compile.passes.resolve import analyse_shapes, resolve_node
from blobflow.runtime.ir.spec import UNKNOWN, Kind, Spec
from blobflow.runtime.op.arguments import ArgumentError
from blobflow.runtime.system.sandbox import PathSandbox


class Draft:
    def __init__(self, net: BlobOwner, name: str, device: str | None, folder: PathSandbox) -> None:
        self._net, self.name, self.device, self.folder = net, name, device, folder
        self.ops: list[OpDef] = []
        self.blobs: dict[str, Blob] = {}
        self.vars: dict[str, VarDef] = {}
        self.inputs: dict[str, Spec] = {}
        self.outputs: dict[str, None] = {}
        self._copies: dict[str, dict[str, Blob]] = {}  # for a blob, those with the same value, by their device
        self._unread_copies: dict[str, int] = {}  # the index of each one's operator
        self._undone: set[int] = set()  # of those, the ones that were only taken back, as in `x.gpu().cpu()`
        self._proto: NetDef | None = None
        self.trainable: list[str] = []
        self.init = NetDef(name=f"{name}_init")

    def to_proto(self) -> NetDef:
        if self._proto is None:
            proto = self._empty()
            proto.op.extend(op for index, op in enumerate(self.ops) if index not in self._undone)
            proto.var.extend(self.vars.values())
            proto.external_input.extend(self.inputs)
            proto.external_output.extend(self.outputs)
            self._proto = proto
        return self._proto

    @contextlib.contextmanager
    def change(self, what: str = "") -> Iterator[None]:
        """Takes back what a failing call has added. Whatever alters an earlier blob comes after the last check."""
        tables: list[dict[str, Any]] = [self.blobs, self.vars, self.inputs]
        count, sizes, proto = len(self.ops), list(map(len, tables)), self._proto
        try:
            with calls.errors_at(f'net "{self.name}", {what}') if what else contextlib.nullcontext():
                yield
            self._proto = None
        except BaseException:
            del self.ops[count:]
            for table, size in zip(tables, sizes, strict=True):
                while len(table) > size:
                    table.popitem()
            self._proto = proto
            raise

    @contextlib.contextmanager
    def large_change(self) -> Iterator[None]:
        """Like `change`, for calls that may alter earlier blobs and operators. It takes time to set up."""
        tables = {name: held.copy() for name, held in vars(self).items() if isinstance(held, list | dict | set)}
        blobs = [(blob, dict(vars(blob))) for blob in self.blobs.values()]
        copies = [(group, dict(group)) for group in self._copies.values()]
        proto, fills = self._proto, len(self.init.op)
        try:
            yield
        except BaseException:
            vars(self).update(tables, _proto=proto)
            for table, before in [*((vars(blob), fields) for blob, fields in blobs), *copies]:
                table.clear()
                table.update(before)
            del self.init.op[fills:]
            raise

    def unused(self, stem: str, also_taken: Container[str] = ()) -> str:
        numbered = (f"{stem}_{number}" for number in itertools.count(len(self.ops)))
        return next(x for x in itertools.chain([stem], numbered) if x not in self.blobs and x not in also_taken)

    def check_free(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise ArgumentError(f"{name!r:.60} is not a name for a blob")
        if name in self.blobs:
            raise NetError(f'there already is a blob "{name}"', f'to overwrite it, give outputs=net["{name}"]')

    def declare(self, name: str, kind: Kind, fields: DeclaredFields) -> None:
        if name in self.blobs:
            raise NetError(f'"{name}" is overwritten here, and only a new blob can be declared')
        self.vars[name] = handle_var(name, kind, fields)

    def append(self, op: OpDef) -> list[Blob]:
        """Checks the operator as a net of its own, so that the cost does not grow with what came before."""
        alone = self._empty()
        alone.op.append(op)
        declared = (self.vars[name] for name in dict.fromkeys([*op.input, *op.output]) if name in self.vars)
        alone.var.extend(var for var in declared if var.field)  # the others are already in their blobs' specs
        graph = Graph(alone, self.folder).checked()
        (node,) = graph.nodes
        read = [self.blobs.get(graph.names[value]) for value in node.inputs]
        placement = resolve_node(graph, node, [blob.spec if blob else None for blob in read], None)
        if node.op.needs_rows == "always":
            self._check_rows(op)
        self.ops.append(op)
        for blob in filter(None, read):
            self.mark_read(blob)
        written = zip(node.outputs, placement.outputs, strict=True)
        blobs = {graph.names[value]: self.write(graph.names[value], spec) for value, spec in written}
        for name, port in zip(op.output, node.output_ports, strict=True):
            blobs[name].host_only = (node.op.host_only or port.host) and blobs[name].device == "cpu"
        return [blobs[name] for name in op.output]

    def mark_read(self, blob: Blob) -> None:
        self._undone.discard(self._unread_copies.pop(blob, -1))

    def write(self, name: str, spec: Spec) -> Blob:
        if name not in self.blobs:
            self.blobs[name] = Blob(name, self._net, spec)
        blob = self.blobs[name]
        self.mark_read(blob)
        copies = self._copies.pop(name, {})  # they hold its old value
        for device in [device for device, copy in copies.items() if copy is blob]:
            del copies[device]
        blob.spec = spec
        return blob

    def _empty(self) -> NetDef:
        proto = NetDef(name=self.name)
        if self.device:
            set_device(proto.device_option, self.device)
        return proto

    def _check_rows(self, op: OpDef) -> None:
        """Which records a value's rows are is the one question that takes the whole net to answer."""
        whole = self._empty()
        whole.op.extend([*self.ops, op])
        whole.var.extend(self.vars.values())
        graph = Graph(whole, self.folder)
        raise_all(analyse_shapes(graph, dict.fromkeys(graph.inputs, UNKNOWN) | self.inputs, None).errors)

    def copy_on(self, blob: Blob, device: str) -> Blob | None:
        """The blob that already has this one's value on a device."""
        found = (self._copies.get(blob) or {blob.device: blob}).get(device)
        if found is not None and found is not blob and blob in self._unread_copies:
            self._undone.add(self._unread_copies[blob])
            self._proto = None
        return found

    def note_copy(self, blob: Blob, copy: Blob, device: str) -> None:
        """The last operator has copied the blob to a device."""
        copies = self._copies.get(blob) or {blob.device: blob}
        copies[device] = copy
        self._copies[blob] = self._copies[copy] = copies
        self._unread_copies[copy] = len(self.ops) - 1

    def as_written(self) -> NetDef:
        """With every operator, also the copies that `to_proto` leaves out."""
        proto = NetDef()
        proto.CopyFrom(self.to_proto())
        del proto.op[:]
        proto.op.extend(self.ops)
        return proto

    def revise(self, ops: Sequence[OpDef], positions: Sequence[int], specs: Mapping[str, Spec]) -> None:
        """Replaces the operators by checked ones that leave the old blobs alone. `positions` finds the old ones."""
        self.ops[:] = ops
        self._undone = {positions[index] for index in self._undone}
        self._unread_copies = {blob: positions[index] for blob, index in self._unread_copies.items()}
        for name in (name for op in ops for name in op.output if name not in self.blobs):
            self.write(name, specs[name])
        self._proto = None


class Builder(BlobOwner, Protocol):
    """What the functions that add operators and models need of a Net."""

    draft: Draft

    def __getitem__(self, name: str) -> Blob: ...

    def __contains__(self, name: str) -> bool: ...

    def append(self, op: OpDef) -> list[Blob]: ...

    def constant(self, value: Any, *, device: object = None) -> Blob: ...

    def param(self, name: str, *, init: Any = None, trainable: bool = True) -> Blob: ...
