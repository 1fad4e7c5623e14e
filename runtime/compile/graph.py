"""A NetDef as a dataflow graph in static single assignment (SSA) form.

Every write to a blob makes a new value. Throughout the compiler and the executors, a value is an int that indexes
`Graph.names`.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from blobflow.proto import DeviceOption, NetDef, OpDef
from blobflow.proto.errors import MAX_MISTAKES, Error, Mistakes, NetError, did_you_mean, raise_all, within
from blobflow.proto.io import Locator
from blobflow.proto.limits import check_limits
from blobflow.proto.tensor_pb2 import PROTO_CUDA, PROTO_HIP
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.op import registry
from blobflow.runtime.op.arguments import decode_arguments
from blobflow.runtime.op.base import Operator, Port, Scoped, Site, match_ports
from blobflow.runtime.op.declarations import declared_spec
from blobflow.runtime.system.sandbox import PathSandbox
from blobflow.runtime.transforms.per_sample import PerSample

# Caffe2's net schedulers. They differ in speed, not in results, so blobflow runs them all alike.
NET_TYPES = (
    "simple",
    "simple_refcount",
    "dag",
    "async_dag",
    "async_simple",
    "async_scheduling",
    "async_polling",
    "singlethread_async",
    "prof_dag",
    "parallel",
)
# A Load without outputs writes every blob of its net, so the limit on operators does not bound the number of values.
MAX_VALUES = 2_000_000
TRANSLATED_FROM = "translated from "  # how an importer starts an operator's debug_info, before the source's type


class Broken(Operator):
    """Stands in for an operator that could not be built, so that the rest of the net is still checked."""

    pure = False


@dataclass(eq=False)
class Node:
    """One operator of the net, with the SSA values that it reads and writes."""

    index: int  # position in the NetDef, which errors cite
    type: str
    op: Operator
    inputs: tuple[int, ...] = ()  # one for each port, then, for a Scoped operator, the blobs that it reaches by name
    outputs: tuple[int, ...] = ()
    input_ports: tuple[Port, ...] = ()
    output_ports: tuple[Port, ...] = ()
    device: str | None = None  # the device that the NetDef asks for, if any
    origin: str = ""  # for a translated model: the type of its own operator that this one stands for
    keeps_handle: bool = False
    last_handle: object = None  # the handle that this node last made, in case another net has overwritten its blob
    rows_from: "Node | None" = None  # for an operator with `needs_rows`: the node that read those rows


class Graph:
    """The nodes and SSA values of one net.

    The constructor raises only if the net exceeds a size limit. It collects other mistakes in `errors`, so that they
    are reported together with those that the passes find.
    """

    def __init__(self, net: NetDef, sandbox: PathSandbox, serialized: bytes = b"") -> None:
        self.name = net.name
        with within(f'net "{net.name}"' if net.name else "the net"):
            check_limits(net)
        self.external_inputs = tuple(dict.fromkeys(net.external_input))
        self.nodes: list[Node] = []
        self.names: list[str] = []  # for each value, the name of its blob
        self.readers: list[list[Node]] = []  # for each value, the nodes that consume it
        self.inputs: dict[str, int] = {}  # the value of each blob that the net reads before writing it
        self.written: dict[str, int] = {}  # the last value of each blob that the net writes
        self.published: set[int] = set()  # values that their operators put in the workspace themselves
        self.declared: dict[str, Spec] = {}
        self.declared_values: dict[int, Spec] = {}  # the declared spec, which applies to a blob's first value
        self.errors: list[tuple[int, Error]] = []  # (operator index, error); -1 for the net as a whole
        self._locate = Locator(serialized)

        self._declare(net)
        net_blobs = functools.cache(lambda: _blobs_named(net))
        unknown_types: set[str] = set()
        for index, op in enumerate(net.op):
            node = Node(index, op.type, Broken())
            if isinstance(note := op.debug_info, str) and note.startswith(TRANSLATED_FROM):
                node.origin = note.removeprefix(TRANSLATED_FROM)
            try:
                if op.type not in unknown_types and len(self.errors) < MAX_MISTAKES:  # report an unknown type once
                    unknown_types.add(op.type)
                    kind = registry.find(op.type)
                    unknown_types.remove(op.type)
                    self._build(node, kind, op, net, sandbox)
            except Error as error:
                for mistake in error.errors if isinstance(error, Mistakes) else [error]:
                    self.errors.append((index, self.located(mistake, node)))
            reads, writes = list(op.input), list(op.output)
            if isinstance(node.op, Scoped):
                writes = list(dict.fromkeys([*writes, *node.op.writes(net_blobs)]))
                reads += dict.fromkeys([*node.op.reads(), *writes])
            self._connect(node, reads, writes)
            if len(self.names) > MAX_VALUES:
                raise NetError(f'net "{self.name}" writes blobs more often than the limit of {MAX_VALUES:,}')
        self._mark_kept_handles()
        # Only an operator that may write any blob of the net, such as a Load without outputs, calls `net_blobs`.
        self.writes_unnamed = net_blobs.cache_info().currsize > 0

    def checked(self) -> Self:
        """Raises the mistakes that the constructor collected. For callers that run no pass."""
        raise_all([error for _, error in self.errors])
        return self

    def mark_varying(self, names: Iterable[str]) -> None:
        """Counts these inputs as written, so that the compiler takes them for new data at every run, never weights."""
        self.written = {name: self.inputs[name] for name in names if name in self.inputs} | self.written

    def _declare(self, net: NetDef) -> None:
        if net.type and net.type not in NET_TYPES:
            unknown = NetError(
                f'net "{self.name}" has the unknown type "{net.type}"', did_you_mean(net.type, NET_TYPES)
            )
            self.errors.append((-1, unknown))
        for index, var in enumerate(net.var):
            try:
                if var.name in self.declared:
                    raise NetError("it is declared twice")
                self.declared[var.name] = declared_spec(var)
            except Error as error:
                error.place = self._place("var", index, f'var "{var.name}"')
                self.errors.append((-1, error))

    def _build(self, node: Node, kind: type[Operator], op: OpDef, net: NetDef, sandbox: PathSandbox) -> None:
        option = DeviceOption()
        option.MergeFrom(net.device_option)
        option.MergeFrom(op.device_option)
        if option.HasField("device_type"):
            if option.device_id < 0:
                raise NetError(f"device_id must be at least 0, not {option.device_id}")
            node.device = f"gpu:{option.device_id}" if option.device_type in (PROTO_CUDA, PROTO_HIP) else "cpu"
        for noun, ports, blobs in (("input", kind.inputs, op.input), ("output", kind.outputs, op.output)):
            try:
                setattr(node, f"{noun}_ports", match_ports(ports, len(blobs), noun))
            except NetError as error:
                self.errors.append((node.index, self.located(error, node)))
        arguments = decode_arguments(kind, op.arg)
        if len(node.input_ports) == len(op.input) and len(node.output_ports) == len(op.output):
            seed = option.random_seed if option.HasField("random_seed") else None
            fresh = frozenset(
                name for name in op.input if name in self.written and self.written[name] not in self.published
            )
            site = Site(tuple(op.input), tuple(op.output), self.declared, sandbox, seed, fresh=fresh, option=option)
            if not (self.errors and self.errors[-1][0] == node.index):
                node.op = kind(site=site, **arguments)

    def _connect(self, node: Node, reads: Iterable[str], writes: Iterable[str]) -> None:
        node.inputs = tuple(map(self.value_of, reads))
        for value in dict.fromkeys(node.inputs):
            self.readers[value].append(node)
        outputs = []
        for name in writes:
            self.written[name] = self._new_value(name)
            outputs.append(self.written[name])
        node.outputs = tuple(outputs)
        if node.op.publishes:
            self.published.update(outputs)
        self.nodes.append(node)

    def value_of(self, name: str) -> int:
        """Returns the blob's latest value. A blob that the net has not mentioned yet becomes a graph input."""
        if name in self.written:
            return self.written[name]
        if name not in self.inputs:
            self.inputs[name] = self._new_value(name)
        return self.inputs[name]

    def _new_value(self, name: str) -> int:
        if name in self.declared and name not in self.inputs and name not in self.written:
            self.declared_values[len(self.names)] = self.declared[name]
        self.names.append(name)
        self.readers.append([])
        return len(self.names) - 1

    def _mark_kept_handles(self) -> None:
        """Marks the nodes whose handle (a reader or queue) is reused by later runs, because this net takes batches
        from it.

        Otherwise every run would start again at the first record.
        """
        for node in reversed(self.nodes):
            node.keeps_handle = node.op.makes_handle and self.gives_batches(node.outputs[0])

    def gives_batches(self, value: int) -> bool:
        """Whether this net takes batches from the handle `value`, directly or through handles derived from it."""
        return any(
            reader.keeps_handle
            or (reader.op.takes_batches and reader.inputs[0] == value)
            or (isinstance(reader.op, Scoped) and self.names[value] in reader.op.takes_from())
            for reader in self.readers[value]
        )

    @functools.cached_property
    def per_sample_nodes(self) -> list[Node]:
        return [node for node in self.nodes if isinstance(node.op, PerSample)]

    def batch_sources(self) -> list[tuple[Node, int]]:
        """Returns each node that takes batches, itself or in a nested net, paired with the value of its handle."""
        sources = [(node, node.inputs[0]) for node in self.nodes if node.op.takes_batches]
        for node in self.nodes:
            names = node.op.takes_from() if isinstance(node.op, Scoped) else ()
            sources += [(node, value) for value in dict.fromkeys(node.inputs) if self.names[value] in names]
        return sources

    def is_state(self, name: str) -> bool:
        """Whether a run reads what the previous run left in the blob `name`."""
        return name in self.inputs and any(
            self.inputs[name] in node.inputs[: len(node.input_ports)] or not node.op.takes_batches
            for node in self.readers[self.inputs[name]]
        )

    @functools.cached_property
    def carries_state(self) -> bool:
        """Whether the net reads any blob that it also writes, so that repeating part of a run would change results."""
        return any(
            value in node.inputs[: len(node.input_ports)]
            or not isinstance(node.op, Scoped)
            or node.op.reads_what_it_writes
            or name in node.op.reads()
            for name, value in self.inputs.items()
            if name in self.written
            for node in self.readers[value]
        )

    def located(self, error: Error, node: Node, inputs: Sequence[Spec | None] = ()) -> Error:
        """Adds the node's position in the net, and the names and specs of its inputs, to `error`, and returns it."""
        error.while_taking = node.op.takes_batches
        kind = f"{node.origin}, as {node.type}" if node.origin else node.type
        place = self._place("op", node.index, f"op {node.index} ({kind})")
        if error.place or isinstance(error, Mistakes):  # from a nested net
            error.details = [*error.details, f"inside {place}"]
            return error
        error.place = place
        shown = [
            (f'{port.name} = "{self.names[value]}"', spec)
            for port, value, spec in zip(node.input_ports, node.inputs, inputs, strict=False)
            if spec is not None and value < len(self.names)  # values that a rewrite added have no name
        ][:12]
        width = max((len(name) for name, _ in shown), default=0)
        error.details = [*error.details, *(f"{name:{width}}  {spec}" for name, spec in shown)]
        return error

    def _place(self, field: str, index: int, what: str) -> str:
        place = f'net "{self.name}", {what}' if self.name else what
        return f"{line}: {place}" if (line := self._locate(field, index)) else place


def _blobs_named(net: NetDef) -> list[str]:
    return list(dict.fromkeys(name for op in net.op for name in (*op.input, *op.output)))
