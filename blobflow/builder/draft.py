"""The mutable state of a Net under construction. Each change is a transaction, which is rolled back if it fails."""

import contextlib
import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, Protocol

from blobflow.builder import calls
from blobflow.builder.blob import Blob, BlobOwner
from blobflow.builder.protos import DeclaredFields, handle_var, set_device, with_ops
from blobflow.proto import NetDef, OpDef, VarDef
from blobflow.proto.errors import NetError, raise_all
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.compile.passes.resolve import analyse_shapes, resolve_node
from blobflow.runtime.ir.spec import UNKNOWN, Kind, Spec
from blobflow.runtime.op.arguments import ArgumentError
from blobflow.runtime.system.sandbox import PathSandbox


class Draft:
    def __init__(self, net: BlobOwner, name: str, device: str | None, sandbox: PathSandbox) -> None:
        self._net, self.name, self.device, self.sandbox = net, name, device, sandbox
        self.ops: list[OpDef] = []
        self.blobs: dict[str, Blob] = {}
        self.vars: dict[str, VarDef] = {}
        self.inputs: dict[str, Spec] = {}
        self.outputs: dict[str, None] = {}
        self._copies: dict[str, dict[str, Blob]] = {}  # for each blob, the blobs with the same value, by device
        self._unread_copies: dict[str, int] = {}  # device copies that nothing reads yet, with their operators' indices
        # The unread copies that were reversed, as in `x.gpu().cpu()`. `to_proto` leaves them out.
        self._undone: set[int] = set()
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
        """A transaction that only appends: if the block fails, what it added is removed.

        The block must not modify an existing blob until its last check has passed.
        """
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
        """A transaction that may modify existing blobs and operators. It snapshots them all, so it is slow."""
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
        """Checks an operator and appends it. It is checked alone, so that the cost does not grow with the net."""
        alone = self._empty()
        alone.op.append(op)
        declared = (self.vars[name] for name in dict.fromkeys([*op.input, *op.output]) if name in self.vars)
        alone.var.extend(var for var in declared if var.field)  # the others are already in their blobs' specs
        graph = Graph(alone, self.sandbox).checked()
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
        copies = self._copies.pop(name, {})  # the copies hold the blob's old value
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
        """Checks that an operator's rows can be traced to a reader's records, which needs the whole net."""
        whole = self._empty()
        whole.op.extend([*self.ops, op])
        whole.var.extend(self.vars.values())
        graph = Graph(whole, self.sandbox)
        raise_all(analyse_shapes(graph, dict.fromkeys(graph.inputs, UNKNOWN) | self.inputs, None).errors)

    def copy_on(self, blob: Blob, device: str) -> Blob | None:
        """Returns the blob that already holds this blob's value on `device`, if there is one."""
        found = (self._copies.get(blob) or {blob.device: blob}).get(device)
        if found is not None and found is not blob and blob in self._unread_copies:
            self._undone.add(self._unread_copies[blob])
            self._proto = None
        return found

    def note_copy(self, blob: Blob, copy: Blob, device: str) -> None:
        """Records that the last operator copied `blob` to `copy` on `device`."""
        copies = self._copies.get(blob) or {blob.device: blob}
        copies[device] = copy
        self._copies[blob] = self._copies[copy] = copies
        self._unread_copies[copy] = len(self.ops) - 1

    def as_written(self) -> NetDef:
        """Returns the NetDef with every operator, including the copies that `to_proto` leaves out."""
        return with_ops(self.to_proto(), self.ops)

    def revise(self, ops: Sequence[OpDef], positions: Sequence[int], specs: Mapping[str, Spec]) -> None:
        """Replaces the operators with a checked list that leaves existing blobs unchanged.

        `positions` has the new index of each old operator.
        """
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
